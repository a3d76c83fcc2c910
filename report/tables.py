"""A profile's rows in a chosen layout, as data and as text from the same figures."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.loading.details import self_time_by
from nnxprof.processing.profile.layout import Layout, arranged
from nnxprof.processing.profile.selected import Selected
from nnxprof.report.data.profile import flat_rows, marked_rows
from nnxprof.report.terminal.lines import Text, plain, table
from nnxprof.report.terminal.profile import line_cells, part_table, shown_rows


class Table(list[dict[str, Any]]):
    """Rows with totals over the steps and devices. Printed, they are for one step on one device."""

    def __init__(self, rows: Sequence[dict[str, Any]], text: Sequence[Text]) -> None:
        super().__init__(rows)
        self._text = text

    def __repr__(self) -> str:
        return plain(self._text)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def laid_out(
    capture: Capture, selected: Selected, layout: Layout, depth: int | None = None
) -> tuple[list[dict[str, Any]], list[Text]]:
    profile = capture.profile
    if layout.splits_rows:
        if depth is not None:
            raise NnxprofError(f"Times by {layout.by} are for every level. Choose no depth.")
        parts = self_time_by("function" if layout.by == "function" else "source", capture, selected)
        if layout.sort or layout.top:
            parts = sorted(parts, key=lambda part: -part.ms)[: layout.top]
        rows = [{"path": x.path, layout.by: x.name, "self_ms": x.ms} for x in parts]
        return marked_rows(rows, profile), part_table(parts, selected, layout.by)
    lines = arranged(shown_rows(selected, depth), selected, layout)
    flat = flat_rows([replace(line.figures, path=line.name) for line in lines])
    rows = [row | {"members": line.members} for row, line in zip(flat, lines, strict=True)]
    return marked_rows(rows, profile), table(*line_cells(lines, selected, layout))
