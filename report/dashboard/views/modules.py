"""The Modules view: the summary, the tree, and the groups that the tree can be arranged in."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.paths import name_of, parent_of, parts_of
from nnxprof.processing.findings.check import Finding
from nnxprof.processing.findings.find import findings
from nnxprof.processing.findings.slow_sibling import LayerTimes, SlowLayer
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.layout import Fold, by_class, folds, odd_ones
from nnxprof.processing.profile.modules import Module, combined, module_stats, per_step
from nnxprof.processing.profile.programs import CompileTime, compile_time
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import Holder, Part, Step, holders, mean_step, step_names
from nnxprof.processing.profile.summary import (
    Throughput,
    program_share,
    summary,
    throughput,
    total_floor_ms,
)
from nnxprof.processing.profile.work import is_estimate, peak_bytes_per_s, peak_flops_per_s
from nnxprof.report.dashboard.views.shared import Query, selected_by
from nnxprof.report.dashboard.views.timeline import step_window
from nnxprof.report.data.encoding import Inlined

_FOLD, _CLASS = "/fold/", "/class/"  # A group's id starts with one of these, and no path does.


class Outlier(NamedTuple):
    name: str
    ratio: float


class Row:
    """A module, or a group of them. Times and FLOPs are for one step on one device."""

    is_slow: bool  # For a module, whether it is much slower than its siblings.
    members: list[str]  # The paths of a group's modules, slowest first.
    title: str  # A fold's path, with a star for the numbers.
    outliers: list[Outlier]  # A fold's unusually slow layers.

    def __init__(self, row: Module, selected: Selected) -> None:
        self.module: Inlined[Module] = Inlined(per_step(row, selected))
        self.id: str = row.path  # A group gets an id that is not a path.
        self.name: str = name_of(row.path)
        self.parent: str | None = parent_of(row.path) or None
        self.is_estimate: bool = is_estimate(row.estimated_ms, row.total_ms)
        self.flops_estimated: bool = is_estimate(row.estimated_flops, row.flops)
        self.bytes_estimated: bool = is_estimate(row.estimated_bytes, row.bytes_moved)


class Modules:
    def __init__(self, capture: Capture, query: Query) -> None:
        selected = selected_by(capture, query).in_steps
        totals, floor = summary(selected), total_floor_ms(selected)
        stats, found = module_stats(selected), findings(selected)
        slow = {each.path for each in found if each.code == "slow-sibling"}
        layer_times = cache(lambda: LayerTimes(selected))  # It is worked out only if asked for.

        def slow_among(paths: Iterable[str]) -> dict[str, SlowLayer]:
            rows = np.array([selected.profile.subtrees[path].start for path in paths])
            return {selected.profile.modules[x.row].path: x for x in layer_times().slow_among(rows)}

        # A layer that differs from its siblings, as by being wider, is in no fold and no finding.
        for equal, odd in odd_ones(stats):
            slow |= slow_among([*equal, *odd]).keys() & odd
        every_step = selected.where(step=None, host=None, device=None)
        self.step: Step | None = mean_step(selected)
        self.holders: Mapping[Part, list[Holder]] = holders(selected)
        self.step_names: list[str] = step_names(every_step)
        self.step_window_ms: tuple[float, float] | None = step_window(selected)
        self.floor_ms: float | None = floor and selected.per_step(floor)
        self.busy_ms: float = selected.per_step(totals.busy_ms)
        self.program_share: float | None = program_share(selected)
        self.steps: int = totals.steps
        self.devices: int = totals.devices
        self.hosts: int = totals.hosts
        self.findings: list[Finding] = found
        self.coverage: float | None = totals.coverage
        self.compile_time: Inlined[CompileTime] = Inlined(compile_time(selected))
        self.throughput: Inlined[Throughput] = Inlined(throughput(selected))
        self.peak_flops_per_s: float | None = peak_flops_per_s(selected)
        self.peak_bytes_per_s: float | None = peak_bytes_per_s(selected)
        self.rows: list[Row] = [Row(row, selected) for row in stats]  # Parents first.
        for row in self.rows:
            row.is_slow = row.id in slow
        self.folds: list[Row] = [
            _fold(fold, slow_among(row.path for row in fold.members), selected)
            for fold in folds(stats)
        ]
        self.classes: list[Row] = [_class(*each, selected) for each in by_class(stats).items()]


def members_of(row_id: str, selected: Selected) -> set[str]:
    """The paths of the modules that a row stands for."""
    stats = module_stats(selected)
    groups = {_FOLD + fold.members[0].path: fold.members for fold in folds(stats)}
    groups |= {_CLASS + name: members for name, members in by_class(stats).items()}
    return {row.path for row in groups.get(row_id, ())} or {row_id}


def _group(name: str, members: Sequence[Module], selected: Selected) -> Row:
    group = Row(combined(members, selected), selected)
    group.name = name
    group.members = [row.path for row in sorted(members, key=lambda row: -row.total_ms)]
    return group


def _fold(fold: Fold, slow: dict[str, SlowLayer], selected: Selected) -> Row:
    group = _group(fold.name, fold.members, selected)
    group.id, group.title = _FOLD + fold.members[0].path, fold.pattern
    group.outliers = _outliers(slow, fold.differs)
    return group


def _outliers(slow: dict[str, SlowLayer], differs: Sequence[bool]) -> list[Outlier]:
    """List the slow layers, slowest first, named by the parts of their paths that differ."""
    return [
        Outlier("/".join(compress(parts_of(path), differs)), layer.ms / layer.usual_ms)
        for path, layer in sorted(slow.items(), key=lambda item: -item[1].ms)
    ]


def _class(name: str, members: Sequence[Module], selected: Selected) -> Row:
    group = _group(name, members, selected)
    group.id, group.parent = _CLASS + name, None
    return group
