"""What every view of a capture shares: the filters' choices, the warnings and the findings."""

import numpy as np

from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.paths import PHASES
from nnxprof.processing.profile.model import NO_STEP, Profile
from nnxprof.processing.profile.programs import program_runs, programs_apart
from nnxprof.processing.profile.selection import EVERYTHING, device_names
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.tables import distinct
from nnxprof.report.dashboard.views.query import Json, Query
from nnxprof.report.data.profile import findings_data, warnings_data
from nnxprof.report.wording.plans import limit, predicted_for


def overview(capture: Capture, query: Query) -> Json:
    profile = capture.profile
    apart = programs_apart(profile, EVERYTHING)
    return {
        "backend": profile.backend,
        "hosts": [host.name for host in profile.hosts],
        "devices": device_names(profile),
        "device_model": summary(profile).device_model,
        "programs": [name for name, _, _ in program_runs(profile, EVERYTHING)],
        "first_program": next((profile.programs[x].name for x in apart), None),
        "steps": np.setdiff1d(profile.runs.step, [NO_STEP]).tolist(),
        "step_numbers": profile.step_numbers,
        "phases": [PHASES[phase] for phase in distinct(profile.module_times.phase).tolist()],
        "plan": _plan(profile),
        "warnings": warnings_data(profile.warnings),
        "findings": findings_data(profile, EVERYTHING),
    }


def _plan(profile: Profile) -> Json | None:
    if not (plan := profile.plan):
        return None
    return {
        "title": predicted_for(plan),
        "fits": plan.fits,
        "needed_bytes": plan.needed_bytes,
        "usable_bytes": plan.usable_bytes,
        "limit": limit(plan, profile.backend),
    }
