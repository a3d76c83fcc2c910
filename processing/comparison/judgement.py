"""Decides which times changed, once the machine's drift is taken out.

A piece is one module's own time in one phase. The controls are the pieces that do the same work in
both captures. The factor that most of them share, from step to step and from one capture to the
other, is the machine's drift. How far they differ from each other is the noise between captures.
A change counts if, without the drift, it is beyond that noise and large enough to matter.

    piece    before    after     FLOPs
    embed    2.0 ms    2.4 ms    the same
    attn     8.0 ms    9.7 ms    the same
    head     4.0 ms    4.8 ms    the same
    mlp      6.0 ms   14.4 ms    twice

The three controls give a drift of 1.2, and are then within 1% of what they were: "same". `mlp` is
14.4 / 1.2 = 12.0 ms without the drift: "slower", with a ratio of 2.0 and a net change of 6.0 ms.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.base.tables import Bools, Floats, Ints, total
from nnxprof.processing.comparison import noise
from nnxprof.processing.comparison.noise import Estimate
from nnxprof.processing.profile.model import NO_STEP, ModuleNode, ModuleTimes
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import step_table
from nnxprof.processing.profile.tree import with_descendants

# benchmarks/comparison.py shows what these give on real runs.
_RISK = 0.02  # The chance of flagging any module of identical runs, and also their step.
_REWORKED_RISK = 0.05  # The risk for each row whose work changed. Identical runs have none.
_LEAST_CHANGE = 0.1  # A smaller fraction of a module's time does not count as a change.
_LEAST_STEP = 0.01  # The same limit for the whole step.
_LEAST_SHARE = 0.01  # A change matters from this fraction of the busy time, less in big models.
_LEAST_CONTROL = 0.05  # A control takes at least this fraction of the least change that matters.
_SAME_WORK = 0.05
_DRIFT = 0.02  # Even on a quiet machine two processes differ by this much, whatever their steps.
_HOST_DRIFT = 0.08  # The same for the time in which the device waits for Python.
_SHARED = 0.4  # The part of the controls' scatter that does not average out in a sum of pieces.
# Another process can fall into step with ours and interrupt the same piece every time, which looks
# like a real change. So this fraction of the observed disturbance is added to the noise.
_IN_STEP = 0.2

# The least change that counts when a side is a plan, as fractions of a module's and the busy time.
_BETWEEN_PLANS = (0.01, 0.001)
_AGAINST_A_RUN = (0.1, 0.01)  # The time model is no closer than this.


@dataclass(frozen=True)
class Samples:
    """One capture's times, with a row for each piece. Both captures have the same rows.

    The smaller a piece, the more often it runs undisturbed, so times are estimated piece by piece.
    """

    module: Ints  # Each piece's row in the tree.
    phase: Ints
    ms: Floats  # In each step (columns), on the mean device.
    work: Floats  # FLOPs and bytes moved (columns), in the median step.
    idle_ms: Floats  # The idle time of each step.

    def scaled(self, factor: float) -> "Samples":
        ms, work, idle_ms = (x * factor for x in (self.ms, self.work, self.idle_ms))
        return Samples(self.module, self.phase, ms, work, idle_ms)


def take_samples(
    old: Selected, new: Selected, tree: Sequence[ModuleNode]
) -> tuple[Samples, Samples]:
    """Each profile's times, step by step, on the rows of the tree that they share."""
    (old_times, old_keys), (new_times, new_keys) = _in_steps(old, tree), _in_steps(new, tree)
    pieces = np.union1d(old_keys, new_keys)
    return _samples(old, old_times, old_keys, pieces), _samples(new, new_times, new_keys, pieces)


def _in_steps(side: Selected, tree: Sequence[ModuleNode]) -> tuple[ModuleTimes, Ints]:
    """The times that belong to a step, and the key of each one's piece."""
    times = side.times.take(side.step_of(side.times) != NO_STEP)
    numbers = {module.path: row for row, module in enumerate(tree)}
    rows = np.array([numbers.get(module.path, -1) for module in side.profile.modules], np.int64)
    return times, rows[times.module] * len(PHASES) + times.phase


def _samples(side: Selected, times: ModuleTimes, keys: Ints, pieces: Ints) -> Samples:
    table, steps = step_table(side), side.steps
    devices = np.bincount(table.step)[steps]
    shape = len(pieces), len(steps)
    place = np.searchsorted(pieces, keys) * len(steps) + np.searchsorted(steps, side.step_of(times))
    ms, *work = (
        total(place, values, shape[0] * shape[1]).reshape(shape) / devices
        for values in (times.ms, times.flops, times.bytes)
    )
    usual_work = np.median(work, axis=2).T if ms.size else np.zeros((len(pieces), 2))
    module, phase = np.divmod(pieces, len(PHASES))
    return Samples(module, phase, ms, usual_work, table.on_mean_device(table.idle_ms))


class Verdicts(NamedTuple):
    sign: Ints  # 1 is slower, -1 is faster, and 0 is within noise.
    ratio: Floats  # NaN if the typical step before had no time.
    net_ms: Floats


@dataclass(frozen=True)
class Judgement:
    totals: Verdicts  # The verdict on each module with its children.
    reworked: Bools  # Whether most of each module's time is in pieces whose work changed.
    own_ms: Floats  # The change in each module's self time, where there is reason to believe it.
    phase_ms: Floats  # The change in each module with its children, by phase (columns).
    step: Verdicts  # The whole step, then its idle part.
    machine: float | None
    disturbances: list[float]  # See `noise.disturbance`. Before, and after.
    least_ms: float  # A smaller change does not matter.


class _Sums(NamedTuple):
    old: Estimate
    new: Estimate  # Without the machine's drift.
    reworked: Bools  # Most of its time is in pieces whose work changed.
    spread: Floats


class _Pieces:
    """The pieces' typical times in both captures, and what they tell of the machine."""

    def __init__(self, before: Samples, after: Samples, modules: int, drifts: bool) -> None:
        usual = noise.estimate(before.ms).ms, noise.estimate(after.ms).ms
        busy = max(float(usual[0].sum()), float(usual[1].sum()), 1e-9)
        self.least_ms = busy * min(_LEAST_SHARE, 0.5 / max(modules, 1))
        self._work = before.work, after.work
        self._reworked = _differs(*self._work) | ((usual[0] > 0) != (usual[1] > 0))
        self.any_reworked = np.maximum(*usual)[self._reworked].sum() > self.least_ms
        controls = ~self._reworked & (np.minimum(*usual) > _LEAST_CONTROL * self.least_ms)

        steady = _steadied(before.ms, controls), _steadied(after.ms, controls)
        self._old, self._new = map(noise.estimate, steady)
        old, new = self._old.ms[controls], self._new.ms[controls]
        factor = noise.common_factor(new[:, None], old)
        self.machine = None if factor is None or not drifts else float(factor[0])
        self._scatter, self._largest_control = (
            noise.scatter(new / old),
            np.maximum(old, new).max(initial=0),
        )
        self.disturbances = [noise.disturbance(ms[ms.all(axis=1)]) for ms in steady]

    def sums(self, add: Callable[[Floats], Floats]) -> _Sums:
        """`add` turns a matrix with a row for each piece into one with a row for each sum."""
        old, new = Estimate(*map(add, self._old)), Estimate(*map(add, self._new))
        new = _without_drift(old, new, self.machine or 1, _differs(*map(add, self._work)))
        ms = np.maximum(self._old.ms, self._new.ms)
        whole = add(ms) + 1e-12
        unchanged = add(ms * ~self._reworked) / whole
        # A piece that is longer than every control counts as several of them.
        alone = add(ms * ms.clip(max=self._largest_control)) / whole**2
        scatter = self._scatter**2 * np.maximum(alone, _SHARED**2)
        in_step = _IN_STEP * max(self.disturbances) * unchanged
        return _Sums(old, new, unchanged < 0.5, np.sqrt(_DRIFT**2 + scatter + in_step**2))


def judge(
    before: Samples,
    after: Samples,
    tree: Sequence[ModuleNode],
    *,
    drifts: bool,
    same_programs: bool,
) -> Judgement:
    """Judge each module and the step. If the programs differ, the step's verdict includes drift."""

    def by_module(pieces: Floats) -> Floats:
        sums = np.zeros((len(tree), *pieces.shape[1:]))
        np.add.at(sums, before.module, pieces)
        return sums

    def by_subtree(pieces: Floats) -> Floats:
        return with_descendants(tree, by_module(pieces))

    pieces = _Pieces(before, after, len(tree), drifts)
    of_step = pieces if same_programs or not drifts else _Pieces(before, after, len(tree), False)
    each, own_sums, subtrees = map(pieces.sums, (lambda rows: rows, by_module, by_subtree))
    own = _modules(own_sums, pieces.least_ms)
    gains = (each.new.ms - each.old.ms)[:, None] * np.eye(len(PHASES))[before.phase]
    # A module that is only on one side may just have been renamed.
    proven_ms = own.net_ms * (own.sign != 0) * (own_sums.old.ms * own_sums.new.ms > 0)
    return Judgement(
        totals=_modules(subtrees, pieces.least_ms, with_descendants(tree, proven_ms)),
        reworked=subtrees.reworked,
        own_ms=np.where(own_sums.reworked | (own.sign != 0), own.net_ms, 0),
        phase_ms=by_subtree(gains),
        step=_step(of_step, before.idle_ms, after.idle_ms, float(proven_ms.sum())),
        machine=pieces.machine,
        disturbances=pieces.disturbances,
        least_ms=pieces.least_ms,
    )


def _differs(before: Floats, after: Floats) -> Bools:
    return np.asarray((np.abs(after - before) > _SAME_WORK * np.maximum(before, after)).any(axis=1))


def _steadied(ms: Floats, controls: Bools) -> Floats:
    """Rescale the times as if the machine had kept its typical speed in every step."""
    speed = noise.common_factor(ms[controls], noise.estimate(ms[controls]).ms)
    return ms if speed is None else ms / speed * noise.estimate(speed[None]).ms


def _without_drift(
    old: Estimate, new: Estimate, machine: float, reworked: Bools | bool
) -> Estimate:
    """Return `new` without the machine's drift.

    Unchanged work that took the same time is not slower just because the rest became faster.
    """
    ratio = (new.ms + 1e-12) / (old.ms + 1e-12)
    return new.scaled(1 / np.where(reworked, machine, ratio.clip(min(machine, 1), max(machine, 1))))


def _follows(net_ms: Floats, proven_ms: Floats | float) -> Bools:
    """Whether most of each change is in parts that are proven to have changed, which proves it."""
    return np.asarray(proven_ms * np.sign(net_ms) > np.abs(net_ms) / 2)


def _modules(sums: _Sums, least_ms: float, proven_ms: Floats | float = 0) -> Verdicts:
    old, new, reworked, spread = sums
    tested = np.maximum(old.ms, new.ms) > least_ms
    risk = np.where(reworked, _REWORKED_RISK, _RISK / max(int(tested.sum()), 1))  # Bonferroni.
    real = noise.beyond_noise(noise.difference(old, new, least_ms / 4, tested), spread, risk)
    real |= _follows(new.ms - old.ms, proven_ms)
    least = np.maximum(least_ms, _LEAST_CHANGE * np.minimum(old.ms, new.ms))
    return verdicts_of(old.ms, new.ms, real & (np.abs(new.ms - old.ms) > least))


def _step(pieces: _Pieces, old_idle_ms: Floats, new_idle_ms: Floats, proven_ms: float) -> Verdicts:
    def step_and_idle(busy: Estimate, idle: Estimate) -> Estimate:
        return Estimate(*(np.concatenate([a + b, b]) for a, b in zip(busy, idle, strict=True)))

    busy = pieces.sums(lambda rows: rows.sum(axis=0, keepdims=True))
    # A loader may stall in only some steps, so the idle time is not that of the quicker ones.
    old, new = (noise.estimate(ms[None], noise.MIDDLE) for ms in (old_idle_ms, new_idle_ms))
    # Whatever delayed the ops is taken to have delayed the host as much.
    host = (pieces.machine or 1) * math.exp(pieces.disturbances[1] - pieces.disturbances[0])
    new = step_and_idle(busy.new, _without_drift(old, new, host, reworked=False))
    old = step_and_idle(busy.old, old)
    floors = np.array([0, busy.old.ms[0]]) + 1e-9  # Idle time counts by what it does to the step.
    risk = _REWORKED_RISK if pieces.any_reworked else _RISK
    idle_share = (old.ms[1] + new.ms[1]) / (old.ms[0] + new.ms[0] + 1e-12)
    idle_spread = math.hypot(_HOST_DRIFT, _IN_STEP * max(pieces.disturbances))
    spread = (1 - idle_share) * busy.spread + idle_share * idle_spread
    real = noise.beyond_noise(noise.difference(old, new, floors), spread, risk)
    real |= _follows(new.ms - old.ms, np.array([proven_ms, 0]))
    return verdicts_of(old.ms, new.ms, real & (np.abs(new.ms - old.ms) > _LEAST_STEP * old.ms))


def verdicts_of(old_ms: Floats, new_ms: Floats, real: Bools) -> Verdicts:
    ratio = np.divide(new_ms, old_ms, out=np.full(len(old_ms), np.nan), where=old_ms > 0)
    return Verdicts(np.sign(new_ms - old_ms).astype(np.int64) * real, ratio, new_ms - old_ms)


def judge_exactly(
    before: Samples, after: Samples, tree: Sequence[ModuleNode], *, both_predicted: bool
) -> Judgement:
    """Judge where a side is a plan. A plan has no noise, so a change need only be large enough."""
    least_change, least_share = _BETWEEN_PLANS if both_predicted else _AGAINST_A_RUN

    def by_phase(samples: Samples) -> Floats:
        ms = np.zeros((len(tree), len(PHASES)))
        ms[samples.module, samples.phase] = samples.ms.mean(axis=1)
        return ms

    def verdicts(old: Floats, new: Floats) -> Verdicts:
        least = np.maximum(least_ms, least_change * np.minimum(old, new))
        return verdicts_of(old, new, np.abs(new - old) > least)

    old, new = by_phase(before), by_phase(after)
    least_ms = float(max(old.sum(), new.sum())) * min(least_share, 0.5 / max(len(tree), 1))
    steps = (
        np.array([ms.sum(), 0]) + samples.idle_ms.mean()
        for ms, samples in ((old, before), (new, after))
    )
    return Judgement(
        totals=verdicts(*(with_descendants(tree, ms.sum(axis=1)) for ms in (old, new))),
        reworked=np.zeros(len(tree), bool),
        own_ms=(new - old).sum(axis=1),
        phase_ms=with_descendants(tree, new - old),
        step=verdicts(*steps),
        machine=None,
        disturbances=[0, 0],
        least_ms=least_ms,
    )
