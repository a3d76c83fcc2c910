"""Finds the arrays that pile up from one pass of a block to the next."""

import functools
import os
import sysconfig
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nnxprof import capture
from nnxprof.capture.internals import private_jax

_JAX = (private_jax.FOLDER, capture.FOLDER, "<frozen")
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_LEAST_GROWTHS = 2  # After one, a loop may only be keeping its last result and the one before.
_WARM_UP = 2  # Passes in which a line's arrays may exist and not yet grow in number.

# How many arrays are alive, by the line that made them, and then by their shape and size.
Form = tuple[str, int]
Inventory = Mapping[str | None, Counter[Form]]


@dataclass(frozen=True)
class Leak:
    """Arrays of one shape, made on one line, whose number grows with each pass of a block."""

    shape: str  # "f32[8,64]"
    count: int  # Alive after the last pass.
    bytes: int  # Of them all, on the profiler's device.
    source: str | None  # "train.py:41"


def line_that_made(array: Any) -> str | None:
    """The user's line that made `array`, or failing that a library's."""
    return _source(array.traceback) if array.traceback else None


@functools.lru_cache(maxsize=1024)
def _source(traceback: Any) -> str | None:
    frames = [x for x in private_jax.frames_of(traceback) if not x[0].co_filename.startswith(_JAX)]
    own = [x for x in frames if not x[0].co_filename.startswith(_INSTALLED)]
    for code, offset in (own or frames)[:1]:
        return f"{os.path.basename(code.co_filename)}:{private_jax.line_of(code, offset)}"
    return None


@dataclass
class _Line:
    count: int
    passes: int = 0  # Since the first that left an array of this line alive.
    growths: int = 0  # In a row, up to the last pass.
    at_first_growth: Counter[Form] = field(default_factory=Counter)
    now: Counter[Form] = field(default_factory=Counter)


class Growth:
    """Follows one block. It goes by line, so that arrays of ever new shapes are found too."""

    def __init__(self) -> None:
        self._lines: dict[str | None, _Line] = {}

    def add_pass(self, inventory: Inventory) -> None:
        known, self._lines = self._lines, {}
        for source, forms in inventory.items():
            count = forms.total()
            line = self._lines[source] = known.get(source) or _Line(count)
            line.growths = line.growths + 1 if count > line.count else 0
            line.count, line.passes = count, line.passes + 1
            line.now = forms.copy() if line.growths else Counter()
            if line.growths <= 1:
                line.at_first_growth = line.now

    def leaks(self) -> Iterable[Leak]:
        for source, line in self._lines.items():
            if line.growths >= max(_LEAST_GROWTHS, line.passes - 1 - _WARM_UP):
                for (shape, size), count in line.now.items():
                    if count > line.at_first_growth[shape, size]:
                        yield Leak(shape, count, count * size, source)
