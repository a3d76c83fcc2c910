"""Nested module rows for XProf's trace viewer, where it would derive none.

XProf makes its "Framework Name Scope" row of the scopes on a GPU's or TPU's events. So it has none
on CPU, for kernels in CUDA graphs, for un-jitted modules, or for names that come from call stacks.
"""

import numpy as np

from nnxprof.processing.base.paths import PHASES, SPECIAL_ROWS, name_of
from nnxprof.processing.base.speed import without_cycle_collection
from nnxprof.processing.base.tables import distinct_rows, split
from nnxprof.processing.format.record import EAGER_STAT, MODULE_ROWS_PLANE
from nnxprof.processing.profile.model import PS_PER_MS
from nnxprof.processing.trace.read import read_host, read_record
from nnxprof.processing.trace.readers.planes import accelerator_planes
from nnxprof.processing.trace.timeline import Timeline, build_timeline
from nnxprof.processing.xplane.schema import XSpace
from nnxprof.processing.xplane.space import Space, read_space

# The viewer gets slow with many more spans than this. The shortest are left out first.
MOST_SPANS = 500_000

_PATH_STAT, _PHASE_STAT = 1, 2
_FIRST_LINE_ID = 0x6E780000  # Far from every thread's id.


def module_rows(xplane: bytes) -> bytes:
    """Return the bytes to append to `xplane`, which are empty if the trace needs no module rows."""
    with without_cycle_collection(), read_space(xplane) as space:
        record = read_record(space)
        if space.damage or space.named(MODULE_ROWS_PLANE) or (record and record.plan):
            return b""
        shows_scopes = _shows_scopes(space)
        if shows_scopes and record:  # Then the events need not be read.
            return b""
        trace = read_host(space)
        programs = filter(None, map(trace.programs.open, range(len(trace.programs.names))))
        if shows_scopes and not any(each.attributor.calls for each in programs):
            return b""
        timeline = build_timeline(trace)
    if all(module.path in SPECIAL_ROWS for module in timeline.modules):
        return b""
    return _encode(timeline, space.origin_ns or 0)


def _shows_scopes(space: Space) -> bool:
    """Whether XProf will show whatever scopes the ops have."""
    has_graphs = any(x.matching("command_buffer.*").any() for x in space.named("/host:CPU"))
    stats = (EAGER_STAT, "cuda_graph_id")
    has_none = has_graphs or any(plane.has_stat(x) for plane in space.planes for x in stats)
    return bool(accelerator_planes(space)) and not has_none


def _encode(timeline: Timeline, origin_ns: int) -> bytes:
    spans = timeline.spans
    if len(spans) > MOST_SPANS:  # A parent is no shorter than its child, and comes first in a tie.
        spans = spans.take(np.argsort(spans.start_ms - spans.end_ms, kind="stable")[:MOST_SPANS])
    spans = spans.take(np.lexsort((spans.depth, spans.start_ms)))
    space = XSpace()
    plane = space.planes.add(name=MODULE_ROWS_PLANE)
    for number, name in ((_PATH_STAT, "path"), (_PHASE_STAT, "phase")):
        plane.stat_metadata.add(key=number, value={"id": number, "name": name})
    found, names = distinct_rows(spans.module, spans.phase)
    for number, (module, phase) in enumerate(found, 1):
        path = timeline.modules[module].path
        stats = [
            {"metadata_id": _PATH_STAT, "str_value": path},
            {"metadata_id": _PHASE_STAT, "str_value": PHASES[phase]},
        ]
        value = {"id": number, "name": name_of(path), "stats": stats}
        plane.event_metadata.add(key=number, value=value)
    starts, ends = (np.rint(ms * PS_PER_MS).astype(int) for ms in (spans.start_ms, spans.end_ms))
    for rows in split(spans.track):
        track = int(spans.track[rows[0]])
        line = plane.lines.add(id=_FIRST_LINE_ID + track, name=timeline.tracks[track])
        line.timestamp_ns, add = origin_ns, line.events.add
        columns = (names[rows] + 1, starts[rows], ends[rows] - starts[rows])
        for name, start, duration in zip(*(column.tolist() for column in columns), strict=True):
            add(metadata_id=name, offset_ps=start, duration_ps=duration)
    return bytes(space.SerializeToString())
