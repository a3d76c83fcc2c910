"""The bytes that an op reads from and writes to the device's main memory.

Each operand and result counts once, whatever caches hold. Arrays that XLA keeps in a TPU's on-chip
memory do not count, and the copy that brings one there does.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from nnxprof.processing.program.cost.matmuls import FREE_CALLS, cost_estimate
from nnxprof.processing.program.hlo.schema import HOST_SPACE
from nnxprof.processing.program.model import Computation, Op, Program, Shape
from nnxprof.processing.program.opcodes import (
    ARITHMETIC,
    COMPLETIONS,
    CONTROL_FLOW,
    PLUMBING,
    behind_bitcasts,
    parts_of,
)

_ON_HOST = f"S({HOST_SPACE})"
_FREE = PLUMBING | COMPLETIONS
# These read only as much of their first operand as they return.
_SLICES = ("dynamic-slice", "gather", "slice")
# These write their first operand in place. The number is that of the operand with the new values.
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}
_READ_A_PART = frozenset({*_SLICES, *_UPDATES, "fusion"})
# To compute a part of their result, these need only the same part of their operands.
_ELEMENT_BY_ELEMENT = ARITHMETIC | {
    *("and", "bitcast", "bitcast-convert", "compare", "convert", "copy", "not", "or"),
    *("reduce-precision", "reshape", "reverse", "select", "transpose", "xor"),
}
_Array = tuple[Op, int | None]  # An op's result, or an element of it.


class Traffic(NamedTuple):
    reads: Sequence[int]  # Of each operand.
    written: int

    @property
    def total(self) -> int:
        return sum(self.reads) + self.written


def bytes_moved(op: Op) -> int:
    if op.opcode == "fusion" and op.calls and not _reads_a_part(op.calls[0]):  # As most ops are.
        return sum(map(_size, op.operands)) + _size(op)
    return traffic_of(op).total


def crosses_to_host(op: Op) -> bool:
    """Whether the op reads or writes host memory, as opposed to HBM or a TPU's on-chip memory."""
    ops = (x for x in (op, *op.operands) if not all(shape.in_hbm for shape in x.shapes))
    return op.opcode not in CONTROL_FLOW and any(_ON_HOST in x.attributes["type"] for x in ops)


def traffic_of(op: Op) -> Traffic:
    nothing = [0] * len(op.operands)
    if op.opcode in _FREE:
        return Traffic(nothing, 0)
    if op.opcode in ("fusion", "async-start") and op.calls:
        reads, written = _fused(op.calls[0])
        return Traffic([*reads, *nothing][: len(nothing)], written)
    if op.opcode == "copy-start":  # Between two memories. Its result lists both arrays.
        return Traffic(nothing, op.shapes[0].bytes * any(x.in_hbm for x in op.shapes[:2]))
    reads = [_read(op, position) for position in range(len(op.operands))]
    return _custom_call(op, reads) if op.opcode == "custom-call" else Traffic(reads, _written(op))


_bodies: WeakKeyDictionary[Computation, Traffic] = WeakKeyDictionary()


def _fused(body: Computation) -> Traffic:
    known = _bodies.get(body)
    if known is None:
        _bodies[body] = Traffic((), 0)  # In a damaged file, it may call itself.
        read = {x.attributes["parameter_number"]: size for x, size in fused_reads(body).items()}
        reads = [read.get(at, 0) for at in range(min(max(read, default=-1) + 1, len(body.ops)))]
        known = _bodies[body] = Traffic(reads, sum(fused_writes(body)))
    return known


def _size(op: Op) -> int:
    return _total_bytes(op.shapes)


@lru_cache(maxsize=1 << 12)  # A program has few distinct shapes.
def _total_bytes(shapes: tuple[Shape, ...]) -> int:
    return sum(shape.bytes for shape in shapes if shape.in_hbm)


def _read(op: Op, position: int) -> int:
    if position == 0 and op.opcode in _SLICES:
        return min(_part_of(op.operands[0], op), _size(op.operands[0]))
    if position == 0 and op.opcode in _UPDATES:
        return 0
    return _size(op.operands[position])


def _part_of(whole: Op, part: Op) -> int:
    """The bytes of `part`, if `whole` is in main memory."""
    return sum(shape.bytes for shape in part.shapes) if _size(whole) else 0


def _written(op: Op) -> int:
    if op.opcode in _UPDATES and len(op.operands) > 1:
        return _part_of(op, op.operands[_UPDATES[op.opcode]])
    if op.opcode == "fusion" and op.calls:
        return _fused(op.calls[0]).written
    return _size(op)


def fused_reads(body: Computation) -> dict[Op, int]:
    """The bytes that a fusion reads of each parameter. Values inside it stay in registers.

    It computes only the elements that its results need. In `gather(convert(table))`, the gather
    needs a few rows of the conversion, which needs the same rows of the table.
    """
    parameters = [op for op in body.ops if op.opcode == "parameter"]
    if not _reads_a_part(body):
        return {op: _size(op) for op in parameters}
    # The fraction of each op's result that is needed. An update at the root is made in place.
    needed = {x: float(behind_bitcasts(x).opcode not in _UPDATES) for x in _results(body)}
    for op in (x for x in reversed(body.ops) if x is not body.root or x.opcode != "tuple"):
        own = min(needed.get(op, 0), 1)
        for position, operand in enumerate(op.operands):
            needed[operand] = needed.get(operand, 0) + _part_needed(op, position, own)
    return {op: round(_size(op) * min(needed.get(op, 0), 1)) for op in parameters}


def _reads_a_part(body: Computation) -> bool:
    return not _READ_A_PART.isdisjoint([op.opcode for op in body.ops])


def _part_needed(op: Op, position: int, own: float) -> float:
    """Return the fraction of an operand that is needed for the fraction `own` of the result."""
    if op.opcode in _ELEMENT_BY_ELEMENT or (position == 0 and op.opcode in _UPDATES):
        return own
    operand = op.operands[position]
    if position == 0 and op.opcode in _SLICES:
        return own * _elements(op) / (_elements(operand) or 1)
    if op.opcode == "fusion":  # A TPU's fusion holds further fusions, which may read only a slice.
        return traffic_of(op).reads[position] / (_size(operand) or 1)
    return 1


def _elements(op: Op) -> int:
    return sum(shape.size for shape in op.shapes)


def fused_writes(body: Computation) -> list[int]:
    """The bytes that a fusion writes for each of its results."""
    return [_written(behind_bitcasts(x)) if _size(x) else 0 for x in _results(body)]


def _results(body: Computation) -> Sequence[Op]:
    return body.root.operands if body.root.opcode == "tuple" else (body.root,)


def _custom_call(op: Op, reads: list[int]) -> Traffic:
    if op.target in FREE_CALLS:
        return Traffic([0] * len(reads), 0)
    stated = str((cost_estimate(op) or {}).get("bytes_accessed", ""))
    if stated.isascii() and stated.isdigit() and len(stated) < 20:
        return Traffic([0] * len(reads), int(stated))
    results = op.shapes
    is_library = op.target.startswith("__")
    if is_library and len(results) > 1 and results[-1].dtype in ("s8", "u8"):
        results = results[:-1]  # Scratch space, which the library may never touch.
    return Traffic(reads, _total_bytes(results))


class Cache:
    """How many of an op's bytes a GPU's L2 cache cannot have held.

    If `d` bytes pass between two reads of an array, its own included, we take a fraction `c / d` of
    it to be still in a cache of `c` bytes. With a cache of 50 MB:

        an activation of 10 MB, read by the op after the one that wrote it    all is cached
        a weight of 10 MB, read once in a step that streams 1,000 MB          5% is cached

    Likewise a result need never reach main memory, if the cache can keep it to its last read.
    """

    def __init__(self, size_bytes: int) -> None:
        self._size = size_bytes
        self._missed: dict[Op, float] = {}
        self._traffic: dict[Computation, int] = {}

    def missed_bytes(self, op: Op, program: Program) -> float:
        if not self._size:
            return traffic_of(op).total
        if op not in self._missed:
            self._play(program.computation_of[op], program)
        return self._missed[op]

    def _play(self, computation: Computation, program: Program) -> None:
        whole, now = self._traffic_in(computation), 0
        # What one iteration of a loop hands to the next may have just been written.
        touched = dict.fromkeys(_carried(computation, program), 0)
        written: dict[Op, int] = {}  # When each op began.
        last_read: dict[Op, int] = {}
        for op in computation.ops:
            traffic, self._missed[op] = traffic_of(op), 0
            for operand, amount in zip(op.operands, traffic.reads, strict=True):
                if amount:
                    # What comes from outside was last read one run or iteration ago.
                    array, size = _array(operand), sum(x.bytes for x in operand.shapes)
                    distance = max(now - touched.get(array, now - whole), size)
                    touched[array] = last_read[array[0]] = now
                    if amount == size or not _gathers(op):  # A gather may read few rows often.
                        self._missed[op] += self._uncached(amount, distance)
            if op.opcode == "get-tuple-element":
                if (op.operands[0], None) in touched:
                    touched.setdefault(_array(op), touched[op.operands[0], None])
            elif op.opcode != "parameter":
                written[op] = now
                now += self._traffic_of(op)
                # Writing a slice into an array brings no more of it into the cache.
                updated = (x for x in op.operands if x.shapes == op.shapes)
                before = next(updated, None) if traffic.written < _size(op) else None
                touched[op, None] = touched.get(_array(before), now - whole) if before else now
        if computation is program.entry and computation.root.opcode == "tuple":
            last_read |= {_array(result)[0]: now for result in computation.root.operands}
        for op, began in written.items():
            traffic = traffic_of(op)
            distance = max(last_read.get(op, began) - began, traffic.total)
            self._missed[op] += self._uncached(traffic.written, distance)

    def _uncached(self, amount: int, distance: int) -> float:
        return amount * (1 - self._size / distance) if distance > self._size else 0

    def _traffic_in(self, computation: Computation) -> int:
        """Return the total traffic. A loop counts once, as its iterations share most arrays."""
        if computation not in self._traffic:
            self._traffic[computation] = 0  # In a damaged file, it may call itself.
            self._traffic[computation] = sum(map(self._traffic_of, computation.ops))
        return self._traffic[computation]

    def _traffic_of(self, op: Op) -> int:
        if op.opcode in CONTROL_FLOW:
            return max(map(self._traffic_in, op.calls), default=0)
        return traffic_of(op).total


def _array(op: Op) -> _Array:
    op = behind_bitcasts(op)
    if op.opcode == "get-tuple-element" and op.operands:
        return op.operands[0], op.attributes["tuple_index"]
    return op, None


def _carried(body: Computation, program: Program) -> list[_Array]:
    """The elements of a loop's parameter that its body replaces."""
    if not any(caller.opcode == "while" for caller in program.callers.get(body, ())):
        return []
    parameters = [op for op in body.ops if op.opcode == "parameter"]
    results = enumerate(map(_array, body.root.operands))
    return [(x, at) for at, result in results for x in parameters if result != (x, at)]


def _gathers(op: Op) -> bool:
    return any(part.opcode == "gather" for part in parts_of(op))
