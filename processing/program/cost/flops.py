"""The one FLOP counter. It reads only shapes, so every backend gets the same answer.

docs/inspecting.md states the convention.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple, Protocol, Self, TypeVar
from weakref import WeakKeyDictionary

from nnxprof.processing.program.cost import matmuls
from nnxprof.processing.program.cost.traffic import bytes_moved
from nnxprof.processing.program.model import Computation, Op, Shape
from nnxprof.processing.program.opcodes import ARITHMETIC, CONTROL_FLOW, NO_ARITHMETIC

# What a rule raises on an op whose operands or attributes are not those of its kind.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_MOST = 10**30  # Only a damaged program gets here, and its counts must still fit in a float.


class Count(Protocol):
    """What `through_bodies` can add up."""

    def plus(self, other: Self) -> Self: ...

    def times(self, repeats: int) -> Self: ...

    def larger(self, other: Self) -> Self:
        """Take the larger of the two for each figure."""


_Count = TypeVar("_Count", bound=Count)


class Cost(NamedTuple):
    """The work in one execution of an op."""

    flops: int
    bytes: int  # Read and written.
    complete: bool = True  # If not, `flops` is only a lower bound.

    def plus(self, other: "Cost") -> "Cost":
        return _total([self, other])

    def times(self, repeats: int) -> "Cost":
        return _total([Cost(self.flops * repeats, self.bytes * repeats, self.complete)])

    def larger(self, other: "Cost") -> "Cost":
        complete = self.complete and other.complete
        return Cost(max(self.flops, other.flops), max(self.bytes, other.bytes), complete)


def cost(op: Op, *, nested: bool = True) -> Cost:
    """What one execution of `op` costs. A fusion always includes the ops inside it.

    A loop or call includes its body, and a conditional its costliest branch. With `nested=False`
    they do not, which suits a trace, where the ops inside have events of their own.
    """
    if op.opcode in CONTROL_FLOW:
        nothing = Cost(0, 0, complete=not has_unknown_length(op))
        return through_bodies(op, _body, nothing) if nested else Cost(0, 0)
    if op.opcode == "async-start" or op.is_offload:
        return _total(map(_body, op.calls))
    if op.opcode == "fusion":
        inside = [
            own_flops(x) for body in op.calls for x in body.ops if x.opcode not in NO_ARITHMETIC
        ]
        return Cost(sum(filter(None, inside)), bytes_moved(op), None not in inside)
    flops = own_flops(op)
    return Cost(flops or 0, bytes_moved(op), flops is not None)


def through_bodies(op: Op, count: Callable[[Computation], _Count], nothing: _Count) -> _Count:
    """Count a loop, call or conditional, given the count of each computation that it runs.

    A conditional counts as its costliest branch, a loop of unknown length as one iteration, and a
    `shard_map` once for each shard.
    """
    total = nothing
    for body in op.calls:
        total = total.larger(count(body)) if op.opcode == "conditional" else total.plus(count(body))
    return total.times(
        int(op.attributes.get("trip_count" if op.opcode == "while" else "copies", 1))
    )


def has_unknown_length(op: Op) -> bool:
    return op.opcode == "while" and "trip_count" not in op.attributes


_bodies: WeakKeyDictionary[Computation, Cost] = WeakKeyDictionary()


def _body(computation: Computation) -> Cost:
    known = _bodies.get(computation)
    if known is None:
        known = _bodies[computation] = _total(map(cost, computation.ops))
    return known


def _total(costs: Iterable[Cost]) -> Cost:
    flops, moved, complete = 0, 0, True
    for part in costs:
        flops += part.flops
        moved += part.bytes
        complete &= part.complete
    return Cost(min(flops, _MOST), min(moved, _MOST), complete)


def own_flops(op: Op) -> int | None:
    """Return the FLOPs of an op that is no loop or conditional, or None if they are unknown."""
    if op.opcode in NO_ARITHMETIC:
        return 0
    try:
        if op.opcode in ARITHMETIC:
            return _float_elements(op.shapes[0])
        rule = _RULES.get(op.opcode)
        flops = rule(op) if rule else None
    except _MALFORMED:
        return None
    return flops if flops is not None and 0 <= flops <= _MOST else None


@lru_cache(maxsize=1 << 12)  # A program has few distinct shapes.
def _float_elements(shape: Shape) -> int:
    return shape.size if shape.is_float else 0


def _nested(op: Op) -> int | None:
    """Count a fusion or a call inside another fusion, as in Triton's fusions."""
    inside = _total(map(_body, op.calls))
    return inside.flops if inside.complete else None


def _per_element(op: Op) -> int:
    """Count the scalar function that `op` applies. In a jaxpr, the primitive implies it."""
    return _body(op.calls[-1]).flops if op.calls else int(op.shapes[0].is_float)


def _window_size(op: Op) -> int:
    return math.prod(axis.size for axis in op.attributes["window"])


def _reduce(op: Op) -> int:
    return max(op.operands[0].shapes[0].size - op.shapes[0].size, 0) * _per_element(op)


def _reduce_window(op: Op) -> int:
    source, results, window = op.operands[0].shapes[0], op.shapes[0].size, _window_size(op)
    for length, axis in zip(source.dims, op.attributes["window"], strict=False):
        # This is how a TPU writes a reduction whose result is broadcast back, as in a softmax.
        if length > 1 and axis.size == 2 * length - 1 and axis.low == axis.high == length - 1:
            results, window = results // length, window // axis.size * length
    return results * (window - 1) * _per_element(op)


def _scatter(op: Op) -> int:
    return op.operands[-1].shapes[0].size * _per_element(op)


def _fft(op: Op) -> int:
    lengths = op.attributes["fft_length"]
    points = math.prod(lengths)
    transforms = math.prod(op.shapes[0].dims[: -len(lengths)])
    per_point = 2.5 if "RFFT" in op.attributes["fft_type"] else 5
    return round(per_point * transforms * points * math.log2(max(points, 1)))


def _cholesky(op: Op) -> int:
    matrices = op.shapes[0]
    return matrices.size * matrices.dims[-1] // 3


def _triangular_solve(op: Op) -> int:
    return op.shapes[0].size * op.operands[0].shapes[0].dims[-1]


_RULES: dict[str, Callable[[Op], int | None]] = {
    "call": _nested,
    "cholesky": _cholesky,
    "convolution": matmuls.convolution,
    "custom-call": matmuls.library_flops,
    "dot": matmuls.dot,
    "fft": _fft,
    "fusion": _nested,
    "map": lambda op: op.shapes[0].size * _per_element(op),
    "ragged-dot": matmuls.ragged_dot,
    "reduce": _reduce,
    "reduce-window": _reduce_window,
    "scaled-dot": matmuls.dot,
    "scatter": _scatter,
    "select-and-scatter": lambda op: op.operands[1].shapes[0].size * _per_element(op),
    "triangular-solve": _triangular_solve,
}
