"""Arithmetic on columns of half-open intervals of time."""

import numpy as np

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.tables import Floats, Ints

DEEPEST = 2000  # A trace whose events nest deeper than this is refused.


class Nesting:
    """Intervals on one thread. Where they overlap, the one that began last is innermost."""

    def __init__(self, starts: Ints, ends: Ints) -> None:
        self._order = np.argsort(starts, kind="stable")
        self._starts = starts[self._order]
        if (self._starts[1:] == self._starts[:-1]).any():
            self._order = np.lexsort((-ends, starts))
        # Row -1 stands for "none". It never ends, so every search outward stops there.
        self._ends = np.append(ends[self._order], np.iinfo(np.int64).max)
        self._order = np.append(self._order, -1)
        # Pointer doubling finds each interval's nearest predecessor that outlasts it.
        own_ends = self._ends[:-1]
        self._outer = np.arange(-1, len(starts) - 1)
        self._outer[np.maximum.accumulate(own_ends) == own_ends] = -1
        self._climb(self._outer, own_ends)

    def at(self, times: Ints) -> Ints:
        """The innermost interval at each of `times`, or -1."""
        return self._order[self._climb(_last_before(self._starts, times), times)]

    def slices(self) -> tuple[Ints, Ints, Ints]:
        """Return the rows, starts and ends of the stretches in which one interval is innermost."""
        if (self._ends[:-2] <= self._starts[1:]).all():  # None is inside another.
            lasting = np.flatnonzero(self._ends[:-1] > self._starts)
            return self._order[lasting], self._starts[lasting], self._ends[lasting]
        times = np.concatenate([self._starts, self._ends[:-1]])
        times.sort(kind="stable")
        lasting = np.flatnonzero(times[1:] > times[:-1])
        rows = self.at(times[lasting])
        lasting = lasting[rows >= 0]
        return rows[rows >= 0], times[lasting], times[lasting + 1]

    def _climb(self, rows: Ints, times: Ints) -> Ints:
        """Move each of `rows` outward, in place, to an interval that ends after its time."""
        ended = np.flatnonzero(self._ends[rows] <= times)
        for _ in range(DEEPEST):
            if not len(ended):
                return rows
            rows[ended] = self._outer[rows[ended]]
            ended = ended[self._ends[rows[ended]] <= times[ended]]
        raise NnxprofError(
            f"its events nest more than {DEEPEST:,} deep, as no real trace's do. Record it again."
        )


def outermost(starts: Ints, ends: Ints) -> Ints:
    """The rows that lie inside no other, in order of time."""
    order = np.lexsort((-ends, starts))
    before = np.maximum.accumulate(np.append(-1, ends[order]))[:-1]
    return order[ends[order] > before]


def containing(starts: Ints, ends: Ints, times: Ints) -> Ints:
    """Among intervals in order of time, the one that holds each of `times`, or -1."""
    rows = _last_before(starts, times)
    rows[times > np.append(ends, -1)[rows]] = -1
    return rows


def _last_before(starts: Ints, times: Ints) -> Ints:
    """For each of `times`, the last of the sorted `starts` that is no later, or -1."""
    if len(starts) < len(times) // 8 and (times[:-1] <= times[1:]).all():
        # It is quicker to search for the few starts among the many times.
        counts = np.diff(np.searchsorted(times, starts), prepend=0, append=len(times))
        return np.repeat(np.arange(-1, len(starts)), counts)
    rows = np.searchsorted(starts, times, side="right")
    rows -= 1
    return rows


def covered(starts: Ints, ends: Ints) -> int:
    """The length of the intervals' union."""
    order = np.argsort(starts, kind="stable")
    reach = np.maximum.accumulate(np.append(0, ends[order]))
    return int((reach[1:] - np.maximum(reach[:-1], starts[order])).clip(0).sum())


def overlap(
    span_starts: Ints | Floats, span_ends: Ints | Floats, starts: Ints | Floats, ends: Ints | Floats
) -> Floats:
    """How much of each interval the spans cover."""
    if not len(span_starts):
        return np.zeros(len(starts))
    order = np.argsort(span_starts, kind="stable")
    reach = np.maximum.accumulate(span_ends[order])
    begins = np.maximum(span_starts[order], np.append(-np.inf, reach[:-1]))
    times = np.column_stack([begins, reach]).ravel()
    so_far = np.cumsum(np.column_stack([np.zeros(len(order)), reach - begins]).ravel())
    within: Floats = np.interp(ends, times, so_far) - np.interp(starts, times, so_far)
    return within.clip(0)


def share_equally(owners: Ints, starts: Ints, ends: Ints) -> Floats:
    """Each interval's time when every instant is shared equally among the owners that have it.

    An owner counts once however many of its intervals hold the instant: a matmul on eight threads
    is one op. The result sums to the length of the union.
    """
    if (ends[:-1] <= starts[1:]).all():  # As on one stream.
        return (ends - starts).astype(np.float64)
    count = len(starts)
    times = np.concatenate([starts, ends])
    order = np.argsort(times, kind="stable")
    gaps = np.diff(times[order]).astype(np.float64)
    del times
    # From here on a time is its rank, which is small enough to combine with an owner's number.
    rank = np.empty(2 * count, np.int64)
    rank[order] = np.arange(2 * count)
    order = order[order < count]
    small = owners.astype(np.uint16) if owners.max(initial=0) < 1 << 16 else owners  # Radix sort.
    order = order[np.argsort(small[order], kind="stable")]
    first, last = rank[:count][order], rank[count:][order]
    del rank
    base = owners[order].astype(np.int64) * (2 * count)
    reach = np.maximum.accumulate(last + base)
    first[1:] = np.clip(reach[:-1] - base[1:], first[1:], last[1:])
    del reach, base
    change = np.bincount(first, minlength=2 * count)
    change -= np.bincount(last, minlength=2 * count)
    gaps /= np.maximum(np.cumsum(change, out=change)[:-1], 1)
    gaps[change[:-1] == 0] = 0
    elapsed = np.concatenate([[0.0], np.cumsum(gaps, out=gaps)])
    shares = np.empty(count)
    shares[order] = elapsed[last] - elapsed[first]
    return shares
