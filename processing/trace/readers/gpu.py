"""Ops on NVIDIA and AMD GPUs: the kernels and copies on each device's streams."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.intervals import containing, covered
from nnxprof.processing.base.paths import UNATTRIBUTED
from nnxprof.processing.base.tables import (
    Bools,
    Floats,
    Ints,
    Lookup,
    Numbering,
    Table,
    distinct_rows,
    group,
    ranks,
    split,
    total,
    unique,
)
from nnxprof.processing.profile.model import NO_PROGRAM, Device, KernelUse
from nnxprof.processing.program.opcodes import is_collective_kernel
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
from nnxprof.processing.trace.readers.gpu_graphs import GraphMatcher, Launch, Match
from nnxprof.processing.trace.readers.gpu_kernels import (
    is_graph,
    is_whole_graph,
    kind_of,
    steers_graph,
    use_of,
)
from nnxprof.processing.trace.readers.gpu_nodes import Node
from nnxprof.processing.trace.readers.host import COMPILE
from nnxprof.processing.trace.readers.planes import Thread, gpu_device, threads
from nnxprof.processing.xplane.events import ABSENT
from nnxprof.processing.xplane.space import Plane

_EXECUTE = r"(\[\d+\] )?GpuExecutable::ExecuteThunks.*"
_COMPILERS_THREAD = "tf_pjrt_compile"
_EXECUTE_GRAPH = "command_buffer::execute"
_NODE_BITS = 32  # A node's id is its graph's id, and then its number in that graph.
_NOTABLE = 0.02  # A fraction of the kernels' time.
_WHOLE_GRAPHS = Notice(
    "gpu-whole-graphs",
    f"Each CUDA graph was recorded as one event, without its kernels, so its time is in "
    f"{UNATTRIBUTED}. Record without the option `gpu_enable_cupti_activity_graph_trace`.",
)
_LOOPS_IN_GRAPHS = Notice(
    "gpu-graph-control-flow",
    "A loop or a branch ran inside a CUDA graph, where the profiler may not record its kernels. "
    "Their time then shows as idle. Record without WHILE and CONDITIONAL in XLA's flag "
    "--xla_gpu_enable_command_buffer.",
)


class _Kernel(NamedTuple):
    op: int
    name: str
    node: Node | None = None
    use: KernelUse | None = None


class _Launches(Table, frozen=True):
    correlation_id: Ints
    time: Ints
    run_start: Ints  # Of the run that the launching thread was in, or UNKNOWN.
    thread: Ints


class _Events(Table, frozen=True):
    kernel: Ints
    track: Ints
    launch: Ints  # Its row in `_Launches`, or -1.
    start: Ints
    end: Ints


class GpuReader:
    numbers = ("correlation_id", "cuda_graph_id", "num_commands")
    texts = ()

    def __init__(self, programs: Programs, planes: list[Plane]) -> None:
        self._programs = programs
        self._planes = planes
        self._ops = Numbering[OpKey]()
        self._kernels = Numbering[_Kernel]()
        self._launches: list[_Launches] = []
        self._compiles: list[tuple[int, int]] = []
        self._compilers_threads: list[int] = []
        self._commands: dict[int, int] = {}  # The number of commands in each graph, by its id.

    def add(self, thread: Thread) -> None:
        rows = thread.named(COMPILE)
        self._compiles += zip(thread.starts[rows].tolist(), thread.ends[rows].tolist(), strict=True)
        if len(rows := thread.events.having("correlation_id")):
            spans = thread.named(_EXECUTE)
            spans = spans[np.argsort(thread.starts[spans])]
            times = thread.starts[rows]
            span = containing(thread.starts[spans], thread.ends[spans], times)
            run_starts = np.append(thread.starts[spans], UNKNOWN)[span]
            ids, number = thread.events.number("correlation_id")[rows], len(self._launches)
            self._launches.append(
                _Launches(ids, times, run_starts, np.full(len(ids), number, np.int32))
            )
            if thread.name.startswith(_COMPILERS_THREAD):
                self._compilers_threads.append(number)
        if len(rows := thread.events.having("cuda_graph_id")):
            spans = thread.named(_EXECUTE_GRAPH)
            spans = spans[np.argsort(thread.starts[spans])]
            span = containing(thread.starts[spans], thread.ends[spans], thread.starts[rows])
            graphs = thread.events.number("cuda_graph_id")[rows[span >= 0]]
            counts = thread.events.number("num_commands")[spans[span[span >= 0]]]
            self._commands.update(zip(graphs.tolist(), counts.tolist(), strict=True))

    def finish(self) -> Activity:
        launches = _Launches.drain(self._launches)
        found, tracks, events, compile_ps = self._read_streams(launches)
        device = np.array([track.device for track in tracks], np.int32)[events.track]
        runs, run = self._runs(events, device, launches)
        events, executions = self._open_graphs(events, run, self._executions(events.kernel, run))
        op = self._op_of(events)
        representatives, ran = group(op)  # This leaves out the graphs themselves.
        keys = [self._ops.all[number] for number in op[representatives].tolist()]
        slices = Slices(
            ran.astype(np.int32), run, events.track, events.start, events.end, executions
        )
        return Activity(
            "gpu",
            found,
            tracks,
            keys,
            slices,
            runs,
            tuple(self._warnings(keys, slices)),
            compile_ps=compile_ps // max(len(found), 1),
            uses=self._uses(events, ran),
        )

    def _warnings(self, keys: list[OpKey], slices: Slices) -> Iterator[Notice]:
        lengths = (slices.end - slices.start).astype(float)
        guessed = lengths[np.array([key.guessed for key in keys], bool)[slices.op]].sum()
        if (share := guessed / (lengths.sum() or 1)) > _NOTABLE:
            yield Notice(
                "gpu-graphs",
                f"{share:.0%} of the time is in kernels of CUDA or HIP graphs that the trace does "
                "not link to their ops. They were matched by name and launch order, which can "
                "mistake a layer for an equal neighbour, and are marked as estimated.",
            )
        if any(steers_graph(kernel.name) for kernel in self._kernels.all):
            yield _LOOPS_IN_GRAPHS
        if any(is_whole_graph(kernel.name) for kernel in self._kernels.all):
            yield _WHOLE_GRAPHS

    def _read_streams(self, launches: _Launches) -> tuple[list[Device], list[Track], _Events, int]:
        """Return the devices, tracks and events, and all devices' total time in autotuning."""
        found: list[Device] = []
        tracks: list[Track] = []
        parts: list[_Events] = []
        compile_ps = 0
        launch_of = Lookup((launches.correlation_id, np.arange(len(launches))))
        numbers = ("correlation_id", "program_id", "cuda_graph_node_id")
        texts = ("hlo_op", "hlo_module", "name", "kernel_details")
        for plane in self._planes:
            # The plane's other lines repeat the streams' events.
            streams = 0
            for stream in threads(plane, numbers, texts, named=("Stream #",)):
                streams += 1
                launch = launch_of(stream.events.number("correlation_id"))
                tuning = self._for_the_compiler(stream, launches, launch)
                compile_ps += covered(stream.starts[tuning], stream.ends[tuning])
                if tuning.any() and tuning.all():
                    continue
                rows = np.flatnonzero(~tuning) if tuning.any() else slice(None)
                kernels = self._number_kernels(stream, rows)
                track = np.full(len(kernels), len(tracks), np.int32)
                times = stream.starts[rows], stream.ends[rows]
                parts.append(_Events(kernels, track, launch[rows].astype(np.int32), *times))
                tracks.append(Track(len(found), stream.name))
            if streams:
                found.append(gpu_device(plane))
        self._planes[0].space.drop_lines()  # The host's lines were read before.
        return found, tracks, _Events.drain(parts), compile_ps

    def _for_the_compiler(self, stream: Thread, launches: _Launches, launch: Ints) -> Bools:
        """Which events try out a kernel, or fill and check its buffers, while XLA compiles.

        Other threads go on meanwhile, running programs and copying the next batch.
        """
        if not self._compiles and not self._compilers_threads:
            return np.zeros(len(launch), bool)
        thread = np.concatenate([launches.thread, [UNKNOWN]])[launch]
        time = np.where(launch >= 0, np.append(launches.time, 0)[launch], stream.starts)
        starts, ends = np.array(self._compiles, np.int64).reshape(-1, 2).T
        under_way = np.searchsorted(np.sort(starts), time, "right") - np.searchsorted(
            np.sort(ends), time
        )
        tuning: Bools = (under_way > 0) | np.isin(thread, self._compilers_threads)
        rows = np.flatnonzero(tuning)
        columns = stream.events.number("program_id")[rows], stream.events.text("hlo_module")[rows]
        found, program = distinct_rows(*columns)
        is_users = [self._programs.is_users(key, stream.plane.texts[name]) for key, name in found]
        tuning[rows] = ~np.array(is_users, bool)[program]
        copies = np.zeros(len(launch), bool)
        copies[stream.named("(?i)mem(cpy|set).*|__amd_rocclr_.*")] = True
        tuners = [*self._compilers_threads, *unique(thread[tuning & ~copies]).tolist()]
        return tuning & np.isin(thread, tuners)

    def _number_kernels(self, stream: Thread, rows: Ints | slice) -> Ints:
        events, text = stream.events, stream.plane.texts
        labels = (events.text("hlo_op"), stream.names, events.text("hlo_module"))
        columns = (events.number("program_id"), *labels, events.number("cuda_graph_node_id"))
        representatives, group_ids = group(*(column[rows] for column in columns))
        details = (*columns, events.text("name"), events.text("kernel_details"))
        numbers = []
        for program_id, hlo_op, name, module, node_id, op_name, use in zip(
            *(column[rows][representatives].tolist() for column in details), strict=True
        ):
            kernel, instruction = stream.plane.names[name], text[hlo_op].rpartition("::")[2]
            if is_whole_graph(kernel):
                instruction, op_name = "", -1
            program = self._programs.number(
                program_id, text[module], "" if is_graph(instruction) else instruction
            )
            key = OpKey(program, instruction or kernel, text[op_name])
            # A memset or copy that a library call makes is part of that call.
            if is_collective_kernel(kernel) or not instruction:
                key = key._replace(kind=kind_of(kernel))
            graph, number = divmod(node_id, 1 << _NODE_BITS)
            is_numbered = is_graph(instruction) and node_id != ABSENT and graph in self._commands
            node = Node(instruction, number, self._commands[graph]) if is_numbered else None
            numbers.append(self._kernels[_Kernel(self._ops[key], kernel, node, use_of(text[use]))])
        return np.array(numbers, np.int32)[group_ids]

    def _op_of(self, events: _Events) -> Ints:
        return np.array([kernel.op for kernel in self._kernels.all], np.int32)[events.kernel]

    def _runs(self, events: _Events, device: Ints, launches: _Launches) -> tuple[RawRuns, Ints]:
        launched = np.append(launches.time, UNKNOWN)[events.launch]
        run_id = np.append(launches.run_start, UNKNOWN)[events.launch]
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

    def _open_graphs(
        self, events: _Events, run: Ints, executions: Floats
    ) -> tuple[_Events, Floats]:
        """Gives the kernels that are labelled only with their graph an op of their own.

        A kernel that XLA has labelled itself, as under `xla_gpu_enable_command_buffer_telemetry`,
        keeps that label.
        """
        ops, kernels = self._ops.all, self._kernels.all
        labels = [ops[kernel.op].name for kernel in kernels]
        launches = [
            Launch(kernel.name, None if is_graph(label) else label)
            for kernel, label in zip(kernels, labels, strict=True)
        ]
        in_graph = np.array([launch.label is None for launch in launches], bool)[events.kernel]
        if not in_graph.any():
            return events, executions
        rows = np.flatnonzero(np.isin(run, run[in_graph]))
        rows = rows[np.argsort(events.start[rows], kind="stable")]
        matcher_of = cache(
            lambda x: (opened := self._programs.open(x)) and GraphMatcher(opened.program)
        )
        known: dict[bytes, tuple[Ints, Floats]] = {}  # Runs mostly repeat one another.
        matched = events.kernel.copy()
        for members in split(run[rows]):
            sequence = events.kernel[rows[members]]
            if sequence.tobytes() not in known:
                program = ops[kernels[sequence[0]].op].program
                ran = [launches[number] for number in sequence.tolist()]
                matcher = matcher_of(program)
                nodes = [kernels[number].node for number in sequence.tolist()]
                matches = matcher.match(ran, nodes) if matcher else [None] * len(ran)
                found = zip(sequence.tolist(), ran, matches, strict=True)
                guesses = [(kernels[n], match) for n, x, match in found if x.label is None]
                known[sequence.tobytes()] = (
                    np.array([self._matched(program, *guess) for guess in guesses]),
                    np.array([not match or match.begins for _, match in guesses], float),
                )
            guessed = rows[members][in_graph[rows[members]]]
            matched[guessed], executions[guessed] = known[sequence.tobytes()]
        return events.replace(kernel=matched), executions

    def _matched(self, program: int, kernel: _Kernel, match: Match | None) -> int:
        if match:
            key = OpKey(program, match.op.name, guessed=not match.is_linked)
        else:
            key = OpKey(program, kernel.name, kind=kind_of(kernel.name), guessed=True)
        return self._kernels[kernel._replace(op=self._ops[key], node=None)]

    def _uses(self, events: _Events, op: Ints) -> dict[int, KernelUse]:
        """For each op, return the registers and occupancy of its longest kernel."""
        firsts, kernel = group(events.kernel)
        lengths = total(kernel, (events.end - events.start).astype(float), len(firsts))
        rows = firsts[np.argsort(lengths, kind="stable")]
        uses = (self._kernels.all[number].use for number in events.kernel[rows].tolist())
        return {row: use for row, use in zip(op[rows].tolist(), uses, strict=True) if use}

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
