"""The Modules view: the summary, the tree, and the groups that the tree can be arranged in."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import numpy as np

from nnxprof.processing.findings.outliers import LayerTimes, SlowLayer
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.paths import name_of, parent_of, parts_of
from nnxprof.processing.profile.floor import floor_ms
from nnxprof.processing.profile.groups import by_class, folds, odd_ones
from nnxprof.processing.profile.model import Profile
from nnxprof.processing.profile.modules import Module, combined, is_estimate, module_stats
from nnxprof.processing.profile.selection import Selection
from nnxprof.processing.profile.summary import Summary, pace, program_share, summary
from nnxprof.processing.profile.throughput import throughput
from nnxprof.report.dashboard.views.query import Json, Query, selection_of
from nnxprof.report.data.profile import findings_data


def modules(capture: Capture, query: Query) -> Json:
    selection = selection_of(capture, query)
    whole = summary(capture.profile, selection)
    stats = module_stats(capture.profile, selection)
    floor = floor_ms(capture.profile, selection, whole)
    found = findings_data(capture.profile, selection)
    slow = {each["path"] for each in found if each["code"] == "slow-sibling"}
    slow.update(_slow_and_odd(capture.profile, selection, stats, whole))
    return {
        "per": "step" if whole.steps else "capture",
        **pace(capture.profile, selection, whole)._asdict(),
        "floor_ms": floor and floor / max(whole.steps, 1),
        "busy_ms": whole.per_step(whole.busy_ms),
        "program_share": program_share(capture.profile, selection, whole),
        "steps": whole.steps,
        "devices": whole.devices,
        "hosts": whole.hosts,
        "findings": found,
        "coverage": whole.coverage,
        "compile_ms": whole.compile_ms,
        "compile_device_ms": whole.compile_device_ms,
        **throughput(capture.profile, selection, whole)._asdict(),
        "peak_flops_per_s": whole.peak_flops_per_s,
        "peak_bytes_per_s": whole.peak_bytes_per_s,
        "rows": [_module(row, whole) | {"is_slow": row.path in slow} for row in stats],
        "folds": list(_folds(capture.profile, selection, stats, whole)),
        "classes": _classes(stats, whole),
    }


def _module(row: Module, whole: Summary) -> Json:
    return {
        "id": row.path,
        "name": name_of(row.path),
        "parent": parent_of(row.path) or None,
        "class": row.class_name,
        "total_ms": whole.per_step(row.total_ms),
        "self_ms": whole.per_step(row.self_ms),
        "estimated_ms": whole.per_step(row.estimated_ms),
        "floor_ms": row.floor_ms and whole.per_step(row.floor_ms),
        "is_estimate": is_estimate(row.estimated_ms, row.total_ms),
        "phases": {phase: whole.per_step(ms) for phase, ms in row.phases.items()},
        "calls": row.calls,
        "params": row.params,
        "flops": None if row.flops is None else whole.per_step(row.flops),
        "flops_incomplete": not row.flops_complete,
        "flops_estimated": is_estimate(row.estimated_flops, row.flops),
        "bytes_estimated": is_estimate(row.estimated_bytes, row.bytes_moved),
        "flops_per_s": row.flops_per_s,
        "model_flops": None if row.model_flops is None else whole.per_step(row.model_flops),
        "model_flops_per_s": row.model_flops_per_s,
        "model_utilization": row.model_utilization,
        "intensity": row.flops_per_byte,
        "utilization": row.utilization,
        "bytes_per_s": row.bytes_per_s,
        "bandwidth_utilization": row.bandwidth_utilization,
        "bound": row.bound,
        "peak_bytes": row.peak_bytes,
        "source": row.source,
        "inputs": row.inputs,
        "outputs": row.outputs,
        "repeats": row.repeats,
    }


def _group(name: str, members: Sequence[Module], whole: Summary) -> Json:
    slowest_first = [row.path for row in sorted(members, key=lambda row: -row.total_ms)]
    return _module(combined(members, whole), whole) | {"name": name, "members": slowest_first}


def _folds(
    profile: Profile, selection: Selection, stats: Sequence[Module], whole: Summary
) -> Iterator[Json]:
    if not (found := list(folds(stats))):
        return
    times = LayerTimes(profile, selection, whole)
    numbers = {module.path: number for number, module in enumerate(profile.modules)}
    for fold in found:
        slow = times.slow_among(np.array([numbers[row.path] for row in fold.members]))
        yield _group(fold.name, fold.members, whole) | {
            "id": f"/fold/{fold.members[0].path}",
            "title": fold.pattern,
            "outliers": _outliers(profile, slow, fold.differs),
        }


def _slow_and_odd(
    profile: Profile, selection: Selection, stats: Sequence[Module], whole: Summary
) -> Iterator[str]:
    """The layers that differ from their siblings, as by being wider, and take much longer."""
    if lists := list(odd_ones(stats)):
        times = LayerTimes(profile, selection, whole)
        numbers = {module.path: number for number, module in enumerate(profile.modules)}
        for equal, odd in lists:
            slow = times.slow_among(np.array([numbers[path] for path in (*equal, *odd)]))
            yield from {profile.modules[layer.row].path for layer in slow}.intersection(odd)


def _outliers(profile: Profile, slow: Iterable[SlowLayer], differs: Sequence[bool]) -> list[Json]:
    """Slowest first, each named by the parts of its path that tell it apart."""
    return [
        {
            "name": "/".join(compress(parts_of(profile.modules[layer.row].path), differs)),
            "ratio": layer.ms / layer.usual_ms,
        }
        for layer in sorted(slow, key=lambda layer: -layer.ms)
    ]


def _classes(stats: Sequence[Module], whole: Summary) -> list[Json]:
    return [
        {**_group(name, members, whole), "id": f"/class/{name}", "parent": None}
        for name, members in by_class(stats).items()
    ]
