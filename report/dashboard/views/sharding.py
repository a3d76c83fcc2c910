"""The Sharding view: the mesh, what each module communicates, and how its weights are split."""

from collections import defaultdict
from dataclasses import asdict

from nnxprof.processing.base.paths import lineage
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.sharding import (
    Collective,
    Weight,
    by_axes,
    collectives,
    selected_mesh,
    traffic,
    weights_by_module,
)
from nnxprof.report.dashboard.views.query import Json, Query, selected_by

_MOST_COLLECTIVES = 2000


def sharding(capture: Capture, query: Query) -> Json:
    """Figures are for one step on one device."""
    profile, selected = capture.profile, selected_by(capture, query).in_steps
    rows = collectives(selected)
    mesh = selected_mesh(selected)
    weights = weights_by_module(selected)
    below: dict[str, list[Collective]] = defaultdict(list)
    for row in rows:
        for path in lineage(row.path):
            below[path].append(row)
    shown = {*below, *(above for path in weights for above in lineage(path))}

    def sums(members: list[Collective]) -> Json:
        return {key: selected.per_step(value) for key, value in traffic(members)._asdict().items()}

    def along(members: list[Collective]) -> Json:
        return {axes or "unknown": sums(each) for axes, each in by_axes(members).items()}

    return {
        "mesh": mesh and [{"name": name, "size": size} for name, size in mesh.items()],
        "axes": along(rows),
        "modules": [
            {"path": module.path, **sums(below[module.path]), "axes": along(below[module.path])}
            for module in profile.modules
            if module.path in shown
        ],
        "weights": [
            {"path": path, "axes": row.axes, **asdict(Weight.of(row))}
            for path, own in weights.items()
            for row in own
        ],
        "collectives": [
            asdict(row)
            | {key: selected.per_step(getattr(row, key)) for key in ("count", "ms", "exposed_ms")}
            for row in rows[:_MOST_COLLECTIVES]
        ],
    }
