"""Tells a matmul's module from the weight that it reads, where XLA dropped or merged its name.

XLA rewrites a matmul with a dimension of 1 as a multiply and a reduce, often with no name. And it
merges matmuls that share an operand, such as attention's query, key and value, into one with the
first one's name:

    dot(x, concatenate(Wq, Wk, Wv))      reads three weights
    dot(x, concatenate(dq, dk, dv))      is sliced into the gradients of those three
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.base.paths import SPECIAL_ROWS, Phase
from nnxprof.processing.program.arguments import argument_name
from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.dataflow import Dataflow, Value
from nnxprof.processing.program.model import Op
from nnxprof.processing.program.opcodes import MOVES

_SEARCHED = 48  # Arrays, from any one op.


class WeightEvidence:
    def __init__(
        self, flow: Dataflow, readers: Mapping[str, str], named: Callable[[Op], tuple[Owner, ...]]
    ) -> None:
        """`readers` has the module of each argument, by name. `named` reads an op's own name."""
        self._flow = flow
        self._readers = readers
        self._named = named

    def of_unnamed(self, op: Op) -> Owner | None:
        """The owner of a matmul that has lost its name, or of either half of a rewritten one."""
        matmul = op
        if op.opcode == "reduce" and op.operands:
            matmul = self._flow.behind_moves(Value(op.operands[0])).op
        if matmul.opcode != "multiply" and not is_matmul(matmul):
            return None
        if owners := [x for x in self._named(matmul) if x.path not in SPECIAL_ROWS]:
            return owners[0]
        module = self.module_read_by(matmul)
        return Owner(module, self._phase_after(op)) if module else None

    def module_read_by(self, matmul: Op) -> str | None:
        """The one module whose weight is among the matmul's operands."""
        modules = {self.module_of_weight(Value(x)) for x in matmul.operands[:2]} - {None}
        return modules.pop() if len(modules) == 1 else None

    def of_merged(self, matmul: Op) -> dict[str, float] | None:
        """Each module's part of a matmul that XLA merged, by size.

        Empty if it is merged and the modules are not known, and None if it is not merged.
        """
        for operand in matmul.operands[:2]:
            joined = self._flow.behind_moves(Value(operand)).op
            if joined.opcode != "concatenate" or joined.op_name.endswith("/concatenate"):
                continue
            if len(joined.operands) > 1 and (sizes := self.of_joined(joined)):
                return sizes
            if len(slices := self._slices(matmul)) > 1:
                return _sizes([(self.module_of_gradient(Value(x)), x) for x in slices])
        return None

    def of_joined(self, concatenate: Op) -> dict[str, float] | None:
        """Return each module's elements, if XLA joins the weights of modules in this op."""
        if concatenate.op_name.endswith("/concatenate"):  # The user wrote it.
            return None
        return _sizes([(self.module_of_weight(Value(x)), x) for x in concatenate.operands])

    def module_of_weight(self, value: Value) -> str | None:
        *moved, source = self._flow.moves_behind(value)
        if source.op.opcode != "parameter":
            return None
        if self._readers:
            return self.reader_of(source.op)
        # The first module to have cast it. Other moves often carry the name of a neighbour.
        casts = (self._module(x.op) for x in reversed(moved) if x.op.opcode == "convert")
        return next(filter(None, casts), None)

    def reader_of(self, argument: Op) -> str | None:
        """Return the one module that computes with `argument`, if the capture recorded that."""
        return self._readers.get(argument_name(argument))

    def _slices(self, matmul: Op) -> list[Op]:
        """Return one `slice` op for each distinct part of the matmul's result that is read."""
        slices: dict[Any, Op] = {}
        values = [Value(matmul, (0,) if len(matmul.shapes) > 1 else ())]
        for value in values:
            for result in self._flow.uses(value).results:
                if result.op.opcode == "slice":
                    slices.setdefault(result.op.attributes.get("slice"), result.op)
                elif result.op.opcode in MOVES and len(values) < _SEARCHED:
                    values.append(result)
        return list(slices.values())

    def module_of_gradient(self, gradient: Value) -> str | None:
        """Return the module whose weight `gradient` updates, or else the module that casts it."""
        after = list(self._after(gradient, lambda x: bool(x.shapes[0].dims) and not is_matmul(x)))
        updates = (op for op in after if op.opcode in ("add", "multiply", "subtract"))
        updated = (self.module_of_weight(Value(x)) for op in updates for x in op.operands)
        casts = (self._module(op) for op in after if op.opcode == "convert")
        return next(filter(None, chain(updated, casts)), None)

    def _phase_after(self, start: Op) -> Phase:
        """Return the phase of the next named op. If that is an update, the phase is backward."""
        owners = (x for op in self._after(Value(start), lambda op: True) for x in self._named(op))
        phase = next(owners, Owner("", "forward")).phase
        return "backward" if phase == "optimizer" else "forward" if phase == "other" else phase

    def _after(self, start: Value, follow: Callable[[Op], bool]) -> Iterator[Op]:
        """The ops that `start` feeds, nearest first."""
        values, seen = [start], {start.op}
        for value in values:
            for result in self._flow.uses(value).results:
                op = result.op
                if op not in seen and len(seen) < _SEARCHED and op.shapes and follow(op):
                    seen.add(op)
                    values.append(result)
                    yield op

    def _module(self, op: Op) -> str | None:
        return next((x.path for x in self._named(op) if x.path not in SPECIAL_ROWS), None)


def _sizes(pieces: list[tuple[str | None, Op]]) -> dict[str, float]:
    """The elements of each module's pieces. Empty if the module of one is not known."""
    sizes: Counter[str] = Counter()
    for module, piece in pieces:
        sizes[module or ""] += piece.shapes[0].size or 1
    return {} if "" in sizes else dict(sizes)
