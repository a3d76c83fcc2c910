"""The module tree: its order, its subtrees and their sums."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import SPECIAL_ROWS, depth_of, known_path, parent_of
from nnxprof.processing.base.tables import Bools, Floats, Ints
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.profile.model import ModuleNode, Profile

DEEPEST = 200  # A trace whose scopes nest deeper than this is refused.

_UNKNOWN = ModuleRecord()


def build_tree(paths: Iterable[str], records: Mapping[str, ModuleRecord]) -> tuple[ModuleNode, ...]:
    """`paths` and their ancestors, depth first. Siblings keep their order, bracketed rows last."""
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for path in paths:
        if depth_of(path) > DEEPEST:
            raise NnxprofError(f"its scopes nest more than {DEEPEST} deep. Use fewer levels.")
        while path and path not in children[parent := parent_of(path)]:
            children[parent][path] = None
            path = parent
    roots = [path for path in children[""] if path not in SPECIAL_ROWS]
    roots += [path for path in SPECIAL_ROWS if path in children[""]]
    modules: list[ModuleNode] = []
    waiting = [(path, -1) for path in reversed(roots)]
    while waiting:
        path, row = waiting.pop()
        waiting += [(child, len(modules)) for child in reversed(children.get(path, {}))]
        modules.append(ModuleNode(path, row, records.get(path, _UNKNOWN)))
    return tuple(modules)


def with_descendants(modules: Sequence[ModuleNode], own: Floats) -> Floats:
    """`own`, which has a row for each module, with each row's descendants added to it."""
    sums = own.copy()
    for row in range(len(sums) - 1, 0, -1):
        if (parent := modules[row].parent) >= 0:
            sums[parent] += sums[row]
    return sums


def subtree(profile: Profile, path: str | None) -> range:
    """The rows of a module and its descendants, or all rows."""
    if path is None:
        return range(len(profile.modules))
    rows = profile.subtrees
    return rows[path if path in rows else known_path(path, list(rows))]


def in_subtree(profile: Profile, path: str | None, modules: Ints) -> Bools:
    rows = subtree(profile, path)
    return (modules >= rows.start) & (modules < rows.stop)
