"""The Timeline view: one window of one host's tracks, at a screen's resolution."""

from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.tables import Floats, Ints
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.model import ACTIVITIES
from nnxprof.processing.profile.selected import Selected, selected_host
from nnxprof.processing.profile.steps import mean_step, step_bounds
from nnxprof.processing.trace.timeline import MemorySamples
from nnxprof.report.dashboard.views.shared import Query, number, selected_by
from nnxprof.report.dashboard.views.tracks import Blocks, Label, peaks, tracks_of

_PIXELS = 2000
# The limit on lanes × pixels. With many streams, the picture gets coarser to keep the answer small.
_MOST_PIXELS = 400_000

_Span = tuple[float, float]


class Track(NamedTuple):
    name: str
    lanes: list[Blocks]


class MemoryCurve:
    def __init__(self, samples: MemorySamples, start: float, end: float, pixels: int) -> None:
        shown = samples.take(peaks(samples.time_ms, samples.bytes, start, end, max(1, pixels // 2)))
        self.at_ms: Floats = shown.time_ms.round(6)
        self.bytes: Ints = shown.bytes
        self.peak_bytes: int = int(samples.bytes.max())


class Timeline:
    def __init__(self, capture: Capture, query: Query) -> None:
        selected = selected_by(capture, query)
        host = selected_host(capture.profile, selected.selection) or 0
        whole = tracks_of(capture, host)
        lanes = [lane for track in whole.tracks for lane in track.lanes]
        first = min((float(lane.start_ms[0]) for lane in lanes), default=0.0)
        last = max([first + 1e-3, *(float(lane.end_ms[-1]) for lane in lanes)])
        start, end = number(query, "start_ms", float), number(query, "end_ms", float)
        start, end = first if start is None else start, last if end is None else end
        if end <= start:
            raise NnxprofError("The timeline's window must end after it starts.")
        pixels = min(number(query, "pixels", int) or _PIXELS, _MOST_PIXELS // max(len(lanes), 1))

        drawn = [[x.reduce(start, end, pixels) for x in track.lanes] for track in whole.tracks]
        used = np.unique(Blocks.concatenate([blocks for track in drawn for blocks in track]).label)
        on_host = selected.where(host=host, step=None, phase=None)
        self.host: str = capture.profile.hosts[host].name
        self.hint: str | None = _hint(on_host)
        self.extent_ms: _Span = first, last
        self.window_ms: _Span = start, end
        self.labels: list[Label] = [whole.labels[label] for label in used.tolist()]
        self.tracks: list[Track] = [
            Track(track.name, [_to_send(each, used) for each in blocks])
            for track, blocks in zip(whole.tracks, drawn, strict=True)
        ]
        self.memory: MemoryCurve | None = (
            MemoryCurve(whole.memory, start, end, pixels) if len(whole.memory) else None
        )


def _hint(selected: Selected) -> str | None:
    """Return a hint if the host spends most of a step on work that the trace does not name."""
    step, spans = mean_step(selected), selected.profile.host_spans
    is_python = spans.kind == ACTIVITIES.index("python")
    if selected.profile.plan or is_python.any() or (step and step.idle_ms < step.wall_ms / 2):
        return None
    return (
        "The device mostly waits. To see what Python did meanwhile, mark its parts with "
        "jax.profiler.TraceAnnotation, or record with "
        "profiler_options=jax.profiler.ProfileOptions()."
    )


def step_window(selected: Selected) -> _Span | None:
    """Return the start and end of the chosen step, or else the middle one, on the host shown."""
    host = selected_host(selected.profile, selected.selection) or 0
    steps = list(step_bounds(selected.where(host=host, phase=None)).values())
    return steps[len(steps) // 2] if steps else None


def _to_send(blocks: Blocks, used: Ints) -> Blocks:
    """Round the blocks' figures, and renumber their labels by position in `used`."""
    times = blocks.start_ms.round(6), blocks.end_ms.round(6)
    return Blocks(*times, np.searchsorted(used, blocks.label), blocks.count, blocks.fill.round(2))
