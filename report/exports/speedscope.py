"""A flame graph for speedscope: one of the whole step, and one of each phase."""

import json
from typing import Any

from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.base.version import VERSION
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.selected import Selected
from nnxprof.report.exports.stacks import StackFrame, StackSample, module_stacks

# speedscope recognises its own format by this URL, and never fetches it.
_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def export(capture: Capture, selected: Selected, depth: int | None) -> str:
    stacks = module_stacks(selected, depth)
    phases = {x: [sample for sample in stacks.samples if sample.phase == x] for x in PHASES}
    parts = [_profile(phase, samples) for phase, samples in phases.items() if samples]
    return json.dumps(
        {
            "$schema": _SCHEMA,
            "exporter": f"nnxprof@{VERSION}",
            "name": stacks.title,
            "activeProfileIndex": 0,
            "shared": {"frames": list(map(_frame, stacks.frames))},
            "profiles": [_profile("step", stacks.samples), *(parts if len(parts) > 1 else ())],
        }
    )


def _frame(frame: StackFrame) -> dict[str, Any]:
    source = {"file": frame.file, "line": frame.line} if frame.file else {}
    return {"name": frame.path, **source}


def _profile(name: str, samples: list[StackSample]) -> dict[str, Any]:
    weights = [sample.ms for sample in samples]
    return {
        "type": "sampled",
        "name": name,
        "unit": "milliseconds",
        "startValue": 0,
        "endValue": sum(weights),
        "samples": [sample.stack for sample in samples],
        "weights": weights,
    }
