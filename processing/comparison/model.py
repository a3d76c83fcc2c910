"""The result of a comparison. Every figure is for one step on one device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import Phase, parent_of
from nnxprof.processing.profile.model import Plan

Verdict = Literal["slower", "faster", "same", "added", "removed"]

LEAST_STEPS = 3


@dataclass(frozen=True)
class Change:
    """A time in both captures. `None` is the side that lacks it."""

    before_ms: float | None  # The mean, as in the reports.
    after_ms: float | None
    verdict: Verdict
    # These two compare typical steps, without the machine's drift. The verdict rests on them.
    ratio: float | None
    net_ms: float | None
    judged: bool = field(default=True, kw_only=True)  # If not, "same" stands for unknown.
    # `after_ms` times this is the time for as many tokens or examples as a step had before.
    scale: float = field(default=1.0, kw_only=True)

    @property
    def scaled_after_ms(self) -> float:
        """The time to show beside `before_ms`, so that times and verdicts have one measure."""
        return (self.after_ms or 0) * self.scale


@dataclass(frozen=True)
class ModuleChange(Change):
    path: str
    class_name: str | None
    before_phases: Mapping[Phase, float]
    after_phases: Mapping[Phase, float]
    phase: Phase | None  # The phase that holds most of the change.
    before_flops: int | None
    after_flops: int | None
    before_params: int | None
    after_params: int | None
    before_peak_bytes: int | None
    after_peak_bytes: int | None
    # The bytes that the module and its children communicate.
    before_collective_bytes: int | None = None
    after_collective_bytes: int | None = None
    # The PartitionSpec of each of its own weights that has one.
    before_specs: Mapping[str, str] = field(default_factory=dict)
    after_specs: Mapping[str, str] = field(default_factory=dict)

    def change_in(self, phase: Phase) -> float:
        return self.after_phases.get(phase, 0) * self.scale - self.before_phases.get(phase, 0)


def has_changed(row: ModuleChange) -> bool:
    """Whether the module changed in its time, or in any figure that has no noise."""
    pairs = (
        (row.before_flops, row.after_flops),
        (row.before_params, row.after_params),
        (row.before_peak_bytes, row.after_peak_bytes),
        (row.before_collective_bytes, row.after_collective_bytes),
        *((spec, row.after_specs.get(name)) for name, spec in row.before_specs.items()),
    )
    return row.verdict != "same" or any(None not in pair and pair[0] != pair[1] for pair in pairs)


def recomputes(modules: Sequence[ModuleChange]) -> tuple[bool, bool]:
    """Whether the capture before has remat, and whether the one after has."""
    had = any(row.before_phases.get("recompute") for row in modules)
    return had, any(row.after_phases.get("recompute") for row in modules)


class Counted(NamedTuple):
    """The tokens or examples that both captures counted in their steps."""

    unit: str  # "tokens" or "examples"
    before: float  # In one step.
    after: float

    @property
    def scale(self) -> float:
        return 1.0 if math.isclose(self.before, self.after) else self.before / self.after


@dataclass(frozen=True)
class ComparisonResult:
    before_steps: int
    after_steps: int
    step: Change  # See `profile/steps.py`.
    idle: Change  # The part of it in which the device ran nothing.
    machine: float | None  # The drift: how many times as long unchanged work took.
    modules: tuple[ModuleChange, ...]  # Depth first.
    culprit: ModuleChange | None  # The module behind a slowdown.
    improved: ModuleChange | None  # The module behind a speed-up.
    warnings: tuple[Notice, ...]
    plans: tuple[Plan | None, Plan | None]  # Before and after. None is a measured capture.
    same_programs: bool = False  # Only if so is drift taken out of the whole step's verdict.
    counted: Counted | None = None
    # Where only one side has remat, a module that changed much for another reason.
    beside_remat: ModuleChange | None = None
    shares_modules: bool = True  # If not, they are of different models, and nothing is judged.

    @property
    def is_judged(self) -> bool:
        return self.has_enough_steps and self.shares_modules

    @property
    def stops_fitting(self) -> bool:
        before, after = self.plans
        return bool(after and not after.fits and (before is None or before.fits))

    def total(self, figure: str) -> int | None:
        """A field of `ModuleChange`, summed over the roots."""
        values = [getattr(row, figure) for row in self.modules if not parent_of(row.path)]
        return sum(filter(None, values)) if any(value is not None for value in values) else None

    @property
    def has_enough_steps(self) -> bool:
        return min(self.before_steps, self.after_steps) >= (1 if any(self.plans) else LEAST_STEPS)

    def is_slower_by(self, percent: float) -> bool:
        """Whether the step is slower by more than `percent`, and beyond noise."""
        return self.step.verdict == "slower" and (self.step.ratio or 0) > 1 + percent / 100
