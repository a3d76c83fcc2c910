"""What every reader gives: which op held which thread or stream when. Times are picoseconds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.tables import Floats, Frozen, Ints, Table, group, split
from nnxprof.processing.profile.model import COMPUTE, Device, KernelUse
from nnxprof.processing.trace.programs import Programs
from nnxprof.processing.trace.readers.planes import Thread

UNKNOWN = -1


class OpKey(NamedTuple):
    """An op, as far as its events tell."""

    program: int  # Its number in `Programs`, or NO_PROGRAM.
    name: str
    event_name: str = ""  # The name stack on the event, if any.
    kind: int = COMPUTE
    guessed: bool = False  # The events do not say which instruction they ran.


class Slices(Table, frozen=True):
    """Stretches of self time. Those on one track do not nest."""

    op: Ints
    run: Ints
    track: Ints
    start: Ints
    end: Ints
    executions: Floats  # Sums, over an op's slices, to the number of times that it ran.


class RawRuns(Table, frozen=True):
    """Each run of a program on one device. Work outside every program has runs too."""

    program: Ints
    device: Ints
    call: Ints  # Equal for the runs of a program that one call started on several devices.
    enqueued: Ints  # When the host handed it to the device, or UNKNOWN.


class Flights(Table, frozen=True):
    """Work that an op only starts, and that goes on beside the ops after it."""

    op: Ints
    device: Ints
    start: Ints
    end: Ints


class Track(NamedTuple):
    device: int | None  # None for a CPU thread, which serves every device.
    name: str


class Activity(Frozen, frozen=True):
    backend: str
    devices: list[Device]
    tracks: list[Track]
    ops: list[OpKey]
    slices: Slices
    runs: RawRuns
    warnings: tuple[Notice, ...] = ()
    flights: Flights = Flights.concatenate([])
    compile_ps: int = 0  # What the mean device ran for the compiler. It is in no slice.
    uses: Mapping[int, KernelUse] = {}  # By row of `ops`.


class Reader(Protocol):
    """A backend's reader. It is given each of the host's threads, and then reads device planes."""

    @property
    def numbers(self) -> tuple[str, ...]:
        """The numeric stats that it needs from the threads' events. `texts` has the others."""

    @property
    def texts(self) -> tuple[str, ...]: ...

    def add(self, thread: Thread) -> None: ...

    def finish(self) -> Activity: ...


def runs_by_repetition(
    programs: Programs,
    keys: Sequence[OpKey],
    op: Ints,
    device: Ints,
    start: Ints,
    kernel: Ints | None = None,
) -> Ints:
    """The number, from 0, of each event's run among those of its program on its device.

    This is for events that carry no run id. An op outside all loops runs once in each run, so a new
    run begins where the first such op appears again.
    """
    program = np.array([key.program for key in keys], np.int64)[op]
    once = np.array([_runs_once(programs, key) for key in keys], bool)[op]
    sort = op if kernel is None else group(op, kernel)[1]
    run = np.zeros(len(op), np.int64)
    for rows in split(program, device):
        rows = rows[np.argsort(start[rows], kind="stable")]
        marks = rows[once[rows]]
        if not len(marks):
            continue
        counts = np.bincount(sort[marks])
        # The commonest count is the number of runs. Ops with another count are not used.
        count = int(np.bincount(counts[counts > 0]).argmax())
        marks = marks[counts[sort[marks]] == count]
        times = start[marks[np.argsort(sort[marks], kind="stable")]].reshape(-1, count)
        run[rows] = np.searchsorted(_beginnings(times, start[rows]), start[rows], side="right")
    return run


def _beginnings(times: Ints, all_starts: Ints) -> Ints:
    """Return when each run after the first begins. `times` has a row for each once-per-run op."""
    firsts = times.min(axis=0)
    # A loop before the first such op is taken to have as many events in each run as in the first.
    lead = np.searchsorted(all_starts, firsts[0])
    after_last = np.searchsorted(all_starts, times.max(axis=0)[:-1], side="right")
    rows = np.maximum(np.searchsorted(all_starts, firsts[1:]) - lead, after_last)
    beginnings: Ints = np.minimum(all_starts.take(rows, mode="clip"), firsts[1:])
    return beginnings


def _runs_once(programs: Programs, key: OpKey) -> bool:
    opened = programs.open(key.program)
    op = opened and opened.program.ops.get(key.name)
    return not opened or not op or opened.executions.get(op) == 1
