"""Matches two profiles' modules by path, and finds the one behind a change."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import PHASES, Phase, is_special, is_within, lineage, parent_of
from nnxprof.processing.base.tables import Floats
from nnxprof.processing.comparison.judgement import (
    Judgement,
    Verdicts,
    judge,
    judge_exactly,
    take_samples,
)
from nnxprof.processing.comparison.model import (
    LEAST_STEPS,
    Change,
    ComparisonResult,
    Counted,
    ModuleChange,
    Verdict,
    recomputes,
)
from nnxprof.processing.profile.model import ModuleNode, Profile
from nnxprof.processing.profile.modules import Module, module_stats, per_step
from nnxprof.processing.profile.programs import main_program, programs_that_ran
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import collectives
from nnxprof.processing.profile.steps import mean_step
from nnxprof.processing.profile.summary import count_per_step
from nnxprof.processing.profile.tree import build_tree

_BY_SIGN: dict[int, Verdict] = {1: "slower", -1: "faster", 0: "same"}
_MOSTLY = 0.6
_DISTURBED = 1.5
# The share of a row's change that one child must hold for the search to go down to it: half if the
# row itself has no verdict, most if it has, and nearly all if several children's work changed.
# Of two children that changed alike, noise often gives one well over half.
_HALF, _MOST, _NEARLY_ALL = 0.5, 0.7, 0.85
_OUTWEIGHS = 1.5
_LEAST_BESIDE_REMAT = 0.1  # A fraction of the busy time. Remat moves other phases a little.


class _Side(NamedTuple):
    """One of the two captures."""

    selected: Selected
    rows: dict[str, Module]  # For one step on one device.

    @classmethod
    def of(cls, selected: Selected) -> "_Side":
        return cls(selected, {row.path: per_step(row, selected) for row in module_stats(selected)})

    @property
    def profile(self) -> Profile:
        return self.selected.profile


def compare(before: Selected, after: Selected) -> ComparisonResult:
    old, new = _with_memory_of_one_program(_Side.of(before.in_steps), _Side.of(after.in_steps))
    same_programs = _checksums(old) == _checksums(new) and None not in _checksums(old)
    tree = build_tree([*new.rows, *old.rows], {})
    samples = take_samples(old.selected, new.selected, tree)
    steps = len(samples[0].idle_ms), len(samples[1].idle_ms)
    plans, judged = (old.profile.plan, new.profile.plan), None
    counted, shares_modules = _counted(old, new), _share_modules(old, new)
    scale = counted.scale if counted else 1.0
    samples = samples[0], samples[1].scaled(scale)
    if shares_modules and any(plans) and min(steps):
        judged = judge_exactly(*samples, tree, both_predicted=all(plans))
    elif shares_modules and min(steps) >= LEAST_STEPS:
        # An accelerator is not shared with other processes, so its times do not drift.
        drifts = old.profile.backend == new.profile.backend == "cpu" and scale == 1
        judged = judge(*samples, tree, drifts=drifts, same_programs=same_programs)
    modules = tuple(_modules(old, new, tree, judged, scale))
    (old_step, old_idle), (new_step, new_idle) = map(_step_ms, (old, new))
    causes = {sign: main_cause(tree, modules, judged, sign) if judged else None for sign in (1, -1)}
    busy_ms = ((new_step or 0) - (new_idle or 0)) * scale
    if other := _beside_remat(modules, busy_ms):
        causes[1 if (other.net_ms or 0) > 0 else -1] = other
    return ComparisonResult(
        *steps,
        step=replace(_change(old_step, new_step, judged.step if judged else None, 0), scale=scale),
        idle=replace(_change(old_idle, new_idle, judged.step if judged else None, 1), scale=scale),
        machine=judged.machine if judged else None,
        modules=modules,
        culprit=causes[1],
        improved=causes[-1],
        beside_remat=other,
        warnings=(*_warnings(old, new, steps), *(_disturbed(judged) if judged else ())),
        plans=plans,
        same_programs=same_programs,
        counted=counted,
        shares_modules=shares_modules,
    )


def _counted(old: _Side, new: _Side) -> Counted | None:
    for unit in ("tokens", "examples"):
        before, after = (count_per_step(side.selected, unit) for side in (old, new))
        if before and after:
            return Counted(unit, before, after)
    return None


def _share_modules(old: _Side, new: _Side) -> bool:
    before, after = ({path for path in side.rows if not is_special(path)} for side in (old, new))
    return bool(before & after) or not (before or after)


def _checksums(side: _Side) -> set[int | None]:
    return {program.checksum for program in programs_that_ran(side.selected).values()}


def _with_memory_of_one_program(old: _Side, new: _Side) -> tuple[_Side, _Side]:
    """Take both sides' memory from the same function, as their heaviest programs may differ."""
    first, second = _programs_by_function(old), _programs_by_function(new)
    shared = next((function for function in first if function in second), None)
    if shared is None:
        return old, new
    return _with_memory_of(old, first[shared]), _with_memory_of(new, second[shared])


def _programs_by_function(side: _Side) -> dict[str, int]:
    """Map each function to its heaviest program, heaviest first."""
    found: dict[str, int] = {}
    for number, program in programs_that_ran(side.selected).items():
        found.setdefault(program.function, number)
    return found


def _with_memory_of(side: _Side, program: int) -> _Side:
    if program == main_program(side.selected):
        return side
    peaks = {row.path: row.peak_bytes for row in module_stats(side.selected.where(program=program))}
    rows = {path: replace(row, peak_bytes=peaks.get(path)) for path, row in side.rows.items()}
    return side._replace(rows=rows)


def _step_ms(side: _Side) -> tuple[float | None, float | None]:
    """The mean step, and its idle part."""
    step = mean_step(side.selected)
    return (step.wall_ms, step.idle_ms) if step else (None, None)


def _change(before: float | None, after: float | None, judged: Verdicts | None, row: int) -> Change:
    if judged is None:
        return Change(before, after, "same", None, None, judged=False)
    ratio = None if math.isnan(judged.ratio[row]) else float(judged.ratio[row])
    return Change(before, after, _BY_SIGN[int(judged.sign[row])], ratio, float(judged.net_ms[row]))


def _modules(
    old: _Side, new: _Side, tree: Sequence[ModuleNode], judged: Judgement | None, scale: float
) -> Iterator[ModuleChange]:
    sent = _collective_bytes(old), _collective_bytes(new)
    for row, path in enumerate(module.path for module in tree):
        before, after = old.rows.get(path), new.rows.get(path)
        times = before.total_ms if before else None, after.total_ms if after else None
        change = _change(*times, judged.totals if judged else None, row)
        # A bracketed row comes and goes with a few microseconds, which is no change to the model.
        if not (before and after) and (not is_special(path) or change.verdict != "same"):
            change = Change(*times, "added" if after else "removed", None, change.net_ms)
        phases = before.phases if before else {}, after.phases if after else {}
        is_mixed = change.verdict in ("slower", "faster") and len({*phases[0], *phases[1]}) > 1
        either = after or before
        yield ModuleChange(
            **vars(replace(change, scale=scale)),
            path=path,
            class_name=either.class_name if either else None,
            before_phases=phases[0],
            after_phases=phases[1],
            phase=_main_phase(judged.phase_ms[row]) if judged and is_mixed else None,
            before_flops=_flops(before),
            after_flops=_flops(after),
            before_params=before.params if before else None,
            after_params=after.params if after else None,
            before_peak_bytes=before.peak_bytes if before else None,
            after_peak_bytes=after.peak_bytes if after else None,
            before_collective_bytes=sent[0].get(path),
            after_collective_bytes=sent[1].get(path),
            before_specs=_specs(before),
            after_specs=_spelt_like(_specs(after), _specs(before)),
        )


def _collective_bytes(side: _Side) -> dict[str, int]:
    """Return the bytes that each module communicates, or {} if no sharded program is known."""
    rows = collectives(side.selected)
    if not rows and not any(program.mesh for program in side.profile.programs):
        return {}
    moved = Counter(dict.fromkeys(side.rows, 0))
    for row in rows:
        moved.update(dict.fromkeys(lineage(row.path), row.bytes * row.count))
    return {path: round(side.selected.per_step(amount)) for path, amount in moved.items()}


def _specs(stats: Module | None) -> dict[str, str]:
    return {x.name: x.spec for x in (stats and stats.weights) or () if x.spec}


def _spelt_like(specs: dict[str, str], others: dict[str, str]) -> dict[str, str]:
    """Spell equal specs as in `others`, since `P('tp')` and `P('tp', None)` are one sharding."""

    def shortest(spec: str) -> str:
        return re.sub(r"(?:(?:, )?None)+\)$", ")", spec)

    same = [x for x in specs.keys() & others.keys() if shortest(specs[x]) == shortest(others[x])]
    return specs | {name: others[name] for name in same}


def _flops(stats: Module | None) -> int | None:
    return round(stats.flops) if stats and stats.flops is not None else None


def _main_phase(gains: Floats) -> Phase | None:
    shares = gains / (gains.sum() or 1)
    return PHASES[int(shares.argmax())] if shares.max() > _MOSTLY else None


def _warnings(old: _Side, new: _Side, steps: tuple[int, int]) -> Iterator[Notice]:
    plans = old.profile.plan, new.profile.plan
    if min(steps) < (1 if any(plans) else LEAST_STEPS):
        yield Notice(
            "too-few-steps",
            f"With {steps[0]} and {steps[1]} steps, a change cannot be told from noise, so no time "
            f"is called slower or faster. Record at least {LEAST_STEPS} steps of each; 10 is good.",
        )
    if (old.profile.hosts, old.selected.selection) == (new.profile.hosts, new.selected.selection):
        yield Notice(
            "same-capture",
            "Both sides are the same capture. A logdir stands for its newest one, so give the "
            "folder of the earlier capture, under plugins/profile.",
        )
    if min(steps) and not all(plans) and _hardware(old) != _hardware(new):
        yield Notice(
            "different-hardware",
            f"The hardware differs: {_hardware(old)}, then {_hardware(new)}. "
            "A change in time may be due to that. FLOPs and parameters still compare.",
        )
    versions = old.profile.versions, new.profile.versions
    changed = [
        f"{name} {versions[0][name]}, then {versions[1][name]}"
        for name in ("jax", "flax")
        if name in versions[0] and name in versions[1] and versions[0][name] != versions[1][name]
    ]
    if changed and not any(plans):
        yield Notice(
            "different-versions",
            f"The captures ran on different versions: {'; '.join(changed)}. A change in time "
            "may be due to that.",
        )
    for name, side, other in (("Before", old, new), ("After", new, old)):
        for notice in side.profile.warnings:
            if notice not in other.profile.warnings:
                yield Notice(notice.code, f"{name}: {notice.message}")
            elif side is old:
                yield Notice(notice.code, f"Both: {notice.message}")


def _disturbed(judged: Judgement) -> Iterator[Notice]:
    for name, disturbance in zip(("Before", "After"), judged.disturbances, strict=True):
        if (factor := math.exp(disturbance)) > _DISTURBED:
            yield Notice(
                "busy-machine",
                f"{name}: ops were often held up, as by other processes, so that steps took "
                f"{factor:.1f}× as long as they need. The means include that and the verdicts do "
                "not. Record on a quiet machine to see smaller changes.",
            )


def _hardware(side: _Side) -> str:
    models = {device.model or side.profile.backend.upper() for device in side.profile.devices}
    return f"{len(side.selected.devices)} × {' and '.join(sorted(models))}"


def main_cause(
    tree: Sequence[ModuleNode], changes: Sequence[ModuleChange], judgement: Judgement, sign: int
) -> ModuleChange | None:
    """The deepest module that explains most of a slowdown (`sign` 1) or a speed-up (-1).

    It follows the change down the tree for as long as one child explains most of it.
    """
    step, idle = judgement.step.sign.tolist()
    explained, opposed = (_explained(tree, judgement, way) for way in (sign, -sign))
    children: dict[int, list[int]] = {}
    for row, module in enumerate(tree):
        children.setdefault(module.parent, []).append(row)
    tops = children.get(-1, [])
    whole, against = sum(explained[row] for row in tops), sum(opposed[row] for row in tops)
    moved_elsewhere = step != sign and whole < _OUTWEIGHS * against
    is_the_hosts = idle == sign and sign * judgement.step.net_ms[1] > _OUTWEIGHS * whole
    if step == -sign or moved_elsewhere or is_the_hosts or whole <= judgement.least_ms:
        return None
    verdicts = ("slower", "added") if sign > 0 else ("faster", "removed")
    found, row = None, max(tops, key=explained.__getitem__)
    while True:
        if is_flagged := changes[row].verdict in verdicts:
            found = changes[row]
        child = max(children.get(row, ()), key=explained.__getitem__, default=None)
        several = judgement.reworked[children.get(row, [])].sum() > 1
        most = _HALF if not is_flagged else _NEARLY_ALL if several else _MOST
        if child is None or explained[child] <= most * explained[row]:
            return found
        row = child


def _explained(tree: Sequence[ModuleNode], judgement: Judgement, sign: int) -> list[float]:
    """Return each row's part of the change, without the noise of its unchanged descendants."""
    explained: list[float] = (sign * judgement.own_ms).clip(0).tolist()
    totals = judgement.totals
    certain = np.where(totals.sign == sign, sign * totals.net_ms, 0).tolist()
    for row in reversed(range(len(tree))):
        if explained[row] < certain[row] / 2:  # Spread too thinly to show in any one descendant.
            explained[row] = certain[row]
        if tree[row].parent >= 0:
            explained[tree[row].parent] += explained[row]
    return explained


def _beside_remat(modules: Sequence[ModuleChange], busy_ms: float) -> ModuleChange | None:
    """Where only one side has remat, find the deepest module with most of another large change.

    Remat changes more than the recompute phase: XLA fuses recomputation into the backward pass,
    and the forward pass stores less. So a module counts only if its FLOPs doubled or halved, or
    if its time changed outside the backward pass and it has little of the memory that remat saves.
    """
    had, has = recomputes(modules)
    if had == has:
        return None

    def saved_bytes(row: ModuleChange) -> int:
        return ((row.before_peak_bytes or 0) - (row.after_peak_bytes or 0)) * (has - had)

    all_saved = sum(max(saved_bytes(row), 0) for row in modules if not parent_of(row.path))
    changed: dict[str, float] = {}
    for row in modules:
        net_ms = row.net_ms or 0
        is_large = row.verdict != "same" and abs(net_ms) > _LEAST_BESIDE_REMAT * busy_ms
        if is_large and row.change_in("recompute") / net_ms < 1 / 3:
            fewer, more = sorted((row.before_flops or 0, (row.after_flops or 0) * row.scale))
            outside_ms = sum(row.change_in(x) for x in PHASES if x not in ("backward", "recompute"))
            is_outside = outside_ms / net_ms > 1 / 5 and saved_bytes(row) <= all_saved / 10
            if is_outside or more > 2 * fewer:
                changed[row.path] = abs(net_ms)
    if not changed:
        return None
    largest = max(changed, key=changed.__getitem__)
    inside = (row for row in modules if is_within(row.path, largest))
    return [row for row in inside if changed.get(row.path, 0) > _MOSTLY * changed[largest]][-1]
