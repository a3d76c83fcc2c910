"""One host's single events, and the nested module spans that they form."""

from typing import NamedTuple

import numpy as np

from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.base.paths import PHASES, depth_of
from nnxprof.processing.base.tables import Floats, Frozen, Ints, Table
from nnxprof.processing.profile.model import PS_PER_MS, ModuleNode
from nnxprof.processing.profile.selected import Selected, host_of_devices
from nnxprof.processing.profile.tree import build_tree
from nnxprof.processing.trace.ops import AttributedOp
from nnxprof.processing.trace.read import HostTrace

# A module's span goes on across a shorter pause between two of its ops.
_PAUSE_MS = 0.1


class OpEvents(Table, frozen=True):
    """Self time, sorted by track and start. A fusion counts as its largest share's module."""

    track: Ints
    op: Ints
    run: Ints
    module: Ints
    phase: Ints  # Into PHASES.
    start_ms: Floats
    end_ms: Floats


class ModuleSpans(Table, frozen=True):
    """Sorted by depth, track and start. Those of one depth and track do not overlap."""

    track: Ints
    depth: Ints
    run: Ints
    module: Ints
    phase: Ints
    start_ms: Floats
    end_ms: Floats


class MemorySamples(Table, frozen=True):
    time_ms: Floats
    bytes: Ints


class RunStarts(Table, frozen=True):
    device: Ints  # Among the host's devices.
    start_ms: Floats


class OpLabel(NamedTuple):
    name: str
    what: str | None  # What the op computes, in words.
    owner: Owner  # The owner of its largest share.
    sharers: tuple[str, ...]  # Its other modules.


class Timeline(Frozen, frozen=True, eq=False, weakref=True):
    """Times are on the clock of the profile and of XProf's trace viewer."""

    backend: str
    tracks: tuple[str, ...]  # "GPU:0 Stream #7", or a CPU thread's name.
    track_devices: tuple[int | None, ...]  # Among the host's devices. None for a CPU thread.
    modules: tuple[ModuleNode, ...]  # Without records, and numbered apart from the profile's.
    ops: tuple[OpLabel, ...]
    runs: RunStarts
    events: OpEvents
    spans: ModuleSpans
    memory: MemorySamples


def run_rows(timeline: Timeline, selected: Selected, host: int) -> Ints:
    """For each run in a host's timeline, its row among the selected runs, or -1."""
    devices, runs = np.flatnonzero(host_of_devices(selected.profile) == host), selected.runs
    starts = zip(runs.device.tolist(), runs.start_ms.tolist(), strict=True)
    rows = {start: row for row, start in enumerate(starts)}
    own = zip(devices[timeline.runs.device].tolist(), timeline.runs.start_ms.tolist(), strict=True)
    return np.array([rows.get(start, -1) for start in own], np.int64)


def build_timeline(trace: HostTrace, *, in_words: bool = False) -> Timeline:
    def label(op: AttributedOp) -> OpLabel:
        opened = trace.programs.open(op.row.program) if in_words else None
        what = opened and op.kernel and opened.describe(op.kernel.op, op.shares[0].owner.phase)
        owner = max(op.shares, key=lambda share: share.fraction).owner
        sharers = tuple(x.owner.path for x in op.shares if x.owner.path != owner.path)
        return OpLabel(op.row.name, what or None, owner, sharers)

    activity, memory = trace.activity, trace.host.memory
    ops = tuple(map(label, trace.ops))
    modules = build_tree((op.owner.path for op in ops), {})
    rows = {module.path: row for row, module in enumerate(modules)}
    slices = activity.slices.take(activity.slices.end > activity.slices.start)
    slices = slices.take(np.lexsort((slices.start, slices.track)))
    end = slices.end
    # Neighbours on a GPU stream can overlap a little.
    end[:-1] = np.where(np.diff(slices.track), end[:-1], np.minimum(end[:-1], slices.start[1:]))
    events = OpEvents(
        slices.track,
        slices.op,
        slices.run,
        np.array([rows[op.owner.path] for op in ops], np.int32)[slices.op],
        np.array([PHASES.index(op.owner.phase) for op in ops], np.int8)[slices.op],
        slices.start / PS_PER_MS,
        end / PS_PER_MS,
    )
    return Timeline(
        activity.backend,
        tuple(
            name if device is None else f"{activity.devices[device].name} {name}"
            for device, name in activity.tracks
        ),
        tuple(track.device for track in activity.tracks),
        modules,
        ops,
        RunStarts(activity.runs.device, trace.launches.start / PS_PER_MS),
        events,
        module_spans(events, modules),
        MemorySamples(memory.time / PS_PER_MS, memory.bytes),
    )


def module_spans(events: OpEvents, modules: tuple[ModuleNode, ...]) -> ModuleSpans:
    """Joins neighbouring events into one span for each module that they share."""
    if not len(events):
        return ModuleSpans.concatenate([])
    apart = events.start_ms[1:] - events.end_ms[:-1] > _PAUSE_MS
    for column in (events.track, events.run, events.phase):
        apart |= column[1:] != column[:-1]
    levels = []
    for depth, ancestors in enumerate(_ancestors(modules)):
        module = ancestors[events.module]
        first = np.flatnonzero(np.append(True, apart | (module[1:] != module[:-1])))
        last = np.append(first[1:], len(events)) - 1
        first, last = first[module[first] >= 0], last[module[first] >= 0]
        levels.append(
            ModuleSpans(
                events.track[first],
                np.full(len(first), depth, np.int16),
                events.run[first],
                module[first],
                events.phase[first],
                events.start_ms[first],
                events.end_ms[last],
            )
        )
    return ModuleSpans.concatenate(levels)


def _ancestors(modules: tuple[ModuleNode, ...]) -> Ints:
    """For each depth (rows), each module's ancestor there, or itself, or -1."""
    depths = [depth_of(module.path) for module in modules]
    table = np.full((max(depths) + 1, len(modules)), -1, np.int32)
    for row, module in enumerate(modules):
        if module.parent >= 0:
            table[:, row] = table[:, module.parent]
        table[depths[row], row] = row
    return table
