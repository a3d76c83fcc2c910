"""What every view shares: the captures and filters to choose from, the choice, and warnings."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.paths import PHASES, Phase
from nnxprof.processing.base.tables import distinct
from nnxprof.processing.format.record import ChangeRecord
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.model import Plan
from nnxprof.processing.profile.programs import program_runs, programs_apart
from nnxprof.processing.profile.selected import Selected, device_names
from nnxprof.processing.profile.steps import step_names
from nnxprof.processing.profile.summary import device_model
from nnxprof.report.terminal.tuning import edit_lines, title_of
from nnxprof.report.wording.plans import added_remat, limit, predicted_for, verdict

Query = Mapping[str, str]

_Number = TypeVar("_Number")


def selected_by(capture: Capture, query: Query) -> Selected:
    names = {key: query.get(key) for key in ("program", "phase", "host", "device")}
    return capture.everything.select(step=number(query, "step", int), **names)


def number(query: Query, key: str, kind: Callable[[str], _Number]) -> _Number | None:
    if key not in query:
        return None
    try:
        if abs(float(query[key])) < 2**31:
            return kind(query[key])
    except ValueError:
        pass
    raise NnxprofError(f"{query[key]!r} is no value for {key}. Check the link.")


class Listing(NamedTuple):
    captures: list[str]  # Newest first, by the names that XProf gives them too.
    plans: list[str]  # The captures that are predicted.
    searches: list[str]  # The plans that are candidates of a saved search.
    outside_xprof: list[str]  # The captures that XProf's trace viewer cannot open.
    problems: list[str]  # An error for each logdir that could not be read.


class ChangeSummary:
    def __init__(self, change: ChangeRecord, plan: Plan) -> None:
        self.code: str = change.code
        self.message: str = title_of(change, plan)
        self.edits: list[str] = [line.text for line in edit_lines(change, plan)]


class PlanSummary:
    def __init__(self, plan: Plan, backend: str) -> None:
        self.title: str = predicted_for(plan)
        self.fits: bool = plan.fits
        self.verdict: str = verdict(plan).capitalize()
        self.needed_bytes: int = plan.needed_bytes
        self.usable_bytes: int = plan.usable_bytes
        self.limit: str = limit(plan, backend)
        self.remat: list[str] = added_remat(plan)  # What was added, and the code to write.
        self.changes: list[ChangeSummary] = [ChangeSummary(x, plan) for x in plan.changes]


class Overview:
    def __init__(self, capture: Capture, query: Query) -> None:
        profile, plan, everything = capture.profile, capture.profile.plan, capture.everything
        apart = (profile.programs[number].name for number in programs_apart(everything))
        self.backend: str = profile.backend
        self.hosts: list[str] = [host.name for host in profile.hosts]
        self.devices: list[str] = device_names(profile)
        self.device_model: str | None = device_model(everything)
        self.programs: list[str] = [name for name, _, _ in program_runs(everything)]
        # The program to show first, where a mean over all programs would be meaningless.
        self.first_program: str | None = next(apart, None)
        self.step_names: list[str] = step_names(everything.in_steps)  # With no program chosen.
        self.phases: list[Phase] = [PHASES[x] for x in distinct(profile.module_times.phase)]
        self.plan: PlanSummary | None = PlanSummary(plan, profile.backend) if plan else None
        self.warnings: Sequence[Notice] = profile.warnings
