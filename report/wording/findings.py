"""Findings in words: the evidence, the time at stake and what to try."""

from dataclasses import dataclass
from typing import Literal

from nnxprof.processing.base.paths import OPTIMIZER, TRANSFERS
from nnxprof.processing.base.units import duration, plural, size
from nnxprof.processing.findings.find import find
from nnxprof.processing.findings.model import (
    ExtraFlops,
    HostWait,
    HostWork,
    Laggard,
    LargeShare,
    NoDonation,
    Problem,
    Recompilation,
    ReplicatedWeight,
    Resharding,
    SlowCompilation,
    SlowOp,
    SlowSibling,
    TooLarge,
    UnfusedAttention,
    UnusableDonation,
    WeightCasts,
    WideDtype,
)
from nnxprof.processing.profile.selected import Selected
from nnxprof.report.wording import kernels
from nnxprof.report.wording.host import (
    recompilation_message,
    slow_compilation_message,
    wait_message,
)
from nnxprof.report.wording.plans import too_large_message

FindingCode = Literal[
    HostWork,
    "recompilation",
    "slow-compile",
    "slow-sibling",
    "recompute",
    "collectives",
    "transfers",
    "slow-device",
    "slow-host",
    "slow-optimizer",
    "replicated-weights",
    "resharding",
    "no-donation",
    "wide-dtype",
    "does-not-fit",
    "unusable-donation",
    "unfused-attention",
    "extra-flops",
    "weight-casts",
    "slow-op",
]

_SHARES = {
    "recompute": (
        "Recomputation",
        "If memory allows, rematerialise fewer layers, or keep matmul results with "
        "`policy=jax.checkpoint_policies.dots_saveable`.",
    ),
    "collectives": (
        "Communication between devices",
        "`nnxprof report --collectives` lists them: look for one that you did not intend.",
    ),
    "slow-optimizer": (
        "The optimizer",
        "Accumulate gradients, shard its state, or keep less of that, as Adafactor does.",
    ),
    "transfers": (
        "Copying to and from the device",
        "Keep arrays on the device between steps, send inputs in a narrower dtype, and "
        "`jax.device_put` the next batch while this one runs.",
    ),
}


@dataclass(frozen=True)
class Finding:
    """A problem that a capture shows. `code` is for programs, and never changes once released."""

    code: FindingCode
    message: str
    at_stake_ms: float  # The most that a cure would save, for one step on one device.
    path: str | None  # The module concerned, if there is one.


def findings(selected: Selected) -> list[Finding]:
    """Most time at stake first."""
    return [
        Finding(code, message, problem.at_stake_ms, path)
        for problem in find(selected)
        for code, message, path in [_describe(problem)]
    ]


def _describe(problem: Problem) -> tuple[FindingCode, str, str | None]:
    match problem:
        case TooLarge():
            return "does-not-fit", too_large_message(problem), None
        case HostWait():
            return problem.work, wait_message(problem), None
        case Recompilation():
            return "recompilation", recompilation_message(problem), None
        case SlowCompilation():
            return "slow-compile", slow_compilation_message(problem), None
        case SlowSibling():
            return "slow-sibling", _sibling(problem), problem.path
        case LargeShare():
            return problem.of, _share(problem), problem.path
        case Laggard():
            code: FindingCode = "slow-host" if problem.unit == "host" else "slow-device"
            return code, _laggard(problem), problem.path
        case ReplicatedWeight():
            return "replicated-weights", _replicated(problem), problem.path
        case Resharding():
            return "resharding", _resharding(problem), problem.path
        case NoDonation():
            return "no-donation", kernels.no_donation_message(problem), None
        case UnusableDonation():
            return "unusable-donation", kernels.unusable_message(problem), problem.array.path
        case UnfusedAttention():
            return "unfused-attention", kernels.attention_message(problem), problem.place.path
        case ExtraFlops():
            return "extra-flops", kernels.extra_flops_message(problem), problem.place.path
        case WeightCasts():
            return "weight-casts", kernels.casts_message(problem), problem.place.path
        case SlowOp():
            return "slow-op", kernels.slow_op_message(problem), problem.place.path
        case WideDtype():
            return "wide-dtype", _wide_dtype(problem), problem.path


def _sibling(found: SlowSibling) -> str:
    where = f", mostly in {found.inner_path}" if found.inner_path else ""
    if found.flops_ratio:
        advice = (
            f"It runs {found.flops_ratio:.1f}× their FLOPs: look for an option set on it alone."
        )
    else:
        advice = "Compare its ops and IR with theirs, for another dtype, sharding or code path."
    return (
        f"{found.path} takes {duration(found.ms)} a step where its {found.siblings:,} equal "
        f"siblings take {duration(found.usual_ms)} (+{duration(found.at_stake_ms)}){where}. "
        + advice
    )


def _share(found: LargeShare) -> str:
    subject, advice = _SHARES[found.of]
    if found.has_room and found.of in ("collectives", "slow-optimizer"):
        advice += " With a larger batch on each device, it would be less of the step."
    where = (
        f", mostly in {found.path}"
        if found.path and found.path not in (TRANSFERS, OPTIMIZER)
        else ""
    )
    if found.exposed_ms is not None:
        along = f" along {found.axes}" if found.axes else ""
        where = f", and {duration(found.exposed_ms)} of it is exposed: most{along} in " + ", ".join(
            found.modules
        )
    return (
        f"{subject} takes {found.share:.0%} of the busy time "
        f"({duration(found.at_stake_ms)} a step){where}. {advice}"
    )


def _laggard(found: Laggard) -> str:
    where = f", mostly in {found.path}" if found.path else ""
    return (
        f"{found.unit.capitalize()} {found.name} works for {duration(found.ms)} a step where the "
        f"others work for {duration(found.usual_ms)} (+{duration(found.at_stake_ms)}){where}. "
        "Check that data and work are sharded evenly, and that it is neither throttled nor shared."
    )


def _replicated(found: ReplicatedWeight) -> str:
    others = (
        f", and so {'is' if found.others == 1 else 'are'} {found.others:,} more"
        if found.others
        else ""
    )
    return (
        f"The {found.name} of {found.path} ({size(found.bytes)}) is whole on each of "
        f"{found.devices:,} devices{others}, while the other large weights are sharded. Give it a "
        "PartitionSpec like theirs, and its gradient and optimizer state will shrink with it."
    )


def _resharding(found: Resharding) -> str:
    along = f" along {found.axes}" if found.axes else ""
    source = f" ({found.source})" if found.source else ""
    return (
        f"{found.path} needs a resharding that the siblings of {found.layer} do not: {found.kind} "
        f"of {size(found.bytes)}{along}{source}, for {duration(found.at_stake_ms)} a step. Compare "
        "its weights' PartitionSpecs and its sharding constraints with theirs."
    )


def _wide_dtype(found: WideDtype) -> str:
    others = f" (with {plural(found.others, 'other layer')})" if found.others else ""
    return (
        f"{found.path}{others} multiplies in {found.dtype} where most layers use "
        f"{found.usual_dtype}, at half their rate or less on a GPU. Give it their `dtype=`, and "
        "check that nothing before it casts its input up."
    )
