"""One host's events as the timeline's tracks and lanes, reduced to what a screen can show."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from nnxprof.processing.base.intervals import Nesting
from nnxprof.processing.base.paths import PHASES, Phase, name_of
from nnxprof.processing.base.tables import Floats, Ints, Table, distinct_rows, total
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.model import ACTIVITIES, NO_PROGRAM, PS_PER_MS, Profile
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import step_bounds
from nnxprof.processing.trace.timeline import (
    MemorySamples,
    ModuleSpans,
    OpEvents,
    Timeline,
    module_spans,
    run_rows,
)

# A shorter gap is the ordinary pause between two ops.
_IDLE_MS = 0.05
_HOST_LANES = 8
# Plain names for the events that the runtime names after its own functions.
_PLAIN_NAMES = {"read": "wait for a result", "put": "copy to the device", "execute": "launch"}

# Spans closer together than this are drawn as one.
_CELL_PIXELS = 2


class Blocks(Table, frozen=True):
    """The rectangles to draw. A block is one span, or several narrow spans merged."""

    start_ms: Floats
    end_ms: Floats
    label: Ints
    count: Ints
    fill: Floats  # The fraction of the block that its spans cover.


class Lane(Table, frozen=True, dict=True):
    """Spans that do not overlap, in order of time."""

    start_ms: Floats
    end_ms: Floats
    label: Ints

    @cached_property
    def _elapsed(self) -> Floats:
        """The total length of the spans before each span, and lastly of all spans."""
        return np.concatenate([[0.0], np.cumsum(self.end_ms - self.start_ms)])

    def reduce(self, start_ms: float, end_ms: float, pixels: int) -> Blocks:
        """Return the blocks to draw for a window that is `pixels` wide.

        A span wider than a cell is exact. The others that start in one cell become one block, with
        the label that holds the middle of their time. The cost grows with `pixels`, not the spans.
        """
        first = int(np.searchsorted(self.end_ms, start_ms, side="left"))
        last = int(np.searchsorted(self.start_ms, end_ms, side="right"))
        cells = max(1, pixels // _CELL_PIXELS)
        if last - first <= cells:
            return self._blocks(np.arange(first, last + 1))

        cuts = np.searchsorted(self.start_ms, np.linspace(start_ms, end_ms, cells + 1))
        cuts = np.unique(np.concatenate([[first], cuts.clip(first, last), [last]]))
        # Only the last span that starts in a cell can be wider than a cell.
        tails = cuts[1:] - 1
        wide = self.end_ms[tails] - self.start_ms[tails] > (end_ms - start_ms) / cells
        return self._blocks(np.union1d(cuts, tails[wide]))

    def _blocks(self, cuts: Ints) -> Blocks:
        lows, highs = cuts[:-1], cuts[1:]
        starts, ends = self.start_ms[lows], self.end_ms[highs - 1]
        before, after = self._elapsed[lows], self._elapsed[highs]
        middle = np.searchsorted(self._elapsed, (before + after) / 2, side="right") - 1
        fill = np.divide(after - before, ends - starts, out=np.ones(len(lows)), where=ends > starts)
        return Blocks(starts, ends, self.label[middle.clip(lows, highs - 1)], highs - lows, fill)


def stack(start_ms: Floats, end_ms: Floats, label: Ints, most: int) -> list[Lane]:
    """Arrange spans that may nest into at most `most` lanes, outermost first."""
    order = np.lexsort((-end_ms, start_ms))
    rest = Lane(start_ms[order], end_ms[order], label[order])
    lanes: list[Lane] = []
    while len(rest) and len(lanes) < most:
        reach: Floats = np.concatenate([[-np.inf], np.maximum.accumulate(rest.end_ms)[:-1]])
        outer = rest.end_ms > reach
        lane = rest.take(outer)
        # Neighbours can overlap a little without nesting.
        lanes.append(Lane(np.maximum(lane.start_ms, reach[outer]), lane.end_ms, lane.label))
        rest = rest.take(~outer)
    return lanes


def peaks(at_ms: Floats, values: Ints | Floats, start_ms: float, end_ms: float, cells: int) -> Ints:
    """Return the rows of a series to draw: each cell's highest, and one beyond each window edge."""
    first = max(0, int(np.searchsorted(at_ms, start_ms, side="right")) - 1)
    last = min(len(at_ms), int(np.searchsorted(at_ms, end_ms)) + 1)
    rows = np.arange(first, last)
    cell = np.searchsorted(np.linspace(start_ms, end_ms, cells + 1), at_ms[rows], side="right")
    order = np.lexsort((values[rows], cell))
    return first + order[np.flatnonzero(np.diff(cell[order], append=-1))]


class Label(NamedTuple):
    text: str
    kind: Literal["module", "op", "step", "idle", "compile", "host"]
    path: str | None = None
    phase: Phase | None = None
    program: str | None = None
    op: str | None = None  # XLA's name for the op.
    shared: tuple[str, ...] = ()  # The other modules that have a part in the op.


class LaneGroup(NamedTuple):
    name: str
    lanes: list[Lane]


@dataclass(frozen=True)
class Tracks:
    tracks: list[LaneGroup]
    labels: list[Label]  # What the lanes' `label` columns point to.
    memory: MemorySamples


# The cached tracks last as long as their timeline, so they must not refer to it or the profile.
_arranged: WeakKeyDictionary[Timeline, WeakKeyDictionary[Profile, Tracks]] = WeakKeyDictionary()


def tracks_of(capture: Capture, host: int) -> Tracks:
    profile, timeline = capture.profile, capture.timeline(host)
    known = _arranged.setdefault(timeline, WeakKeyDictionary())
    if profile not in known:
        known[profile] = _Arranger(profile, host, timeline).arrange()
    return known[profile]


class _Arranger:
    def __init__(self, profile: Profile, host: int, timeline: Timeline) -> None:
        self._profile = profile
        self._host = host
        self._timeline = timeline
        self._labels: list[Label] = []
        self._selected = Selected(profile).where(host=host)
        rows = run_rows(timeline, self._selected, host)
        self._program_of_run = np.concatenate([self._selected.runs.program, [NO_PROGRAM]])[rows]
        self._programs = [*(row.name for row in profile.programs), None]  # And for NO_PROGRAM.

    def arrange(self) -> Tracks:
        tracks = [self._steps(), *self._threads(), self._idle(), *self._devices()]
        drawn = [track for track in tracks if track.lanes]
        return Tracks(drawn, self._labels, self._timeline.memory)

    def _number(self, labels: list[Label], rows: Ints) -> Ints:
        """Adds `labels` to the list, and turns `rows` of them into rows of the whole list."""
        self._labels.extend(labels)
        return rows.astype(np.int32) + (len(self._labels) - len(labels))

    def _steps(self) -> LaneGroup:
        bounds = step_bounds(self._selected)
        starts, ends = np.array(list(bounds.values())).reshape(-1, 2).T
        labels = [Label(f"step {self._profile.step_number(step)}", "step") for step in bounds]
        rows = self._number(labels, np.arange(len(labels)))
        ends[:-1] = np.minimum(ends[:-1], starts[1:])  # Rounding must not make two overlap.
        return LaneGroup("Steps", stack(starts, ends, rows, most=1))

    def _threads(self) -> list[LaneGroup]:
        spans = self._profile.host_spans
        spans = spans.take(spans.host == self._host)
        found, rows = distinct_rows(spans.kind, spans.label)
        labels = [_activity(ACTIVITIES[kind], self._profile.labels[name]) for kind, name in found]
        label = self._number(labels, rows)
        threads = np.unique(spans.thread).tolist()
        return [
            LaneGroup(
                f"Host thread {number}" if len(threads) > 1 else "Host",
                stack(spans.start_ms[on], spans.end_ms[on], label[on], _HOST_LANES),
            )
            for number, on in enumerate(spans.thread == thread for thread in threads)
        ]

    def _idle(self) -> LaneGroup:
        """Return the idle lanes: one for each device, or one for all of a CPU's threads."""
        timeline = self._timeline
        owners = list(dict.fromkeys(timeline.track_devices))
        names = [device.name for device in self._profile.devices if device.host == self._host]
        spans = self._profile.host_spans
        begun = (spans.start_ms[spans.host == self._host], timeline.events.start_ms)
        beginning = np.concatenate(begun).min(initial=np.inf)
        last = max((end for _, end in step_bounds(self._selected).values()), default=0)
        lanes = []
        for owner in owners:
            on = np.array([device == owner for device in timeline.track_devices])
            starts = timeline.events.start_ms[on[timeline.events.track]]
            order = np.argsort(starts, kind="stable")
            reach = np.maximum.accumulate(timeline.events.end_ms[on[timeline.events.track]][order])
            starts, reach = np.append(starts[order], last), np.insert(reach, 0, beginning)
            gaps = np.flatnonzero(starts - reach >= _IDLE_MS)
            text = "idle" if owner is None else f"{names[owner]} idle"
            label = self._number([Label(text, "idle")], np.zeros(len(gaps), int))
            lanes.append(Lane(reach[gaps], starts[gaps], label))
        return LaneGroup("Idle", [lane for lane in lanes if len(lane)])

    def _devices(self) -> list[LaneGroup]:
        """For each stream or thread, busiest first: lanes of modules by depth, then its ops."""
        timeline, events = self._timeline, self._timeline.events
        ops = self._ops(events)
        tracks = [LaneGroup(name.partition("(")[0], []) for name in timeline.tracks]
        for track, lane in self._modules(timeline.spans):
            tracks[track].lanes.append(lane)
        for part in _runs(events.track):
            tracks[events.track[part.start]].lanes.append(ops.take(part))
        busy_ms = total(events.track, events.end_ms - events.start_ms, len(tracks))
        devices = np.array([device or 0 for device in timeline.track_devices])
        tracks = [tracks[track] for track in np.lexsort((-busy_ms, devices)).tolist()]
        if timeline.backend != "cpu":
            return tracks
        threads = [LaneGroup(f"Thread {rank}", track.lanes) for rank, track in enumerate(tracks)]
        if len(threads) < 2:
            return threads
        # Work hops between a pool's threads, so the model's order shows only in their union.
        together = module_spans(_as_one_track(events), timeline.modules)
        return [LaneGroup("All threads", [lane for _, lane in self._modules(together)]), *threads]

    def _modules(self, spans: ModuleSpans) -> list[tuple[int, Lane]]:
        """A lane for each depth of each track, outermost first."""
        found, rows = distinct_rows(spans.module, spans.phase, self._program_of_run[spans.run])
        labels = [
            Label(name_of(path), "module", path, PHASES[phase], self._programs[program])
            for module, phase, program in found
            for path in [self._timeline.modules[module].path]
        ]
        lanes = Lane(spans.start_ms, spans.end_ms, self._number(labels, rows))
        parts = _runs(spans.depth, spans.track)
        return [(int(spans.track[part.start]), lanes.take(part)) for part in parts]

    def _ops(self, events: OpEvents) -> Lane:
        found, rows = distinct_rows(events.op, self._program_of_run[events.run])
        labels = []
        for number, program in found:
            op = self._timeline.ops[number]
            place = op.owner.path, op.owner.phase, self._programs[program]
            labels.append(Label(op.what or op.name, "op", *place, op.name, op.sharers))
        return Lane(events.start_ms, events.end_ms, self._number(labels, rows))


def _as_one_track(events: OpEvents) -> OpEvents:
    """Give each instant to the op that began last, among the ops running then on any thread."""
    starts, ends = (np.round(ms * PS_PER_MS).astype(int) for ms in (events.start_ms, events.end_ms))
    rows, starts, ends = Nesting(starts, ends).slices()
    same = np.zeros(len(rows), np.int8)
    start_ms, end_ms = starts / PS_PER_MS, ends / PS_PER_MS
    return events.take(rows).replace(track=same, start_ms=start_ms, end_ms=end_ms)


def _activity(kind: str, name: str) -> Label:
    if kind == "step":  # A step's name ends in its number: "train 500".
        return Label(f"step {name.rpartition(' ')[2]}", "step")
    is_users = kind in ("block", "annotation", "python") and name
    text = name if is_users else _PLAIN_NAMES.get(kind) or f"{kind} {name}".strip()
    return Label(text, "compile" if kind == "compile" else "host")


def _runs(*columns: Ints) -> list[slice]:
    """The stretches of rows in which none of `columns` changes."""
    changes = np.flatnonzero(np.any([column[1:] != column[:-1] for column in columns], axis=0)) + 1
    edges = [0, *changes.tolist(), len(columns[0])]
    return list(map(slice, edges, edges[1:])) if len(columns[0]) else []
