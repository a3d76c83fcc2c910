"""Finds, among the programs stored in a trace, the one that some events ran."""

import re
from collections.abc import Collection, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nnxprof.processing.xplane.space import Plane, Space
from nnxprof.processing.xplane.wire import signed

_NAME_AND_ID = re.compile(r"(.*)\((-?\d{1,20})\)", re.DOTALL)
_OUR_ROOT_SCOPE = re.compile(rb"[/(](\^[^/\[]{1,200})?\[[A-Za-z_%]")


@dataclass(frozen=True, eq=False)
class Stored:
    name: str
    id: int
    _plane: Plane
    _entry: Any

    @cached_property
    def hlo_proto(self) -> bytes:
        stats = self._plane.values(self._entry.stats)
        value = stats.get("Hlo Proto", stats.get("HLO Proto"))
        return value if isinstance(value, bytes) else b""

    @cached_property
    def has_our_scopes(self) -> bool:
        return bool(_OUR_ROOT_SCOPE.search(self.hlo_proto))


def stored_programs(space: Space) -> dict[int, Stored]:
    """By the id in their names. No other id in the file is the one that events use."""
    return {
        name_and_id[1]: Stored(*name_and_id, plane, entry)
        for plane in space.named("/host:metadata")
        for name, entry in zip(plane.names, plane.metadata, strict=False)
        if (name_and_id := split_name(name))
    }


def choose(
    namesakes: list[Stored], event_id: int, ops: Collection[str], taken: Set[int], stale_ids: bool
) -> Stored | None:
    """Which of the programs with the events' name they ran. `taken` has the ids of all events.

    A program from the persistent compilation cache is stored under a new id, while its events keep
    the one it had in the process that compiled it, which may now be another program's.
    `stale_ids` says that our capture ran with that cache on.
    """
    if len(namesakes) == 1 and namesakes[0].id == event_id:
        return namesakes[0]
    names = [op.encode() for op in ops]

    def fit(each: Stored) -> tuple[int, bool, bool, bool, int]:
        return (
            sum(name in each.hlo_proto for name in names),
            each.id == event_id or each.id not in taken,
            # A function that was warm before our capture is also stored without scopes, unused.
            stale_ids and each.has_our_scopes,
            each.id == event_id,
            each.id,
        )

    best = max(namesakes, key=fit, default=None)
    return best if best and (best.id == event_id or fit(best)[:2] == (len(names), True)) else None


def split_name(text: str) -> tuple[str, int] | None:
    """The two parts of `jit_f(12)`."""
    match = _NAME_AND_ID.fullmatch(text)
    return (match[1], signed(int(match[2]))) if match else None
