"""The bytes that an op reads and writes: each operand and result once, whatever caches hold."""

from functools import lru_cache

from nnxprof.processing.program.cost.library_calls import cost_estimate
from nnxprof.processing.program.model import Computation, Op, Shape
from nnxprof.processing.program.opcodes import COMPLETIONS, PLUMBING

_FREE = PLUMBING | COMPLETIONS
# These read only as much of their first operand as they return.
_SLICES = ("dynamic-slice", "gather", "slice")
# These write their first operand in place. The number is that of the operand with the new values.
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}


def bytes_moved(op: Op) -> int:
    if op.opcode in _FREE:
        return 0
    if op.opcode == "fusion" and op.calls:
        return _fused(op.calls[0])
    read = sum(_read(op, position) for position in range(len(op.operands)))
    if op.opcode == "custom-call":
        return _custom_call(op, read)
    if op.opcode == "copy-start":
        return 2 * read  # Its result also lists its operand.
    return read + _written(op)


def _size(op: Op) -> int:
    return _total_bytes(op.shapes)


@lru_cache(maxsize=1 << 12)  # A program has few distinct shapes.
def _total_bytes(shapes: tuple[Shape, ...]) -> int:
    return sum(shape.bytes for shape in shapes)


def _read(op: Op, position: int) -> int:
    if position == 0 and op.opcode in _SLICES:
        return _size(op)
    if position == 0 and op.opcode in _UPDATES:
        return 0
    return _size(op.operands[position])


def _written(op: Op) -> int:
    if op.opcode in _UPDATES and len(op.operands) > 1:
        return _size(op.operands[_UPDATES[op.opcode]])
    return _size(op)


def _fused(body: Computation) -> int:
    """Only what crosses the fusion's edge, as the values inside stay in registers."""
    read: dict[Op, int] = {}
    for op in body.ops:
        if op.opcode != "bitcast":
            for position, operand in enumerate(op.operands):
                source = _behind_bitcasts(operand)
                if source.opcode == "parameter":
                    read[source] = read.get(source, 0) + _read(op, position)
    results = body.root.operands if body.root.opcode == "tuple" else (body.root,)
    written = sum(_written(_behind_bitcasts(result)) for result in results)
    return written + sum(min(amount, _size(source)) for source, amount in read.items())


def _behind_bitcasts(op: Op) -> Op:
    while op.opcode == "bitcast" and op.operands:
        op = op.operands[0]
    return op


def _custom_call(op: Op, read: int) -> int:
    stated = str((cost_estimate(op) or {}).get("bytes_accessed", ""))
    if stated.isascii() and stated.isdigit() and len(stated) < 20:
        return int(stated)
    results = op.shapes
    is_library = op.attributes.get("custom_call_target", "").startswith("__")
    if is_library and len(results) > 1 and results[-1].dtype in ("s8", "u8"):
        results = results[:-1]  # Scratch space, which the library may never touch.
    return read + sum(shape.bytes for shape in results)
