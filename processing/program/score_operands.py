"""Follows the arrays that attention combines with its scores, and proves what they hold.

A square of scores has three regions: below its diagonal, on it, and above it. A value that is
linear in the query's and the key's position is known all over a region from the region's corners.
`key <= query` holds at the three corners below the diagonal, so it holds between them, whereas
`query - key < 128` holds at two of them, and is not proved. So a proof takes the same time and
memory for any length, unless the program holds the whole mask as a constant.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnxprof.processing.program.dataflow import Dataflow, Value
from nnxprof.processing.program.model import Op, bits

# What an axis counts. A "row" axis may hold the queries, several heads that share their keys, or
# both. A matmul's "summed" axis is the keys, or a part of them if XLA has split the matmul. Every
# axis is "mixed" once a reshape has hidden the keys.
Role = Literal["key", "query", "row", "summed", "mixed", "other"]
Corners = NDArray[np.float64]  # For each region, the values at its corners. NaN if not proved.

_UNKNOWN = np.full((3, 3), np.nan)
_DEEPEST = 50  # Ops between a mask and its iotas.
_EXACT = 1 << 24  # The whole numbers that 32 bits hold, even as floats.
_COPIES = ("copy", "copy-done", "copy-start")
_LINEAR: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "negate": np.negative,
    "convert": np.positive,
}
_OF_CONSTANTS: dict[str, Callable[..., Any]] = {
    "and": np.minimum,
    "or": np.maximum,
    "multiply": np.multiply,
    "divide": np.divide,
    "select": np.where,
}
# The signs of `a - b` for which each comparison holds.
_SIGNS = {"LT": [-1], "LE": [-1, 0], "EQ": [0], "NE": [-1, 1], "GE": [0, 1], "GT": [1]}


class Array(NamedTuple):
    """An op's result, and how its axes line up with those of the scores."""

    op: Op
    roles: tuple[Role, ...]


class Operands:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._corners: dict[tuple[Array, int], Corners] = {}

    def source(self, op: Op, roles: tuple[Role, ...] = (), *, past_casts: bool = True) -> Array:
        """The op that computes these values, before they are moved, repeated or rounded."""
        while True:
            op = self._first_name(Value(op)).op
            roles = roles or tuple("other" for _ in op.shapes[0].dims)
            is_same = past_casts and (_is_rounding(op) or is_alignment(op))
            moved = roles if is_same else _roles_before(op, roles)
            if moved is None:
                return Array(op, roles)
            op, roles = op.operands[0], moved

    def constant(self, op: Op) -> float:
        """Return the value that all the op's elements have, or NaN if that is not proved."""
        return float(self.corners(Array(op, ()), 0)[0, 0])

    def is_one_number(self, op: Op) -> bool:
        """Whether the op is broadcast from a scalar, which is the only source that has no axis."""
        return "mixed" not in self.source(op, tuple("mixed" for _ in op.shapes[0].dims)).roles

    def corners(self, array: Array, length: int, depth: int = 0) -> Corners:
        """Return the corner values in a square of side `length`, if no other axis changes them."""
        array = self.source(*array, past_casts=False)
        if (array, length) not in self._corners:
            with np.errstate(all="ignore"):
                values = self._computed(array, length, depth) if depth < _DEEPEST else _UNKNOWN
                self._corners[array, length] = values if _is_exact(values, array.op) else _UNKNOWN
        return self._corners[array, length]

    def _computed(self, array: Array, length: int, depth: int) -> Corners:
        op, roles = array
        if op.opcode == "iota":
            return _positions(roles[op.attributes["dimensions"][0]], length)
        if op.opcode == "constant":
            return _literal(array, length)
        if op.opcode not in (*_LINEAR, *_OF_CONSTANTS, "compare", "not"):
            return _UNKNOWN
        values = [self.corners(Array(x, roles), length, depth + 1) for x in op.operands]
        if any(np.isnan(x).any() for x in values):
            return _UNKNOWN
        if op.opcode == "compare":
            return _compared(op.attributes["direction"], np.sign(values[0] - values[1]))
        if op.opcode == "not":
            return 1 - values[0] if op.shapes[0].dtype == "pred" else _UNKNOWN
        if op.opcode in ("and", "or") and op.shapes[0].dtype != "pred":
            return _UNKNOWN
        if op.opcode in _LINEAR or all(map(_is_flat, values)):
            return np.asarray((_LINEAR | _OF_CONSTANTS)[op.opcode](*values))
        return _UNKNOWN

    def _first_name(self, value: Value, loops: tuple[Value, ...] = ()) -> Value:
        """As `Dataflow.origin`, but stops at a bitcast, and at an array that a loop changes."""
        while value.op.opcode != "bitcast" and value not in loops:
            first, *others = self._flow.sources(value) or [value]
            if first == value or any(self._first_name(x, (*loops, value)) != value for x in others):
                break
            value = first
        return value


def is_alignment(op: Op) -> bool:
    """Whether the op is XLA's padding of a matmul's array to a multiple of 8, or undoes that."""
    if op.opcode not in ("pad", "slice") or op.primitive in ("pad", "slice"):
        return False
    sides = zip(op.shapes[0].dims, op.operands[0].shapes[0].dims, strict=True)
    return all(a == b or max(a, b) == min(a, b) + -min(a, b) % 8 for a, b in sides)


def has_keys(roles: tuple[Role, ...]) -> bool:
    """Whether an array with these axes can differ from one key to the next."""
    return not {"key", "summed", "mixed"}.isdisjoint(roles)


def _is_rounding(op: Op) -> bool:
    if op.opcode not in ("convert", "reduce-precision"):
        return False
    return all(x.shapes[0].is_float and bits(x.shapes[0].dtype) >= 16 for x in (op, *op.operands))


def _roles_before(op: Op, roles: tuple[Role, ...]) -> tuple[Role, ...] | None:
    """Return the roles of the operand's axes, or None if the op does more than move the operand."""
    if op.opcode in _COPIES:
        return roles
    if op.opcode == "slice":
        is_start = all(start == 0 and stride == 1 for start, _, stride in op.attributes["slice"])
        return roles if is_start else None
    if op.opcode == "broadcast":
        return tuple(roles[axis] for axis in op.attributes.get("dimensions", ()))
    if op.opcode == "transpose":
        return tuple(roles[axis] for axis in np.argsort(op.attributes["dimensions"]))
    is_bitcast = op.opcode == "bitcast" and op.shapes[0].dtype == op.operands[0].shapes[0].dtype
    if not is_bitcast and op.opcode != "reshape":
        return None
    spans = dict(zip(_spans(op, is_bitcast), roles, strict=True))
    before = tuple(_role_of(span, spans) for span in _spans(op.operands[0], is_bitcast))
    is_lost = has_keys(roles) and {"key", "summed"}.isdisjoint(before)
    return tuple("mixed" for _ in before) if is_lost else before


def _spans(op: Op, in_memory: bool) -> list[tuple[int, int]]:
    """Return each axis's stride in elements, and that stride times the axis's size."""
    dims = op.shapes[0].dims
    order: Sequence[int] = op.attributes["layout"] if in_memory else range(len(dims))[::-1]
    strides = {axis: math.prod(dims[x] for x in order[:at]) for at, axis in enumerate(order)}
    return [(strides[axis], strides[axis] * size) for axis, size in enumerate(dims)]


def _role_of(span: tuple[int, int], spans: dict[tuple[int, int], Role]) -> Role:
    for (stride, end), role in spans.items():
        is_inside = span[0] % stride == 0 and end % span[1] == 0
        is_around = span[0] == stride and span[1] % end == 0
        if {"row": is_inside, "summed": is_around}.get(role, span == (stride, end)):
            return role
    return "other"


def _positions(role: Role, length: int) -> Corners:
    last = length - 1
    queries = [[1, last, last], [0, last, last], [0, 0, last - 1]]
    keys = [[0, 0, last - 1], [0, last, last], [1, last, last]]
    return np.array({"query": queries, "key": keys}.get(role, _UNKNOWN), float)


def _compared(direction: str, signs: Corners) -> Corners:
    holds = np.isin(signs, _SIGNS[direction]).astype(float)
    # Between a corner that is less and one that is greater, there may be a point that is equal.
    is_decided = _is_flat(signs if direction in ("EQ", "NE") else holds)
    return holds if is_decided and not np.isnan(signs).any() else _UNKNOWN


def _literal(array: Array, length: int) -> Corners:
    op, roles = array
    if op.shapes[0].size == 1:
        return np.full((3, 3), op.attributes.get("value", np.nan), float)
    if not {"query", "key"} <= set(roles) or (values := op.attributes.get("literal")) is None:
        return _UNKNOWN
    squares = np.moveaxis(values, (roles.index("query"), roles.index("key")), (-2, -1))
    squares = squares[..., :length, :length]
    below, above = squares[..., 1, 0].flat[0], squares[..., 0, 1].flat[0]
    if not (squares == np.where(np.tri(length, dtype=bool), below, above)).all():
        return _UNKNOWN
    return np.array([[below] * 3, [below] * 3, [above] * 3], float)


def _is_flat(values: Corners) -> bool:
    """Whether each region has one value."""
    return bool((values == values[:, :1]).all())


def _is_exact(values: Corners, op: Op) -> bool:
    """Whether the op's dtype holds the values exactly. In bfloat16, for example, 257 is 256."""
    shape = op.shapes[0]
    if _is_flat(values) and (shape.is_float or np.isin(values, (0, 1)).all()):
        return True
    is_whole = (values % 1 == 0).all() and abs(values).max() < _EXACT
    return bool(is_whole) and shape.dtype in ("s32", "s64", "f32", "f64")
