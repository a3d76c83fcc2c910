"""Comparing two captures."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from nnxprof._api.profile import Profile, load
from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import ByPath
from nnxprof.processing.comparison import model
from nnxprof.processing.comparison.compare import compare
from nnxprof.report.data.comparison import comparison_data
from nnxprof.report.terminal.comparison import comparison_lines
from nnxprof.report.terminal.lines import plain
from nnxprof.report.wording.verdicts import headline


class Comparison:
    """What `nnxprof.diff` returns. Figures are for one step on one device.

    docs/comparing.md says what each one means.
    """

    def __init__(self, _data: model.ComparisonResult) -> None:
        self._data = _data

    @property
    def summary(self) -> str:
        """The answer in one line."""
        return headline(self._data)

    @property
    def culprit(self) -> str | None:
        """The path of the deepest module that explains most of a slowdown."""
        return self._data.culprit.path if self._data.culprit else None

    @property
    def step(self) -> model.Change:
        """The whole step: its `before_ms`, `after_ms`, `verdict`, `ratio` and `net_ms`."""
        return self._data.step

    @cached_property
    def modules(self) -> Mapping[str, model.ModuleChange]:
        """The change in each row of either capture: time, phases, FLOPs, parameters and memory."""
        return ByPath({row.path: row for row in self._data.modules})

    @property
    def warnings(self) -> list[Notice]:
        """The warnings about this comparison. Each has a `code` and a `message`."""
        return list(self._data.warnings)

    def to_dict(self) -> dict[str, Any]:
        """What `nnxprof diff --format json` prints."""
        return comparison_data(self._data)

    def __repr__(self) -> str:
        return plain(comparison_lines(self._data))


def diff(
    before: Profile | str | os.PathLike[str], after: Profile | str | os.PathLike[str]
) -> Comparison:
    """Compares two captures module by module, and names the one behind a slowdown.

        print(nnxprof.diff("logs/before", "logs/after"))

    Args:
        before: A profile, a part of one from `select`, or any path that `nnxprof.load` takes.
        after: The same.
    """
    old, new = (each if isinstance(each, Profile) else load(each) for each in (before, after))
    return Comparison(compare(old._selected, new._selected))
