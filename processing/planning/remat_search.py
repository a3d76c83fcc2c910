"""The search for the fastest remat that fits. Each trial is a compilation.

It first tries whole blocks, in full and with their matmuls kept. Those trials correct the estimates
of all the other recipes, and it goes on with whichever promises the shortest step. Where the blocks
are not scanned, some may take a recipe that fits and the others a faster one that does not.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from nnxprof.processing.base.tables import Floats
from nnxprof.processing.planning.remat_recipes import (
    Part,
    Recipe,
    applied,
    as_patterns,
    policies_for,
    recipes_for,
    worth,
)

_Plan = TypeVar("_Plan")
Choice = tuple[Recipe, ...]  # One for each block.

_COMPILATIONS = 7
_FOR_MIXES = 2  # The last compilations are kept for mixes of two recipes.
_GAIN = 0.003  # Of the step or the memory. Less is not worth a compilation, or more remat.
# The estimates for an untried recipe are made optimistic by these, in bytes and in time.
_MAY_FREE, _MAY_COST = 1.15, 0.03
_LEAST_COST = 0.5  # A recipe costs at least this part of its estimate, whatever the trials took.


class Trial(NamedTuple, Generic[_Plan]):
    plan: _Plan
    excess_bytes: float  # Above 0 if it does not fit.
    ms: float


class _Point(NamedTuple):
    choice: Choice
    excess_bytes: float
    ms: float


def fastest_fitting(
    as_written: Trial[_Plan],
    blocks: Sequence[Part],
    plan_with: Callable[[Mapping[str, str]], Trial[_Plan]],
    most_plans: int,
) -> Trial[_Plan]:
    """Return the fastest trial that fits, or else the smallest. Two plans are always allowed."""
    trials: dict[Choice, Trial[_Plan]] = {((),) * len(blocks): as_written}

    def attempt(choice: Choice) -> bool:
        pairs = (x for each in zip(choice, blocks, strict=True) for x in applied(*each))
        trials[choice] = plan_with(as_patterns({x.path: policy for x, policy in pairs}, blocks))
        return trials[choice].excess_bytes <= 0

    if as_written.excess_bytes <= 0 or not blocks:
        return as_written
    whole: Recipe = (("", "full"),)
    parts = recipes_for(blocks)
    if not attempt((whole,) * len(blocks)):
        # Remat inside remat lowers the peak within a block's own backward pass.
        if parts := [x for x in parts if all(policy == "full" for _, policy in x)]:
            attempt((whole + max(parts, key=len),) * len(blocks))
        return best(list(trials.values()))
    for policy in policies_for(blocks):
        attempt(((("", policy),),) * len(blocks))
    while (left := min(_COMPILATIONS, most_plans + 1) - len(trials)) > 0:
        tried = [_Point(choice, x.excess_bytes, x.ms) for choice, x in trials.items()]
        untried = [x for recipe in parts if (x := (recipe,) * len(blocks)) not in trials]
        guessed = _guessed(untried if left > _FOR_MIXES or len(blocks) < 2 else [], tried, blocks)
        to_beat = min(x.ms for x in tried if x.excess_bytes <= 0) * (1 - _GAIN)
        hopes = [x for x in _hopes(tried, guessed, blocks) if x[0] < to_beat and x[1] not in trials]
        if not hopes:
            break
        attempt(min(hopes, key=lambda hope: hope[0])[1])
    return best(list(trials.values()))


def best(trials: Sequence[Trial[_Plan]]) -> Trial[_Plan]:
    """Return the best trial. Among nearly equal trials the first wins, as it is the simplest."""
    if fitting := [x for x in trials if x.excess_bytes <= 0]:
        return next(x for x in fitting if x.ms <= min(x.ms for x in fitting) * (1 + _GAIN))
    least = min(x.excess_bytes for x in trials)
    return next(x for x in trials if x.excess_bytes <= least * (1 + _GAIN))


def _worth(choice: Choice, blocks: Sequence[Part]) -> Floats:
    return np.asarray(np.sum([worth(*x) for x in zip(choice, blocks, strict=True)], axis=0), float)


def _guessed(
    untried: Sequence[Choice], tried: Sequence[_Point], blocks: Sequence[Part]
) -> list[_Point]:
    """Estimate the untried choices, with each term scaled so that it agrees with the trials."""
    start, known = tried[0], np.array([_worth(x.choice, blocks) for x in tried])

    def scaled(terms: Floats, expected: list[int], measured: list[float]) -> Floats:
        errors = np.array(measured) - terms @ expected
        return np.asarray(expected + np.linalg.lstsq(terms, errors, rcond=0.02)[0], float)

    frees = scaled(known[:, :2], [1, -1], [start.excess_bytes - x.excess_bytes for x in tried])
    # Times count from the fastest plan that fits. A plan that does not is no guide to them,
    # as a TPU's compiler then recomputes arrays by itself.
    fitting = [row for row, x in enumerate(tried) if x.excess_bytes <= 0]
    base = min(fitting, key=lambda row: tried[row].ms)
    times = [tried[row].ms - tried[base].ms for row in fitting]
    costs = scaled(known[fitting, 2:] - known[base, 2:], [1, 1, 1], times).clip(_LEAST_COST)
    return [
        _Point(
            choice,
            start.excess_bytes - _MAY_FREE * float(max(terms[:2] @ frees, terms[0] - terms[1])),
            (tried[base].ms + float((terms[2:] - known[base, 2:]) @ costs)) * (1 - _MAY_COST),
        )
        for choice, terms in ((x, _worth(x, blocks)) for x in untried)
        if not any(x.excess_bytes > 0 and _has_all(x.choice, choice) for x in tried)
        or len(blocks) > 1
    ]


def _has_all(larger: Choice, choice: Choice) -> bool:
    """Whether `larger` recomputes all that `choice` does, so that `choice` cannot need less."""
    return all(
        any(own in ("", name) and strength in ("full", policy) for own, strength in theirs)
        for theirs, recipe in zip(larger, choice, strict=True)
        for name, policy in recipe
    )


def _hopes(
    tried: Sequence[_Point], guessed: Sequence[_Point], blocks: Sequence[Part]
) -> Iterator[tuple[float, Choice]]:
    """Yield each step time that may be reached within the memory, and the next trial towards it."""
    for point in guessed:
        if point.excess_bytes <= 0:
            yield point.ms, point.choice
    for point in [*tried, *guessed] if len(blocks) > 1 else ():
        for other in tried:
            large, small = sorted((point, other), key=lambda x: -x.excess_bytes)
            if small.excess_bytes <= 0 < large.excess_bytes:
                ms, mixed = _mix(large, small, blocks)
                yield ms, mixed if point in tried else point.choice


def _mix(large: _Point, small: _Point, blocks: Sequence[Part]) -> tuple[float, Choice]:
    """Give the fewest blocks `small`'s recipe that make `large` fit, cheapest per byte first."""
    changes = np.array(
        [
            np.subtract(worth(new, block), worth(old, block))
            for old, new, block in zip(large.choice, small.choice, blocks, strict=True)
        ]
    )
    differs = np.array([a != b for a, b in zip(large.choice, small.choice, strict=True)])
    freed = np.maximum(changes[:, 0] - changes[:, 1], 1) * differs
    cost = np.maximum(changes[:, 2:].sum(axis=1), 1e-9) * differs
    needed = freed.sum() * large.excess_bytes / (large.excess_bytes - small.excess_bytes)
    # Rounding keeps equal layers in their order. Early ones hold their activations longest.
    price = np.round(np.log2(np.where(differs, cost / np.maximum(freed, 1), 1)))
    order = np.argsort(price, kind="stable")
    taken = set(order[: int(np.searchsorted(freed[order].cumsum(), needed)) + 1].tolist())
    share = cost[list(taken)].sum() / cost.sum()
    mixed = tuple((small if n in taken else large).choice[n] for n in range(len(blocks)))
    return large.ms + share * (small.ms - large.ms), mixed
