"""The time and work of single ops, and of the loops that they run in."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import PHASES, Phase
from nnxprof.processing.base.tables import Floats, Frozen, Numbering, distinct, median, total
from nnxprof.processing.profile.model import OpKind, Shares
from nnxprof.processing.profile.selected import Selected, once
from nnxprof.processing.profile.tree import in_subtree
from nnxprof.processing.profile.work import has_floors, is_estimate


@dataclass(frozen=True)
class WholeOp:
    """One op, with totals over the selected steps and devices. Unknown is `None`."""

    row: int  # Its row in `Profile.ops`.
    name: str
    program: int
    kind: OpKind
    phase: Phase
    source: str | None
    paths: list[str]  # Its modules, the one with most of it first.
    ms: float
    executions: float
    floor_ms: float | None
    flops: int | None
    bytes: int | None
    flops_per_s: float | None
    bytes_per_s: float | None
    in_flight_ms: float | None  # For an op that only starts its work, the time until it was done.
    registers: int | None
    occupancy: float | None


class OpStats(Frozen, frozen=True):
    """An op's part in one module."""

    whole: WholeOp
    path: str
    ms: float
    op_ms: float
    flops: int | None
    estimated: bool
    estimated_flops: bool
    in_flight_ms: float | None

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def program(self) -> int:
        return self.whole.program


OP_SORTS: dict[str, Callable[[WholeOp], float | None]] = {
    "total": lambda op: op.ms,
    "self": lambda op: op.ms,
    "floor": lambda op: op.floor_ms,
    "flops": lambda op: op.flops,
    "flops/s": lambda op: op.flops_per_s,
    "bytes/s": lambda op: op.bytes_per_s,
}


class OpTotals(NamedTuple):
    """Columns of `OpTimes`, for one op."""

    ms: float
    op_ms: float
    exposed_ms: float
    executions: float
    flight_ms: float
    flights: float

    @property
    def in_flight_ms(self) -> float | None:
        """The time in flight, scaled to all executions, as some devices' may be unrecorded."""
        return self.flight_ms / self.flights * self.executions if self.flights else None


@once
def _sums(selected: Selected) -> Floats:
    """A row for each field of `OpTotals`, with a column for each op."""
    times, count = selected.op_times, len(selected.profile.ops)
    return np.array([total(times.op, getattr(times, x), count) for x in OpTotals._fields])


@once
def op_totals(selected: Selected) -> dict[tuple[int, str], OpTotals]:
    """Each whole op that ran, in any phase, by its program and name."""
    names = Numbering[tuple[int, str]]()
    name = np.array([names[op.program, op.name] for op in selected.profile.ops], np.int64)
    columns = (total(name, column, len(names)).tolist() for column in _sums(selected))
    totals = map(OpTotals._make, zip(*columns, strict=True))
    return {key: x for key, x in zip(names.all, totals, strict=True) if x.executions}


@once
def whole_op_ms(selected: Selected) -> dict[int, dict[str, float]]:
    """Return each whole op's time, by program and name."""
    found: dict[int, dict[str, float]] = defaultdict(dict)
    for (program, name), totals in op_totals(selected).items():
        found[program][name] = totals.ms
    return found


@once
def ops_by_row(selected: Selected) -> dict[int, WholeOp]:
    """Return the ops that ran, in any phase, by their rows in `Profile.ops`."""
    profile, shares = selected.profile, selected.profile.shares
    count, floors = len(profile.ops), has_floors(selected)
    columns = (
        shares.flops,
        shares.bytes,
        shares.floor_ms,
        shares.uncounted,
        shares.is_in_background,
    )
    work = np.array([total(shares.op, x, count) for x in columns]).T.tolist()
    paths: dict[int, list[str]] = defaultdict(list)
    phases = dict(zip(shares.op.tolist(), shares.phase.tolist(), strict=True))
    order = np.argsort(-shares.fraction, kind="stable")
    for op, module in zip(shares.op[order].tolist(), shares.module[order].tolist(), strict=True):
        paths[op].append(profile.modules[module].path)
    totals, found = _sums(selected).T.tolist(), {}
    for number in distinct(selected.op_times.op).tolist():
        row, x = profile.ops[number], OpTotals._make(totals[number])
        flops, moved, floor, uncounted, is_in_background = work[number]
        has_flops = flops > 0 or not uncounted
        # What goes on beside other ops has its rate over its whole flight, if the trace has that.
        moving_ms = x.in_flight_ms if is_in_background or x.flights else x.ms
        found[number] = WholeOp(
            number,
            row.name,
            row.program,
            row.kind,
            PHASES[phases[number]],
            row.source,
            list(dict.fromkeys(paths[number])),
            x.ms,
            x.executions,
            floor * x.executions if floors and row.opcode and not is_in_background else None,
            round(flops * x.executions) if has_flops else None,
            round(moved * x.executions) if row.opcode else None,
            flops * x.executions / x.ms * 1e3 if flops and x.ms else None,
            moved * x.executions / moving_ms * 1e3 if moved and moving_ms else None,
            x.in_flight_ms,
            *(row.use or (None, None)),
        )
    return found


def what_it_computes(op: WholeOp, selected: Selected) -> str | None:
    """Say in words what `op` computes. This opens its program, and is None if that is missing."""
    assert selected.files, "only a capture's files have the instructions"
    return selected.files.describe(selected.profile.ops[op.row], op.phase)


def _shares_within(selected: Selected, path: str | None) -> Shares:
    profile, shares = selected.profile, selected.profile.shares
    ran = np.bincount(selected.op_times.op, minlength=len(profile.ops)) > 0
    keep = in_subtree(profile, path, shares.module) & ran[shares.op]
    if selected.selection.phase is not None:
        keep &= shares.phase == PHASES.index(selected.selection.phase)
    return shares.take(keep)


def whole_ops(selected: Selected, path: str | None = None, sort: str = "total") -> list[WholeOp]:
    """Return the ops that a module or its children have a part in, largest first."""
    if sort not in OP_SORTS:
        raise NnxprofError(f"Ops cannot be sorted by {sort!r}. Choose {', '.join(OP_SORTS)}.")
    rows, figure = ops_by_row(selected), OP_SORTS[sort]
    ops = [rows[number] for number in distinct(_shares_within(selected, path).op).tolist()]
    return sorted(ops, key=lambda op: 1 if (value := figure(op)) is None else -value)


def op_stats(selected: Selected, path: str | None = None) -> list[OpStats]:
    """The parts of ops that a module and its children have, slowest first."""
    shares, wholes = _shares_within(selected, path), ops_by_row(selected)
    names = ("op", "module", "fraction", "flops", "estimated", "estimated_flops", "uncounted")
    columns = [getattr(shares, name).tolist() for name in names]
    op_ms = _sums(selected)[OpTotals._fields.index("op_ms")].tolist()
    rows = [
        OpStats(
            whole,
            selected.profile.modules[module].path,
            whole.ms * fraction,
            op_ms[op] * fraction,
            None if uncounted and not flops else round(flops * whole.executions),
            estimated,
            is_estimate(guess, flops),
            whole.in_flight_ms and whole.in_flight_ms * fraction,
        )
        for op, module, fraction, flops, estimated, guess, uncounted in zip(*columns, strict=True)
        for whole in [wholes[op]]
    ]
    return sorted(rows, key=lambda row: -row.ms)


@dataclass(frozen=True)
class Loop:
    """A `while_loop`, `fori_loop` or `scan`. Unknown is `None`."""

    path: str
    program: str
    iterations: int | None  # Over the selected steps and devices.
    ms_per_iteration: float | None  # The busy time of one iteration.
    function: str | None  # The function that contains the loop.
    source: str | None  # "sampler.py:41"


@once
def loops(selected: Selected) -> list[Loop]:
    """Return the loops that ran, longest first."""
    profile = selected.profile
    if not any(program.loops for program in profile.programs):
        return []
    totals, found = op_totals(selected), []
    for number, program in enumerate(profile.programs):
        for row in program.loops:
            ran = {op: totals[number, op] for op in row.inside if (number, op) in totals}
            counts = [ran[op].executions for op in row.markers if op in ran]
            if not counts and row.trips is not None and ran:  # It ran as one kernel.
                counts = [next(iter(ran.values())).executions * row.trips]
            count = round(median(counts)) if counts else None
            if ms := sum(op.ms for op in ran.values()):
                each = ms / count if count else None
                loop = Loop(row.path, program.name, count, each, row.function, row.source)
                found.append((ms, loop))
    return [loop for _, loop in sorted(found, key=lambda pair: -pair[0])]


def long_loop(selected: Selected, least_share: float) -> Loop | None:
    """Return the loop that takes over `least_share` of the busy time, as a sampler's loop does."""
    least_ms = least_share * float(selected.runs.busy_ms.sum())
    found = (
        x for x in loops(selected) if (x.iterations or 0) * (x.ms_per_iteration or 0) > least_ms
    )
    return next(found, None)
