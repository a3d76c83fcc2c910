"""Ops on CPU, by the ownership of threads.

An op that uses the thread pool returns at once, and its work happens in regions on other threads.
So each instant of a thread goes to its innermost op, or to the op that queued the region.
"""

import numpy as np

from nnxprof.processing.base.intervals import Nesting, containing, outermost
from nnxprof.processing.base.tables import Ints, Lookup, Numbering, Table, distinct_rows, group
from nnxprof.processing.hardware.chips import Chip
from nnxprof.processing.profile.model import Device
from nnxprof.processing.trace.programs import Programs
from nnxprof.processing.trace.readers.activity import (
    UNKNOWN,
    Activity,
    OpKey,
    RawRuns,
    Slices,
    Track,
    runs_by_repetition,
)
from nnxprof.processing.trace.readers.host import EXECUTE
from nnxprof.processing.trace.readers.planes import Thread
from nnxprof.processing.xplane.events import ABSENT


class _Owners(Table, frozen=True):
    """Op events and regions. A region's `op` is -1, and `ticket` is its id in the queue."""

    op: Ints
    device: Ints
    run_id: Ints
    ticket: Ints
    start: Ints
    call: Ints  # The start of the call that ran it on its own thread, or UNKNOWN.


class _Tickets(Table, frozen=True):
    ticket: Ints
    owner: Ints


class _Held(Table, frozen=True):
    owner: Ints
    track: Ints
    start: Ints
    end: Ints


class CpuReader:
    numbers = ("program_id", "run_id", "device_ordinal")
    texts = ("hlo_op", "hlo_module")

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._ops = Numbering[OpKey]()
        self._tracks: list[Track] = []
        self._owners: list[_Owners] = []
        self._tickets: list[_Tickets] = []
        self._held: list[_Held] = []

    def add(self, thread: Thread) -> None:
        events = thread.events
        ops = np.flatnonzero(events.text("hlo_op") >= 0)
        regions, region_ends = _regions(thread, ops)
        rows = np.concatenate([ops, regions])
        if not len(rows):
            return
        first = sum(map(len, self._owners))
        self._owners.append(
            _Owners(
                np.concatenate(
                    [self._number_ops(thread, ops), np.full(len(regions), -1, np.int32)]
                ),
                events.number("device_ordinal")[rows].clip(0, 1 << 20).astype(np.int32),
                events.number("run_id")[rows],
                events.number("_c")[rows],
                thread.starts[rows],
                _inside_calls(thread, rows),
            )
        )
        nesting = Nesting(thread.starts[rows], np.concatenate([thread.ends[ops], region_ends]))
        records = thread.named("ThreadpoolListener::Record")
        queuers = nesting.at(thread.starts[records])
        records, queuers = records[queuers >= 0], queuers[queuers >= 0]
        self._tickets.append(_Tickets(events.number("_p")[records], queuers + first))
        owners, starts, ends = nesting.slices()
        # An op too short to measure still ran.
        unseen = np.flatnonzero(np.bincount(owners, minlength=len(ops))[: len(ops)] == 0)
        instants = thread.starts[ops[unseen]]
        self._held.append(
            _Held(
                (np.concatenate([owners, unseen]) + first).astype(np.int32),
                np.full(len(owners) + len(unseen), len(self._tracks), np.int32),
                np.concatenate([starts, instants]),
                np.concatenate([ends, instants]),
            )
        )
        self._tracks.append(Track(None, thread.name))

    def finish(self) -> Activity:
        owners, held = _Owners.drain(self._owners), _Held.drain(self._held)
        queued_by = _queuing_ops(owners, _Tickets.drain(self._tickets))
        executions = np.zeros(len(held), np.float32)
        a_slice = np.full(len(owners), -1)
        a_slice[held.owner] = np.arange(len(held))
        events = np.flatnonzero(owners.op >= 0)
        executions[a_slice[events]] = 1

        ordinals, runs, run_of_event = self._runs(owners.take(events))
        run = np.full(len(owners), -1, np.int32)
        run[events] = run_of_event
        event = queued_by[held.owner]
        slices = Slices(owners.op[event], run[event], held.track, held.start, held.end, executions)
        devices = [Device(0, f"CPU:{ordinal}", Chip("cpu")) for ordinal in ordinals]
        return Activity("cpu", devices, self._tracks, self._ops.all, slices.take(event >= 0), runs)

    def _number_ops(self, thread: Thread, rows: Ints) -> Ints:
        program_ids = thread.events.number("program_id")[rows]
        names, modules = (thread.events.text(stat)[rows] for stat in self.texts)
        found, group_ids = distinct_rows(program_ids, names, modules)
        text = thread.plane.texts
        keys = (
            OpKey(self._programs.number(program_id, text[module], text[name]), text[name])
            for program_id, name, module in found
        )
        return np.array([self._ops[key] for key in keys], np.int32)[group_ids]

    def _runs(self, events: _Owners) -> tuple[list[int], RawRuns, Ints]:
        """The devices' ordinals, the runs, and each event's run."""
        program = np.array([key.program for key in self._ops.all], np.int64)[events.op]
        if (events.run_id == ABSENT).any():  # Older JAX.
            run_ids = runs_by_repetition(
                self._programs, self._ops.all, events.op, events.device, events.start
            )
            events = events.replace(run_id=run_ids)
        representatives, run = group(program, events.device, events.run_id)
        ordinals, device = np.unique(events.device[representatives], return_inverse=True)
        called = np.full(len(representatives), UNKNOWN)
        inline = np.flatnonzero(events.call != UNKNOWN)
        called[run[inline]] = events.call[inline]
        runs = RawRuns(program[representatives], device, events.run_id[representatives], called)
        return ordinals.tolist(), runs, run


def _inside_calls(thread: Thread, rows: Ints) -> Ints:
    """Return the start of the call around each row, or UNKNOWN. Small programs run inside calls."""
    calls = thread.named(EXECUTE)
    calls = calls[outermost(thread.starts[calls], thread.ends[calls])]
    if not len(calls):
        return np.full(len(rows), UNKNOWN)
    call = containing(thread.starts[calls], thread.ends[calls], thread.starts[rows])
    return np.asarray(np.append(thread.starts[calls], UNKNOWN)[call])


def _regions(thread: Thread, ops: Ints) -> tuple[Ints, Ints]:
    """The rows that start a region of the thread pool, and when each region's own work ends."""
    marks = thread.named("ThreadpoolListener::(Start|Stop)Region")
    marks = marks[np.argsort(thread.starts[marks], kind="stable")]
    opens = thread.plane.matching("ThreadpoolListener::StartRegion")[thread.names[marks]]
    paired = np.flatnonzero(opens[:-1] & ~opens[1:])
    regions = marks[paired]
    # The thread that finishes an op goes on to schedule the next ones inside the same region. So
    # the region's own work ends at the first op or scheduler event after its start.
    others = np.concatenate([ops, thread.named("ThunkExecutor::Execute.*")])
    takeovers = np.append(np.sort(thread.starts[others]), np.iinfo(np.int64).max)
    takeover = takeovers[np.searchsorted(takeovers, thread.starts[regions])]
    return regions, np.minimum(thread.starts[marks[paired + 1]], takeover)


def _queuing_ops(owners: _Owners, tickets: _Tickets) -> Ints:
    """For each owner, return itself if it is an op, or else the op that first queued it, or -1."""
    tickets = tickets.take((tickets.ticket != ABSENT) & (tickets.ticket != 0))
    regions = np.flatnonzero(owners.op < 0)
    behind = np.append(np.arange(len(owners)), -1)
    behind[regions] = Lookup((tickets.ticket, tickets.owner))(owners.ticket[regions])
    is_region = np.append(owners.op < 0, False)
    for _ in range(32):  # Each round doubles the links followed. What is left is a cycle.
        regions = regions[is_region[behind[regions]]]
        behind[regions] = behind[behind[regions]]
    behind[regions] = -1
    return behind[:-1]
