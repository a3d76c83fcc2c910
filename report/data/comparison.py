"""A comparison as JSON."""

from typing import Any

from nnxprof.processing.base.paths import is_within_depth
from nnxprof.processing.comparison.model import Change, ComparisonResult, ModuleChange
from nnxprof.report.data.profile import SCHEMA, warnings_data
from nnxprof.report.wording.verdicts import headline


def comparison_data(comparison: ComparisonResult, depth: int | None = None) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "summary": headline(comparison),
        "judged": comparison.is_judged,
        "culprit": comparison.culprit.path if comparison.culprit else None,
        "before_steps": comparison.before_steps,
        "after_steps": comparison.after_steps,
        "step": _change_data(comparison.step),
        "idle": _change_data(comparison.idle),
        "machine_ratio": comparison.machine,
        "before_predicted": comparison.plans[0] is not None,
        "after_predicted": comparison.plans[1] is not None,
        "judged_per": comparison.counted.unit if comparison.counted else "steps",
        "modules": [
            _module_data(row) for row in comparison.modules if is_within_depth(row.path, depth)
        ],
        "warnings": warnings_data(comparison.warnings),
    }


def _change_data(change: Change) -> dict[str, Any]:
    return {
        "before_ms": change.before_ms,
        "after_ms": change.after_ms,
        "verdict": change.verdict,
        "ratio": change.ratio,
        "net_ms": change.net_ms,
        "judged": change.judged,
    }


def _module_data(row: ModuleChange) -> dict[str, Any]:
    return {
        "path": row.path,
        "class": row.class_name,
        **_change_data(row),
        "before_phases": row.before_phases,
        "after_phases": row.after_phases,
        "phase": row.phase,
        "before_flops": row.before_flops,
        "after_flops": row.after_flops,
        "before_params": row.before_params,
        "after_params": row.after_params,
        "before_peak_bytes": row.before_peak_bytes,
        "after_peak_bytes": row.after_peak_bytes,
        "before_collective_bytes": row.before_collective_bytes,
        "after_collective_bytes": row.after_collective_bytes,
        "before_specs": row.before_specs,
        "after_specs": row.after_specs,
    }
