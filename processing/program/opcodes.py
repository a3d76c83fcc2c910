"""HLO's opcodes by what they cost, and the instructions that do a fusion's work."""

from nnxprof.processing.program.model import Op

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

# These move, choose, compare or convert values, or work on bits. `move` stands for a jaxpr's.
NO_ARITHMETIC = (
    PLUMBING
    | COMPLETIONS
    | _words(
        """all-gather all-gather-start all-reduce all-reduce-start all-to-all and bitcast-convert
        broadcast collective-broadcast collective-permute collective-permute-start compare complex
        concatenate convert copy copy-start count-leading-zeros dynamic-reshape dynamic-slice
        dynamic-update-slice gather get-dimension-size imag infeed iota is-finite move mulhi not
        or outfeed pad partition-id popcnt ragged-all-to-all real recv reduce-precision
        reduce-scatter replica-id reshape reverse rng rng-bit-generator rng-get-and-update-state
        select send set-dimension-size shift-left shift-right-arithmetic shift-right-logical
        slice sort stochastic-convert topk transpose xor"""
    )
)


def is_compilers_remat(name: str) -> bool:
    """Whether XLA made the op of this name to save memory. The longer word is for a mere fill."""
    return ".remat" in name.replace(".rematerialized", "")


def wraps(op: Op) -> bool:
    return op.opcode == "fusion" or op.opcode.startswith("async-") or op.is_offload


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
