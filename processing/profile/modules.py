"""A module's row, from which every table, chart and JSON takes its figures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from nnxprof.processing.base.paths import (
    PHASES,
    Phase,
    is_special,
    is_within,
    is_within_depth,
    lineage,
    name_of,
)
from nnxprof.processing.base.tables import Floats, common, total
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.profile.model import COLLECTIVE, NO_PROGRAM, Profile, WeightRow
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import EVERYTHING, Selected, once
from nnxprof.processing.profile.sharding import Weight, weights_by_module
from nnxprof.processing.profile.steps import time_matrix
from nnxprof.processing.profile.tree import with_descendants
from nnxprof.processing.profile.work import (
    compute_ms,
    has_floors,
    ideal_ms,
    model_flops,
    peak_bytes_per_s,
)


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
    bytes_per_s: float | None = None  # Without the bytes of collectives and asynchronous copies.
    bandwidth_utilization: float | None = None
    weights: list[Weight] | None = None  # Its own weights, without its children's.
    floor_ms: float | None = None


# The fields that are totals, and that tables for people divide by the steps and devices.
_TOTALS = (
    *("total_ms", "self_ms", "estimated_ms", "collective_ms", "floor_ms"),
    *("flops", "recompute_flops", "model_flops", "estimated_flops"),
    *("bytes_moved", "estimated_bytes"),
)


def per_step(row: Module, selected: Selected) -> Module:
    """`row` for one step on one device."""
    scale, steps = selected.per_step(1), max(len(selected.steps), 1)
    figures = {name: (value := getattr(row, name)) and value * scale for name in _TOTALS}
    return replace(
        row,
        **figures,
        phases={phase: ms * scale for phase, ms in row.phases.items()},
        device_min_ms=row.device_min_ms / steps,
        device_max_ms=row.device_max_ms / steps,
    )


class _Sums(NamedTuple):
    """The figures that add up over modules. Those before `collective_ms` are in `ModuleTimes`."""

    ms: float
    estimated_ms: float
    uncounted_ms: float
    flops: float
    bytes: float
    estimated_flops: float
    estimated_bytes: float
    background_bytes: float
    recompute_flops: float
    floor_ms: float
    traffic_ms: float
    collective_ms: float
    compute_ms: float
    model_flops: float
    ideal_ms: float
    ops: float  # Above 0 if the module has any op in the selection.


class _Matrices(NamedTuple):
    """Matrices with a row for each module. All but `self_ms` include the module's descendants."""

    self_ms: Floats
    sums: Floats  # A column for each of `_Sums`.
    phases: Floats
    devices: Floats  # The time on each selected device.


@once
def _matrices(selected: Selected) -> _Matrices:
    modules, times, devices = selected.profile.modules, selected.times, selected.devices
    module, count = times.module.astype(np.intp), len(modules)
    own = [total(module, getattr(times, name), count) for name in _Sums._fields[:-5]]
    collectives = np.flatnonzero(times.kind == COLLECTIVE)
    own.append(total(module[collectives], times.ms[collectives], count))
    own.append(total(module, compute_ms(selected, times.flops), count))
    own += [
        model_flops(selected),
        ideal_ms(selected),
        np.bincount(module, minlength=count).astype(float),
    ]
    phases = time_matrix(module, times.phase, times.ms, count, len(PHASES))
    on_devices: Floats = np.zeros((count, 1))
    if len(devices):
        column = np.searchsorted(devices, np.arange(devices[-1] + 1))[times.device]
        on_devices = time_matrix(module, column, times.ms, count, len(devices))
    matrices = (np.stack(own, axis=1), phases, on_devices)
    return _Matrices(own[0], *(with_descendants(modules, matrix) for matrix in matrices))


def module_stats(selected: Selected, depth: int | None = None) -> list[Module]:
    """The tree, depth first. A narrower selection leaves out the rows that have no op in it."""
    return [row for row in _all_rows(selected) if is_within_depth(row.path, depth)]


@once
def _all_rows(selected: Selected) -> list[Module]:
    profile, matrices = selected.profile, _matrices(selected)
    is_whole = selected.selection.replace(only_steps=False) == EVERYTHING
    main = NO_PROGRAM if is_whole else main_program(selected)
    records = {} if main == NO_PROGRAM else profile.programs[main].records
    peaks, weights = _peak_bytes(selected), weights_by_module(selected)
    spreads = np.stack([matrices.devices.min(axis=1), matrices.devices.max(axis=1)], axis=1)
    columns = (x.tolist() for x in (matrices.self_ms, matrices.sums, matrices.phases, spreads))
    rows = []
    for module, peak, self_ms, sums, phases, spread in zip(
        profile.modules, peaks, *columns, strict=True
    ):
        if is_whole or sums[-1]:
            record = records.get(module.path, module.record)
            figures = _figures(_Sums(*sums), phases, spread, selected)
            if module.parent >= 0 and is_special(module.path):  # Only ops are split by function.
                figures |= dict.fromkeys(("model_flops", "model_flops_per_s", "model_utilization"))
            row = Module(
                path=module.path,
                class_name=record.class_name,
                params=record.params,
                self_ms=self_ms,
                peak_bytes=peak,
                calls=record.calls,
                repeats=record.repeats,
                inputs=None if record.inputs is None else list(record.inputs),
                outputs=None if record.outputs is None else list(record.outputs),
                source=record.source,
                weights=_weights(record, weights.get(module.path, [])),
                **figures,
            )
            rows.append(row)
    return rows


def combined(members: Sequence[Module], selected: Selected) -> Module:
    """One row for all `members`, which are in the tree's order. It has the first one's path."""
    outer: list[Module] = []  # A member inside another is in that one's totals already.
    for row in members:
        if not outer or not is_within(row.path, outer[-1].path):
            outer.append(row)
    rows = [selected.profile.subtrees[row.path].start for row in outer]
    sums, phases, on_devices = (x[rows].sum(axis=0).tolist() for x in _matrices(selected)[1:])
    spread = min(on_devices), max(on_devices)
    # A module that is called under two named scopes has two rows, and one set of parameters.
    params = {_without_scopes(row.path, selected.profile): row.params for row in outer}
    return replace(
        members[0],
        **_figures(_Sums(*sums), phases, spread, selected),
        params=_sum(list(params.values())),
        self_ms=sum(row.self_ms for row in members),
        peak_bytes=_sum([row.peak_bytes for row in outer]),
        calls=_sum([row.calls for row in members]),
        repeats=None,
        weights=common([row.weights for row in members]),
        inputs=common([row.inputs for row in members]),
        outputs=common([row.outputs for row in members]),
        source=common([row.source for row in members]),
    )


def _without_scopes(path: str, profile: Profile) -> tuple[str, ...]:
    above = (
        x
        for x in lineage(path)[:-1]
        if profile.modules[profile.subtrees[x].start].record.class_name
    )
    return tuple(map(name_of, [*above, path]))


def _figures(
    sums: _Sums, phases: Sequence[float], spread: Sequence[float], selected: Selected
) -> dict[str, Any]:
    """The fields of `Module` that follow from its sums."""
    ms, moved, is_complete = sums.ms, sums.bytes, not sums.uncounted_ms
    has_flops, has_bytes = is_complete or sums.flops > 0, bool(moved or sums.flops or not ms)
    has_model = bool(has_flops or sums.model_flops) and math.isfinite(sums.model_flops)
    rate = sums.flops / ms * 1e3 if has_flops and ms else None
    model_rate = sums.model_flops / ms * 1e3 if has_model and ms else None
    in_turn = round(moved - sums.background_bytes)
    moving = in_turn / ms * 1e3 if in_turn and ms else None
    has_traffic = has_bytes and peak_bytes_per_s(selected) and math.isfinite(sums.traffic_ms)
    bound = None
    if has_flops and has_traffic and sums.compute_ms + sums.traffic_ms > 0:
        is_computing = sums.compute_ms >= sums.traffic_ms
        # FLOPs that were not counted could make it compute-bound.
        bound = "compute" if is_computing else "memory" if is_complete else None
    return {
        "total_ms": ms,
        "phases": {phase: t for phase, t in zip(PHASES, phases, strict=True) if t},
        "estimated_ms": sums.estimated_ms,
        "collective_ms": sums.collective_ms,
        "device_min_ms": spread[0],
        "device_max_ms": spread[1],
        "floor_ms": sums.floor_ms if has_floors(selected) and has_flops else None,
        "flops": round(sums.flops) if has_flops else None,
        "recompute_flops": round(sums.recompute_flops) if has_flops else None,
        "estimated_flops": round(sums.estimated_flops) if has_flops else None,
        "flops_complete": is_complete,
        "flops_per_s": rate,
        "utilization": _part(sums.compute_ms, ms) if has_flops else None,
        "model_flops": round(sums.model_flops) if has_model else None,
        "model_flops_per_s": model_rate,
        "model_utilization": _part(sums.ideal_ms, ms) if has_model else None,
        "bytes_moved": round(moved) if has_bytes else None,
        "estimated_bytes": round(sums.estimated_bytes) if has_bytes else None,
        "bytes_per_s": moving,
        "bandwidth_utilization": _part(sums.traffic_ms, ms) if moving and has_traffic else None,
        "flops_per_byte": sums.flops / moved if has_flops and moved else None,
        "bound": bound,
    }


def _part(least_ms: float, ms: float) -> float | None:
    return least_ms / ms if ms and math.isfinite(least_ms) else None


def _weights(record: ModuleRecord, found: Sequence[WeightRow]) -> list[Weight] | None:
    """Return a module's weights, or None if it may have some but no program's arguments do."""
    has_none = record.weights == () or record.params == 0
    return list(map(Weight.of, found)) if found or has_none else None


def _sum(values: list[int | None]) -> int | None:
    return None if None in values else sum(filter(None, values))


def _peak_bytes(selected: Selected) -> list[int | None]:
    """Return each module's bytes at the peak. None if unknown, or if it is not in the program."""
    profile, program = selected.profile, main_program(selected)
    held = profile.programs[program].peak_bytes if program != NO_PROGRAM else None
    if held is None:
        return [None] * len(profile.modules)
    own = np.array([held.get(module.path, 0) for module in profile.modules], np.float64)
    ran = total(profile.module_times.module, profile.module_times.program == program, len(own))
    sums = with_descendants(profile.modules, np.stack([own, own + ran], axis=1)).tolist()
    return [
        int(size) if takes_part and not (module.parent >= 0 and is_special(module.path)) else None
        for module, (size, takes_part) in zip(profile.modules, sums, strict=True)
    ]
