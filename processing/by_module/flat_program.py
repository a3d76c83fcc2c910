"""A program as one flat graph of chosen ops, with its tuples, loops and calls taken away."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from nnxprof.processing.program.collectives import is_combined
from nnxprof.processing.program.dataflow import DEEPEST_TUPLE, Dataflow, Value
from nnxprof.processing.program.model import Computation, Op, Program, Shape
from nnxprof.processing.program.opcodes import PLUMBING


class Array(NamedTuple):
    """An array's type, and the op that made it."""

    op: Op
    shape: Shape


class FlatProgram:
    """The program's arguments, and the ops that `keep` accepts.

    Arrays flow straight through every other op. A loop's carry makes a cycle.
    """

    def __init__(self, program: Program, keep: Callable[[Op], bool], *, open_fusions: bool) -> None:
        self._flow = Dataflow(program)
        self._open_fusions = open_fusions
        self._found: dict[Value, tuple[Array, ...]] = {}
        self._root = program.entry.root
        self.arguments = [op for op in program.entry.ops if op.opcode == "parameter"]
        self.ops = [op for op in self._leaves(program.entry, set()) if keep(op)]
        self._kept = {*self.arguments, *self.ops}

    def inputs(self, op: Op) -> list[Array]:
        """What `op` reads."""
        return list(dict.fromkeys(x for operand in op.operands for x in self._origins(operand)))

    def results(self) -> list[tuple[Array, ...]]:
        """For each of the program's results, what it is made from."""
        results = self._root.operands if self._root.opcode == "tuple" else (self._root,)
        return [self._origins(result) for result in results]

    def _leaves(self, computation: Computation, seen: set[Computation]) -> Iterator[Op]:
        for op in computation.ops:
            if op.is_container and (self._open_fusions or op.opcode != "fusion"):
                for body in op.calls:
                    if body not in seen:
                        seen.add(body)
                        yield from self._leaves(body, seen)
            elif op.opcode not in PLUMBING:
                yield op

    def _origins(self, start: Op) -> tuple[Array, ...]:
        first = Value(start)
        if first not in self._found:
            found: dict[Array, None] = {}
            pending, seen = [first], {first}
            while pending:
                value = op, index = pending.pop()
                if value in self._found:
                    found.update(dict.fromkeys(self._found[value]))
                elif op in self._kept:
                    position = index[0] if index and 0 <= index[0] < len(op.shapes) else 0
                    found.update((Array(op, s), None) for s in op.shapes[position : position + 1])
                elif len(index) <= DEEPEST_TUPLE:
                    earlier = [each for each in self._behind(value) if each not in seen]
                    seen.update(earlier)
                    pending.extend(reversed(earlier))
            self._found[first] = tuple(found)
        return self._found[first]

    def _behind(self, value: Value) -> list[Value]:
        """What `value` is another name for, or else is computed from."""
        op, index = value
        if (sources := self._flow.sources(value)) is not None:
            return sources
        if index and is_combined(op):
            return [Value(x, index[1:]) for x in op.operands[index[0] : index[0] + 1]]
        return [Value(x, index if op.opcode == "copy" else ()) for x in op.operands]
