"""`transfers` and `slow-optimizer`: much of the time is not the model's own work."""

import math
from collections.abc import Iterator

from nnxprof.processing.base.paths import OPTIMIZER, PHASES, TRANSFERS
from nnxprof.processing.base.tables import total
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import Check, Finding, Unclaimed, holder
from nnxprof.processing.profile.model import COLLECTIVE, TRANSFER
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import selected_mesh, weights_by_module

_TRANSFERS = 0.15  # Of the busy time.
_SLOW_UPDATE = 0.4
_LEAST_UPDATE_MS = 2


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    profile, times = selected.profile, selected.times
    busy_ms = unclaimed.busy_ms

    def share(ms: float) -> str:
        return f"takes {ms / busy_ms:.0%} of the busy time ({duration(ms)} a step)"

    own = total(times.module, times.ms * (times.kind == TRANSFER), len(profile.modules))
    if (ms := selected.per_step(float(own.sum()))) > _TRANSFERS * busy_ms:
        path = holder(profile, own)
        where = f", mostly in {path}" if path not in (None, TRANSFERS) else ""
        message = (
            f"Copying to and from the device {share(ms)}{where}. Keep arrays on the device between "
            "steps, send inputs in a narrower dtype, and `jax.device_put` the next batch while "
            "this one runs."
        )
        rows = profile.shares.op[profile.shares.kind == TRANSFER].tolist()
        yield Finding("transfers", message, unclaimed.claim_parts(dict.fromkeys(rows, 1)), path)
    updating = (times.phase == PHASES.index("optimizer")) & (times.kind != COLLECTIVE)
    ms = selected.per_step(float(times.ms[updating].sum()))
    # Without a backward pass, this is not the whole step.
    if ms > max(_SLOW_UPDATE * busy_ms, _LEAST_UPDATE_MS) and selected.has_phase("backward"):
        cure = "An update after twice as many examples halves its cost, but changes the training."
        splits = [x.axes for rows in weights_by_module(selected).values() for x in rows]
        devices = math.prod((selected_mesh(selected) or {}).values())
        if devices > 1 and splits and not any(x is None or any(x) for x in splits):
            cure = (
                "Every device repeats the whole update. Shard each weight and its optimizer state "
                "along the batch's axis, and hold the activations to the batch's sharding."
            )
        message = f"The optimizer {share(ms)}. {cure}"
        ms = unclaimed.claim(unclaimed.of_the_update(), 0.5)
        yield Finding("slow-optimizer", message, ms, OPTIMIZER)


CHECK = Check(("transfers", "slow-optimizer"), _find)
