"""Reduces millions of spans to what a screen can show."""

from functools import cached_property

import numpy as np

from nnxprof.processing.base.tables import Floats, Ints, Table

# Spans closer together than this are drawn as one.
_CELL_PIXELS = 2


class Blocks(Table, frozen=True):
    """What is drawn. A block is one span, or a crowd of narrow ones."""

    start_ms: Floats
    end_ms: Floats
    label: Ints
    count: Ints
    fill: Floats  # The fraction of the block that its spans cover.


class Lane(Table, frozen=True):
    """Spans that do not overlap, in order of time."""

    start_ms: Floats
    end_ms: Floats
    label: Ints

    @cached_property
    def _elapsed(self) -> Floats:
        """The summed length of the spans before each, and of them all."""
        return np.concatenate([[0.0], np.cumsum(self.end_ms - self.start_ms)])

    def reduce(self, start_ms: float, end_ms: float, pixels: int) -> Blocks:
        """The spans in a window that is `pixels` wide.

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
        # Only the last span to start in a cell can be wider than one.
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
    """Spans that may nest, as at most `most` lanes with the outermost first."""
    order = np.lexsort((-end_ms, start_ms))
    rest = Lane(start_ms[order], end_ms[order], label[order])
    lanes: list[Lane] = []
    while len(rest) and len(lanes) < most:
        reach = np.concatenate([[-np.inf], np.maximum.accumulate(rest.end_ms)[:-1]])
        outer = rest.end_ms > reach
        lane = rest.take(outer)
        # Neighbours can overlap a little without nesting.
        lanes.append(Lane(np.maximum(lane.start_ms, reach[outer]), lane.end_ms, lane.label))
        rest = rest.take(~outer)
    return lanes


def peaks(at_ms: Floats, values: Ints | Floats, start_ms: float, end_ms: float, cells: int) -> Ints:
    """The rows of a series to draw in a window: the highest in each cell, and one at each side."""
    first = max(0, int(np.searchsorted(at_ms, start_ms, side="right")) - 1)
    last = min(len(at_ms), int(np.searchsorted(at_ms, end_ms)) + 1)
    rows = np.arange(first, last)
    cell = np.searchsorted(np.linspace(start_ms, end_ms, cells + 1), at_ms[rows], side="right")
    order = np.lexsort((values[rows], cell))
    return first + order[np.flatnonzero(np.diff(cell[order], append=-1))]
