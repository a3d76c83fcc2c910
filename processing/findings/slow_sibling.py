"""`slow-sibling`: one of several equal layers is much slower. The dashboard's badges use it too."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.paths import is_within, name_of
from nnxprof.processing.base.tables import Floats, Ints, lower_median, total
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import LEAST_STEPS, Check, Finding, Unclaimed, holder
from nnxprof.processing.profile.layout import FAR_MORE
from nnxprof.processing.profile.model import ModuleNode, Profile
from nnxprof.processing.profile.ops import whole_ops
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import step_matrix
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.profile.tree import subtree, with_descendants

LEAST_SIBLINGS = 3  # Of two, the first is often the odd one: its input needs no gradient.
LEAST_EXCESS_MS = 0.5

_SLOW_LAYER = 1.75
_MORE_FLOPS = 1.2
_LEAST_SHARE = 0.03  # Of the busy time.
_MOST_STEPS = 0.8  # A row that is slow in fewer steps may have been held up by another process.


class SlowLayer(NamedTuple):
    row: int
    ms: float  # In its median step.
    usual_ms: float
    others: Ints
    flops_ratio: float | None  # Its FLOPs over the others', if it runs more.


class LayerTimes:
    """Each module's time in each step, for comparing equal layers."""

    def __init__(self, selected: Selected) -> None:
        profile, self.self_ms = selected.profile, step_matrix(selected)
        self._ms = with_descendants(profile.modules, self.self_ms)
        self._least_ms = max(
            _LEAST_SHARE * selected.per_step(summary(selected).busy_ms), LEAST_EXCESS_MS
        )
        times = selected.times
        own_flops = total(times.module, times.flops, len(profile.modules))
        self._flops = with_descendants(profile.modules, own_flops)

    def slow_among(self, rows: Ints) -> Iterator[SlowLayer]:
        rows = rows[self._ms[rows].any(axis=1)]
        if len(rows) < LEAST_SIBLINGS:
            return
        is_repeated = self._ms.shape[1] >= LEAST_STEPS  # If not, only more FLOPs rule out noise.
        for member, ms, usual_ms in slow_rows(self._ms[rows], _SLOW_LAYER, self._least_ms):
            row, others = int(rows[member]), np.delete(rows, member)
            usual_flops = lower_median(self._flops[others])
            does_more = self._flops[row] > (_MORE_FLOPS if is_repeated else FAR_MORE) * usual_flops
            if does_more or (is_repeated and self._is_always_slow(row, others)):
                ratio = float(self._flops[row] / usual_flops) if does_more and usual_flops else None
                yield SlowLayer(row, ms, usual_ms, others, ratio)

    def _is_always_slow(self, row: int, others: Ints) -> bool:
        """Another process can interrupt one layer in most steps, but hardly in all."""
        quick = np.sort(self._ms[row])[self._ms.shape[1] // 20]
        return bool(quick > _SLOW_LAYER * lower_median(self._ms[others].mean(axis=1)))


def slow_rows(ms: Floats, factor: float, least_ms: float) -> Iterator[tuple[int, float, float]]:
    """Yield each row that is slow in most steps (columns), its time, and the usual time."""
    usual = lower_median(ms)
    slow = (ms > factor * usual) & (ms > usual + least_ms) & (usual > 0)
    for row in np.flatnonzero(slow.mean(axis=1) >= _MOST_STEPS).tolist():
        yield row, float(lower_median(ms[row])), float(lower_median(usual))


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    profile = selected.profile
    if not (alike := families(profile.modules)):
        return
    times, named = LayerTimes(selected), list[str]()
    for slow in (each for family in alike for each in times.slow_among(family)):
        path, excess_ms = profile.modules[slow.row].path, slow.ms - slow.usual_ms
        if any(is_within(path, outer) for outer in named):
            continue
        named.append(path)
        inner = _inner_path(profile, lower_median(times.self_ms.T), slow.row, slow.others)
        where = f", mostly in {inner}" if inner else ""
        advice = "Compare its ops and IR with theirs, for another dtype, sharding or code path."
        if ratio := slow.flops_ratio:
            advice = f"It runs {ratio:.1f}× their FLOPs: look for an option set on it alone."
        message = (
            f"{path} takes {duration(slow.ms)} a step where its {len(slow.others):,} equal "
            f"siblings take {duration(slow.usual_ms)} (+{duration(excess_ms)}){where}. {advice}"
        )
        own = [op for op in whole_ops(selected, path) if is_within(op.paths[0], path)]
        explained_ms = selected.per_step(sum(op.ms for op in own)) - unclaimed.ms(own)
        at_stake_ms = unclaimed.claim_ms(own, excess_ms - explained_ms)
        source = profile.modules[slow.row].record.source
        yield Finding("slow-sibling", message, at_stake_ms, path, source)


def families(modules: tuple[ModuleNode, ...]) -> list[Ints]:
    """Group the siblings of equal class, size, shapes and calls. Outer groups come first."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for row, module in enumerate(modules):
        record, name = module.record, name_of(module.path)
        stem = name.rstrip("0123456789")
        if record.inputs is not None:
            alike = (record.class_name, record.params, record.inputs, record.outputs, record.calls)
            members[module.parent, stem, alike].append(row)
    return [np.array(rows) for rows in members.values() if len(rows) >= LEAST_SIBLINGS]


def _inner_path(profile: Profile, own: Floats, row: int, others: Ints) -> str | None:
    path, excess = profile.modules[row].path, np.zeros(len(own))
    rows = {module.path: number for number, module in enumerate(profile.modules)}
    for inner in subtree(profile, path):
        tail = profile.modules[inner].path.removeprefix(path)
        twins = [rows.get(profile.modules[other].path + tail) for other in others.tolist()]
        excess[inner] = own[inner] - lower_median(
            np.array([0 if x is None else own[x] for x in twins])
        )
    inner_path = holder(profile, excess)
    return inner_path if inner_path != path else None


CHECK = Check(("slow-sibling",), _find)
