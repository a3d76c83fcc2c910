"""Statistics for timings, which have outliers, few samples, and a machine whose speed drifts.

Matrices have a row for each thing timed and a column for each step.
"""

import math
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.tables import Bools, Floats
from nnxprof.processing.comparison.model import LEAST_STEPS

# The quantiles between which steps count towards a typical time. A disturbance only ever makes an
# op slower, so its quicker steps are the most reliable.
QUICKER, MIDDLE = (0.05, 0.3), (0.2, 0.8)

_LEAST_CONTROLS = 3
_PRIOR_STEPS = 4  # The other rows' variance is given the weight of this many steps.
_SPREAD_FREEDOM = 8  # The noise between captures is itself only an estimate.
_MAD_TO_SIGMA = 1.4826


class Estimate(NamedTuple):
    """Typical times. Summing both parts over some rows gives the estimate of those rows' sum."""

    ms: Floats
    errors: Floats  # By step. A row's squares add up to the variance of its `ms`.

    def scaled(self, factor: Floats) -> "Estimate":
        return Estimate(self.ms * factor, self.errors * factor[:, None])


class Difference(NamedTuple):
    """The difference between the logarithms of two times."""

    size: Floats
    variance: Floats
    freedom: float


def estimate(ms: Floats, band: tuple[float, float] = QUICKER) -> Estimate:
    """Trimmed means. As in Yuen's test, their variance comes from the winsorised steps."""
    kept = np.sort(ms)[:, _counted(ms.shape[1], band)]
    capped, count = ms.clip(kept[:, :1], kept[:, -1:]), kept.shape[1]
    errors = (capped - capped.mean(axis=1, keepdims=True)) / math.sqrt(count * (count - 1))
    return Estimate(kept.mean(axis=1), errors)


def _counted(steps: int, band: tuple[float, float]) -> slice:
    return slice(int(band[0] * steps), max(steps - int((1 - band[1]) * steps + 1e-9), LEAST_STEPS))


def common_factor(ms: Floats, reference: Floats) -> Floats | None:
    """For each column, return a weighted median of `ms / reference`, or None with too few rows."""
    if len(ms) < _LEAST_CONTROLS:
        return None
    ratios = ms / reference[:, None]
    # Long times are more exact, but the few largest modules must not pass for the machine.
    weights = np.sqrt(reference.clip(max=np.median(reference)))
    order = np.argsort(ratios, axis=0)
    middle = (np.cumsum(weights[order], axis=0) >= weights.sum() / 2).argmax(axis=0)
    columns = np.arange(ms.shape[1])
    factor = ratios[order[middle, columns], columns]
    return np.where(factor > 0, factor, 1.0)


def scatter(ratios: Floats) -> float:
    """Estimate the standard deviation of the ratios' logarithms, in a way that ignores outliers."""
    if len(ratios) < 2 * _LEAST_CONTROLS:
        return 0
    return _MAD_TO_SIGMA * float(np.median(np.abs(np.log(ratios / np.median(ratios)))))


def disturbance(ms: Floats) -> float:
    """The logarithm of how much longer the rows take in most steps than in their quicker ones."""
    typical = estimate(ms).ms.sum()
    return math.log(max(float(np.median(ms.sum(axis=0)) / typical), 1)) if typical else 0


def difference(
    before: Estimate, after: Estimate, floor_ms: Floats | float, peers: Bools | None = None
) -> Difference:
    """Compare two estimates. `floor_ms` is added to both, which damps the ratios of tiny times.

    A few steps can agree by chance, so each row's variance is drawn towards that of `peers`.
    """
    variances, freedoms = [], []
    for ms, errors in (before, after):
        counted = _counted(errors.shape[1], QUICKER)
        freedom = counted.stop - counted.start - 1
        variance = (errors**2).sum(axis=1) / (ms + floor_ms) ** 2
        if peers is not None and peers.sum() >= _LEAST_CONTROLS:
            usual = np.median(variance[peers])
            variance = (freedom * variance + _PRIOR_STEPS * usual) / (freedom + _PRIOR_STEPS)
            freedom += _PRIOR_STEPS
        variances.append(variance)
        freedoms.append(freedom)
    # Welch's degrees of freedom, assuming that a step has the same variance on both sides.
    parts = [1 / (n + 1) for n in freedoms]
    both = sum(parts) ** 2 / sum(part**2 / n for part, n in zip(parts, freedoms, strict=True))
    size = np.log((after.ms + floor_ms) / (before.ms + floor_ms))
    return Difference(size, variances[0] + variances[1], both)


def beyond_noise(change: Difference, spread: Floats, risk: Floats | float) -> Bools:
    """Mark the rows whose difference would arise by chance with a probability below `risk`.

    `spread` is the standard deviation of the noise between captures, which steps do not show.
    """
    from scipy.special import stdtr

    variance = change.variance + spread**2
    freedom = variance**2 / (change.variance**2 / change.freedom + spread**4 / _SPREAD_FREEDOM)
    return np.asarray(2 * stdtr(freedom, -np.abs(change.size) / np.sqrt(variance)) < risk)
