"""The Modules view: the summary, the tree, and the groups that the tree can be arranged in."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress

import numpy as np

from nnxprof.processing.findings.outliers import LayerTimes, SlowLayer
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.paths import name_of, parent_of, parts_of
from nnxprof.processing.profile.floor import floor_ms
from nnxprof.processing.profile.groups import Fold, by_class, folds, odd_ones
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
    layers = _Layers(capture.profile, selection, whole)
    # A layer that differs from its siblings, as by being wider, is in no fold and no finding.
    for equal, odd in odd_ones(stats):
        slow |= layers.slow_among([*equal, *odd]).keys() & odd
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
        "folds": [_fold(fold, layers, whole) for fold in folds(stats)],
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


class _Layers:
    """Compares layers by path. Their times by step are worked out once, and only if asked for."""

    def __init__(self, profile: Profile, selection: Selection, whole: Summary) -> None:
        self._modules = profile.modules
        self._numbers = {module.path: number for number, module in enumerate(profile.modules)}
        self._times = cache(lambda: LayerTimes(profile, selection, whole))

    def slow_among(self, paths: Iterable[str]) -> dict[str, SlowLayer]:
        slow = self._times().slow_among(np.array([self._numbers[path] for path in paths]))
        return {self._modules[layer.row].path: layer for layer in slow}


def _fold(fold: Fold, layers: _Layers, whole: Summary) -> Json:
    slow = layers.slow_among(row.path for row in fold.members)
    return _group(fold.name, fold.members, whole) | {
        "id": f"/fold/{fold.members[0].path}",
        "title": fold.pattern,
        "outliers": _outliers(slow, fold.differs),
    }


def _outliers(slow: dict[str, SlowLayer], differs: Sequence[bool]) -> list[Json]:
    """Slowest first, each named by the parts of its path that tell it apart."""
    return [
        {"name": "/".join(compress(parts_of(path), differs)), "ratio": layer.ms / layer.usual_ms}
        for path, layer in sorted(slow.items(), key=lambda item: -item[1].ms)
    ]


def _classes(stats: Sequence[Module], whole: Summary) -> list[Json]:
    return [
        {**_group(name, members, whole), "id": f"/class/{name}", "parent": None}
        for name, members in by_class(stats).items()
    ]
