"""Gives a function its names, and keeps it the very program that the job would run.

Tracing runs the user's Python, which may draw random numbers or read a global that has changed.
So the job's own jaxpr is always the one in JAX's cache under no context, and names go onto a copy:

- A function that is not in that cache is traced once, with names on. The cache keeps the result
  without its names, for the time after the capture.
- One that is there is traced a second time, without moving the job's random generators. Only the
  names are taken from that tracing. Its constants and callbacks are dropped.
- If that tracing is forbidden, fails or gives another program, the function has no names and runs
  the job's own executable.

JAX's own functions take the same way, since some of them call the user's, as `checkify` does.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from nnxprof.capture.internals import private_jax, private_tracing
from nnxprof.capture.internals.hooks import Hook
from nnxprof.capture.internals.private_tracing import Traced
from nnxprof.capture.naming.context import NAMING
from nnxprof.capture.naming.generators import SpareStates
from nnxprof.capture.naming.registry import ModuleRegistry
from nnxprof.capture.naming.renaming import AnotherProgram, Unnamer, with_names_of
from nnxprof.capture.naming.stack import (
    active_registry,
    new_cache_key,
    restore_cache_key,
    thread_state,
)
from nnxprof.processing.base.errors import Notice


class _Named(NamedTuple):
    context: int  # The hash of the `NAMING` value that its names are for.
    jaxpr: Any  # None if the function calls no module, and so is the same under every value.


# By the job's own jaxpr.
_named: "weakref.WeakKeyDictionary[Any, _Named]" = weakref.WeakKeyDictionary()
_left_unnamed: "weakref.WeakSet[Any]" = weakref.WeakSet()


def retracing_hooks() -> list[Hook]:
    if not (private_tracing.FEATURES.has("retracing") and private_jax.FEATURES.has("staging")):
        return []
    return [
        *private_tracing.tracing_hooks(_trace),
        *private_tracing.wrapper_hooks(lambda: NAMING(None)),
        private_tracing.no_tracing_hook(NAMING),
        private_tracing.running_hook(_context_for),
    ]


def _context_for(jaxpr: Any) -> Any:
    is_own = jaxpr in _left_unnamed and not thread_state.stages
    return NAMING(None) if is_own else contextlib.nullcontext()


def _trace(as_jax_does: Callable[[bool], Traced], function: str | None) -> Traced:
    registry = active_registry()
    if registry is None or not registry.for_traces or thread_state.is_retracing:
        return as_jax_does(True)
    context, written = hash(NAMING.value), thread_state.names_written
    thread_state.suspended = NAMING.value  # `stack.staging` takes it, if the function is traced.
    try:
        with NAMING(None):
            own, results = as_jax_does(True)
        was_traced = thread_state.suspended is None
    finally:
        thread_state.suspended = None
        restore_cache_key()
    if was_traced:
        named = private_tracing.with_equations(own, list(own.eqns))
        plain = Unnamer().unnamed(own)
        has_names = plain is not own or written != thread_state.names_written
        own.eqns[:] = plain.eqns
        _named[own] = _Named(context, named if has_names else None)
    known = _named.get(own)
    if known and (known.jaxpr is None or known.context == context):
        return known.jaxpr or own, results
    if (reason := _trace_for_names(as_jax_does, own, context)) is None:
        return _named[own].jaxpr or own, results
    _left_unnamed.add(own)
    if function:
        _warn(registry, function, reason)
    return own, results


def _warn(registry: ModuleRegistry, function: str, reason: str) -> None:
    stages = thread_state.stages
    rows = (
        "Its time is in its caller's row" if stages else "Its rows come from Python's call stacks"
    )
    registry.unnamed[stages[0].function if stages else function] = Notice(
        "no-scopes",
        f"{function} ran as the job had traced it, without module names, because {reason}. {rows}. "
        "To get the names, make its first call inside `with nnxprof.scopes():`.",
    )


def _trace_for_names(as_jax_does: Callable[[bool], Traced], own: Any, context: int) -> str | None:
    """Returns why `own` cannot have names, or None once they are in `_named`."""
    if jax.no_tracing.value:
        return "`jax.no_tracing` forbids tracing it again"
    spares, written = SpareStates(), thread_state.names_written
    thread_state.is_retracing = True
    try:
        with private_tracing.without_counting_traces(), spares.in_this_thread():
            second, _ = as_jax_does(False)
    except Exception as error:
        return f"tracing it again raises {type(error).__name__}"
    finally:
        thread_state.is_retracing = False
        new_cache_key()  # Or JAX would serve the job this tracing's inner functions.
    try:
        named = with_names_of(second, own, has_drawn=spares.has_drawn)
    except AnotherProgram:
        return "tracing it again gives another program than the one that the job runs"
    has_names = written != thread_state.names_written or Unnamer().unnamed(second) is not second
    _named[own] = _Named(context, named if has_names else None)
    return None
