"""What a profile keeps of each program, so that no table has to open the program again."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nnxprof.processing.by_module.communication import collectives_of
from nnxprof.processing.by_module.loops import loops_of
from nnxprof.processing.by_module.memory.peak import peak_memory
from nnxprof.processing.errors import NnxprofError
from nnxprof.processing.format.record import ProgramRecord
from nnxprof.processing.format.scope_syntax import numbered
from nnxprof.processing.profile.model import COMPUTE, ProgramRow, WeightRow
from nnxprof.processing.trace.ops import AttributedOp
from nnxprof.processing.trace.programs import OpenedProgram
from nnxprof.processing.trace.read import HostTrace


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
                # One with no module is not described: a helper, or an op of an un-jitted model.
                row = replace(
                    row, model_flops={}, varying=tuple(sorted(trace.paths_by_program[number]))
                )
            row = _with_ops(row, opened, ran[number])
            try:
                row = _with_memory(row, opened)
            except NnxprofError as error:
                programs.damage[number] = str(error)
        rows.append(row)
    return tuple(rows)


def _with_record(row: ProgramRow, record: ProgramRecord) -> ProgramRow:
    return replace(
        row,
        model_flops={
            path: {phase: count / record.devices for phase, count in phases.items()}
            for path, phases in record.flops.items()
        },
        varying=record.varying,
        mesh=record.mesh,
        dtypes=record.dtypes,
        weights=tuple(
            WeightRow(x.module, x.name, x.shape, _lists(x.axes), x.shard_bytes)
            for x in record.weights
        ),
    )


def _lists(axes: Sequence[Sequence[str]] | None) -> list[list[str]] | None:
    """As they come back from the cache."""
    return None if axes is None else list(map(list, axes))


def _with_ops(row: ProgramRow, opened: OpenedProgram, ran: Sequence[AttributedOp]) -> ProgramRow:
    program, attributor = opened.program, opened.attributor
    moving = {op.row.name for op in ran if op.kind != COMPUTE}  # Collectives and transfers.
    ops = [op for name, op in program.ops.items() if name in moving] if moving else []
    return replace(
        row,
        checksum=program.checksum,
        arguments=sum(op.opcode == "parameter" for op in program.entry.ops),
        from_stacks=bool(attributor.calls and attributor.calls.rows),
        records=attributor.rows,
        collectives=tuple(collectives_of(ops, attributor, row.mesh)),
        loops=tuple(loops_of(program, attributor, {op.row.name for op in ran})),
    )


def _with_memory(row: ProgramRow, opened: OpenedProgram) -> ProgramRow:
    peak = peak_memory(opened.hlo_proto, opened.program, opened.attributor, opened.labels)
    if peak is None:
        return row
    return replace(row, peak_bytes=dict(peak.own_bytes), undonated_bytes=peak.undonated_bytes)
