"""A `Profile` as the JSON of each dashboard view. `frontend/src/data/types.ts` has the shapes."""

import json

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.loading.capture import Capture
from nnxprof.report.dashboard.views import (
    compare,
    details,
    modules,
    overview,
    programs,
    sharding,
    timeline,
)
from nnxprof.report.dashboard.views.query import Query

_VIEWS = {
    "overview": overview.overview,
    "modules": modules.modules,
    "details": details.details,
    "ops": details.ops,
    "ir": details.ir,
    "origins": details.origins,
    "timeline": timeline.timeline,
    "graph": programs.graph,
    "memory": programs.memory,
    "sharding": sharding.sharding,
}


def answer(name: str, capture: Capture, query: Query, baseline: Capture | None = None) -> str:
    """The JSON of the view `name`."""
    if name == "compare" and baseline:
        view = compare.compare(baseline, capture, query)
    elif name in _VIEWS:
        view = _VIEWS[name](capture, query)
    else:
        raise NnxprofError(f"There is no view {name!r} of one capture. Reload the page.")
    return json.dumps(view, allow_nan=False, separators=(",", ":"))
