"""The Modules view: the summary, the tree, and the groups that the tree can be arranged in."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cache
from itertools import compress

import numpy as np

from nnxprof.processing.base.paths import name_of, parent_of, parts_of
from nnxprof.processing.findings.slow_sibling import LayerTimes, SlowLayer
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.layout import Fold, by_class, folds, odd_ones
from nnxprof.processing.profile.modules import Module, combined, module_stats, per_step
from nnxprof.processing.profile.programs import compile_time
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import holders, mean_step, step_numbers
from nnxprof.processing.profile.summary import program_share, summary, throughput, total_floor_ms
from nnxprof.processing.profile.work import is_estimate, peak_bytes_per_s, peak_flops_per_s
from nnxprof.report.dashboard.views.query import Json, Query, selected_by
from nnxprof.report.data.profile import findings_data, module_data


def modules(capture: Capture, query: Query) -> Json:
    selected = selected_by(capture, query).in_steps
    totals, step, floor = summary(selected), mean_step(selected), total_floor_ms(selected)
    stats, found = module_stats(selected), findings_data(selected)
    slow = {each["path"] for each in found if each["code"] == "slow-sibling"}
    layers = _Layers(selected)
    # A layer that differs from its siblings, as by being wider, is in no fold and no finding.
    for equal, odd in odd_ones(stats):
        slow |= layers.slow_among([*equal, *odd]).keys() & odd
    return {
        "step": step and asdict(step),
        "holders": {k: [x._asdict() for x in rows] for k, rows in holders(selected).items()},
        "step_numbers": step_numbers(selected.where(step=None, host=None, device=None)),
        "floor_ms": floor and selected.per_step(floor),
        "busy_ms": selected.per_step(totals.busy_ms),
        "program_share": program_share(selected),
        "steps": totals.steps,
        "devices": totals.devices,
        "hosts": totals.hosts,
        "findings": found,
        "coverage": totals.coverage,
        **compile_time(selected)._asdict(),
        **throughput(selected)._asdict(),
        "peak_flops_per_s": peak_flops_per_s(selected),
        "peak_bytes_per_s": peak_bytes_per_s(selected),
        "rows": [_module(row, selected) | {"is_slow": row.path in slow} for row in stats],
        "folds": [_fold(fold, layers, selected) for fold in folds(stats)],
        "classes": _classes(stats, selected),
    }


def _module(row: Module, selected: Selected) -> Json:
    return module_data(per_step(row, selected)) | {
        "id": row.path,
        "name": name_of(row.path),
        "parent": parent_of(row.path) or None,
        "is_estimate": is_estimate(row.estimated_ms, row.total_ms),
        "flops_estimated": is_estimate(row.estimated_flops, row.flops),
        "bytes_estimated": is_estimate(row.estimated_bytes, row.bytes_moved),
    }


def _group(name: str, members: Sequence[Module], selected: Selected) -> Json:
    slowest_first = [row.path for row in sorted(members, key=lambda row: -row.total_ms)]
    return _module(combined(members, selected), selected) | {"name": name, "members": slowest_first}


class _Layers:
    """Compares layers by path. Their times by step are worked out once, and only if asked for."""

    def __init__(self, selected: Selected) -> None:
        self._modules = selected.profile.modules
        self._numbers = {module.path: number for number, module in enumerate(self._modules)}
        self._times = cache(lambda: LayerTimes(selected))

    def slow_among(self, paths: Iterable[str]) -> dict[str, SlowLayer]:
        slow = self._times().slow_among(np.array([self._numbers[path] for path in paths]))
        return {self._modules[layer.row].path: layer for layer in slow}


def _fold(fold: Fold, layers: _Layers, selected: Selected) -> Json:
    slow = layers.slow_among(row.path for row in fold.members)
    return _group(fold.name, fold.members, selected) | {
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


def _classes(stats: Sequence[Module], selected: Selected) -> list[Json]:
    return [
        {**_group(name, members, selected), "id": f"/class/{name}", "parent": None}
        for name, members in by_class(stats).items()
    ]
