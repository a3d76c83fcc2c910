"""Nested module spans for Perfetto: a process for each host, and a track for each stream."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from nnxprof.processing.base.paths import PHASES, name_of
from nnxprof.processing.base.protos import declare
from nnxprof.processing.base.tables import Floats, Ints, distinct, distinct_rows, split
from nnxprof.processing.base.text import printable
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.model import ACTIVITIES, Profile
from nnxprof.processing.profile.selected import Selected, host_of_devices
from nnxprof.processing.trace.timeline import ModuleSpans, Timeline, module_spans, run_rows
from nnxprof.report.wording.plans import predicted_for

# The numbers are those of perfetto_trace.proto in google/perfetto.
_MESSAGES = declare(
    "perfetto",
    {
        "Process": "int32 pid 1, string process_name 6",
        "Track": "uint64 uuid 1, string name 2, Process process 3, uint64 parent_uuid 5",
        "Argument": "string string_value 6, string name 10",
        "Event": "repeated Argument debug_annotations 4, int32 type 9, uint64 track_uuid 11, "
        "repeated string categories 22, string name 23",
        # A `oneof`, so that a timestamp of 0 is written too.
        "Packet": "oneof uint64 timestamp 8, int32 trusted_packet_sequence_id 10, "
        "Event track_event 11, Track track_descriptor 60",
        "Trace": "repeated Packet packet 1",
    },
)
_BEGIN, _END = 1, 2


class _Writer:
    def __init__(self) -> None:
        self.trace = _MESSAGES["Trace"]()
        self._uuids = count(1)

    def track(self, **fields: Any) -> int:
        uuid = next(self._uuids)
        self.trace.packet.add(track_descriptor={"uuid": uuid, **fields})
        return uuid

    def spans(
        self, track: int, events: Sequence[Any], event: Ints, start_ms: Floats, end_ms: Floats
    ) -> None:
        """Adds spans that nest, outer ones first. `event` is each one's row in `events`."""
        starts, ends = (np.round(ms.clip(0) * 1e6).astype(np.int64) for ms in (start_ms, end_ms))
        lasting = ends > starts
        times = np.concatenate([ends[lasting], starts[lasting]])
        group_ids = np.concatenate([np.full(lasting.sum(), -1), event[lasting]])
        order = np.argsort(times, kind="stable")  # At one instant, spans end before others begin.
        events = [*events, _MESSAGES["Event"](type=_END)]
        for each in events:
            each.track_uuid = track
        add = self.trace.packet.add
        for time, row in zip(times[order].tolist(), group_ids[order].tolist(), strict=True):
            add(timestamp=time, trusted_packet_sequence_id=1, track_event=events[row])


def export(capture: Capture, selected: Selected, depth: int | None) -> bytes:
    profile = capture.profile
    if profile.plan:  # All devices do the same, and only the first has a timeline.
        selected = selected.where(host=None, device=0)
    writer = _Writer()
    for host in distinct(host_of_devices(profile)[selected.devices]).tolist():
        name = predicted_for(profile.plan) if profile.plan else printable(profile.hosts[host].name)
        process = writer.track(process={"pid": host + 1, "process_name": name})
        if selected.selection.step is None and selected.selection.program is None:
            _add_host_spans(writer, process, profile, host)
        timeline = capture.timeline(host)
        spans = _spans(timeline, selected, host)
        if depth is not None:
            spans = spans.take(spans.depth <= depth)
        for members in split(spans.track):
            name = printable(timeline.tracks[spans.track[members[0]]])
            track = writer.track(name=name, parent_uuid=process)
            _add_modules(writer, track, timeline, spans.take(members))
    return bytes(writer.trace.SerializeToString())


def _spans(timeline: Timeline, selected: Selected, host: int) -> ModuleSpans:
    keep = run_rows(timeline, selected, host)[timeline.events.run] >= 0
    if selected.selection.phase is not None:
        keep &= timeline.events.phase == PHASES.index(selected.selection.phase)
    return module_spans(timeline.events.take(keep), timeline.modules)


def _add_modules(writer: _Writer, track: int, timeline: Timeline, spans: ModuleSpans) -> None:
    found, rows = distinct_rows(spans.module, spans.phase)
    places = [(timeline.modules[module].path, PHASES[phase]) for module, phase in found]
    events = [_begin(name_of(path), phase, path=path) for path, phase in places]
    writer.spans(track, events, rows, spans.start_ms, spans.end_ms)


def _add_host_spans(writer: _Writer, process: int, profile: Profile, host: int) -> None:
    for kind, title in (("step", "Steps"), ("compile", "Compilation")):
        spans = profile.host_spans
        spans = spans.take((spans.host == host) & (spans.kind == ACTIVITIES.index(kind)))
        for rows in split(spans.thread):
            labels, event = np.unique(spans.label[rows], return_inverse=True)
            events = [_begin(profile.labels[label] or kind, kind) for label in labels.tolist()]
            track = writer.track(name=title, parent_uuid=process)
            writer.spans(track, events, event, spans.start_ms[rows], spans.end_ms[rows])


def _begin(name: str, category: str, **arguments: str) -> Any:
    return _MESSAGES["Event"](
        type=_BEGIN,
        name=printable(name),
        categories=[category],
        debug_annotations=[{"name": k, "string_value": printable(v)} for k, v in arguments.items()],
    )
