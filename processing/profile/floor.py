"""The time that peak rates allow, and that no run can beat. docs/time-model.md explains it."""

from dataclasses import replace

import numpy as np

from nnxprof.processing.hardware import PRECISIONS
from nnxprof.processing.paths import PHASES
from nnxprof.processing.profile.model import COLLECTIVE, COMPUTE, Profile
from nnxprof.processing.profile.selection import Selection, on_selected_devices, select_runs
from nnxprof.processing.profile.summary import Summary
from nnxprof.processing.profile.tree import with_descendants
from nnxprof.processing.tables import Floats, common, distinct, total

# These go on beside the ops after them.
_ASYNCHRONOUS = ("-start", "-update", "-done")


class Floors:
    """Totals over the selected steps and devices, in milliseconds. Unknown is None."""

    def __init__(self, profile: Profile, selection: Selection) -> None:
        self._modules = profile.modules
        self._own = _own_floors(profile, selection)

    @property
    def overall(self) -> float | None:
        return None if self._own is None else float(self._own.sum(axis=0).max())

    def by_module(self) -> list[float | None]:
        """A module's copies may be hidden behind another module's ops, so they do not count."""
        if self._own is None:
            return [None] * len(self._modules)
        return list(with_descendants(self._modules, self._own[:, 0]).tolist())


def _own_floors(profile: Profile, selection: Selection) -> Floats | None:
    """For each module, two bounds: on its ops one after another, and on all its memory traffic."""
    times = profile.op_times.take(on_selected_devices(profile, selection, profile.op_times.device))
    devices = [profile.devices[number] for number in distinct(times.device).tolist()]
    device = common([replace(each, host=0, name="") for each in devices])
    if not device or not device.peak_flops_per_s or not device.peak_bytes_per_s:
        return None
    if device.cache_bytes is None:
        return None
    shares, speedups = profile.shares, device.speedups or {}
    fastest = max(speedups.values(), default=1)
    speedup = np.array([*(speedups.get(name, fastest) for name in PRECISIONS), 1])
    computing = (
        shares.flops * shares.unskipped / speedup[shares.precision] / device.peak_flops_per_s
    )
    computing, moved = (
        total(shares.op, x, len(profile.ops))[shares.op] for x in (computing, shares.bytes)
    )
    moving = (
        (moved - device.cache_bytes).clip(0) / device.peak_bytes_per_s * (shares.kind != COLLECTIVE)
    )
    in_turn = np.array([not op.opcode.endswith(_ASYNCHRONOUS) for op in profile.ops], bool)
    serial = np.maximum(computing, moving) * (in_turn[shares.op] & (shares.kind == COMPUTE))
    executions = total(times.op, times.executions, len(profile.ops)) * _selected(profile, selection)
    count = executions[shares.op] * shares.fraction * 1e3  # A fusion's divides as its time does.
    if selection.phase is not None:
        count *= shares.phase == PHASES.index(selection.phase)
    bounds = [total(shares.module, each * count, len(profile.modules)) for each in (serial, moving)]
    return np.stack(bounds, axis=1)


def _selected(profile: Profile, selection: Selection) -> Floats | float:
    """For each op, the part of its program's runs that the selected program and step have."""
    if selection.program is None and selection.step is None:
        return 1.0
    chosen, every = (
        np.bincount(select_runs(profile, x).program + 1, minlength=len(profile.programs) + 1)
        for x in (selection, replace(selection, program=None, step=None))
    )
    return np.asarray((chosen / every.clip(1))[[op.program + 1 for op in profile.ops]])


def floor_ms(profile: Profile, selection: Selection, whole: Summary) -> float | None:
    """For the mean device, over the selected steps, as `wall_ms` is."""
    overall = Floors(profile, selection).overall
    return None if overall is None else overall / max(whole.devices, 1)
