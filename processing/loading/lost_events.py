"""Leaves out the steps from which the profiler dropped events, since they would seem faster."""

import re
from dataclasses import replace

import numpy as np

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.tables import Bools, Ints, split, unique
from nnxprof.processing.profile.model import NO_PROGRAM, NO_STEP
from nnxprof.processing.trace.read import HostTrace
from nnxprof.processing.trace.readers.planes import accelerator_planes, threads
from nnxprof.processing.xplane.space import Space

_NEVER = np.iinfo(np.int64).max
_CUPTIS_MESSAGE = re.compile("GPU events dropped")
_TPUS_EVENT, _TPUS_STAT = "Trace Buffers Dropped", "dropped_traces"

Stretch = tuple[int, int]


def lost_stretch(space: Space) -> Stretch | None:
    """When events were dropped. A start that never comes stands for the end of the recording."""
    stretches: list[Stretch] = []
    is_lost = any(map(_CUPTIS_MESSAGE.search, space.messages))
    for plane in accelerator_planes(space):
        is_lost |= bool(plane.stats.get(_TPUS_STAT))
        for line in threads(plane, named=("XLA TraceMe",)) if _TPUS_EVENT in plane.names else ():
            rows = line.named(_TPUS_EVENT)
            stretches += zip(line.starts[rows].tolist(), line.ends[rows].tolist(), strict=True)
    if stretches:
        return min(start for start, _ in stretches), max(end for _, end in stretches)
    return (_NEVER, _NEVER) if is_lost else None


def without_cut_steps(trace: HostTrace, step: Ints, lost: Stretch) -> tuple[HostTrace, Notice]:
    """Keeps the whole steps on the longer side of the loss. With none, it keeps everything."""
    before, after = _whole_steps(trace, step, lost)
    kept = max(before, after, key=lambda rows: len(unique(step[rows & (step != NO_STEP)])))
    count = len(unique(step[kept & (step != NO_STEP)]))
    if count:
        steps = "is the one whole step" if count == 1 else f"are the {count:,} whole steps"
        outcome = f"The steps that lost some are left out. What remains {steps}."
    else:
        outcome = "No step is whole, so there are only totals, of the events that remain."
    notice = Notice(
        "lost-events",
        f"The profiler's buffers overflowed, and it dropped events. {outcome} Record fewer steps, "
        "as with `nnxprof.trace(logdir, steps=3)`.",
    )
    return (_only(trace, kept) if count else replace(trace, has_whole_steps=False)), notice


def _whole_steps(trace: HostTrace, step: Ints, lost: Stretch) -> tuple[Bools, Bools]:
    """The runs before the loss, and those after it. Each device's runs next to it may be cut."""
    runs, launches = trace.activity.runs, trace.launches
    is_cut = (launches.end >= lost[0]) & (launches.start <= lost[1])
    rows = np.flatnonzero(runs.program != NO_PROGRAM)
    for members in split(runs.device[rows]):
        own = rows[members][np.argsort(launches.start[rows[members]], kind="stable")]
        is_cut[own[launches.start[own] < lost[0]][-1:]] = True
        is_cut[own[launches.end[own] > lost[1]][:1]] = True
    is_cut |= np.isin(step, step[is_cut & (step != NO_STEP)])
    first = launches.start[is_cut].min(initial=lost[0])
    last = launches.start[is_cut].max(initial=lost[1])
    begins = np.full(step.max(initial=NO_STEP) + 2, _NEVER)  # A step is kept or left as a whole.
    np.minimum.at(begins, step, launches.start)
    start = np.where(step == NO_STEP, launches.start, begins[step])
    return ~is_cut & (start < first), ~is_cut & (start > last)


def _only(trace: HostTrace, runs: Bools) -> HostTrace:
    activity, launches = trace.activity, trace.launches.take(runs)
    slices = activity.slices.take(runs[activity.slices.run])
    flights = activity.flights
    during = (flights.start >= launches.start.min()) & (flights.start <= launches.end.max())
    activity = activity.replace(
        runs=activity.runs.take(runs),
        slices=slices.replace(run=(np.cumsum(runs) - 1)[slices.run]),
        flights=flights.take(during),
    )
    return replace(trace, activity=activity, launches=launches)
