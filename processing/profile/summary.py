"""The figures of a whole capture, or of a part. Times are totals over its steps and devices."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nnxprof.processing.paths import UNATTRIBUTED
from nnxprof.processing.profile.compilations import compiling_host
from nnxprof.processing.profile.model import COLLECTIVE, NO_STEP, Profile, Runs
from nnxprof.processing.profile.selection import (
    EVERYTHING,
    Selection,
    host_of_devices,
    is_selected,
    select_runs,
    select_times,
)
from nnxprof.processing.profile.work import PeakRates
from nnxprof.processing.tables import Bools, Ints, common, distinct, group, split, total


@dataclass(frozen=True)
class Summary:
    hosts: int
    devices: int
    steps: int
    wall_ms: float  # From the first op's start to the last one's end, on the slowest host.
    busy_ms: float
    op_ms: float
    compile_ms: float  # Of the whole capture, on the `compiling_host`.
    compile_device_ms: float  # The part of that in which a device ran, on the mean device.
    coverage: float | None
    estimated_ms: float
    collective_ms: float
    device_model: str | None  # If all the capture's devices are of one.
    peak_flops_per_s: float | None  # Of one device, for the precisions of the products that ran.
    peak_bytes_per_s: float | None
    predicted: bool

    def per_step(self, value: float) -> float:
        """A total, for one step on one device."""
        return value / (max(self.steps, 1) * max(self.devices, 1))


def summary(profile: Profile, selection: Selection = EVERYTHING) -> Summary:
    times, runs = select_times(profile, selection), select_runs(profile, selection)
    devices = [profile.devices[number] for number in distinct(runs.device).tolist()]
    busy = float(times.ms.sum())
    lost = [row for row, module in enumerate(profile.modules) if module.path == UNATTRIBUTED]
    hosts = {device.host for device in devices}
    narrowed = selection.host is not None or selection.device is not None
    compiling = compiling_host(profile, selection)
    return Summary(
        hosts=len(hosts) if narrowed else len(profile.hosts),
        devices=len(devices),
        steps=_count_steps(profile, selection, runs),
        wall_ms=_wall_ms(profile, selection, runs),
        busy_ms=busy,
        op_ms=float(times.op_ms.sum()),
        compile_ms=compiling.compile_ms,
        compile_device_ms=compiling.compile_device_ms,
        coverage=1 - float(times.ms[np.isin(times.module, lost)].sum()) / busy if busy else None,
        estimated_ms=float(times.estimated_ms.sum()),
        collective_ms=float(times.ms[times.kind == COLLECTIVE].sum()),
        device_model=common([device.model for device in profile.devices]),
        peak_flops_per_s=PeakRates(profile, selection, devices).overall,
        peak_bytes_per_s=common([device.peak_bytes_per_s for device in devices]),
        predicted=profile.plan is not None,
    )


def _count_steps(profile: Profile, selection: Selection, runs: Runs) -> int:
    if selection.program is not None and selection.step is None and not profile.steps_marked:
        return int(np.bincount(runs.device).max(initial=0))  # It is now the heaviest program.
    return len(distinct(runs.step[runs.step != NO_STEP]))


def _wall_ms(
    profile: Profile, selection: Selection, runs: Runs, keep: Bools | None = None
) -> float:
    """With one program selected, the time that others ran in between is left out."""
    stretches = _stretches(profile, selection)
    if keep is not None:
        runs, stretches = runs.take(keep), stretches[keep]
    host = host_of_devices(profile)[runs.device]
    representatives, stretch = group(host, stretches)
    starts, ends = np.full(len(representatives), np.inf), np.zeros(len(representatives))
    np.minimum.at(starts, stretch, runs.start_ms)
    np.maximum.at(ends, stretch, runs.end_ms)
    return float(total(host[representatives], ends - starts, 1).max())


def _stretches(profile: Profile, selection: Selection) -> Ints:
    """A number for each selected run, which goes up wherever another program ran in between."""
    keep = is_selected(profile, selection, profile.runs)
    if selection.program is None:
        return np.zeros(keep.sum(), np.int64)
    return np.cumsum(profile.runs.program != selection.program)[keep]


class Pace(NamedTuple):
    step_ms: float | None  # The mean.
    busy_fraction: float | None  # How much of the time the devices ran ops, of any phase.


def pace(profile: Profile, selection: Selection, whole: Summary) -> Pace:
    """From the first step to the last, so that set-up counts for neither figure."""
    runs = select_runs(profile, selection)
    keep, marked = np.ones(len(runs), bool), runs.step != NO_STEP
    counts_runs = selection.program is not None and not profile.steps_marked
    if marked.any() and not counts_runs:
        host = host_of_devices(profile)[runs.device]
        for rows in split(host):
            if len(inside := runs.start_ms[rows[marked[rows]]]):
                starts = runs.start_ms[rows]
                keep[rows] = (starts >= inside.min()) & (starts <= inside.max())
    wall_ms = _wall_ms(profile, selection, runs, keep)
    return Pace(
        wall_ms / whole.steps if whole.steps else None,
        float(runs.busy_ms[keep].sum()) / (wall_ms * whole.devices) if wall_ms else None,
    )


def program_share(profile: Profile, selection: Selection, whole: Summary) -> float | None:
    """The selected program's part of all programs' busy time."""
    if selection.program is None:
        return None
    busy_ms = float(select_times(profile, replace(selection, program=None)).ms.sum())
    return whole.busy_ms / busy_ms if busy_ms else None
