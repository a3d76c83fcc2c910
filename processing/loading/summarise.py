"""Sums one host's events into a `Profile`, which is small enough to send, merge and cache."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from nnxprof.processing.attribution.scopes import merged_rows
from nnxprof.processing.errors import NnxprofError
from nnxprof.processing.format.record import CompilationRecord, Record
from nnxprof.processing.garbage import without_cycle_collection
from nnxprof.processing.intervals import overlap, share_equally
from nnxprof.processing.loading.compilations import are_jaxs, compilations_of
from nnxprof.processing.loading.discovery import host_name
from nnxprof.processing.loading.plans import as_plan
from nnxprof.processing.loading.program_rows import program_rows
from nnxprof.processing.loading.warnings import diagnose
from nnxprof.processing.parallel import in_parallel
from nnxprof.processing.paths import PHASES, SPECIAL_ROWS
from nnxprof.processing.profile.model import (
    COLLECTIVE,
    COMPUTE,
    NO_PROGRAM,
    NO_STEP,
    PS_PER_MS,
    Host,
    HostSpans,
    ModuleNode,
    ModuleTimes,
    OpTimes,
    Profile,
    ProgramRow,
    Runs,
    Shares,
)
from nnxprof.processing.profile.programs import heaviest
from nnxprof.processing.profile.tree import build_tree
from nnxprof.processing.tables import Floats, Ints, Lookup, distinct, expand, group, split, total
from nnxprof.processing.trace.ops import AttributedOp
from nnxprof.processing.trace.read import HostTrace, read_host
from nnxprof.processing.trace.readers.activity import Activity
from nnxprof.processing.trace.steps import Launches, marked_steps, steps_by_runs, users_numbers
from nnxprof.processing.xplane.files import open_space
from nnxprof.processing.xplane.space import Space


def analyse_host(
    file: str, on_read: Callable[[int], None] | None = None, op_step: int | None = None
) -> Profile:
    """The profile of the host that wrote `file`. `on_read` hears of each stretch of bytes read.

    For `op_step`, see `Profile.op_step`.
    """
    with without_cycle_collection(), open_space(file) as space:
        space.on_read = on_read or space.on_read
        return _analyse(space, file, op_step)


def _analyse(space: Space, file: str, op_step: int | None) -> Profile:
    try:
        trace = read_host(space)
        profile = _summarise(trace, file, space.recorded(), op_step)
    except NnxprofError as error:
        raise NnxprofError(f"Cannot read {file}: {error}") from error
    profile = replace(profile, warnings=diagnose(space, trace, profile))
    return as_plan(profile, trace) if trace.record and trace.record.plan else profile


def _summarise(
    trace: HostTrace, file: str, recorded: tuple[float, float] | None, op_step: int | None
) -> Profile:
    activity, launches, spans = trace.activity, trace.launches, trace.host.spans
    runs, record = activity.runs, trace.record or Record()
    ms = _device_shares(activity) / PS_PER_MS
    busy = total(activity.slices.run, ms, len(runs))
    step, marks = marked_steps(launches, trace.host)
    compilations, is_loopless = compilations_of(trace), False
    if not marks:
        step, is_loopless = _unmarked_steps(trace, busy, compilations)
    programs = program_rows(trace)
    modules = _modules(trace, programs, total(runs.program + 1, busy, len(programs) + 1)[1:])
    shown = {module.path: module.record for module in modules}
    programs = tuple(
        replace(row, records={path: x for path, x in row.records.items() if x != shown.get(path)})
        for row in programs
    )
    shares = _shares(trace.ops, {module.path: row for row, module in enumerate(modules)})
    op_times, module_times = _tally(trace, shares, ms, step, op_step)
    extent = (launches.start.min(), launches.end.max()) if len(runs) else (0, 0)
    host = Host(
        host_name(file),
        file,
        start_ms=int(extent[0]) / PS_PER_MS,
        end_ms=int(extent[1]) / PS_PER_MS,
        compile_ms=math.fsum(each.total_ms for each in compilations),
        compile_device_ms=activity.compile_ps / PS_PER_MS,
        compilations=compilations,
        is_eager=is_loopless or _is_mostly_eager(launches, step),
        recorded=recorded,
        processes=record.processes,
    )
    return Profile(
        backend=activity.backend,
        hosts=(host,),
        devices=tuple(activity.devices),
        modules=modules,
        programs=programs,
        ops=tuple(attributed.row for attributed in trace.ops),
        shares=shares,
        op_times=op_times,
        module_times=module_times,
        runs=Runs(
            runs.program,
            runs.device,
            step,
            np.where(launches.time >= 0, launches.time / PS_PER_MS, np.nan),
            launches.start / PS_PER_MS,
            launches.end / PS_PER_MS,
            busy,
        ).sorted_by(launches.start),
        host_spans=HostSpans(
            np.zeros(len(spans), np.int32),
            spans.thread,
            spans.kind,
            spans.label,
            spans.start / PS_PER_MS,
            spans.end / PS_PER_MS,
        ),
        labels=tuple(trace.host.labels),
        steps_marked=bool(marks),
        step_numbers=users_numbers(trace.host, marks),
        versions=record.versions,
        persistent_cache=record.persistent_cache,
        warnings=(),
        op_step=op_step,
        counts=tuple(record.counts[mark] for mark in marks if mark < len(record.counts)),
    )


def _unmarked_steps(
    trace: HostTrace, busy: Floats, compilations: Iterable[CompilationRecord]
) -> tuple[Ints, bool]:
    """Each run's step, and whether there is no loop at all. Building a model makes no steps."""
    runs, launches = trace.activity.runs, trace.launches
    is_jaxs = np.array([*are_jaxs(trace.programs.names, compilations), False])
    may_be_step = ~is_jaxs[runs.program] | (launches.eager >= 0)
    main = heaviest(runs.program, busy)
    if main != NO_PROGRAM and not may_be_step[runs.program == main].any():
        busy = np.where(is_jaxs[runs.program], 0, busy)
        own = [x for x in distinct(runs.program[runs.program >= 0]).tolist() if not is_jaxs[x]]
        if not any(_has_modules(trace, number) for number in own):
            return np.zeros(len(runs), np.int64), True
    return steps_by_runs(launches, runs.program, runs.call, busy), False


def _has_modules(trace: HostTrace, program: int) -> bool:
    if trace.record:  # Call stacks would give rows to a constructor's ops too.
        opened = trace.programs.open(program)
        return bool(opened and opened.record)
    return not trace.paths_by_program[program].issubset(SPECIAL_ROWS)


def _is_mostly_eager(launches: Launches, step: Ints) -> bool:
    steps, eager = (np.unique(x[x != NO_STEP]) for x in (step, step[launches.eager >= 0]))
    return bool((launches.eager >= 0).any()) and 2 * len(eager) >= len(steps)


def _device_shares(activity: Activity) -> Floats:
    """Each slice's share of its device's time."""
    slices = activity.slices
    if len(activity.devices) == 1:
        return share_equally(slices.op, slices.start, slices.end)
    shares = np.zeros(len(slices))
    devices = split(activity.runs.device[slices.run])
    found = in_parallel(
        lambda rows: share_equally(slices.op[rows], slices.start[rows], slices.end[rows]),
        devices,
        slices.nbytes,
    )
    for rows, own in zip(devices, found, strict=True):
        shares[rows] = own
    return shares


def _modules(
    trace: HostTrace, programs: tuple[ProgramRow, ...], busy: Floats
) -> tuple[ModuleNode, ...]:
    """Every row, siblings in the order of their calls, or where that is unknown, of their ops."""
    slices = trace.activity.slices
    first = np.full(len(trace.ops), np.iinfo(np.int64).max)
    np.minimum.at(first, slices.op, slices.start)
    shares = [share for op in np.argsort(first).tolist() for share in trace.ops[op].shares]
    # Modules are ordered by their forward arithmetic, as XLA hoists other ops to the start.
    best: dict[str, tuple[bool, bool, int]] = {}
    for position, share in enumerate(shares):
        mark = (share.owner.phase != "forward", not share.flops, position)
        best[share.owner.path] = min(mark, best.get(share.owner.path, mark))
    heaviest_first = [programs[number].records for number in np.argsort(-busy, kind="stable")]
    named = merged_rows([*heaviest_first, trace.programs.resolver.rows(trace.names())])
    holding = [path for row in programs for path, held in (row.peak_bytes or {}).items() if held]
    counted = [path for row in programs for path in row.model_flops or ()]
    paths = [*sorted(best, key=lambda path: best[path][2]), *named, *holding, *counted]
    record = trace.record or Record()
    if record.in_call_order:
        paths = _in_call_order(
            paths, [k for k, x in record.modules.items() if x.inputs is not None]
        )
    return build_tree(paths, ChainMap(named, dict(record.modules)))


def _in_call_order(paths: Iterable[str], recorded: Iterable[str]) -> list[str]:
    """Siblings that have a record change places. The others, such as plain scopes, keep theirs."""
    rank = {path: number for number, path in enumerate(recorded)}
    siblings = defaultdict(list)
    for module in build_tree(paths, {}):
        siblings[module.parent].append(module.path)
    ordered = []
    for group_paths in siblings.values():
        called = iter(sorted((path for path in group_paths if path in rank), key=rank.__getitem__))
        ordered += [next(called) if path in rank else path for path in group_paths]
    return ordered


def _shares(ops: list[AttributedOp], module_rows: Mapping[str, int]) -> Shares:
    rows = [
        (
            op,
            module_rows[share.owner.path],
            PHASES.index(share.owner.phase),
            attributed.kind,
            share.fraction,
            share.flops,
            share.bytes,
            share.estimated,
            share.estimated_flops,
            attributed.precision,
            share.complete,
            attributed.unskipped,
        )
        for op, attributed in enumerate(ops)
        for share in attributed.shares
    ]
    columns = np.array(rows, np.float64).reshape(-1, 12).T.copy()
    op, module, phase, kind = columns[:4].astype(np.int32)
    fraction, flops, moved, estimated, guessed, precision, complete, unskipped = columns[4:]
    return Shares(
        op,
        module,
        phase,
        kind,
        fraction,
        flops,
        moved,
        estimated > 0,
        guessed,
        precision.astype(np.int8),
        complete == 0,
        unskipped,
    )


def _tally(
    trace: HostTrace, shares: Shares, ms: Floats, step: Ints, op_step: int | None
) -> tuple[OpTimes, ModuleTimes]:
    slices, runs = trace.activity.slices, trace.activity.runs
    # First by op, device and step, which leaves far fewer rows to divide among modules.
    _, period = group(runs.device, step)
    representatives, group_ids = group(slices.op, period.astype(np.int32)[slices.run])
    op, run = slices.op[representatives], slices.run[representatives]
    ms, op_ms, executions = (
        total(group_ids, values, len(representatives))
        for values in (ms, (slices.end - slices.start) / PS_PER_MS, slices.executions)
    )
    rows, exposed_ps = _exposed(trace)
    exposed = total(group_ids[rows], exposed_ps / PS_PER_MS, len(representatives))
    del group_ids
    kept = slice(None) if op_step is None else step[run] == op_step
    figures = (column[kept] for column in (ms, op_ms, executions, exposed))
    op_times = _op_times(trace.activity, op[kept], runs.device[run[kept]], *figures)

    counts = np.bincount(shares.op, minlength=len(trace.ops))
    row, nth = expand(counts[op])
    share = (np.cumsum(counts) - counts)[op[row]] + nth
    program = np.array([attributed.row.program for attributed in trace.ops], np.int32)[shares.op]
    _, owner = group(shares.module, shares.phase, shares.kind, program)
    representatives, group_ids = group(period[run[row]], owner[share])
    first, run = share[representatives], run[row[representatives]]
    del nth, op, period

    def summed(values: Floats, weights: Floats) -> Floats:
        if not weights.any():
            return np.zeros(len(representatives))
        parts = weights.take(share)
        parts *= values if len(row) == len(values) else values.take(row)
        return total(group_ids, parts, len(representatives))

    return op_times, ModuleTimes(
        shares.module[first],
        shares.phase.astype(np.int8)[first],
        shares.kind.astype(np.int8)[first],
        program[first],
        runs.device.astype(np.int32)[run],
        step.astype(np.int32)[run],
        summed(ms, shares.fraction),
        summed(op_ms, shares.fraction),
        summed(ms, shares.fraction * shares.estimated),
        summed(ms, shares.fraction * shares.uncounted),
        summed(executions, shares.flops),
        summed(executions, shares.bytes),
        summed(executions, shares.estimated_flops),
        summed(executions, shares.bytes * shares.estimated),
    )


def _op_times(activity: Activity, op: Ints, device: Ints, *figures: Floats) -> OpTimes:
    representatives, group_ids = group(op, device)
    ms, op_ms, count, exposed = (total(group_ids, x, len(representatives)) for x in figures)
    ran = op[representatives], device[representatives]
    return OpTimes(*ran, ms, op_ms, count, exposed, *_flights(activity, *ran))


def _exposed(trace: HostTrace) -> tuple[Ints, Floats]:
    """The collectives' slices, and how long in each its device computed nothing."""
    slices = trace.activity.slices
    kinds = np.array([op.kind for op in trace.ops], np.int8)[slices.op]
    rows = np.flatnonzero(kinds == COLLECTIVE)
    exposed = (slices.end[rows] - slices.start[rows]).astype(np.float64)
    if len(rows):
        device = trace.activity.runs.device[slices.run]
        for own in split(device[rows]):
            beside = (kinds == COMPUTE) & (device == device[rows[own[0]]])
            spans = slices.start[beside], slices.end[beside]
            exposed[own] -= overlap(*spans, slices.start[rows[own]], slices.end[rows[own]])
    return rows, exposed.clip(0)


def _flights(activity: Activity, op: Ints, device: Ints) -> tuple[Floats, Floats]:
    """The time and the number of the flights of each pair of `op` and `device`."""
    flights, count = activity.flights.take(activity.flights.op >= 0), len(activity.devices)
    rows = Lookup((op.astype(np.int64) * count + device, np.arange(len(op))))(
        flights.op * count + flights.device
    )
    flights, rows = flights.take(rows >= 0), rows[rows >= 0]
    ms = (flights.end - flights.start) / PS_PER_MS
    return total(rows, ms, len(op)), total(rows, np.ones(len(rows)), len(op))
