"""An op's owners, how far they can be trusted, and its one phase."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.base.paths import OUTSIDE, PHASES, UNATTRIBUTED, Phase
from nnxprof.processing.program.model import Op

NO_MODULE = Owner(OUTSIDE, "other")
NOWHERE = Owner(UNATTRIBUTED, "other")
_SUMMED = ("fraction", "flops", "bytes", "estimated_flops", "recompute_flops")


class Evidence(Enum):
    """The kinds of evidence for an op's owner, best first."""

    PARTS = "the names of the instructions inside it"
    NAME = "its own name"
    DATAFLOW = "what makes or needs the arrays of a collective, or of a scan's stack"
    WEIGHT = "the weight that it reads or updates"
    LAUNCH = "the un-jitted module that launched it"
    EVENT = "the name on its event"
    NEIGHBOUR = "the nearest named op that it feeds, or else that feeds it"
    CALLER = "the loop or call around it"
    NONE = "nothing"


_READ = (Evidence.PARTS, Evidence.NAME, Evidence.DATAFLOW)  # The others are inferred.


class Share(NamedTuple):
    """One owner's part of an op. `flops` and `bytes` are for one execution."""

    owner: Owner
    evidence: Evidence
    fraction: float = 1.0
    flops: float = 0
    bytes: float = 0
    estimated: bool = False  # Split by cost or inferred, rather than read from a name.
    complete: bool = True  # If false, `flops` is only a lower bound.
    estimated_flops: float = 0  # The part of `flops` that no name gave this owner.
    recompute_flops: float = 0

    def times(self, part: float) -> "Share":
        return self._replace(**{name: getattr(self, name) * part for name in _SUMMED})


class Found(NamedTuple):
    weights: Mapping[Owner, float]
    evidence: Evidence
    is_certain: bool = True  # False if the name may stand for other owners too.
    has_backward_matmul: bool = False  # Among the instructions inside it.

    @property
    def heaviest(self) -> Owner:
        if len(self.weights) == 1:
            return next(iter(self.weights))
        return max(self.weights, key=self.weights.__getitem__)

    @property
    def is_estimate(self) -> bool:
        if self.evidence in _READ:
            return len(self.weights) > 1 or not self.is_certain
        return len(self.weights) > 1 or self.heaviest not in (NOWHERE, NO_MODULE)


def equally(owners: Sequence[Owner], evidence: Evidence) -> Found | None:
    return Found(dict.fromkeys(owners, 1.0), evidence) if owners else None


def sum_by_owner(parts: Mapping[Op, Found], amount: Callable[[Op], float]) -> dict[Owner, float]:
    sums: dict[Owner, float] = defaultdict(float)
    for part, found in parts.items():
        if value := amount(part):
            whole = sum(found.weights.values())
            for owner, weight in found.weights.items():
                sums[owner] += value * (weight / whole)
    return sums


def fractions(weights: Mapping[Owner, float]) -> dict[Owner, float]:
    if len(weights) == 1 and any(weights.values()):
        return dict.fromkeys(weights, 1.0)
    whole = sum(weights.values())
    return {owner: weight / whole for owner, weight in weights.items()}


def phase_of(found: Found) -> Phase:
    """An op has one phase, which is when it runs.

    XLA copies cheap forward instructions into a backward kernel, so that their results need not be
    kept. They keep their forward names, but the kernel cannot run before its cotangent exists.
    """
    weights: Counter[Phase] = Counter()
    for owner, weight in found.weights.items():
        weights[owner.phase] += weight  # type: ignore[assignment]
    if found.evidence is Evidence.NAME:  # XLA merged equal instructions, and the first one stays.
        return min(weights, key=PHASES.index)
    heaviest = max(weights, key=weights.__getitem__)
    # An update may take in the last casts and sums of its gradient.
    if heaviest == "optimizer" and not found.has_backward_matmul:
        return heaviest
    late: tuple[Phase, ...] = ("backward", "recompute", "forward")
    return next((phase for phase in late if phase in weights), heaviest)


def in_one_phase(shares: tuple[Share, ...], found: Found) -> tuple[Share, ...]:
    """Give all shares the op's phase, and merge the shares of each module into one."""
    if len(shares) == 1:
        return shares
    phase, by_path = phase_of(found), dict[str, Share]()
    for share in shares:
        if known := by_path.get(share.owner.path):
            sums = {name: getattr(known, name) + getattr(share, name) for name in _SUMMED}
            by_path[share.owner.path] = known._replace(**sums)
        else:
            by_path[share.owner.path] = share._replace(owner=share.owner._replace(phase=phase))
    if len(by_path) == 1 and found.is_certain and found.evidence is Evidence.PARTS:
        return tuple(share._replace(fraction=1.0, estimated=False) for share in by_path.values())
    return tuple(by_path.values())
