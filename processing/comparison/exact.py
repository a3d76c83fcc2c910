"""Verdicts where a side is a plan. That has no noise, so a change need only be large enough."""

from collections.abc import Sequence

import numpy as np

from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.base.tables import Floats
from nnxprof.processing.comparison.judgement import Judgement, Verdicts, verdicts_of
from nnxprof.processing.comparison.samples import Samples
from nnxprof.processing.profile.model import ModuleNode
from nnxprof.processing.profile.tree import with_descendants

# Of a module's time, and of the busy time.
_BETWEEN_PLANS = (0.01, 0.001)
_AGAINST_A_RUN = (0.1, 0.01)  # The time model is no closer than this.


def judge_exactly(
    before: Samples, after: Samples, tree: Sequence[ModuleNode], *, both_predicted: bool
) -> Judgement:
    least_change, least_share = _BETWEEN_PLANS if both_predicted else _AGAINST_A_RUN

    def by_phase(samples: Samples) -> Floats:
        ms = np.zeros((len(tree), len(PHASES)))
        ms[samples.module, samples.phase] = samples.ms.mean(axis=1)
        return ms

    def verdicts(old: Floats, new: Floats) -> Verdicts:
        least = np.maximum(least_ms, least_change * np.minimum(old, new))
        return verdicts_of(old, new, np.abs(new - old) > least)

    old, new = by_phase(before), by_phase(after)
    least_ms = float(max(old.sum(), new.sum())) * min(least_share, 0.5 / max(len(tree), 1))
    steps = (
        np.array([ms.sum(), 0]) + samples.idle_ms.mean()
        for ms, samples in ((old, before), (new, after))
    )
    return Judgement(
        totals=verdicts(*(with_descendants(tree, ms.sum(axis=1)) for ms in (old, new))),
        reworked=np.zeros(len(tree), bool),
        own_ms=(new - old).sum(axis=1),
        phase_ms=with_descendants(tree, new - old),
        step=verdicts(*steps),
        machine=None,
        disturbances=[0, 0],
        least_ms=least_ms,
    )
