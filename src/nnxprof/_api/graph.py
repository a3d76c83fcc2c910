"""The public face of a connectivity graph."""

import json
from dataclasses import replace

from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.by_module import graph
from nnxprof.processing.by_module.graph_builder import module_graph, op_graph
from nnxprof.processing.program.model import Program
from nnxprof.report.data.programs import OPTIMISED, graph_data
from nnxprof.report.exports.graph import to_dot, to_mermaid


class Graph:
    """What feeds what.

        for edge in graph.edges:
            print(edge.source, edge.target, edge.dtype, edge.shape)

    A node has `id`, `kind`, `label` and `path`. A module's `id` is its path.
    """

    def __init__(self, data: graph.GraphData) -> None:
        self._data = data
        self.nodes = data.nodes
        self.edges = data.edges

    def to_dot(self) -> str:
        """For Graphviz: `dot -Tsvg`."""
        return to_dot(self._data)

    def to_mermaid(self) -> str:
        """For a `mermaid` block in Markdown."""
        return to_mermaid(self._data)

    def to_json(self) -> str:
        """An object with `nodes` and `edges`."""
        return json.dumps(graph_data(self._data))

    def _repr_markdown_(self) -> str:
        """JupyterLab draws Mermaid."""
        return f"```mermaid\n{self.to_mermaid().rstrip()}\n```"

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes and {len(self.edges)} edges>"


def build_graph(
    program: Program,
    attributor: OpAttributor,
    depth: int | None,
    ops: str | None,
    title: str | None = None,
    finest: graph.GraphData | None = None,
) -> Graph:
    if ops is not None:
        if depth is not None:
            raise NnxprofError("A graph of one module's ops has no depth. Give one or the other.")
        return Graph(replace(op_graph(program, attributor, ops), title=title))
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise NnxprofError(
            f"The depth is {depth!r}. Give a whole number: 0 for the roots, 1 for their children."
        )
    finest = finest or module_graph(program, attributor)
    if finest.is_optimised:
        title = f"{title}. {OPTIMISED}" if title else OPTIMISED
    return Graph(replace(graph.to_depth(finest, depth), title=title))
