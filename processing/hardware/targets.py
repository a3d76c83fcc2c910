"""The hardware that a run can be planned for, by names such as "8xH100" and "v6e-16".

A GPU's memory is what CUDA reports on a real one, which is less than its maker says. Its other
figures come from XLA's target configs where those have them. The rest, and links, are the maker's.
"""

import difflib
import math
import re
from typing import NamedTuple

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.hardware.chips import Chip, GpuFacts, nvidia, tpu as tpu_chip
from nnxprof.processing.hardware.links import Switched, Torus


class Target(NamedTuple):
    name: str  # As `find_target` takes it.
    title: str  # "8 × H100"
    backend: str
    chip: Chip
    devices: int
    devices_per_host: int
    memory_bytes: int  # Of one device.
    links: Switched | Torus
    host_bytes_per_s: float  # For copies to and from the host.
    gpu: GpuFacts | None = None
    topology: str = ""  # A TPU's, as libtpu takes it: "v6e:4x4".


class _Gpu(NamedTuple):
    facts: GpuFacts
    terabytes_per_s: float
    links: Switched
    host_bytes_per_s: float
    per_host: int = 8


_PCIE4, _PCIE5, _GRACE = 25e9, 50e9, 200e9
_AMPERE = Switched(300e9, 25e9, 8, nvlinks=12, switch_sums=False)
_HOPPER = Switched(450e9, 50e9, 8)
_BLACKWELL = Switched(900e9, 50e9, 8, efficiency=0.84)
_ULTRA = _BLACKWELL._replace(network=100e9)
_ON_PCIE4, _ON_PCIE5 = (
    Switched(rate, 12.5e9, 8, nvlinks=0, switch_sums=False) for rate in (_PCIE4, _PCIE5)
)


def _facts(name: str, capability: float, cores: int, ghz: float, memory_gib: float) -> GpuFacts:
    major, minor = divmod(round(capability * 10), 10)
    return GpuFacts(f"NVIDIA {name}", (major, minor), cores, ghz * 1e9, int(memory_gib * 2**30))


_GPUS = {
    "A100": _Gpu(_facts("A100-SXM4-80GB", 8.0, 108, 1.41, 79.13), 2.03904, _AMPERE, _PCIE4),
    "A100-40GB": _Gpu(_facts("A100-SXM4-40GB", 8.0, 108, 1.41, 39.38), 1.5552, _AMPERE, _PCIE4),
    "H100": _Gpu(_facts("H100 80GB HBM3", 9.0, 132, 1.98, 79.09), 3.35232, _HOPPER, _PCIE5),
    "H200": _Gpu(_facts("H200", 9.0, 132, 1.98, 139.8), 4.8, _HOPPER, _PCIE5),
    "B200": _Gpu(_facts("B200", 10.0, 148, 1.965, 178.35), 7.67232, _BLACKWELL, _PCIE5),
    "B300": _Gpu(_facts("B300", 10.3, 148, 2.032, 267.67), 7.67232, _ULTRA, _PCIE5),
    "GB200": _Gpu(
        _facts("GB200", 10.0, 152, 2.062, 184), 7.928064, _BLACKWELL._replace(domain=72), _GRACE, 4
    ),
    "GB300": _Gpu(
        _facts("GB300", 10.3, 152, 2.07, 276.62), 7.928064, _ULTRA._replace(domain=72), _GRACE, 4
    ),
    "A10G": _Gpu(_facts("A10G", 8.6, 80, 1.71, 21.98), 0.6, _ON_PCIE4, _PCIE4),
    "L4": _Gpu(_facts("L4", 8.9, 58, 2.04, 21.95), 0.3, _ON_PCIE4, _PCIE4),
    "L40S": _Gpu(_facts("L40S", 8.9, 142, 2.52, 44.3), 0.864, _ON_PCIE4, _PCIE4),
    "RTX4090": _Gpu(_facts("GeForce RTX 4090", 8.9, 128, 2.52, 23.5), 1.008, _ON_PCIE4, _PCIE4),
    "RTX5090": _Gpu(_facts("GeForce RTX 5090", 12.0, 170, 2.41, 31.3), 1.792, _ON_PCIE5, _PCIE5),
    "RTXPRO6000": _Gpu(
        _facts("RTX PRO 6000 Blackwell Workstation Edition", 12.0, 188, 2.617, 94.9),
        1.792,
        _ON_PCIE5,
        _PCIE5,
    ),
}


class _Tpu(NamedTuple):
    usable_gib: float  # What its compiler lets a program have.
    memory_gib: float
    link: float
    axes: int
    counted_per_chip: int  # A slice's name counts chips or cores, by generation.
    devices_per_chip: int
    most_chips: int


_TPUS = {
    "v5e": _Tpu(15.75, 16, 45e9, 2, 1, 1, 256),
    "v5p": _Tpu(95.73, 96, 90e9, 3, 2, 1, 6144),
    "v6e": _Tpu(31.24, 32, 90e9, 2, 1, 1, 256),
    "tpu7x": _Tpu(94.74, 96, 90e9, 3, 2, 2, 9216),
}
_ALIASES = {"v5litepod": "v5e", "7x": "tpu7x", "v7x": "tpu7x", "A100-80GB": "A100"}
_ALIASES |= {"PRO6000": "RTXPRO6000"}
_TPU_HOST_BYTES_PER_S = 42e9  # As a v6e was measured.
_MOST_GPUS = 1 << 14
_CUDA_CONTEXT_BYTES = 1 << 29  # About what `nvidia-smi` shows for JAX before its first array.
_GPU_NAME = re.compile(r"(?:([0-9]{1,9})[X×*])?(?:NVIDIA)?(.+)")
_TPU_NAME = re.compile(r"(?:tpu-?)?(\w+)(?:-([0-9]{1,9})|:([0-9]{1,4}(?:x[0-9]{1,4}){1,2}))")


def find_target(name: object) -> Target:
    """Return the hardware of this name. Case and spaces do not matter."""
    if not isinstance(name, str):
        raise NnxprofError(f'Name the hardware with a string, such as "8xH100", not {name!r}.')
    text = "".join(name.split())
    tpu, gpu = _TPU_NAME.fullmatch(text.lower()), _GPU_NAME.fullmatch(text.upper())
    if tpu and (generation := _ALIASES.get(tpu[1], tpu[1])) in _TPUS:
        extents = (
            tuple(map(int, tpu[3].split("x"))) if tpu[3] else _extents(generation, int(tpu[2]))
        )
        return _tpu_target(generation, extents)
    if gpu and (model := _ALIASES.get(gpu[2], gpu[2])) in _GPUS:
        return _gpu_target(model, int(gpu[1] or 1))
    raise NnxprofError(
        f"There is no hardware called {name!r}.{_nearest(text)} GPUs are {', '.join(_GPUS)}, as in "
        f'"8xH100". TPUs are {", ".join(_TPUS)}, as in "v6e-16" or "v5p:4x4x8".'
    )


def most_usable_bytes(target: Target) -> int:
    """What a process can have of each device, whatever JAX's settings."""
    if target.backend == "gpu":
        return target.memory_bytes - _CUDA_CONTEXT_BYTES
    return int(_TPUS[target.topology.partition(":")[0]].usable_gib * 2**30)


def _gpu_target(model: str, count: int) -> Target:
    gpu = _GPUS[model]
    if not 0 < count <= _MOST_GPUS or (count > gpu.per_host and count % gpu.per_host):
        raise NnxprofError(
            f"Cannot plan for {count:,} × {model}. Give 1 to {gpu.per_host}, or whole hosts of "
            f"{gpu.per_host} up to {_MOST_GPUS:,}."
        )
    chip = nvidia(gpu.facts, gpu.terabytes_per_s * 1e12)
    sizes = (count, min(count, gpu.per_host), gpu.facts.memory_bytes)
    return Target(
        f"{count}x{model}",
        f"{count} × {model}",
        "gpu",
        chip,
        *sizes,
        gpu.links,
        gpu.host_bytes_per_s,
        gpu.facts,
    )


def _tpu_target(generation: str, extents: tuple[int, ...]) -> Target:
    tpu, chips = _TPUS[generation], math.prod(extents)
    topology = f"{generation}:{'x'.join(map(str, extents))}"
    if len(extents) != tpu.axes or not 0 < chips <= tpu.most_chips:
        raise NnxprofError(f"There is no slice {topology}. {_slice_advice(generation)}")
    # Rings close across a whole pod in two dimensions, and across whole cubes in three.
    is_cubes = tpu.axes == 3 and all(extent % 4 == 0 for extent in extents)
    wraps = tuple(is_cubes or extent == 16 for extent in extents)
    is_usual = _slices(generation).get(chips * tpu.counted_per_chip) == extents
    name = f"{generation}-{chips * tpu.counted_per_chip}" if is_usual else topology
    return Target(
        name,
        f"TPU {name}",
        "tpu",
        tpu_chip(generation),
        devices=chips * tpu.devices_per_chip,
        devices_per_host=min(chips, 4) * tpu.devices_per_chip,
        memory_bytes=int(tpu.memory_gib * 2**30),
        links=Torus(tpu.link, extents, wraps, tpu.devices_per_chip),
        host_bytes_per_s=_TPU_HOST_BYTES_PER_S,
        topology=topology,
    )


def _slices(generation: str) -> dict[int, tuple[int, ...]]:
    """The usual slices by the number in their names. Each doubles the last one's shortest axis."""
    tpu = _TPUS[generation]
    found = {tpu.counted_per_chip: (1,) * tpu.axes}
    extents = [2, 2, 1][: tpu.axes]
    while (chips := math.prod(extents)) <= tpu.most_chips:
        found[chips * tpu.counted_per_chip] = tuple(extents)
        extents = sorted([2 * min(extents), *sorted(extents)[1:]])
    return found


def _extents(generation: str, count: int) -> tuple[int, ...]:
    if count not in (slices := _slices(generation)):
        raise NnxprofError(f"There is no slice {generation}-{count}. {_slice_advice(generation)}")
    return slices[count]


def _slice_advice(generation: str) -> str:
    slices = _slices(generation)
    shape = "x".join(map(str, list(slices.values())[3]))
    return (
        f"Choose from {generation}-{', '.join(map(str, slices))}, or give a shape, as in "
        f'"{generation}:{shape}".'
    )


def _nearest(text: str) -> str:
    counted = r"^[0-9]{1,5}[x×]|[-x×][0-9]{1,5}$"
    count = next((int(each.strip("-x×")) for each in re.findall(counted, text.lower())), 8)
    names = [f"{count}x{model}" for model in _GPUS] + [f"{name}-{count}" for name in _TPUS]
    models = {name.lower(): full for name, full in zip([*_GPUS, *_TPUS], names, strict=True)}
    word = re.sub(counted, "", text.lower())
    close = difflib.get_close_matches(word, models, n=2, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(models[x]) for x in close)}?" if close else ""
