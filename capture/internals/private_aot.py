"""The private names of JAX that only plans use. A plan is refused if one is missing."""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax

from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.features import Features, last_part, optional_module
from nnxprof.capture.internals.hooks import Hook
from nnxprof.capture.internals.shielding import shielded
from nnxprof.processing.base.errors import NnxprofError

MODULES = {
    "ad": "jax._src.interpreters.ad",
    "attention": "jax._src.cudnn.fused_attention_stablehlo",
    "dispatch": "jax._src.dispatch",
    "distributed": "jax._src.distributed",
    "lib": "jax._src.lib",
    "mesh": "jax._src.mesh",
    "mlir": "jax._src.interpreters.mlir",
    "pjit": "jax._src.pjit",
    "pxla": "jax._src.interpreters.pxla",
    "shard_map": "jax._src.shard_map",
    "xla_bridge": "jax._src.xla_bridge",
    "xla_client": "jaxlib.xla_client",
}
# A plan without one of these would silently be of another program.
NEEDED = """ad.linearize attention.check_cudnn_version attention.check_compute_capability
    attention.is_cuda_compute_capability_equal dispatch.get_intermediate_shardings
    dispatch.xla_primitive_callable/_apply_primitive distributed.State.initialize lib.cuda_versions
    mesh.Mesh._internal_device_list mesh.thread_resources mlir.lower_jaxpr_to_module
    pjit._infer_params pjit._resolve_and_lower pjit.fun_name pxla._maybe_get_and_check_in_shardings
    pxla._maybe_get_and_check_out_shardings shard_map._shmap_checks
    xla_bridge._backend_factories xla_bridge._discover_and_register_pjrt_plugins
    xla_bridge._plugin_callbacks xla_bridge._topology_factories xla_client.Client.devices
    xla_client.Device.platform xla_client.DeviceList xla_bridge._get_backend_uncached
    pjit.jit_trace/jit_func pjit.jit_trace/args pjit.jit_trace/kwargs pjit.jit_trace/consts"""

dispatch, lib, meshes, pjit, shard_map, xla_bridge = (
    optional_module(MODULES[name])
    for name in ("dispatch", "lib", "mesh", "pjit", "shard_map", "xla_bridge")
)

OLDEST_JAX = (0, 10, 2)
CUDNN_QUERY = "check_cudnn_version"  # Every use of cuDNN's attention calls it.


def require_features() -> None:
    if jax.__version_info__ < OLDEST_JAX:
        raise NnxprofError(
            f"Plans need JAX {'.'.join(map(str, OLDEST_JAX))} or later, and this is "
            f"{jax.__version__}. Plan in an environment of its own, or upgrade JAX."
        )
    modules = {name: optional_module(path) for name, path in MODULES.items()}
    if name := Features(modules, {"plans": (NEEDED, "")}).missing.get("plans"):
        raise NnxprofError(
            f"nnxprof cannot plan with JAX {jax.__version__}, which has no "
            f"`{last_part(name)}`. Upgrade nnxprof, or use an earlier JAX."
        )


def register_cuda_plugin() -> None:
    """JAX gives up on the plugin if CUDA's runtime is missing. Compiling needs none."""
    xla_bridge._discover_and_register_pjrt_plugins()
    if "cuda" not in xla_bridge._topology_factories:
        name = next(x for x in ("xla_cuda13", "xla_cuda12") if find_spec(f"jax_plugins.{x}"))
        importlib.import_module(f"jax_plugins.{name}").initialize()
        for callback in xla_bridge._plugin_callbacks:  # Such as that of `custom_partitioning`.
            callback(c_api=xla_bridge._backend_factories["cuda"].c_api)


def loading_hooks(around: Callable[[], AbstractContextManager[None]]) -> list[Hook]:
    """JAX loads the installed compilers inside `around()`."""

    def load(proceed: Any, *args: Any, **kwargs: Any) -> Any:
        with around():
            return proceed(*args, **kwargs)

    return [(xla_bridge, x, shielded(load)) for x in ("discover_pjrt_plugins", "make_tpu_client")]


def compiler_options(lowered: Any) -> Any:
    """Those that were given to `jax.jit`. The program's text does not have them."""
    return getattr(lowered, "lowered", lowered)._lowering._compiler_options_kvs  # NNX wraps it.


def offloaded_to(sharding: Any) -> str | None:
    kind = getattr(sharding, "memory_kind", None)
    return kind if kind == "pinned_host" else None


def single_device_sharding(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def cuda_queries(
    capability: tuple[int, int], cuda: tuple[int, int], cudnn: tuple[int, int]
) -> list[tuple[Any, str, Callable[..., Any]]]:
    """The functions with which JAX's attention asks the GPU what it is, and these answers."""
    attention = optional_module(MODULES["attention"])

    def asked(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    queries: list[tuple[Any, str, Callable[..., Any]]] = [
        (attention, CUDNN_QUERY, lambda: cudnn[0] * 10_000 + cudnn[1] * 100),
        (attention, "check_compute_capability", lambda text: capability >= asked(text)),
        (attention, "is_cuda_compute_capability_equal", lambda text: capability == asked(text)),
    ]
    if getattr(lib, "cuda_versions", None):
        queries += [
            (lib.cuda_versions, "cuda_runtime_get_version", lambda: cuda[0] * 1000 + cuda[1] * 10)
        ]
    return queries


def entered_mesh() -> Any:
    """That of the older `with mesh:`, which is empty outside one."""
    return meshes.thread_resources.env.physical_mesh


@contextmanager
def as_entered_mesh(mesh: Any) -> Iterator[None]:
    """Libraries such as Tunix look only there. `with mesh:` itself would warn the user."""
    resources = meshes.thread_resources
    before = resources.env
    resources.env = before.with_mesh(mesh)
    try:
        yield
    finally:
        resources.env = before


class Given(NamedTuple):
    """An argument of a jitted call, before JAX drops those that the function does not read."""

    name: str
    aval: Any
    sharding: Any


def arguments_hook(watch: Callable[[list[Given]], None]) -> Hook:
    def hooked(lower: Any, arguments: Any, **params: Any) -> Any:
        jaxpr, stated = params["jaxpr"], params["in_shardings"]
        names = getattr(jaxpr, "jaxpr", jaxpr).debug_info.safe_arg_names(len(arguments))
        watch(
            [
                Given(name, x.aval, own if isinstance(own, jax.sharding.Sharding) else x.sharding)
                for name, x, own in zip(names, arguments, stated, strict=True)
            ]
        )
        return lower(arguments, **params)

    return pjit, "_resolve_and_lower", lambda lower: functools.partial(hooked, lower)


def refusing_leaks_hook() -> Hook:
    """JAX would lower a leaked tracer as one more argument, and raise only when it runs."""

    def checked(infer: Any, *args: Any, **kwargs: Any) -> Any:
        traced = infer(*args, **kwargs)
        has_tracers = any(isinstance(x, jax.core.Tracer) for x in traced[0].consts)
        if has_tracers and not private_jax.is_staging():
            raise NnxprofError(
                "The step uses an array that has leaked from a transform, so it could not run. "
                "Plan it inside `with jax.checking_leaks():` to find that array."
            )
        return traced

    return pjit, "_infer_params", lambda infer: functools.partial(checked, infer)


def foreign_mesh_hooks(applies: Callable[[], bool]) -> list[Hook]:
    """Lets a function name a mesh of other devices, whose shape is that of the mesh in force."""

    def in_force(mesh: Any) -> Any:
        current = jax.sharding.get_abstract_mesh()
        is_alike = applies() and mesh is not None and mesh.shape_tuple == current.shape_tuple
        return current if is_alike else mesh

    def without_devices(intermediate_shardings: Any) -> Any:
        return lambda jaxpr: [] if applies() else intermediate_shardings(jaxpr)

    def on_target(checks: Any) -> Any:
        return lambda mesh, *args, **kwargs: checks(in_force(mesh), *args, **kwargs)

    def moved(sharding: Any) -> Any:
        current = jax.sharding.get_mesh()
        is_named = isinstance(sharding, jax.NamedSharding)
        if is_named and sharding.mesh.shape_tuple == current.shape_tuple:
            return sharding.update(mesh=current, memory_kind=offloaded_to(sharding))
        return sharding

    def with_moved_shardings(lower: Any) -> Any:
        def hooked(*args: Any, **params: Any) -> Any:
            for name in ("in_shardings", "out_shardings") if applies() else ():
                params[name] = tuple(map(moved, params[name]))
            return lower(*args, **params)

        return hooked

    return [
        (pjit, "_resolve_and_lower", with_moved_shardings),
        (dispatch, "get_intermediate_shardings", without_devices),
        (shard_map, "_shmap_checks", on_target),
    ]
