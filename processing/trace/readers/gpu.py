"""Ops on NVIDIA and AMD GPUs: the kernels and copies on each device's streams."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nnxprof.processing.errors import Notice
from nnxprof.processing.intervals import containing
from nnxprof.processing.profile.model import COLLECTIVE, COMPUTE, NO_PROGRAM, TRANSFER, Device
from nnxprof.processing.program.collectives import is_collective_kernel
from nnxprof.processing.tables import Floats, Ints, Lookup, Numbering, Table, group, ranks, split
from nnxprof.processing.trace.programs import Programs
from nnxprof.processing.trace.readers import devices
from nnxprof.processing.trace.readers.activity import (
    UNKNOWN,
    Activity,
    OpKey,
    RawRuns,
    Slices,
    Track,
)
from nnxprof.processing.trace.readers.gpu_graphs import GraphMatcher, is_graph
from nnxprof.processing.trace.readers.runs import runs_by_repetition
from nnxprof.processing.trace.readers.threads import Thread, threads
from nnxprof.processing.xplane.space import Plane

_COPY = re.compile(r"memcpy|memset|__amd_rocclr_(copy|fill)Buffer", re.IGNORECASE)
_GRAPHS = Notice(
    "gpu-graphs",
    "Some kernels ran in CUDA or HIP graphs, where the trace does not say which op each belongs "
    "to. They were matched by name and launch order, so their time is an estimate. For exact "
    "times, record with XLA_FLAGS=--xla_gpu_enable_command_buffer= in the environment.",
)


class _Kernel(NamedTuple):
    op: int
    name: str


@dataclass(frozen=True, eq=False)
class _Launches(Table):
    correlation_id: Ints
    time: Ints
    run_start: Ints  # Of the run that the launching thread was in, or UNKNOWN.


@dataclass(frozen=True, eq=False)
class _Events(Table):
    kernel: Ints
    track: Ints
    correlation_id: Ints
    start: Ints
    end: Ints


class GpuReader:
    numbers = ("correlation_id",)
    texts = ()

    def __init__(self, programs: Programs, planes: list[Plane]) -> None:
        self._programs = programs
        self._planes = planes
        self._ops = Numbering[OpKey]()
        self._kernels = Numbering[_Kernel]()
        self._launches: list[_Launches] = []

    def add(self, thread: Thread) -> None:
        if len(rows := thread.events.having("correlation_id")):
            spans = thread.named("GpuExecutable::ExecuteThunks.*")
            spans = spans[np.argsort(thread.starts[spans])]
            times = thread.starts[rows]
            span = containing(thread.starts[spans], thread.ends[spans], times)
            run_starts = np.append(thread.starts[spans], UNKNOWN)[span]
            ids = thread.events.number("correlation_id")[rows]
            self._launches.append(_Launches(ids, times, run_starts))

    def finish(self) -> Activity:
        found, tracks, events = self._read_streams()
        self._planes[0].space.drop_lines()  # The host's were read before.
        device = np.array([track.device for track in tracks], np.int32)[events.track]
        runs, run = self._runs(events, device)
        events = self._open_graphs(events, run)
        op = self._op_of(events)
        representatives, ran = group(op)  # This leaves out the graphs themselves.
        keys = [self._ops.all[number] for number in op[representatives].tolist()]
        executions = self._executions(events.kernel, run)
        slices = Slices(
            ran.astype(np.int32), run, events.track, events.start, events.end, executions
        )
        warnings = (_GRAPHS,) if any(key.guessed for key in keys) else ()
        return Activity("gpu", found, tracks, keys, slices, runs, warnings)

    def _read_streams(self) -> tuple[list[Device], list[Track], _Events]:
        found: list[Device] = []
        tracks: list[Track] = []
        parts: list[_Events] = []
        numbers, texts = ("correlation_id", "program_id"), ("hlo_op", "hlo_module", "name")
        for plane in self._planes:
            before = len(tracks)
            # The plane's other lines repeat the streams' events.
            for stream in threads(plane, numbers, texts, named=("Stream #",)):
                track = np.full(len(stream.starts), len(tracks), np.int32)
                ids = stream.events.number("correlation_id")
                kernels = self._number_kernels(stream)
                parts.append(_Events(kernels, track, ids, stream.starts, stream.ends))
                tracks.append(Track(len(found), stream.name))
            if len(tracks) > before:
                found.append(devices.gpu(plane))
        return found, tracks, _Events.drain(parts)

    def _number_kernels(self, stream: Thread) -> Ints:
        events, text = stream.events, stream.plane.texts
        columns = (events.number("program_id"), events.text("hlo_op"), stream.names)
        representatives, group_ids = group(*columns)
        details = (*columns, events.text("hlo_module"), events.text("name"))
        numbers = []
        for program_id, hlo_op, name, module, op_name in zip(
            *(column[representatives].tolist() for column in details), strict=True
        ):
            kernel, instruction = stream.plane.names[name], text[hlo_op].rpartition("::")[2]
            program = self._programs.number(
                program_id, text[module], "" if is_graph(instruction) else instruction
            )
            key = OpKey(program, instruction or kernel, text[op_name])
            # A memset or copy that a library call makes is part of that call.
            if is_collective_kernel(kernel) or not instruction:
                key = key._replace(kind=_kind(kernel))
            numbers.append(self._kernels[_Kernel(self._ops[key], kernel)])
        return np.array(numbers, np.int32)[group_ids]

    def _op_of(self, events: _Events) -> Ints:
        return np.array([kernel.op for kernel in self._kernels.all], np.int32)[events.kernel]

    def _runs(self, events: _Events, device: Ints) -> tuple[RawRuns, Ints]:
        launches = _Launches.drain(self._launches)
        launch = Lookup((launches.correlation_id, np.arange(len(launches))))(events.correlation_id)
        launched = np.append(launches.time, UNKNOWN)[launch]
        run_id = np.append(launches.run_start, UNKNOWN)[launch]
        op = self._op_of(events)
        program = np.array([key.program for key in self._ops.all], np.int32)[op]
        # Work that was queued before the trace began, or recorded without the host, has no launch.
        if len(rows := np.flatnonzero((run_id == UNKNOWN) & (program != NO_PROGRAM))):
            columns = (op, device, events.start, events.kernel)
            count = runs_by_repetition(self._programs, self._ops.all, *(c[rows] for c in columns))
            run_id[rows] = UNKNOWN - 1 - count
        alone = np.flatnonzero(program == NO_PROGRAM)
        run_id[alone] = alone
        representatives, run = group(device, program, run_id)
        starts = events.start[representatives]
        call = np.empty(len(representatives), np.int64)
        order = np.argsort(starts, kind="stable")
        call[order] = ranks(program[representatives[order]], device[representatives[order]])
        enqueued = np.where(run_id[representatives] >= 0, run_id[representatives], UNKNOWN)
        enqueued = np.where(
            program[representatives] == NO_PROGRAM, launched[representatives], enqueued
        )
        return RawRuns(
            program[representatives], device[representatives], call, enqueued
        ), run.astype(np.int32)

    def _open_graphs(self, events: _Events, run: Ints) -> _Events:
        """Gives the kernels that are labelled only with their graph an op of their own."""
        ops, kernels = self._ops.all, self._kernels.all
        in_graph = np.array([is_graph(ops[kernel.op].name) for kernel in kernels], bool)
        rows = np.flatnonzero(in_graph[events.kernel])
        rows = rows[np.argsort(events.start[rows], kind="stable")]
        labelled = {(key.program, key.name) for key in ops}
        matchers: dict[int, GraphMatcher] = {}
        known: dict[bytes, list[int]] = {}  # Runs mostly repeat one another.
        matched = events.kernel.copy()
        for members in split(run[rows]):
            sequence = events.kernel[rows[members]]
            if sequence.tobytes() not in known:
                program = ops[kernels[sequence[0]].op].program
                if program not in matchers:
                    others = {name for number, name in labelled if number == program}
                    matchers[program] = GraphMatcher(self._programs.open(program), others)
                names = [kernels[number].name for number in sequence.tolist()]
                known[sequence.tobytes()] = [
                    self._kernels[_Kernel(self._ops[_guess(program, name, op)], name)]
                    for name, op in zip(names, matchers[program].match(names), strict=True)
                ]
            matched[rows[members]] = known[sequence.tobytes()]
        return replace(events, kernel=matched)

    def _executions(self, kernel: Ints, run: Ints) -> Floats:
        """Each event's part of an execution. An op ran as often as its least frequent kernel."""
        representatives, pair = group(run, kernel)
        launches = np.bincount(pair)
        op = np.array([each.op for each in self._kernels.all], np.int64)[kernel[representatives]]
        firsts, instruction = group(run[representatives], op)
        executions = np.array([self._most_executions(key) for key in self._ops.all])[op[firsts]]
        np.minimum.at(executions, instruction, launches)
        each: Floats = executions / np.bincount(instruction, launches)
        return each[instruction][pair]

    def _most_executions(self, key: OpKey) -> float:
        opened = self._programs.open(key.program)
        op = opened and opened.program.ops.get(key.name)
        return opened.executions.get(op, np.inf) if opened and op else np.inf


def _kind(kernel: str) -> int:
    if is_collective_kernel(kernel):
        return COLLECTIVE
    return TRANSFER if _COPY.match(kernel) else COMPUTE


def _guess(program: int, kernel: str, instruction: str | None) -> OpKey:
    if instruction:
        return OpKey(program, instruction, guessed=True)
    return OpKey(program, kernel, kind=_kind(kernel), guessed=True)
