"""The private names of JAX with which `nnxprof run` follows a script's calls and traces."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from nnxprof.capture.internals.features import Features, optional_module
from nnxprof.capture.internals.hooks import Hook, contained, installed, shielded
from nnxprof.capture.internals.private_compiling import function_in, jit_call
from nnxprof.capture.internals.private_flax import users_function

api, profiler, pxla = (
    optional_module(f"jax._src.{name}") for name in ("api", "profiler", "interpreters.pxla")
)
FEATURES = Features(
    globals(),
    {
        "calls": (
            "api._post_hook_state api._nan_check_posthook pxla.ExecuteReplicated "
            "pxla.MeshExecutable.unsafe_call",
            "`nnxprof run` can count only steps that are marked with `StepTraceAnnotation`",
        )
    },
)


class Called(NamedTuple):
    """A function that has been launched."""

    function: Any  # The Python function, or the executable if it was compiled ahead of time.
    name: str


@contextlib.contextmanager
def after_each_call(listen: Callable[[Called], None]) -> Iterator[None]:
    """Calls `listen` after each launch of a jitted function."""
    if not FEATURES.has("calls"):
        yield
        return
    # JAX's fast path calls one hook, which is there for `jax_debug_nans`.
    state, is_on = api._post_hook_state, True

    def after_fast_call(function: Any, args: Any, *rest: Any) -> None:
        if jax.config.values["jax_debug_nans"] or jax.config.values["jax_debug_infs"]:
            api._nan_check_posthook(function, args, *rest)
        with contained():
            if is_on and (called := _fast_call(function, args)):
                listen(called)

    def slow_call(execute: Any, executable: Any, *args: Any) -> Any:
        result = execute(executable, *args)
        if state.value is not after_fast_call:  # Setting `jax_debug_nans` removes our hook.
            state.set_local(after_fast_call)
        name = function_in(executable.name)
        listen(being_called(name) or Called(executable, name))
        return result

    state.set_global(after_fast_call)
    try:
        with installed([(pxla.ExecuteReplicated, "__call__", shielded(slow_call))]):
            yield
    finally:
        is_on = False
        jax.config.update("jax_debug_nans", jax.config.values["jax_debug_nans"])  # type: ignore[no-untyped-call]


def being_called(name: str) -> Called | None:
    """The jitted function of that name, if this thread is in a call of it on the slow path."""
    call = jit_call(name)
    if call is None or call.is_ahead_of_time:
        return None
    return Called(_users_function(call.function, call.args), name)


def _fast_call(jitted: Any, args: Any) -> Called | None:
    if function := getattr(jitted, "_fun", None):
        return Called(_users_function(function, args), jitted.__name__)
    for cell in getattr(getattr(jitted, "_cache_miss", None), "__closure__", None) or ():
        if executable := getattr(cell.cell_contents, "unsafe_call", None):
            return Called(executable, function_in(executable.name))
    return None


def _users_function(function: Any, args: Any) -> Any:
    """The user's function in a jitted wrapper. Equinox passes it as a static argument."""
    if getattr(function, "__globals__", {}).get("__name__") == "equinox._jit":
        (leaves, _), *_ = args[2]
        return next(filter(inspect.isfunction, leaves), function)
    return users_function(function)


def trace_start_hooks(before: Callable[[Any], None], after: Callable[[], None]) -> list[Hook]:
    """`before` is given the logdir of each trace that is about to start, perhaps twice."""

    def start(proceed: Any, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else kwargs.get("log_dir")
        before(getattr(first, "log_dir", first))
        result = proceed(*args, **kwargs)
        after()
        return result

    functions: list[Hook] = [(x, "start_trace", shielded(start)) for x in (jax.profiler, profiler)]
    return [*functions, (getattr(profiler, "ProfileSession", None), "start", shielded(start))]
