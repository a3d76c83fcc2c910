"""Finds the functions that compiled again in the capture.

A compilation at a function's first call is no finding: it is the first of all, or the one that gave
the function module names. Nor are the ops that build a model, which compile once for each shape.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nnxprof.processing.base.tables import split
from nnxprof.processing.findings.model import Recompilation
from nnxprof.processing.findings.outliers import LEAST_STEPS
from nnxprof.processing.format.record import CompilationRecord
from nnxprof.processing.profile.compilations import compilation_records
from nnxprof.processing.profile.model import ACTIVITIES, NO_PROGRAM
from nnxprof.processing.profile.programs import function_key, main_program, namesakes
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import mean_step
from nnxprof.processing.profile.summary import summary

_LEAST_SHARE = 0.02  # Of the capture's time.


def recompilations(selected: Selected) -> Iterator[Recompilation]:
    """Each function's, on the host where they took longest."""
    profile, selection, step = selected.profile, selected.selection, mean_step(selected)
    spans, everything = profile.host_spans, Selected(profile)
    hosts = set(spans.host[spans.kind == ACTIVITIES.index("compile")].tolist())
    own = {record.function for record in compilation_records(selected)}
    found = [
        # Compiling costs a step only as much as its device waits meanwhile.
        each._replace(at_stake_ms=min(each.at_stake_ms, step.idle_ms if step else 0))
        for host in hosts
        if selection.host in (None, host)
        for each in _of_host(everything, host, max(len(selected.steps), 1))
        if each.total_ms > _LEAST_SHARE * summary(selected).wall_ms
        if selection.program is None or each.function in own
    ]
    yield from {x.function: x for x in sorted(found, key=lambda x: x.total_ms)}.values()


def _of_host(everything: Selected, host: int, steps: int) -> Iterator[Recompilation]:
    profile, main = everything.profile, main_program(everything)
    if main == NO_PROGRAM:
        return
    spans = profile.host_spans.take(profile.host_spans.host == host)
    calls = spans.take(spans.kind == ACTIVITIES.index("dispatch"))
    first_call_end = np.full(len(profile.labels), np.inf)
    np.minimum.at(first_call_end, calls.label, calls.end_ms)
    runs = everything.where(host=host).runs
    launches = np.fmin(runs.launch_ms, runs.start_ms)
    is_main = np.isin(runs.program, namesakes(profile, main))
    under_way = launches[is_main].min(initial=np.inf)
    again = spans.take(
        (spans.kind == ACTIVITIES.index("compile"))
        & (spans.start_ms >= np.maximum(first_call_end[spans.label], under_way))
    )
    records: dict[str, list[CompilationRecord]] = defaultdict(list)
    for record in profile.hosts[host].compilations:
        records[record.function].append(record)
    users = {function_key(name) for name, own in records.items() if not own[0].is_jaxs}
    program = profile.programs[main]
    has_loop = (
        profile.steps_marked or program.model_flops or function_key(program.function) in users
    )
    in_order = np.argsort(launches)
    following = np.searchsorted(launches[in_order], again.end_ms).clip(max=len(runs) - 1)
    step = runs.step[in_order[following]]  # That each compilation held up.

    for rows in split(again.label):
        function = profile.labels[again.label[rows[0]]]
        repeats = [record for record in records[function][-len(rows) :] if record.cause]
        is_habit = has_loop and len(np.unique(step[rows])) >= LEAST_STEPS
        if not repeats or (repeats[0].is_jaxs and not is_habit):
            continue
        kind = statistics.mode(record.kind for record in repeats)
        if kind != "function" or len(repeats) > 1:  # One factory may well make two functions.
            ms = sum(record.total_ms for record in repeats)
            example = next(record for record in repeats if record.kind == kind)
            yield Recompilation(ms / steps, function, len(repeats), ms, example)
