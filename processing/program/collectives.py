"""Which ops communicate between devices."""

import re
from functools import lru_cache

from nnxprof.processing.program.model import Op
from nnxprof.processing.program.opcodes import COMPLETIONS

REDUCTIONS = ("all-reduce", "reduce-scatter")
# The opcodes that begin or are a collective.
STARTED = frozenset(
    {
        *REDUCTIONS,
        "all-gather",
        "all-to-all",
        "ragged-all-to-all",
        "collective-broadcast",
        "collective-permute",
    }
    | {"all-gather-start", "all-reduce-start", "collective-permute-start"}
)

_HALVES = STARTED | {"all-gather-done", "all-reduce-done", "collective-permute-done"}
_KIND = re.compile(
    r"(ragged-)?all-(reduce|gather|to-all)|collective-(permute|broadcast)|reduce-scatter"
)
# NCCL's and its kin's, and those in XLA's runtime.
_KERNEL = re.compile(r"(?i:[nr]ccl|msccl)|.*stream_executor.*(AllReduce|AllToAll|GpuBarrier)")
_COMBINABLE = ("all-gather", *REDUCTIONS)


@lru_cache(maxsize=1 << 10)
def collective_kind(name: str) -> str | None:
    """`all-reduce` for `all-reduce-start`. Takes an opcode, an op's name or a TPU's category."""
    match = _KIND.match(name)
    return match[0] if match else None


def is_collective(op: Op) -> bool:
    """A TPU may wrap one in a fusion, or in a call to its sparse cores.

    A matmul that a collective was fused with, to run beside it, stays a matmul.
    """
    op = unwrapped(op)
    if op.opcode == "fusion" or op.is_offload:
        opcodes = _opcodes_inside(op)
        is_named = bool(_KIND.match(op.name)) or op.name.startswith("async-collective")
        return is_named or (not _HALVES.isdisjoint(opcodes) and "convolution" not in opcodes)
    if op.opcode.startswith(("send", "recv")):
        return not op.attributes.get("is_host_transfer")
    return bool(collective_kind(op.opcode))


def _opcodes_inside(op: Op) -> set[str]:
    opcodes, bodies = set(), list(op.calls)
    for body in bodies:
        opcodes.update([part.opcode for part in body.ops])
        bodies += [inner for part in body.ops for inner in part.calls if inner not in bodies]
    return opcodes


def is_collective_kernel(name: str) -> bool:
    return bool(_KERNEL.match(name))


def is_combined(op: Op) -> bool:
    """Whether XLA made one collective of several, so that each result has its own operand."""
    each = 2 if op.opcode == "all-gather-start" else 1  # It returns its operands too.
    has_pairs = len(op.operands) > 1 and len(op.shapes) == each * len(op.operands)
    return has_pairs and collective_kind(op.opcode) in _COMBINABLE


def unwrapped(op: Op) -> Op:
    """The op that an `async-start`, `-update` or `-done` runs. Any other op is itself."""
    if not op.opcode.startswith("async-"):
        return op
    # Only the start need say what it runs.
    while not op.calls and op.operands and op.opcode.startswith("async-"):
        op = op.operands[0]
    return op.calls[0].root if op.calls else op


def started_by(op: Op) -> Op:
    """The first half of an asynchronous op. Any other op is itself."""
    while op.opcode in COMPLETIONS and op.operands:
        op = op.operands[0]
    return op
