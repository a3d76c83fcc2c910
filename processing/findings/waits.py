"""Finds what the host was doing while its devices had nothing to run.

A gap lasts from the end of all work so far to the launch of the next, and goes to whatever the
launching thread did in it. If the host had been blocked on a result, it could have launched
meanwhile, so that much of the launching is the read's. Python between calls is the read's only if
the wait would have hidden most of it: a slower loader is slow with or without the read. NNX's
traversal keeps all of its time, because it can be cured in a loop that must read its results.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnxprof.processing.base.intervals import overlap
from nnxprof.processing.base.tables import Bools, Floats, Ints, Table, group, split, total
from nnxprof.processing.findings.model import HostWait, HostWork
from nnxprof.processing.findings.outliers import LEAST_STEPS
from nnxprof.processing.format.record import BOUND_NNX_CALL, NNX_CALL, WAIT
from nnxprof.processing.profile.model import (
    ACTIVITIES,
    NO_PROGRAM,
    NO_STEP,
    HostSpans,
    Profile,
    Runs,
)
from nnxprof.processing.profile.ops import long_loop
from nnxprof.processing.profile.programs import heaviest
from nnxprof.processing.profile.selected import Selected, host_of_devices
from nnxprof.processing.profile.steps import step_table

_LEAST_IDLE = 0.2  # Of the step, for all causes,
_LEAST_CAUSE = 0.1  # and for each one that is named.
_LEAST_MS = 0.5  # Any launch takes a part of this.
_MOST = 0.75


@dataclass(frozen=True, eq=False)
class _Gaps(Table):
    start_ms: Floats
    end_ms: Floats
    launch_ms: Floats  # Of the work before it.


def host_waits(selected: Selected) -> Iterator[HostWait]:
    """Those of the host whose devices wait longest."""
    profile, runs = selected.profile, selected.where(program=None, only_steps=False).runs
    runs = runs.take(runs.program != NO_PROGRAM)
    hosts = np.array([device.host for device in profile.devices])[runs.device]
    spans = {int(profile.host_spans.host[rows[0]]): rows for rows in split(profile.host_spans.host)}
    found = [
        list(_of_host(selected, host, runs.take(rows), spans[host]))
        for rows in split(hosts)
        if (host := int(hosts[rows[0]])) in spans
    ]
    yield from max(found, key=lambda waits: waits[0].idle_ms if waits else 0, default=[])


def _of_host(selected: Selected, host: int, runs: Runs, rows: Ints) -> Iterator[HostWait]:
    profile, program, runs = (
        selected.profile,
        selected.selection.program,
        runs.sorted_by(runs.start_ms),
    )
    chosen = (selected.step_of(runs) != NO_STEP) & (program is None or runs.program == program)
    representatives, step = group(selected.step_of(runs)[chosen])
    if len(representatives) < LEAST_STEPS:
        return

    def typical(steps: Ints, ms: Floats | Bools) -> float:
        """The lower median step's. What came before the first step was not recorded."""
        sums = np.sort(total(steps, ms, len(representatives))[1:])
        return float(sums[(len(sums) - 1) // 2])

    gaps = _gaps(runs).take(chosen)
    spans = profile.host_spans.take(rows)
    parts = _causes(profile, gaps, _launching(spans))
    compiling, put = parts.pop("compile"), parts.pop("put")
    blocked_ms = typical(step, parts.pop("blocked"))
    python_ms = typical(step, parts["input-pipeline"])
    if blocked_ms >= _MOST * python_ms:
        parts["blocking-read"] = parts["blocking-read"] + parts["input-pipeline"]
        parts["input-pipeline"] = np.zeros(len(gaps))
    else:
        python_ms = 0
    steps = step_table(selected)
    steps = steps.take(host_of_devices(profile)[steps.device] == host)
    idle_ms = typical(step, gaps.end_ms - gaps.start_ms - compiling)
    step_ms = float(np.median(steps.busy_ms)) + idle_ms
    if idle_ms < max(_LEAST_IDLE * step_ms, _LEAST_MS):
        return
    causes: tuple[HostWork, ...] = ("nnx-traversal", "input-pipeline", "blocking-read", "dispatch")
    stakes = {work: typical(step, parts[work]) for work in causes}
    # Where a few steps wait less than the typical one, the mean step has less to gain.
    part = min(float(steps.idle_ms.mean()) / (sum(stakes.values()) or 1), 1)
    first_device = runs.device[chosen] == runs.device[chosen].min()
    main = heaviest(runs.program[chosen], runs.busy_ms[chosen])
    is_looped = long_loop(selected.where(program=main), 0.5) is not None
    barriers, nnx_calls, bound_calls = (
        int(_marked(profile, spans, name).sum()) for name in (WAIT, NNX_CALL, BOUND_NNX_CALL)
    )
    read: Literal["value", "barrier"] = (
        "barrier" if 2 * barriers > len(representatives) else "value"
    )
    for work, ms in stakes.items():
        if ms >= min(_LEAST_CAUSE * step_ms, max(stakes.values())):
            yield HostWait(
                ms * part,
                work,
                idle_ms,
                host=profile.hosts[host].name if len(profile.hosts) > 1 else None,
                calls=typical(step, first_device),
                put_ms=typical(step, put) * part if work == "input-pipeline" else 0,
                is_marked="nnxprof" in profile.versions,
                is_bound=bound_calls > nnx_calls,
                is_looped=is_looped,
                arguments=profile.programs[main].arguments,
                read=read
                if work == "blocking-read" or blocked_ms >= _LEAST_CAUSE * idle_ms
                else None,
                python_ms=python_ms * part,
            )


def _gaps(runs: Runs) -> _Gaps:
    """The gap before each run. It is empty if the run was queued in time."""
    starts = np.append(runs.start_ms[0], np.maximum.accumulate(runs.end_ms)[:-1])
    launches = np.fmin(runs.launch_ms, runs.start_ms)
    return _Gaps(starts, np.maximum(starts, launches), np.append(0, launches[:-1]))


def _launching(spans: HostSpans) -> HostSpans:
    """The spans of the thread that launches most. One that logs or prefetches holds up none."""
    threads = spans.thread[spans.kind == ACTIVITIES.index("dispatch")]
    return spans.take(spans.thread == np.bincount(threads, minlength=1).argmax())


def _causes(profile: Profile, gaps: _Gaps, spans: HostSpans) -> dict[str, Floats]:
    """Each gap's milliseconds by cause. Two more entries are no causes of their own.

    "put" is a part of "input-pipeline", and "blocked" the host's wait for the work before the gap.
    """

    def of_kind(kind: str) -> Bools:
        return np.asarray(spans.kind == ACTIVITIES.index(kind))

    reads = of_kind("read") | _marked(profile, spans, WAIT)
    # Spans nest, and an instant goes to the first of these that holds it.
    layers = {
        "compile": of_kind("compile"),
        "blocking-read": reads,
        "dispatch": of_kind("dispatch"),
        "nnx-traversal": _marked(profile, spans, NNX_CALL, BOUND_NNX_CALL),
        "put": of_kind("put"),
    }
    parts: dict[str, Floats] = {}
    counted, length = np.zeros(len(spans), bool), gaps.end_ms - gaps.start_ms
    rest = length
    for name, rows in layers.items():
        counted = counted | rows
        left = length - _overlap(spans.take(counted), gaps.start_ms, gaps.end_ms)
        parts[name], rest = rest - left, left
    parts["input-pipeline"] = rest + parts["put"]

    blocked = _overlap(spans.take(reads), gaps.launch_ms, gaps.start_ms)
    launching = np.minimum(parts["dispatch"], blocked)
    parts["dispatch"] = parts["dispatch"] - launching
    parts["blocking-read"] = parts["blocking-read"] + launching
    return parts | {"blocked": blocked}


def _marked(profile: Profile, spans: HostSpans, *names: str) -> Bools:
    labels = [profile.labels.index(name) for name in names if name in profile.labels]
    kinds = [ACTIVITIES.index("annotation"), ACTIVITIES.index("read")]
    return np.asarray(np.isin(spans.kind, kinds) & np.isin(spans.label, labels))


def _overlap(spans: HostSpans, starts: Floats, ends: Floats) -> Floats:
    return overlap(spans.start_ms, spans.end_ms, starts, ends)
