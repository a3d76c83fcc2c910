"""The model's own FLOPs, and the peak rates to hold figures against."""

import math

import numpy as np

from nnxprof.processing.base.paths import OUTSIDE
from nnxprof.processing.base.tables import Floats, common, total
from nnxprof.processing.profile.selected import Selected, once


@once
def model_flops(selected: Selected) -> Floats:
    """Each module's own FLOPs as written, for the selected runs. NaN is unknown.

    They leave out recomputation, work that replicas repeat, and whatever the compiler adds.
    """
    profile, phase, times = selected.profile, selected.selection.phase, selected.times
    rows = {module.path: row for row, module in enumerate(profile.modules)}
    runs = np.bincount(selected.runs.program + 1, minlength=len(profile.programs) + 1)
    own = np.zeros(len(rows))
    # For each program and module, what an executed FLOP adds. The first program stands for none.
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
    ran = total(place, times.flops - times.recompute_flops, as_run.size)
    used = np.flatnonzero(ran)
    return own + total(used % max(len(rows), 1), ran[used] * as_run.flat[used], len(rows))


@once
def peak_flops_per_s(selected: Selected) -> float | None:
    """Of one device, for the precisions of the matmuls that ran, or else for 16 bits."""
    devices, times = selected.profile.devices, selected.times
    rate = common([devices[number].peak_flops_per_s for number in selected.devices.tolist()])
    return rate and mixed_rate(times.matmul_flops.sum(), times.matmul_peak_ms.sum(), rate)


def mixed_rate(matmul_flops: float, peak_ms: float, otherwise: float | None) -> float | None:
    """The FLOP/s if each matmul ran at the peak for its precision. None if one is unknown."""
    if not matmul_flops:
        return otherwise
    return float(matmul_flops / peak_ms * 1e3) if 0 < peak_ms < math.inf else None


@once
def peak_bytes_per_s(selected: Selected) -> float | None:
    devices = selected.profile.devices
    return common([devices[number].peak_bytes_per_s for number in selected.devices.tolist()])
