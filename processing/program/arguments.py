"""Tells a program's inputs from its weights, which a graph would otherwise link to every module."""

import re
from collections.abc import Container, Iterable, Sequence
from typing import Literal

from nnxprof.processing.program.model import Op, Program, Shape

Role = Literal["input", "weight", "state"]

# The function's own argument: `batch` of `batch['image']`, or `args[0]` of `args[0].kernel`.
_ARGUMENT = re.compile(r"(?:args|kwargs)\[[^\]]*\]|[^.\[]*")
_OF_A_MODEL = re.compile(
    r"^weights\b|\b(params?|variables|kernel|opt_state)\b|\.(value|raw_value|states|weight)\b"
)
_NOT_LEARNED = re.compile(r"\b(batch_stats|cache|opt_state)\b")


def roles(arguments: Sequence[Op]) -> dict[Op, Role]:
    """Give each argument a role. In a compiled program, only its name and dtype can tell."""
    models = model_arguments(map(argument_name, arguments))
    if any(op.op_name for op in arguments):
        # JAX passes the arrays that a function closes over as arguments without a name.
        models |= {whole_argument(op.name) for op in arguments if not op.op_name}
    found: dict[Op, Role] = {}
    for op in arguments:
        found[op] = op.attributes.get("role") or role(argument_name(op), op.shapes, models)
    return found


def model_arguments(names: Iterable[str]) -> set[str]:
    """Return the whole arguments that hold a model. One array with a weight's name is enough."""
    return {whole_argument(name) for name in names if _OF_A_MODEL.search(name)}


def role(name: str, shapes: Sequence[Shape], models: Container[str]) -> Role:
    if whole_argument(name) not in models:
        return "state" if any(shape.dtype.startswith("key") for shape in shapes) else "input"
    is_float = any(shape.is_float for shape in shapes)
    return "weight" if is_float and not _NOT_LEARNED.search(name) else "state"


def argument_name(op: Op) -> str:
    return op.op_name.replace("\\'", "'") or op.name


def restore_names(program: Program, names: Sequence[str], *, every: bool = False) -> None:
    """Restore the arguments' names. A TPU's compiler renames those that go straight into a loop."""
    parameters = program.arguments
    if len(parameters) >= len(names):  # Arrays that the function closes over come first.
        for op, name in zip(reversed(parameters), reversed(names), strict=False):
            if every or op.op_name.startswith(("jit(", "pmap(")):
                op.op_name = name


def whole_argument(name: str) -> str:
    match = _ARGUMENT.match(name)
    return match[0] if match else name
