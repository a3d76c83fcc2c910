"""A `Profile` as the JSON of each dashboard view.

The attributes of a view's class are its JSON. `frontend/generate.py` writes the frontend's types
from their annotations, so every attribute needs one. None means unknown.
"""

import json
from collections.abc import Callable

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.loading.capture import Capture
from nnxprof.report.dashboard.views import compare, details, modules, programs, shared, timeline
from nnxprof.report.dashboard.views.shared import Query
from nnxprof.report.data.encoding import json_data

VIEWS: dict[str, Callable[[Capture, Query], object]] = {
    "overview": shared.Overview,
    "modules": modules.Modules,
    "details": details.Details,
    "ops": details.ops,
    "ir": details.Ir,
    "origins": details.origins,
    "timeline": timeline.Timeline,
    "graph": programs.graph,
    "memory": programs.memory,
    "sharding": programs.Sharding,
}


def answer(name: str, capture: Capture, query: Query, baseline: Capture | None = None) -> str:
    """The JSON of the view `name`."""
    if name == "compare" and baseline:
        view: object = compare.Comparison(baseline, capture, query)
    elif name in VIEWS:
        view = VIEWS[name](capture, query)
    else:
        raise NnxprofError(f"There is no view {name!r} of one capture. Reload the page.")
    return as_json(view)


def as_json(view: object) -> str:
    return json.dumps(json_data(view), allow_nan=False, separators=(",", ":"))
