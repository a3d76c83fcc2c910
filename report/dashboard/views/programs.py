"""The views of one whole program."""

from dataclasses import replace

from nnxprof.processing.by_module.graph import collapse
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.loading.details import finest_graph, program_memory, program_to_draw
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.program.model import Shape
from nnxprof.report.dashboard.views.query import Json, Query, selected_by
from nnxprof.report.data.graph import OPTIMISED, graph_data
from nnxprof.report.data.memory import memory_data

# The browser picks the selected module's from these.
_MOST_BUFFERS = 5000


def graph(capture: Capture, query: Query) -> Json:
    """The finest graph. The browser opens and closes its modules."""
    selected = selected_by(capture, query)
    if main_program(selected) == NO_PROGRAM:
        return {"program": None, "note": None, "nodes": [], "edges": []}
    name, opened = program_to_draw(capture, selected)
    finest = finest_graph(opened)
    # Minor nodes, such as a lone activation, are kept inside modules and dropped around them.
    outside = {node.id for node in finest.nodes if node.path is None}
    finest = collapse(replace(finest, minor=finest.minor & outside), lambda path: True)
    return {
        "program": name,
        "note": OPTIMISED if finest.is_optimised else None,
        "nodes": graph_data(finest)["nodes"],
        "edges": [
            {"source": source, "target": target, "label": str(Shape(dtype, dims))}
            for source, target, dims, dtype in finest.edges
        ],
    }


def memory(capture: Capture, query: Query) -> Json:
    return memory_data(program_memory(capture, selected_by(capture, query)), buffers=_MOST_BUFFERS)
