"""The side panel: one module's steps, ops and IR."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from nnxprof.processing.base.paths import OUTSIDE, is_within, lineage
from nnxprof.processing.by_module.listing import Line
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.loading.details import Origin, listings, op_lines, self_time_by
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.ops import WholeOp, op_stats, what_it_computes, whole_ops
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import step_times
from nnxprof.report.dashboard.views.modules import members_of
from nnxprof.report.dashboard.views.shared import Query, selected_by
from nnxprof.report.data.encoding import Inlined

_MOST_OPS = 200
_MOST_RANKED = 500
_MOST_LINES = 1500
_TOTALS = ("ms", "executions", "floor_ms", "flops", "bytes", "in_flight_ms")  # Totals in `WholeOp`.


class Op:
    """Times and work are for one step on one device."""

    def __init__(self, op: WholeOp, selected: Selected) -> None:
        totals: dict[str, Any] = {
            key: (value := getattr(op, key)) and selected.per_step(value) for key in _TOTALS
        }
        programs = selected.profile.programs
        self.op: Inlined[WholeOp] = Inlined(replace(op, **totals))
        self.program: str | None = None if op.program == NO_PROGRAM else programs[op.program].name
        self.what: str | None = what_it_computes(op, selected)


class Ops:
    def __init__(self, found: Sequence[WholeOp], selected: Selected, most: int) -> None:
        self.ops: list[Op] = [Op(op, selected) for op in found[:most]]  # Slowest first.
        self.ops_left_out: int = len(found[most:])


class Details:
    def __init__(self, capture: Capture, query: Query) -> None:
        path, selected = query.get("path"), selected_by(capture, query).in_steps
        steps = step_times(selected.where(step=None), path)  # The chart has all steps.
        self.path: str | None = path
        self.steps: list[int] = list(steps)
        self.step_ms: list[float] = list(steps.values())
        self.ops: Inlined[Ops] = Inlined(Ops(whole_ops(selected, path), selected, _MOST_OPS))


def ops(capture: Capture, query: Query) -> Ops:
    """The slowest ops of the step, or of the selected row, that have every word of the search."""
    selected = selected_by(capture, query).in_steps
    found = whole_ops(selected)
    if "module" in query:
        members = members_of(query["module"], selected)
        found = [op for op in found if any(members.intersection(lineage(x)) for x in op.paths)]
    for word in query.get("search", "").lower().split():
        pattern = re.compile(re.escape(word).replace(r"\*", r"[\d*]*"))  # A layer's number.
        found = [op for op in found if pattern.search(_words_of(op, selected))]
    return Ops(found, selected, _MOST_RANKED)


def _words_of(op: WholeOp, selected: Selected) -> str:
    """Return the text that a search looks in. `frontend/src/ops/OpsView.tsx` uses the same."""
    words = (op.name, op.kind, what_it_computes(op, selected), op.phase, op.source, *op.paths)
    return " ".join(filter(None, words)).lower()


class Part(NamedTuple):
    name: str
    ms: float


def origins(capture: Capture, query: Query) -> dict[Origin, list[Part]]:
    """The module's self time by function, and by line."""
    path, selected = query.get("path"), selected_by(capture, query).in_steps
    return {
        kind: [
            Part(part.name, selected.per_step(part.ms))
            for part in self_time_by(kind, capture, selected, path)
        ]
        for kind in get_args(Origin)
    }


class IrLine:
    def __init__(self, line: Line, path: str | None, selected: Selected) -> None:
        self.text: str = line.text
        self.indent: int = line.depth
        self.ms: float | None = line.ms
        self.note: str = "  ".join(filter(None, (line.path, line.phase, line.source)))
        self.own: bool = (  # It is false for another module's instruction in a shared fusion.
            line.path is not None
            and is_within(line.path, OUTSIDE if path and is_within(path, OUTSIDE) else path)
            and selected.selection.phase in (None, line.phase)
        )


class Ir:
    """The IR of one op, or of a module in the program where that module takes most time."""

    def __init__(self, capture: Capture, query: Query) -> None:
        path, selected = query.get("path"), selected_by(capture, query)
        program, lines = None, list[Line]()
        if name := query.get("op"):
            program, lines = query.get("program"), op_lines(capture, name, selected)
        elif any(op.program != NO_PROGRAM for op in op_stats(selected, path)):
            [listing] = listings(capture, path, selected, most=1, spelled_out=_MOST_LINES)
            program, _, lines = listing
        self.program: str | None = program
        self.lines: list[IrLine] = [IrLine(line, path, selected) for line in lines[:_MOST_LINES]]
        self.lines_left_out: int = len(lines[_MOST_LINES:])
