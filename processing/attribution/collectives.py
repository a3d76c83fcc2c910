"""Finds the module that each operand of a collective belongs to.

XLA names a collective after whichever op it stood beside, and a merged one after any of its parts.
So the dataflow decides. A reduction belongs to the module that made its operand. A collective that
only changes a sharding belongs to the owner of the weight that it moves, or else to the module
that needs its result.
"""

import re
from collections.abc import Callable

from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.attribution.weights import WeightEvidence
from nnxprof.processing.base.paths import SPECIAL_ROWS, common_ancestor
from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.dataflow import Dataflow, Value
from nnxprof.processing.program.model import Op
from nnxprof.processing.program.opcodes import MOVES, REDUCTIONS, collective_kind, is_combined

_SEARCHED = 48  # Arrays, from any one operand.
# The collectives that a user writes, in `shard_map` or `pmap`.
_WRITTEN = re.compile(r"/(p(sum|max|min|permute)|(ragged_)?all_(gather|to_all)|reduce_scatter)\w*$")


class CollectiveEvidence:
    def __init__(
        self,
        flow: Dataflow,
        weights: WeightEvidence,
        named: Callable[[Op], tuple[Owner, ...]],
        owner: Callable[[Op], Owner | None],
    ) -> None:
        """`named` reads an op's own name. `owner` uses more evidence, but takes no collective."""
        self._flow = flow
        self._weights = weights
        self._named = named
        self._owner = owner

    def owners(self, op: Op) -> list[Owner | None]:
        """Return an owner for each operand of a merged collective, and otherwise a single owner."""
        own = next(iter(self._named(op)), None)
        if is_combined(op):
            pairs = [(Value(x), Value(op, (at,))) for at, x in enumerate(op.operands)]
        elif own and own.path not in SPECIAL_ROWS and _WRITTEN.search(op.op_name):
            return [own]
        else:
            pairs = [(Value(x), Value(op)) for x in op.operands[:1]]
        find = self._maker if collective_kind(op.opcode) in REDUCTIONS else self._taker
        return [find(operand, result) or own for operand, result in pairs]

    def _maker(self, operand: Value, result: Value) -> Owner | None:
        """Find the operand's maker. Skip casts, and ops in no module, like `pmean`'s division."""
        first = None
        for _ in range(_SEARCHED):
            op = self._flow.behind_moves(operand).op
            owner = None if collective_kind(op.opcode) else self._owner(op)
            if owner and is_matmul(op) and (merged := self._weights.of_merged(op)):
                return Owner(self._maker_in(op, list(merged), operand, result), owner.phase)
            if owner and (owner.path not in SPECIAL_ROWS or owner.phase == "optimizer"):
                return owner
            first = first or owner
            made = (x for x in op.operands if self._is_like(x, op))
            if not (earlier := next(made, None)):
                break
            operand = Value(earlier)
        return first

    def _maker_in(self, matmul: Op, modules: list[str], operand: Value, result: Value) -> str:
        """A slice of a merged matmul belongs to one module, and the whole to their ancestor."""
        is_slice = operand.shape and operand.shape.size < matmul.shapes[0].size
        if is_slice and (module := self._weights.module_of_gradient(result)):
            return module
        return common_ancestor(modules) or modules[0]

    def _is_like(self, operand: Op, op: Op) -> bool:
        """Whether `operand` is a computed array of the size of `op`."""
        source = self._flow.origin(Value(operand)).op
        if source.opcode in ("broadcast", "constant", "parameter") or not op.shapes:
            return False
        return bool(op.shapes[0].dims) and [x.size for x in operand.shapes] == [op.shapes[0].size]

    def _taker(self, operand: Value, result: Value) -> Owner | None:
        taker = self._first_reader(result)
        if taker and taker.phase == "optimizer":
            return taker
        module = self._weights.module_of_weight(operand)
        if module and self._is_weight(operand):
            return Owner(module, taker.phase if taker else "forward")
        return taker

    def _is_weight(self, value: Value) -> bool:
        shape = self._flow.behind_moves(value).shape
        return shape is not None and shape.is_float

    def _first_reader(self, start: Value) -> Owner | None:
        """Return the nearest module that computes with `start`, or else its first other reader."""
        values, seen, first = [start], {start}, None
        for value in values:
            for result in self._flow.uses(value).results:
                op = result.op
                only_moves = op.opcode in MOVES or collective_kind(op.opcode)
                owner = None if only_moves else self._owner(op)
                if owner and owner.path not in SPECIAL_ROWS:
                    return owner
                first = first or owner
                if not owner and result not in seen and len(seen) < _SEARCHED:
                    seen.add(result)
                    values.append(result)
        return first
