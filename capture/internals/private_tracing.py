"""The private names of JAX's tracing.

They let us add module names to a function without changing the program that the job runs, and
follow a traced array back to the arrays that it was made from.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

from nnxprof.capture.internals import private_jax, releases
from nnxprof.capture.internals.features import Features, optional_module
from nnxprof.capture.internals.hooks import Hook, around_user_code, call_through, inside

config, partial_eval, pjit = private_jax.config, private_jax.partial_eval, private_jax.pjit
loops, pmap, static_remat = private_jax.loops, releases.HOME_OF_PMAP, releases.HOME_OF_STATIC_REMAT

custom_derivatives = optional_module("jax._src.custom_derivatives")

_WRAPPERS = """loops._fori_body_fun loops._fori_scan_body_fun pmap._cached_shard_map
    static_remat._dyn_args_fun_cached"""
_TRACE_COUNTERS = (
    ("equinox.debug._max_traces", "_traces"),
    ("chex._src.asserts_internal", "TRACE_COUNTER"),
)
FEATURES = Features(
    globals(),
    {
        "retracing": (
            "pjit._create_pjit_jaxpr config.no_tracing"
            if releases.JIT_CACHES_APART
            else "partial_eval.trace_to_jaxpr pjit._run_python_pjit config.no_tracing",
            "a function that is traced again for its names repeats its side effects, such as "
            "drawing from NumPy",
        ),
        "wrappers": (
            f"{_WRAPPERS} custom_derivatives._closure_convert_for_avals",
            "a warm `pmap`, `fori_loop` or `checkpoint` repeats its side effects, such as drawing "
            "from NumPy",
        ),
    },
)

# The result of tracing a function: its jaxpr, and the types of its results.
Traced = tuple[Any, Any]
# For each of JAX's functions that traces a user's, the locals with the last of the flat arguments.
_ARGUMENTS = {
    "scan": ("init_flat", "xs_flat"),
    "fun_remat": ("args_flat",),
    releases.READER_OF_JIT_ARGUMENTS: ("dynargs",),
}


class _Replacing:
    """Has the attributes of `original`, apart from those that a subclass defines."""

    def __init__(self, original: Any, ours: Any) -> None:
        self._original, self._ours = original, ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _TracingCache(_Replacing):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_through(self._ours, self._original, args, kwargs)


class _NoTracing(_Replacing):
    def __call__(self, *args: Any) -> Any:
        return self._original(*args)

    @property
    def value(self) -> bool:
        return self._original.value and self._ours.value is None


def tracing_hooks(trace: Callable[..., Traced]) -> list[Hook]:
    """Sends each function that JAX wants as a jaxpr to `trace(as_jax_does, name)`.

    `as_jax_does(is_the_jobs)` looks in JAX's cache under the present context, and traces on a miss.
    An exception there counts as the user's only if `is_the_jobs` is true. `name` is None for JAX's
    own functions.
    """

    def send(proceed: Any, args: Any, kwargs: Any, info: Any, again: Callable[[], Any]) -> Any:
        def as_jax_does(is_the_jobs: bool) -> Any:
            with nullcontext() if is_the_jobs else again():
                jaxpr, *rest = (proceed if is_the_jobs else proceed.__wrapped__)(*args, **kwargs)
            return jaxpr, rest

        is_jaxs = private_jax.is_jaxs_source(info.func_src_info)
        jaxpr, rest = trace(as_jax_does, None if is_jaxs else info.func_name)
        return jaxpr, *rest

    def route(proceed: Any, args: Any, kwargs: Any) -> Any:
        info = kwargs.get("debug_info") or args[3 if releases.JIT_CACHES_APART else 2]
        return send(proceed, args, kwargs, info, nullcontext)

    def route_jit(proceed: Any, args: Any, kwargs: Any) -> Any:
        again = functools.partial(releases.traceable_again, args[0])
        return send(proceed, args, kwargs, args[0].debug_info, again)

    if not releases.JIT_CACHES_APART:
        return [(partial_eval, "trace_to_jaxpr", lambda cache: _TracingCache(cache, route))]
    return [
        (pjit, "_create_pjit_jaxpr", lambda cache: _TracingCache(cache, route_jit)),
        *((*x, lambda cache: _TracingCache(cache, route)) for x in releases.other_jaxpr_caches()),
    ]


def wrapper_hooks(as_the_job: Callable[[], AbstractContextManager[None]]) -> list[Hook]:
    """Makes `pmap`, `fori_loop` and `checkpoint` look up their wrappers inside `as_the_job()`.

    Each wraps the user's function, and caches the wrapper by context. A new wrapper would be a new
    function to JAX, and be traced afresh. `closure_convert`, which `odeint` calls, traces as it
    wraps. So it is treated in this way only outside jit, and there it gets no module names.
    """

    def route(proceed: Any, args: Any, kwargs: Any) -> Any:
        with as_the_job():
            return proceed(*args, **kwargs)

    def route_outside_jit(proceed: Any, args: Any, kwargs: Any) -> Any:
        return (
            proceed(*args, **kwargs) if private_jax.is_staging() else route(proceed, args, kwargs)
        )

    homes = (name.split(".") for name in _WRAPPERS.split())
    return [
        *((globals()[x], name, lambda cache: _TracingCache(cache, route)) for x, name in homes),
        (
            custom_derivatives,
            "_closure_convert_for_avals",
            lambda x: _TracingCache(x, route_outside_jit),
        ),
    ]


def no_tracing_hook(context: Any) -> Hook:
    """Suspends `jax.no_tracing` while `context` has a value, which makes JAX's caches miss."""
    return config, "no_tracing", lambda setting: _NoTracing(setting, context)


def running_hook(context_for: Callable[[Any], Any]) -> Hook:
    """Makes JAX look up a jitted call's executable inside `context_for(jaxpr)`."""
    return pjit, "_run_python_pjit", inside(lambda params, *_: context_for(params.params["jaxpr"]))


@around_user_code
def without_counting_traces() -> Iterator[None]:
    """Afterwards restores the counters behind `assert_max_traces`, in Equinox and Chex."""
    found = (getattr(sys.modules.get(module), name, None) for module, name in _TRACE_COUNTERS)
    counters = [(counter, dict(counter)) for counter in found if counter is not None]
    try:
        yield
    finally:
        for counter, before in counters:
            for key in list(counter):
                counter[key] = before.get(key, 0)


def is_jaxpr(value: Any) -> bool:
    return hasattr(type(value), "eqns")


def with_equations(jaxpr: Any, equations: list[Any]) -> Any:
    """A copy of a jaxpr with other equations. Some releases wrap a jaxpr with its constants."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    changed = inner.replace(eqns=equations)
    return changed if inner is jaxpr else jaxpr.replace(jaxpr=changed)


def name_stack_of(equation: Any) -> Any:
    return equation.source_info.name_stack


def with_name_stack(equation: Any, names: Any, params: dict[str, Any]) -> Any:
    source = equation.source_info.replace(name_stack=names)
    return equation.replace(params=params, source_info=source)


def with_scopes(names: Any, rename: Callable[[str], str]) -> Any:
    """A name stack with each scope renamed, or left out if its new name is empty."""
    entries = [type(x)(rename(x.name)) if type(x).__name__ == "Scope" else x for x in names.stack]
    stack = tuple(x for x in entries if x.name)
    return names if stack == names.stack else type(names)(stack)


def unwrapped(value: Any) -> Any:
    """The array that `grad` and `vmap` have wrapped in tracers of their own."""
    while isinstance(value, jax.core.Tracer) and not _is_staged(value):
        if (inner := getattr(value, "primal", getattr(value, "val", None))) is None:
            break
        value = inner
    return value


def passed_arguments(*, to_outermost: bool) -> dict[int, Any]:
    """The values passed to the functions being traced, by the id of each jaxpr variable."""
    functions: list[tuple[list[Any], list[Any]]] = []  # Variables and values, innermost first.
    for frame in private_jax.calling_frames():
        name = frame.f_code.co_name
        if not frame.f_code.co_filename.startswith(private_jax.FOLDER):
            continue
        if name.startswith("trace_to_jaxpr") and "trace" in frame.f_locals:
            functions.append((frame.f_locals["trace"].frame.invars, []))
        elif name in _ARGUMENTS and functions and not functions[-1][1]:
            for variable in _ARGUMENTS[name]:
                functions[-1][1].extend(frame.f_locals.get(variable, ()))
    return {
        id(variable): value
        for variables, values in (functions if to_outermost else functions[:-1])
        for variable, value in zip(reversed(variables), reversed(values), strict=False)
    }


def sources_of(value: Any, passed: dict[int, Any]) -> list[Any] | None:
    """A tracer's operands, or the value that was closed over or passed for it. None if unknown."""
    if not _is_staged(value):
        return []
    if value.parent is not None:
        return list(value.parent.in_tracers)
    source = passed.get(id(value.val), value.get_const())
    return None if source is None else [source]


def _is_staged(value: Any) -> bool:
    is_known = private_jax.FEATURES.has("origins")
    return is_known and isinstance(value, private_jax.partial_eval.DynamicJaxprTracer)
