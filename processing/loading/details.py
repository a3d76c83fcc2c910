"""The queries that need a capture's programs: IR, graph, memory, and time by function or line."""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from nnxprof.processing.attribution.frames import function_of, source_line
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import OUTSIDE, UNATTRIBUTED, is_within
from nnxprof.processing.base.speed import without_cycle_collection
from nnxprof.processing.by_module.graph import GraphData, unpacked
from nnxprof.processing.by_module.graph_builder import module_graph
from nnxprof.processing.by_module.listing import Line, list_module
from nnxprof.processing.by_module.memory.summary import MemorySummary, summarise_memory
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.ops import op_stats, whole_op_ms
from nnxprof.processing.profile.programs import main_program, model_program
from nnxprof.processing.profile.selected import Selected, selected_host
from nnxprof.processing.profile.tree import in_subtree, subtree
from nnxprof.processing.trace.programs import OpenedProgram

_NO_PATH = ""  # No op has this path, so only the ops in `own_ops` are listed.
Origin = Literal["function", "source"]

_NO_STACK = "[added by XLA]"


class Listing(NamedTuple):
    """A module's part of one program. Times are for one step on one device."""

    program: str
    ms: float  # The module's share. A line has the whole of its instruction's time.
    lines: list[Line]


@without_cycle_collection()
def listings(
    capture: Capture,
    path: str | None,
    selected: Selected,
    *,
    most: int | None = None,
    spelled_out: float = math.inf,
) -> list[Listing]:
    """Return a listing for each selected program that the module took time in, heaviest first."""
    selected = selected.where(phase=None)
    if in_subtree(selected.profile, path, selected.in_steps.times.module).any():
        selected = selected.in_steps
    profile, per_step = selected.profile, selected.per_step
    own_ops: dict[int, set[str]] = defaultdict(set)
    own_ms: dict[int, float] = defaultdict(float)
    path = path and profile.modules[subtree(profile, path).start].path
    for op in op_stats(selected, path):
        if op.program != NO_PROGRAM:
            own_ops[op.program].add(op.name)
            own_ms[op.program] += op.ms
    if not own_ms:
        raise _nothing_ran(path, selected)
    wanted = dict(Counter(own_ms).most_common(most))
    lines, errors = {}, []
    for number in sorted(wanted, key=lambda x: profile.programs[x].hosts[0]):  # File by file.
        try:
            opened = _open(capture, number, selected)
        except NnxprofError as error:
            errors.append(error)
            lines[number] = [Line(0, f"// {error}")]
        else:
            found = list_module(
                opened.program,
                opened.attributor,
                path,
                times=whole_op_ms(selected)[number],
                own_ops=own_ops[number],
                spelled_out=spelled_out,
            )
            lines[number] = [x._replace(ms=per_step(x.ms)) if x.ms else x for x in found]
    if len(errors) == len(wanted):
        raise errors[0]
    return [Listing(profile.programs[x].name, per_step(ms), lines[x]) for x, ms in wanted.items()]


def op_lines(capture: Capture, name: str, selected: Selected) -> list[Line]:
    """The IR of one op of the selected program. It has no times, so it suits every filter."""
    number = selected.selection.program
    if number is None or name not in whole_op_ms(selected)[number]:
        raise NnxprofError(f"No op called {name!r} ran here. Choose one from the list of ops.")
    opened = _open(capture, number, selected)
    return list_module(opened.program, opened.attributor, _NO_PATH, own_ops={name})


def program_to_draw(
    capture: Capture, selected: Selected, path: str | None = None
) -> tuple[str, OpenedProgram]:
    """The name and the program for the graph of a module, or of all."""
    number = model_program(selected, path)
    if number == NO_PROGRAM:
        raise _nothing_ran(path, selected)
    return capture.profile.programs[number].name, _open(capture, number, selected)


def finest_graph(opened: OpenedProgram) -> GraphData:
    """Return the graph of the code as written if it was recorded, or else of XLA's program."""
    written = unpacked(opened.record.graph) if opened.record else None
    return written or module_graph(opened.program, opened.attributor)


def program_memory(capture: Capture, selected: Selected) -> MemorySummary:
    """Return the peak memory of the selected program, or else of the one that took most time."""
    number = selected.selection.program
    if number is None:
        number = main_program(selected)
    if number == NO_PROGRAM:
        raise NnxprofError(
            "No compiled program ran here, so there are no buffers to show. Capture a jitted "
            "function, or measure other code with `nnxprof.memory`."
        )
    opened, name = _open(capture, number, selected), capture.profile.programs[number].name
    memory = summarise_memory(name, opened.peak)
    plan = capture.profile.plan
    return replace(memory, planned_for=plan.target if plan else None)


def _open(capture: Capture, number: int, selected: Selected) -> OpenedProgram:
    return capture.program(number, selected_host(capture.profile, selected.selection))


def _nothing_ran(path: str | None, selected: Selected) -> NnxprofError:
    advice = "`nnxprof report --ops` lists what did run."
    if selected.selection.program is not None:
        advice = "Choose another program."
    subject = path or "this capture"
    return NnxprofError(f"No instruction of a compiled program ran for {subject}. {advice}")


class Part(NamedTuple):
    """Totals over the selected steps and devices."""

    path: str
    name: str  # "rope", or "model.py:41".
    ms: float


def self_time_by(
    origin: Origin, capture: Capture, selected: Selected, path: str | None = None
) -> list[Part]:
    """Split the self time of one row, or of all rows, by function or line, longest part first."""
    profile = capture.profile
    by_program = defaultdict(list)
    for stats in op_stats(selected, path):
        if path in (None, stats.path) and stats.ms:
            by_program[stats.program].append(stats)
    sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for number, ops in by_program.items():
        opened = None
        with suppress(NnxprofError):  # Its HLO is not in the trace.
            opened = None if number == NO_PROGRAM else capture.program(number)
        for stats in ops:
            op = opened.program.ops.get(stats.name) if opened else None
            owner = OUTSIDE if is_within(stats.path, OUTSIDE) else stats.path
            if opened and op:
                for part, fraction in opened.attributor.parts_of(op, owner).items():
                    name = (
                        function_of(part.stack, part.op_name)
                        if origin == "function"
                        else source_line(part)
                    )
                    sums[stats.path][name or _NO_STACK] += stats.ms * fraction
            else:
                sums[stats.path][UNATTRIBUTED] += stats.ms
    return [
        Part(module.path, name, ms)
        for module in map(profile.modules.__getitem__, subtree(profile, path))
        if module.path in sums
        for name, ms in sorted(sums[module.path].items(), key=lambda item: -item[1])
    ]
