"""Finds the user's mesh, and makes the same one of the target's devices."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh

from nnxprof.capture.internals import private_aot
from nnxprof.capture.internals.private_aot import offloaded_to
from nnxprof.capture.internals.releases import jaxprs_in_params
from nnxprof.capture.planning.devices import target_devices
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.hardware.targets import Target


def mesh_among(values: Any) -> Any:
    """The largest that an array in `values` is sharded over, or else the one in force, or None."""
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
    """The largest that the function itself names, as in `in_shardings=` or `shard_map`, or None."""
    return _largest(_named_in(jaxpr))


class Placement:
    """A mesh of the target's devices, or its first device alone."""

    def __init__(self, mesh: Any, target: Target) -> None:
        available = target_devices(target)
        self.mesh = None if mesh is None else _on_target(mesh, available, target)
        self.devices = available[:1] if self.mesh is None else list(self.mesh.devices.flat)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Pallas kernels take the kind of device from here, even where there are no axes."""
        if self.mesh is not None:
            with jax.set_mesh(self.mesh), private_aot.as_entered_mesh(self.mesh):
                yield
        else:
            device = Mesh(self.devices, ("device",)).abstract_mesh.abstract_device
            with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
                yield

    def move(self, array: Any, name: str, annotation: Any = None) -> Any:
        """One with no sharding takes its Flax annotation, or is left to `in_shardings=` and XLA."""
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
        """Logical names that no rule has turned into mesh axes are left to the program."""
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
