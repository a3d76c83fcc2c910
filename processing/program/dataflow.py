"""Follows one array through tuples, loops, calls and fusions, to the ops that make and read it."""

from collections.abc import Container, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from google.protobuf.message import DecodeError

from nnxprof.processing.program.model import Computation, Op, Program, Shape
from nnxprof.processing.program.opcodes import (
    ARITHMETIC,
    CONTROL_FLOW,
    MOVES,
    collective_kind,
    is_combined,
)

_RENAMES = frozenset({"add-dependency", "bitcast", "domain", "opt-barrier"})
# These hand their operands on, rather than read them.
FORWARDING = _RENAMES | CONTROL_FLOW | {"get-tuple-element", "tuple"}
# In a damaged loop, each iteration can nest an array in one more tuple, without end.
DEEPEST_TUPLE = 8
# What following an array raises in a program whose ops do not fit together.
DAMAGED = (DecodeError, LookupError, RecursionError, ValueError)
_MOST_NAMES = 200_000
_MOST_MOVES = 48
_FEW = 16  # Fewer operands than this are quicker to search than to index.


class Value(NamedTuple):
    """One array: an op's result, or an `element` of its tuple."""

    op: Op
    element: tuple[int, ...] = ()

    @property
    def shape(self) -> Shape | None:
        """The array's shape, or None if the value is a whole tuple."""
        shapes = self.op.shapes
        if not self.element:
            return shapes[0] if len(shapes) == 1 and self.op.opcode != "tuple" else None
        position = self.element[0]
        if self.op.opcode.endswith(("-start", "-update")):  # These return tuples in tuples.
            nested = self.op.attributes["nesting"]
            for step in self.element:
                nested = nested[step] if isinstance(nested, tuple) and step < len(nested) else ()
            position = -1 if isinstance(nested, tuple) else nested
        return shapes[position] if 0 <= position < len(shapes) else None


class Uses(NamedTuple):
    results: list[Value]  # Of the ops that read the array.
    returned: bool  # Whether it is an output of the program.


class Dataflow:
    """In HLO one array has many names: an element of a tuple, a loop's parameter, a fusion's
    result. `sources` steps back through such names, and `uses` goes forward through all of them.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._positions: dict[Op, dict[Op, list[int]]] = {}
        self._elements: dict[Op, dict[int | None, list[Op]]] = {}
        self._parameters: dict[Computation, dict[int, Op]] = {}

    def origin(self, value: Value, but: Container[Op] = ()) -> Value:
        """The result of the innermost op that computes `value`, or the argument that it is.

        A loop's state comes from an op in the body. If that op is in `but`, the result is the
        origin of the state's initial value.
        """
        if value.op.opcode in ARITHMETIC:
            return value
        pending, seen = [value], {value}
        while pending:
            sources = self.sources(current := pending.pop())
            _check_finite(current.element, len(seen))
            if sources is None:
                if current.op in but:
                    continue
                return current
            if current.op.opcode == "parameter":  # Prefer a loop's result to its initial value.
                sources.reverse()
            pending += [source for source in reversed(sources) if source not in seen]
            seen.update(sources)
        return value

    def moves_behind(self, value: Value) -> Iterator[Value]:
        """The origin of `value`, and then each array that it is a cast, slice or copy of."""
        passed: set[Op] = set()  # A loop may copy a weight to and fro in every iteration.
        for _ in range(_MOST_MOVES):
            yield (value := self.origin(value, but=passed))
            passed.add(op := value.op)
            is_move = op.opcode in MOVES and op.opcode != "concatenate"
            if not op.operands or not (is_move or op.target == "ConcatBitcast"):
                return
            position = value.element[-1] if value.element and is_combined(op) else 0
            # A scan stacks anew the weights that it hands on.
            operand = op.operands[1 if op.opcode == "dynamic-update-slice" else position]
            value = Value(operand, value.element if op.opcode == "all-gather-done" else ())

    def behind_moves(self, value: Value) -> Value:
        *_, source = self.moves_behind(value)
        return source

    def uses(self, value: Value, *, inside_fusions: bool = True) -> Uses:
        """Everything that reads `value` itself, under whatever name."""
        results: list[Value] = []
        returned = False
        names, seen = [value], {value}
        root, users, returns = self._program.entry.root, self._program.users, self._returns
        for op, index in names:
            _check_finite(index, len(names))
            returned |= op is root
            aliases = list(self._outside(op, index)) if op in returns else []
            for user in self._users(op, index) if index else users.get(op, ()):
                opcode = user.opcode
                if opcode == "fusion" and inside_fusions:  # The commonest two come first.
                    aliases += [Value(inner, index) for inner in self.inside(op, user)]
                elif opcode in ARITHMETIC:
                    results.append(Value(user))
                elif opcode == "get-tuple-element":
                    aliases.append(Value(user, index[1:]))
                elif opcode in _RENAMES:
                    aliases.append(Value(user, index))
                elif opcode == "tuple":
                    aliases += [Value(user, (at, *index)) for at in self._positions_of(op, user)]
                elif inside_fusions and opcode == "async-update" and op is not user.operands[0]:
                    start = user.operands[0]
                    at = len(start.operands) + self._positions_of(op, user)[0] - 1
                    aliases += [Value(self._parameter(body, at), index) for body in start.calls]
                elif inside_fusions and opcode in ("async-done", "async-update"):
                    aliases.append(Value(user, index[1:] if opcode == "async-done" else index))
                elif opcode in CONTROL_FLOW or (inside_fusions and user.is_container):
                    aliases += [Value(inner, index) for inner in self.inside(op, user)]
                elif is_combined(user):
                    results += [Value(user, (at,)) for at in self._positions_of(op, user)]
                else:
                    results.append(Value(user, index if opcode.endswith("-done") else ()))
            for alias in aliases:
                if alias not in seen:
                    seen.add(alias)
                    names.append(alias)
        return Uses(results, returned)

    def inside(self, operand: Op, caller: Op) -> list[Op]:
        """The parameters that stand for `operand` in what `caller` runs."""
        positions = self._positions_of(operand, caller)
        if caller.opcode == "while":
            return [self._parameter(body, 0) for body in caller.calls]
        if caller.opcode == "conditional":
            return [self._parameter(caller.calls[at - 1], 0) for at in positions if at]
        return [self._parameter(caller.calls[0], at) for at in positions]

    def sources(self, value: Value) -> list[Value] | None:
        """Step back by one name of `value`. Return None if its own op computes it."""
        op, index = value
        opcode, operands = op.opcode, op.operands
        if opcode == "get-tuple-element":
            return [Value(x, (op.attributes["tuple_index"], *index)) for x in operands]
        if opcode == "parameter":
            body = self._program.computation_of[op]
            callers = [x for x in self._program.callers.get(body, ()) if x.is_container]
            return [x for caller in callers for x in self._passed(caller, body, value)] or None
        if opcode == "tuple" and index:
            return [Value(x, index[1:]) for x in operands[index[0] : index[0] + 1]]
        if opcode in _RENAMES or opcode == "async-update":
            return [Value(x, index) for x in operands[:1]]
        if opcode == "async-done":
            return [Value(x, (1, *index)) for x in operands[:1]]
        if opcode == "async-start":  # It returns its operands, then its body's result.
            if index[:1] == (0,):
                return [Value(x) for x in operands[sum(index[1:2]) :][:1]]
            return [Value(body.root, index[1:]) for body in op.calls]
        if opcode == "custom-call" and op.target.startswith("AsyncCollective"):  # A TPU's marker.
            moving = [x for x in operands if collective_kind(x.opcode)]
            is_operand = index[:1] == (0,)  # The start returns its operand, then the result.
            return [Value(x.operands[0] if is_operand else x) for x in moving] or None
        if op.is_container:
            return [Value(body.root, index) for body in _result_bodies(op)]
        return None

    def _passed(self, caller: Op, body: Computation, parameter: Value) -> list[Value]:
        """Return what `caller` passes for a parameter, and in a loop what the body passes too."""
        position, operands = parameter.op.attributes["parameter_number"], caller.operands
        if caller.opcode == "conditional":  # The predicate comes before the branches' operands.
            position = caller.calls.index(body) + 1
        elif caller.opcode == "async-start":  # A TPU may give the operands only at the update.
            for user in self._program.users.get(caller, ()):
                operands += user.operands[1:] if user.opcode == "async-update" else ()
        passed = list(operands[position : position + 1])
        if caller.opcode == "while":
            passed.append(caller.calls[0].root)
        return [Value(op, parameter.element) for op in passed]

    def _outside(self, root: Op, index: tuple[int, ...]) -> Iterator[Value]:
        for caller in self._returns[root]:
            yield Value(caller, (1, *index) if caller.opcode == "async-start" else index)
            if caller.opcode == "while":  # The next iteration reads it too.
                yield from (Value(op, index) for op in self.inside(caller.operands[0], caller))

    def _parameter(self, body: Computation, number: int) -> Op:
        if body not in self._parameters:
            self._parameters[body] = {
                op.attributes["parameter_number"]: op for op in body.ops if op.opcode == "parameter"
            }
        return self._parameters[body][number]

    # A loop's tuple can hold thousands of arrays, so the next two never search it twice.

    def _positions_of(self, operand: Op, user: Op) -> list[int]:
        if len(user.operands) < _FEW and user.operands.count(operand) == 1:
            return [user.operands.index(operand)]
        if user not in self._positions:
            positions = self._positions[user] = {}
            for at, op in enumerate(user.operands):
                positions.setdefault(op, []).append(at)
        return self._positions[user][operand]

    def _users(self, op: Op, index: tuple[int, ...]) -> list[Op]:
        if op not in self._elements:
            elements = self._elements[op] = {}
            for user in self._program.users.get(op, ()):
                picks = user.opcode == "get-tuple-element"
                key = user.attributes["tuple_index"] if picks else None
                elements.setdefault(key, []).append(user)
        return self._elements[op].get(index[0], []) + self._elements[op].get(None, [])

    @cached_property
    def _returns(self) -> dict[Op, list[Op]]:
        """The callers of each body, by the root op whose value they return."""
        returns: dict[Op, list[Op]] = {}
        for body, callers in self._program.callers.items():
            for caller in callers:
                if caller.is_container and body in _result_bodies(caller):
                    returns.setdefault(body.root, []).append(caller)
        return returns


def _result_bodies(op: Op) -> tuple[Computation, ...]:
    """A loop's second computation is its condition."""
    return op.calls[:1] if op.opcode == "while" else op.calls


def _check_finite(element: tuple[int, ...], names: int) -> None:
    if len(element) > DEEPEST_TUPLE or names > _MOST_NAMES:
        raise ValueError("an array has endless names")


def trip_count(loop: Op, flow: Dataflow) -> int | None:
    """Return a loop's length. A TPU states none, so there it is read from `while i < n: i += k`."""
    if "trip_count" in loop.attributes:
        return int(loop.attributes["trip_count"])
    with suppress(*DAMAGED, AttributeError, TypeError, ZeroDivisionError):
        _, condition = loop.calls
        test = flow.origin(Value(condition.root)).op
        if test.opcode == "compare" and test.attributes["direction"] == "LT":
            counter, limit = (Value(operand) for operand in test.operands)
            step = flow.origin(counter).op
            if step.opcode == "add":
                first = flow.origin(counter, but={step})
                start, stop, stride = (
                    _constant(x, flow) for x in (first, limit, Value(step.operands[1]))
                )
                return max(-((start - stop) // stride), 0)
    return None


def _constant(value: Value, flow: Dataflow) -> int:
    """Return a constant's value. Raises KeyError if `value` is computed."""
    op = flow.origin(value).op
    while op.opcode == "copy":
        op = flow.origin(Value(op.operands[0])).op
    return int(op.attributes["value"])
