"""A graph of modules and arrays, and how it collapses."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from nnxprof.processing.base.paths import depth_of, lineage, name_of


class Node(NamedTuple):
    """A module, a group of the ops between a module's children, one op, an input or an output."""

    id: str  # A module's is its path.
    kind: Literal["module", "ops", "op", "input", "output"]
    label: str
    path: str | None = None  # The module that it is, or that its ops belong to.


class Edge(NamedTuple):
    """An array, as it leaves `source`."""

    source: str
    target: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class GraphData:
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]
    # Nodes that only pass one array on, such as an activation between two layers. They give a
    # collapsed module's result its shape, and are left out where they would be seen.
    minor: frozenset[str] = frozenset()
    title: str | None = None  # A plan's title says that it is predicted.
    is_optimised: bool = False  # Whether it is drawn from what XLA left, rather than from the code.


def packed(graph: GraphData) -> str:
    """Return the graph as JSON for a capture's record. It refers to nodes by their positions."""
    number = {node.id: position for position, node in enumerate(graph.nodes)}
    edges = [(number[x.source], number[x.target], x.shape, x.dtype) for x in graph.edges]
    minor = sorted(number[name] for name in graph.minor if name in number)
    return json.dumps([graph.nodes, edges, minor], separators=(",", ":"))


def unpacked(text: str) -> GraphData | None:
    """Read what `packed` wrote. Return None if the text is empty or damaged."""
    try:
        rows, links, minor = json.loads(text)
        nodes = [Node(str(a), kind, str(b), path and str(path)) for a, kind, b, path in rows]
        edges = [
            Edge(nodes[source].id, nodes[target].id, tuple(map(int, shape)), str(dtype))
            for source, target, shape, dtype in links
        ]
        return GraphData(tuple(nodes), tuple(edges), frozenset(nodes[x].id for x in minor))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return None


def module_node(path: str) -> Node:
    return Node(path, "module", name_of(path), path)


def collapse(finest: GraphData, is_expanded: Callable[[str], bool]) -> GraphData:
    """The graph in which each outermost module that is not expanded is one node."""
    shown = {node.id: _shown(node, is_expanded) for node in finest.nodes}
    edges = [
        edge._replace(source=shown[edge.source].id, target=shown[edge.target].id)
        for edge in finest.edges
        if shown[edge.source] != shown[edge.target]
    ]
    hidden = {name for name in finest.minor if shown[name].id == name}
    nodes = dict.fromkeys(node for node in shown.values() if node.id not in hidden)
    edges = list(dict.fromkeys(_bypass(edges, hidden)))
    return replace(finest, nodes=tuple(nodes), edges=tuple(edges), minor=frozenset())


def to_depth(finest: GraphData, depth: int | None) -> GraphData:
    """Depth 0 has each root as one node, and depth 1 its children. None has the innermost."""
    return collapse(finest, lambda path: depth is None or depth_of(path) < depth)


def _shown(node: Node, is_expanded: Callable[[str], bool]) -> Node:
    for path in lineage(node.path) if node.path else ():
        if not is_expanded(path):
            return module_node(path)
    return node


def _bypass(edges: list[Edge], hidden: set[str]) -> Iterable[Edge]:
    targets: dict[str, list[str]] = defaultdict(list)
    for edge in edges:
        targets[edge.source].append(edge.target)
    for edge in edges:
        if edge.source in hidden:
            continue
        reached = [edge.target]
        for target in reached:
            if target in hidden:
                reached.extend(later for later in targets[target] if later not in reached)
            else:
                yield edge._replace(target=target)
