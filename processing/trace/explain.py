"""Adds to a trace's ops what people read: their meaning, and the functions of plain code."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from nnxprof.processing.attribution.call_stacks import FunctionTree
from nnxprof.processing.attribution.evidence import Share
from nnxprof.processing.base.paths import OUTSIDE, child_of
from nnxprof.processing.by_module.meaning import Meanings
from nnxprof.processing.by_module.waste import WasteFinder
from nnxprof.processing.profile.model import COLLECTIVE, COMPUTE, TRANSFER, OpKind
from nnxprof.processing.program.dataflow import DAMAGED
from nnxprof.processing.program.model import Op
from nnxprof.processing.trace.ops import AttributedOp
from nnxprof.processing.trace.programs import OpenedProgram
from nnxprof.processing.trace.read import HostTrace

_LEAST_PART = 0.1  # Of an op. A function with less of it leaves that to the one with most.
_KINDS: dict[int, OpKind] = {COLLECTIVE: "collective", TRANSFER: "copy"}


def explained(trace: HostTrace) -> HostTrace:
    rows = defaultdict(list)
    for row, attributed in enumerate(trace.ops):
        rows[attributed.row.program].append(row)
    ops = list(trace.ops)
    for program, members in rows.items():
        opened = trace.programs.open(program)
        explainer = opened and _Explainer(opened)
        for row in members:
            attributed = ops[row]
            kind = _KINDS.get(attributed.kind, "other")
            ops[row] = attributed._replace(row=attributed.row._replace(kind=kind))
            if explainer and attributed.op:
                with suppress(*DAMAGED):
                    ops[row] = explainer.explain(attributed, attributed.op)
    return replace(trace, ops=ops)


class _Explainer:
    def __init__(self, opened: OpenedProgram) -> None:
        self._opened = opened
        self._meanings = Meanings()
        self._waste = WasteFinder(opened.program, opened.attributor)
        self._paths: dict[int, str] = {}

    def explain(self, attributed: AttributedOp, op: Op) -> AttributedOp:
        kind, what = self._meanings.of(op, attributed.shares[0].owner.phase)
        row = attributed.row._replace(kind=kind, what=what, waste=self._waste.of(op, kind))
        shares = attributed.shares
        if attributed.kind == COMPUTE and not self._opened.attributor.calls:
            shares = tuple(part for share in shares for part in self._by_function(op, share))
        return attributed._replace(row=row, shares=shares)

    def _by_function(self, op: Op, share: Share) -> Iterator[Share]:
        if share.owner.path != OUTSIDE:
            yield share
            return
        fractions: dict[str, float] = defaultdict(float)
        for part, fraction in self._opened.attributor.parts_of(op, OUTSIDE).items():
            fractions[self._path_of(part)] += fraction
        (heaviest, _), *others = sorted(fractions.items(), key=lambda item: -item[1])
        kept = {path: x for path, x in others if x >= _LEAST_PART}
        for path, part_of_share in {heaviest: 1 - sum(kept.values()), **kept}.items():
            yield share.times(part_of_share)._replace(
                owner=share.owner._replace(path=path), estimated=share.estimated or bool(kept)
            )

    def _path_of(self, op: Op) -> str:
        if id(op.stack) not in self._paths:
            placed = op.stack and self._tree.is_jitted and self._tree.place(tuple(op.stack))
            self._paths[id(op.stack)] = child_of(OUTSIDE, placed.path) if placed else OUTSIDE
        return self._paths[id(op.stack)]

    @cached_property
    def _tree(self) -> FunctionTree:
        return FunctionTree(self._opened.program)
