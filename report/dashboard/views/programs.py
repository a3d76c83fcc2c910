"""The views of one whole program: its graph, its memory and its sharding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nnxprof.processing.base.paths import lineage
from nnxprof.processing.by_module.graph import Node, collapse
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.loading.details import finest_graph, program_memory, program_to_draw
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.sharding import (
    Collective,
    Traffic,
    Weight,
    by_axes,
    collectives,
    selected_mesh,
    traffic,
    weights_by_module,
)
from nnxprof.processing.program.model import Shape
from nnxprof.report.dashboard.views.shared import Query, selected_by
from nnxprof.report.data.encoding import Inlined
from nnxprof.report.data.programs import OPTIMISED, Memory

# The browser picks the selected module's buffers and collectives from this many.
_MOST_BUFFERS = 5000
_MOST_COLLECTIVES = 2000
_TOTALS = ("count", "ms", "exposed_ms")  # The fields of `Collective` that are totals.


class GraphEdge(NamedTuple):
    source: str
    target: str
    label: str


class Graph(NamedTuple):
    program: str | None
    note: str | None
    nodes: Sequence[Node]
    edges: list[GraphEdge]


def graph(capture: Capture, query: Query) -> Graph:
    """Return the most detailed graph. The browser expands and collapses its modules."""
    selected = selected_by(capture, query)
    if main_program(selected) == NO_PROGRAM:
        return Graph(program=None, note=None, nodes=[], edges=[])
    name, opened = program_to_draw(capture, selected)
    finest = finest_graph(opened)
    # Minor nodes, such as a lone activation, are kept inside modules and dropped around them.
    outside = {node.id for node in finest.nodes if node.path is None}
    finest = collapse(replace(finest, minor=finest.minor & outside), lambda path: True)
    edges = [GraphEdge(x.source, x.target, str(Shape(x.dtype, x.shape))) for x in finest.edges]
    return Graph(name, OPTIMISED if finest.is_optimised else None, finest.nodes, edges)


def memory(capture: Capture, query: Query) -> Memory:
    return Memory(program_memory(capture, selected_by(capture, query)), buffers=_MOST_BUFFERS)


class MeshAxis(NamedTuple):
    name: str
    size: int


class ShardingRow(NamedTuple):
    path: str
    traffic: Inlined[Traffic]
    axes: dict[str, Traffic]


class ShardedWeight(NamedTuple):
    path: str
    axes: Sequence[Sequence[str]] | None  # See `WeightRecord.axes`.
    weight: Inlined[Weight]


class Sharding:
    """The mesh, what each module communicates in one step on one device, and its weights."""

    def __init__(self, capture: Capture, query: Query) -> None:
        selected = selected_by(capture, query).in_steps
        rows = collectives(selected)
        mesh = selected_mesh(selected)
        weights = weights_by_module(selected)
        below: dict[str, list[Collective]] = defaultdict(list)
        for row in rows:
            for path in lineage(row.path):
                below[path].append(row)
        shown = {*below, *(above for path in weights for above in lineage(path))}

        def sums(members: list[Collective]) -> Traffic:
            return Traffic._make(map(selected.per_step, traffic(members)))

        def along(members: list[Collective]) -> dict[str, Traffic]:
            return {axes or "unknown": sums(each) for axes, each in by_axes(members).items()}

        def per_step(row: Collective) -> Collective:
            totals: dict[str, Any] = {key: selected.per_step(getattr(row, key)) for key in _TOTALS}
            return replace(row, **totals)

        self.mesh: list[MeshAxis] | None = list(map(MeshAxis._make, mesh.items())) if mesh else None
        self.axes: dict[str, Traffic] = along(rows)
        self.modules: list[ShardingRow] = [
            ShardingRow(module.path, Inlined(sums(below[module.path])), along(below[module.path]))
            for module in capture.profile.modules
            if module.path in shown
        ]
        self.weights: list[ShardedWeight] = [
            ShardedWeight(path, row.axes, Inlined(Weight.of(row)))
            for path, own in weights.items()
            for row in own
        ]
        # A collective's `bytes` are for one execution.
        self.collectives: list[Collective] = list(map(per_step, rows[:_MOST_COLLECTIVES]))
