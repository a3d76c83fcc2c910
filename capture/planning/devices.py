"""Devices that can be compiled for and cannot run anything. JAX's own list never has them."""

import functools
import math
from typing import Any

from jax.experimental import topologies

from nnxprof.capture.internals import private_aot, private_memories
from nnxprof.capture.planning.environment import compiler_variables, require_compiler
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.hardware.links import Switched
from nnxprof.processing.hardware.targets import Target, find_target

CUDNN_VERSION = (9, 12)
CUDA_VERSION = (12, 9)


def target_devices(target: Target) -> list[Any]:
    return list(_devices(target.name))


def place_of(device: Any, target: Target) -> tuple[int, ...]:
    """See `targets.Switched` and `targets.Torus`."""
    if isinstance(target.links, Switched):
        return divmod(int(device.id), target.links.domain)
    return tuple(device.coords[: len(target.links.extents)])


@functools.cache  # So that meshes made from `nnxprof.devices` have the very devices of the plan.
def _devices(name: str) -> tuple[Any, ...]:
    target = find_target(name)
    require_compiler(target)
    private_aot.require_features()
    with compiler_variables(target.backend):
        try:
            return tuple(_gpus(target) if target.backend == "gpu" else _tpus(target))
        except (AttributeError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise NnxprofError(
                f"XLA's compiler cannot be set up for {target.title}: {reason}. "
                f"`pip install 'nnxprof[plan-{target.backend}]'` gets the one that matches JAX."
            ) from error


def _tpus(target: Target) -> list[Any]:
    one_chip = {"chips_per_host_bounds": (1, 1, 1)} if target.devices_per_host < 4 else {}
    return topologies.get_topology_desc(target.topology, "tpu", **one_chip).devices


def _gpus(target: Target) -> list[Any]:
    assert isinstance(target.links, Switched)
    private_aot.register_cuda_plugin()
    per_host = target.devices_per_host
    hosts = target.devices // per_host
    # XLA tunes its collectives by the NVLink domains, which it calls partitions.
    together = math.gcd(hosts, max(target.links.domain // per_host, 1))
    layout = f"{hosts // together}x{together}x{per_host}"
    config = _target_config(target)
    devices = topologies.get_topology_desc(
        target.name, "cuda", target_config=config, topology=layout
    ).devices
    private_memories.give_memories_to(devices)
    return devices


def _target_config(target: Target) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    gpu, chip = target.gpu, target.chip
    assert gpu
    assert isinstance(target.links, Switched)
    major, minor = gpu.capability
    is_small = gpu.capability in ((8, 6), (8, 9), (12, 0))
    shared_kib = 100 if is_small else 164 if major == 8 else 228
    return f"""
        gpu_device_info {{
          threads_per_block_limit: 1024 threads_per_warp: 32
          threads_per_core_limit: {1536 if is_small else 2048}
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {(shared_kib - 1) * 1024}
          shared_memory_per_core: {shared_kib * 1024}
          core_count: {gpu.cores} fpus_per_core: {64 if gpu.capability == (8, 0) else 128}
          clock_rate_ghz: {gpu.clock_hz / 1e9}
          memory_bandwidth: {round(chip.bytes_per_s or 0)}
          device_interconnect_info {{ active_links: {target.links.nvlinks} }}
          l2_cache_size: {chip.cache_bytes} device_memory_size: {gpu.memory_bytes}
          cuda_compute_capability {{
            major: {major} minor: {minor}
            feature_extension: {"ACCELERATED_FEATURES" if major in (9, 10) else "NONE"}
          }}
        }}
        platform_name: "CUDA" device_description_str: "{gpu.name}"
        dnn_version_info {{ major: {CUDNN_VERSION[0]} minor: {CUDNN_VERSION[1]} }}
        runtime_version {{ major: {CUDA_VERSION[0]} minor: {CUDA_VERSION[1]} }}
    """
