"""Accelerators' peak rates: dense, for one JAX device.

The figures are the makers', as XProf, XLA's target configs and JAX's `tpu_info` give them.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

# The kinds of matmul that have rates of their own.
PRECISIONS = ("float64", "float32", "16-bit", "float8", "int8", "4-bit")


class Chip(NamedTuple):
    name: str | None
    tflops: float | None  # For 16-bit matmuls.
    terabytes_per_s: float | None
    # The rate at each precision, over that at 16 bits. One that is absent is unknown.
    speedups: Mapping[str, float]
    vector_tflops: float | None = None  # For elementwise ops.
    cache_bytes: int | None = None  # Its largest cache. What a TPU keeps on the chip, XLA places.
    clock_ghz: float | None = None
    cache_terabytes_per_s: float | None = None


def _speedups(*ratios: float | None) -> dict[str, float]:
    return {name: ratio for name, ratio in zip(PRECISIONS, ratios, strict=True) if ratio}


# By default JAX multiplies float32 as TF32 where a GPU has that, and in one bfloat16 pass on TPU.
_ONLY_16_BIT = _speedups(None, None, 1, None, None, None)
_PASCAL = _speedups(1 / 32, 1, 1, None, 4, None)  # It has no tensor cores.
_VOLTA = _speedups(1 / 16, 1 / 8, 1, None, None, None)
_TURING = _speedups(None, 1 / 8, 1, None, 2, 4)
_AMPERE = _speedups(1 / 16, 1 / 2, 1, None, 2, 4)
_SMALL_AMPERE = _speedups(None, 1 / 2, 1, None, 2, 4)
_ADA = _speedups(None, 1 / 2, 1, 2, 2, 4)
# XLA accumulates in float32, which GeForce cards do at half their advertised rate.
_GEFORCE_30 = _speedups(None, 1 / 2, 1, None, 4, 8)
_GEFORCE = _speedups(None, 1 / 2, 1, 2, 4, 8)
_HOPPER = _speedups(1 / 16, 1 / 2, 1, 2, 2, None)
_BLACKWELL = _speedups(None, 1 / 2, 1, 2, 2, 4)
_BLACKWELL_ULTRA = _speedups(None, 1 / 2, 1, 2, None, None)
_CDNA3 = _speedups(1 / 8, 1 / 2, 1, 2, 2, None)
_CDNA4 = _speedups(None, None, 1, 2, 2, 4)

# 16-bit TFLOP/s by a pattern in the name. The first match wins. A card that is sold in several
# forms matches only at the name's end, since "RTX 4090 Laptop GPU" is another chip.
_NVIDIA = {
    r"GB300": (2500, _BLACKWELL_ULTRA),
    r"B300": (2250, _BLACKWELL_ULTRA),
    r"GB200": (2500, _BLACKWELL),
    r"B200": (2250, _BLACKWELL),
    r"H[128]00 NVL": (835, _HOPPER),
    r"H[18]00 PCIe": (756, _HOPPER),
    r"G?H[128]00": (989, _HOPPER),
    r"H20": (148, _speedups(None, 1 / 2, 1, 2, 2, None)),
    r"A[18]00": (312, _AMPERE),
    r"L40S": (362, _ADA),
    r"L40": (181, _ADA),
    r"L4": (121, _ADA),
    r"A40": (149.7, _SMALL_AMPERE),
    r"A10G": (70, _SMALL_AMPERE),
    r"A10": (125, _SMALL_AMPERE),
    r"V100.PCIE": (112, _VOLTA),
    r"V100": (125, _VOLTA),
    r"T4": (65, _TURING),
    r"RTX PRO 6000 Blackwell Workstation Edition": (503.8, _BLACKWELL),
    r"RTX 5090$": (209.5, _GEFORCE),
    r"RTX 4090$": (165.2, _GEFORCE),
    r"RTX 3090$": (71, _GEFORCE_30),
    r"GTX 1080 Ti": (11.3, _PASCAL),
}
# For any other, and for a MIG slice: 16-bit FLOPs for each core and clock cycle. These are the
# compute capabilities whose chips all have one rate. Among the others it differs up to sevenfold.
_NVIDIA_CORES = {
    (6, 1): (256, _PASCAL),
    (7, 0): (1024, _VOLTA),
    (8, 0): (2048, _AMPERE),
    (10, 0): (8192, _BLACKWELL),
    (10, 3): (8192, _BLACKWELL_ULTRA),
}
_HOPPER_CORE = (4096, _HOPPER)  # But not an H20's.
# The largest cache in MiB, of any card with that compute capability.
_NVIDIA_CACHES = {(6, 1): 3, (7, 0): 6, (7, 5): 6, (8, 0): 40, (8, 6): 6, (8, 9): 96, (9, 0): 50}
_BLACKWELL_CACHE, _CDNA_CACHE = 130, 256
_CACHE_BYTES_PER_CYCLE = 64  # The most that one core can get from its L2 cache.


def _tpu(
    name: str, tflops: float, terabytes: float, ghz: float, cores: int, *ratios: float | None
) -> Chip:
    """Each core has 8 × 128 lanes of 4 vector units."""
    speedups = _speedups(None, 1, 1, *ratios)
    return Chip(name, tflops, terabytes, speedups, 4096 * cores * ghz / 1e3, 0, ghz)


_TPUS = {
    r"v4": _tpu("TPU v4", 275, 1.23, 1.05, 2, 1, 1, None),
    r"v5 ?(lite|e)": _tpu("TPU v5e", 197, 0.82, 1.5, 1, 1, 2, 4),
    r"v5p?": _tpu("TPU v5p", 459, 2.765, 1.75, 2, 1, 2, 4),
    r"v6 ?(lite|e)": _tpu("TPU v6e", 918, 1.638, 1.75, 1, 1, 2, 4),
    r"7x": _tpu("TPU7x", 2307 / 2, 7.38 / 2, 2.2, 1, 2, None, None),  # Half a chip.
}


class GpuFacts(NamedTuple):
    """What a trace says of a GPU. Unknown is None or 0."""

    name: str | None
    capability: tuple[int, int]
    cores: int
    clock_hz: float
    memory_bytes: int


def nvidia(gpu: GpuFacts) -> Chip:
    """Its bandwidth is left out, as the trace has it."""
    lanes = 64 if gpu.capability in ((7, 0), (7, 5), (8, 0)) else 128
    return _with_cores(
        _nvidia_rates(gpu), gpu, lanes, _NVIDIA_CACHES.get(gpu.capability, _BLACKWELL_CACHE)
    )


def amd(gpu: GpuFacts) -> Chip:
    """AMD's traces have no name, and understate the bandwidth."""
    return _with_cores(_amd_rates(gpu), gpu, 128, _CDNA_CACHE)


def _with_cores(chip: Chip, gpu: GpuFacts, lanes: int, cache_mib: int) -> Chip:
    return chip._replace(
        vector_tflops=lanes * gpu.cores * gpu.clock_hz / 1e12 or None,
        cache_bytes=cache_mib << 20,
        clock_ghz=gpu.clock_hz / 1e9 or None,
        cache_terabytes_per_s=_CACHE_BYTES_PER_CYCLE * gpu.cores * gpu.clock_hz / 1e12 or None,
    )


def _nvidia_rates(gpu: GpuFacts) -> Chip:
    name = gpu.name or ""
    for pattern, (tflops, speedups) in _NVIDIA.items():
        if re.search(rf"\b{pattern}\b", name) and "MIG" not in name:  # A slice has fewer cores.
            return Chip(gpu.name, tflops, None, speedups)
    per_cycle, speedups = _NVIDIA_CORES.get(gpu.capability, (0, _ONLY_16_BIT))
    if re.search(r"\bG?H[128]00\b", name) or (gpu.capability == (9, 0) and gpu.cores >= 114):
        per_cycle, speedups = _HOPPER_CORE
    return Chip(gpu.name, per_cycle * gpu.cores * gpu.clock_hz / 1e12 or None, None, speedups)


def _amd_rates(gpu: GpuFacts) -> Chip:
    match (*gpu.capability, gpu.cores):
        case 9, 4, 304 if gpu.memory_bytes > 230e9:
            return Chip("AMD Instinct MI325X", 1307, 6.0, _CDNA3)
        case 9, 4, 304:
            return Chip("AMD Instinct MI300X", 1307, 5.3, _CDNA3)
        case 9, 4, 228:
            return Chip("AMD Instinct MI300A", 981, 5.3, _CDNA3)
        case 9, 5, 256 if gpu.clock_hz > 2.3e9:
            return Chip("AMD Instinct MI355X", 2517, 8.0, _CDNA4)
        case 9, 5, 256:
            tflops = 4096 * gpu.cores * gpu.clock_hz / 1e12 or None
            return Chip("AMD Instinct MI350 series", tflops, 8.0, _CDNA4)
    return Chip(gpu.name, None, None, _ONLY_16_BIT)


def tpu(name: str | None) -> Chip:
    known = (
        chip for pattern, chip in _TPUS.items() if re.search(rf"{pattern}\b", name or "", re.I)
    )
    return next(known, Chip(name, None, None, _speedups(None, 1, 1, None, None, None), None, 0))
