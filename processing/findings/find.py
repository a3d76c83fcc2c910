"""Runs every check. They run in every report, so each is a few passes over small tables."""

from nnxprof.processing.findings import (
    both_branches,
    cache_copies,
    communication,
    does_not_fit,
    donation,
    extra_flops,
    host_waits,
    laggard,
    large_logits,
    large_share,
    launch_bound_loop,
    recompilation,
    recompute,
    replicated_weights,
    resharding,
    slow_compile,
    slow_op,
    slow_sibling,
    stacked_activations,
    unfused_attention,
    weight_casts,
    wide_matmuls,
)
from nnxprof.processing.findings.check import EVIDENCE as EVIDENCE, Finding, Unclaimed
from nnxprof.processing.profile.selected import Selected, once
from nnxprof.processing.profile.steps import mean_step

# An op's time goes to the first check that claims it. Cures that remove work come before cures that
# speed it up, and each cure comes before any cure that depends on it.
CHECKS = (
    does_not_fit.CHECK,
    laggard.CHECK,
    resharding.CHECK,
    replicated_weights.CHECK,
    communication.CHECK,
    both_branches.CHECK,
    large_logits.CHECK,
    cache_copies.CHECK,
    donation.CHECK,
    launch_bound_loop.CHECK,
    weight_casts.CHECK,
    wide_matmuls.CHECK,
    unfused_attention.CHECK,
    stacked_activations.CHECK,
    extra_flops.CHECK,
    slow_op.CHECK,
    slow_sibling.CHECK,
    recompute.CHECK,
    large_share.CHECK,
    slow_compile.CHECK,
    host_waits.CHECK,
    recompilation.CHECK,
)
_MOST = 8  # Findings in one report.
_LEAST_SHARE = 0.02  # Of the step.


def findings(selected: Selected) -> list[Finding]:
    """Return `does-not-fit` first, then by stake. A selection of a step or phase is ignored."""
    return list(_found(selected.where(step=None, phase=None).in_steps))


@once
def _found(selected: Selected) -> list[Finding]:
    if not (step := mean_step(selected)) or not step.busy_ms:
        return []
    unclaimed = Unclaimed(selected)
    found = [
        finding
        for check in CHECKS
        for finding in check.find(selected, unclaimed)
        if finding.at_stake_ms >= _LEAST_SHARE * step.wall_ms or not check.is_about_time
    ]
    return sorted(found, key=lambda x: (x.code != "does-not-fit", -x.at_stake_ms))[:_MOST]
