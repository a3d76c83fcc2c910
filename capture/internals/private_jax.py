"""Every private name of JAX that we use. tests/capture/internals watches them."""

import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import (
    config,
    core,
    dispatch,
    distributed,
    lib,
    pjit,
    profiler,
    shard_map,
    traceback_util,
    xla_bridge,
)
from jax._src.interpreters import mlir, partial_eval
from jax.extend import source_info_util
from jaxlib import xla_client

from nnxprof.capture.internals.hooks import Hook

CUDNN_QUERY = "check_cudnn_version"  # Every use of cuDNN's attention calls it.
_CALLBACK_MODULES = ("jax._src.buffer_callback", "jax._src.callback", "jax._src.debugging")


def hide_from_tracebacks(file: str) -> None:
    """Keeps `file` out of the source lines of ops, and of JAX's error messages."""
    source_info_util.register_exclusion(file)
    traceback_util.register_exclusion(file)


def origin(value: Any) -> Any:
    """The argument or array that `value` is a differentiated, batched, cast or updated form of."""
    while isinstance(value, core.Tracer):
        if isinstance(value, partial_eval.DynamicJaxprTracer):
            operands = getattr(value.parent, "in_tracers", ())
            shape = getattr(value, "shape", None)
            source = next((x for x in operands if getattr(x, "shape", ()) == shape), None)
        else:
            source = getattr(value, "primal", getattr(value, "val", None))
        if source is None:
            break
        value = source
    return value


def level_of(value: Any) -> int | None:
    """Equal for the values of one traced function, and None for a concrete array."""
    return id(value._trace) if isinstance(value, core.Tracer) else None


def jit_arguments(tracers: list[Any]) -> list[Any]:
    """The arrays that the outermost jit was called with in place of `tracers`, or else nothing."""
    arguments = None
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "_infer_params":
            arguments = frame.f_locals.get("dynargs")
    trace = getattr(tracers[0], "_trace", None) if tracers else None
    if not isinstance(trace, partial_eval.DynamicJaxprTrace) or not arguments:
        return []
    if trace.parent_trace is not core.eval_trace or len(trace.frame.invars) != len(arguments):
        return []
    passed = dict(zip(map(id, trace.frame.invars), arguments, strict=True))
    return [passed.get(id(getattr(tracer, "val", None))) for tracer in tracers]


def is_staging() -> bool:
    """Whether ops are now being gathered into a program, rather than run one by one."""
    trace: Any = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


class Staged(NamedTuple):
    """A function that JAX is turning into a jaxpr."""

    name: str
    runs: int | None  # For each run of its caller. None is unknown.


def staging_hook(around: Callable[[Staged], contextlib.AbstractContextManager[None]]) -> Hook:
    """Runs `around` around each function that JAX stages: for jit, scan, remat and the rest."""

    def replace(ensure_no_leaks: Any) -> Any:
        @contextlib.contextmanager
        def both(staged: Staged, check: Any) -> Iterator[None]:
            with check, around(staged):
                yield

        def hooked(trace: Any) -> Any:
            if not isinstance(trace, partial_eval.DynamicJaxprTrace):
                return ensure_no_leaks(trace)
            info = trace.frame.debug_info
            runs = _runs(getattr(info, "traced_for", ""))
            return both(Staged(getattr(info, "func_name", ""), runs), ensure_no_leaks(trace))

        return hooked

    return core, "ensure_no_leaks", replace


def _runs(traced_for: str) -> int | None:
    if traced_for not in ("scan", "fori_loop", "while_body", "while_cond"):
        return 1
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name not in ("scan", "scan_nocarry", "while_loop"):
        frame = frame.f_back
    length = frame and frame.f_locals.get("length")
    return length if isinstance(length, int) else None


def lowering_hook(
    rename: Callable[[Any, Sequence[str], Sequence[Any], int], Sequence[str]],
) -> Hook:
    """Lets `rename(jaxpr, names, shardings, devices)` give a program's arguments new names."""

    def replace(lower: Any) -> Any:
        def hooked(name: str, closed: Any, **options: Any) -> Any:
            jaxpr, names = getattr(closed, "jaxpr", closed), options.get("arg_names")
            if names and jaxpr.invars:
                first = len(names) - len(jaxpr.invars)  # Arrays that it closes over come before.
                shardings = (options.get("arg_shardings") or ())[first:]
                renamed = rename(jaxpr, names[first:], shardings, options.get("num_partitions", 1))
                options["arg_names"] = (*names[:first], *renamed)
            return lower(name, closed, **options)

        return hooked

    return mlir, "lower_jaxpr_to_module", replace


def _profiler_session() -> Any:
    state: Any = profiler._profile_state
    return state.session if hasattr(state, "session") else state.profile_session


def is_profiling() -> bool:
    """Whether `jax.profiler.start_trace` is in force."""
    return _profiler_session() is not None


def stop_trace() -> tuple[bytes, Callable[[str], Path]]:
    """`jax.profiler.stop_trace` without its files: the xplane, and a writer of Perfetto's file."""
    with profiler._profile_state.lock:
        session = _profiler_session()
        raw = getattr(session, "_raw_session", session)
        try:
            xplane = raw.stop()
        finally:
            profiler._profile_state.reset()  # type: ignore[no-untyped-call]
            profiler.clear_metadata()

    def write_perfetto(folder: str) -> Path:
        raw.export(xplane, folder)
        return Path(profiler._write_perfetto_trace_file(folder))

    return xplane, write_perfetto


def serve_to_perfetto(file: Path) -> None:
    """Prints a link to ui.perfetto.dev, and waits until it has fetched `file`."""
    profiler._host_perfetto_trace_file(file)


@functools.cache
def _empty_program(*devices: Any) -> Any:
    # Compiled below JAX, whose caches and compile counters stay as they were.
    options = xla_client.CompileOptions()
    options.num_replicas = len(devices)
    options.device_assignment = xla_client.DeviceAssignment.create(
        np.array([[device.id] for device in devices], np.int32)
    )
    text = "module @nnxprof_wait { func.func public @main() { return } }"
    return devices[0].client.compile_and_load(text, xla_client.DeviceList(devices), options)


def wait_for(*devices: Any) -> None:
    """Waits for all that was launched on a device, even if nobody kept the result.

    On CPU, programs for several devices have a queue of their own. Give two devices for that one.
    """
    _empty_program(*devices).execute_sharded(
        [], with_tokens=True
    ).consume_token().block_until_ready()
    # Each run leaves garbage that JAX would free only at its next call, which may never come.
    xla_client._xla.collect_garbage()  # type: ignore[attr-defined]


def in_host_callback() -> bool:
    """Whether a running program called this code, through `io_callback` or the like."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _CALLBACK_MODULES:
        frame = frame.f_back
    return frame is not None


def first_proposal(key: str, value: str) -> str:
    """The first value that any process of a `jax.distributed` run gave for `key`. Never waits."""
    client = distributed.global_state.client
    if client is None:
        return value
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another process was first.
        client.key_value_set(key, value)
    return str(client.key_value_try_get(key))


def scan_operands(eqn: Any) -> tuple[int, int]:
    """How many of a scan equation's operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def raw_frames(eqn: Any) -> Iterator[tuple[Any, int]]:
    """The code object and instruction offset of each frame that made `eqn`, innermost first."""
    traceback = eqn.source_info.traceback
    return zip(*traceback.raw_frames(), strict=True) if traceback else iter(())


def line_of(code: Any, offset: int) -> int:
    return int(xla_client.Traceback.code_addr2line(code, offset))


def hlo_module_proto(compiled: Any) -> bytes:
    """The optimised `HloModuleProto` of a `jax.stages.Compiled`."""
    return bytes(compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto())


def platform_of(lowered: Any) -> str:
    return str(lowered._lowering._platforms[0])


def without_storing_executables() -> contextlib.AbstractContextManager[Any]:
    """Keeps this thread's compilations out of the persistent cache."""
    return config.persistent_cache_min_compile_time_secs(math.inf)  # type: ignore[no-any-return]


def register_cuda_plugin() -> None:
    """JAX gives up on the plugin if CUDA's runtime is missing. Compiling needs none."""
    xla_bridge._discover_and_register_pjrt_plugins()  # type: ignore[no-untyped-call]
    if "cuda" not in xla_bridge._topology_factories:
        name = next(x for x in ("xla_cuda13", "xla_cuda12") if find_spec(f"jax_plugins.{x}"))
        importlib.import_module(f"jax_plugins.{name}").initialize()
        for callback in xla_bridge._plugin_callbacks:  # Such as that of `custom_partitioning`.
            callback(c_api=xla_bridge._backend_factories["cuda"].c_api)


def single_device_sharding(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def cuda_queries(
    capability: tuple[int, int], cuda: tuple[int, int], cudnn: tuple[int, int]
) -> list[tuple[Any, str, Callable[..., Any]]]:
    """The functions with which JAX's attention asks the GPU what it is, and these answers."""
    from jax._src.cudnn import fused_attention_stablehlo as attention

    def asked(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    queries: list[tuple[Any, str, Callable[..., Any]]] = [
        (attention, CUDNN_QUERY, lambda: cudnn[0] * 10_000 + cudnn[1] * 100),
        (attention, "check_compute_capability", lambda text: capability >= asked(text)),
        (attention, "is_cuda_compute_capability_equal", lambda text: capability == asked(text)),
    ]
    if lib.cuda_versions:
        queries += [
            (lib.cuda_versions, "cuda_runtime_get_version", lambda: cuda[0] * 1000 + cuda[1] * 10)
        ]
    return queries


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
            return sharding.update(mesh=current)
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


hide_from_tracebacks(__file__)
