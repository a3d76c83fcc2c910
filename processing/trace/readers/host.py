"""What the host's Python threads did: steps, calls, compilation, waits, and our annotations."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from nnxprof.processing.base.intervals import Nesting, outermost, overlap
from nnxprof.processing.base.tables import Floats, Frozen, Ints, Numbering, Table, is_among
from nnxprof.processing.format.record import (
    BLOCK_STAT,
    EAGER_ON_DEVICE,
    EAGER_STAT,
    HOST_STAT,
    MEMORY_STAT,
    WAIT,
)
from nnxprof.processing.profile.model import ACTIVITIES
from nnxprof.processing.trace.readers.planes import Thread

NUMBERS = ("step_num", BLOCK_STAT, EAGER_STAT, HOST_STAT, MEMORY_STAT, "_p", "_c")

_OUR_STEP = "step"  # The name of the marks that `recording.step()` makes.
_DISPATCH = r"PjitFunction\((.*)\)|JaxCompiledFunction\((.*)\)"
EXECUTE = r"\w*Executable::Execute(HelperOnSingleDevice| \(.*\))?|PJRT_LoadedExecutable_Execute"
# A hit in the persistent cache is lowered but never reaches the backend.
_LOWER = "lower_sharding_computation"
COMPILE = rf"backend_compile(_and_load)?|{_LOWER}"
# Where the runtime marks no wait, only the Python tracer's events show it.
_BARRIER = r"\$?(api\.py:\d+|array\.py:\d+|<unknown>) (block_until_ready|effects_barrier)"
_READ = (
    rf"np\.asarray\(jax\.Array\)|ArrayImpl\._value|.*BlockHostUntilReady.*|.*::ToLiteral|{_BARRIER}"
)
_AWAIT = r"\w*Buffer::Await"
_RUNTIME = r"[\w:<> ]*::.*|end: .*|\$(<unknown>|(profiler|contextlib)\.py).*"
_AROUND_USERS = ("step", "block", "annotation")
_LEAST_PYTHON_PS = 100_000_000  # 0.1 ms.
_MOST_PYTHON = 20_000  # The most Python spans that are kept for one thread.
_PUT = r"DevicePut\w*|BatchedDevicePut|shard_args"
_FRAME = re.compile(r"\$?(\w+\.py):\d+ (\w+)")
# Stored traces name files of ours that have since been merged into these.
_FORMER_FILES = {
    "arguments": ("batches",),
    "call_sites": ("call_counts", "source_files"),
    "calls": ("recent",),
    "copies": ("families",),
    "describe": ("weights",),
    "devices": ("meshes",),
    "features": ("imported",),
    "framework": ("containers",),
    "hooks": ("shielding", "stand_ins"),
    "instances": ("fingerprints",),
    "live_arrays": ("leaks",),
    "marks": ("host_marks", "user_scopes"),
    "plan": ("lowering", "reuse"),
    "planning": ("search",),
    "private_aot": ("private_memories", "private_scripts"),
    "private_tracing": ("private_lineage",),
    "read": ("stacks", "text"),
    "remat": ("edits",),
    "results": ("history",),
    "retracing": ("generators", "renaming"),
    "sampler": ("sources",),
    "session": ("steps",),
    "targets": ("closures", "inputs", "opaque"),
    "tracing": ("compiling",),
    "watch": ("causes", "recipes"),
    "window": ("counting", "own_traces"),
}


class Spans(Table, frozen=True):
    thread: Ints
    kind: Ints  # Into ACTIVITIES.
    label: Ints
    start: Ints
    end: Ints


class Calls(Table, frozen=True):
    """Each time that Python started a program."""

    function: Ints  # A label.
    time: Ints
    thread: Ints
    eager: Ints  # The label of the un-jitted module that made the call, or -1.
    device: Ints  # The number in the name of the device that held that module's inputs, or -1.


class RawSamples(Table, frozen=True):
    time: Ints
    bytes: Ints


class Stages(Table, frozen=True):
    """The lowering and compiling time of each "compile" span. The rest of the span is tracing."""

    function: Ints  # A label.
    start: Ints
    end: Ints
    lower: Floats
    compile: Floats


class HostActivity(Frozen, frozen=True):
    threads: list[str]
    labels: list[str]
    spans: Spans
    calls: Calls
    memory: RawSamples
    step_numbers: dict[int, int]  # Each step's `step_num`, by its start.
    stages: Stages

    def of_kind(self, kind: str) -> Spans:
        return self.spans.take(self.spans.kind == ACTIVITIES.index(kind))


class HostReader:
    def __init__(self) -> None:
        self._threads: list[str] = []
        self._labels = Numbering[str]()
        self._spans: list[Spans] = []
        self._calls: list[Calls] = []
        self._memory: list[RawSamples] = []
        self._stages: list[Stages] = []
        self._step_numbers: dict[int, int] = {}

    def add(self, thread: Thread) -> None:
        having = thread.events.having
        dispatches, executes = thread.named(_DISPATCH), thread.named(EXECUTE)
        found = len(self._spans)
        if len(marks := having("step_num")):
            self._add_steps(thread, marks)
        self._add_rows("dispatch", thread, dispatches)
        self._add_rows("put", thread, thread.named(_PUT))
        self._add_rows("block", thread, having(BLOCK_STAT), nested=True)
        self._add_rows("annotation", thread, having(HOST_STAT), nested=True)
        self._add_reads(thread)
        self._add_compiles(thread, dispatches)
        if len(dispatches):
            self._add_rows("execute", thread, executes)
            self._add_calls(thread, dispatches, executes)
        if len(dispatches) or thread.name.startswith("python"):
            self._add_python(thread, self._spans[found:])
        if len(rows := having(MEMORY_STAT)):
            self._memory.append(
                RawSamples(thread.starts[rows], thread.events.number(MEMORY_STAT)[rows])
            )
        if len(self._spans) > found:
            self._threads.append(thread.name)

    def finish(self) -> HostActivity:
        spans, calls = Spans.concatenate(self._spans), Calls.concatenate(self._calls)
        memory = RawSamples.concatenate(self._memory)
        return HostActivity(
            self._threads,
            self._labels.all,
            spans.sorted_by(spans.start),
            calls.sorted_by(calls.time),
            memory.sorted_by(memory.time),
            self._step_numbers,
            Stages.concatenate(self._stages),
        )

    def _add_rows(self, kind: str, thread: Thread, rows: Ints, *, nested: bool = False) -> None:
        if not nested:
            rows = _outermost(thread, rows)
        self._add(kind, self._labels_at(thread, rows), thread.starts[rows], thread.ends[rows])

    def _add(self, kind: str, labels: Ints, starts: Ints, ends: Ints) -> None:
        if count := len(starts):
            thread = np.full(count, len(self._threads))
            self._spans.append(
                Spans(thread, np.full(count, ACTIVITIES.index(kind)), labels, starts, ends)
            )

    def _add_steps(self, thread: Thread, marks: Ints) -> None:
        """Add the steps. A loop with its own marks and `recording.step()` keeps its numbers."""
        marks = marks[np.argsort(thread.starts[marks], kind="stable")]
        numbers = thread.events.number("step_num").copy()
        is_ours = is_among(marks, thread.named(_OUR_STEP))
        ours, users = marks[is_ours], marks[~is_ours]
        around = _enclosing(thread, ours, thread.starts[users])
        renumbered, first = np.unique(around[around >= 0], return_index=True)
        offsets = numbers[users[around >= 0][first]] - numbers[renumbered]
        # The recording can stop inside the user's last mark, which is then not in the trace.
        if len(set(offsets.tolist())) == 1:
            numbers[ours] += offsets[0]
        else:
            numbers[renumbered] += offsets
        steps = _outermost(thread, np.append(ours, users[around < 0]))
        starts, shown = thread.starts[steps], numbers[steps].tolist()
        self._step_numbers.update(zip(starts.tolist(), shown, strict=True))
        names = (thread.plane.names[name] for name in thread.names[steps].tolist())
        labels = np.array([self._labels[f"{x} {n}"] for x, n in zip(names, shown, strict=True)])
        self._add("step", labels, starts, thread.ends[steps])

    def _add_reads(self, thread: Thread) -> None:
        rows, marks = thread.named(_READ), thread.named(_AWAIT)
        starts, ends = thread.starts[rows], thread.ends[rows]
        if len(marks):
            # A wait is two instants: one that produces an id, and one that consumes it.
            produced, consumed = (thread.events.number(stat)[marks] for stat in ("_p", "_c"))
            _, first, last = np.intersect1d(produced, consumed, return_indices=True)
            paired = produced[first] != consumed[first]
            starts = np.concatenate([starts, thread.starts[marks[first[paired]]]])
            ends = np.concatenate([ends, thread.ends[marks[last[paired]]]])
            rows = np.concatenate([rows, marks[first[paired]]])
        keep = outermost(starts, np.maximum(starts, ends))
        self._add("read", self._labels_at(thread, rows[keep]), starts[keep], ends[keep])

    def _add_compiles(self, thread: Thread, dispatches: Ints) -> None:
        rows = thread.named(COMPILE)
        if not len(rows):
            return
        # A call that compiles spent the time before that in tracing, which counts as well.
        callers = _enclosing(thread, _outermost(thread, dispatches), thread.starts[rows])
        starts = thread.starts[np.where(callers >= 0, callers, rows)]
        labels = np.where(callers >= 0, self._labels_at(thread, callers), self._labels[""])
        keep = outermost(starts, thread.ends[rows])
        whole = labels[keep], starts[keep], thread.ends[rows[keep]]
        self._add("compile", *whole)
        lowering = thread.named(_LOWER)
        parts = (
            overlap(thread.starts[part], thread.ends[part], *whole[1:])
            for part in (lowering, rows[~is_among(rows, lowering)])
        )
        self._stages.append(Stages(*whole, *parts))

    def _add_python(self, thread: Thread, known: list[Spans]) -> None:
        """Add the user's `TraceAnnotation`s and the Python tracer's calls, which explain gaps."""
        spans = Spans.concatenate(known)
        rows = np.flatnonzero(thread.ends - thread.starts >= _LEAST_PYTHON_PS)
        rows = rows[~is_among(thread.starts[rows], spans.start)]
        # Annotations have no marker. The runtime's events are told by lying inside known spans.
        runtime = spans.take(~np.isin(spans.kind, [ACTIVITIES.index(x) for x in _AROUND_USERS]))
        rows = rows[Nesting(runtime.start, runtime.end).at(thread.starts[rows]) < 0]
        others = np.append(thread.named(_RUNTIME), thread.events.having(EAGER_STAT))
        rows = rows[~is_among(rows, others)]
        longest = np.argsort(thread.starts[rows] - thread.ends[rows], kind="stable")[:_MOST_PYTHON]
        rows = np.sort(rows[longest])
        labels = self._labels_at(thread, rows)
        ours = [label for label in set(labels.tolist()) if is_own_frame(self._labels.all[label])]
        self._add_rows("python", thread, rows[~is_among(labels, ours)], nested=True)

    def _add_calls(self, thread: Thread, dispatches: Ints, executes: Ints) -> None:
        # A call made while tracing executes nothing, so the execute events are the ones to count.
        times = thread.starts[_outermost(thread, executes if len(executes) else dispatches)]
        callers = _enclosing(thread, dispatches, times)
        times, callers = times[callers >= 0], callers[callers >= 0]
        modules = _enclosing(thread, thread.events.having(EAGER_STAT), times)
        eager = np.full(len(times), -1)
        eager[modules >= 0] = self._labels_at(thread, modules[modules >= 0])
        marks = np.where(modules >= 0, thread.events.number(EAGER_STAT)[modules], 0)
        device = np.where(marks >= EAGER_ON_DEVICE, marks - EAGER_ON_DEVICE, -1)
        self._calls.append(
            Calls(
                self._labels_at(thread, callers),
                times,
                np.full(len(times), len(self._threads)),
                eager,
                device,
            )
        )

    def _labels_at(self, thread: Thread, rows: Ints) -> Ints:
        distinct, group_ids = np.unique(thread.names[rows], return_inverse=True)
        labels = [self._labels[_label(thread.plane.names[name])] for name in distinct.tolist()]
        return np.array(labels, np.int64)[group_ids]


def _label(event_name: str) -> str:
    if re.fullmatch(_BARRIER, event_name):
        return WAIT
    match = re.fullmatch(_DISPATCH, event_name, re.DOTALL)
    return (match[1] or match[2] or "") if match else event_name.removeprefix("$")


def _outermost(thread: Thread, rows: Ints) -> Ints:
    return rows[outermost(thread.starts[rows], thread.ends[rows])]


def _enclosing(thread: Thread, rows: Ints, times: Ints) -> Ints:
    """The innermost of `rows` at each of `times`, or -1."""
    innermost = Nesting(thread.starts[rows], thread.ends[rows]).at(times)
    return np.asarray(np.append(rows, -1)[innermost])


def is_own_frame(name: str) -> bool:
    """Whether a frame of the Python tracer is ours, judging by its file's and function's names.

    Its line number is ignored, since another release may have recorded the trace.
    """
    match = _FRAME.fullmatch(name)
    return match is not None and f"def {match[2]}(" in _source_of(match[1])


@cache
def _source_of(file_name: str) -> str:
    stem = file_name.removesuffix(".py")
    files = (x for x in _files() if stem in (x.stem, *_FORMER_FILES.get(x.stem, ())))
    return "".join(x.read_text(encoding="utf-8") for x in files)


@cache
def _files() -> list[Path]:
    specs = (find_spec(f"nnxprof.{package}") for package in ("capture", "_api", "_cli"))
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    return [file for folder in folders for file in folder.rglob("*.py")]
