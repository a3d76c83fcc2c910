"""Which rows a table has, and in which order: folded, by class, sorted or cut short."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import name_of, parent_of, parts_of
from nnxprof.processing.base.tables import Frozen, median
from nnxprof.processing.profile.modules import Module, combined
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.tree import build_tree

GROUPINGS = ("path", "class", "function", "source")
SORTS: dict[str, Callable[[Module], float | None]] = {
    "total": lambda row: row.total_ms,
    "self": lambda row: row.self_ms,
    "fwd": lambda row: row.phases.get("forward", 0),
    "bwd": lambda row: row.phases.get("backward", 0),
    "remat": lambda row: row.phases.get("recompute", 0),
    "floor": lambda row: row.floor_ms,
    "collective": lambda row: row.collective_ms,
    "params": lambda row: row.params,
    "flops": lambda row: row.flops,
    "flops/s": lambda row: row.flops_per_s,
    "bytes/s": lambda row: row.bytes_per_s,
    "model": lambda row: row.model_flops,
    "mfu": lambda row: row.model_utilization,
    "memory": lambda row: row.peak_bytes,
}
_NUMBERED = re.compile(r"(.*?)[._]?\d+")
_FEWEST_FOLDED = 3
FAR_MORE = 2  # A layer with over this many times its siblings' FLOPs is not their equal.


class Layout(Frozen, frozen=True):
    by: str = "path"
    sort: str | None = None
    top: int | None = None
    fold: bool = True
    wide: bool = False  # Whether text shows every column and row, rather than the main ones.

    def __post_init__(self) -> None:
        if self.by not in GROUPINGS:
            raise NnxprofError(f"Cannot group by {self.by!r}. Choose {', '.join(GROUPINGS)}.")
        sorts = ("self",) if self.splits_rows else tuple(SORTS)
        if self.sort not in (None, *sorts):
            raise NnxprofError(
                f"Rows by {self.by} cannot be sorted by {self.sort!r}. Choose {', '.join(sorts)}."
            )
        if self.top is not None and not (isinstance(self.top, int) and self.top > 0):
            raise NnxprofError(f"The top {self.top!r} rows are no table. Give a number from 1.")

    @property
    def splits_rows(self) -> bool:
        """Whether its rows are parts of modules' self times. See `self_time_by`."""
        return self.by in ("function", "source")

    @property
    def is_tree(self) -> bool:
        return self.by == "path" and self.sort is None and self.top is None


TREE = Layout()


class Line(NamedTuple):
    name: str  # A path, a pattern such as "GPT/blocks.*", or a class.
    members: int  # How many modules are added up in it.
    figures: Module


def arranged(rows: Sequence[Module], selected: Selected, layout: Layout) -> list[Line]:
    """Lay out `rows`, given in tree order. A sort puts the largest first and the unknown last."""
    if layout.by == "class":
        groups = by_class(rows).items()
        lines = [Line(name, len(members), combined(members, selected)) for name, members in groups]
        lines += [Line(row.path, 1, row) for row in rows if not row.class_name and row.self_ms]
    else:
        lines = _folded(rows, selected) if layout.fold else [Line(row.path, 1, row) for row in rows]
    if layout.is_tree:
        return lines
    figure = SORTS[layout.sort or "self"]
    lines.sort(key=lambda line: 1 if (value := figure(line.figures)) is None else -value)
    return lines[: layout.top]


def _folded(rows: Sequence[Module], selected: Selected) -> list[Line]:
    lines = {row.path: Line(row.path, 1, row) for row in rows}
    for fold in folds(rows):
        line = Line(fold.pattern, len(fold.members), combined(fold.members, selected))
        lines.update((row.path, line) for row in fold.members)
    # A part that only a later layer has goes under the fold too, so each line gets a place anew.
    places = {"": ""}
    placed: dict[str, Line] = {}
    for row in rows:
        line = lines[row.path]
        if line.figures.path == row.path:
            places[row.path] = f"{places[parent_of(row.path)]}/{len(placed)}".lstrip("/")
            placed[places[row.path]] = line
        else:
            places[row.path] = places[line.figures.path]
    return [placed[node.path] for node in build_tree(placed, {})]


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
    """Yield a fold for each set of equal numbered layers, and for each submodule they share."""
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


def odd_ones(
    rows: Sequence[Module], fewest: int = _FEWEST_FOLDED
) -> Iterator[tuple[list[str], list[str]]]:
    """For each list of layers, those that fold and those of the same class that do not."""
    stems = _repeats(rows, fewest)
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


def heavier_layers(rows: Sequence[Module]) -> Iterator[tuple[str, float]]:
    """The layers that run far more FLOPs than the others of their list, and how many times."""
    flops = {row.path: row.flops or 0 for row in rows}
    for equal, odd in odd_ones(rows, fewest=2):
        usual = median([flops[path] for path in equal])
        yield from ((x, flops[x] / usual) for x in odd if flops[x] > FAR_MORE * usual > 0)


def _repeats(
    rows: Sequence[Module], fewest: int = _FEWEST_FOLDED
) -> dict[str, tuple[str, Hashable]]:
    """Map each layer with enough equal siblings to its name without the number, and its form."""
    parents = {parent_of(row.path) for row in rows}
    siblings = defaultdict(list)
    for row in rows:
        if numbered := _NUMBERED.fullmatch(name_of(row.path)):
            # Without a record, only its work tells Dense_0 from a Dense_1 of another size.
            work = row.flops if row.params is None and row.path not in parents else None
            # Layers with parameters and FLOPs to compare may differ in a mask or a dtype.
            shapes = None if row.params and row.flops else (str(row.inputs), str(row.outputs))
            form = (row.class_name, row.params, shapes, work)
            siblings[parent_of(row.path), numbered[1], form].append(row)
    stems: dict[str, tuple[str, Hashable]] = {}
    for (_, stem, form), members in siblings.items():
        usual = sorted(row.flops or 0 for row in members)[(len(members) - 1) // 2]
        # The first layer often does less, as its input needs no gradient.
        equal = [x for x in members if usual / FAR_MORE <= (x.flops or 0) <= usual * FAR_MORE]
        if len(equal) >= fewest:
            stems |= {row.path: (stem, form) for row in equal}
    return stems
