"""Ops on TPU: the events of each device's `XLA Ops` line, less the time of those inside them."""

from collections import defaultdict

import numpy as np

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.intervals import Nesting
from nnxprof.processing.base.tables import (
    Ints,
    Lookup,
    Numbering,
    Table,
    group,
    median,
    ranks,
    split,
)
from nnxprof.processing.profile.model import COLLECTIVE, COMPUTE, TRANSFER, Device
from nnxprof.processing.program.opcodes import collective_kind
from nnxprof.processing.trace.programs import Programs, split_name
from nnxprof.processing.trace.readers.activity import (
    UNKNOWN,
    Activity,
    Flights,
    OpKey,
    RawRuns,
    Slices,
    Track,
)
from nnxprof.processing.trace.readers.planes import Thread, threads, tpu_device
from nnxprof.processing.xplane.events import ABSENT
from nnxprof.processing.xplane.space import Plane, bounded
from nnxprof.processing.xplane.wire import signed

_OFFLOAD = "tc_offload_start_id"  # A stat of an op that starts a sparse core, and of that work.
_STATS = ("device_offset_ps", "device_duration_ps", "_c", _OFFLOAD)
_LINES = ("XLA Ops", "XLA Modules", "Async XLA Ops")
_SPARSE_CORES = Notice(
    "sparse-cores",
    "Sparse cores worked beside the TensorCores. A module's time has only the wait for them. "
    "Their own time is `in flight` in the module's ops, as `nnxprof report --ops` lists them.",
)


class _Enqueued(Table, frozen=True):
    ticket: Ints
    time: Ints


class TpuReader:
    numbers = ()
    texts = ()

    def __init__(self, programs: Programs, planes: list[Plane]) -> None:
        self._programs = programs
        self._planes = planes
        self._ops = Numbering[OpKey]()
        self._enqueued: list[_Enqueued] = []
        self._program_names: dict[int, str] = {}

    def add(self, thread: Thread) -> None:
        if len(rows := thread.named("DoEnqueueProgram")):
            self._enqueued.append(_Enqueued(thread.events.number("_p")[rows], thread.starts[rows]))

    def finish(self) -> Activity:
        enqueued = _Enqueued.drain(self._enqueued)
        enqueued = enqueued.take(enqueued.ticket != ABSENT)
        enqueue_time = Lookup((enqueued.ticket, enqueued.time))
        found: list[Device] = []
        slices: list[Slices] = []
        runs: list[RawRuns] = []
        flights: list[Flights] = []
        has_sparse_work = False
        for plane in self._planes:
            lines = _on_device_clock(list(threads(plane, _STATS, named=_LINES)))
            if ops := lines.get("XLA Ops"):
                op = self._number_ops(ops, lines.get("XLA Modules"))
                new = self._read(ops, op, lines.get("XLA Modules"), len(found), enqueue_time)
                sparse = _on_sparse_cores(ops, op, len(found))
                has_sparse_work |= len(sparse) > 0
                flights.append(sparse)
                if transfers := lines.get("Async XLA Ops"):
                    started = Lookup((ops.names, op))(transfers.names)
                    device = np.full(len(started), len(found))
                    each = Flights(started, device, transfers.starts, transfers.ends)
                    flights.append(each.take((started >= 0) & ~np.isin(started, sparse.op)))
                slices.append(new[0].replace(run=new[0].run + sum(map(len, runs))))
                runs.append(new[1])
                found.append(tpu_device(plane))
        tracks = [Track(device, "XLA Ops") for device in range(len(found))]
        return Activity(
            "tpu",
            found,
            tracks,
            self._ops.all,
            Slices.drain(slices),
            RawRuns.drain(runs),
            (_SPARSE_CORES,) if has_sparse_work else (),
            Flights.drain(flights),
        )

    def _number_ops(self, ops: Thread, modules: Thread | None) -> Ints:
        plane = ops.plane
        for name in set(modules.names.tolist()) if modules else ():
            if name_and_id := split_name(plane.names[name]):
                self._program_names[name_and_id[1]] = name_and_id[0]
        names, group_ids = np.unique(ops.names, return_inverse=True)
        return np.array([self._ops[self._key(plane, name)] for name in names.tolist()])[group_ids]

    def _read(
        self, ops: Thread, op: Ints, modules: Thread | None, device: int, enqueue_time: Lookup
    ) -> tuple[Slices, RawRuns]:
        program = np.array([key.program for key in self._ops.all])[op]
        span = np.full(len(op), -1)
        enqueued = np.array([UNKNOWN])
        if modules:
            order = np.argsort(modules.starts, kind="stable")
            span = np.searchsorted(modules.starts[order], ops.starts, side="right") - 1
            enqueued = np.append(enqueue_time(modules.events.number("_c")[order]), UNKNOWN)
        representatives, run = group(span, program)
        runs = RawRuns(
            program[representatives],
            np.full(len(representatives), device),
            ranks(program[representatives]),
            enqueued[span[representatives]],
        )

        rows, starts, ends = Nesting(ops.starts, ops.ends).slices()
        # Each event gets one more slice of zero length, so that it counts even with no self time.
        every = np.concatenate([rows, np.arange(len(op))])
        slices = Slices(
            op[every],
            run[every],
            np.full(len(every), device, np.int32),
            np.concatenate([starts, ops.starts]),
            np.concatenate([ends, ops.starts]),
            (np.arange(len(every)) >= len(rows)).astype(np.float32),
        )
        return slices, runs

    def _key(self, plane: Plane, name: int) -> OpKey:
        entry = plane.metadata[name] if name >= 0 else None
        stats = plane.values(entry.stats) if entry else {}
        stat = stats.get("program_id")
        program_id = signed(stat) if isinstance(stat, int) else ABSENT
        display_name = entry.display_name.decode(errors="replace") if entry else ""
        category = str(stats.get("hlo_category", ""))
        kind = TRANSFER if category in ("copy-start", "copy-done") else COMPUTE
        op = display_name or plane.names[name].partition(" = ")[0].lstrip("%")
        return OpKey(
            self._programs.number(program_id, self._program_names.get(program_id, ""), op),
            op,
            str(stats.get("tf_op", "")).removesuffix(":"),
            COLLECTIVE if collective_kind(category) else kind,
        )


def _on_sparse_cores(ops: Thread, op: Ints, device: int) -> Flights:
    """The work of the chip's sparse cores, each piece with the op that started it, or with -1."""
    tickets = ops.events.number(_OFFLOAD)
    started: dict[int, list[int]] = defaultdict(list)
    for row in np.flatnonzero(tickets != ABSENT).tolist():
        started[int(tickets[row])].append(row)
    parts = []
    for plane in ops.plane.space.named(f"{ops.plane.name} SparseCore"):
        for line in threads(plane, (_OFFLOAD,), named=("Sparse Core Modules",)):
            theirs, starter = line.events.number(_OFFLOAD), np.full(len(line.starts), -1)
            for rows in split(theirs):
                if ours := started.get(int(theirs[rows[0]])):  # Each run may use the ticket anew.
                    ours.sort(key=ops.starts.__getitem__)
                    between = (ops.starts[ours[:-1]] + ops.starts[ours[1:]]) // 2
                    starter[rows] = op[ours][np.searchsorted(between, line.starts[rows])]
            parts.append(Flights(starter, np.full(len(starter), device), line.starts, line.ends))
    return Flights.drain(parts)


def _on_device_clock(lines: list[Thread]) -> dict[str, Thread]:
    """The lines by name, with the device's own times, moved as a whole onto the host's clock.

    An event's ordinary times can be off by an op's length, so they are only the fallback.
    """
    shift = None
    moved = {}
    for line in lines:
        offsets, durations = map(line.events.number, _STATS[:2])
        exact = (offsets != ABSENT) & (durations != ABSENT)
        if shift is None and exact.any():
            shift = int(median((line.starts - bounded(offsets, durations)[0])[exact]))
        starts, ends = bounded(offsets, durations, shift or 0)
        moved[line.name] = line.replace(
            starts=np.where(exact, starts, line.starts), ends=np.where(exact, ends, line.ends)
        )
    return moved
