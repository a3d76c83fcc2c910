"""A comparison as JSON."""

from typing import Any

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import is_within_depth
from nnxprof.processing.comparison.model import Change, ComparisonResult, ModuleChange
from nnxprof.report.data.encoding import Inlined, json_data
from nnxprof.report.data.profile import SCHEMA
from nnxprof.report.wording.verdicts import headline


class ModuleData:
    def __init__(self, row: ModuleChange) -> None:
        self.path: str = row.path  # These two come first.
        self.class_name: str | None = row.class_name
        self.change: Inlined[ModuleChange] = Inlined(row)


class ComparisonData:
    def __init__(self, comparison: ComparisonResult, depth: int | None = None) -> None:
        self.schema: int = SCHEMA
        self.summary: str = headline(comparison)
        self.judged: bool = comparison.is_judged
        self.culprit: str | None = comparison.culprit.path if comparison.culprit else None
        self.before_steps: int = comparison.before_steps
        self.after_steps: int = comparison.after_steps
        self.step: Change = comparison.step
        self.idle: Change = comparison.idle
        self.machine_ratio: float | None = comparison.machine
        self.before_predicted: bool = comparison.plans[0] is not None
        self.after_predicted: bool = comparison.plans[1] is not None
        self.judged_per: str = comparison.counted.unit if comparison.counted else "steps"
        self.modules: list[ModuleData] = [
            ModuleData(row) for row in comparison.modules if is_within_depth(row.path, depth)
        ]
        self.warnings: tuple[Notice, ...] = comparison.warnings


def comparison_data(comparison: ComparisonResult, depth: int | None = None) -> dict[str, Any]:
    return dict(json_data(ComparisonData(comparison, depth)))
