"""The figures that people report: tokens a second, and the use of the devices' peak."""

import math
from dataclasses import replace
from typing import NamedTuple

from nnxprof.processing.profile.model import NO_STEP, Profile
from nnxprof.processing.profile.selection import Selection, select_runs, select_times
from nnxprof.processing.profile.summary import Summary, pace
from nnxprof.processing.profile.work import model_flops
from nnxprof.processing.tables import distinct


class Throughput(NamedTuple):
    """Each is over the wall time from the first step to the last. Unknown is None."""

    tokens_per_s: float | None
    examples_per_s: float | None
    mfu: float | None
    hfu: float | None


def throughput(profile: Profile, selection: Selection, whole: Summary) -> Throughput:
    step_ms, _ = pace(profile, selection, whole)
    seconds = (whole.wall_ms if step_ms is None else step_ms * whole.steps) / 1e3
    if step_ms is not None and (profile.steps_marked or selection.program is None):
        profile = _only_steps(profile)
    if not seconds:
        return Throughput(None, None, None, None)
    runs = select_runs(profile, selection)
    steps = distinct(runs.step[runs.step != NO_STEP]).tolist()
    known = dict(enumerate(profile.counts))
    counts = [known.get(step, {}) for step in steps]

    def rate(unit: str) -> float | None:
        is_known = counts and all(unit in step for step in counts)
        return sum(step[unit] for step in counts) / seconds if is_known else None

    if not whole.peak_flops_per_s:
        return Throughput(rate("tokens"), rate("examples"), None, None)
    most = whole.peak_flops_per_s * seconds * whole.devices
    tops = [module.parent < 0 for module in profile.modules]
    written = float(model_flops(profile, selection)[tops].sum())
    executed = float(select_times(profile, selection).flops.sum())
    mfu = written / most if math.isfinite(written) else None
    return Throughput(rate("tokens"), rate("examples"), mfu, executed / most if executed else None)


def _only_steps(profile: Profile) -> Profile:
    times, runs = profile.module_times, profile.runs
    if (runs.step != NO_STEP).all():
        return profile
    in_steps = times.take(times.step != NO_STEP), runs.take(runs.step != NO_STEP)
    return replace(profile, module_times=in_steps[0], runs=in_steps[1])
