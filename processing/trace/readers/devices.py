"""An accelerator's name and peak rates, from its plane."""

import math
import re

from nnxprof.processing.profile.model import Device
from nnxprof.processing.xplane.space import Plane, Space

# The makers' dense 16-bit tensor TFLOP/s, or 32-bit for a GPU without tensor cores. The first
# match wins. A name is safer than a compute capability, which cards of any speed share.
_NVIDIA_TFLOPS = {
    r"B200": 2250,
    r"H[12]00 NVL": 835,
    r"H100 PCIe": 756,
    r"H[128]00": 989,
    r"A[18]00": 312,
    r"L40S": 362,
    r"L4": 121,
    r"A10": 125,
    r"V100.PCIE": 112,
    r"V100": 125,
    r"T4": 65,
    r"RTX 4090": 165,
    r"RTX 3090": 71,
    r"GTX 1080 Ti": 11.3,
}
# AMD's planes have no name and understate the bandwidth. By compute capability and the number of
# compute units: the model, its TFLOP/s and its TB/s.
_AMD: dict[tuple[int, int, int], tuple[str, float | None, float]] = {
    (9, 4, 304): ("AMD Instinct MI300X", 1307, 5.3),
    (9, 4, 228): ("AMD Instinct MI300A", 981, 5.3),
    (9, 5, 256): ("AMD Instinct MI350 series", None, 8.0),
}


def accelerator_planes(space: Space) -> list[Plane]:
    """The GPUs' or TPUs' planes that have events, in order, without a TPU's sparse cores."""
    numbered = [
        (int(match[1]), plane)
        for plane in space.planes
        if (match := re.fullmatch(r"/device:[GT]PU:(\d{1,9})", plane.name)) and plane.has_events()
    ]
    return [plane for _, plane in sorted(numbered, key=lambda pair: pair[0])]


def gpu(plane: Plane) -> Device:
    name = plane.stats.get("gpu_device_name")
    model = name if isinstance(name, str) and name else None
    if str(plane.stats.get("device_vendor")).upper() == "AMD":
        stats = ("compute_cap_major", "compute_cap_minor", "core_count")
        major, minor, cores = (int(_rate(plane, stat, 1) or 0) for stat in stats)
        model, tflops, terabytes = _AMD.get((major, minor, cores), (model, None, None))
        bandwidth = terabytes and terabytes * 1e12
    else:
        known = (v for k, v in _NVIDIA_TFLOPS.items() if re.search(rf"\bG?{k}\b", model or ""))
        tflops, bandwidth = next(known, None), _rate(plane, "memory_bandwidth", 1)
    return Device(0, _name(plane), model, tflops and tflops * 1e12, bandwidth)


def tpu(plane: Plane) -> Device:
    model = plane.stats.get("device_type_string")
    return Device(
        0,
        _name(plane),
        model if isinstance(model, str) else None,
        _rate(plane, "peak_teraflops_per_second", 1e12),
        _rate(plane, "peak_hbm_bw_gigabytes_per_second", 1e9),
    )


def _name(plane: Plane) -> str:
    return plane.name.removeprefix("/device:")


def _rate(plane: Plane, stat: str, unit: float) -> float | None:
    value = plane.stats.get(stat)
    return value * unit if isinstance(value, int | float) and 0 < value * unit < math.inf else None
