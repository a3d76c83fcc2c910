"""The time and FLOPs of single ops."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from nnxprof.processing.paths import PHASES, Phase
from nnxprof.processing.profile.model import OP_KINDS, Profile
from nnxprof.processing.profile.modules import is_estimate
from nnxprof.processing.profile.selection import EVERYTHING, Selection, on_selected_devices
from nnxprof.processing.profile.tree import in_subtree
from nnxprof.processing.tables import Bools, Floats, Numbering, total


@dataclass(frozen=True)
class OpStats:
    """An op's part in one module and phase."""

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
    names = Numbering[tuple[int, str]]()
    name = np.array([names[op.program, op.name] for op in profile.ops], np.int64)
    columns = (total(name, column, len(names)).tolist() for column in _sums(profile, selection))
    return {
        key: OpTotals(x.ms, x.op_ms, x.exposed_ms, x.executions, x.in_flight_ms)
        for key, x in zip(names.all, map(_Sums._make, zip(*columns, strict=True)), strict=True)
        if x.executions and selection.program in (None, key[0])
    }


class _Sums(NamedTuple):
    """Columns of `OpTimes`, for one op."""

    ms: float
    op_ms: float
    exposed_ms: float
    executions: float
    flight_ms: float
    flights: float

    @property
    def in_flight_ms(self) -> float | None:
        """A trace may have the flights of only some devices."""
        return self.flight_ms / self.flights * self.executions if self.flights else None


def _sums(profile: Profile, selection: Selection, ops: Bools | None = None) -> Floats:
    """A row for each of `_Sums`, with a column for each op. `ops` may narrow them."""
    times = profile.op_times
    keep = on_selected_devices(profile, selection, times.device)
    times = times.take(keep if ops is None else keep & ops[times.op])
    return np.array([total(times.op, getattr(times, x), len(profile.ops)) for x in _Sums._fields])


def op_stats(
    profile: Profile, path: str | None = None, selection: Selection = EVERYTHING
) -> list[OpStats]:
    """The ops of a module and its children, slowest first, in the steps of `Profile.op_step`."""
    times, shares = profile.op_times, profile.shares
    ran = np.zeros(len(profile.ops), bool)
    ran[times.op[on_selected_devices(profile, selection, times.device)]] = True
    keep = in_subtree(profile, path, shares.module) & ran[shares.op]
    if selection.phase is not None:
        keep &= shares.phase == PHASES.index(selection.phase)
    shares = shares.take(keep)
    wanted = np.bincount(shares.op, minlength=len(profile.ops)) > 0
    sums = map(_Sums._make, _sums(profile, selection, wanted)[:, shares.op].T.tolist())
    unlisted = ("precision", "unskipped")
    columns = [x.tolist() for name, x in shares.columns().items() if name not in unlisted]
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
            ms=x.ms * fraction,
            op_ms=x.op_ms * fraction,
            fraction=fraction,
            executions=x.executions,
            flops=None if uncounted and not flops else round(flops * x.executions),
            estimated=estimated,
            estimated_flops=is_estimate(guess, flops),
            in_flight_ms=x.in_flight_ms and x.in_flight_ms * fraction,
            bytes_per_s=moved / fraction * x.flights / x.flight_ms * 1e3
            if moved and x.flight_ms
            else None,
        )
        for x, op, module, phase, kind, fraction, flops, moved, estimated, guess, uncounted in zip(
            sums, *columns, strict=True
        )
        if selection.program in (None, profile.ops[op].program)
    ]
    return sorted(rows, key=lambda row: -row.ms)


def whole_op_ms(profile: Profile, selection: Selection) -> dict[int, dict[str, float]]:
    """By program and name, on the selected devices. The last answer is kept for each profile."""
    devices = replace(EVERYTHING, host=selection.host, device=selection.device)
    known, found = _last_op_ms.get(profile, (None, {}))
    if known != devices:
        found = defaultdict(dict)
        for (program, name), totals in op_totals(profile, devices).items():
            found[program][name] = totals.ms
        _last_op_ms[profile] = devices, found
    return found


_last_op_ms: WeakKeyDictionary[Profile, tuple[Selection, dict[int, dict[str, float]]]] = (
    WeakKeyDictionary()
)
