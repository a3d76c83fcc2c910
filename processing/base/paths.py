"""A module's path, such as `GPT/blocks.0/attn`, and the phases of a step.

Paths are plain strings, since users see and type them. Only this file takes one apart.
"""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Generic, Literal, TypeVar

from nnxprof.processing.base.errors import NnxprofError

Phase = Literal["forward", "backward", "recompute", "optimizer", "other"]
PHASES: tuple[Phase, ...] = ("forward", "backward", "recompute", "optimizer", "other")

# The rows of time that belongs to no module.
OPTIMIZER = "[optimizer]"
OUTSIDE = "[outside modules]"
TRANSFERS = "[transfers]"
UNATTRIBUTED = "[unattributed]"
SPECIAL_ROWS = (OPTIMIZER, OUTSIDE, TRANSFERS, UNATTRIBUTED)

_LAYER_NUMBER = re.compile(r"(?<=[._])\d+(?=/|$)")

_Row = TypeVar("_Row")


def is_special(path: str) -> bool:
    """Whether `path` is a bracketed row such as `[optimizer]`, or a function below one."""
    return path.partition("/")[0] in SPECIAL_ROWS


def path_part(name: str) -> str:
    """Escape the slashes in `name`, so that it can be one part of a path."""
    return name.replace("%2F", "%252F").replace("/", "%2F")


def parts_of(path: str) -> list[str]:
    return path.split("/")


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def parent_of(path: str) -> str:
    """Return the parent's path, which is empty for a root."""
    return path.rpartition("/")[0]


def child_of(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def depth_of(path: str) -> int:
    """Return the number of levels below the root, whose own depth is 0."""
    return path.count("/")


def lineage(path: str) -> list[str]:
    """The paths from the root down to `path`: `GPT`, `GPT/blocks.0`, `GPT/blocks.0/attn`."""
    return list(accumulate(parts_of(path), "{}/{}".format))


def pattern_of(path: str) -> str:
    """Replace each layer's number with a star, as in `GPT/blocks.*/attn`."""
    return _LAYER_NUMBER.sub("*", path)


def next_layers(path: str) -> list[str]:
    """Return a copy of `path` for each layer number in it, with that number raised by one."""
    numbers = _LAYER_NUMBER.finditer(path)
    return [f"{path[: x.start()]}{int(x[0]) + 1}{path[x.end() :]}" for x in numbers]


def is_within(path: str, ancestor: str | None) -> bool:
    """Whether `path` is `ancestor` or below it. Everything is within None."""
    return ancestor is None or path == ancestor or path.startswith(f"{ancestor}/")


def common_ancestor(paths: Sequence[str]) -> str | None:
    """Return the deepest row that holds all of `paths`. It may be one of them."""
    shared = (x for x in lineage(paths[0]) if all(is_within(path, x) for path in paths))
    return max(shared, key=len, default=None)


def is_within_depth(path: str, depth: int | None) -> bool:
    """Whether `path` is at most `depth` levels below its root. None is any depth."""
    return depth is None or depth_of(path) <= depth


class UnknownModuleError(NnxprofError, KeyError):
    """Also a KeyError, so that `in` and `get` work on a mapping that raises it."""

    __str__ = NnxprofError.__str__  # KeyError's would put the message in quotes.


def known_path(path: str, paths: Collection[str]) -> str:
    """Return `path` if it is among `paths`. Otherwise raise an error that suggests the nearest."""
    if path in paths:
        return path
    typed = str(path).strip("/")
    if typed in paths:
        return typed
    ends = [known for known in paths if known.lower().endswith(f"/{typed.lower()}")]
    nearest = ends or difflib.get_close_matches(typed[:500], list(paths), cutoff=0.5)
    if nearest:
        raise UnknownModuleError(f"No module {path!r}. Did you mean {_either(nearest)}?")
    roots = [known for known in paths if not parent_of(known)]
    advice = f"Paths start with {_either(roots)}." if roots else "There are no modules."
    raise UnknownModuleError(f"No module {path!r}. {advice}")


def _either(paths: list[str]) -> str:
    *others, last = map(repr, paths[:4])
    return f"{', '.join(others)} or {last}" if others else last


class ByPath(Mapping[str, _Row], Generic[_Row]):
    """A read-only dict of modules, which answers a mistyped path with the nearest ones."""

    def __init__(self, rows: Mapping[str, _Row]) -> None:
        self._rows = rows

    def __getitem__(self, path: str) -> _Row:
        return self._rows[known_path(path, self._rows)]

    def __contains__(self, path: object) -> bool:
        return path in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return repr(self._rows)
