"""The totals of a selected profile, and the throughput that people report."""

import math
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.paths import UNATTRIBUTED
from nnxprof.processing.base.tables import Floats, common, group, total
from nnxprof.processing.profile.model import NO_STEP
from nnxprof.processing.profile.programs import main_program, namesakes
from nnxprof.processing.profile.selected import Selected, host_of_devices, once
from nnxprof.processing.profile.steps import mean_step
from nnxprof.processing.profile.work import compute_ms, has_floors, ideal_ms, model_flops


class Summary(NamedTuple):
    hosts: int
    devices: int
    steps: int
    wall_ms: float  # From the first op's start to the last one's end, on the slowest host.
    busy_ms: float
    op_ms: float
    coverage: float | None
    floor_ms: float | None  # The least `wall_ms` that the peak rates allow.


@once
def summary(selected: Selected) -> Summary:
    profile, selection, times = selected.profile, selected.selection, selected.times
    busy = float(times.ms.sum())
    lost = [row for row, module in enumerate(profile.modules) if module.path == UNATTRIBUTED]
    hosts = set(host_of_devices(profile)[selected.devices].tolist())
    is_narrowed = selection.host is not None or selection.device is not None
    floor = total_floor_ms(selected)
    return Summary(
        hosts=len(hosts) if is_narrowed else len(profile.hosts),
        devices=len(selected.devices),
        steps=len(selected.steps),
        wall_ms=_wall_ms(selected),
        busy_ms=busy,
        op_ms=float(times.op_ms.sum()),
        coverage=1 - float(times.ms[np.isin(times.module, lost)].sum()) / busy if busy else None,
        floor_ms=floor and floor / len(selected.devices),
    )


def _wall_ms(selected: Selected) -> float:
    """With one program selected, the time that others ran in between is left out."""
    profile, runs, program = selected.profile, selected.runs, selected.selection.program
    others = profile.runs.start_ms[(profile.runs.program != program) & (program is not None)]
    # A number for each run, which goes up wherever another program ran in between.
    stretches = np.searchsorted(np.sort(others), runs.start_ms)
    host = host_of_devices(profile)[runs.device]
    representatives, stretch = group(host, stretches)
    starts, ends = np.full(len(representatives), np.inf), np.zeros(len(representatives))
    np.minimum.at(starts, stretch, runs.start_ms)
    np.maximum.at(ends, stretch, runs.end_ms)
    return float(total(host[representatives], ends - starts, 1).max())


def total_floor_ms(selected: Selected) -> float | None:
    """Return the sum of the ops' floors, or the time for all memory traffic if that is longer."""
    if not has_floors(selected):
        return None
    return float(max(selected.times.floor_ms.sum(), _memory_ms(selected).sum()))


def _memory_ms(selected: Selected) -> Floats:
    """Return the time to move the uncached bytes. Async copies may run in other phases."""
    times, is_whole = selected.times, selected.selection.phase is None
    return times.memory_ms if is_whole else np.minimum(times.memory_ms, times.traffic_ms)


def device_model(selected: Selected) -> str | None:
    """Return the devices' model, if all the capture's devices have the same one."""
    return common([device.model for device in selected.profile.devices])


def program_share(selected: Selected) -> float | None:
    """The selected program's part of all programs' busy time, in all steps."""
    if selected.selection.program is None:
        return None
    own = selected.where(step=None, only_steps=False)
    every_ms = float(own.where(program=None).times.ms.sum())
    return float(own.times.ms.sum()) / every_ms if every_ms else None


class Throughput(NamedTuple):
    """Rates and utilizations over the time of the selected steps. Unknown is None."""

    tokens_per_s: float | None  # This and `examples_per_s` ignore the phase filter.
    examples_per_s: float | None
    mfu: float | None
    hfu: float | None
    mbu: float | None

    @property
    def utilization(self) -> tuple[str, float | None]:
        """The MFU, or the MBU where that is the larger, with its name."""
        is_moving = (self.mbu or 0) > ((self.hfu or 0) if self.mfu is None else self.mfu)
        return ("MBU", self.mbu) if is_moving else ("MFU", self.mfu)


@once
def throughput(selected: Selected) -> Throughput:
    selected = selected.in_steps
    tokens, examples = (_rate(selected.where(phase=None), x) for x in ("tokens", "examples"))
    step, times = mean_step(selected), selected.times

    def share(ms: Floats) -> float | None:
        own_ms = selected.per_step(float(ms.sum()))
        return own_ms / step.wall_ms if step and step.wall_ms and math.isfinite(own_ms) else None

    mfu = share(ideal_ms(selected)) if np.isfinite(model_flops(selected)).all() else None
    hfu = share(compute_ms(selected, times.flops)) or None
    mbu = share(_memory_ms(selected)) if has_floors(selected) and times.bytes.any() else None
    return Throughput(tokens, examples, mfu, hfu, mbu)


def _rate(selected: Selected, unit: str) -> float | None:
    count, step = count_per_step(selected, unit), mean_step(selected)
    return count / step.wall_ms * 1e3 if count is not None and step and step.wall_ms else None


def count_per_step(selected: Selected, unit: str) -> float | None:
    """The "tokens" or "examples" of the mean step."""
    counts = selected.profile.counts
    if not counts or not len(selected.steps):
        return None
    parts = _parts_of_marks(selected)
    marks = np.flatnonzero(parts).tolist()
    if not marks or not all(mark < len(counts) and unit in counts[mark] for mark in marks):
        return None
    done = sum(counts[mark][unit] * float(parts[mark]) for mark in marks)
    return done / len(selected.steps)


def _parts_of_marks(selected: Selected) -> Floats:
    """How much of what the user counted in each marked step is the selection's.

    A selected program gets its calls' share, but only if its function is the steps' heaviest.
    """
    runs, program = selected.runs, selected.selection.program
    own = np.bincount(runs.step[runs.step != NO_STEP])
    if program is None:
        return own.clip(max=1).astype(float)
    every = selected.where(program=None, step=None, only_steps=True)
    family = namesakes(selected.profile, main_program(every))
    if program not in family:
        return np.zeros(0)
    calls = np.bincount(every.runs.step[np.isin(every.runs.program, family)], minlength=len(own))
    return np.asarray(own / calls[: len(own)].clip(1))
