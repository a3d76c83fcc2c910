"""Sums one host's events into a `Profile`, which is small enough to send, merge and cache."""

import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from nnxprof.processing.attribution.scopes import merged_rows
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import child_of, lineage, name_of, parent_of, pattern_of
from nnxprof.processing.base.speed import without_cycle_collection
from nnxprof.processing.base.tables import Floats, Ints, earliest, total
from nnxprof.processing.format.record import Record
from nnxprof.processing.loading.discovery import host_name
from nnxprof.processing.loading.program_rows import compilations_of, program_rows, with_evidence
from nnxprof.processing.loading.steps import (
    call_numbers,
    find_steps,
    is_mostly_eager,
    lost_stretch,
    with_idle_time,
    without_cut_steps,
)
from nnxprof.processing.loading.sums import device_shares, share_table, sum_times
from nnxprof.processing.loading.warnings import diagnose
from nnxprof.processing.profile.model import (
    AS_RECORDED,
    PS_PER_MS,
    Host,
    HostSpans,
    ModuleNode,
    Profile,
    ProgramRow,
    Reading,
    Runs,
)
from nnxprof.processing.profile.tree import build_tree
from nnxprof.processing.trace.read import HostTrace, read_host
from nnxprof.processing.trace.steps import step_marks, users_numbers
from nnxprof.processing.xplane.space import Space, open_space


def analyse_host(
    file: str, on_read: Callable[[int], None] | None = None, reading: Reading = AS_RECORDED
) -> Profile:
    """Return the profile of the host that wrote `file`. `on_read` is given each size read."""
    with without_cycle_collection(), open_space(file) as space:
        space.on_read = on_read or space.on_read
        return analyse_space(space, file, reading)


def analyse_space(space: Space, file: str, reading: Reading = AS_RECORDED) -> Profile:
    try:
        lost, notices = lost_stretch(space), []
        trace = read_host(space, reading.peaks).with_functions()
        if lost:
            busy = total(trace.activity.slices.run, device_shares(trace), len(trace.launches))
            trace, notice = without_cut_steps(trace, find_steps(trace, busy).of_runs, lost)
            notices.append(notice)
        profile = with_evidence(_summarise(trace, file, space.recorded(), reading), trace)
    except NnxprofError as error:
        raise NnxprofError(f"Cannot read {file}: {error}") from error
    profile = replace(profile, warnings=(*notices, *diagnose(space, trace, profile)))
    if not trace.record or not trace.record.plan:
        return profile
    from nnxprof.processing.loading.plans import as_plan

    return as_plan(profile, trace)


def _summarise(
    trace: HostTrace, file: str, recorded: tuple[float, float] | None, reading: Reading
) -> Profile:
    activity, launches = trace.activity, trace.launches
    runs, record = activity.runs, trace.record or Record()
    ms = device_shares(trace) / PS_PER_MS
    busy = total(activity.slices.run, ms, len(runs))
    step, marks, is_loopless = find_steps(trace, busy)
    devices = tuple(x._replace(chip=reading.peaks.of(x.chip)) for x in activity.devices)
    programs = program_rows(trace)
    modules = _modules(trace, programs, total(runs.program + 1, busy, len(programs) + 1)[1:])
    shown = {module.path: module.record for module in modules}
    programs = tuple(
        row.replace(records={path: x for path, x in row.records.items() if x != shown.get(path)})
        for row in programs
    )
    rows = {module.path: row for row, module in enumerate(modules)}
    shares = share_table(trace, rows, has_rates=all(x.chip == trace.programs.chip for x in devices))
    timed, spans = _runs(trace, step, busy), _host_spans(trace)
    op_times, module_times = sum_times(trace, shares, ms, timed, reading.op_step)
    marked = step_marks(trace.host).take(np.array(marks, np.int64))
    bounds = (marked.start / PS_PER_MS, marked.end / PS_PER_MS) if marks else None
    extent = (launches.start.min(), launches.end.max()) if len(runs) else (0, 0)
    host = Host(
        host_name(file),
        file,
        start_ms=int(extent[0]) / PS_PER_MS,
        end_ms=int(extent[1]) / PS_PER_MS,
        compile_device_ms=activity.compile_ps / PS_PER_MS,
        compilations=compilations_of(trace),
        is_eager=is_loopless or is_mostly_eager(launches, step),
        recorded=recorded,
        processes=record.processes,
    )
    return Profile(
        backend=activity.backend,
        hosts=(host,),
        devices=devices,
        modules=modules,
        programs=programs,
        ops=tuple(attributed.row for attributed in trace.ops),
        shares=shares,
        op_times=op_times,
        module_times=module_times,
        runs=with_idle_time(timed.sorted_by(launches.start), bounds, spans),
        host_spans=spans,
        labels=tuple(trace.host.labels),
        steps_marked=bool(marks),
        step_numbers=users_numbers(trace.host, marks),
        versions=record.versions,
        persistent_cache=record.persistent_cache,
        warnings=(),
        counts=tuple(record.counts[mark] for mark in marks if mark < len(record.counts)),
    )


def _runs(trace: HostTrace, step: Ints, busy: Floats) -> Runs:
    """Build the `Runs`, with their idle times still 0."""
    runs, launches = trace.activity.runs, trace.launches
    return Runs(
        runs.program,
        runs.device,
        step,
        call_numbers(runs.program, runs.call, step, launches.start),
        np.where(launches.time >= 0, launches.time / PS_PER_MS, np.nan),
        launches.start / PS_PER_MS,
        launches.end / PS_PER_MS,
        busy,
        *np.zeros((3, len(runs))),
    )


def _host_spans(trace: HostTrace) -> HostSpans:
    spans = trace.host.spans
    times = spans.start / PS_PER_MS, spans.end / PS_PER_MS
    return HostSpans(np.zeros(len(spans), np.int32), spans.thread, spans.kind, spans.label, *times)


def _modules(
    trace: HostTrace, programs: tuple[ProgramRow, ...], busy: Floats
) -> tuple[ModuleNode, ...]:
    """Build the tree. Siblings are in the order of their calls if known, or else of their ops."""
    slices = trace.activity.slices
    first = earliest(slices.op, slices.start, len(trace.ops))
    # Within a fusion, a module without arithmetic is one that feeds it, such as an embedding.
    ops = (trace.ops[op] for op in np.argsort(first).tolist())
    shares = [share for op in ops for share in sorted(op.shares, key=lambda x: bool(x.flops))]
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
    called = [key for key, module in record.modules.items() if module.inputs is not None]
    paths = _in_call_order(paths, called if record.in_call_order else ())
    unnamed = {x for path in paths if path not in named for x in lineage(path)}
    found = {x: own for x in unnamed if (own := trace.programs.resolver.record_at(x))}
    return build_tree(paths, ChainMap(named, found))


def _in_call_order(paths: Iterable[str], keys: Sequence[str]) -> list[str]:
    """Sort siblings by the record's `keys`. A row with no recorded module in it keeps its place.

    Without keys, equal layers take the order of the first, since XLA reorders each in its own way.
    """
    paths = [module.path for module in build_tree(paths, {})]
    rank = _call_ranks(paths, keys)
    siblings = defaultdict(list)
    for path in paths:
        siblings[parent_of(path)].append(path)
    ordered: list[str] = []
    first_layers: dict[tuple[str, frozenset[str]], list[str]] = {}
    for parent, children in siblings.items():
        called = iter(sorted((path for path in children if path in rank), key=rank.__getitem__))
        names = [name_of(next(called) if path in rank else path) for path in children]
        if not rank:
            names = first_layers.setdefault((pattern_of(parent), frozenset(names)), names)
        ordered += [child_of(parent, name) for name in names]
    return ordered


def _call_ranks(paths: Sequence[str], keys: Sequence[str]) -> dict[str, int]:
    """Give each row the position in `keys` of its module, or of the first module in its scope.

    A key is a path without the named scopes, whose root may have a variant: `GPT~2/blocks.0`.
    """
    variants: dict[str, dict[str, int]] = defaultdict(dict)
    for position, key in enumerate(keys):
        root, slash, rest = key.partition("/")
        variants[root][re.sub(r"~\d+$", "", root) + slash + rest] = position
    positions: dict[str, int] = {}
    for variant in sorted(variants.values(), key=lambda each: len(each.keys() & paths)):
        positions |= variant  # The variant that matches most rows wins.
    rank: dict[str, int] = {}
    key_of = {"": ""}
    for path in paths:
        key = child_of(key_of[parent_of(path)], name_of(path))
        key_of[path] = key if key in positions else key_of[parent_of(path)]
        for above in lineage(path) if key in positions else ():
            rank[above] = min(rank.get(above, len(keys)), positions[key])
    return rank
