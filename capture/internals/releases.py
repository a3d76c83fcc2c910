"""What is spelt differently in the releases of JAX and Flax that nnxprof works with."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.extend.core

from nnxprof.capture.internals.features import nnx, optional_module

_core, _mesh, _monitoring, _pjit, _profiler, _tree_util = (
    optional_module(f"jax._src.{name}")
    for name in ("core", "mesh", "monitoring", "pjit", "profiler", "tree_util")
)

NAME_OF_A_PARTIAL = "<unnamed wrapped function>"  # As JAX 0.8 reports its tracing.

# Whether `jit` has a cache of jaxprs to itself. Later, all transforms share `trace_to_jaxpr`'s.
JIT_CACHES_APART = hasattr(_pjit, "_create_pjit_jaxpr")
READER_OF_JIT_ARGUMENTS = "_infer_params" + "_internal" * hasattr(_pjit, "_infer_params_internal")


def _first(name: str, *homes: Any) -> Any:
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def _home_of(name: str, *modules: str) -> Any:
    """The first of JAX's private modules that has `name`, or else the last."""
    homes = [optional_module(f"jax._src.{module}") for module in modules]
    return next((home for home in homes if hasattr(home, name)), homes[-1])


HOME_OF_PMAP = _home_of("_cached_shard_map", "pmap", "shard_map")
HOME_OF_STATIC_REMAT = _home_of("_dyn_args_fun_cached", "api_util", "ad_checkpoint")


# JAX 0.10 made these public.
jaxprs_in_params: Callable[[Mapping[str, Any]], Iterator[Any]] = _first(
    "jaxprs_in_params", jax.extend.core, _core
)
trace_state: Callable[[], object] = _first("get_opaque_trace_state", jax.extend.core, _core)
flatten_one_level: Callable[[Any], tuple[Any, Any]] = _first(
    "flatten_one_level_with_keys", jax.tree_util, _tree_util
)


def mesh_in_force() -> Any:
    """The mesh that `jax.set_mesh` has set."""
    return (getattr(jax.sharding, "get_mesh", None) or _mesh.get_concrete_mesh)()


def session_id(options: jax.profiler.ProfileOptions) -> str:
    return getattr(options, "session_id", "")


def unregister(kind: str, listener: Callable[..., None]) -> None:
    """Removes a listener for a "scalar", "event" or "event_duration" from `jax.monitoring`."""
    remove = getattr(jax.monitoring, f"unregister_{kind}_listener", None)
    with suppress(AssertionError, ValueError):  # The program may have cleared them.
        (remove or getattr(_monitoring, f"_unregister_{kind}_listener_by_callback"))(listener)


@contextmanager
def traceable_again(function: Any) -> Iterator[None]:
    """Empties a `WrappedFun`'s stores for a while, as a tracing can fill each only once."""
    stores = [getattr(x, "_store", x) for x in function.stores if x is not None]
    values = [store._val for store in stores]
    for store in stores:
        store.reset()
    try:
        yield
    finally:
        for store, value in zip(stores, values, strict=True):
            store._val = value


def other_jaxpr_caches() -> list[tuple[Any, str]]:
    """The jaxpr caches of remat and of the loops, in releases where `JIT_CACHES_APART`."""
    caches = {
        "ad_checkpoint": "_trace_to_jaxpr",
        "lax.control_flow.common": "_initial_style_open_jaxpr",
    }
    return [(optional_module(f"jax._src.{module}"), name) for module, name in caches.items()]


def clear_profiler_metadata() -> None:
    getattr(_profiler, "clear_metadata", lambda: None)()


def is_tree_node(cls: type) -> bool:
    if hasattr(jax.tree_util, "is_tree_node"):
        return bool(jax.tree_util.is_tree_node(cls))
    return cls in _tree_util._registry or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def set_in_all_threads(context: Any, value: Any) -> None:
    """Sets the global value of a context from `jax.make_user_context`."""
    (context if hasattr(context, "set_global") else context._obj).set_global(value)


def split_graph(objects: Any) -> tuple[Any, Any]:
    """`nnx.split` in the mode that keeps shared objects shared. Older Flax has no other mode."""
    if not objects:  # Flax may not be imported.
        return None, None
    has_choice = "graph" in inspect.signature(nnx.split).parameters
    return nnx.split(objects, graph=True) if has_choice else nnx.split(objects)


def raw_value(variable: Any) -> Any:
    """The value that an NNX variable holds, read without running its hooks."""
    has_getter = hasattr(type(variable), "get_raw_value")
    return variable.get_raw_value() if has_getter else variable.raw_value
