"""Rows that are added up together: equal numbered layers, and the modules of one class."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from nnxprof.processing.paths import name_of, parent_of, parts_of
from nnxprof.processing.profile.modules import Module

_NUMBERED = re.compile(r"(.*?)[._]?\d+")
_FEWEST_FOLDED = 3


class Fold(NamedTuple):
    name: str  # "blocks", or "mlp".
    members: Sequence[Module]

    @property
    def differs(self) -> list[bool]:
        """For each level of their paths, whether it tells the members apart."""
        levels = zip(*(parts_of(row.path) for row in self.members), strict=True)
        return [len(set(names)) > 1 for names in levels]

    @property
    def pattern(self) -> str:
        """Such as "GPT/blocks.*/mlp"."""
        parts = zip(parts_of(self.members[0].path), self.differs, strict=True)
        return "/".join(re.sub(r"\d+$", "*", part) if varies else part for part, varies in parts)


def folds(rows: Sequence[Module]) -> Iterator[Fold]:
    """One for each set of equal numbered layers, and one for each part that they share."""
    stems = _repeats(rows)
    patterns: dict[str, tuple[Hashable, ...]] = {"": ()}  # Paths, less the layers' numbers.
    alike = defaultdict(list)
    for row in rows:
        part = stems.get(row.path, (name_of(row.path), None))
        patterns[row.path] = (*patterns[parent_of(row.path)], part)
        alike[patterns[row.path]].append(row)
    for members in (each for each in alike.values() if len(each) > 1):
        first = members[0]
        name = stems.get(first.path, (name_of(first.path),))[0] or first.class_name or "layers"
        yield Fold(name, members)


def odd_ones(rows: Sequence[Module]) -> Iterator[tuple[list[str], list[str]]]:
    """For each list of layers, those that fold and those of the same class that do not."""
    stems = _repeats(rows)
    lists: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for row in rows:
        if numbered := _NUMBERED.fullmatch(name_of(row.path)):
            equal, odd = lists[parent_of(row.path), numbered[1], row.class_name]
            (equal if row.path in stems else odd).append(row.path)
    return ((equal, odd) for equal, odd in lists.values() if len(equal) > len(odd) > 0)


def by_class(rows: Sequence[Module]) -> dict[str, list[Module]]:
    members = defaultdict(list)
    for row in rows:
        if row.class_name:
            members[row.class_name].append(row)
    return members


def _repeats(rows: Sequence[Module]) -> dict[str, tuple[str, Hashable]]:
    """For each layer that has enough equal siblings: its name without the number, and its form."""
    parents = {parent_of(row.path) for row in rows}
    siblings = defaultdict(list)
    for row in rows:
        if numbered := _NUMBERED.fullmatch(name_of(row.path)):
            # Without a record, only its work tells Dense_0 from a Dense_1 of another size.
            work = row.flops if row.params is None and row.path not in parents else None
            form = (row.class_name, row.params, str(row.inputs), str(row.outputs), work)
            siblings[parent_of(row.path), numbered[1], form].append(row.path)
    return {
        path: (stem, form)
        for (_, stem, form), paths in siblings.items()
        if len(paths) >= _FEWEST_FOLDED
        for path in paths
    }
