"""Tells nnxprof's own functions among the Python tracer's events.

Such an event names only a file, a line and a function, so it is looked up in our source. The line
is left aside, since another release may have recorded the trace.
"""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_FRAME = re.compile(r"\$?(\w+\.py):\d+ (\w+)")


def is_own_frame(name: str) -> bool:
    match = _FRAME.fullmatch(name)
    return match is not None and f"def {match[2]}(" in _source_of(match[1])


@cache
def _source_of(file_name: str) -> str:
    return "".join(x.read_text(encoding="utf-8") for x in _files() if x.name == file_name)


@cache
def _files() -> list[Path]:
    specs = (find_spec(f"nnxprof.{package}") for package in ("capture", "_api", "_cli"))
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    return [file for folder in folders for file in folder.rglob("*.py")]
