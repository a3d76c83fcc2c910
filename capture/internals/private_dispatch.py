"""The private names of JAX with which `nnxprof run` follows a script's calls and traces."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from nnxprof.capture.internals.features import Features, optional_module
from nnxprof.capture.internals.hooks import Hook, installed
from nnxprof.capture.internals.private_compiling import function_in
from nnxprof.capture.internals.private_jax import hide_from_tracebacks

api, profiler, pxla = (
    optional_module(f"jax._src.{name}") for name in ("api", "profiler", "interpreters.pxla")
)
FEATURES = Features(
    globals(),
    {
        "calls": (
            "api._post_hook_state api._nan_check_posthook pxla.ExecuteReplicated",
            "`nnxprof run` can count only steps that are marked with `StepTraceAnnotation`",
        )
    },
)


@contextlib.contextmanager
def after_each_call(listen: Callable[[str], None]) -> Iterator[None]:
    """`listen` is given the function's name whenever a jitted one has been launched."""
    if not FEATURES.has("calls"):
        yield
        return
    # JAX's fast path calls one hook, which is there for `jax_debug_nans`.
    state, is_on = api._post_hook_state, True

    def after_fast_call(function: Any, *call: Any) -> None:
        if jax.config.values["jax_debug_nans"] or jax.config.values["jax_debug_infs"]:
            api._nan_check_posthook(function, *call)
        if is_on:
            listen(_name_of(function))

    def replace(execute: Any) -> Any:
        def slow_call(executable: Any, *args: Any) -> Any:
            result = execute(executable, *args)
            if state.value is not after_fast_call:  # Any use of that option takes ours away.
                state.set_local(after_fast_call)
            listen(function_in(executable.name))
            return result

        return slow_call

    state.set_global(after_fast_call)
    try:
        with installed([(pxla.ExecuteReplicated, "__call__", replace)]):
            yield
    finally:
        is_on = False
        jax.config.update("jax_debug_nans", jax.config.values["jax_debug_nans"])  # type: ignore[no-untyped-call]


def _name_of(function: Any) -> str:
    """One that was compiled ahead of time has none but that of its executable."""
    if name := getattr(function, "__name__", None):
        return str(name)
    for cell in getattr(getattr(function, "_cache_miss", None), "__closure__", None) or ():
        if call := getattr(cell.cell_contents, "unsafe_call", None):
            return function_in(call.name)
    return ""


def trace_start_hooks(before: Callable[[Any], None]) -> list[Hook]:
    """`before` is given the logdir of each trace that is about to start, perhaps twice."""

    def replace(start: Any) -> Any:
        @functools.wraps(start)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            first = args[0] if args else kwargs.get("log_dir")
            before(getattr(first, "log_dir", first))
            return start(*args, **kwargs)

        return hooked

    functions: list[Hook] = [(owner, "start_trace", replace) for owner in (jax.profiler, profiler)]
    return [*functions, (getattr(profiler, "ProfileSession", None), "start", replace)]


hide_from_tracebacks(__file__)
