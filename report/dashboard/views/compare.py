"""The Compare view: what changed from a baseline capture to this one."""

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.comparison.compare import compare as compare_profiles
from nnxprof.processing.comparison.model import has_changed
from nnxprof.processing.loading.capture import Capture
from nnxprof.report.dashboard.views.query import Json, Query, selected_by
from nnxprof.report.data.comparison import comparison_data
from nnxprof.report.wording.verdicts import (
    counted_rates,
    drift_note,
    exact_changes,
    sharding_text,
    shows_net,
    sides,
    verdict_text,
)


def compare(baseline: Capture, capture: Capture, query: Query) -> Json:
    try:
        before = selected_by(baseline, query)
    except NnxprofError as error:
        raise NnxprofError(f"In the baseline, {query.get('baseline')}: {error}") from None
    comparison = compare_profiles(before, selected_by(capture, query))
    data = comparison_data(comparison)
    changes = (comparison.step, comparison.idle, *comparison.modules)
    for row, change in zip((data["step"], data["idle"], *data["modules"]), changes, strict=True):
        row["verdict_text"] = verdict_text(change)
    for row, module in zip(data["modules"], comparison.modules, strict=True):
        row |= {"changed": has_changed(module), "sharding": sharding_text(module)}
    return data | {
        "sides": sides(comparison),
        "exact": [*exact_changes(comparison), *counted_rates(comparison)],
        "drift": drift_note(comparison),
        "shows_net": shows_net(comparison),
    }
