"""A profile as JSON, and as flat rows for CSV."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from nnxprof.processing.errors import Notice
from nnxprof.processing.paths import PHASES
from nnxprof.processing.profile.communication import collectives
from nnxprof.processing.profile.compilations import compilations
from nnxprof.processing.profile.floor import floor_ms
from nnxprof.processing.profile.loops import loops
from nnxprof.processing.profile.model import Profile
from nnxprof.processing.profile.modules import Module, module_stats
from nnxprof.processing.profile.ops import op_stats
from nnxprof.processing.profile.programs import program_runs
from nnxprof.processing.profile.selection import EVERYTHING, Selection
from nnxprof.processing.profile.series import device_times, step_times
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.profile.throughput import throughput
from nnxprof.report.wording.findings import findings

SCHEMA = 1


def report_data(
    profile: Profile, selection: Selection = EVERYTHING, depth: int | None = None
) -> dict[str, Any]:
    """Times are totals over the selected steps and devices."""
    whole = summary(profile, selection)
    return {
        "schema": SCHEMA,
        "backend": profile.backend,
        "hosts": whole.hosts,
        "devices": whole.devices,
        "steps": whole.steps,
        "wall_ms": whole.wall_ms,
        "busy_ms": whole.busy_ms,
        "op_ms": whole.op_ms,
        "compile_ms": whole.compile_ms,
        "compile_device_ms": whole.compile_device_ms,
        "coverage": whole.coverage,
        **throughput(profile, selection, whole)._asdict(),
        **plan_data(profile),
        "floor_ms": floor_ms(profile, selection, whole),
        "modules": [module_data(row) for row in module_stats(profile, selection, depth)],
        "programs": [
            {"name": name, "runs": runs, "busy_ms": ms}
            for name, runs, ms in program_runs(profile, selection)
        ],
        "collectives": collectives_data(profile, selection),
        "loops": list(map(asdict, loops(profile, selection))),
        "compilations": compilations_data(profile, selection),
        "device_times": devices_data(profile, selection),
        "step_ms": list(step_times(profile, selection).values()),
        "warnings": warnings_data(profile.warnings),
        "findings": findings_data(profile, selection),
    }


def plan_data(profile: Profile) -> dict[str, Any]:
    plan = profile.plan
    return {
        "predicted": plan is not None,
        "target": plan.target if plan else None,
        "fits": plan.fits if plan else None,
        "headroom_bytes": plan.headroom_bytes if plan else None,
        "usable_bytes": plan.usable_bytes if plan else None,
    }


def marked_rows(rows: list[dict[str, Any]], profile: Profile) -> list[dict[str, Any]]:
    """A table has no heading to say that it is a plan's, so a plan's gets a column."""
    return [row | {"predicted": True} for row in rows] if profile.plan else rows


def collectives_data(profile: Profile, selection: Selection) -> list[dict[str, Any]]:
    return list(map(asdict, collectives(profile, selection)))


def compilations_data(profile: Profile, selection: Selection) -> list[dict[str, Any]]:
    return list(map(asdict, compilations(profile, selection)))


def warnings_data(warnings: Iterable[Notice]) -> list[dict[str, Any]]:
    return [{"code": each.code, "message": each.message} for each in warnings]


def findings_data(profile: Profile, selection: Selection) -> list[dict[str, Any]]:
    return [
        {"code": x.code, "message": x.message, "at_stake_ms": x.at_stake_ms, "path": x.path}
        for x in findings(profile, selection)
    ]


def module_data(row: Module) -> dict[str, Any]:
    return {
        "path": row.path,
        "class": row.class_name,
        "params": row.params,
        "total_ms": row.total_ms,
        "self_ms": row.self_ms,
        "phases": dict(row.phases),
        "estimated_ms": row.estimated_ms,
        "collective_ms": row.collective_ms,
        "device_min_ms": row.device_min_ms,
        "device_max_ms": row.device_max_ms,
        "flops": row.flops,
        "recompute_flops": row.recompute_flops,
        "flops_complete": row.flops_complete,
        "bytes_moved": row.bytes_moved,
        "flops_per_s": row.flops_per_s,
        "flops_per_byte": row.flops_per_byte,
        "utilization": row.utilization,
        "bound": row.bound,
        "peak_bytes": row.peak_bytes,
        "calls": row.calls,
        "repeats": row.repeats,
        "inputs": row.inputs,
        "outputs": row.outputs,
        "source": row.source,
        "model_flops": row.model_flops,
        "model_flops_per_s": row.model_flops_per_s,
        "model_utilization": row.model_utilization,
        "estimated_flops": row.estimated_flops,
        "estimated_bytes": row.estimated_bytes,
        "bytes_per_s": row.bytes_per_s,
        "bandwidth_utilization": row.bandwidth_utilization,
        "weights": None if row.weights is None else list(map(asdict, row.weights)),
        "floor_ms": row.floor_ms,
    }


def devices_data(profile: Profile, selection: Selection) -> list[dict[str, Any]]:
    times = device_times(profile, selection).tolist()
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


def ops_data(profile: Profile, path: str | None, selection: Selection) -> list[dict[str, Any]]:
    """Each op's part in each module and phase, slowest first."""
    return [
        {
            "name": op.name,
            "program": profile.programs[op.program].name if op.program >= 0 else None,
            "path": op.path,
            "phase": op.phase,
            "self_ms": op.ms,
            "op_ms": op.op_ms,
            "estimated": op.estimated,
            "flops": op.flops,
            "source": op.source,
            "flops_estimated": op.estimated_flops,
            "in_flight_ms": op.in_flight_ms,
            "bytes_per_s": op.bytes_per_s,
        }
        for op in op_stats(profile, path, selection)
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
