"""An accelerator's name and peak rates, from its plane."""

import math
import re
from dataclasses import replace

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
        return Device.of(_name(plane), hardware.amd(facts))
    device = Device.of(_name(plane), hardware.nvidia(facts))
    return replace(device, peak_bytes_per_s=_rate(plane, "memory_bandwidth", 1))


def tpu(plane: Plane) -> Device:
    name = plane.stats.get("device_type_string")
    model = name if isinstance(name, str) else None
    chip = hardware.tpu(model)
    rate = _rate(plane, "peak_teraflops_per_second", 1) or chip.tflops
    bandwidth = _rate(plane, "peak_hbm_bw_gigabytes_per_second", 1e-3) or chip.terabytes_per_s
    return Device.of(
        _name(plane), chip._replace(name=model, tflops=rate, terabytes_per_s=bandwidth)
    )


def _name(plane: Plane) -> str:
    return plane.name.removeprefix("/device:")


def _rate(plane: Plane, stat: str, unit: float) -> float | None:
    value = plane.stats.get(stat)
    return value * unit if isinstance(value, int | float) and 0 < value * unit < math.inf else None
