"""Finds a large share of time in work that is not the model's own."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from nnxprof.processing.base.paths import OPTIMIZER, PHASES
from nnxprof.processing.base.tables import Bools, Floats, total
from nnxprof.processing.findings.model import LargeShare
from nnxprof.processing.profile.communication import by_axes, collectives, traffic
from nnxprof.processing.profile.model import COLLECTIVE, TRANSFER, Profile
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.profile.tree import with_descendants

_LARGE = 0.15  # Of the busy time. Rematerialising everything takes about a quarter.
_SLOW_UPDATE = 0.4
_LEAST_UPDATE_MS = 2
_MOST = 0.6
_NAMED = 3


def large_shares(selected: Selected) -> Iterator[LargeShare]:
    profile, times, busy_ms = selected.profile, selected.times, summary(selected).busy_ms
    kinds: dict[Literal["recompute", "collectives", "transfers"], Bools] = {
        "recompute": times.phase == PHASES.index("recompute"),
        "collectives": times.kind == COLLECTIVE,
        "transfers": times.kind == TRANSFER,
    }
    for kind, rows in kinds.items():
        ms = float(times.ms[rows].sum())
        if ms > _LARGE * busy_ms:
            own = total(times.module[rows], times.ms[rows], len(profile.modules))
            found = LargeShare(selected.per_step(ms), kind, ms / busy_ms, holder(profile, own))
            yield _with_axes(found, selected) if kind == "collectives" else found
    updating = (times.phase == PHASES.index("optimizer")) & (times.kind != COLLECTIVE)
    ms = float(times.ms[updating].sum())
    is_whole_step = bool((times.phase == PHASES.index("backward")).any())
    if is_whole_step and ms > _SLOW_UPDATE * busy_ms and selected.per_step(ms) > _LEAST_UPDATE_MS:
        yield LargeShare(selected.per_step(ms), "slow-optimizer", ms / busy_ms, OPTIMIZER)


def _with_axes(found: LargeShare, selected: Selected) -> LargeShare:
    rows = collectives(selected)
    if not rows:
        return found
    axes, along = next(iter(by_axes(rows).items()))
    exposed: dict[str, float] = defaultdict(float)
    for row in along:
        exposed[row.path] += row.exposed_ms
    modules = tuple(sorted(exposed, key=lambda path: -exposed[path])[:_NAMED])
    exposed_ms = selected.per_step(traffic(rows).exposed_ms)
    return found._replace(axes=axes, modules=modules, exposed_ms=exposed_ms)


def holder(profile: Profile, own: Floats) -> str | None:
    """The deepest row that, with its children, holds most of what each row holds in `own`."""
    own = own.clip(0)
    rows = (with_descendants(profile.modules, own) > _MOST * own.sum()).nonzero()[0]
    return profile.modules[rows[-1]].path if len(rows) else None
