"""A profile's times, step by step, on the rows of a tree that it shares with another profile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nnxprof.processing.paths import PHASES
from nnxprof.processing.profile.model import NO_STEP, ModuleNode, ModuleTimes, Profile
from nnxprof.processing.profile.modules import Module, module_stats
from nnxprof.processing.profile.selection import Selection, select_runs, select_times
from nnxprof.processing.profile.summary import Summary, summary
from nnxprof.processing.tables import Floats, Ints, group, split, total


@dataclass(frozen=True)
class Side:
    """One of the two captures."""

    profile: Profile
    selection: Selection
    whole: Summary
    rows: dict[str, Module]

    @classmethod
    def of(cls, profile: Profile, selection: Selection) -> Self:
        rows = {row.path: row for row in module_stats(profile, selection)}
        return cls(profile, selection, summary(profile, selection), rows)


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


def take_samples(old: Side, new: Side, tree: Sequence[ModuleNode]) -> tuple[Samples, Samples]:
    (old_times, old_keys), (new_times, new_keys) = _in_steps(old, tree), _in_steps(new, tree)
    pieces = np.union1d(old_keys, new_keys)
    return _samples(old, old_times, old_keys, pieces), _samples(new, new_times, new_keys, pieces)


def _in_steps(side: Side, tree: Sequence[ModuleNode]) -> tuple[ModuleTimes, Ints]:
    """The times that belong to a step, and the key of each one's piece."""
    times = select_times(side.profile, side.selection)
    times = times.take(times.step != NO_STEP)
    numbers = {module.path: row for row, module in enumerate(tree)}
    rows = np.array([numbers.get(module.path, -1) for module in side.profile.modules], np.int64)
    return times, rows[times.module] * len(PHASES) + times.phase


def _samples(side: Side, times: ModuleTimes, keys: Ints, pieces: Ints) -> Samples:
    runs = select_runs(side.profile, side.selection)
    runs = runs.take(runs.step != NO_STEP)
    steps, devices = np.unique(runs.step[group(runs.step, runs.device)[0]], return_counts=True)
    shape = len(pieces), len(steps)
    place = np.searchsorted(pieces, keys) * len(steps) + np.searchsorted(steps, times.step)
    ms, *work = (
        total(place, values, shape[0] * shape[1]).reshape(shape) / devices
        for values in (times.ms, times.flops, times.bytes)
    )
    usual_work = np.median(work, axis=2).T if ms.size else np.zeros((len(pieces), 2))
    module, phase = np.divmod(pieces, len(PHASES))
    return Samples(module, phase, ms, usual_work, _idle_ms(side, steps) / devices)


def _idle_ms(side: Side, steps: Ints) -> Floats:
    """For each step, the sum of how long each device ran nothing since its step before."""
    program = side.selection.program
    runs = select_runs(side.profile, replace(side.selection, program=None, step=None))
    pause = np.full(len(runs), np.nan)  # Before each run. A device's first has none to measure.
    for rows in split(runs.device):
        rows = rows[np.argsort(runs.start_ms[rows])]
        reach = np.maximum.accumulate(runs.end_ms[rows])
        pause[rows[1:]] = (runs.start_ms[rows[1:]] - reach[:-1]).clip(0)
    keep = np.isin(runs.step, steps) & (program is None or runs.program == program)
    runs, pause = runs.take(keep), pause[keep]
    first = np.isnan(pause)
    column = np.searchsorted(steps, runs.step)
    within = (runs.end_ms - runs.start_ms - runs.busy_ms).clip(0)
    waits = total(column, np.nan_to_num(pause), len(steps))
    # The wait before the capture's first step was not seen, so a later step's stands in for it.
    unseen = total(column, first, len(steps)) > 0
    if not unseen.all():
        waits[unseen] = np.maximum(waits[unseen], np.median(waits[~unseen]))
    return waits + total(column, within, len(steps))
