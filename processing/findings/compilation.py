"""Finds the functions that compiled again in the capture.

A compilation at a function's first call is no finding: it is the first of all, or the one that gave
the function module names. Nor is one before the first step has run, when the ops that build a model
compile once for each shape.
"""

from collections.abc import Iterator

import numpy as np

from nnxprof.processing.findings.model import Recompilation
from nnxprof.processing.profile.model import ACTIVITIES, NO_PROGRAM, Profile
from nnxprof.processing.profile.programs import main_program, namesakes
from nnxprof.processing.profile.selection import Selection, select_runs
from nnxprof.processing.profile.summary import Summary
from nnxprof.processing.tables import split

_LEAST_SHARE = 0.02  # Of the capture's time.


def recompilations(
    profile: Profile, selection: Selection, whole: Summary
) -> Iterator[Recompilation]:
    """Each function's, on the host where they took longest."""
    spans = profile.host_spans
    hosts = set(spans.host[spans.kind == ACTIVITIES.index("compile")].tolist())
    found = [
        each
        for host in hosts
        if selection.host in (None, host)
        for each in _of_host(profile, host, max(whole.steps, 1))
        if each.total_ms > _LEAST_SHARE * whole.wall_ms
    ]
    yield from {x.function: x for x in sorted(found, key=lambda x: x.total_ms)}.values()


def _of_host(profile: Profile, host: int, steps: int) -> Iterator[Recompilation]:
    spans = profile.host_spans.take(profile.host_spans.host == host)
    calls = spans.take(spans.kind == ACTIVITIES.index("dispatch"))
    first_call_end = np.full(len(profile.labels), np.inf)
    np.minimum.at(first_call_end, calls.label, calls.end_ms)

    runs = select_runs(profile, Selection(host=host))
    launches = np.fmin(runs.launch_ms, runs.start_ms)
    main = main_program(profile)
    if main == NO_PROGRAM:
        return
    under_way = launches[np.isin(runs.program, namesakes(profile, main))].min(initial=np.inf)

    again = spans.take(
        (spans.kind == ACTIVITIES.index("compile"))
        & (spans.start_ms >= np.maximum(first_call_end[spans.label], under_way))
    )
    for rows in split(again.label):
        ms = float((again.end_ms[rows] - again.start_ms[rows]).sum())
        yield Recompilation(ms / steps, profile.labels[again.label[rows[0]]], len(rows), ms)
