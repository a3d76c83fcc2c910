"""Links each run on a device to the Python call that started it, and so to its step.

A device runs long after the call returns, so a run's own time says little about its step.
"""

from collections.abc import Sequence

import numpy as np

from nnxprof.processing.base.intervals import containing, outermost
from nnxprof.processing.base.tables import (
    Bools,
    Floats,
    Ints,
    Lookup,
    Numbering,
    Table,
    distinct,
    earliest,
    group,
    median,
    split,
    unique,
)
from nnxprof.processing.profile.model import NO_PROGRAM, NO_STEP
from nnxprof.processing.profile.programs import function_key, heaviest
from nnxprof.processing.trace.readers.activity import UNKNOWN, Activity, RawRuns
from nnxprof.processing.trace.readers.host import Calls, HostActivity, Spans

# The launch of a run that was already queued when the trace began.
BEFORE_THE_TRACE = -2


class Launches(Table, frozen=True):
    """One row for each run."""

    time: Ints  # Or UNKNOWN, or BEFORE_THE_TRACE.
    eager: Ints  # See `Calls.eager`.
    start: Ints
    end: Ints
    is_unsure: Bools  # Whether `eager` was inferred only from an order that may mislead.


def find_launches(activity: Activity, host: HostActivity, programs: Sequence[str]) -> Launches:
    runs, slices = activity.runs, activity.slices
    starts, ends = earliest(slices.run, slices.start, len(runs)), np.zeros(len(runs), np.int64)
    np.maximum.at(ends, slices.run, slices.end)
    time, eager = runs.enqueued.copy(), np.full(len(runs), -1)

    is_unsure = np.zeros(len(runs), bool)
    functions = Numbering[str]()
    ran = np.array([functions[function_key(name)] for name in programs] + [-1])[runs.program]
    called = np.array([functions[function_key(name)] for name in host.labels], int)[
        host.calls.function
    ]
    calls_of = {int(called[rows[0]]): host.calls.take(rows) for rows in split(called)}
    for rows in split(ran):
        if calls := calls_of.get(int(ran[rows[0]])):
            link = _link_on_cpu if activity.backend == "cpu" else _link_on_accelerator
            call, is_unsure[rows] = link(activity, rows, starts[rows], calls)
            time[rows] = np.append(calls.time, BEFORE_THE_TRACE)[call]
            eager[rows] = np.append(calls.eager, -1)[call]
    return Launches(time, eager, starts, ends, is_unsure)


def _link_on_accelerator(
    activity: Activity, rows: Ints, starts: Ints, calls: Calls
) -> tuple[Ints, Bools]:
    """The call, or -1, of each of one function's runs, and whether that is a guess."""
    runs = activity.runs.take(rows)
    enqueued = runs.enqueued != UNKNOWN
    known_by = np.where(enqueued, runs.enqueued, starts)
    if enqueued.any():  # Those that lack the mark and come first predate the trace.
        known_by[~enqueued & (starts < starts[enqueued].min())] = 0
    is_unsure = np.full(len(rows), len(distinct(calls.thread)) > 1 and len(unique(calls.eager)) > 1)
    # A GPU run is enqueued within its call, or soon after. Elsewhere only the order tells.
    if (
        activity.backend == "gpu"
        and enqueued.any()
        and len(group(runs.program, runs.call)[0]) != len(calls)
    ):
        return np.searchsorted(calls.time, known_by, side="right") - 1, is_unsure
    return _by_order(runs, known_by, calls), is_unsure


def _link_on_cpu(activity: Activity, rows: Ints, starts: Ints, calls: Calls) -> tuple[Ints, Bools]:
    """Link CPU runs likewise. A run inside its call is certain, and the rest go by order."""
    runs, is_unsure = activity.runs.take(rows), np.zeros(len(rows), bool)
    _, started = group(runs.program, runs.call)
    known = np.full(started.max() + 1, -1)
    np.maximum.at(known, started, Lookup((calls.time, np.arange(len(calls))))(runs.enqueued))
    call = known[started]
    left, free = np.flatnonzero(call < 0), np.flatnonzero(~np.isin(np.arange(len(calls)), call))
    if not len(left):
        return call, is_unsure
    numbers = np.array([int(device.name.rpartition(":")[2]) for device in activity.devices])
    device = numbers[runs.device[left]]
    queues = [(left, free)]
    may_overtake = len(distinct(device)) > int(np.bincount(started[left]).max())
    if np.array_equal(np.sort(device), np.sort(calls.device[free])):
        queues = [(left[device == x], free[calls.device[free] == x]) for x in distinct(device)]
        may_overtake = False
    for own, theirs in queues:
        waiting = calls.take(theirs)
        call[own] = np.append(theirs, -1)[_by_order(runs.take(own), starts[own], waiting)]
        is_racing = may_overtake or len(distinct(waiting.thread)) > 1
        is_unsure[own] = is_racing and len(unique(waiting.eager)) > 1
    return call, is_unsure


def _by_order(runs: RawRuns, known_by: Ints, calls: Calls) -> Ints:
    """Match runs to calls in order. The runs that one call started on several devices are one."""
    _, started = group(runs.program, runs.call)
    return _in_order(calls.time, earliest(started, known_by, started.max() + 1))[started]


def marked_steps(launches: Launches, host: HostActivity) -> tuple[Ints, list[int]]:
    """Each run's step, and each step's number among the marks. A mark with no work is no step.

    A step lasts until the next one starts, so it has what was launched between their marks.
    """
    marks = step_marks(host)
    times = np.where(launches.time == UNKNOWN, launches.start, launches.time)
    mark = containing(marks.start, marks.end, times)
    used = unique(mark[mark >= 0])
    step = np.searchsorted(marks.start[used], times, side="right") - 1
    return np.where(times < marks.end[used].max(initial=-1), step, NO_STEP), used.tolist()


def users_numbers(host: HostActivity, marks: Sequence[int]) -> tuple[int, ...]:
    """Return each mark's `step_num`, or nothing if the numbers repeat and so identify no step."""
    numbers = tuple(
        host.step_numbers[start] for start in step_marks(host).start[list(marks)].tolist()
    )
    return numbers if len(set(numbers)) == len(numbers) else ()


def step_marks(host: HostActivity) -> Spans:
    marks = host.of_kind("step")
    return marks.take(outermost(marks.start, marks.end))


def steps_by_runs(launches: Launches, program: Ints, call: Ints, busy: Floats) -> Ints:
    """Each run's step, where a step begins with each call of the heaviest program."""
    if (main := heaviest(program, busy)) == NO_PROGRAM:
        return np.full(len(program), NO_STEP)
    rows = np.flatnonzero(program == main)
    _, started = group(call[rows])
    begins = earliest(started, launches.start[rows], started.max() + 1)
    order = np.argsort(begins, kind="stable")
    step = (np.searchsorted(begins[order], launches.start, side="right") - 1).clip(0)
    if len(begins) > 1:  # What ran more than a step's length before the first is set-up.
        step[launches.start < begins.min() - median(np.diff(begins[order]))] = NO_STEP
    step[rows] = np.argsort(order)[started]
    return step


def _in_order(calls: Ints, runs: Ints) -> Ints:
    """Return each run's call, or -1. Runs match calls in order, after any from before the trace."""
    order = np.argsort(runs, kind="stable")
    numbers = np.arange(len(runs))
    # No run starts before its call, which tells how many were queued before the trace began.
    earlier = max(int((numbers + 1 - np.searchsorted(calls, runs[order], side="right")).max()), 0)
    call = np.empty(len(runs), np.int64)
    call[order] = np.maximum(numbers - earlier, -1)
    return call
