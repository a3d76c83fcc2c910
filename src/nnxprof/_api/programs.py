"""The public classes for one program's graph and memory."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import ByPath
from nnxprof.processing.by_module import graph
from nnxprof.processing.by_module.graph_builder import module_graph, op_graph
from nnxprof.processing.by_module.memory.arguments import Kind
from nnxprof.processing.by_module.memory.peak import Buffer, Moment
from nnxprof.processing.by_module.memory.summary import MemorySummary, ModuleMemory
from nnxprof.processing.program.model import Program
from nnxprof.report.data.programs import OPTIMISED, graph_data
from nnxprof.report.exports.graph import to_dot, to_mermaid
from nnxprof.report.terminal.memory import memory_text


class Graph:
    """The dataflow between a model's modules, or between the ops of one module.

        for edge in graph.edges:
            print(edge.source, edge.target, edge.dtype, edge.shape)

    A node has `id`, `kind`, `label` and `path`. A module's `id` is its path.
    """

    def __init__(self, data: graph.GraphData) -> None:
        self._data = data
        self.nodes = data.nodes
        self.edges = data.edges

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language. Draw it with `dot -Tsvg`."""
        return to_dot(self._data)

    def to_mermaid(self) -> str:
        """The graph as a Mermaid flowchart, for a `mermaid` block in Markdown."""
        return to_mermaid(self._data)

    def to_json(self) -> str:
        """The graph as a JSON object with `nodes` and `edges`."""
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


class MemoryReport:
    """Which modules hold a program's memory at its peak, on one device. It prints as a table.

    memory.total_bytes
    memory.modules["GPT/blocks.0"].kinds["activations"]
    memory.buffers[0].source
    """

    def __init__(self, summary: MemorySummary) -> None:
        self._summary = summary
        totals = summary.totals
        self.program = summary.program
        self.total_bytes = totals.total_bytes  # Arguments + outputs - aliases + temporaries.
        self.argument_bytes = totals.argument_bytes
        self.output_bytes = totals.output_bytes
        self.alias_bytes = totals.alias_bytes
        self.temp_bytes = totals.temp_bytes
        # These two are not part of `total_bytes`.
        self.constant_bytes = totals.constant_bytes
        self.host_bytes = totals.host_bytes
        self.kinds: Mapping[Kind, int] = summary.kinds
        self.modules: Mapping[str, ModuleMemory] = ByPath(summary.modules)
        self.buffers: Sequence[Buffer] = summary.buffers  # Largest first.
        self.host_buffers: Sequence[Buffer] = summary.host_buffers
        self.course: Sequence[Moment] = summary.course

    def __repr__(self) -> str:
        return memory_text(self._summary)
