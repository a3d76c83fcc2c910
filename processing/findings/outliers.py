"""When one among equals counts as slow. The findings and the dashboard's badges both ask here."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.tables import Floats, Ints, total
from nnxprof.processing.profile.layout import FAR_MORE
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import step_matrix
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.profile.tree import with_descendants

LEAST_STEPS = 3
LEAST_SIBLINGS = 3  # Of two, the first is often the odd one: its input needs no gradient.
LEAST_EXCESS_MS = 0.5

_SLOW_LAYER = 1.75
_MORE_FLOPS = 1.2
_LEAST_SHARE = 0.03  # Of the busy time.
_MOST_STEPS = 0.8  # A row that is slow in fewer may have been held up by another process.


class SlowLayer(NamedTuple):
    row: int
    ms: float  # In its median step.
    usual_ms: float
    others: Ints
    flops_ratio: float | None  # If it runs more than they do.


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
    """The rows that are slow in most steps (columns), with their time and that of the others."""
    usual = lower_median(ms)
    slow = (ms > factor * usual) & (ms > usual + least_ms) & (usual > 0)
    for row in np.flatnonzero(slow.mean(axis=1) >= _MOST_STEPS).tolist():
        yield row, float(lower_median(ms[row])), float(lower_median(usual))


def lower_median(values: Floats) -> Floats:
    """Along the first axis, and the lower of two."""
    return np.asarray(np.sort(values, axis=0)[(len(values) - 1) // 2])
