"""The table of what each module of an inspected model computes."""

from collections.abc import Sequence
from typing import NamedTuple

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.text import printable
from nnxprof.processing.base.units import UNKNOWN
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.report.terminal.lines import plain, table

_MOST_SHAPES = 3


class InspectedRow(NamedTuple):
    path: str
    record: ModuleRecord
    flops: int
    vjp_flops: int | None
    recompute_flops: int | None
    complete: bool
    vjp_complete: bool


def inspection_text(rows: Sequence[InspectedRow], warnings: Sequence[Notice]) -> str:
    titles = ["Path", "Class", "Inputs", "Outputs", "Params", "FLOPs", "VJP FLOPs"]
    if any(row.recompute_flops for row in rows):
        titles.append("Recomputed")
    lines = table(titles, [_cells(row)[: len(titles)] for row in rows], left={0, 1, 2, 3})
    return "\n".join([plain(lines), *(f"! {printable(notice.message)}" for notice in warnings)])


def _cells(row: InspectedRow) -> list[str]:
    return [
        row.path,
        (row.record.class_name or UNKNOWN) + _times(row.record),
        _shapes(row.record.inputs),
        _shapes(row.record.outputs),
        _count(row.record.params),
        _count(row.flops, row.complete),
        _count(row.vjp_flops, row.vjp_complete),
        _count(row.recompute_flops, row.vjp_complete),
    ]


def _times(record: ModuleRecord) -> str:
    return f" ×{record.calls}" if record.calls and record.calls > 1 else ""


def _shapes(shapes: tuple[str, ...] | None) -> str:
    if not shapes:
        return UNKNOWN
    more = [f"+{len(shapes) - _MOST_SHAPES}"] if len(shapes) > _MOST_SHAPES else []
    return " ".join([*shapes[:_MOST_SHAPES], *more])


def _count(number: int | None, complete: bool = True) -> str:
    return UNKNOWN if number is None else f"{'' if complete else '>= '}{number:,}"
