"""The bytes that an op reads from and writes to the device's main memory.

Each operand and result counts once, whatever caches hold. Arrays that XLA keeps in a TPU's on-chip
memory do not count, and the copy that brings one there does.
"""

from functools import lru_cache

from nnxprof.processing.program.cost.library_calls import cost_estimate
from nnxprof.processing.program.model import Computation, Op, Shape
from nnxprof.processing.program.opcodes import COMPLETIONS, PLUMBING

_FREE = PLUMBING | COMPLETIONS
_FREE_CALLS = ("AllocateBuffer", "AssumeGatherIndicesInBound", "ConcatBitcast")
# These read only as much of their first operand as they return.
_SLICES = ("dynamic-slice", "gather", "slice")
# These write their first operand in place. The number is that of the operand with the new values.
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}
_READ_A_PART = frozenset({*_SLICES, *_UPDATES, "fusion"})


def bytes_moved(op: Op) -> int:
    if op.opcode in _FREE:
        return 0
    if op.opcode == "fusion" and op.calls:
        return sum(fused_reads(op.calls[0]).values()) + sum(fused_writes(op.calls[0]))
    if op.opcode == "copy-start":  # Between two memories. Its result lists both arrays.
        return op.shapes[0].bytes if any(shape.in_hbm for shape in op.shapes[:2]) else 0
    read = sum(_read(op, position) for position in range(len(op.operands)))
    if op.opcode == "custom-call":
        return _custom_call(op, read)
    return read + _written(op)


def _size(op: Op) -> int:
    return _total_bytes(op.shapes)


@lru_cache(maxsize=1 << 12)  # A program has few distinct shapes.
def _total_bytes(shapes: tuple[Shape, ...]) -> int:
    return sum(shape.bytes for shape in shapes if shape.in_hbm)


def _read(op: Op, position: int) -> int:
    if position == 0 and op.opcode in _SLICES:
        return _part_of(op.operands[0], op)
    if position == 0 and op.opcode in _UPDATES:
        return 0
    return _size(op.operands[position])


def _part_of(whole: Op, part: Op) -> int:
    """The bytes of `part`, if `whole` is in main memory."""
    return sum(shape.bytes for shape in part.shapes) if _size(whole) else 0


def _written(op: Op) -> int:
    if op.opcode in _UPDATES and len(op.operands) > 1:
        return _part_of(op, op.operands[_UPDATES[op.opcode]])
    return _size(op)


def fused_reads(body: Computation) -> dict[Op, int]:
    """The bytes that a fusion reads of each parameter. Values inside it stay in registers."""
    read: dict[Op, int] = {}
    for op in body.ops:
        if not op.operands or op.opcode == "bitcast":
            continue
        for position, operand in enumerate(op.operands):
            source = _behind_bitcasts(operand) if operand.opcode == "bitcast" else operand
            if source.opcode == "parameter":
                reads_all = operand is source and op.opcode not in _READ_A_PART
                whole = _total_bytes(source.shapes)
                part = whole if reads_all else read.get(source, 0) + _read_inside(op, position)
                read[source] = min(part, whole)
    return read


def fused_writes(body: Computation) -> list[int]:
    """The bytes that a fusion writes for each of its results."""
    results = body.root.operands if body.root.opcode == "tuple" else (body.root,)
    return [_written(_behind_bitcasts(result)) if _size(result) else 0 for result in results]


def _read_inside(op: Op, position: int) -> int:
    """A TPU's fusion holds further fusions, which may read only a slice."""
    if op.opcode != "fusion" or not op.calls:
        return _read(op, position)
    reads = fused_reads(op.calls[0]).items()
    return sum(amount for x, amount in reads if x.attributes["parameter_number"] == position)


def _behind_bitcasts(op: Op) -> Op:
    while op.opcode == "bitcast" and op.operands:
        op = op.operands[0]
    return op


def _custom_call(op: Op, read: int) -> int:
    if op.attributes.get("custom_call_target") in _FREE_CALLS:
        return 0
    stated = str((cost_estimate(op) or {}).get("bytes_accessed", ""))
    if stated.isascii() and stated.isdigit() and len(stated) < 20:
        return int(stated)
    results = op.shapes
    is_library = op.attributes.get("custom_call_target", "").startswith("__")
    if is_library and len(results) > 1 and results[-1].dtype in ("s8", "u8"):
        results = results[:-1]  # Scratch space, which the library may never touch.
    return read + _total_bytes(results)
