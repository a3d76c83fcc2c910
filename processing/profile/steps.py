"""The one table of steps, and where a step's time goes. `loading/steps.py` says what a step is."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from nnxprof.processing.base.paths import PHASES, is_special, lineage, pattern_of
from nnxprof.processing.base.tables import Bools, Floats, Ints, Lookup, Table, group, total
from nnxprof.processing.profile.model import COLLECTIVE, COMPUTE, NO_STEP, TRANSFER
from nnxprof.processing.profile.selected import Selected, host_of_devices, once
from nnxprof.processing.profile.tree import in_subtree, subtree
from nnxprof.processing.profile.work import (
    compute_ms,
    has_floors,
    ideal_ms,
    model_flops,
    peak_flops_per_s,
)

Part = Literal[
    "ideal",
    "extra_flops",
    "matmul_traffic",
    "slow_matmuls",
    "other_ops",
    "recompute",
    "communication",
    "transfers",
    "idle",
]
PARTS: tuple[Part, ...] = get_args(Part)

_NAMED = 3
_LEAST_NAMED = 0.1  # A fraction of the part's time.


class Holder(NamedTuple):
    """The self time that a set of equal layers has in one part of a step."""

    name: str  # "GPT/blocks.*/attn"
    path: str  # The layer with the most of that time.
    ms: float


def step_parts(selected: Selected, idle_ms: float) -> dict[Part, float | None] | None:
    """Split one step on one device into its parts. Return None if the peak rate is unknown.

    If the model's FLOPs are unknown, `extra_flops` has only the known waste, as of a dense
    `ragged_dot`, and is None if there is none.
    """
    if (own := _by_module(selected.in_steps)) is None:
        return None
    parts = {part: selected.in_steps.per_step(float(ms.sum())) for part, ms in own.items()}
    if (removed := -parts.get("extra_flops", 0)) > 0:
        # XLA simplified some of the code's arithmetic away. That made its kernels quicker.
        names = [x for x in ("matmul_traffic", "slow_matmuls", "other_ops") if x in parts]
        kernels = sum(ms for part, ms in parts.items() if part in names)
        parts |= {
            x: ms - removed * ms / kernels for x, ms in parts.items() if x in names and kernels
        }
        parts["extra_flops"] = 0
    return {part: parts.get(part) for part in PARTS} | {"idle": idle_ms}


def holders(selected: Selected) -> dict[Part, list[Holder]]:
    """For each part, the rows that hold most of it."""
    selected, found = selected.in_steps, {}
    paths = [module.path for module in selected.profile.modules]
    names = [lineage(path)[0] if is_special(path) else pattern_of(path) for path in paths]
    _, name = np.unique(names, return_inverse=True)
    for part, own in (_by_module(selected) or {}).items():
        ms = total(name, own, len(names)).clip(0)
        found[part] = [
            Holder(names[row], paths[row], selected.per_step(float(ms[number])))
            for number in np.argsort(-ms)[:_NAMED].tolist()
            if ms[number] > _LEAST_NAMED * ms.sum()
            for row in [int(np.argmax(np.where(name == number, own, -np.inf)))]
        ]
    return found


@once
def _by_module(selected: Selected) -> dict[Part, Floats] | None:
    """Return each row's self time in each part of the step. An unknown part is left out."""
    times = selected.times
    if not peak_flops_per_s(selected):
        return None

    def summed(values: Floats, rows: Bools) -> Floats:
        return total(times.module[rows], values[rows], len(selected.profile.modules))

    computes = times.kind == COMPUTE
    again = computes & (times.phase == PHASES.index("recompute"))
    once_only = computes & ~again
    ran = summed(compute_ms(selected, times.flops - times.recompute_flops), once_only)
    matmuls_at_peak = summed(times.matmul_peak_ms, once_only)
    traffic, ideal = summed(times.matmul_traffic_ms, once_only), ideal_ms(selected)
    own: dict[Part, Floats] = {
        "ideal": ideal,
        "extra_flops": ran - ideal,
        "matmul_traffic": traffic,
        "slow_matmuls": summed(times.matmul_ms, once_only) - matmuls_at_peak - traffic,
        "other_ops": summed(times.ms - times.matmul_ms, once_only) - (ran - matmuls_at_peak),
        "recompute": summed(times.ms, again),
        "communication": summed(times.ms, times.kind == COLLECTIVE),
        "transfers": summed(times.ms, times.kind == TRANSFER),
    }
    if not np.isfinite(model_flops(selected)).all() and not times.wasted_flops.any():
        own["ideal"] = ran
        del own["extra_flops"]
    if not has_floors(selected):
        del own["matmul_traffic"]
    return own


@dataclass(frozen=True)
class Step:
    """One step on one device, as the mean of those selected.

    With a phase selected it is that phase's part of the step, which has no idle time.
    """

    wall_ms: float  # From its start to the next step's, so with its wait.
    busy_ms: float
    idle_ms: float
    # Where `wall_ms` goes; see docs/reports.md. None where the device's peak rates are unknown.
    parts: dict[Part, float | None] | None


class Steps(Table, frozen=True):
    """A row for each step on each device, sorted by step."""

    step: Ints
    device: Ints
    end_ms: Floats
    busy_ms: Floats
    idle_ms: Floats
    after_ms: Floats  # The part of `idle_ms` that comes after the step's last op.

    @property
    def start_ms(self) -> Floats:
        return self.end_ms - self.busy_ms - self.idle_ms

    def on_mean_device(self, values: Floats) -> Floats:
        """A column's mean in each step."""
        firsts, step = group(self.step)
        return np.asarray(total(step, values, len(firsts)) / np.bincount(step))


@once
def step_table(selected: Selected) -> Steps:
    runs = selected.runs.take(selected.step_of(selected.runs) != NO_STEP)
    step = selected.step_of(runs)
    firsts, row = group(step, runs.device)
    last_op = np.zeros(len(firsts))
    np.maximum.at(last_op, row, runs.end_ms)
    busy, idle, after = (
        total(row, x, len(firsts)) for x in (runs.busy_ms, runs.idle_ms, runs.after_ms)
    )
    if selected.selection.phase is not None:
        times, count = selected.times, np.int64(len(selected.profile.devices))
        rows = Lookup((step[firsts] * count + runs.device[firsts], np.arange(len(firsts))))
        row = rows(selected.step_of(times) * count + times.device)
        busy, idle = total(row[row >= 0], times.ms[row >= 0], len(firsts)), np.zeros(len(firsts))
    return Steps(step[firsts], runs.device[firsts], last_op + after, busy, idle, after)


@once
def mean_step(selected: Selected) -> Step | None:
    """None where no program ran, and so there is no step."""
    if not len(steps := step_table(selected)):
        return None
    busy, idle = float(steps.busy_ms.mean()), float(steps.idle_ms.mean())
    return Step(busy + idle, busy, idle, step_parts(selected, idle))


def step_bounds(selected: Selected) -> dict[int, tuple[float, float]]:
    """Return each step's start and end on the mean device. Select one host, as clocks differ."""
    steps = step_table(selected)
    starts, ends = (steps.on_mean_device(x).tolist() for x in (steps.start_ms, steps.end_ms))
    return dict(zip(selected.steps.tolist(), zip(starts, ends, strict=True), strict=True))


def step_names(selected: Selected) -> list[str]:
    """Name each step as the timeline does, by the user's `step_num`. Selections count from 0.

    A selected program's steps are named "Call N", unless each call is in a step of its own.
    """
    own, runs = selected.steps.tolist(), selected.runs
    steps = runs.step[group(selected.step_of(runs))[0]][-len(own) :].tolist() if own else []
    if len(set(steps)) < len(steps) or NO_STEP in steps:
        return [f"Call {call}" for call in own]
    return [f"Step {selected.profile.step_number(step)}" for step in steps]


def step_times(selected: Selected, path: str | None = None) -> dict[int, float]:
    """By step, the time of a module and its children, or of everything, on the mean device."""
    ms = step_matrix(selected, path).sum(axis=0)
    return dict(zip(selected.steps.tolist(), ms.tolist(), strict=True))


def step_matrix(selected: Selected, path: str | None = None) -> Floats:
    """The self time on the mean device of each module (rows) in each selected step (columns).

    With `path`, the rows are those of its subtree alone.
    """
    profile, times, steps = selected.profile, selected.times, selected.steps
    rows = subtree(profile, path)
    keep = (selected.step_of(times) != NO_STEP) & in_subtree(profile, path, times.module)
    column = np.searchsorted(steps, selected.step_of(times)[keep])
    ms = time_matrix(times.module[keep] - rows.start, column, times.ms[keep], len(rows), len(steps))
    return np.asarray(ms / np.bincount(step_table(selected).step)[steps])


def device_times(selected: Selected) -> Floats:
    """The busy time of each of `profile.devices`."""
    return total(selected.times.device, selected.times.ms, len(selected.profile.devices))


def host_times(selected: Selected) -> Floats:
    """For each of `profile.hosts`, the busy time of its mean device."""
    host = host_of_devices(selected.profile)
    busy = total(host, device_times(selected), len(selected.profile.hosts))
    busy /= np.bincount(host, minlength=len(busy)).clip(1)
    return busy


def time_matrix(row: Ints, column: Ints, ms: Floats, rows: int, columns: int) -> Floats:
    flat = row.astype(np.int64, copy=False) * columns + column
    return total(flat, ms, rows * columns).reshape(rows, columns)
