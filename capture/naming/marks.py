"""Hooks on JAX's public functions, so that a trace keeps the host's waits and users' scopes."""

from collections.abc import Callable
from typing import Any

import jax

from nnxprof.capture.internals.hooks import Hook, shielded
from nnxprof.capture.naming.stack import active_registry
from nnxprof.processing.format.record import HOST_STAT, WAIT
from nnxprof.processing.format.scope_syntax import plain_scope


def wait_hook() -> Hook:
    return jax, "block_until_ready", shielded(_marked_wait)


def host_mark(name: str) -> Any:
    """Marks the host's work that JAX's profiler leaves no event for, so findings can name it."""
    return jax.profiler.TraceAnnotation(name, **{HOST_STAT: 1})


def _marked_wait(wait: Callable[[Any], Any], x: Any) -> Any:
    with host_mark(WAIT):
        return wait(x)


def user_scope_hooks() -> list[Hook]:
    """Escapes a user's scope name that JAX uses too, or that XLA would cut, to keep its row.

    JAX's own scopes do not go through these public functions, but Linen's scopes do.
    """

    def safe(name: Any) -> Any:
        is_users = type(name) is str and active_registry() is not None
        return plain_scope(name) if is_users else name

    def scope(proceed: Any, name: Any) -> Any:
        return proceed(safe(name))

    def call(proceed: Any, fun: Any, *, name: Any = None) -> Any:
        return proceed(fun, name=safe(name))

    return [(jax, "named_scope", shielded(scope)), (jax, "named_call", shielded(call))]
