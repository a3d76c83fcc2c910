"""An accelerator's name and peak rates, from its plane."""

import math
import re

from nnxprof.processing import hardware
from nnxprof.processing.profile.model import Device
from nnxprof.processing.xplane.space import Plane, Space


def accelerator_planes(space: Space) -> list[Plane]:
    """The GPUs' or TPUs' planes that have events, in order, without a TPU's sparse cores."""
    numbered = [
        (int(match[1]), plane)
        for plane in space.planes
        if (match := re.fullmatch(r"/device:[GT]PU:(\d{1,9})", plane.name)) and plane.has_events()
    ]
    return [plane for _, plane in sorted(numbered, key=lambda pair: pair[0])]


def sparse_core_planes(space: Space, tpu: Plane) -> list[Plane]:
    return space.named(f"{tpu.name} SparseCore")


def gpu(plane: Plane) -> Device:
    name = plane.stats.get("gpu_device_name")
    stats = ("compute_cap_major", "compute_cap_minor", "core_count", "clock_rate", "memory_size")
    major, minor, cores, kilohertz, memory = (int(_rate(plane, stat, 1) or 0) for stat in stats)
    model = name if isinstance(name, str) and name else None
    facts = hardware.GpuFacts(model, (major, minor), cores, kilohertz * 1e3, memory)
    if str(plane.stats.get("device_vendor")).upper() == "AMD":
        chip = hardware.amd(facts)
        bandwidth = chip.terabytes_per_s and chip.terabytes_per_s * 1e12
    else:
        chip, bandwidth = hardware.nvidia(facts), _rate(plane, "memory_bandwidth", 1)
    return Device(
        0, _name(plane), chip.name, chip.tflops and chip.tflops * 1e12, bandwidth, chip.speedups
    )


def tpu(plane: Plane) -> Device:
    name = plane.stats.get("device_type_string")
    model = name if isinstance(name, str) else None
    chip = hardware.tpu(model)
    rate = _rate(plane, "peak_teraflops_per_second", 1) or chip.tflops
    bandwidth = _rate(plane, "peak_hbm_bw_gigabytes_per_second", 1e-3) or chip.terabytes_per_s
    peaks = (rate and rate * 1e12, bandwidth and bandwidth * 1e12)
    return Device(0, _name(plane), model, *peaks, chip.speedups)


def _name(plane: Plane) -> str:
    return plane.name.removeprefix("/device:")


def _rate(plane: Plane, stat: str, unit: float) -> float | None:
    value = plane.stats.get(stat)
    return value * unit if isinstance(value, int | float) and 0 < value * unit < math.inf else None
