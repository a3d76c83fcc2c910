"""What HLO's instructions are: their opcodes by cost, the collectives, and a fusion's parts."""

import re
from functools import lru_cache

from nnxprof.processing.program.model import Op, Program

FREE = frozenset(
    {"bitcast", "broadcast", "constant", "get-tuple-element", "parameter", "reshape", "tuple"}
)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These run other computations, whose ops appear in a trace on their own.
CONTROL_FLOW = _words("call conditional while")

# These only name or regroup buffers that exist already.
PLUMBING = _words(
    """add-dependency after-all bitcast constant domain get-tuple-element opt-barrier parameter
    tuple"""
)

# The second half of an asynchronous op, whose work is counted at its start.
COMPLETIONS = _words(
    """all-gather-done all-reduce-done async-done async-update collective-permute-done copy-done
    recv-done send-done"""
)

# These hand an array on in another layout, type or place, often under the caller's name.
MOVES = _words(
    """all-gather all-gather-done all-gather-start bitcast-convert broadcast concatenate convert
    copy copy-done copy-start dynamic-slice dynamic-update-slice pad reshape reverse slice
    transpose"""
)

# These multiply matrices. A custom call may do so too, which `is_matmul` tells.
MATMULS = _words("convolution dot ragged-dot scaled-dot")
PRODUCTS = MATMULS | {"custom-call"}
MATMUL_HALVES = _words("multiply reduce")  # XLA writes a matmul with a dimension of 1 as these.

# One FLOP for each floating-point element of the result.
ARITHMETIC = _words(
    """abs acos acosh add asin asinh atan2 atanh cbrt ceil clamp cosh cosine divide erf exponential
    exponential-minus-one floor log log-plus-one logistic maximum minimum multiply negate power
    remainder round-nearest-afz round-nearest-even rsqrt sign sine sinh sqrt subtract tan tanh"""
)

REDUCTIONS = ("all-reduce", "reduce-scatter")
# The opcodes that begin or are a collective.
STARTED = _words(
    """all-gather all-gather-start all-reduce all-reduce-start all-to-all collective-broadcast
    collective-permute collective-permute-start ragged-all-to-all reduce-scatter"""
)

# These move, choose, compare or convert values, or work on bits. `move` stands for a jaxpr's moves.
NO_ARITHMETIC = (PLUMBING | COMPLETIONS | MOVES | STARTED) | _words(
    """and compare complex count-leading-zeros dynamic-reshape gather get-dimension-size imag infeed
    iota is-finite move mulhi not or outfeed partition-id popcnt real recv reduce-precision
    replica-id rng rng-bit-generator rng-get-and-update-state select send set-dimension-size
    shift-left shift-right-arithmetic shift-right-logical sort stochastic-convert topk xor"""
)
_HALVES = STARTED | {"all-gather-done", "all-reduce-done", "collective-permute-done"}
_KIND = re.compile(
    r"(ragged-)?all-(reduce|gather|to-all)|collective-(permute|broadcast)|reduce-scatter"
)
# NCCL's and its kin's, and those in XLA's runtime.
_KERNEL = re.compile(r"(?i:[nr]ccl|msccl)|.*stream_executor.*(AllReduce|AllToAll|GpuBarrier)")
_COMBINABLE = ("all-gather", *REDUCTIONS)


def is_compilers_remat(name: str) -> bool:
    """Whether XLA made the op to save memory. ".rematerialized" marks a mere fill instead."""
    return ".remat" in name.replace(".rematerialized", "")


def wraps(op: Op) -> bool:
    return op.opcode == "fusion" or op.opcode.startswith("async-") or op.is_offload


def kernel_of(op: Op, program: Program) -> Op:
    """Return the outermost fusion around the op, or else the op itself."""
    while (callers := program.callers.get(program.computation_of[op])) and wraps(callers[0]):
        op = callers[0]
    return op


def parts_of(op: Op) -> list[Op]:
    """What one kernel computes: the instructions inside it, or else the op itself."""
    if op.opcode in ("async-done", "async-update"):  # The work counts at the start.
        return []
    return parts_inside(op) if wraps(op) else [op]


def parts_inside(op: Op) -> list[Op]:
    parts, bodies, seen = [], list(op.calls), set(op.calls)
    while bodies:
        for part in bodies.pop().ops:
            if part.opcode in FREE:
                continue
            if part.calls and (wraps(part) or part.opcode in CONTROL_FLOW):
                bodies.extend(body for body in part.calls if body not in seen)
                seen.update(part.calls)
            else:
                parts.append(part)
    return parts


@lru_cache(maxsize=1 << 10)
def collective_kind(name: str) -> str | None:
    """`all-reduce` for `all-reduce-start`. Takes an opcode, an op's name or a TPU's category."""
    match = _KIND.match(name)
    return match[0] if match else None


def is_collective(op: Op) -> bool:
    """Whether the op is a collective, which a TPU may wrap in a fusion or a sparse core's call.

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
    """Return the op that an `async-start`, `-update` or `-done` runs, or else `op` itself."""
    if not op.opcode.startswith("async-"):
        return op
    # Only the start need say what it runs.
    while not op.calls and op.operands and op.opcode.startswith("async-"):
        op = op.operands[0]
    return op.calls[0].root if op.calls else op


def started_by(op: Op) -> Op:
    """Return the first half of an asynchronous op, or else `op` itself."""
    while op.opcode in COMPLETIONS and op.operands:
        op = op.operands[0]
    return op


def behind_bitcasts(op: Op) -> Op:
    while op.opcode == "bitcast" and op.operands:
        op = op.operands[0]
    return op
