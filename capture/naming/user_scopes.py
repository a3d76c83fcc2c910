"""Keeps the row of a user's scope whose name JAX uses too, or that XLA would cut or split."""

import functools
from typing import Any

import jax

from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.hooks import Hook
from nnxprof.capture.naming.stack import active_registry
from nnxprof.processing.format.scope_syntax import plain_scope

private_jax.hide_from_tracebacks(__file__)


def user_scope_hooks() -> list[Hook]:
    """JAX's own scopes do not come through its public names, and Linen's do."""

    def safe(name: Any) -> Any:
        is_users = type(name) is str and active_registry() is not None
        return plain_scope(name) if is_users else name

    def scope(original: Any) -> Any:
        return functools.wraps(original)(lambda name: original(safe(name)))

    def call(original: Any) -> Any:
        return functools.wraps(original)(lambda fun, *, name=None: original(fun, name=safe(name)))

    return [(jax, "named_scope", scope), (jax, "named_call", call)]
