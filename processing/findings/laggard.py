"""`slow-host` and `slow-device`: one host or device works much longer than its peers."""

from collections.abc import Iterator

import numpy as np

from nnxprof.processing.base.tables import split, total
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import LEAST_STEPS, Check, Finding, Unclaimed, holder
from nnxprof.processing.findings.slow_sibling import LEAST_EXCESS_MS, slow_rows
from nnxprof.processing.profile.model import COLLECTIVE, NO_STEP, Profile
from nnxprof.processing.profile.programs import main_program, namesakes
from nnxprof.processing.profile.selected import Selected

_SLOW_DEVICE = 1.25
_SLOW_CPU_DEVICE = 2.5  # One host's CPU devices take turns on its cores.


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """Time in collectives does not count, because the peers wait there for the slow one."""
    if len(selected.devices) < 2 or len(selected.steps) < LEAST_STEPS:
        return
    profile, runs = selected.profile, selected.runs
    runs = runs.take(np.isin(runs.program, namesakes(profile, main_program(selected))))
    # A device that takes no part in the step is no peer.
    takes_part = np.bincount(runs.device, minlength=len(profile.devices)) > 0
    times, step = selected.times, selected.step_of(selected.times)
    work = times.ms * ((times.kind != COLLECTIVE) & (step != NO_STEP))
    steps = int(step.max(initial=0)) + 1
    place = times.device.astype(np.int64) * steps + step.clip(0)
    on_devices = total(place, work, len(takes_part) * steps).reshape(-1, steps)
    on_devices = on_devices[:, on_devices.any(axis=0)]
    if not on_devices.size:
        return
    hosts = np.array([device.host for device in profile.devices])
    for unit, owners in (("host", hosts), ("device", np.arange(len(hosts)))):
        members = [rows for rows in split(np.where(takes_part, owners, -1)) if takes_part[rows[0]]]
        if len(members) < 2:
            continue
        ms = np.array([on_devices[rows].mean(axis=0) for rows in members])
        factor = _SLOW_CPU_DEVICE if (profile.backend, unit) == ("cpu", "device") else _SLOW_DEVICE
        if slow := list(slow_rows(ms, factor, LEAST_EXCESS_MS)):
            slowest, slow_ms, usual_ms = max(slow, key=lambda outlier: outlier[1])
            devices = members[slowest]
            weights = takes_part / (len(devices) - takes_part.sum())
            weights[devices] = 1 / len(devices)
            excess = total(times.module, work * weights[times.device], len(profile.modules))
            name, path = _name(profile, unit, int(owners[devices[0]])), holder(profile, excess)
            where = f", mostly in {path}" if path else ""
            message = (
                f"{unit.capitalize()} {name} works for {duration(slow_ms)} a step where the others "
                f"work for {duration(usual_ms)} (+{duration(slow_ms - usual_ms)}){where}. Check "
                "that data and work are sharded evenly, and that it is neither throttled nor "
                "shared."
            )
            waiting = [op for op in unclaimed.ops.values() if op.kind == "collective"]
            unclaimed.claim_ms(waiting, slow_ms - usual_ms)
            yield Finding(f"slow-{unit}", message, slow_ms - usual_ms, path)
            return


def _name(profile: Profile, unit: str, number: int) -> str:
    if unit == "host":
        return profile.hosts[number].name
    device = profile.devices[number]
    several = len(profile.hosts) > 1
    return f"{device.name} of {profile.hosts[device.host].name}" if several else device.name


CHECK = Check(("slow-host", "slow-device"), _find)
