"""Time by step, by device and by host."""

from dataclasses import replace

import numpy as np

from nnxprof.processing.profile.model import NO_STEP, ModuleTimes, Profile
from nnxprof.processing.profile.selection import (
    EVERYTHING,
    Selection,
    host_of_devices,
    select_runs,
    select_times,
)
from nnxprof.processing.profile.tree import in_subtree, subtree
from nnxprof.processing.tables import Floats, Ints, distinct, group, total


def step_times(
    profile: Profile, selection: Selection = EVERYTHING, path: str | None = None
) -> dict[int, float]:
    """By step, the time of a module and its children, or of everything, on the mean device."""
    steps, own = step_matrix(profile, selection, path)
    return dict(zip(steps.tolist(), own.sum(axis=0).tolist(), strict=True))


def step_matrix(
    profile: Profile, selection: Selection = EVERYTHING, path: str | None = None
) -> tuple[Ints, Floats]:
    """The steps, and the self time on the mean device of each module (rows) in each (columns).

    With `path`, the rows are those of its subtree alone.
    """
    times, runs = select_times(profile, selection), select_runs(profile, selection)
    runs = runs.take(runs.step != NO_STEP)
    steps = distinct(runs.step)
    devices = np.bincount(np.searchsorted(steps, runs.step[group(runs.step, runs.device)[0]]))
    rows = subtree(profile, path)
    times = times.take((times.step != NO_STEP) & in_subtree(profile, path, times.module))
    times = replace(times, module=times.module - rows.start)
    return steps, time_matrix(
        times, np.searchsorted(steps, times.step), len(steps), len(rows)
    ) / devices


def device_times(
    profile: Profile, selection: Selection = EVERYTHING, path: str | None = None
) -> Floats:
    """For each of `profile.devices`, the time of a module and its children, or of everything."""
    times = select_times(profile, selection)
    return total(
        times.device, times.ms * in_subtree(profile, path, times.module), len(profile.devices)
    )


def host_times(profile: Profile, selection: Selection = EVERYTHING) -> Floats:
    """For each of `profile.hosts`, the busy time of its mean device."""
    host = host_of_devices(profile)
    busy = total(host, device_times(profile, selection), len(profile.hosts))
    busy /= np.bincount(host, minlength=len(busy)).clip(1)
    return busy


def time_matrix(times: ModuleTimes, column: Ints, columns: int, rows: int) -> Floats:
    """Self time, summed by module (rows) and by each time's value in `column`."""
    flat = times.module.astype(np.int64, copy=False) * columns + column
    return total(flat, times.ms, rows * columns).reshape(rows, columns)
