"""The Timeline view: one window of one host's tracks, at a screen's resolution."""

from dataclasses import replace

import numpy as np

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.model import ACTIVITIES
from nnxprof.processing.profile.selected import Selected, selected_host
from nnxprof.processing.profile.steps import mean_step, step_bounds
from nnxprof.processing.trace.timeline import MemorySamples
from nnxprof.report.dashboard.views.query import Json, Query, number, selected_by
from nnxprof.report.dashboard.views.tracks import Blocks, Label, peaks, tracks_of

_PIXELS = 2000
# Lanes times pixels. With very many streams the picture gets coarser rather than the answer larger.
_MOST_PIXELS = 400_000


def timeline(capture: Capture, query: Query) -> Json:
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

    drawn = [[lane.reduce(start, end, pixels) for lane in track.lanes] for track in whole.tracks]
    used = np.unique(Blocks.concatenate([blocks for track in drawn for blocks in track]).label)
    steps = _step_windows(selected.where(host=host, step=None, phase=None), first, last)
    return {
        "host": capture.profile.hosts[host].name,
        "hint": _hint(selected.where(host=host, step=None, phase=None)),
        "extent_ms": [first, last],
        "first_ms": [*steps.values(), [first, last]][len(steps) // 2],  # A typical step.
        "steps_ms": steps,
        "window_ms": [start, end],
        "labels": [_label(whole.labels[label]) for label in used.tolist()],
        "tracks": [
            {
                "name": track.name,
                "lanes": [_lane(replace(b, label=np.searchsorted(used, b.label))) for b in blocks],
            }
            for track, blocks in zip(whole.tracks, drawn, strict=True)
        ],
        "memory": _memory(whole.memory, start, end, pixels) if len(whole.memory) else None,
    }


def _hint(selected: Selected) -> str | None:
    """Where the host fills most of a step with something that the trace does not name."""
    step, spans = mean_step(selected), selected.profile.host_spans
    is_python = spans.kind == ACTIVITIES.index("python")
    if selected.profile.plan or is_python.any() or (step and step.idle_ms < step.wall_ms / 2):
        return None
    return (
        "The device mostly waits. To see what Python did meanwhile, mark its parts with "
        "jax.profiler.TraceAnnotation, or record with "
        "profiler_options=jax.profiler.ProfileOptions()."
    )


def _step_windows(selected: Selected, first: float, last: float) -> dict[int, list[float]]:
    """Each step, with a little to spare."""
    windows = {}
    for step, (start, end) in step_bounds(selected).items():
        spare = max((end - start) / 20, 1e-4)
        windows[step] = [max(first, start - spare), min(last, end + spare)]
    return windows


def _label(label: Label) -> Json:
    return label._asdict()


def _lane(blocks: Blocks) -> Json:
    return {
        "start_ms": blocks.start_ms.round(6).tolist(),
        "end_ms": blocks.end_ms.round(6).tolist(),
        "label": blocks.label.tolist(),
        "count": blocks.count.tolist(),
        "fill": blocks.fill.round(2).tolist(),
    }


def _memory(samples: MemorySamples, start: float, end: float, pixels: int) -> Json:
    shown = samples.take(peaks(samples.time_ms, samples.bytes, start, end, max(1, pixels // 2)))
    return {
        "at_ms": shown.time_ms.round(6).tolist(),
        "bytes": shown.bytes.tolist(),
        "peak_bytes": int(samples.bytes.max()),
    }
