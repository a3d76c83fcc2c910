"""The readers' helpers for a trace's planes: their threads, and the devices they stand for."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from nnxprof.processing.base.tables import Frozen, Ints
from nnxprof.processing.hardware import chips
from nnxprof.processing.profile.model import Device
from nnxprof.processing.xplane.events import Events
from nnxprof.processing.xplane.space import Plane, Space
from nnxprof.processing.xplane.wire import Damaged


class Thread(Frozen, frozen=True, eq=False):
    """The events of one line, be it a host's thread or a device's stream."""

    plane: Plane
    name: str
    events: Events
    names: Ints  # Into `plane.names`.
    starts: Ints
    ends: Ints

    def named(self, pattern: str) -> Ints:
        """The rows whose whole name matches."""
        matches = self.plane.matching(pattern)
        if not matches.any():
            return np.zeros(0, np.intp)
        return np.flatnonzero(matches.take(self.names))


def threads(
    plane: Plane,
    numbers: Sequence[str] = (),
    texts: Sequence[str] = (),
    named: tuple[str, ...] = ("",),
) -> Iterator[Thread]:
    """The lines whose names start with one of `named`. A damaged one is noted and passed over."""
    for line in plane.lines():
        if line.name.startswith(named):
            try:
                events = line.events(numbers, texts)
            except Damaged as error:
                plane.space.damage = error
                continue
            names = plane.name_numbers(events.metadata_id)
            yield Thread(plane, line.name, events, names, *line.times(events))
            del events, names  # Free them before the next line is decoded.


def host_threads(space: Space, numbers: Sequence[str], texts: Sequence[str]) -> Iterator[Thread]:
    """Yield the host's threads. Each is decoded once for the backend's reader and `HostReader`."""
    for plane in space.named("/host:CPU"):
        yield from threads(plane, numbers, texts)


def accelerator_planes(space: Space) -> list[Plane]:
    """The GPUs' or TPUs' planes that have events, in order, without a TPU's sparse cores."""
    numbered = [
        (int(match[1]), plane)
        for plane in space.planes
        if (match := re.fullmatch(r"/device:[GT]PU:(\d{1,9})", plane.name)) and plane.has_events()
    ]
    return [plane for _, plane in sorted(numbered, key=lambda pair: pair[0])]


def gpu_device(plane: Plane) -> Device:
    name = plane.stats.get("gpu_device_name")
    stats = ("compute_cap_major", "compute_cap_minor", "core_count", "clock_rate", "memory_size")
    major, minor, cores, kilohertz, memory = (int(_rate(plane, stat, 1) or 0) for stat in stats)
    model = name if isinstance(name, str) and name else None
    facts = chips.GpuFacts(model, (major, minor), cores, kilohertz * 1e3, memory)
    if str(plane.stats.get("device_vendor")).upper() == "AMD":
        return Device(0, _name(plane), chips.amd(facts))
    return Device(0, _name(plane), chips.nvidia(facts, _rate(plane, "memory_bandwidth", 1)))


def tpu_device(plane: Plane) -> Device:
    name = plane.stats.get("device_type_string")
    model = name if isinstance(name, str) else None
    chip = chips.tpu(model)
    rate = _rate(plane, "peak_teraflops_per_second", 1e12) or chip.flops_per_s
    bandwidth = _rate(plane, "peak_hbm_bw_gigabytes_per_second", 1e9) or chip.bytes_per_s
    chip = chip._replace(model=model, flops_per_s=rate, bytes_per_s=bandwidth)
    return Device(0, _name(plane), chip)


def _name(plane: Plane) -> str:
    return plane.name.removeprefix("/device:")


def _rate(plane: Plane, stat: str, unit: float) -> float | None:
    value = plane.stats.get(stat)
    return value * unit if isinstance(value, int | float) and 0 < value * unit < math.inf else None
