"""Links each run on a device to the Python call that started it, and so to its step.

A device runs long after the call returns, so a run's own time says little about its step.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnxprof.processing.intervals import containing, outermost
from nnxprof.processing.profile.model import NO_PROGRAM, NO_STEP
from nnxprof.processing.profile.programs import heaviest
from nnxprof.processing.tables import Floats, Ints, Numbering, Table, group, split
from nnxprof.processing.trace.readers.activity import UNKNOWN, Activity
from nnxprof.processing.trace.readers.host import HostActivity

# The launch of a run that was already queued when the trace began.
BEFORE_THE_TRACE = -2


@dataclass(frozen=True, eq=False)
class Launches(Table):
    """One row for each run."""

    time: Ints  # Or UNKNOWN, or BEFORE_THE_TRACE.
    eager: Ints  # See `Calls.eager`.
    start: Ints
    end: Ints


def find_launches(activity: Activity, host: HostActivity, programs: Sequence[str]) -> Launches:
    runs, slices = activity.runs, activity.slices
    starts, ends = np.full(len(runs), np.iinfo(np.int64).max), np.zeros(len(runs), np.int64)
    np.minimum.at(starts, slices.run, slices.start)
    np.maximum.at(ends, slices.run, slices.end)
    time, eager = runs.enqueued.copy(), np.full(len(runs), -1)

    functions = Numbering[str]()
    ran = np.array([functions[_function(name)] for name in programs] + [-1])[runs.program]
    called = np.array([functions[_function(name)] for name in host.labels], int)[
        host.calls.function
    ]
    calls_of = {int(called[rows[0]]): host.calls.take(rows) for rows in split(called)}
    for rows in split(ran):
        if not (calls := calls_of.get(int(ran[rows[0]]))):
            continue
        enqueued = runs.enqueued[rows] != UNKNOWN
        known_by = np.where(enqueued, runs.enqueued[rows], starts[rows])
        if enqueued.any():  # Those that lack the mark and come first predate the trace.
            known_by[~enqueued & (starts[rows] < starts[rows[enqueued]].min())] = 0
        _, started = group(runs.program[rows], runs.call[rows])
        earliest = np.full(started.max() + 1, np.iinfo(np.int64).max)
        np.minimum.at(earliest, started, known_by)
        # A GPU run is enqueued within its call, or soon after. Elsewhere only the order tells.
        if activity.backend == "gpu" and enqueued.any() and len(earliest) != len(calls):
            call: Ints = np.searchsorted(calls.time, known_by, side="right") - 1
        else:
            call = _in_order(calls.time, earliest)[started]
        time[rows] = np.append(calls.time, BEFORE_THE_TRACE)[call]
        eager[rows] = np.append(calls.eager, -1)[call]
    return Launches(time, eager, starts, ends)


def marked_steps(launches: Launches, host: HostActivity) -> tuple[Ints, list[int]]:
    """Each run's step, and each step's number among the marks. A mark with no work is no step."""
    marks = host.of_kind("step")
    marks = marks.take(outermost(marks.start, marks.end))
    times = np.where(launches.time == UNKNOWN, launches.start, launches.time)
    mark = containing(marks.start, marks.end, times)
    used = np.unique(mark[mark >= 0])
    return np.where(mark >= 0, np.searchsorted(used, mark), NO_STEP), used.tolist()


def steps_by_runs(launches: Launches, program: Ints, call: Ints, busy: Floats) -> Ints:
    """Each run's step, where a step begins with each call of the heaviest program."""
    if (main := heaviest(program, busy)) == NO_PROGRAM:
        return np.full(len(program), NO_STEP)
    rows = np.flatnonzero(program == main)
    _, started = group(call[rows])
    begins = np.full(started.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(begins, started, launches.start[rows])
    order = np.argsort(begins, kind="stable")
    step = (np.searchsorted(begins[order], launches.start, side="right") - 1).clip(0)
    step[rows] = np.argsort(order)[started]
    return step


def _in_order(calls: Ints, runs: Ints) -> Ints:
    """The call of each run, or -1: the nth run is the nth call's, after those queued earlier."""
    order = np.argsort(runs, kind="stable")
    numbers = np.arange(len(runs))
    # No run starts before its call, which tells how many were queued before the trace began.
    earlier = max(int((numbers + 1 - np.searchsorted(calls, runs[order], side="right")).max()), 0)
    call = np.empty(len(runs), np.int64)
    call[order] = np.maximum(numbers - earlier, -1)
    return call


def _function(name: str) -> str:
    """What the program `jit__lambda` and the calls `<lambda>` and `jit(<lambda>)` share."""
    return re.sub(r"^((p?jit|pmap)[_(])+|[^A-Za-z0-9]", "", name)
