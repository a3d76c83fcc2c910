"""A profile as JSON, as flat rows for CSV, and in brief for loggers and coding agents."""

import json
from typing import Any

from msgspec import to_builtins

from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.base.text import shortened
from nnxprof.processing.findings.find import findings
from nnxprof.processing.profile.model import NO_PROGRAM, Plan, Profile
from nnxprof.processing.profile.modules import Module, module_stats, per_step
from nnxprof.processing.profile.ops import loops, op_stats, what_it_computes, whole_ops
from nnxprof.processing.profile.programs import (
    compilations,
    compile_time,
    main_program,
    program_runs,
)
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import collectives
from nnxprof.processing.profile.steps import device_times, mean_step, step_times
from nnxprof.processing.profile.summary import summary, throughput
from nnxprof.report.data.encoding import json_data
from nnxprof.report.wording.plans import edits_of, summary_of

SCHEMA = 1
_MOST_BYTES = 9_900  # The limit on the size of `summary_json`.
_MOST_ROWS, _LONGEST_TEXT = 12, 640


def report_data(selected: Selected, depth: int | None = None) -> dict[str, Any]:
    """Apart from `step`, times are totals over the selected steps and devices."""
    profile, step = selected.profile, mean_step(selected)
    return {
        "schema": SCHEMA,
        "backend": profile.backend,
        **summary(selected)._asdict(),
        "step": json_data(step),
        **compile_time(selected)._asdict(),
        **throughput(selected)._asdict(),
        **plan_data(profile),
        "modules": json_data(module_stats(selected, depth)),
        "programs": [
            {"name": name, "runs": runs, "busy_ms": ms} for name, runs, ms in program_runs(selected)
        ],
        "collectives": json_data(collectives(selected)),
        "loops": json_data(loops(selected)),
        "compilations": json_data(compilations(selected)),
        "device_times": devices_data(selected),
        "step_ms": list(step_times(selected).values()),
        "warnings": json_data(profile.warnings),
        "findings": json_data(findings(selected)),
    }


def plan_data(profile: Profile) -> dict[str, Any]:
    plan = profile.plan
    return {
        "predicted": plan is not None,
        "target": plan.target if plan else None,
        "fits": plan.fits if plan else None,
        "tight": plan.is_tight if plan else None,
        "headroom_bytes": plan.headroom_bytes if plan else None,
        "usable_bytes": plan.usable_bytes if plan else None,
        "added_remat": dict(plan.added_remat) if plan else None,
        "changes": _changes_data(plan) if plan else None,
    }


def _changes_data(plan: Plan) -> list[dict[str, Any]]:
    """Return the changes that `nnxprof.tune` made, in order."""
    return [
        {
            "code": change.code,
            "summary": summary_of(change, plan),
            "exact": change.exact,
            "path": change.path,
            **dict(zip(("before", "after"), to_builtins(change.gain or (None, None)), strict=True)),
            "edits": to_builtins(edits_of(change, plan)),
        }
        for change in plan.changes
    ]


def marked_rows(rows: list[dict[str, Any]], profile: Profile) -> list[dict[str, Any]]:
    """Add a `predicted` column to a plan's rows, since a flat table has no heading to say so."""
    return [row | {"predicted": True} for row in rows] if profile.plan else rows


def devices_data(selected: Selected) -> list[dict[str, Any]]:
    profile, selection = selected.profile, selected.selection
    times = device_times(selected).tolist()
    return [
        {
            "host": profile.hosts[device.host].name,
            "device": device.name,
            "model": device.model,
            "busy_ms": times[number],
        }
        for number, device in enumerate(profile.devices)
        if selection.host in (None, device.host) and selection.device in (None, number)
    ]


def ops_data(
    selected: Selected, path: str | None, sort: str | None = None, top: int | None = None
) -> list[dict[str, Any]]:
    """Each op's part in each module, slowest first. `sort` and `top` go by the whole ops."""
    parts = op_stats(selected, path)
    if sort or top:
        chosen = whole_ops(selected, path, sort or "total")[:top]
        rank = {id(op): number for number, op in enumerate(chosen)}
        parts = sorted((x for x in parts if id(x.whole) in rank), key=lambda x: rank[id(x.whole)])
    whole = ("floor_ms", "flops_per_s", "registers", "occupancy")
    return [
        {
            "name": op.name,
            "program": selected.profile.programs[op.program].name if op.program >= 0 else None,
            "path": op.path,
            "phase": op.whole.phase,
            "self_ms": op.ms,
            "op_ms": op.op_ms,
            "estimated": op.estimated,
            "flops": op.flops,
            "source": op.whole.source,
            "flops_estimated": op.estimated_flops,
            "in_flight_ms": op.in_flight_ms,
            "bytes_per_s": op.whole.bytes_per_s,
            "whole_ms": op.whole.ms,
            "kind": op.whole.kind,
            "what": what_it_computes(op.whole, selected),
            **{key: getattr(op.whole, key) for key in whole},
        }
        for op in parts
    ]


def flat_rows(rows: list[Module]) -> list[dict[str, Any]]:
    """Return one flat record for each module, with a column for each phase."""
    flat = []
    for row in rows:
        record: dict[str, Any] = {}
        for key, value in json_data(row).items():
            if key == "phases":
                record |= {f"{phase}_ms": value.get(phase, 0.0) for phase in PHASES}
            elif key == "weights":
                record[key] = (
                    value and "; ".join(f"{x['name']} {x['spec'] or x['shape']}" for x in value)
                ) or None
            else:
                record[key] = " ".join(value) if isinstance(value, list) else value
        flat.append(record)
    return flat


def scalars(selected: Selected, depth: int | None) -> dict[str, float]:
    """Return the figures that a logger gets, for one step on one device."""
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
    held = None if main == NO_PROGRAM else selected.profile.programs[main].total_bytes
    found = {
        **{f"step/{name}_ms": ms for name, ms in times.items()},
        **{f"step/parts/{name}_ms": ms for name, ms in ((step and step.parts) or {}).items()},
        **{f"step/{name}": value for name, value in throughput(selected)._asdict().items()},
        "memory/total_bytes": held or None,
        "memory/headroom_bytes": plan.headroom_bytes if plan else None,
    }
    return {name: value for name, value in found.items() if value is not None}


def summary_json(selected: Selected) -> str:
    """Return a summary, cut to under 10 kB. A tuning's edits are never cut, and do not count."""
    in_steps, profile = selected.in_steps, selected.profile
    rows = sorted(module_stats(in_steps), key=lambda row: -row.self_ms)[:_MOST_ROWS]
    modules = [per_step(row, in_steps) for row in rows]
    lists: dict[str, list[dict[str, Any]]] = {
        "findings": json_data(findings(selected)),
        "warnings": json_data(profile.warnings),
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
    if profile.plan:
        head |= {"fits": profile.plan.fits, "changes": _changes_data(profile.plan)}
    room = _MOST_BYTES + len(json.dumps(head.get("changes", []))) - len("[]")
    count, width = _MOST_ROWS, _LONGEST_TEXT
    while True:
        cut = {name: [_cut(row, width) for row in each[:count]] for name, each in lists.items()}
        if len(text := json.dumps(head | cut)) <= room or not count:
            return text
        count, width = count - 1, max(width * 3 // 4, 60)


def _cut(row: dict[str, Any], width: int) -> dict[str, Any]:
    return {key: shortened(x, width) if isinstance(x, str) else x for key, x in row.items()}
