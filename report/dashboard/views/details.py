"""The side panel: one module's steps, ops and IR."""

from collections.abc import Sequence

from nnxprof.processing.base.paths import OUTSIDE, is_within
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.loading.details import Origin, listings, op_listing, self_time_by
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.ops import WholeOp, op_stats, what_it_computes, whole_ops
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import step_times
from nnxprof.report.dashboard.views.query import Json, Query, selected_by

_MOST_OPS = 200
_MOST_RANKED = 500
_MOST_LINES = 1500


def details(capture: Capture, query: Query) -> Json:
    path, selected = query.get("path"), selected_by(capture, query).in_steps
    steps = step_times(selected.where(step=None), path)  # The chart marks the chosen one.
    found = _listed(whole_ops(selected, path), selected, _MOST_OPS)
    return {"path": path, "steps": list(steps), "step_ms": list(steps.values()), **found}


def ops(capture: Capture, query: Query) -> Json:
    """The slowest of the whole step, among those that have every word of the search."""
    selected, words = selected_by(capture, query).in_steps, query.get("search", "").lower().split()
    found = [
        op for op in whole_ops(selected) if all(word in _words_of(op, selected) for word in words)
    ]
    return _listed(found, selected, _MOST_RANKED)


def _words_of(op: WholeOp, selected: Selected) -> str:
    """As `frontend/src/ops/OpsView.tsx` searches those that it has."""
    words = (op.name, op.kind, what_it_computes(op, selected), op.phase, op.source, *op.paths)
    return " ".join(filter(None, words)).lower()


def _listed(found: Sequence[WholeOp], selected: Selected, most: int) -> Json:
    programs = dict(enumerate(row.name for row in selected.profile.programs))
    totals = ("ms", "executions", "floor_ms", "flops", "bytes", "in_flight_ms")
    rows = [
        vars(op)
        | {key: (value := getattr(op, key)) and selected.per_step(value) for key in totals}
        | {"program": programs.get(op.program), "what": what_it_computes(op, selected)}
        for op in found[:most]
    ]
    return {"ops": rows, "ops_left_out": len(found[most:])}


def origins(capture: Capture, query: Query) -> Json:
    """The module's self time by function, and by line."""
    path, selected = query.get("path"), selected_by(capture, query).in_steps
    kinds: tuple[Origin, ...] = ("function", "source")
    return {
        kind: [
            {"name": part.name, "ms": selected.per_step(part.ms)}
            for part in self_time_by(kind, capture, selected, path)
        ]
        for kind in kinds
    }


def ir(capture: Capture, query: Query) -> Json:
    """One op, or a module's lines in the program where it takes most time."""
    path, selected = query.get("path"), selected_by(capture, query)
    if name := query.get("op"):
        program, _, lines = op_listing(capture, name, selected)
    elif all(op.program == NO_PROGRAM for op in op_stats(selected, path)):
        return {"program": None, "lines": [], "lines_left_out": 0}
    else:
        [(program, _, lines)] = listings(capture, path, selected, most=1, spelled_out=_MOST_LINES)
    return {
        "program": program,
        "lines": [
            {
                "text": line.text,
                "indent": line.depth,
                "ms": line.ms,
                "note": "  ".join(filter(None, (line.path, line.phase, line.source))),
                "own": line.path is not None
                and is_within(line.path, OUTSIDE if path and is_within(path, OUTSIDE) else path)
                and selected.selection.phase in (None, line.phase),
            }
            for line in lines[:_MOST_LINES]
        ],
        "lines_left_out": len(lines[_MOST_LINES:]),
    }
