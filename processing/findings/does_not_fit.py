"""`does-not-fit`: who holds the memory of a plan that is too large, and the fewest cures."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from nnxprof.processing.base.paths import parts_of, pattern_of
from nnxprof.processing.base.units import size
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed
from nnxprof.processing.findings.donation import undonated_bytes
from nnxprof.processing.profile.model import Plan
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import mean_step
from nnxprof.processing.program.model import Shape

_NAMED = 3
_LEAST = 0.01  # Of the memory, for a cure to be worth naming.
_REMAT_FREES = 0.85  # Of the activations. Each layer's input stays, and one layer's insides.
_BATCHES = {"half-batch": 1 / 2, "quarter-batch": 1 / 4, "eighth-batch": 1 / 8}
_ONE_OF = [set(_BATCHES), {"shard-optimizer", "shard-weights"}]
_BY_BATCH, _MAYBE_BY_BATCH = ("activations", "inputs", "kv_cache"), ("temporaries", "outputs")
# Those that change the training least come first.
_CURES = {
    "donate": "donate the state with `donate_argnums`",
    "shard-optimizer": "shard the optimizer state over all devices",
    "shard-weights": "shard the weights and their optimizer state over all devices",
    "remat": 'use remat, which `add_remat="auto"` chooses',
    "half-batch": "use half the batch",
    "quarter-batch": "use a quarter of the batch",
    "eighth-batch": "use an eighth of the batch",
    "narrow-weights": "keep the weights in bfloat16",
}


class _Memory(NamedTuple):
    """Bytes on one device."""

    kinds: dict[str, int]
    unsharded: dict[str, int]  # By kind, what sharding it over all devices would free.
    batch_bytes: int  # What grows with the batch.
    float32_bytes: int  # Of its parameters.


@Evidence
def _memory(ran: Ran) -> _Memory | None:
    if not (record := ran.opened.plan):
        return None
    from nnxprof.processing.hardware.targets import find_target  # Only a plan needs it.

    buffers = ran.opened.peak.buffers if ran.opened.peak else ()
    # Under `nnx.jit`, a weight's buffer goes by its module and not by its argument.
    whole_bytes = dict(record.argument_bytes) | {
        f"{x.module}.{x.name}": record.argument_bytes.get(name or "", 0)
        for name, x in ran.opened.attributor.weight_by_argument.items()
    }
    kinds, unsharded, devices = Counter[str](), Counter[str](), find_target(record.target).devices
    for buffer in buffers:
        kinds[buffer.kind] += buffer.bytes
        if whole := whole_bytes.get(buffer.op or ""):
            unsharded[buffer.kind] += max(buffer.bytes - whole // devices, 0)
    replicated = unsharded["parameters"] / (kinds["parameters"] or 1)
    unsharded["gradients"] = int(kinds["gradients"] * replicated)
    weights = [x for x in buffers if x.kind == "parameters"]
    matrices = {_matrix(x.shape) for x in weights}
    return _Memory(
        dict(kinds),
        {x: unsharded[x] for x in ("parameters", "gradients", "optimizer_state")},
        batch_bytes=sum(
            x.bytes
            for x in buffers
            if x.kind in _BY_BATCH
            or (x.kind in _MAYBE_BY_BATCH and _matrix(x.shape) not in matrices)
        ),
        float32_bytes=sum(x.bytes for x in weights if (x.shape or "").startswith("f32")),
    )


def _matrix(text: str | None) -> tuple[int, ...]:
    """What an array of this shape has in common with its casts and transposes."""
    shape = Shape.parse(text or "")
    return tuple(sorted(shape.dims[-2:])) if shape else ()


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """The whole step is at stake."""
    plan, step = selected.profile.plan, mean_step(selected)
    if not step or not plan or plan.fits:
        return
    (program,) = selected.profile.programs
    memory = _memory.of(program) or _Memory({}, Counter(), 0, 0)
    modules = Counter[str]()
    for path, held in (program.peak_bytes or {}).items():
        modules[pattern_of("/".join(parts_of(path)[:3]))] += held
    by_module = ", ".join(f"{path} {size(x)}" for path, x in modules.most_common(_NAMED) if x)
    kinds = Counter(memory.kinds).most_common(4)
    by_kind = ", ".join(f"{kind.replace('_', ' ')} {size(x)}" for kind, x in kinds if x)
    excess = "The compiler refuses it, as its code and constants take what little is left."
    if plan.headroom_bytes < 0:
        excess = f"It needs {size(-plan.headroom_bytes)} more than a device has for it."
    cures = [x for x in _CURES if x != "remat" or not selected.has_phase("recompute")]
    savings = _fewest_cures(cures, plan, memory, undonated_bytes.of(program) or 0)
    message = f"{excess} By kind: {by_kind}. By module: {by_module}. {_advice(plan, savings)}"
    yield Finding("does-not-fit", message, step.wall_ms)


def _advice(plan: Plan, savings: dict[str, int]) -> str:
    cures = "; ".join(f"{_CURES[x]} (about {size(freed)} less)" for x, freed in savings.items())
    left_bytes = plan.needed_bytes - sum(savings.values())
    if cures and left_bytes <= plan.usable_bytes:
        return f"To fit, {cures}."
    times = max(math.ceil(left_bytes / max(plan.usable_bytes, 1)), 2)
    more = f"shard it over at least {times * plan.devices:,} devices, or use larger ones"
    return f"It would help to {cures}. Beyond that, {more}." if cures else f"To fit, {more}."


def _fewest_cures(cures: list[str], plan: Plan, memory: _Memory, undonated: int) -> dict[str, int]:
    """The bytes that each chosen cure frees. If no set is enough, the one that frees most."""
    cures = [x for x in cures if _savings([x], memory, undonated)[x] > _LEAST * plan.needed_bytes]
    best: dict[str, int] = {}
    for chosen in (x for count in range(len(cures)) for x in combinations(cures, count + 1)):
        if all(len(group.intersection(chosen)) < 2 for group in _ONE_OF):
            savings = _savings(chosen, memory, undonated)
            best = max(best, savings, key=lambda each: sum(each.values()))
            if plan.needed_bytes - sum(best.values()) <= plan.usable_bytes:
                break
    return best


def _savings(cures: Sequence[str], memory: _Memory, undonated: int) -> dict[str, int]:
    """Each works on what those before it have left."""
    kinds, batch, saved = memory.kinds, float(memory.batch_bytes), dict[str, float]()
    state = sum(kinds.get(kind, 0) for kind in ("parameters", "optimizer_state")) or 1
    # State that is held twice shrinks twice.
    copies = 1 if "donate" in cures else 1 + min(undonated / state, 1)
    weights = float(memory.float32_bytes)
    for cure in cures:
        if cure == "donate":
            saved[cure] = undonated
        elif cure == "shard-optimizer":
            saved[cure] = memory.unsharded["optimizer_state"] * copies
        elif cure == "shard-weights":
            own, state = memory.unsharded["parameters"], memory.unsharded["optimizer_state"]
            both = (own + state) * copies + memory.unsharded["gradients"]
            saved[cure] = both if own else 0
            weights *= 1 - own / (kinds.get("parameters") or 1)
        elif cure == "remat":
            saved[cure] = _REMAT_FREES * kinds.get("activations", 0)
            batch -= saved[cure]
        elif cure == "narrow-weights":
            saved[cure] = weights / 2 * copies
        else:
            saved[cure] = batch * (1 - _BATCHES[cure])
    return {cure: int(freed) for cure, freed in saved.items()}


CHECK = Check(("does-not-fit",), _find)
