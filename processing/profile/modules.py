"""A module's row, from which every table, chart and JSON takes its figures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypedDict, TypeVar

import numpy as np

from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.paths import PHASES, Phase, is_within, is_within_depth
from nnxprof.processing.profile.floor import Floors
from nnxprof.processing.profile.model import (
    COLLECTIVE,
    NO_PROGRAM,
    ModuleTimes,
    Profile,
    WeightRow,
)
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selection import EVERYTHING, Selection, select_runs, select_times
from nnxprof.processing.profile.series import time_matrix
from nnxprof.processing.profile.summary import Summary, summary
from nnxprof.processing.profile.tree import with_descendants
from nnxprof.processing.profile.weights import Weight, weights_by_module
from nnxprof.processing.profile.work import PeakRates, model_flops
from nnxprof.processing.tables import Floats, Ints, common, distinct, total


@dataclass(frozen=True)
class Module:
    """One row of a profile. docs/reports.md says what each figure means. Unknown is `None`.

    Times and FLOPs are totals over the steps and devices. All but `self_ms` include the children.
    """

    path: str
    class_name: str | None
    params: int | None
    total_ms: float
    self_ms: float
    phases: Mapping[Phase, float]
    estimated_ms: float
    collective_ms: float
    device_min_ms: float
    device_max_ms: float
    flops: int | None
    recompute_flops: int | None
    flops_complete: bool
    bytes_moved: int | None
    flops_per_s: float | None
    flops_per_byte: float | None
    utilization: float | None
    bound: Literal["compute", "memory"] | None
    peak_bytes: int | None
    calls: int | None
    repeats: int | None
    inputs: list[str] | None
    outputs: list[str] | None
    source: str | None
    model_flops: int | None = None
    model_flops_per_s: float | None = None
    model_utilization: float | None = None
    estimated_flops: int | None = None
    estimated_bytes: int | None = None
    bytes_per_s: float | None = None
    bandwidth_utilization: float | None = None
    weights: list[Weight] | None = None  # Its own.
    floor_ms: float | None = None


_Number = TypeVar("_Number", int, float)


class _Rates(TypedDict):
    flops_per_s: float | None
    flops_per_byte: float | None
    utilization: float | None
    bound: Literal["compute", "memory"] | None
    model_flops_per_s: float | None
    model_utilization: float | None
    bytes_per_s: float | None
    bandwidth_utilization: float | None


def module_stats(
    profile: Profile, selection: Selection = EVERYTHING, depth: int | None = None
) -> list[Module]:
    """The tree, depth first. A narrower selection leaves out the rows that have no op in it."""
    times, whole = select_times(profile, selection), summary(profile, selection)
    count = len(profile.modules)
    ms_by_phase, own = _own_sums(times, count)
    sums = {name: with_descendants(profile.modules, x).tolist() for name, x in own.items()}
    self_ms = own["ms"].tolist()
    phases = with_descendants(profile.modules, ms_by_phase).tolist()
    devices = distinct(select_runs(profile, selection).device)
    on_devices = with_descendants(profile.modules, _time_on(devices, times, count))
    least, most = on_devices.min(axis=1).tolist(), on_devices.max(axis=1).tolist()
    peaks = _peak_bytes(profile, selection)
    rates = PeakRates(
        profile, selection, [profile.devices[x] for x in devices.tolist()]
    ).by_module()
    written = model_flops(profile, selection).tolist()
    weights = weights_by_module(profile, selection)
    main = NO_PROGRAM if selection == EVERYTHING else main_program(profile, selection)
    records = {} if main == NO_PROGRAM else profile.programs[main].records
    floors = Floors(profile, selection).by_module()

    rows = []
    for row, module in enumerate(profile.modules):
        is_absent = not sums["present"][row] and selection != EVERYTHING
        if is_absent or not is_within_depth(module.path, depth):
            continue
        record, complete = records.get(module.path, module.record), not sums["uncounted"][row]
        ms, flops, moved = sums["ms"][row], sums["flops"][row], sums["bytes"][row]
        known = complete or flops > 0
        model = (
            round(written[row]) if (known or written[row]) and math.isfinite(written[row]) else None
        )
        rows.append(
            Module(
                path=module.path,
                class_name=record.class_name,
                params=record.params,
                total_ms=ms,
                self_ms=self_ms[row],
                phases={phase: t for phase, t in zip(PHASES, phases[row], strict=True) if t},
                estimated_ms=sums["estimated"][row],
                collective_ms=sums["collective"][row],
                device_min_ms=least[row],
                device_max_ms=most[row],
                flops=round(flops) if known else None,
                recompute_flops=round(sums["again"][row]) if known else None,
                flops_complete=complete,
                bytes_moved=round(moved) if moved or flops or not ms else None,
                **_rates(whole, rates[row], ms, flops if known else None, model, moved, complete),
                peak_bytes=peaks[row],
                calls=record.calls,
                repeats=record.repeats,
                inputs=None if record.inputs is None else list(record.inputs),
                outputs=None if record.outputs is None else list(record.outputs),
                source=record.source,
                weights=_weights(record, weights.get(module.path, [])),
                floor_ms=floors[row] if known else None,
                model_flops=model,
                estimated_flops=round(sums["estimated_flops"][row]) if known else None,
                estimated_bytes=round(sums["estimated_bytes"][row])
                if moved or flops or not ms
                else None,
            )
        )
    return rows


def _own_sums(times: ModuleTimes, count: int) -> tuple[Floats, dict[str, Floats]]:
    """For each of `count` modules without its children: its time by phase, and each figure."""
    place = times.module * np.intp(len(PHASES))
    place += times.phase

    def by_phase(values: Floats) -> Floats:
        return total(place, values, count * len(PHASES)).reshape(count, len(PHASES))

    ms, flops = by_phase(times.ms), by_phase(times.flops)
    collectives = np.flatnonzero(times.kind == COLLECTIVE)
    present = np.zeros(count)
    present[times.module] = 1
    return ms, {
        "present": present,
        "ms": ms.sum(axis=1),
        "estimated": by_phase(times.estimated_ms).sum(axis=1),
        "uncounted": by_phase(times.uncounted_ms).sum(axis=1),
        "collective": total(times.module[collectives], times.ms[collectives], count),
        "flops": flops.sum(axis=1),
        "again": flops[:, PHASES.index("recompute")],
        "bytes": by_phase(times.bytes).sum(axis=1),
        "estimated_flops": by_phase(times.estimated_flops).sum(axis=1),
        "estimated_bytes": by_phase(times.estimated_bytes).sum(axis=1),
    }


def _time_on(devices: Ints, times: ModuleTimes, count: int) -> Floats:
    """The self time of `count` modules (rows) on each of `devices`, which are in order."""
    if not len(devices):
        return np.zeros((count, 1))
    first, last = int(devices[0]), int(devices[-1])
    return time_matrix(times, times.device - first, last - first + 1, count)[:, devices - first]


def combined(members: Sequence[Module], whole: Summary) -> Module:
    """One row for all `members`, which are in the tree's order. It has the first one's path."""
    outer: list[Module] = []  # A member inside another is in that one's totals already.
    for row in members:
        if not outer or not is_within(row.path, outer[-1].path):
            outer.append(row)
    ms, complete = sum(row.total_ms for row in outer), all(row.flops_complete for row in outer)
    counted = [row for row in outer if row.flops is not None]
    flops = sum(row.flops or 0 for row in counted) if counted else None
    model = _sum([row.model_flops for row in outer])
    moved = sum(row.bytes_moved or 0 for row in outer)
    at_peak_ms = _sum(
        [row.utilization and row.utilization * row.total_ms for row in counted if row.flops]
    )
    peak = (
        flops / at_peak_ms * 1e3
        if flops and at_peak_ms
        else None
        if flops
        else whole.peak_flops_per_s
    )
    phases = {phase: sum(row.phases.get(phase, 0) for row in outer) for phase in PHASES}
    return replace(
        members[0],
        params=_sum([row.params for row in outer]),
        total_ms=ms,
        self_ms=sum(row.self_ms for row in members),
        phases={phase: t for phase, t in phases.items() if t},
        estimated_ms=sum(row.estimated_ms for row in outer),
        collective_ms=sum(row.collective_ms for row in outer),
        device_min_ms=sum(row.device_min_ms for row in outer),
        device_max_ms=sum(row.device_max_ms for row in outer),
        flops=flops,
        recompute_flops=sum(row.recompute_flops or 0 for row in counted) if counted else None,
        flops_complete=complete,
        bytes_moved=moved if moved or flops or not ms else None,
        **_rates(whole, peak, ms, flops, model, moved, complete),
        peak_bytes=_sum([row.peak_bytes for row in outer]),
        calls=_sum([row.calls for row in members]),
        repeats=None,
        floor_ms=_sum([row.floor_ms for row in outer]),
        weights=common([row.weights for row in members]),
        model_flops=model,
        estimated_flops=sum(row.estimated_flops or 0 for row in counted) if counted else None,
        estimated_bytes=sum(row.estimated_bytes or 0 for row in outer)
        if moved or flops or not ms
        else None,
        inputs=common([row.inputs for row in members]),
        outputs=common([row.outputs for row in members]),
        source=common([row.source for row in members]),
    )


def is_estimate(part: float | None, whole: float | None) -> bool:
    """Whether most of a time or a count is estimated, so that tables mark it."""
    return (part or 0) > (whole or 0) / 2


def _weights(record: ModuleRecord, found: Sequence[WeightRow]) -> list[Weight] | None:
    """None where a module may have some, and none was found among a program's arguments."""
    has_none = record.weights == () or record.params == 0
    return list(map(Weight.of, found)) if found or has_none else None


def _rates(
    whole: Summary,
    peak: float | None,
    ms: float,
    flops: float | None,
    model: float | None,
    moved: float,
    complete: bool,
) -> _Rates:
    rate, model_rate = (x / ms * 1e3 if x is not None and ms else None for x in (flops, model))
    moving = moved / ms * 1e3 if moved and ms else None
    intensity = flops / moved if flops is not None and moved else None
    bound: Literal["compute", "memory"] | None = None
    if intensity is not None and peak and (bandwidth := whole.peak_bytes_per_s):
        # FLOPs that were not counted could make it compute-bound.
        bound = "compute" if intensity >= peak / bandwidth else "memory" if complete else None
    elif flops and not moved and peak:  # All of its arrays are in a TPU's on-chip memory.
        bound = "compute"
    return _Rates(
        flops_per_s=rate,
        flops_per_byte=intensity,
        utilization=rate / peak if rate is not None and peak else None,
        bound=bound,
        bytes_per_s=moving,
        bandwidth_utilization=moving / whole.peak_bytes_per_s
        if moving and whole.peak_bytes_per_s
        else None,
        model_flops_per_s=model_rate,
        model_utilization=model_rate / peak if model_rate is not None and peak else None,
    )


def _sum(values: list[_Number | None]) -> _Number | None:
    return None if None in values else sum(filter(None, values))


def _peak_bytes(profile: Profile, selection: Selection) -> list[int | None]:
    """None for a module that is no part of the program, or if the program's buffers are unknown."""
    program = main_program(profile, selection)
    held = profile.programs[program].peak_bytes if program != NO_PROGRAM else None
    if held is None:
        return [None] * len(profile.modules)
    own = np.array([held.get(module.path, 0) for module in profile.modules], np.float64)
    ran = total(profile.module_times.module, profile.module_times.program == program, len(own))
    sums = zip(
        with_descendants(profile.modules, own),
        with_descendants(profile.modules, own + ran),
        strict=True,
    )
    return [int(size) if takes_part else None for size, takes_part in sums]
