"""What a profile keeps of each program and its compilations, so that no table opens it again."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nnxprof.processing.attribution.frames import Code, code_of, source_line
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import OUTSIDE
from nnxprof.processing.base.tables import total
from nnxprof.processing.by_module.communication import collectives_of
from nnxprof.processing.findings.check import Ran
from nnxprof.processing.findings.find import EVIDENCE
from nnxprof.processing.format.record import CompilationRecord, ProgramRecord
from nnxprof.processing.format.scope_syntax import numbered
from nnxprof.processing.profile.model import (
    COMPUTE,
    PS_PER_MS,
    LoopRow,
    Profile,
    ProgramRow,
    WeightRow,
)
from nnxprof.processing.profile.programs import function_key
from nnxprof.processing.program.dataflow import DAMAGED
from nnxprof.processing.program.model import Op, Program
from nnxprof.processing.program.opcodes import CONTROL_FLOW
from nnxprof.processing.trace.ops import AttributedOp
from nnxprof.processing.trace.programs import OpenedProgram
from nnxprof.processing.trace.read import HostTrace

_MARKERS = 5
_SIMPLIFIED_PER_BYTE = 4  # The most FLOPs that XLA saves by simplifying elementwise code.
_LEAST_REMOVED = 1e-3  # A fraction of the program's FLOPs.
# Events do not say who wrote a function, so JAX's ops that initialise weights are known by name.
_INITIALISERS = re.compile(
    r"_(truncated_)?normal|_uniform|_?threefry\w+|broadcast_in_dim|convert_element_type|multiply"
    r"|add|erf_inv|sqrt|stage|true_divide|_?unstack"
)


def program_rows(trace: HostTrace) -> tuple[ProgramRow, ...]:
    programs, rows, seen = trace.programs, [], Counter[str]()
    ran: dict[int, list[AttributedOp]] = defaultdict(list)
    for op in trace.ops:
        ran[op.row.program].append(op)
    for number, function in enumerate(programs.names):
        seen[function] += 1
        name = numbered(function, seen[function])
        row = ProgramRow(name, function, None, [0], [programs.stored_id(number)])
        if opened := programs.open(number):
            if opened.record:
                row = _with_record(row, opened.record)
            elif trace.record and (opened.attributor.calls or not opened.attributor.rows):
                # The record omits programs with no module: helpers, and ops of un-jitted models.
                row = row.replace(
                    model_flops={}, varying=tuple(sorted(trace.paths_by_program[number]))
                )
            if opened.written:
                row = row.replace(
                    mesh={x: size for x, size in opened.written.mesh.items() if size > 1}
                )
            row = _with_ops(row, opened, ran[number])
            try:
                row = row.replace(peak_bytes=dict(opened.peak.own_bytes) if opened.peak else None)
            except NnxprofError as error:
                programs.damage[number] = str(error)
        rows.append(row)
    return tuple(rows)


def _with_record(row: ProgramRow, record: ProgramRecord) -> ProgramRow:
    return row.replace(
        model_flops={
            path: {phase: count / record.devices for phase, count in phases.items()}
            for path, phases in record.flops.items()
        },
        varying=record.varying,
        weights=tuple(
            WeightRow(x.module, x.name, x.shape, _splitting(x.axes, record.mesh), x.shard_bytes)
            for x in record.weights
        ),
    )


def _splitting(
    axes: Sequence[Sequence[str]] | None, mesh: Mapping[str, int]
) -> list[list[str]] | None:
    """Return `axes` without the mesh axes of size 1, which split nothing."""
    return None if axes is None else [[x for x in names if mesh.get(x) != 1] for names in axes]


def _with_ops(row: ProgramRow, opened: OpenedProgram, ran: Sequence[AttributedOp]) -> ProgramRow:
    program, attributor = opened.program, opened.attributor
    moving = {op.row.name for op in ran if op.kind != COMPUTE}  # Collectives and transfers.
    ops = [op for name, op in program.ops.items() if name in moving] if moving else []
    return row.replace(
        checksum=program.checksum,
        from_stacks=bool(attributor.calls and attributor.calls.rows),
        records=attributor.rows,
        collectives=tuple(collectives_of(ops, attributor, row.mesh)),
        loops=tuple(loops_of(program, attributor, {op.row.name for op in ran})),
    )


def with_evidence(profile: Profile, trace: HostTrace) -> Profile:
    """Add to each program the findings' evidence, which needs both its instructions and times."""
    times, slowest = profile.op_times, np.zeros(len(profile.ops))
    np.maximum.at(slowest, times.op, times.ms / times.executions.clip(1e-9))
    programs = list(profile.programs)
    opened = enumerate(map(trace.programs.open, range(len(programs))))
    ran = {number: Ran(each, [], {}, {}) for number, each in opened if each}
    for op, ms in zip(trace.ops, slowest.tolist(), strict=True):
        if op.kernel:
            kernels, slowest_ms = ran[op.row.program].kernels, ran[op.row.program].slowest_ms
            if op.kernel.op not in slowest_ms:
                kernels.append(op.kernel)
            slowest_ms[op.kernel.op] = max(ms, slowest_ms.get(op.kernel.op, 0))
    for number, own in ran.items():
        kept = {}
        for evidence in EVIDENCE:
            with suppress(*DAMAGED, NnxprofError):
                if found := evidence.gather(own):
                    kept[evidence.name] = json.loads(json.dumps(found))  # As the disk cache has it.
        varying = (*programs[number].varying, *_with_removed_matmuls(profile, number))
        programs[number] = programs[number].replace(evidence=kept, varying=varying)
    return replace(profile, programs=tuple(programs))


def _with_removed_matmuls(profile: Profile, number: int) -> list[str]:
    """The modules whose code has matmuls that never ran, as XLA drops unused and repeated work."""
    if not (written := profile.programs[number].model_flops):
        return []
    times, runs = profile.module_times, max(int((profile.runs.program == number).sum()), 1)
    rows = np.flatnonzero(times.program == number)
    ran, moved = (
        total(times.module[rows], x, len(profile.modules)) / runs
        for x in (times.needed_flops[rows], times.bytes[rows])
    )
    whole = sum(sum(phases.values()) for phases in written.values())
    missing = {}
    for path, phases in written.items():
        subtree = profile.subtrees[path]
        own = subtree if path == OUTSIDE else subtree[:1]
        flops = sum(phases.values()) - ran[own].sum()
        if flops > _SIMPLIFIED_PER_BYTE * moved[own].sum() + _LEAST_REMOVED * whole:
            missing[path] = flops
    # FLOPs that only went to a neighbour's row, as those of a merged matmul may, were not removed.
    return list(missing) if whole - ran.sum() > sum(missing.values()) / 2 else []


def loops_of(program: Program, attributor: OpAttributor, ran: Container[str]) -> Iterator[LoopRow]:
    """The loops that the user wrote. `ran` names the ops that left events."""
    for op in program.walk():
        if op.opcode == "while" and op.calls and _is_written(op):
            inside = [each.name for each in (op, *_below(op)) if each.name in ran]
            markers = [each.name for each in op.calls[0].ops if each.name in ran][:_MARKERS]
            # The CPU wraps a small loop in a call, and runs that as one kernel.
            callers = program.callers.get(program.computation_of[op], ())
            inside = inside or [x.name for x in callers if x.opcode == "call" and x.name in ran]
            if inside:
                path, trips = attributor.owner(op).path, op.attributes.get("trip_count")
                function = next((x for x in map(code_of, op.stack) if _is_named(x)), None)
                name = function and function.name
                yield LoopRow(path, name, source_line(op), trips, markers, inside)


def _is_named(code: Code) -> bool:
    return not code.is_machinery and code.function != "lambda"


def _is_written(loop: Op) -> bool:
    """XLA makes loops of a scatter and the like, and JAX one of its random numbers."""
    return loop.op_name.endswith("/while") and "threefry" not in loop.op_name


def _below(op: Op) -> Iterator[Op]:
    bodies = list(op.calls)
    for body in bodies:
        for part in body.ops:
            yield part
            if part.opcode in CONTROL_FLOW or part.opcode == "async-start":
                bodies += [inner for inner in part.calls if inner not in bodies]


def compilations_of(trace: HostTrace) -> tuple[CompilationRecord, ...]:
    """Return the compilations that the capture recorded, or else those in JAX's events.

    JAX's events leave out the loading of a cached executable, and the tracing and the name of a
    function that is compiled ahead of time.
    """
    if trace.record and trace.record.compilations is not None:
        return trace.record.compilations
    return tuple(_from_events(trace))


def are_jaxs(programs: Iterable[str], compilations: Iterable[CompilationRecord]) -> list[bool]:
    """For each program, return whether it is one of JAX's own ops, run outside jit."""
    known = {function_key(x.function): x.is_jaxs for x in compilations}
    return [
        known.get(function_key(name), bool(_INITIALISERS.fullmatch(name.removeprefix("jit_"))))
        for name in programs
    ]


def _from_events(trace: HostTrace) -> Iterator[CompilationRecord]:
    stages, seen = trace.host.stages.sorted_by(trace.host.stages.start), set()
    columns = stages.function, stages.end - stages.start, stages.lower, stages.compile
    for label, whole, lower, backend in zip(*(x.tolist() for x in columns), strict=True):
        function = trace.host.labels[label]  # Empty if it was compiled ahead of time.
        is_again = bool(function) and label in seen
        seen.add(label)
        yield CompilationRecord(
            function,
            max(whole - lower - backend, 0) / PS_PER_MS,
            lower / PS_PER_MS,
            backend / PS_PER_MS,
            cached=bool(function) and not backend,
            cause="unknown" if is_again else None,
            kind="unknown" if is_again else None,
            is_jaxs=bool(_INITIALISERS.fullmatch(function)),
        )
