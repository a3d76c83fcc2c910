"""What every view of a capture shares: the filters' choices, and the warnings."""

from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.base.tables import distinct
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.model import Profile
from nnxprof.processing.profile.programs import program_runs, programs_apart
from nnxprof.processing.profile.selected import device_names
from nnxprof.processing.profile.summary import device_model
from nnxprof.report.dashboard.views.query import Json, Query
from nnxprof.report.data.profile import warnings_data
from nnxprof.report.wording.plans import added_remat, limit, predicted_for, verdict


def overview(capture: Capture, query: Query) -> Json:
    profile = capture.profile
    apart = programs_apart(capture.everything)
    return {
        "backend": profile.backend,
        "hosts": [host.name for host in profile.hosts],
        "devices": device_names(profile),
        "device_model": device_model(capture.everything),
        "programs": [name for name, _, _ in program_runs(capture.everything)],
        "first_program": next((profile.programs[x].name for x in apart), None),
        "phases": [PHASES[phase] for phase in distinct(profile.module_times.phase).tolist()],
        "plan": _plan(profile),
        "warnings": warnings_data(profile.warnings),
    }


def _plan(profile: Profile) -> Json | None:
    if not (plan := profile.plan):
        return None
    return {
        "title": predicted_for(plan),
        "fits": plan.fits,
        "verdict": verdict(plan).capitalize(),
        "needed_bytes": plan.needed_bytes,
        "usable_bytes": plan.usable_bytes,
        "limit": limit(plan, profile.backend),
        "remat": added_remat(plan),
    }
