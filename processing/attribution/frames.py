"""What one line of a Python stack says: whose code it is, and of which class or function."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from nnxprof.processing.program.model import Frame, Op

_LIBRARY = re.compile(r"(site|dist)-packages/|/lib/python3|(^|/)third_party/|^<(frozen|embedded)")
# Code that only passes a call on, such as a transform. A library's layers do not count as that.
_MACHINERY = re.compile(
    r"(^|/)(flax/(?!nnx/(nn/|helpers))|equinox/(?!nn/)|(jax|jaxtyping|beartype|typeguard|nnxprof"
    r"|haiku/_src|absl)/(?!_cli/demo))|/lib/python3[^/]*/[^/]*$|^<frozen"
)
_OPTIMIZER = re.compile(
    r"(^|/)(optax/|training/(train_state|optimizer)\.py$|keras/src/(backend/\w+/)?optimizer)"
)
_INSTALLED = re.compile(r"(^|[/\\])(site|dist)-packages[/\\]|^<frozen ")
_KERAS_OPTIMIZER = re.compile(r"(^|/)keras/src/(backend/\w+/)?optimizer")
_LOSS = re.compile(r"(^|/)optax/losses/")
_OPTAX = re.compile(r"(^|/)optax/")
_JITTED = re.compile(r".+?/(?:\w+\()*jit\(([A-Za-z]\w*)\)+/(?:.*/)?[\w-]+$")
_OPTAX_CHAINING = ("chain", "with_extra_args_support", "named_chain", "inject_hyperparams")


class Code(NamedTuple):
    """The function of a frame. A lambda or a comprehension is a part of the one around it."""

    class_name: str | None
    function: str
    is_users: bool
    is_machinery: bool

    @property
    def name(self) -> str:
        return f"{self.class_name}.{self.function}" if self.class_name else self.function


@lru_cache(maxsize=1 << 14)
def code_of(frame: Frame) -> Code:
    """`frame.function` is a qualified name, such as `make.<locals>.Block.__call__`."""
    file = _file(frame)
    scopes = [part for part in frame.function.split(".<locals>.") if not part.startswith("<")]
    methods = [part.split(".")[-2:] for part in scopes if "." in part]
    is_machinery = bool(_MACHINERY.search(file)) or frame.function in ("", "<module>")
    function = scopes[-1].rpartition(".")[2] if scopes else "lambda"
    class_name = methods[-1][0] if methods else None
    is_users = not is_machinery and not _LIBRARY.search(file)
    return Code(class_name, function, is_users, is_machinery)


@lru_cache(maxsize=1 << 12)
def is_update(stack: tuple[Frame, ...], *, in_scope: bool = False) -> bool:
    """Whether an optimizer made the op. Only Keras's optimizer opens a named scope of its own."""
    files = list(map(_file, stack))
    pattern = _KERAS_OPTIMIZER if in_scope else _OPTIMIZER
    return any(map(pattern.search, files)) and not any(map(_LOSS.search, files))


def function_of(stack: Sequence[Frame], op_name: str) -> str | None:
    """What to call the code that made an op: `rope`, `Attention.__call__` or `scale_by_adam`."""
    optax = [x.function for x in stack if _OPTAX.search(_file(x)) and not _LOSS.search(_file(x))]
    transforms = [x.partition(".")[0] for x in optax if x.endswith(".<locals>.update_fn")]
    if named := [name for name in transforms if name not in _OPTAX_CHAINING]:
        return named[0]
    if optax:
        return optax[-1].partition(".")[0]
    if called := jitted_callee(op_name):
        return called
    codes = [code for code in map(code_of, stack) if not code.is_machinery]
    code = next((x for x in codes if x.function != "lambda"), codes[0] if codes else None)
    return code.name if code else None


def jitted_callee(op_name: str) -> str | None:
    """Return the name of a jitted function that the op is in. Stacks lack JAX's own functions."""
    called = "jit(" in op_name.partition("/")[2] and _JITTED.match(op_name)
    return called[1] if called else None


def source_line(op: Op) -> str | None:
    """Where the user's own code made `op`, else where a library did: `model.py:41`."""
    stack = op.stack or (op.calls[0].root.stack if op.opcode == "fusion" and op.calls else ())
    return users_line(tuple(stack)) if stack else None


@lru_cache(maxsize=1 << 12)
def users_line(stack: tuple[Frame, ...]) -> str:
    return line_of(next((x for x in stack if not _INSTALLED.search(x.file)), stack[0]))


def line_of(frame: Frame) -> str:
    file_name = re.split(r"[/\\]", frame.file)[-1]
    return f"{file_name}:{frame.line}"


def _file(frame: Frame) -> str:
    return frame.file.replace("\\", "/")
