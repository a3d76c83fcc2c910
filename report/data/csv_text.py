"""Flat rows as CSV."""

import csv
import io
from typing import Any

from nnxprof.processing.base.text import printable


def to_csv(flat: list[dict[str, Any]]) -> str:
    """An unknown value is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(flat[0] if flat else ["path"])
    writer.writerows(map(_inert, record.values()) for record in flat)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that looks like a formula, unless it starts with a quote."""
    if not isinstance(value, str):
        return value
    quote = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
    return quote + printable(value)
