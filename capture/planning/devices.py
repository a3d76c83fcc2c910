"""Makes the target's devices, and rebuilds the user's mesh from them.

XLA can compile for these devices, but they run nothing, and JAX's own list never has them.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, topologies
from jax.sharding import AbstractMesh, Mesh

from nnxprof.capture import first_line
from nnxprof.capture.internals import private_aot
from nnxprof.capture.internals.private_aot import offloaded_to
from nnxprof.capture.internals.releases import jaxprs_in_params
from nnxprof.capture.planning.environment import compiler_variables, require_compiler
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.hardware.links import Switched
from nnxprof.processing.hardware.targets import Target, find_target

CUDNN_VERSION = (9, 12)
CUDA_VERSION = (12, 9)
# XLA picks CUB's radix sort only if its table has the scratch space for this release and this GPU.
_CUB_VERSION, _WITH_CUB_TABLE = "3.1.2", ("H100", "A100-40GB", "B200", "GB200")


def target_devices(target: Target) -> list[Any]:
    return list(_devices(target.name))


def compiling_devices(target: Target) -> list[Any]:
    """The target's devices, named as H100s if XLA knows no CUB scratch space for their model.

    That space is about one copy of the sorted array on any GPU. Only the compiler may see the
    H100's name, as Pallas picks its kernels by the name.
    """
    is_known = not target.gpu or target.name.partition("x")[2] in _WITH_CUB_TABLE
    return list(_devices(target.name) if is_known else _devices(target.name, like="H100"))


def place_of(device: Any, target: Target) -> tuple[int, ...]:
    """The device's coordinates among the links. See `links.Switched` and `links.Torus`."""
    if isinstance(target.links, Switched):
        return divmod(int(device.id), target.links.domain)
    return tuple(device.coords[: len(target.links.extents)])


@functools.cache  # So that meshes made from `nnxprof.devices` have the very devices of the plan.
def _devices(name: str, like: str | None = None) -> tuple[Any, ...]:
    target = find_target(name)
    if like and target.gpu:
        target = target._replace(gpu=target.gpu._replace(name=find_target(like).chip.model))
    require_compiler(target)
    private_aot.require_features()
    with compiler_variables(target.backend):
        try:
            return tuple(_gpus(target) if target.backend == "gpu" else _tpus(target))
        except (AttributeError, RuntimeError) as error:
            raise NnxprofError(
                f"XLA's compiler cannot be set up for {target.title}: {first_line(error)}. "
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
    private_aot.give_memories_to(devices)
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
          cub_version: "{_CUB_VERSION}"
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


def mesh_among(values: Any) -> Any:
    """The largest mesh that is in force or that shards an array in `values`, or None."""
    leaves = jax.tree.leaves(values)
    meshes = [sharding.mesh for sharding in map(_named_sharding, leaves) if sharding]
    if not meshes and any(offloaded_to(_sharding(x)) for x in leaves):
        meshes = [AbstractMesh((1,), ("device",))]  # Only a mesh's shardings keep their memory.
    return _largest(
        [
            *meshes,
            jax.sharding.get_mesh(),
            jax.sharding.get_abstract_mesh(),
            private_aot.entered_mesh(),
        ]
    )


def mesh_inside(jaxpr: Any) -> Any:
    """The largest mesh that the jaxpr names, as in `in_shardings=` or `shard_map`, or None."""
    return _largest(_named_in(jaxpr))


class Placement:
    """A mesh of the target's devices, or its first device alone."""

    def __init__(self, mesh: Any, target: Target) -> None:
        available = target_devices(target)
        self.mesh = None if mesh is None else _on_target(mesh, available, target)
        self.devices = available[:1] if self.mesh is None else list(self.mesh.devices.flat)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Sets the mesh, even one with no axes, as Pallas reads the kind of device from it."""
        if self.mesh is not None:
            with jax.set_mesh(self.mesh), private_aot.as_entered_mesh(self.mesh):
                yield
        else:
            device = Mesh(self.devices, ("device",)).abstract_mesh.abstract_device
            with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
                yield

    def move(self, array: Any, name: str, annotation: Any = None) -> Any:
        """An unsharded array takes its Flax annotation, or is left to `in_shardings=` and XLA."""
        sharding, old, kind = None, _named_sharding(array), offloaded_to(_sharding(array))
        if self.mesh is None:
            sharding = private_aot.single_device_sharding(self.devices[0])
        elif old and dict(old.mesh.shape) == dict(self.mesh.shape):
            sharding = jax.NamedSharding(self.mesh, old.spec, memory_kind=kind)
        elif old and old.mesh.size > 1:
            raise NnxprofError(
                f"{name} is sharded over the mesh {dict(old.mesh.shape)}, and other arrays over "
                f"{dict(self.mesh.shape)}. Shard all of a plan's arguments over one mesh."
            )
        elif self._has_axes_of(annotation):
            sharding = jax.NamedSharding(self.mesh, annotation, memory_kind=kind)
        elif kind:
            sharding = jax.NamedSharding(self.mesh, jax.P(), memory_kind=kind)  # type: ignore[no-untyped-call]
        return jax.ShapeDtypeStruct(  # type: ignore[no-untyped-call]
            array.shape, array.dtype, sharding=sharding, weak_type=array.weak_type
        )

    def _has_axes_of(self, spec: Any) -> bool:
        """False for logical axis names that no rule has mapped. The program deals with those."""
        axes = set(jax.tree.leaves(tuple(spec or ())))
        return bool(self.mesh is not None and axes and axes <= set(self.mesh.axis_names))


def _on_target(mesh: Any, available: list[Any], target: Target) -> Mesh:
    if mesh.size != len(available):
        raise NnxprofError(
            f"The mesh {dict(mesh.shape)} needs {mesh.size:,} devices, and {target.title} is "
            f"{len(available):,}. Shard over a `jax.sharding.AbstractMesh` of that size, "
            "or plan for other hardware."
        )
    if isinstance(mesh, Mesh) and set(mesh.devices.flat) == set(available):
        return mesh
    devices = np.array(available).reshape(mesh.axis_sizes)
    if target.backend == "tpu":  # As `jax.make_mesh` lays it on the torus.
        devices = mesh_utils.create_device_mesh(
            mesh.axis_sizes, available, allow_split_physical_axes=True
        )
    return Mesh(devices, mesh.axis_names, mesh.axis_types)


def _sharding(array: Any) -> Any:
    with suppress(AttributeError, TypeError):  # No array, or a PartitionSpec with no mesh in force.
        return array.sharding
    return None


def _named_sharding(array: Any) -> Any:
    sharding = _sharding(array)
    return sharding if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty else None


def _named_in(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        for value in eqn.params.values():
            for each in value if isinstance(value, tuple) else (value,):
                if isinstance(each, jax.NamedSharding | Mesh | AbstractMesh):
                    yield getattr(each, "mesh", each)
        for inner in jaxprs_in_params(eqn.params):
            yield from _named_in(inner)


def _largest(meshes: Iterable[Any]) -> Any:
    return max(
        (mesh for mesh in meshes if not mesh.empty), key=lambda mesh: mesh.size, default=None
    )
