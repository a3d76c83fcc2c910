"""Keeps the row of a user's scope whose name JAX uses too, or that XLA would cut or split."""

from typing import Any

import jax

from nnxprof.capture.internals.hooks import Hook
from nnxprof.capture.internals.shielding import shielded
from nnxprof.capture.naming.stack import active_registry
from nnxprof.processing.format.scope_syntax import plain_scope


def user_scope_hooks() -> list[Hook]:
    """JAX's own scopes do not come through its public names, and Linen's do."""

    def safe(name: Any) -> Any:
        is_users = type(name) is str and active_registry() is not None
        return plain_scope(name) if is_users else name

    def scope(proceed: Any, name: Any) -> Any:
        return proceed(safe(name))

    def call(proceed: Any, fun: Any, *, name: Any = None) -> Any:
        return proceed(fun, name=safe(name))

    return [(jax, "named_scope", shielded(scope)), (jax, "named_call", shielded(call))]
