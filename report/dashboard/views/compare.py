"""The Compare view: what changed from a baseline capture to this one."""

from nnxprof.processing.comparison.compare import compare as compare_profiles
from nnxprof.processing.loading.capture import Capture
from nnxprof.report.dashboard.views.query import Json, Query, selection_of
from nnxprof.report.data.comparison import comparison_data
from nnxprof.report.wording.verdicts import sides


def compare(baseline: Capture, capture: Capture, query: Query) -> Json:
    selections = selection_of(baseline, query), selection_of(capture, query)
    comparison = compare_profiles(baseline.profile, capture.profile, *selections)
    return comparison_data(comparison) | {"sides": sides(comparison)}
