"""Reads the arguments of a view's request."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.selected import Selected

Json = dict[str, Any]
Query = Mapping[str, str]

_Number = TypeVar("_Number")


def selected_by(capture: Capture, query: Query) -> Selected:
    names = {key: query.get(key) for key in ("program", "phase", "host", "device")}
    return capture.everything.select(step=number(query, "step", int), **names)


def number(query: Query, key: str, kind: Callable[[str], _Number]) -> _Number | None:
    if key not in query:
        return None
    try:
        if abs(float(query[key])) < 2**31:
            return kind(query[key])
    except ValueError:
        pass
    raise NnxprofError(f"{query[key]!r} is no value for {key}. Check the link.")
