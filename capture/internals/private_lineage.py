"""The private names of JAX that lead from a traced array back to those that it was made from."""

import sys
from typing import Any

import jax

from nnxprof.capture.internals import private_jax, releases

# The functions of JAX that trace the user's, and the variable with its last arguments, flattened.
_ARGUMENTS = {
    "scan": "xs_flat",
    "fun_remat": "args_flat",
    releases.READER_OF_JIT_ARGUMENTS: "dynargs",
}


def unwrapped(value: Any) -> Any:
    """The array that `grad` and `vmap` have wrapped in tracers of their own."""
    while isinstance(value, jax.core.Tracer) and not _is_staged(value):
        if (inner := getattr(value, "primal", getattr(value, "val", None))) is None:
            break
        value = inner
    return value


def passed_arguments() -> dict[int, Any]:
    """What each function that is being traced was given, by the id of its jaxpr's variable."""
    passed: dict[int, Any] = {}
    variables: list[Any] = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        name = frame.f_code.co_name
        if not frame.f_code.co_filename.startswith(private_jax.FOLDER):
            continue
        if name.startswith("trace_to_jaxpr") and "trace" in frame.f_locals:
            variables = getattr(getattr(frame.f_locals["trace"], "frame", None), "invars", [])
        elif name in _ARGUMENTS:
            values = list(frame.f_locals.get(_ARGUMENTS[name], ()))
            passed.update(zip(map(id, reversed(variables)), reversed(values), strict=False))
            variables = []
    return passed


def sources_of(value: Any, passed: dict[int, Any]) -> list[Any] | None:
    """An op's operands, or what a function closed over or was given. None if that is unknown."""
    if not _is_staged(value):
        return []
    if value.parent is not None:
        return list(value.parent.in_tracers)
    source = passed.get(id(value.val), value.get_const())
    return None if source is None else [source]


def _is_staged(value: Any) -> bool:
    is_known = private_jax.FEATURES.has("origins")
    return is_known and isinstance(value, private_jax.partial_eval.DynamicJaxprTracer)
