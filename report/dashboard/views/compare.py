"""The views of several captures: what changed from a baseline, and the ranking of a search."""

from collections.abc import Mapping
from typing import NamedTuple

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.comparison import model
from nnxprof.processing.comparison.compare import compare
from nnxprof.processing.loading.capture import Capture
from nnxprof.report.dashboard.views.shared import Query, selected_by
from nnxprof.report.data.comparison import ComparisonData, ModuleData
from nnxprof.report.data.encoding import Inlined
from nnxprof.report.exports.search import Outcome, ranked, search_cells
from nnxprof.report.wording.verdicts import (
    counted_rates,
    drift_note,
    exact_changes,
    sharding_text,
    shows_net,
    sides,
    step_title,
    verdict_text,
)


class Change:
    def __init__(self, change: model.Change) -> None:
        self.change: Inlined[model.Change] = Inlined(change)
        self.verdict_text: str = verdict_text(change)
        self.after_scale: float = change.scale


class ModuleChange:
    def __init__(self, row: model.ModuleChange) -> None:
        self.data: Inlined[ModuleData] = Inlined(ModuleData(row))
        self.verdict_text: str = verdict_text(row)
        self.after_scale: float = row.scale
        self.changed: bool = model.has_changed(row)
        self.sharding: str = sharding_text(row)


class Comparison:
    def __init__(self, baseline: Capture, capture: Capture, query: Query) -> None:
        try:
            before = selected_by(baseline, query)
        except NnxprofError as error:
            raise NnxprofError(f"In the baseline, {query.get('baseline')}: {error}") from None
        comparison = compare(before, selected_by(capture, query))
        self.data: Inlined[ComparisonData] = Inlined(ComparisonData(comparison))
        self.step_title: str = step_title(comparison)
        self.step: Change = Change(comparison.step)
        self.idle: Change = Change(comparison.idle)
        self.modules: list[ModuleChange] = list(map(ModuleChange, comparison.modules))
        self.sides: str | None = sides(comparison)
        self.exact: list[str] = [*exact_changes(comparison), *counted_rates(comparison)]
        self.drift: str | None = drift_note(comparison)
        self.shows_net: bool = shows_net(comparison)


class Candidate(NamedTuple):
    capture: str
    cells: list[str]
    fits: bool


class Ranking:
    """The table that a search prints, for its saved plans."""

    def __init__(self, outcomes: Mapping[str, Outcome]) -> None:
        tried = list(outcomes.items())
        order = [tried[number] for number in ranked(list(outcomes.values()))]
        titles, rows, _ = search_cells([outcome for _, outcome in order])
        self.titles: list[str] = list(titles)
        self.candidates: list[Candidate] = [  # Best first.
            Candidate(name, list(cells), bool(outcome.plan and outcome.plan.fits))
            for (name, outcome), cells in zip(order, rows, strict=True)
        ]
