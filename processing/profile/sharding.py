"""How each module's weights are sharded, and what it communicates."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnxprof.processing.base.paths import Phase
from nnxprof.processing.hardware.links import sent_per_byte
from nnxprof.processing.profile.model import CollectiveRow, WeightRow
from nnxprof.processing.profile.ops import OpTotals, op_totals
from nnxprof.processing.profile.programs import programs_that_ran
from nnxprof.processing.profile.selected import Selected, once


@dataclass(frozen=True)
class Collective:
    """One module's part of one collective. Counts and times are totals over steps and devices."""

    path: str
    phase: Phase
    kind: str  # Such as "all-reduce".
    axes: list[str] | None  # The mesh axes that it runs along.
    group_size: int | None
    bytes: int  # The larger of operand and result, for one execution on one device.
    count: int
    ms: float  # From its start to its end.
    exposed_ms: float  # The time with no computation beside it on its device.
    bus_bytes_per_s: float | None  # As NCCL's tests define it.
    source: str | None


class Traffic(NamedTuple):
    """The sum of some collectives."""

    bytes: int
    ms: float
    exposed_ms: float


@once
def collectives(selected: Selected) -> list[Collective]:
    """Return the collectives that ran, those with the most exposed time first."""
    profile = selected.profile
    if not any(program.collectives for program in profile.programs):
        return []
    totals = op_totals(selected)
    rows = [
        _collective(row, ran)
        for number, program in enumerate(profile.programs)
        for row in program.collectives
        if selected.selection.phase in (None, row.phase)
        if (ran := [totals[number, op] for op in row.ops if (number, op) in totals])
    ]
    return sorted(rows, key=lambda row: -row.exposed_ms)


def traffic(rows: Sequence[Collective]) -> Traffic:
    moved = sum(row.bytes * row.count for row in rows)
    return Traffic(moved, sum(row.ms for row in rows), sum(row.exposed_ms for row in rows))


def by_axes(rows: Sequence[Collective]) -> dict[str | None, list[Collective]]:
    """Group by axes, such as "data, tp", or None if unknown. The most exposed group is first."""
    groups: dict[str | None, list[Collective]] = defaultdict(list)
    for row in rows:
        groups[", ".join(row.axes) if row.axes else None].append(row)
    return dict(sorted(groups.items(), key=lambda item: -traffic(item[1]).exposed_ms))


def _collective(row: CollectiveRow, ran: list[OpTotals]) -> Collective:
    count, size = round(ran[0].executions), row.group_size
    ms = max(ran[0].in_flight_ms or 0, sum(op.op_ms for op in ran)) * row.fraction
    factor = sent_per_byte(row.kind, size)
    return Collective(
        path=row.path,
        phase=row.phase,
        kind=row.kind,
        axes=None if row.axes is None else list(row.axes),
        group_size=size,
        bytes=row.bytes,
        count=count,
        ms=ms,
        exposed_ms=sum(op.exposed_ms for op in ran) * row.fraction,
        bus_bytes_per_s=row.bytes * count * factor / ms * 1e3 if factor and ms else None,
        source=row.source,
    )


@dataclass(frozen=True)
class Weight:
    """A parameter. Unknown is `None`, and so is `spec` in a program for one device."""

    name: str
    shape: str  # Of the whole array: "f32[8,64]".
    spec: str | None  # "P(None, 'tp')"
    shard_bytes: int | None  # On one device.

    @classmethod
    def of(cls, row: WeightRow) -> "Weight":
        return cls(
            row.name, row.shape, None if row.axes is None else spec_text(row.axes), row.shard_bytes
        )


def selected_mesh(selected: Selected) -> Mapping[str, int] | None:
    """Return the mesh of the heaviest program that has one."""
    return next((x.mesh for x in programs_that_ran(selected).values() if x.mesh), None)


def weights_by_module(selected: Selected) -> dict[str, list[WeightRow]]:
    """Return each module's weights, each sharded as in the heaviest program that takes it."""
    found: dict[tuple[str, str], WeightRow] = {}
    for program in programs_that_ran(selected).values():
        for row in program.weights:
            found.setdefault((row.path, row.name), row)
    modules = defaultdict(list)
    for row in found.values():
        modules[row.path].append(row)
    return modules


def spec_text(axes: Sequence[Sequence[str]]) -> str:
    entries = (repr(names[0] if len(names) == 1 else tuple(names) or None) for names in axes)
    return f"P({', '.join(entries)})"
