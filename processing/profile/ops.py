"""The time and FLOPs of single ops."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnxprof.processing.paths import PHASES, Phase
from nnxprof.processing.profile.model import OP_KINDS, Profile
from nnxprof.processing.profile.modules import is_estimate
from nnxprof.processing.profile.selection import EVERYTHING, Selection, on_selected_devices
from nnxprof.processing.profile.tree import in_subtree
from nnxprof.processing.tables import Numbering, total


@dataclass(frozen=True)
class OpStats:
    """An op's part in one module and phase, over all steps."""

    name: str
    opcode: str
    op_name: str
    source: str | None
    program: int
    path: str
    phase: Phase
    kind: str
    ms: float
    op_ms: float
    fraction: float  # Of the whole op.
    executions: float
    flops: int | None
    estimated: bool
    estimated_flops: bool
    # For an op that only starts its work, such as a TPU's copy: until that was done, and its rate.
    in_flight_ms: float | None
    bytes_per_s: float | None


class OpTotals(NamedTuple):
    ms: float
    op_ms: float
    exposed_ms: float
    executions: float
    in_flight_ms: float | None


def op_totals(profile: Profile, selection: Selection) -> dict[tuple[int, str], OpTotals]:
    """Each whole op that ran on the selected devices, by its program and name."""
    times = profile.op_times.take(on_selected_devices(profile, selection, profile.op_times.device))
    names = Numbering[tuple[int, str]]()
    name = np.array([names[op.program, op.name] for op in profile.ops], np.int64)[times.op]
    columns = (
        times.ms,
        times.op_ms,
        times.exposed_ms,
        times.executions,
        times.flight_ms,
        times.flights,
    )
    sums = zip(*(total(name, values, len(names)).tolist() for values in columns), strict=True)
    return {
        key: OpTotals(ms, op_ms, exposed, count, flight_ms / flights * count if flights else None)
        for key, (ms, op_ms, exposed, count, flight_ms, flights) in zip(
            names.all, sums, strict=True
        )
        if count and selection.program in (None, key[0])
    }


def op_stats(
    profile: Profile, path: str | None = None, selection: Selection = EVERYTHING
) -> list[OpStats]:
    """The ops of a module and its children, slowest first. `selection.step` does not apply."""
    times = profile.op_times.take(on_selected_devices(profile, selection, profile.op_times.device))
    ms, op_ms, executions, flight_ms, flights = (
        total(times.op, values, len(profile.ops)).tolist()
        for values in (times.ms, times.op_ms, times.executions, times.flight_ms, times.flights)
    )
    shares = profile.shares
    keep = in_subtree(profile, path, shares.module) & np.isin(shares.op, times.op)
    if selection.phase is not None:
        keep &= shares.phase == PHASES.index(selection.phase)
    unlisted = ("precision", "unskipped")
    columns = [
        x.tolist() for name, x in shares.take(keep).columns().items() if name not in unlisted
    ]
    rows = [
        OpStats(
            name=profile.ops[op].name,
            opcode=profile.ops[op].opcode,
            op_name=profile.ops[op].op_name,
            source=profile.ops[op].source,
            program=profile.ops[op].program,
            path=profile.modules[module].path,
            phase=PHASES[phase],
            kind=OP_KINDS[kind],
            ms=ms[op] * fraction,
            op_ms=op_ms[op] * fraction,
            fraction=fraction,
            executions=executions[op],
            flops=None if uncounted and not flops else round(flops * executions[op]),
            estimated=estimated,
            estimated_flops=is_estimate(guess, flops),
            # A trace may have the flights of only some devices.
            in_flight_ms=flight_ms[op] / flights[op] * executions[op] * fraction
            if flights[op]
            else None,
            bytes_per_s=moved / fraction * flights[op] / flight_ms[op] * 1e3
            if moved and flight_ms[op]
            else None,
        )
        for op, module, phase, kind, fraction, flops, moved, estimated, guess, uncounted in zip(
            *columns, strict=True
        )
        if selection.program in (None, profile.ops[op].program)
    ]
    return sorted(rows, key=lambda row: -row.ms)
