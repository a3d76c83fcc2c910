"""The private names of JAX that lead from a traced array back to those that it was made from."""

import sys
from typing import Any

import jax

from nnxprof.capture.internals import private_jax, releases

# The functions of JAX that trace the user's, and the variables with its last arguments, flattened.
_ARGUMENTS = {
    "scan": ("init_flat", "xs_flat"),
    "fun_remat": ("args_flat",),
    releases.READER_OF_JIT_ARGUMENTS: ("dynargs",),
}


def unwrapped(value: Any) -> Any:
    """The array that `grad` and `vmap` have wrapped in tracers of their own."""
    while isinstance(value, jax.core.Tracer) and not _is_staged(value):
        if (inner := getattr(value, "primal", getattr(value, "val", None))) is None:
            break
        value = inner
    return value


def passed_arguments(*, to_outermost: bool) -> dict[int, Any]:
    """What each function that is being traced was given, by the id of its jaxpr's variable."""
    functions: list[tuple[list[Any], list[Any]]] = []  # Variables and values, innermost first.
    frame: Any = sys._getframe()
    while frame := frame.f_back:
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
