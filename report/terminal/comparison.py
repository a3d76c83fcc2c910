"""A comparison as a table."""

from collections.abc import Callable

from nnxprof.processing.base import units
from nnxprof.processing.base.paths import Phase, is_special, is_within_depth
from nnxprof.processing.base.text import printable
from nnxprof.processing.base.units import figure
from nnxprof.processing.comparison.model import ComparisonResult, ModuleChange, has_changed
from nnxprof.report.terminal.lines import Cells, Text, cells_of, indented, table, warning_lines
from nnxprof.report.wording.verdicts import (
    comparison_facts,
    headline,
    sharding_text,
    shows_net,
    signed_text,
    verdict_text,
)

_PHASE_TITLES: dict[Phase, str] = {"forward": "fwd", "backward": "bwd", "recompute": "remat"}
_STYLES = {"slower": "red", "added": "red", "faster": "blue", "removed": "blue"}


def comparison_legend(comparison: ComparisonResult) -> str:
    span = "one step" if comparison.step.scale == 1 else "a step of the earlier size"
    if any(comparison.plans):
        return f"Times are ms for {span} on one device. A plan's are predicted."
    return (
        f"Times are mean ms for {span} on one device. Verdicts compare the quicker steps, and "
        "allow for noise."
    ) + (" net: the change that they rest on, without drift." if shows_net(comparison) else "")


def comparison_lines(comparison: ComparisonResult, depth: int | None = None) -> list[Text]:
    lines = [
        Text(printable(headline(comparison)), "bold"),
        *map(Text, comparison_facts(comparison)),
    ]
    if rows := timed_rows(comparison, depth):
        heading, *body = table(*comparison_cells(rows, indented, net=shows_net(comparison)))
        body = [
            Text(x.text, _STYLES.get(row.verdict, "")) for x, row in zip(body, rows, strict=True)
        ]
        lines += [Text(), heading, *body, Text(comparison_legend(comparison), "dim")]
    return [*lines, *warning_lines(comparison.warnings)]


def timed_rows(comparison: ComparisonResult, depth: int | None) -> list[ModuleChange]:
    rows = [row for row in comparison.modules if is_within_depth(row.path, depth)]
    return [
        row
        for row in rows
        if row.before_ms or row.after_ms or (has_changed(row) and not is_special(row.path))
    ]


def comparison_cells(rows: list[ModuleChange], label: Callable[[str], str], *, net: bool) -> Cells:
    """Return the comparison's table, without the columns that are empty."""
    columns = {
        "module": [label(row.path) for row in rows],
        "before": [figure(row.before_ms) for row in rows],
        "after": [figure(row.after_ms and row.scaled_after_ms) for row in rows],
        "change": [signed_text(row.scaled_after_ms - (row.before_ms or 0), figure) for row in rows],
        "verdict": [verdict_text(row) for row in rows],
        "net": [signed_text(row.net_ms or 0, figure) if net else "" for row in rows],
        **{title: [_phase(row, phase) for row in rows] for phase, title in _PHASE_TITLES.items()},
        "FLOPs": [_both(row.before_flops, row.after_flops, units.count) for row in rows],
        "params": [_both(row.before_params, row.after_params, units.count) for row in rows],
        "memory": [_both(row.before_peak_bytes, row.after_peak_bytes, units.size) for row in rows],
        "collectives": [
            _both(row.before_collective_bytes, row.after_collective_bytes, units.size)
            for row in rows
        ],
        "sharding": [sharding_text(row) for row in rows],
    }
    return cells_of(columns, left=("module", "verdict"), always=5)


def _phase(row: ModuleChange, phase: Phase) -> str:
    ran = phase in row.before_phases or phase in row.after_phases
    return signed_text(row.change_in(phase), figure) if ran else ""


def _both(before: int | None, after: int | None, spell: Callable[[int | None], str]) -> str:
    old, new = spell(before), spell(after)
    return f"{old} → {new}" if old != new else "" if before is None else old
