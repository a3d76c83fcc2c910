"""Predicts the programs of a real trace from their HLO, beside what they took."""

from typing import NamedTuple

import numpy as np

from nnxprof.processing.format.record import PlanRecord
from nnxprof.processing.hardware.targets import find_target
from nnxprof.processing.loading.capture import open_capture
from nnxprof.processing.planning.schedule import Schedule
from nnxprof.processing.profile.summary import total_floor_ms


class Score(NamedTuple):
    """For one run on one device."""

    program: str
    measured_ms: float  # The median run's busy time.
    floor_ms: float
    estimate_ms: float
    total_ms: float  # Measured, in the whole trace.

    @property
    def error(self):
        return self.estimate_ms / self.measured_ms - 1


def scores(path):
    """Heaviest first."""
    capture = open_capture(path, use_disk_cache=False)
    profile, found = capture.profile, []
    if profile.backend == "tpu":
        target, places = find_target("v6e-4"), [(0, 0), (0, 1), (1, 1), (1, 0)]
    else:
        target, places = find_target("8xH100"), [(0, number) for number in range(8)]
    target = target._replace(chip=profile.devices[0].chip)
    plan = PlanRecord(target.name, tuple(places), 0, False, {}, {})
    for number, row in enumerate(profile.programs):
        busy = profile.runs.busy_ms[profile.runs.program == number]
        if row.checksum is not None and busy.any():
            opened = capture.program(number)
            seconds = Schedule(opened.program, opened.attributor, target, plan).seconds
            floor = total_floor_ms(capture.everything.where(program=number)) / len(busy)
            found.append(Score(row.name, float(np.median(busy)), floor, seconds * 1e3, busy.sum()))
    return sorted(found, key=lambda each: -each.total_ms)
