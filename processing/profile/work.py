"""The model's own FLOPs, and the time that work takes at the devices' peak rates."""

import math

import numpy as np

from nnxprof.processing.base.paths import OUTSIDE, PHASES
from nnxprof.processing.base.tables import Floats, common, total
from nnxprof.processing.hardware.chips import Chip
from nnxprof.processing.profile.selected import Selected, once


@once
def model_flops(selected: Selected) -> Floats:
    """Each module's own FLOPs as written, for the selected runs. NaN is unknown.

    They leave out recomputation, work that replicas repeat, and whatever the compiler adds. The
    executed FLOPs are used instead under a `cond` or a `while_loop`, and in a module whose matmuls
    XLA removed as unused or repeated.
    """
    profile, phase, times = selected.profile, selected.selection.phase, selected.times
    rows = {module.path: row for row, module in enumerate(profile.modules)}
    runs = np.bincount(selected.runs.program + 1, minlength=len(profile.programs) + 1)
    own = np.zeros(len(rows))
    # What an executed FLOP adds, by program and module. Row 0 is for ops with no program.
    as_run = np.zeros((len(profile.programs) + 1, len(rows)), np.float32)
    for number, program in enumerate(profile.programs, 1):
        if program.model_flops is None:
            as_run[number] = np.nan
            continue
        as_run[number, [rows[path] for path in program.varying if path in rows]] = 1
        if OUTSIDE in program.varying and OUTSIDE in rows:
            as_run[number, profile.subtrees[OUTSIDE]] = 1
        for path, phases in program.model_flops.items():
            if not as_run[number, rows[path]]:
                chosen = (x for name, x in phases.items() if phase in (None, name))
                own[rows[path]] += runs[number] * sum(chosen)
    place = (times.program + np.int64(1)) * len(rows)
    place += times.module
    ran = total(place, times.needed_flops, as_run.size)
    used = np.flatnonzero(ran)
    return own + total(used % max(len(rows), 1), ran[used] * as_run.flat[used], len(rows))


@once
def selected_chip(selected: Selected) -> Chip | None:
    """Return the selected devices' chip, or None if their peak rates differ."""
    chips = [selected.profile.devices[number].chip for number in selected.devices.tolist()]
    return chips[0] if common([(x.flops_per_s, x.bytes_per_s) for x in chips]) else None


def has_floors(selected: Selected) -> bool:
    chip = selected_chip(selected)
    return chip is not None and chip.has_floors


def peak_bytes_per_s(selected: Selected) -> float | None:
    chip = selected_chip(selected)
    return chip.bytes_per_s if chip else None


@once
def peak_flops_per_s(selected: Selected) -> float | None:
    """Return one device's peak FLOP/s, for the precisions of the matmuls that ran, or 16 bits."""
    chip, times = selected_chip(selected), selected.times
    flops, peak_ms = float(times.matmul_flops.sum()), float(times.matmul_peak_ms.sum())
    if not chip or not flops:
        return chip.flops_per_s if chip else None
    return flops / peak_ms * 1e3 if 0 < peak_ms < math.inf else None


def compute_ms(selected: Selected, flops: Floats) -> Floats:
    """Return the time of `flops`, a column beside `selected.times`, at peak rates. NaN is unknown.

    Kernels with matmuls go at the rate for their precision, and other kernels at the 16-bit rate.
    """
    chip, times = selected_chip(selected), selected.times
    ms_per_flop = chip.flop_s * 1e3 if chip else math.nan
    return times.matmul_peak_ms + np.maximum(flops - times.matmul_flops, 0) * ms_per_flop


@once
def ideal_ms(selected: Selected) -> Floats:
    """The time of each module's own `model_flops`, at the peak rates for what ran in it.

    Where those FLOPs are unknown, it is the time of the ones that ran and were needed.
    """
    profile, times, chip = selected.profile, selected.times, selected_chip(selected)
    first_time, module = times.flops - times.recompute_flops, times.module.astype(np.intp)
    is_first = times.phase != PHASES.index("recompute")
    flops, needed, ms = (
        total(module, x * is_first, len(profile.modules))
        for x in (first_time, times.needed_flops, compute_ms(selected, first_time))
    )
    if rows := profile.subtrees.get(OUTSIDE):  # This row has all its functions' model FLOPs.
        flops[rows], ms[rows] = flops[rows].sum(), ms[rows].sum()
    ms_per_flop = np.where(flops > 0, ms / flops.clip(1), chip.flop_s * 1e3 if chip else math.nan)
    written = model_flops(selected)
    return np.asarray(np.where(np.isfinite(written), written, needed) * ms_per_flop)


def is_estimate(part: float | None, whole: float | None) -> bool:
    """Whether most of a time or a count is estimated, so that tables mark it."""
    return (part or 0) > (whole or 0) / 2
