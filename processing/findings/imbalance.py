"""Finds the one among equals that takes much longer: a layer, a device or a host."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Literal

import numpy as np

from nnxprof.processing.base.paths import is_within, name_of
from nnxprof.processing.base.tables import Floats, Ints, split, total
from nnxprof.processing.findings.model import Laggard, SlowSibling
from nnxprof.processing.findings.outliers import (
    LEAST_EXCESS_MS,
    LEAST_SIBLINGS,
    LEAST_STEPS,
    LayerTimes,
    lower_median,
    slow_rows,
)
from nnxprof.processing.findings.shares import holder
from nnxprof.processing.profile.model import COLLECTIVE, NO_STEP, ModuleNode, Profile
from nnxprof.processing.profile.programs import main_program, namesakes
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.tree import subtree

_SLOW_DEVICE = 1.25
_SLOW_CPU_DEVICE = 2.5  # One host's CPU devices take turns on its cores.


def slow_siblings(selected: Selected) -> Iterator[SlowSibling]:
    profile = selected.profile
    if not (alike := families(profile.modules)):
        return
    times = LayerTimes(selected)
    named: list[str] = []
    for slow in (each for family in alike for each in times.slow_among(family)):
        path = profile.modules[slow.row].path
        if not any(is_within(path, outer) for outer in named):
            named.append(path)
            yield SlowSibling(
                slow.ms - slow.usual_ms,
                path,
                slow.ms,
                slow.usual_ms,
                len(slow.others),
                slow.flops_ratio,
                _inner_path(profile, lower_median(times.self_ms.T), slow.row, slow.others),
            )


def laggards(selected: Selected) -> Iterator[Laggard]:
    """The others wait for a laggard in their collectives, so time in those does not count."""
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
    levels: dict[Literal["host", "device"], Ints] = {"host": hosts, "device": np.arange(len(hosts))}
    for unit, owners in levels.items():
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
            name = _name(profile, unit, int(owners[devices[0]]))
            yield Laggard(
                slow_ms - usual_ms, unit, name, slow_ms, usual_ms, holder(profile, excess)
            )
            return


def families(modules: tuple[ModuleNode, ...]) -> list[Ints]:
    """Siblings of one class, size, shapes and number of calls, outer ones first."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for row, module in enumerate(modules):
        record, name = module.record, name_of(module.path)
        stem = name.rstrip("0123456789")
        if record.inputs is not None:
            alike = (record.class_name, record.params, record.inputs, record.outputs, record.calls)
            members[module.parent, stem, alike].append(row)
    return [np.array(rows) for rows in members.values() if len(rows) >= LEAST_SIBLINGS]


def _inner_path(profile: Profile, own: Floats, row: int, others: Ints) -> str | None:
    path, excess = profile.modules[row].path, np.zeros(len(own))
    rows = {module.path: number for number, module in enumerate(profile.modules)}
    for inner in subtree(profile, path):
        tail = profile.modules[inner].path.removeprefix(path)
        twins = [rows.get(profile.modules[other].path + tail) for other in others.tolist()]
        excess[inner] = own[inner] - lower_median(
            np.array([0 if x is None else own[x] for x in twins])
        )
    inner_path = holder(profile, excess)
    return inner_path if inner_path != path else None


def _name(profile: Profile, unit: str, number: int) -> str:
    if unit == "host":
        return profile.hosts[number].name
    device = profile.devices[number]
    several = len(profile.hosts) > 1
    return f"{device.name} of {profile.hosts[device.host].name}" if several else device.name
