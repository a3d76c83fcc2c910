"""Tries changes with the compiler, one on top of another, and keeps those that pay."""

import os
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnxprof.capture.changes.attention import FusedAttention
from nnxprof.capture.changes.bfloat16 import Bfloat16
from nnxprof.capture.changes.change import Change, Planned
from nnxprof.capture.changes.remat import Remat, RematPolicy
from nnxprof.capture.changes.sharding import PinActivations, ShardWeights
from nnxprof.capture.changes.transforms import Donate, Unroll
from nnxprof.capture.internals import private_aot
from nnxprof.capture.naming.callers import is_library
from nnxprof.capture.planning.plan import Request, compile_plan, opened
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.text import shortened
from nnxprof.processing.format.record import ChangeRecord, Cost
from nnxprof.processing.loading.details import program_memory
from nnxprof.processing.planning import remat_search
from nnxprof.processing.planning.remat_recipes import blocks_of

# A change may show the need for an earlier one, so each is listed twice. Remat comes last, since
# it spends whatever memory the others leave.
_FIRST: tuple[type[Change], ...] = (
    Donate,
    PinActivations,
    Bfloat16,
    FusedAttention,
    ShardWeights,
    Unroll,
)
_ORDER: tuple[type[Change], ...] = (*_FIRST, *_FIRST, RematPolicy, Remat)
CODES = tuple(dict.fromkeys(kind.code for kind in _ORDER))

_MOST_COMPILATIONS = 12
_LONGEST_REASON = 300
_EQUAL_TIME, _EQUAL_MEMORY = 0.02, 0.01
# XLA begins to recompute temporary arrays once less than this fraction of their room is free.
_XLAS_MARGIN = 0.05


class Planner:
    """Plans one call under any changes."""

    def __init__(self, request: Request, on_stage: Callable[[str], None]) -> None:
        self._request, self._on_stage = request, on_stage
        self.compilations = 0

    def plan(self, changes: Sequence[Change]) -> Planned:
        def count() -> None:
            self.compilations += 1

        return compile_plan(self._request, changes, self._on_stage, count)

    def with_auto_remat(self, first: Planned, *, is_given: bool) -> Planned:
        """The plan with the fastest remat that fits, or else the smallest. It may be `first`."""

        def scored(planned: Planned) -> remat_search.Trial[Planned]:
            excess = -planned.memory.headroom_bytes
            return remat_search.Trial(
                planned, excess if planned.memory.fits else max(excess, 1), planned.ms
            )

        def trial(policies: Mapping[str, str]) -> remat_search.Trial[Planned]:
            return scored(
                self.plan([*first.changes, *[Remat(policies, is_given)] * bool(policies)])
            )

        def unaided(policies: Mapping[str, str]) -> remat_search.Trial[Planned]:
            """A trial without XLA's own remat, which would hide how much each choice frees."""
            with private_aot.without_compilers_remat():
                planned = trial(policies).plan if policies or first.is_aided else first
            memory = program_memory(planned.capture, planned.capture.everything)
            headroom = planned.memory.headroom_bytes
            excess = _XLAS_MARGIN * (memory.totals.temp_bytes + headroom) - headroom
            return remat_search.Trial(planned, excess, planned.ms)

        if not first.lacks_memory:
            return first
        on_gpu = bool(self._request.target.gpu)
        start = unaided({}) if on_gpu else scored(first)
        capture = start.plan.capture
        blocks = blocks_of(capture.everything, program_memory(capture, capture.everything))
        left = _MOST_COMPILATIONS - self.compilations - 1
        chosen = remat_search.fastest_fitting(start, blocks, unaided if on_gpu else trial, left)
        if not chosen.plan.memory.added_remat:
            return first
        if on_gpu and chosen.excess_bytes > 0:  # In a run, XLA would step in.
            chosen = trial(chosen.plan.memory.added_remat)
        return remat_search.best([scored(first), chosen]).plan


def cost_of(plan: Planned) -> Cost:
    return Cost(plan.ms, plan.memory.needed_bytes, plan.memory.fits)


def beats(new: Cost, old: Cost) -> bool:
    """A plan that fits wins, then the faster plan, and at equal speed the smaller plan.

    If neither fits, memory comes before speed.
    """
    if new.fits != old.fits:
        return new.fits
    measures = [(new.ms, old.ms, _EQUAL_TIME), (new.bytes, old.bytes, _EQUAL_MEMORY)]
    for mine, theirs, equal in measures if new.fits else reversed(measures):
        if abs(mine - theirs) > equal * theirs:
            return mine < theirs
    return False


@dataclass(eq=False)
class Attempt:
    kind: type[Change]
    base: Planned  # The plan on top of which the change was tried.
    path: str | None = None
    plan: Planned | None = None
    error: str | None = None

    @property
    def gain(self) -> tuple[Cost, Cost] | None:
        return (cost_of(self.base), cost_of(self.plan)) if self.plan else None

    @property
    def record(self) -> ChangeRecord | None:
        return self.plan.memory.changes[-1].replace(gain=self.gain) if self.plan else None


class _Path(NamedTuple):
    """A plan, and the attempts that led to it."""

    plan: Planned
    attempts: tuple[Attempt, ...] = ()

    def beats(self, other: "_Path") -> bool:
        return beats(cost_of(self.plan), cost_of(other.plan))


class Tuner:
    """Tries the changes. It may be interrupted, as `attempts` and `kept` are always consistent."""

    def __init__(
        self,
        planner: Planner,
        first: Planned,
        only: Collection[str] | None,
        on_attempt: Callable[[Attempt], None],
    ) -> None:
        self._planner, self._only, self._on_attempt = planner, only, on_attempt
        self._best = _Path(first)
        self.attempts: list[Attempt] = []

    @property
    def kept(self) -> tuple[Attempt, ...]:
        return self._best.attempts

    def best(self) -> Planned:
        """The best plan so far, with each kept change's gain in its record."""
        plan = self._best.plan
        if not self.kept or not plan.record.plan:
            return plan
        gains = zip(plan.memory.changes, self.kept, strict=True)
        changes = tuple(change.replace(gain=attempt.gain) for change, attempt in gains)
        record = plan.record.replace(plan=plan.record.plan.replace(changes=changes))
        return opened(plan.program_name, plan.hlo_proto, record, plan.changes)

    def run(self) -> None:
        for path in self._improvements(self._best, self._only or CODES):
            self._best = path
        for code in self._only or ():  # A change that the user asked for always gets a result.
            if not any(x.kind.code == code for x in self.attempts):
                kind = [x for x in _ORDER if x.code == code][-1]
                self._add(Attempt(kind, self._best.plan, error=kind.if_unused))

    def _improvements(self, path: _Path, codes: Collection[str]) -> Iterator[_Path]:
        """Yields paths that extend `path`, each better than the one before."""
        for kind in (x for x in _ORDER if x.code in codes):
            start = path
            if self._is_next(kind, start):
                for attempt in self._attempts(kind, start.plan):
                    if (found := self._with_followers(start, attempt, codes)).beats(path):
                        yield (path := found)

    def _is_next(self, kind: type[Change], path: _Path) -> bool:
        """A change is tried once on a path, and again if it failed for want of another change."""
        plans = [path.plan]  # An attempt on any of these would have the same outcome as now.
        for step in reversed(path.attempts):
            if step.kind.code in kind.needs and not any(x.plan for x in self._of(kind)):
                break
            plans.append(step.base)
        is_tried = any(x.base in plans for x in self._of(kind))
        return not is_tried and (bool(self._only) or kind.is_worth_trying(path.plan))

    def _of(self, kind: type[Change]) -> list[Attempt]:
        return [x for x in self.attempts if x.kind is kind]

    def _with_followers(self, start: _Path, attempt: Attempt, codes: Collection[str]) -> _Path:
        """Extends `start` by an attempt and, if that does not pay alone, by its `leads_to`."""
        if not attempt.plan:
            return start
        path = _Path(attempt.plan, (*start.attempts, attempt))
        followers = [x for x in attempt.kind.leads_to(start.plan, attempt.plan) if x in codes]
        if not path.beats(start):
            for path in self._improvements(path, followers):  # noqa: B020
                if path.beats(start):
                    break
        return path

    def _attempts(self, kind: type[Change], base: Planned) -> Iterator[Attempt]:
        try:
            changes = list(kind.ways(base))
        except NnxprofError as error:
            changes = []
            self._add(Attempt(kind, base, error=str(error)))
        for change in changes:
            if self._planner.compilations < _MOST_COMPILATIONS:
                yield self._add(self._attempt(change, base))

    def _attempt(self, change: Change, base: Planned) -> Attempt:
        attempt = Attempt(type(change), base, change.path)
        try:
            with warnings.catch_warnings():  # A donated counter or key may be of no use.
                warnings.filterwarnings("ignore", "Some donated buffers were not usable")
                if not isinstance(change, Remat):
                    attempt.plan = self._planner.plan([*base.changes, change])
                elif (chosen := self._planner.with_auto_remat(base, is_given=False)) is not base:
                    attempt.plan = chosen
                else:
                    attempt.error = "No remat on the modules did better than the step as it is."
        except NnxprofError as error:
            attempt.error = str(error)
        except Exception as error:
            attempt.error = f"{_refusal(error)} {change.if_refused}".strip()
        return attempt

    def _add(self, attempt: Attempt) -> Attempt:
        self.attempts.append(attempt)
        self._on_attempt(attempt)
        return attempt


def _refusal(error: Exception) -> str:
    """The message for an exception that the user's code raises under a change."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not is_library(x.filename)]
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    reason = shortened(" ".join(str(error).split()), _LONGEST_REASON).rstrip(".")
    return f"The step then raises {type(error).__name__}{place}: {reason}."
