"""Finds the steps, and gives every idle instant of a device to a run, so that steps include waits.

A step lasts from its start to the next one's. It starts with its mark, or without marks with its
first op, but not before the device has finished the step before:

    marks    |0       |1       |2           |
    device      aaaa b   aaaa b   aaaa b
    steps    |0       |1       |2           |

A wait goes to the program that comes next in its step, and the wait at a step's end to that step's
heaviest program. So a program's own steps leave out the other programs and the waits for them. The
last step ends with its mark or its last op, whichever is later. Without marks, it is given the
other steps' median wait.
"""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.intervals import overlap
from nnxprof.processing.base.paths import is_special
from nnxprof.processing.base.tables import (
    Bools,
    Floats,
    Ints,
    distinct,
    earliest,
    group,
    median,
    ranks,
    split,
    total,
    unique,
)
from nnxprof.processing.loading.program_rows import are_jaxs, compilations_of
from nnxprof.processing.profile.model import ACTIVITIES, NO_PROGRAM, NO_STEP, HostSpans, Runs
from nnxprof.processing.profile.programs import heaviest
from nnxprof.processing.trace.read import HostTrace
from nnxprof.processing.trace.readers.planes import accelerator_planes, threads
from nnxprof.processing.trace.steps import Launches, marked_steps, steps_by_runs
from nnxprof.processing.xplane.space import Space

_NEVER = np.iinfo(np.int64).max
_CUPTIS_MESSAGE = re.compile("GPU events dropped")
_TPUS_EVENT, _TPUS_STAT = "Trace Buffers Dropped", "dropped_traces"

Stretch = tuple[int, int]


class FoundSteps(NamedTuple):
    of_runs: Ints
    marks: list[int]  # See `marked_steps`. Empty if the user marked none.
    is_loopless: bool = False


def find_steps(trace: HostTrace, busy: Floats) -> FoundSteps:
    if not trace.has_whole_steps:
        return FoundSteps(np.full(len(busy), NO_STEP), [])
    step, marks = marked_steps(trace.launches, trace.host)
    return FoundSteps(step, marks) if marks else _unmarked_steps(trace, busy)


def _unmarked_steps(trace: HostTrace, busy: Floats) -> FoundSteps:
    """Find the steps of a trace without marks. Initialising a model does not count as steps."""
    runs, launches = trace.activity.runs, trace.launches
    is_jaxs = np.array([*are_jaxs(trace.programs.names, compilations_of(trace)), False])
    may_be_step = ~is_jaxs[runs.program] | (launches.eager >= 0)
    main = heaviest(runs.program, busy)
    if main != NO_PROGRAM and not may_be_step[runs.program == main].any():
        busy = np.where(is_jaxs[runs.program], 0, busy)
        own = [x for x in distinct(runs.program[runs.program >= 0]).tolist() if not is_jaxs[x]]
        if not any(_has_modules(trace, number) for number in own):
            return FoundSteps(np.zeros(len(runs), np.int64), [], is_loopless=True)
    return FoundSteps(steps_by_runs(launches, runs.program, runs.call, busy), [])


def _has_modules(trace: HostTrace, program: int) -> bool:
    if trace.record:  # Call stacks would give rows to a constructor's ops too.
        opened = trace.programs.open(program)
        return bool(opened and opened.record)
    return not all(map(is_special, trace.paths_by_program[program]))


def is_mostly_eager(launches: Launches, step: Ints) -> bool:
    steps, eager = (unique(x[x != NO_STEP]) for x in (step, step[launches.eager >= 0]))
    return bool((launches.eager >= 0).any()) and 2 * len(eager) >= len(steps)


def with_idle_time(runs: Runs, marks: tuple[Floats, Floats] | None, spans: HostSpans) -> Runs:
    """Add idle time to one host's `runs`, sorted by start. `marks` has their steps' bounds."""
    compiling = spans.take(spans.kind == ACTIVITIES.index("compile"))
    starts, ends = _bounds(runs, marks, compiling)
    before, within, after = np.zeros((3, len(runs)))
    for rows in split(runs.device):
        own = runs.take(rows)
        before[rows], after[rows] = _waits(own, starts, ends, compiling)
        within[rows] = _within(own)
    return runs.replace(idle_ms=before + after + within, before_ms=before, after_ms=after)


def _bounds(
    runs: Runs, marks: tuple[Floats, Floats] | None, compiling: HostSpans
) -> tuple[Floats, Floats]:
    """The earliest start and end of each step. One more of each, at the end, is for NO_STEP."""
    runs = runs.take(runs.step != NO_STEP)
    count = int(runs.step.max(initial=-1)) + 1
    first, last = np.full(count, np.inf), np.zeros(count)
    np.minimum.at(first, runs.step, runs.start_ms)
    np.maximum.at(last, runs.step, runs.end_ms)
    if marks:
        starts, end = marks[0], np.maximum(marks[1][-1:], last[-1:])
    else:  # The last step's wait was not recorded, so it is given the other steps' median wait.
        ended, begun = last[:-1], np.maximum(first[1:], last[:-1])
        waits = begun - ended - overlap(compiling.start_ms, compiling.end_ms, ended, begun)
        starts, end = first, last[-1:] + (median(waits) if len(waits) else 0)
    return np.append(starts, 0), np.concatenate([starts[1:], end, [0]])


def _waits(runs: Runs, starts: Floats, ends: Floats, compiling: HostSpans) -> tuple[Floats, Floats]:
    """For each of one device's runs, return the wait before it and the wait at its step's end."""
    # The gap before each run, and the one after the last.
    opens = np.append(min(starts[0], runs.start_ms[0]), np.maximum.accumulate(runs.end_ms))
    closes = np.maximum(np.append(runs.start_ms, np.inf), opens)
    step = np.append(runs.step, NO_STEP)
    latest = np.append(NO_STEP, np.maximum.accumulate(runs.step))
    goes_on = (step != NO_STEP) & (step <= latest)
    ending = np.where(goes_on | (latest == NO_STEP), opens, ends[latest].clip(opens, closes))
    begins = np.where(goes_on | (step == NO_STEP), ending, starts[step].clip(opens, closes))[:-1]
    before = closes[:-1] - begins
    # Outside the steps, only a pause between two runs is a wait.
    before[(runs.step == NO_STEP) & (np.append(0, runs.step[:-1]) != NO_STEP)] = 0
    # What compiles in the first step is set-up, as is the compilation that gives modules names.
    is_first = runs.step <= 0
    before[is_first] -= overlap(
        compiling.start_ms, compiling.end_ms, begins[is_first], (begins + before)[is_first]
    )
    after = total(latest + 1, ending - opens, len(starts) + 1)[1:]
    return (
        total(_next_program(runs), before.clip(0), len(runs)),
        _to_heaviest(runs, after),
    )


def _next_program(runs: Runs) -> Ints:
    """For a transfer, the next run of a program in its step. For any other run, that run."""
    rows = np.arange(len(runs))
    programs = np.append(rows[runs.program != NO_PROGRAM], len(runs))
    following = programs[np.searchsorted(programs, rows)]
    return np.where(np.append(runs.step, NO_STEP - 1)[following] == runs.step, following, rows)


def _to_heaviest(runs: Runs, by_step: Floats) -> Floats:
    order = np.lexsort((runs.busy_ms, runs.program != NO_PROGRAM, runs.step))
    heaviest = order[np.append(np.diff(runs.step[order]) != 0, True)]
    heaviest = heaviest[runs.step[heaviest] != NO_STEP]
    return total(heaviest, by_step[runs.step[heaviest]], len(runs))


def _within(runs: Runs) -> Floats:
    """Return the idle time inside each run. Overlapping runs share the gaps that none fills."""
    reach = np.maximum.accumulate(runs.end_ms)
    before = np.append(-np.inf, reach[:-1])
    stretch = np.cumsum(runs.start_ms >= before) - 1
    covered = reach - np.maximum(runs.start_ms, before)
    idle = total(stretch, covered - runs.busy_ms, 1).clip(0)
    gaps = (runs.end_ms - runs.start_ms - runs.busy_ms).clip(0)
    return np.asarray(idle[stretch] * gaps / total(stretch, gaps, 1).clip(1e-30)[stretch])


def call_numbers(program: Ints, call: Ints, step: Ints, start: Ints) -> Ints:
    """See `Runs.call`. `call` is equal for the runs that one call started on several devices."""
    has_steps = total(program + 1, step != NO_STEP, 1) > 0
    rows = np.flatnonzero((step != NO_STEP) | ~has_steps[program + 1])
    firsts, calls = group(program[rows], call[rows])
    begins = earliest(calls, start[rows], len(firsts))
    order = np.argsort(begins, kind="stable")
    number = np.empty(len(firsts), np.int32)
    number[order] = ranks(program[rows][firsts][order])
    numbers = np.full(len(program), NO_STEP, np.int32)
    numbers[rows] = number[calls]
    # Transfers belong to no program. Giving them all one number keeps the tables small.
    return np.where(program == NO_PROGRAM, NO_STEP, numbers)


def lost_stretch(space: Space) -> Stretch | None:
    """Return the stretch in which events were dropped. `_NEVER` stands for the recording's end."""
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
    """Leaves out the steps from which the profiler dropped events, since they would seem faster.

    It keeps the whole steps on the longer side of the loss. With none, it keeps everything.
    """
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
    """Mark the whole runs before the loss and after it. A run next to the loss may be cut."""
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
    # A step is kept or left as a whole.
    begins = earliest(step, launches.start, step.max(initial=NO_STEP) + 2)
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
