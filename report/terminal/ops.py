"""The ops of a step as a table for the terminal, one row for each."""

from nnxprof.processing.base import units
from nnxprof.processing.base.text import shortened
from nnxprof.processing.base.units import figure
from nnxprof.processing.profile.ops import WholeOp, what_it_computes, whole_ops
from nnxprof.processing.profile.selected import Selected
from nnxprof.report.terminal.lines import Text, table
from nnxprof.report.terminal.profile import time_title

_TITLES = (
    *("floor", "what", "module", "kind", "phase", "in flight", "FLOP/s", "B/s", "regs"),
    *("occupancy", "source", "op"),
)
_TEXTS = ("what", "module", "kind", "phase", "source", "op")
_MODULE_WIDTH = 48


def ops_lines(selected: Selected, path: str | None, sort: str | None, most: int) -> list[Text]:
    """Those that a module or its children have a part in, or all."""
    selected = selected.in_steps
    ops = whole_ops(selected, path, sort or "total")
    rows = [_cells(op, selected) for op in ops[:most]]
    titles = [time_title(selected), *_TITLES]
    said = [n for n in range(len(titles)) if {row[n] for row in rows} - {"", units.UNKNOWN}]
    lines = table(
        [titles[n] for n in said],
        [[row[n] for n in said] for row in rows],
        left={column for column, n in enumerate(said) if titles[n] in _TEXTS},
    )
    if any(len(op.paths) > 1 for op in ops[:most]):
        lines.append(Text("+N: that many more modules share the op. Its figures are whole.", "dim"))
    if len(ops) > most:
        lines.append(Text(f"and {len(ops) - most:,} more. `--top N` lists N.", "dim"))
    return lines if ops else [Text("No op ran in this selection.")]


def _cells(op: WholeOp, selected: Selected) -> list[str]:
    def per_step(ms: float | None) -> str:
        return figure(None if ms is None else selected.per_step(ms))

    return [
        per_step(op.ms),
        per_step(op.floor_ms),
        what_it_computes(op, selected) or units.UNKNOWN,
        shortened(op.paths[0], _MODULE_WIDTH) + (f" +{len(op.paths) - 1}" if op.paths[1:] else ""),
        op.kind,
        op.phase,
        per_step(op.in_flight_ms),
        units.count(op.flops_per_s),
        units.count(op.bytes_per_s),
        units.count(op.registers),
        units.UNKNOWN if op.occupancy is None else f"{op.occupancy:.0%}",
        op.source or units.UNKNOWN,
        op.name,
    ]
