"""The search for the greatest size that fits, in few trials, as each is a compilation.

Memory is close to linear in a batch or a depth, and to quadratic in a length. So each trial is
where a curve through earlier ones runs out of room. The search ends when a size fits and the next
does not, which a good guess and its neighbour show:

    n          1      8     24    25     26
    headroom  41.6   29.4   1.3   1.7   -0.8

Here memory stopped growing at 25, because a GPU's compiler recomputes arrays near its limit. Real
programs can take more trials, since XLA picks other kernels at other sizes. Where the answer is in
the thousands, a `multiple_of` saves several.
"""

import math
from collections.abc import Callable

import numpy as np

_SECOND_TRIAL = 8  # Far enough from 1 for the slope to show.
_MOST_GROWTH = 4096  # From one trial to the next.
_GUESSES = 6  # After these, memory is taken to follow no curve.
_LARGEST = 1 << 31


def greatest_fitting(headroom: Callable[[int], int]) -> int:
    """The greatest `n` whose headroom is not negative, or 0 if not even 1 fits."""
    tried: dict[int, int] = {}
    low, high, n = 0, _LARGEST, 1
    while high - low > 1:
        tried[n] = headroom(n)
        low, high = (n, high) if tried[n] >= 0 else (low, n)
        guess = _between(tried, low, high) if high < _LARGEST else _beyond(tried, low)
        n = min(max(guess, low + 1), high - 1)
    return low


def _beyond(tried: dict[int, int], low: int) -> int:
    """Guess the next size while all have fitted. The curve that runs out of room first decides."""
    if len(tried) == 1:
        return _SECOND_TRIAL
    sizes = sorted(tried)
    curves = (sizes[-3:], sizes[-2:], [sizes[0], low])
    guess = min(
        filter(None, (_root(tried, each, low, math.inf) for each in curves)), default=16 * low
    )
    least = low + (1 << max(len(tried) - _GUESSES + 1, 0))
    return min(max(guess, least), low * _MOST_GROWTH)


def _between(tried: dict[int, int], low: int, high: int) -> int:
    if not low or len(tried) > _GUESSES + 1:
        return (low + high) // 2
    third = sorted(tried.keys() - {low, high}, key=lambda n: abs(tried[n]))[:1]
    return (
        _root(tried, [low, high, *third], low, high) or _root(tried, [low, high], low, high) or low
    )


def _root(tried: dict[int, int], sizes: list[int], low: int, high: float) -> int | None:
    """The last size in the range at which the polynomial through these trials still fits."""
    curve = np.polynomial.Polynomial.fit(sizes, [tried[n] for n in sizes], len(sizes) - 1)
    roots = np.asarray(curve.trim(1e-3).roots(), complex)
    inside = [x for x in (roots.real[roots.imag == 0] + 1e-6).tolist() if low <= x < high]
    return int(min(inside)) if inside else None
