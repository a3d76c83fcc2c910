"""The private names of JAX that naming and recording use. tests/capture/internals watches them."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy as np
from jax.extend import source_info_util

from nnxprof import capture
from nnxprof.capture.internals import releases
from nnxprof.capture.internals.features import Features, optional_module
from nnxprof.capture.internals.hooks import Hook, shielded, within

ad = optional_module("jax._src.interpreters.ad")
ad_checkpoint = optional_module("jax._src.ad_checkpoint")
batching = optional_module("jax._src.interpreters.batching")
compilation_cache = optional_module("jax._src.compilation_cache")
config = optional_module("jax._src.config")
core = optional_module("jax._src.core")
distributed = optional_module("jax._src.distributed")
loops = optional_module("jax._src.lax.control_flow.loops")
mlir = optional_module("jax._src.interpreters.mlir")
name_stacks = optional_module("jax._src.source_info_util")
partial_eval = optional_module("jax._src.interpreters.partial_eval")
pjit = optional_module("jax._src.pjit")
profiler = optional_module("jax._src.profiler")
traceback_util = optional_module("jax._src.traceback_util")
xla_client = optional_module("jaxlib.xla_client")

FEATURES = Features(
    globals(),
    {
        "staging": (
            "core.ensure_no_leaks partial_eval.DynamicJaxprTrace.__init__/frame "
            "partial_eval.JaxprStackFrame.__init__/debug_info core.DebugInfo.func_name",
            "equal layers that share one `remat` or `jit` function may all be named after the "
            "first, and calls in loops count once",
        ),
        "loops": (
            "core.DebugInfo.traced_for loops.scan/length loops.fori_loop/fori_loop "
            "loops.while_loop/while_body loops.while_loop/while_cond",
            "the calls of a module in a loop may be miscounted",
        ),
        "scopes": ("name_stacks.Scope", "model FLOPs and MFU are unknown"),
        "is_staging": (
            "core.trace_ctx partial_eval.DynamicJaxprTrace.__init__/parent_trace",
            "modules that run under `grad` or `vmap` with no jit are not named",
        ),
        "origins": (
            "partial_eval.DynamicJaxprTracer.parent partial_eval.DynamicJaxprTracer.val "
            "partial_eval.TracingEqn.__init__/in_tracers core.Tracer._trace core.eval_trace "
            "ad.JVPTracer.primal ad.LinearizeTracer.primal batching.BatchTracer.val "
            f"pjit.{releases.READER_OF_JIT_ARGUMENTS}/dynargs",
            "two models of one class may share a row, or one have two",
        ),
        "copies": (
            "loops.scan/xs_flat ad_checkpoint.checkpoint/args_flat "
            "partial_eval.DynamicJaxprTracer.get_const",
            "Equinox's scanned layers may be misnamed",
        ),
        "lowering": (
            "mlir.lower_jaxpr_to_module/arg_names mlir.lower_jaxpr_to_module/arg_shardings "
            "mlir.lower_jaxpr_to_module/num_partitions mlir.lower_jaxpr_to_module/donated_args",
            "model FLOPs, MFU and weights' shardings are unknown",
        ),
        "causes": (
            "pjit._cpp_pjit/cache_miss pjit._cpp_pjit/fun pjit._cpp_pjit/jit_info "
            "pjit._cpp_pjit/args pjit._cpp_pjit/kwargs pjit._cpp_pjit/_fun "
            "pjit.jit_lower/jit_func pjit.jit_lower/args pjit.jit_lower/kwargs pjit.fun_name",
            "the causes of recompilations are unknown",
        ),
        "session": (
            "profiler._profile_state profiler._write_perfetto_trace_file "
            "profiler._host_perfetto_trace_file",
            "the trace goes through JAX's public profiler, which takes longer to stop",
        ),
        "waiting": (
            "xla_client.CompileOptions xla_client.DeviceAssignment xla_client.DeviceList "
            "xla_client._xla.collect_garbage",
            "work whose result nobody kept may be cut off at the end of the capture",
        ),
        "hosts": (
            "distributed.global_state.num_processes distributed.State.initialize "
            "compilation_cache.is_cache_used",
            "each host may save into a folder of its own, and one that records by itself may hang",
        ),
        "tracebacks": ("traceback_util.register_exclusion", "errors show nnxprof's own frames"),
        "lines": (
            "xla_client.Traceback.code_addr2line",
            "an inspection's ops have no line numbers",
        ),
        "cache": (
            "config.persistent_cache_min_compile_time_secs",
            "plans are stored in the persistent compilation cache",
        ),
    },
)

FOLDER = os.path.dirname(jax.__file__) + os.sep

_EAGER = releases.trace_state()
_CALLBACK_MODULES = ("jax._src.buffer_callback", "jax._src.callback", "jax._src.debugging")


def hide_from_tracebacks(path: str) -> None:
    """Keeps a file or a folder out of the source lines of ops, and of JAX's error messages."""
    source_info_util.register_exclusion(path)
    if FEATURES.has("tracebacks"):
        traceback_util.register_exclusion(path)


def calling_frames() -> Iterator[FrameType]:
    """This thread's frames, from the caller outward. `traceback.walk_stack` is slower."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_jaxs_source(source: str) -> bool:
    """Whether a function that JAX describes as "relu at /path/file.py:12" is one of its own."""
    return f" at {FOLDER}" in source


def origin(value: Any) -> Any:
    """The argument or array that `value` is a differentiated, batched, cast or updated form of."""
    while isinstance(value, jax.core.Tracer) and FEATURES.has("origins"):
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


def variables_of(values: Iterable[Any]) -> list[Any]:
    """The variables of a jaxpr that some of `values` stand for."""
    found = (getattr(x, "val", None) for x in values if isinstance(x, jax.core.Tracer))
    return [x for x in found if isinstance(x, jax.extend.core.Var)]


def level_of(value: Any) -> int | None:
    """An id of the function being traced that `value` belongs to, or None if it is concrete."""
    return id(getattr(value, "_trace", None)) if isinstance(value, jax.core.Tracer) else None


def jit_arguments(tracers: list[Any]) -> list[Any]:
    """The arrays that the outermost jit was called with in place of `tracers`, or else nothing."""
    if not FEATURES.has("origins"):
        return []
    arguments = None
    for frame in calling_frames():
        if frame.f_code.co_name == releases.READER_OF_JIT_ARGUMENTS:
            arguments = frame.f_locals.get("dynargs", arguments)
    trace = getattr(tracers[0], "_trace", None) if tracers else None
    if not isinstance(trace, partial_eval.DynamicJaxprTrace) or not arguments:
        return []
    if trace.parent_trace is not core.eval_trace or len(trace.frame.invars) != len(arguments):
        return []
    passed = dict(zip(map(id, trace.frame.invars), arguments, strict=True))
    return [passed.get(id(getattr(tracer, "val", None))) for tracer in tracers]


def unbatched_shape(value: Any) -> tuple[int, ...]:
    """The shape of an array with the axes that `vmap` hides."""
    shape = tuple(getattr(value, "shape", ()))
    while isinstance(value, jax.core.Tracer):
        value = getattr(value, "primal", getattr(value, "val", None))
        if isinstance(value, jax.Array) and value.ndim > len(shape):
            shape = value.shape
    return shape


def is_staging() -> bool:
    """Whether ops are now being gathered into a program, rather than run one by one."""
    if not FEATURES.has("is_staging"):
        return releases.trace_state() != _EAGER
    trace: Any = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


class Staged(NamedTuple):
    """A function that JAX is turning into a jaxpr."""

    name: str
    runs: int | None  # How often it runs for each run of its caller, or None if unknown.


def staging_hook(around: Callable[[Staged], contextlib.AbstractContextManager[None]]) -> Hook:
    """Runs `around` around each function that JAX stages: for jit, scan, remat and the rest."""

    def check_around(ensure_no_leaks: Any, trace: Any) -> Any:
        if not FEATURES.has("staging") or not isinstance(trace, partial_eval.DynamicJaxprTrace):
            return ensure_no_leaks(trace)
        info = getattr(getattr(trace, "frame", None), "debug_info", None)
        staged = Staged(getattr(info, "func_name", ""), _runs(getattr(info, "traced_for", "")))
        return within(ensure_no_leaks(trace), functools.partial(around, staged))

    return core, "ensure_no_leaks", shielded(check_around)


def _runs(traced_for: str) -> int | None:
    if traced_for not in ("scan", "fori_loop", "while_body", "while_cond"):
        return 1
    names = ("scan", "scan_nocarry", "while_loop")
    frame = next((x for x in calling_frames() if x.f_code.co_name in names), None)
    length = frame and frame.f_locals.get("length")
    return length if isinstance(length, int) else None


class Lowered(NamedTuple):
    """A program that JAX is lowering, with the names and shardings of its arguments."""

    jaxpr: Any
    names: Sequence[str]
    shardings: Sequence[Any] = ()
    devices: int = 1
    donated: Sequence[bool] = ()


def lowering_hook(watch: Callable[[Lowered], tuple[Sequence[str], str]]) -> Hook:
    """`watch` returns new names for a program's arguments, and a suffix for the program's name."""

    def renaming(lower: Any, *args: Any, **options: Any) -> Any:
        closed: Any = args[1] if args[1:] else None
        jaxpr, names, ending = getattr(closed, "jaxpr", closed), options.get("arg_names"), ""
        if names and getattr(jaxpr, "invars", None):
            first = len(names) - len(jaxpr.invars)  # Arrays that it closes over come before.
            shardings = (options.get("arg_shardings") or ())[first:]
            devices = options.get("num_partitions", 1)
            donated = (options.get("donated_args") or ())[-len(jaxpr.invars) :]
            renamed, ending = watch(Lowered(jaxpr, names[first:], shardings, devices, donated))
            options["arg_names"] = (*names[:first], *renamed)
        result = lower(*args, **options)
        if ending:
            _add_to_name(result.module, ending)
        return result

    return mlir, "lower_jaxpr_to_module", shielded(renaming)


def _add_to_name(module: Any, ending: str) -> None:
    attributes = module.operation.attributes
    name = attributes["sym_name"]
    attributes["sym_name"] = type(name).get(name.value + ending, context=module.context)


def scopes_of(eqn: Any) -> list[str]:
    """The string objects that were given to `jax.named_scope` around an equation."""
    return [
        each.name for each in eqn.source_info.name_stack.stack if type(each).__name__ == "Scope"
    ]


def _profiler_session() -> Any:
    state: Any = profiler._profile_state
    return state.session if hasattr(state, "session") else state.profile_session


def can_stop_trace() -> bool:
    """Whether this JAX has the private names that `stop_trace` needs."""
    names = ("session", "profile_session")
    return FEATURES.has("session") and any(hasattr(profiler._profile_state, x) for x in names)


def is_profiling() -> bool:
    """Whether `jax.profiler.start_trace` is in force."""
    return can_stop_trace() and _profiler_session() is not None


def stop_trace() -> tuple[bytes, Callable[[str], Path]]:
    """Stops the profiler and writes no file. Returns the xplane, and a writer for Perfetto."""
    with profiler._profile_state.lock:
        session = _profiler_session()
        raw = getattr(session, "_raw_session", session)
        try:
            xplane = raw.stop()
        finally:
            profiler._profile_state.reset()
            releases.clear_profiler_metadata()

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

    On CPU, programs for several devices have a queue of their own. Give two devices to wait for it.
    """
    _empty_program(*devices).execute_sharded(
        [], with_tokens=True
    ).consume_token().block_until_ready()
    # Each run leaves garbage that JAX would free only at its next call, which may never come.
    xla_client._xla.collect_garbage()


def in_host_callback() -> bool:
    """Whether a running program called this code, through `io_callback` or the like."""
    return any(x.f_globals.get("__name__") in _CALLBACK_MODULES for x in calling_frames())


class KeyValueStore:
    """The key-value store of a `jax.distributed` job. Only `meet` waits for another process."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def get(self, key: str) -> str | None:
        try:
            return str(self._client.key_value_try_get(key))
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def first(self, key: str, value: str) -> str:
        """The first value that any process gave for `key`."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another process was first.
            self._client.key_value_set(key, value)
        return str(self._client.key_value_try_get(key))

    def meet(self, barrier: str, seconds: float) -> bool:
        """Whether all processes came to the barrier in time. They all get the same answer."""
        try:
            self._client.wait_at_barrier(barrier, round(seconds * 1000))
        except jax.errors.JaxRuntimeError:
            return False
        return True


def process_count() -> int:
    """The number of processes in the job, found without starting JAX's backend."""
    return int(distributed.global_state.num_processes) if key_value_store() else 1


def joining_hook(after: Callable[[], None]) -> Hook:
    """Calls `after` once `jax.distributed.initialize` has joined the other processes."""

    def initialize(proceed: Any, *args: Any, **kwargs: Any) -> None:
        proceed(*args, **kwargs)
        after()

    return getattr(distributed, "State", None), "initialize", shielded(initialize)


def bypassing_cache_hook(applies: Callable[[], bool]) -> Hook:
    """While `applies()`, JAX neither reads nor writes its persistent cache."""

    def is_used(proceed: Any, *args: Any) -> Any:
        return not applies() and proceed(*args)

    return compilation_cache, "is_cache_used", shielded(is_used)


def key_value_store() -> KeyValueStore | None:
    client = distributed.global_state.client if FEATURES.has("hosts") else None
    return None if client is None else KeyValueStore(client)


def scan_operands(eqn: Any) -> tuple[int, int]:
    """How many of a scan equation's operands are constants, and how many after them are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def frames_of(traceback: Any) -> Iterator[tuple[Any, int]]:
    """The code object and instruction offset of each frame, innermost first."""
    return zip(*traceback.raw_frames(), strict=True) if traceback else iter(())


def line_of(code: Any, offset: int) -> int:
    return int(xla_client.Traceback.code_addr2line(code, offset)) if FEATURES.has("lines") else 0


def hlo_module_proto(compiled: Any) -> bytes:
    """The optimised `HloModuleProto` of a `jax.stages.Compiled`."""
    return bytes(compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto())


def platform_of(lowered: Any) -> str:
    return str(lowered._lowering._platforms[0])


def without_storing_executables() -> contextlib.AbstractContextManager[Any]:
    """Keeps this thread's compilations out of the persistent cache."""
    if not FEATURES.has("cache"):
        return contextlib.nullcontext()
    return config.persistent_cache_min_compile_time_secs(math.inf)  # type: ignore[no-any-return]


hide_from_tracebacks(capture.FOLDER)
