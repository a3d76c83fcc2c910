"""A profile in brief, for loggers, scripts and coding agents. All is for one step on one device."""

import json
from typing import Any

from nnxprof.processing.base.text import shortened
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.modules import module_stats, per_step
from nnxprof.processing.profile.ops import what_it_computes, whole_ops
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import mean_step
from nnxprof.processing.profile.summary import throughput
from nnxprof.report.data.profile import SCHEMA, findings_data, warnings_data

_MOST_BYTES = 9_900
_MOST_ROWS, _LONGEST_TEXT = 12, 640


def scalars(selected: Selected, depth: int | None) -> dict[str, float]:
    found = _totals(selected)
    for whole in module_stats(selected.in_steps, depth):
        row = per_step(whole, selected.in_steps)
        figures = {"ms": row.total_ms, "flops": row.flops, "peak_bytes": row.peak_bytes}
        found |= {f"modules/{row.path}/{name}": x for name, x in figures.items() if x is not None}
    return found


def _totals(selected: Selected) -> dict[str, float]:
    step, plan = mean_step(selected.in_steps), selected.profile.plan
    times = {"wall": step.wall_ms, "busy": step.busy_ms, "idle": step.idle_ms} if step else {}
    main = main_program(selected.in_steps)
    held = None if main == NO_PROGRAM else selected.profile.programs[main].peak_bytes
    found = {
        **{f"step/{name}_ms": ms for name, ms in times.items()},
        **{f"step/parts/{name}_ms": ms for name, ms in ((step and step.parts) or {}).items()},
        **{f"step/{name}": value for name, value in throughput(selected)._asdict().items()},
        "memory/total_bytes": sum(held.values()) if held else None,
        "memory/headroom_bytes": plan.headroom_bytes if plan else None,
    }
    return {name: value for name, value in found.items() if value is not None}


def summary_json(selected: Selected) -> str:
    """Under 10 kB. Its lists and texts are cut until it is."""
    in_steps, profile = selected.in_steps, selected.profile
    rows = sorted(module_stats(in_steps), key=lambda row: -row.self_ms)[:_MOST_ROWS]
    modules = [per_step(row, in_steps) for row in rows]
    lists: dict[str, list[dict[str, Any]]] = {
        "findings": findings_data(selected),
        "warnings": warnings_data(profile.warnings),
        "modules": [
            {"path": x.path, "self_ms": x.self_ms, "total_ms": x.total_ms, "source": x.source}
            for x in modules
        ],
        "ops": [
            {
                "what": what_it_computes(op, selected),
                "kind": op.kind,
                "path": op.paths[0],
                "ms": in_steps.per_step(op.ms),
            }
            for op in whole_ops(in_steps, None, "total")[:_MOST_ROWS]
        ],
    }
    head = {"schema": SCHEMA, "predicted": bool(profile.plan), "scalars": _totals(selected)}
    count, width = _MOST_ROWS, _LONGEST_TEXT
    while True:
        cut = {name: [_cut(row, width) for row in each[:count]] for name, each in lists.items()}
        if len(text := json.dumps(head | cut)) <= _MOST_BYTES or not count:
            return text
        count, width = count - 1, max(width * 3 // 4, 60)


def _cut(row: dict[str, Any], width: int) -> dict[str, Any]:
    return {key: shortened(x, width) if isinstance(x, str) else x for key, x in row.items()}
