"""The search for the greatest size that fits, in few trials, as each is a compilation.

Memory is close to linear in a batch or a depth, and to quadratic in a length. So each trial is
where a curve through the nearest ones so far runs out of room. The search ends when a size fits
and the next does not, which a good guess and its neighbour show.
"""

import math
from collections.abc import Callable

import numpy as np

_MOST_GROWTH = 4096  # From one trial to the next.
_GUESSES = 8  # After these, memory is taken to follow no curve, and the search halves its range.
LARGEST = 1 << 31


def greatest_fitting(headroom: Callable[[int], int]) -> int:
    """The greatest `n` up to LARGEST whose headroom is not negative, or 0 if 1 does not fit."""
    tried: dict[int, int] = {}
    low, high, n = 0, LARGEST + 1, 1
    while high - low > 1:
        tried[n] = headroom(n)
        low, high = (n, high) if tried[n] >= 0 else (low, n)
        n = min(max(_guess(tried, low, high), low + 1), high - 1)
    return low


def _guess(tried: dict[int, int], low: int, high: int) -> int:
    is_open = high > LARGEST
    if len(tried) == 1:
        return 8  # Far enough from 1 for the slope to show.
    if len(tried) >= _GUESSES and not is_open:
        return (low + high) // 2 if high < 4 * low else math.isqrt(low * high)
    nearest = sorted(tried, key=lambda n: abs(tried[n]))
    ends = nearest[:2] if is_open else [low, high]
    third = [n for n in nearest if n not in ends][:1]
    for sizes in (ends + third, ends):
        curve = np.polynomial.Polynomial.fit(sizes, [tried[n] for n in sizes], len(sizes) - 1)
        found = np.asarray(curve.trim().roots(), complex)
        roots = [x for x in (found.real[found.imag == 0] + 1e-6).tolist() if low <= x < high]
        if roots:
            return min(int(min(roots)), low * _MOST_GROWTH)
    return low * 16 if is_open else (low + high) // 2
