"""Finds who holds the memory of a plan that does not fit, and the fewest cures for that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

from nnxprof.processing.base.paths import PHASES, parts_of, pattern_of
from nnxprof.processing.findings.model import Cure, TooLarge
from nnxprof.processing.profile.model import Plan
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import mean_step

_NAMED = 3
_LEAST = 0.01  # Of the memory, for a cure to be worth naming.
_REMAT_FREES = 0.85  # Of the activations. Each layer's input stays, and one layer's insides.
_BATCHES: dict[Cure, float] = {"half-batch": 1 / 2, "quarter-batch": 1 / 4, "eighth-batch": 1 / 8}
_ONE_OF: list[set[Cure]] = [set(_BATCHES), {"shard-optimizer", "shard-weights"}]


def too_large(selected: Selected) -> Iterator[TooLarge]:
    """The whole step is at stake."""
    profile, step = selected.profile, mean_step(selected)
    if step and profile.plan and not profile.plan.fits:
        (program,) = profile.programs
        held: Counter[str] = Counter()
        for path, size in (program.peak_bytes or {}).items():
            held[pattern_of("/".join(parts_of(path)[:3]))] += size
        largest = tuple(held.most_common(_NAMED))
        has_remat = bool((selected.times.phase == PHASES.index("recompute")).any())
        cures, left = _fewest_cures(profile.plan, program.undonated_bytes or 0, has_remat=has_remat)
        yield TooLarge(step.wall_ms, profile.plan, largest, cures, left)


def _fewest_cures(plan: Plan, undonated: int, *, has_remat: bool) -> tuple[dict[Cure, int], int]:
    """What each frees, and what is needed then. If no set is enough, the one that frees most."""
    # Those that change the training least come first.
    cures: list[Cure] = ["donate", "shard-optimizer", "shard-weights"]
    cures += [] if has_remat else ["remat"]
    cures += ["half-batch", "quarter-batch", "eighth-batch", "narrow-weights"]
    cures = [x for x in cures if _savings([x], plan, undonated)[x] > _LEAST * plan.needed_bytes]
    best: dict[Cure, int] = {}
    for chosen in (x for size in range(1, len(cures) + 1) for x in combinations(cures, size)):
        if all(len(group.intersection(chosen)) < 2 for group in _ONE_OF):
            savings = _savings(chosen, plan, undonated)
            best = max(best, savings, key=lambda each: sum(each.values()))
            if plan.needed_bytes - sum(best.values()) <= plan.usable_bytes:
                break
    return best, plan.needed_bytes - sum(best.values())


def _savings(cures: Sequence[Cure], plan: Plan, undonated: int) -> dict[Cure, int]:
    """Each works on what those before it have left."""
    kinds, batch, saved = plan.kinds, float(plan.batch_bytes), dict[Cure, float]()
    state = sum(kinds.get(kind, 0) for kind in ("parameters", "optimizer_state")) or 1
    # State that is held twice shrinks twice.
    copies = 1 if "donate" in cures else 1 + min(undonated / state, 1)
    weights = float(plan.float32_bytes)
    for cure in cures:
        if cure == "donate":
            saved[cure] = undonated
        elif cure == "shard-optimizer":
            saved[cure] = plan.unsharded["optimizer_state"] * copies
        elif cure == "shard-weights":
            own = plan.unsharded["parameters"]
            both = (own + plan.unsharded["optimizer_state"]) * copies + plan.unsharded["gradients"]
            saved[cure] = both if own else 0
            weights *= 1 - own / (kinds.get("parameters") or 1)
        elif cure == "remat":
            saved[cure] = _REMAT_FREES * kinds.get("activations", 0)
            batch -= saved[cure]
        elif cure == "narrow-weights":
            saved[cure] = weights / 2 * copies
        else:
            saved[cure] = batch * (1 - _BATCHES[cure])
    return {cure: int(size) for cure, size in saved.items()}
