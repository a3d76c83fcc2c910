"""A program's graph and peak memory as JSON, and its memory as flat rows for CSV."""

from collections.abc import Mapping
from typing import Any

from nnxprof.processing.by_module.graph import GraphData
from nnxprof.processing.by_module.memory.arguments import Kind
from nnxprof.processing.by_module.memory.assignment import Totals
from nnxprof.processing.by_module.memory.peak import Buffer, Moment
from nnxprof.processing.by_module.memory.summary import MemorySummary, ModuleMemory
from nnxprof.report.data.encoding import Inlined, json_data

OPTIMISED = "Drawn from the optimised program, in which XLA may have merged or moved work"


class Memory:
    """A program's memory on one device, with `depth` levels of modules and the largest buffers."""

    def __init__(self, memory: MemorySummary, depth: int | None = None, buffers: int = 100) -> None:
        self.program: str = memory.program
        self.total_bytes: int = memory.totals.total_bytes
        self.totals: Inlined[Totals] = Inlined(memory.totals)
        self.host: list[dict[str, str | int]] = [
            {"path": path, "kind": kind, "bytes": held} for path, kind, held in memory.on_host()
        ]
        self.kinds: Mapping[Kind, int] = memory.kinds
        self.modules: list[ModuleMemory] = memory.to_depth(depth)
        self.buffers: list[Buffer] = memory.largest(buffers)
        self.course: tuple[Moment, ...] = memory.course


def memory_rows(memory: MemorySummary, depth: int | None = None) -> list[dict[str, Any]]:
    """Return a row for each module, with a column for each kind of memory."""
    return [
        {"path": path, "peak_bytes": peak_bytes, "self_bytes": self_bytes}
        | {f"{kind}_bytes": held for kind, held in kinds.items()}
        for path, peak_bytes, self_bytes, kinds in memory.to_depth(depth)
    ]


def graph_data(graph: GraphData) -> dict[str, Any]:
    """Return the JSON of a graph. It must be collapsed already, so that it has no minor nodes."""
    title = {"title": graph.title} if graph.title else {}
    return {**title, "nodes": json_data(graph.nodes), "edges": json_data(graph.edges)}
