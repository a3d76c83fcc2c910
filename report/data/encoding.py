"""Turns results into JSON's values, and flat rows into CSV."""

import csv
import io
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from nnxprof.processing.base.text import printable

# The fields whose key in JSON is not their name. None leaves a field out.
JSON_KEYS = {"class_name": "class", "scale": None, "row": None}

_Value = TypeVar("_Value")


class Inlined(Generic[_Value]):
    """In JSON, the fields of `value` stand in this field's place. Later fields replace them."""

    def __init__(self, value: _Value) -> None:
        self.value = value


def json_data(value: Any) -> Any:
    """Convert `value` to lists and dicts. A named tuple or object becomes a dict of its fields."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if type(value) in (list, tuple):
        return list(map(json_data, value))
    if isinstance(value, Mapping):
        return {key: json_data(each) for key, each in value.items()}
    data = {}
    names = getattr(value, "_fields", None) or getattr(value, "__struct_fields__", None)
    for name in names or vars(value):
        each = getattr(value, name)
        if isinstance(each, Inlined):
            data.update(json_data(each.value))
        elif key := JSON_KEYS.get(name, name):
            data[key] = json_data(each)
    return data


def to_csv(flat: list[dict[str, Any]]) -> str:
    """Return the rows as CSV. An unknown value is an empty cell."""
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
