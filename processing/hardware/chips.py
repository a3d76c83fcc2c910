"""Accelerators' peak rates: dense, for one JAX device.

The figures are the makers', as XProf, XLA's target configs and JAX's `tpu_info` give them.
"""

import math
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

# The kinds of matmul that have rates of their own. "float32" is at JAX's default precision: TF32
# where a GPU has that, and one pass of bfloat16 on a TPU. "high" and "highest" are float32 too.
Precision = Literal[
    "float64", "highest", "high", "float32", "int32", "16-bit", "float8", "int8", "4-bit"
]
Speedups = Mapping[Precision, float]


class Chip(NamedTuple):
    """The peak rates and sizes of one device. An unknown figure is None."""

    backend: str  # "cpu", "gpu" or "tpu"
    model: str | None = None  # "NVIDIA H100"
    flops_per_s: float | None = None  # For 16-bit matmuls.
    bytes_per_s: float | None = None
    # The rate at each precision, over the rate at 16 bits. An absent precision's rate is unknown.
    # None means that all precisions have the same rate.
    speedups: Speedups | None = None
    vector_flops_per_s: float | None = None  # For elementwise ops.
    cache_bytes: int | None = None  # Its largest cache. A TPU has none, as XLA places its arrays.
    cache_bytes_per_s: float | None = None
    clock_hz: float | None = None
    generation: int = 0  # An NVIDIA GPU's major compute capability.
    cores: int = 1  # A GPU's multiprocessors.
    memory_bytes: int | None = None  # A GPU's.

    @property
    def has_floors(self) -> bool:
        return bool(self.flops_per_s and self.bytes_per_s) and self.cache_bytes is not None

    @property
    def flop_s(self) -> float:
        return 1 / (self.flops_per_s or math.nan)

    @property
    def byte_s(self) -> float:
        return 1 / (self.bytes_per_s or math.nan)

    @property
    def vector_flop_s(self) -> float:
        return 1 / (self.vector_flops_per_s or math.inf)

    @property
    def cached_byte_s(self) -> float:
        return 1 / (self.cache_bytes_per_s or math.inf)


class Peaks(NamedTuple):
    """The peak rates that the user gave in place of a chip's own."""

    flops_per_s: float | None = None
    bytes_per_s: float | None = None

    def of(self, chip: Chip) -> Chip:
        if self.flops_per_s:
            chip = chip._replace(flops_per_s=self.flops_per_s, speedups=None)
        if self.bytes_per_s:
            chip = chip._replace(bytes_per_s=self.bytes_per_s, cache_bytes_per_s=None)
        return chip


def _speedups(float32: float | None, *narrow: float | None) -> dict[Precision, float]:
    """`narrow` has the speedups of float8, int8 and 4-bit matmuls, in that order."""
    names: tuple[Precision, ...] = ("high", "float32", "16-bit", "float8", "int8", "4-bit")
    return {name: x for name, x in zip(names, (float32, float32, 1, *narrow), strict=True) if x}


_ONLY_16_BIT = _speedups(None, None, None, None)
_PASCAL = _speedups(1, None, 4, None)  # It has no tensor cores.
_VOLTA = _speedups(1 / 8, None, None, None)
_TURING = _speedups(1 / 8, None, 2, 4)
_AMPERE = _speedups(1 / 2, None, 2, 4)
_ADA = _BLACKWELL = _speedups(1 / 2, 2, 2, 4)
# XLA accumulates in float32, which GeForce cards do at half their advertised rate.
_GEFORCE_30 = _speedups(1 / 2, None, 4, 8)
_GEFORCE = _speedups(1 / 2, 2, 4, 8)
_HOPPER = _speedups(1 / 2, 2, 2, None)
_BLACKWELL_ULTRA = _speedups(1 / 2, 2, None, None)
_CDNA3: Speedups = {**_speedups(1 / 2, 2, 2, None), "highest": 1 / 8, "float64": 1 / 8}
_CDNA4: Speedups = {**_speedups(None, 2, 2, 4), "highest": 1 / 16, "float64": 1 / 32}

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
    r"H20": (148, _HOPPER),
    r"A[18]00": (312, _AMPERE),
    r"L40S": (362, _ADA),
    r"L40": (181, _ADA),
    r"L4": (121, _ADA),
    r"A40": (149.7, _AMPERE),
    r"A10G": (70, _AMPERE),
    r"A10": (125, _AMPERE),
    r"V100.PCIE": (112, _VOLTA),
    r"V100": (125, _VOLTA),
    r"T4": (65, _TURING),
    r"RTX PRO 6000 Blackwell Workstation Edition": (503.8, _BLACKWELL),
    r"RTX 5090$": (209.5, _GEFORCE),
    r"RTX 4090$": (165.2, _GEFORCE),
    r"RTX 3090$": (71, _GEFORCE_30),
    r"GTX 1080 Ti": (11.3, _PASCAL),
}
# 16-bit FLOPs per core and cycle, for any other card and for a MIG slice. Only compute capabilities
# whose chips all have one rate are listed. Within the others, the rate differs up to sevenfold.
_NVIDIA_CORES = {
    (6, 1): (256, _PASCAL),
    (7, 0): (1024, _VOLTA),
    (8, 0): (2048, _AMPERE),
    (10, 0): (8192, _BLACKWELL),
    (10, 3): (8192, _BLACKWELL_ULTRA),
}
_HOPPER_CORE = (4096, _HOPPER)  # But not an H20's.
# An NVIDIA GPU's rate in float64, over that in true float32. An H20 is cut down further.
_FLOAT64 = {(6, 1): 1 / 32, (7, 0): 1 / 2, (7, 5): 1 / 32, (8, 0): 1, (9, 0): 1, (10, 0): 1 / 2}
_FLOAT64 |= dict.fromkeys([(8, 6), (8, 9), (10, 3), (12, 0)], 1 / 64)
# The largest cache in MiB, of any card with that compute capability.
_NVIDIA_CACHES = {(6, 1): 3, (7, 0): 6, (7, 5): 6, (8, 0): 40, (8, 6): 6, (8, 9): 96, (9, 0): 50}
_BLACKWELL_CACHE, _CDNA_CACHE = 130, 256
_CACHE_BYTES_PER_CYCLE = 64  # The most that one core can get from its L2 cache.


def _tpu(
    name: str, tflops: float, terabytes: float, ghz: float, cores: int, *narrow: float | None
) -> Chip:
    """Each core has 8 × 128 lanes of 4 vector units. More precision takes more passes."""
    speedups: Speedups = {**_speedups(1, *narrow), "high": 1 / 3, "highest": 1 / 6}
    chip = Chip("tpu", name, tflops * 1e12, terabytes * 1e12, speedups, cache_bytes=0)
    return chip._replace(vector_flops_per_s=4096 * cores * ghz * 1e9, clock_hz=ghz * 1e9)


_TPUS = {
    r"v4": _tpu("TPU v4", 275, 1.23, 1.05, 2, 1, 1, None),
    r"v5 ?(lite|e)": _tpu("TPU v5e", 197, 0.82, 1.5, 1, 1, 2, 4),
    r"v5p?": _tpu("TPU v5p", 459, 2.46, 1.75, 2, 1, 2, 4),
    r"v6 ?(lite|e)": _tpu("TPU v6e", 918, 1.638, 1.75, 1, 1, 2, 4),
    r"7x": _tpu("TPU7x", 2307 / 2, 7.38 / 2, 2.2, 1, 2, None, None),  # Half a chip.
}


class GpuFacts(NamedTuple):
    """What a trace says of a GPU. An unknown fact is None or 0."""

    name: str | None
    capability: tuple[int, int]
    cores: int
    clock_hz: float
    memory_bytes: int


def nvidia(gpu: GpuFacts, bytes_per_s: float | None = None) -> Chip:
    """Describe an NVIDIA GPU. The bandwidth is an argument, because a trace states it."""
    lanes = 64 if gpu.capability in ((7, 0), (7, 5), (8, 0)) else 128
    cache_mib = _NVIDIA_CACHES.get(gpu.capability, _BLACKWELL_CACHE)
    flops_per_s, speedups = _nvidia_rates(gpu)
    if flops_per_s and gpu.cores and gpu.clock_hz:
        # True float32 and integers run on the vector units, where a multiply-add is one operation.
        plain = 2 * lanes * gpu.cores * gpu.clock_hz / flops_per_s
        speedups = {**speedups, "highest": plain, "int32": plain}
        if gpu.capability in _FLOAT64 and not re.search(r"\bH20\b", gpu.name or ""):
            speedups = {**speedups, "float64": plain * _FLOAT64[gpu.capability]}
    chip = Chip("gpu", gpu.name, flops_per_s, bytes_per_s, speedups, generation=gpu.capability[0])
    return _with_cores(chip, gpu, lanes, cache_mib)


def amd(gpu: GpuFacts) -> Chip:
    """AMD's traces have no name, and understate the bandwidth."""
    return _with_cores(_amd_rates(gpu), gpu, 128, _CDNA_CACHE)


def _with_cores(chip: Chip, gpu: GpuFacts, lanes: int, cache_mib: int) -> Chip:
    return chip._replace(
        vector_flops_per_s=lanes * gpu.cores * gpu.clock_hz or None,
        cache_bytes=cache_mib << 20,
        cache_bytes_per_s=_CACHE_BYTES_PER_CYCLE * gpu.cores * gpu.clock_hz or None,
        clock_hz=gpu.clock_hz or None,
        cores=gpu.cores or 1,
        memory_bytes=gpu.memory_bytes or None,
    )


def _nvidia_rates(gpu: GpuFacts) -> tuple[float | None, Speedups]:
    name = gpu.name or ""
    for pattern, (tflops, speedups) in _NVIDIA.items():
        if re.search(rf"\b{pattern}\b", name) and "MIG" not in name:  # A slice has fewer cores.
            return tflops * 1e12, speedups
    per_cycle, speedups = _NVIDIA_CORES.get(gpu.capability, (0, _ONLY_16_BIT))
    if re.search(r"\bG?H[128]00\b", name) or (gpu.capability == (9, 0) and gpu.cores >= 114):
        per_cycle, speedups = _HOPPER_CORE
    return per_cycle * gpu.cores * gpu.clock_hz or None, speedups


def _amd_rates(gpu: GpuFacts) -> Chip:
    match (*gpu.capability, gpu.cores):
        case 9, 4, 304 if gpu.memory_bytes > 230e9:
            return Chip("gpu", "AMD Instinct MI325X", 1307e12, 6.0e12, _CDNA3)
        case 9, 4, 304:
            return Chip("gpu", "AMD Instinct MI300X", 1307e12, 5.3e12, _CDNA3)
        case 9, 4, 228:
            return Chip("gpu", "AMD Instinct MI300A", 981e12, 5.3e12, _CDNA3)
        case 9, 5, 256 if gpu.clock_hz > 2.3e9:
            return Chip("gpu", "AMD Instinct MI355X", 2517e12, 8.0e12, _CDNA4)
        case 9, 5, 256:
            flops_per_s = 4096 * gpu.cores * gpu.clock_hz or None
            return Chip("gpu", "AMD Instinct MI350 series", flops_per_s, 8.0e12, _CDNA4)
    return Chip("gpu", gpu.name, speedups=_ONLY_16_BIT)


def tpu(name: str | None) -> Chip:
    known = (
        chip for pattern, chip in _TPUS.items() if re.search(rf"{pattern}\b", name or "", re.I)
    )
    return next(known, Chip("tpu", name, speedups=_speedups(1, None, None, None), cache_bytes=0))


def typical(backend: str) -> Chip:
    """Return a chip to use where the rates are unknown. Generations have similar proportions."""
    h100 = GpuFacts("H100", (9, 0), 132, 1.98e9, 0)
    return nvidia(h100, 3.35232e12) if backend == "gpu" else tpu("v6e")
