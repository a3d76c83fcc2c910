"""Finds what the host was doing while its devices had nothing to run.

A gap lasts from the end of all work so far to the launch of the next. If the host had been blocked
on a result, it could have done that much of its work meanwhile, so that part of the gap is the
read's. The rest goes to whatever the launching thread did in the gap. NNX's traversal keeps all of
its time even so, because it can be cured in a loop that must read its results.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnxprof.processing.findings.model import HostWait, HostWork
from nnxprof.processing.findings.outliers import LEAST_STEPS
from nnxprof.processing.format.record import NNX_CALL, WAIT
from nnxprof.processing.intervals import overlap
from nnxprof.processing.profile.model import (
    ACTIVITIES,
    NO_PROGRAM,
    NO_STEP,
    HostSpans,
    Profile,
    Runs,
)
from nnxprof.processing.profile.selection import Selection, select_runs
from nnxprof.processing.profile.summary import Summary
from nnxprof.processing.tables import Bools, Floats, Ints, Table, group, split, total

_LEAST_IDLE = 0.2  # Of the step, for all causes,
_LEAST_CAUSE = 0.1  # and for each one that is named.
_LEAST_MS = 0.5  # Any launch takes a part of this.


@dataclass(frozen=True, eq=False)
class _Gaps(Table):
    step: Ints  # That of the run after it.
    start_ms: Floats
    end_ms: Floats
    launch_ms: Floats  # Of the work before it.


def host_waits(profile: Profile, selection: Selection, whole: Summary) -> Iterator[HostWait]:
    """Those of the host whose devices wait longest."""
    runs = select_runs(profile, replace(selection, program=None))
    runs = runs.take(runs.program != NO_PROGRAM)
    hosts = np.array([device.host for device in profile.devices])[runs.device]
    spans = {int(profile.host_spans.host[rows[0]]): rows for rows in split(profile.host_spans.host)}
    found = [
        list(_of_host(profile, host, runs.take(rows), spans[host], selection.program))
        for rows in split(hosts)
        if (host := int(hosts[rows[0]])) in spans
    ]
    yield from max(found, key=lambda waits: waits[0].idle_ms if waits else 0, default=[])


def _of_host(
    profile: Profile, host: int, runs: Runs, rows: Ints, program: int | None
) -> Iterator[HostWait]:
    runs = runs.sorted_by(runs.start_ms)
    chosen = (runs.step != NO_STEP) & (program is None or runs.program == program)
    representatives, step = group(runs.step[chosen])
    if len(representatives) < LEAST_STEPS:
        return

    def typical(steps: Ints, ms: Floats | Bools) -> float:
        """The lower median step's. What came before the first step was not recorded."""
        sums = np.sort(total(steps, ms, len(representatives))[1:])
        return float(sums[(len(sums) - 1) // 2])

    gaps = _gaps(runs).take(chosen)
    gap_steps = np.searchsorted(runs.step[chosen][representatives], gaps.step)
    parts = _causes(profile, gaps, _launching(profile.host_spans.take(rows)))
    compiling, put = parts.pop("compile"), parts.pop("put")
    reach = np.maximum.accumulate(runs.end_ms)
    step_ms = typical(step, np.diff(reach, prepend=reach[0])[chosen] - compiling)
    idle_ms = typical(gap_steps, gaps.end_ms - gaps.start_ms - compiling)
    if idle_ms < max(_LEAST_IDLE * step_ms, _LEAST_MS):
        return
    causes: tuple[HostWork, ...] = ("nnx-traversal", "input-pipeline", "blocking-read", "dispatch")
    stakes = {work: typical(gap_steps, parts[work]) for work in causes}
    first_device = runs.device[chosen] == runs.device[chosen].min()
    for work, ms in stakes.items():
        if ms >= min(_LEAST_CAUSE * step_ms, max(stakes.values())):
            yield HostWait(
                ms,
                work,
                idle_ms,
                host=profile.hosts[host].name if len(profile.hosts) > 1 else None,
                calls=typical(step, first_device),
                put_ms=typical(gap_steps, put) if work == "input-pipeline" else 0,
                is_marked="nnxprof" in profile.versions,
            )


def _gaps(runs: Runs) -> _Gaps:
    """The gap before each run. It is empty if the run was queued in time."""
    starts = np.append(runs.start_ms[0], np.maximum.accumulate(runs.end_ms)[:-1])
    launches = np.fmin(runs.launch_ms, runs.start_ms)
    return _Gaps(runs.step, starts, np.maximum(starts, launches), np.append(0, launches[:-1]))


def _launching(spans: HostSpans) -> HostSpans:
    """The spans of the thread that launches most. One that logs or prefetches holds up none."""
    threads = spans.thread[spans.kind == ACTIVITIES.index("dispatch")]
    return spans.take(spans.thread == np.bincount(threads, minlength=1).argmax())


def _causes(profile: Profile, gaps: _Gaps, spans: HostSpans) -> dict[str, Floats]:
    """Each gap's milliseconds by cause. "put" is a part of "input-pipeline"."""

    def of_kind(kind: str) -> Bools:
        return np.asarray(spans.kind == ACTIVITIES.index(kind))

    def marked(name: str) -> Bools:
        label = profile.labels.index(name) if name in profile.labels else -1
        return np.asarray(of_kind("annotation") & (spans.label == label))

    reads = of_kind("read") | marked(WAIT)
    # Spans nest, and an instant goes to the first of these that holds it.
    layers = {
        "compile": of_kind("compile"),
        "blocking-read": reads,
        "dispatch": of_kind("dispatch"),
        "nnx-traversal": marked(NNX_CALL),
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

    work = length - parts["compile"] - parts["blocking-read"]
    blocked = _overlap(spans.take(reads), gaps.launch_ms, gaps.start_ms)
    hidden = np.minimum(work, blocked)
    kept = 1 - np.divide(hidden, work, out=np.zeros(len(work)), where=work > 0)
    for name in ("dispatch", "put", "input-pipeline"):
        parts[name] = parts[name] * kept
    parts["blocking-read"] = parts["blocking-read"] + hidden
    return parts


def _overlap(spans: HostSpans, starts: Floats, ends: Floats) -> Floats:
    return overlap(spans.start_ms, spans.end_ms, starts, ends)
