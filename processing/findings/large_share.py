"""`recompute`, `collectives`, `transfers`, `slow-optimizer`: much time is not the model's own."""

from collections import defaultdict
from collections.abc import Iterator

from nnxprof.processing.base.paths import OPTIMIZER, PHASES, TRANSFERS
from nnxprof.processing.base.tables import total
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import Check, Finding, Unclaimed, holder
from nnxprof.processing.profile.model import COLLECTIVE, TRANSFER
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import Collective, by_axes, collectives, traffic
from nnxprof.processing.profile.summary import summary

_LARGE = 0.15  # Of the busy time. Rematerialising everything takes about a quarter.
_SLOW_UPDATE = 0.4
_LEAST_UPDATE_MS = 2
_NAMED = 3
_WORDS = {
    "recompute": (
        "Recomputation",
        "If memory allows, rematerialise fewer layers, or keep matmul results with "
        "`policy=jax.checkpoint_policies.dots_saveable`.",
    ),
    "collectives": (
        "Communication between devices",
        "`nnxprof report --collectives` lists them: look for one that you did not intend.",
    ),
    "transfers": (
        "Copying to and from the device",
        "Keep arrays on the device between steps, send inputs in a narrower dtype, and "
        "`jax.device_put` the next batch while this one runs.",
    ),
    "slow-optimizer": (
        "The optimizer",
        "Accumulate gradients, shard its state, or keep less of that, as Adafactor does.",
    ),
}


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """A plan that does not fit gets no advice that costs memory."""
    profile, times = selected.profile, selected.times
    busy_ms = selected.per_step(summary(selected).busy_ms)
    has_room, least_ms = not profile.plan or profile.plan.fits, _LARGE * busy_ms
    kinds = {
        "collectives": (times.kind == COLLECTIVE, least_ms),
        "transfers": (times.kind == TRANSFER, least_ms),
    }
    if has_room:
        kinds["recompute"] = times.phase == PHASES.index("recompute"), least_ms
    if selected.has_phase("backward"):  # Otherwise this is not the whole step.
        updating = (times.phase == PHASES.index("optimizer")) & (times.kind != COLLECTIVE)
        kinds["slow-optimizer"] = updating, max(_SLOW_UPDATE * busy_ms, _LEAST_UPDATE_MS)
    for code, (rows, least_ms) in kinds.items():
        if (ms := selected.per_step(float(times.ms[rows].sum()))) <= least_ms:
            continue
        own = total(times.module[rows], times.ms[rows], len(profile.modules))
        path = OPTIMIZER if code == "slow-optimizer" else holder(profile, own)
        where = f", mostly in {path}" if path not in (None, TRANSFERS, OPTIMIZER) else ""
        if code == "collectives" and (known := collectives(selected)):
            where = _most_exposed(known, selected)
        subject, advice = _WORDS[code]
        if has_room and code in ("collectives", "slow-optimizer"):
            advice += " With a larger batch on each device, it would be less of the step."
        share = f"{ms / busy_ms:.0%} of the busy time ({duration(ms)} a step)"
        yield Finding(code, f"{subject} takes {share}{where}. {advice}", ms, path)


def _most_exposed(rows: list[Collective], selected: Selected) -> str:
    axes, along = next(iter(by_axes(rows).items()))
    exposed: dict[str, float] = defaultdict(float)
    for row in along:
        exposed[row.path] += row.exposed_ms
    modules = ", ".join(sorted(exposed, key=lambda path: -exposed[path])[:_NAMED])
    ms = selected.per_step(traffic(rows).exposed_ms)
    most = f"most along {axes}" if axes else "most"
    return f", and {duration(ms)} of it is exposed: {most} in {modules}"


CHECK = Check(tuple(_WORDS), _find)
