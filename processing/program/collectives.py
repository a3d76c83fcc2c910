"""Which ops communicate between devices."""

import re

from nnxprof.processing.program.model import Op

REDUCTIONS = ("all-reduce", "reduce-scatter")

_KIND = re.compile(
    r"(ragged-)?all-(reduce|gather|to-all)|collective-(permute|broadcast)|reduce-scatter"
)
_KERNEL = re.compile(r"[nr]ccl|msccl", re.IGNORECASE)
_COMBINABLE = ("all-gather", *REDUCTIONS)


def collective_kind(name: str) -> str | None:
    """`all-reduce` for `all-reduce-start`. Takes an opcode, an op's name or a TPU's category."""
    match = _KIND.match(name)
    return match[0] if match else None


def is_collective(op: Op) -> bool:
    op = unwrapped(op)
    if op.opcode == "fusion":  # A TPU names a fusion after the collective in it.
        return bool(collective_kind(op.name)) or op.name.startswith("async-collective")
    return bool(collective_kind(op.opcode)) or op.opcode.startswith(("send", "recv"))


def is_collective_kernel(name: str) -> bool:
    return bool(_KERNEL.match(name))


def is_combined(op: Op) -> bool:
    """Whether XLA made one collective of several, so that each result has its own operand."""
    has_pairs = len(op.operands) > 1 and len(op.shapes) == len(op.operands)
    return has_pairs and collective_kind(op.opcode) in _COMBINABLE


def unwrapped(op: Op) -> Op:
    """The op that an `async-start`, `-update` or `-done` runs. Any other op is itself."""
    if not op.opcode.startswith("async-"):
        return op
    # Only the start need say what it runs.
    while not op.calls and op.operands and op.opcode.startswith("async-"):
        op = op.operands[0]
    return op.calls[0].root if op.calls else op
