"""Finds a large share of time in work that is not the model's own."""

from collections.abc import Iterator
from typing import Literal

from nnxprof.processing.findings.model import LargeShare
from nnxprof.processing.paths import PHASES
from nnxprof.processing.profile.model import COLLECTIVE, TRANSFER, Profile
from nnxprof.processing.profile.selection import Selection, select_times
from nnxprof.processing.profile.summary import Summary
from nnxprof.processing.profile.tree import with_descendants
from nnxprof.processing.tables import Bools, Floats, total

_LARGE = 0.15  # Of the busy time. Rematerialising everything takes about a quarter.
_MOST = 0.6


def large_shares(profile: Profile, selection: Selection, whole: Summary) -> Iterator[LargeShare]:
    times = select_times(profile, selection)
    kinds: dict[Literal["recompute", "collectives", "transfers"], Bools] = {
        "recompute": times.phase == PHASES.index("recompute"),
        "collectives": times.kind == COLLECTIVE,
        "transfers": times.kind == TRANSFER,
    }
    for kind, rows in kinds.items():
        ms = float(times.ms[rows].sum())
        if ms > _LARGE * whole.busy_ms:
            own = total(times.module[rows], times.ms[rows], len(profile.modules))
            yield LargeShare(whole.per_step(ms), kind, ms / whole.busy_ms, holder(profile, own))


def holder(profile: Profile, own: Floats) -> str | None:
    """The deepest row that, with its children, holds most of what each row holds in `own`."""
    own = own.clip(0)
    rows = (with_descendants(profile.modules, own) > _MOST * own.sum()).nonzero()[0]
    return profile.modules[rows[-1]].path if len(rows) else None
