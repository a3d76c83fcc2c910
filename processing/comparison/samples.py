"""A profile's times, step by step, on the rows of a tree that it shares with another profile."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.base.tables import Floats, Ints, total
from nnxprof.processing.profile.model import NO_STEP, ModuleNode, ModuleTimes
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import step_table


@dataclass(frozen=True)
class Samples:
    """A piece is a module's own part in one phase. Both captures have the same pieces as rows.

    The smaller a piece, the more often it runs undisturbed, so times are estimated piece by piece.
    """

    module: Ints  # Each piece's row in the tree.
    phase: Ints
    ms: Floats  # In each step (columns), on the mean device.
    work: Floats  # FLOPs and bytes moved (columns), in the median step.
    idle_ms: Floats  # Of each step.

    def scaled(self, factor: float) -> "Samples":
        ms, work, idle_ms = (x * factor for x in (self.ms, self.work, self.idle_ms))
        return Samples(self.module, self.phase, ms, work, idle_ms)


def take_samples(
    old: Selected, new: Selected, tree: Sequence[ModuleNode]
) -> tuple[Samples, Samples]:
    (old_times, old_keys), (new_times, new_keys) = _in_steps(old, tree), _in_steps(new, tree)
    pieces = np.union1d(old_keys, new_keys)
    return _samples(old, old_times, old_keys, pieces), _samples(new, new_times, new_keys, pieces)


def _in_steps(side: Selected, tree: Sequence[ModuleNode]) -> tuple[ModuleTimes, Ints]:
    """The times that belong to a step, and the key of each one's piece."""
    times = side.times.take(side.step_of(side.times) != NO_STEP)
    numbers = {module.path: row for row, module in enumerate(tree)}
    rows = np.array([numbers.get(module.path, -1) for module in side.profile.modules], np.int64)
    return times, rows[times.module] * len(PHASES) + times.phase


def _samples(side: Selected, times: ModuleTimes, keys: Ints, pieces: Ints) -> Samples:
    table, steps = step_table(side), side.steps
    devices = np.bincount(table.step)[steps]
    shape = len(pieces), len(steps)
    place = np.searchsorted(pieces, keys) * len(steps) + np.searchsorted(steps, side.step_of(times))
    ms, *work = (
        total(place, values, shape[0] * shape[1]).reshape(shape) / devices
        for values in (times.ms, times.flops, times.bytes)
    )
    usual_work = np.median(work, axis=2).T if ms.size else np.zeros((len(pieces), 2))
    module, phase = np.divmod(pieces, len(PHASES))
    return Samples(module, phase, ms, usual_work, table.on_mean_device(table.idle_ms))
