"""The model's own FLOPs, and the peak rate to hold FLOPs against. Both are by module."""

from collections.abc import Sequence

import numpy as np

from nnxprof.processing.hardware import PRECISIONS
from nnxprof.processing.paths import PHASES
from nnxprof.processing.profile.model import Device, Profile
from nnxprof.processing.profile.selection import (
    Selection,
    on_selected_devices,
    select_runs,
    select_times,
)
from nnxprof.processing.profile.tree import with_descendants
from nnxprof.processing.tables import Floats, common, total


def model_flops(profile: Profile, selection: Selection) -> Floats:
    """The FLOPs of each module and its children as written, for the selected runs. NaN is unknown.

    They leave out recomputation, work that replicas repeat, and whatever the compiler adds.
    """
    rows = {module.path: row for row, module in enumerate(profile.modules)}
    runs = np.bincount(
        select_runs(profile, selection).program + 1, minlength=len(profile.programs) + 1
    )
    own = np.zeros(len(rows))
    # For each program and module, what an executed FLOP adds. The first program stands for none.
    as_run = np.zeros((len(profile.programs) + 1, len(rows)), np.float32)
    for number, program in enumerate(profile.programs, 1):
        if program.model_flops is None:
            as_run[number] = np.nan
            continue
        as_run[number, [rows[path] for path in program.varying if path in rows]] = 1
        for path, phases in program.model_flops.items():
            if not as_run[number, rows[path]]:
                chosen = (x for phase, x in phases.items() if selection.phase in (None, phase))
                own[rows[path]] += runs[number] * sum(chosen)
    times = select_times(profile, selection)
    place = (times.program + np.int64(1)) * len(rows)
    place += times.module
    ran = total(place, times.flops * (times.phase != PHASES.index("recompute")), as_run.size)
    used = np.flatnonzero(ran)
    own += total(used % max(len(rows), 1), ran[used] * as_run.flat[used], len(rows))
    return with_descendants(profile.modules, own)


class PeakRates:
    """One device's peak FLOP/s for a mix of products: the rate if each ran at its own peak."""

    def __init__(self, profile: Profile, selection: Selection, devices: Sequence[Device]) -> None:
        self._rate = common([device.peak_flops_per_s for device in devices])
        speedups = common([device.speedups for device in devices]) or dict.fromkeys(PRECISIONS, 1.0)
        times = profile.op_times.take(
            on_selected_devices(profile, selection, profile.op_times.device)
        )
        shares = profile.shares.take(profile.shares.precision >= 0)
        flops = shares.flops * total(times.op, times.executions, len(profile.ops))[shares.op]
        if selection.program is not None:
            flops *= [profile.ops[op].program == selection.program for op in shares.op.tolist()]
        if selection.phase is not None:
            flops *= shares.phase == PHASES.index(selection.phase)
        slowdowns = np.array([1 / speedups.get(name, np.nan) for name in PRECISIONS])
        in_16_bits = np.where(flops > 0, flops * slowdowns[shares.precision], 0)
        self._modules = profile.modules
        self._own = np.stack(
            [total(shares.module, x, len(profile.modules)) for x in (flops, in_16_bits)], 1
        )

    @property
    def overall(self) -> float | None:
        return self._for(*self._own.sum(axis=0).tolist(), otherwise=self._rate)

    def by_module(self) -> list[float | None]:
        """A module with no product gets the overall rate."""
        overall, sums = self.overall, with_descendants(self._modules, self._own).tolist()
        return [self._for(*pair, otherwise=overall) for pair in sums]

    def _for(self, flops: float, in_16_bits: float, *, otherwise: float | None) -> float | None:
        if not flops:
            return otherwise
        return self._rate * flops / in_16_bits if self._rate and in_16_bits > 0 else None
