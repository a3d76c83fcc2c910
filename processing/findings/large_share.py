"""`transfers` and `slow-optimizer`: much of the time is not the model's own work."""

from collections.abc import Iterator

from nnxprof.processing.base.paths import OPTIMIZER, PHASES, TRANSFERS
from nnxprof.processing.base.tables import total
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import Check, Finding, Unclaimed, holder
from nnxprof.processing.profile.model import COLLECTIVE, TRANSFER
from nnxprof.processing.profile.selected import Selected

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
        message = (
            f"The optimizer {share(ms)}. Shard its state, if there are several devices. An update "
            "after twice as many examples would halve its cost, and so would an optimizer with "
            "less state, such as Adafactor. Both change the training."
        )
        ops = [
            x for x in unclaimed.ops.values() if x.phase == "optimizer" and x.kind != "collective"
        ]
        yield Finding("slow-optimizer", message, unclaimed.claim(ops, 0.5), OPTIMIZER)


CHECK = Check(("transfers", "slow-optimizer"), _find)
