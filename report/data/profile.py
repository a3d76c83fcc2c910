"""A profile as JSON, and as flat rows for CSV."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.findings.find import findings
from nnxprof.processing.profile.model import Profile
from nnxprof.processing.profile.modules import Module, module_stats
from nnxprof.processing.profile.ops import loops, op_stats, what_it_computes, whole_ops
from nnxprof.processing.profile.programs import compilations, compile_time, program_runs
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import collectives
from nnxprof.processing.profile.steps import device_times, mean_step, step_times
from nnxprof.processing.profile.summary import summary, throughput

SCHEMA = 1


def report_data(selected: Selected, depth: int | None = None) -> dict[str, Any]:
    """Apart from `step`, times are totals over the selected steps and devices."""
    profile, step = selected.profile, mean_step(selected)
    return {
        "schema": SCHEMA,
        "backend": profile.backend,
        **summary(selected)._asdict(),
        "step": step and asdict(step),
        **compile_time(selected)._asdict(),
        **throughput(selected)._asdict(),
        **plan_data(profile),
        "modules": [module_data(row) for row in module_stats(selected, depth)],
        "programs": [
            {"name": name, "runs": runs, "busy_ms": ms} for name, runs, ms in program_runs(selected)
        ],
        "collectives": collectives_data(selected),
        "loops": list(map(asdict, loops(selected))),
        "compilations": compilations_data(selected),
        "device_times": devices_data(selected),
        "step_ms": list(step_times(selected).values()),
        "warnings": warnings_data(profile.warnings),
        "findings": findings_data(selected),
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
    }


def marked_rows(rows: list[dict[str, Any]], profile: Profile) -> list[dict[str, Any]]:
    """A table has no heading to say that it is a plan's, so a plan's gets a column."""
    return [row | {"predicted": True} for row in rows] if profile.plan else rows


def collectives_data(selected: Selected) -> list[dict[str, Any]]:
    return list(map(asdict, collectives(selected)))


def compilations_data(selected: Selected) -> list[dict[str, Any]]:
    return list(map(asdict, compilations(selected)))


def warnings_data(warnings: Iterable[Notice]) -> list[dict[str, Any]]:
    return list(map(asdict, warnings))


def findings_data(selected: Selected) -> list[dict[str, Any]]:
    return list(map(asdict, findings(selected)))


def module_data(row: Module) -> dict[str, Any]:
    data = {"class" if name == "class_name" else name: x for name, x in vars(row).items()}
    weights = None if row.weights is None else list(map(asdict, row.weights))
    return data | {"phases": dict(row.phases), "weights": weights}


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
    """One flat record a module, with a column for each phase."""
    flat = []
    for row in rows:
        record: dict[str, Any] = {}
        for key, value in module_data(row).items():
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
