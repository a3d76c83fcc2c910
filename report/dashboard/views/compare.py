"""The Compare view: what changed from a baseline capture to this one."""

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.comparison import model
from nnxprof.processing.comparison.compare import compare
from nnxprof.processing.loading.capture import Capture
from nnxprof.report.dashboard.views.shared import Query, selected_by
from nnxprof.report.data.comparison import ComparisonData, ModuleData
from nnxprof.report.data.encoding import Inlined
from nnxprof.report.wording.verdicts import (
    counted_rates,
    drift_note,
    exact_changes,
    sharding_text,
    shows_net,
    sides,
    verdict_text,
)


class Change:
    def __init__(self, change: model.Change) -> None:
        self.change: Inlined[model.Change] = Inlined(change)
        self.verdict_text: str = verdict_text(change)


class ModuleChange:
    def __init__(self, row: model.ModuleChange) -> None:
        self.data: Inlined[ModuleData] = Inlined(ModuleData(row))
        self.verdict_text: str = verdict_text(row)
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
        self.step: Change = Change(comparison.step)
        self.idle: Change = Change(comparison.idle)
        self.modules: list[ModuleChange] = list(map(ModuleChange, comparison.modules))
        self.sides: str | None = sides(comparison)
        self.exact: list[str] = [*exact_changes(comparison), *counted_rates(comparison)]
        self.drift: str | None = drift_note(comparison)
        self.shows_net: bool = shows_net(comparison)
