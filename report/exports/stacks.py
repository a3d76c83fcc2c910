"""The module tree as call stacks, which is how flame graphs take it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.paths import PHASES, Phase
from nnxprof.processing.base.tables import group, total
from nnxprof.processing.profile.selected import Selected
from nnxprof.report.wording.plans import predicted_for


class StackFrame(NamedTuple):
    path: str
    file: str | None
    line: int | None


class StackSample(NamedTuple):
    """A module's own part in one phase, for one step on one device."""

    stack: tuple[int, ...]  # Frames, from the root.
    phase: Phase
    ms: float
    flops: float
    bytes: float


@dataclass(frozen=True)
class Stacks:
    title: str
    frames: list[StackFrame]
    samples: list[StackSample]  # In the order of the tree.


def module_stacks(selected: Selected, depth: int | None) -> Stacks:
    """Return the modules as stacks. A module below `depth` counts as its ancestor at that depth."""
    profile, selected = selected.profile, selected.in_steps
    frames: list[StackFrame] = []
    stacks: list[tuple[int, ...]] = []
    for module in profile.modules:
        stack = stacks[module.parent] if module.parent >= 0 else ()
        if depth is None or len(stack) <= depth:
            stack += (len(frames),)
            file, _, line = (module.record.source or "").rpartition(":")
            place = (file, int(line)) if line.isdecimal() else (None, None)
            frames.append(StackFrame(module.path, *place))
        stacks.append(stack)

    times = selected.times
    leaves = np.array([stack[-1] for stack in stacks], np.int64)
    representatives, group_ids = group(leaves[times.module], times.phase)
    sums = (
        (total(group_ids, values, len(representatives)) * selected.per_step(1)).tolist()
        for values in (times.ms, times.flops, times.bytes)
    )
    places = times.module[representatives].tolist(), times.phase[representatives].tolist()
    samples = [
        StackSample(stacks[module], PHASES[phase], ms, flops, moved)
        for module, phase, ms, flops, moved in zip(*places, *sums, strict=True)
    ]
    title = "One step on one device" + (f". {predicted_for(profile.plan)}" if profile.plan else "")
    return Stacks(title, frames, samples)
