"""A program's collectives, each divided among the modules whose arrays it moves."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnxprof.processing.attribution.frames import source_line
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.profile.model import CollectiveRow
from nnxprof.processing.program.model import Op
from nnxprof.processing.program.opcodes import (
    STARTED,
    collective_kind,
    is_collective,
    parts_inside,
    started_by,
    wraps,
)


class Exchange(NamedTuple):
    """One collective, whatever ops XLA wrapped it in."""

    ops: list[Op]  # The one that starts it, then those that wait for it.
    core: Op  # The instruction that has its operands and its groups of devices.
    kind: str


def exchanges(ran: Iterable[Op]) -> Iterator[Exchange]:
    """Group the ops of `ran`, which are in the program's order, into whole collectives."""
    halves: dict[Hashable, list[tuple[Op, Op]]] = defaultdict(list)
    for op in filter(is_collective, ran):
        start = started_by(op)
        parts = parts_inside(start) if wraps(start) else [start]
        # A TPU repeats the instruction in the fusions that start and end it.
        is_repeated = start.name.startswith("async-collective")
        for core in (part for part in parts if part.opcode in STARTED):
            key = core.attributes.get("channel_id", core) if is_repeated else core
            halves[key].append((op, core))
    for pairs in halves.values():
        first, core = pairs[0]
        kind = (collective_kind(core.opcode) or "").removeprefix("ragged-")
        parts = parts_inside(first) if first.opcode == "fusion" else []
        if kind == "all-reduce" and any(part.opcode == "dynamic-slice" for part in parts):
            kind = "reduce-scatter"  # As a TPU writes one.
        yield Exchange([op for op, _ in pairs], core, kind)


def collectives_of(
    ran: Sequence[Op], attributor: OpAttributor, mesh: Mapping[str, int]
) -> Iterator[CollectiveRow]:
    """Yield a row for each owner of each collective in `ran`, the traced ops in program order."""
    for ops, core, kind in exchanges(ran):
        axes, size = _span(core, mesh)
        sizes = bytes_by_owner(core, attributor, size)
        names, source = [op.name for op in ops], source_line(core) or source_line(ops[0])
        for (path, phase, *_), moved in sizes.items():
            fraction = moved / sizes.total()
            yield CollectiveRow(names, path, phase, kind, axes, size, moved, fraction, source)


def bytes_by_owner(core: Op, attributor: OpAttributor, group_size: int | None) -> Counter[Owner]:
    """Sum by owner the bytes of each operand, or of its result if that is larger."""
    sizes = [sum(shape.bytes for shape in operand.shapes) for operand in core.operands]
    if core.opcode.startswith("all-gather"):
        results = [shape.bytes for shape in core.shapes[-len(sizes) :]]
        sizes = results if len(results) == len(sizes) else [x * (group_size or 1) for x in sizes]
    elif core.opcode != "all-to-all" and len(attributor.operand_owners(core)) < 2:
        sizes = sizes[:1]  # The others are offsets and the like.
    owners = attributor.operand_owners(core)
    moved: Counter[Owner] = Counter()
    for position, size in enumerate(sizes):
        owner = owners[min(position, len(owners) - 1)] if owners else None
        moved[Owner(*(owner or attributor.owner(core))[:2])] += size
    return +moved


def _span(core: Op, mesh: Mapping[str, int]) -> tuple[list[str] | None, int | None]:
    """The mesh axes along which the devices of a group differ, and the group's size."""
    devices = math.prod(mesh.values())
    pairs = core.attributes.get("source_target_pairs")
    groups = core.attributes.get("replica_groups")
    members = pairs or groups or ([tuple(range(devices))] if mesh else [])
    size = None if pairs or not members else len(members[0])
    ids = [number for group in members for number in group]
    if not mesh or not ids or not 0 <= min(ids) <= max(ids) < devices:
        return None, size
    differs = np.zeros(len(mesh), bool)
    for group in filter(None, members):
        differs |= np.ptp(np.unravel_index(group, tuple(mesh.values())), axis=1) > 0
    axes = [name for name, varies in zip(mesh, differs, strict=True) if varies]
    return axes, size or math.prod(mesh[name] for name in axes)
