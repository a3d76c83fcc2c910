"""Turns a model or a function, with its arguments, into a pure function of abstract arrays."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from nnxprof.capture.inspection.closures import lift_models
from nnxprof.capture.inspection.inputs import Inputs
from nnxprof.capture.internals.imported import linen, nnx
from nnxprof.processing.base.errors import NnxprofError

# Anything else, such as batch statistics and caches, may change. The changes are thrown away.
_READ_ONLY = ("params", "intermediates", "perturbations")

Method = str | Callable[..., Any] | None


@dataclass(frozen=True)
class CallTarget:
    name: str
    function: Callable[..., Any]
    inputs: Inputs

    def call(self, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The result for these values of `inputs.arrays`, and the state that the call changed."""
        args, kwargs, changed = self.inputs.rebuild(arrays)
        return self.function(*args, **kwargs), changed()


def as_target(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], method: Method, variables: Any
) -> CallTarget:
    while isinstance(model, functools.partial):
        model, args, kwargs = model.func, (*model.args, *args), {**model.keywords, **kwargs}
    owner = getattr(model, "__self__", None)
    if method is None and isinstance(owner, nnx.Module | linen.Module):
        if isinstance(owner, linen.Module) and model.__name__ == "apply" and args:
            return _linen(owner, args[1:], kwargs, None, args[0])
        if model.__name__ not in ("init", "init_with_output") or isinstance(owner, nnx.Module):
            model, method = owner, model.__name__
    if isinstance(model, linen.Module):
        return _linen(model, args, kwargs, method, variables)
    _check(model, method, variables)
    # Equinox's models are pytrees, whose arrays are arguments like any others.
    is_pytree = not jax.tree_util.all_leaves([model])
    if isinstance(model, nnx.Module) or is_pytree or method is not None:
        function = _method(model, method)
        inputs = Inputs(function, (model, *args), kwargs, "model")
        return CallTarget(type(model).__name__, function, inputs)
    name = getattr(model, "__name__", type(model).__name__)
    function, reached = lift_models(model)
    return CallTarget(name, function, Inputs(function, args, kwargs | reached))


def _check(model: Any, method: Method, variables: Any) -> None:
    if isinstance(model, type):
        raise NnxprofError(
            f"{model.__name__} is a class. Give an instance: `nnx.eval_shape(lambda: "
            f"{model.__name__}(...))` makes an NNX model without its weights."
        )
    if not callable(model) and not isinstance(model, nnx.Module) and method is None:
        raise NnxprofError(
            f"Cannot inspect a {type(model).__name__}. Give an NNX module, a Linen module or a "
            "function, followed by its arguments."
        )
    if isinstance(model, jax.stages.Compiled):
        raise NnxprofError("A compiled function cannot be traced. Give the one it was made from.")
    if variables is not None:
        raise NnxprofError(
            f"variables= is for Linen modules, and this is a {type(model).__name__}. Leave it "
            "out, or pass them by position if they are the function's own argument."
        )


def _method(model: Any, method: Method) -> Callable[..., Any]:
    """The method as a function whose first argument is the model."""
    if callable(method):
        name = getattr(method, "__name__", "")
        if inspect.unwrap(getattr(type(model), name, len)) is not _unbound(method):
            return method
        method = name  # Looked up again once names are on.
    name = method or "__call__"
    if not isinstance(name, str) or not callable(getattr(model, name, None)):
        own = (x for x, value in vars(type(model)).items() if inspect.isfunction(value))
        choices = ", ".join(x for x in own if x == "__call__" or not x.startswith("_"))
        raise NnxprofError(
            f"{type(model).__name__} has no method {name!r}. Name one with method="
            + (f": it has {choices}." if choices else ".")
        )

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    call.__wrapped__ = getattr(type(model), name, lambda self: None)  # type: ignore[attr-defined]
    return call


def _unbound(method: Any) -> Any:
    return inspect.unwrap(getattr(method, "__func__", method))


def _linen(
    module: "linen.Module", args: Any, kwargs: dict[str, Any], method: Method, variables: Any
) -> CallTarget:
    if module.scope is not None:
        module, bound = module.unbind()
        variables = bound if variables is None else variables
    if variables is not None and not isinstance(variables, Mapping):
        raise NnxprofError(
            f"variables= is a {type(variables).__name__}. Give what `init` returned, such as "
            '{"params": params}, or leave it out.'
        )
    method = _method(module, method)
    # Linen takes any stream that it was not given from "params".
    given = kwargs.get("rngs")
    rngs = {
        "params": jax.eval_shape(jax.random.key, 0),
        **(given if isinstance(given, Mapping) else {}),
    }
    kwargs = {name: value for name, value in kwargs.items() if name != "mutable"} | {"rngs": rngs}

    def staged(action: Callable[..., Any], held: Any) -> CallTarget:
        @functools.wraps(method)
        def call(held: Any, /, *args: Any, **kwargs: Any) -> Any:
            return action(held, *args, method=method, **kwargs)

        return CallTarget(
            type(module).__name__, call, Inputs(call, (held, *args), kwargs, "variables")
        )

    def initialise(_: None, *args: Any, rngs: Any, **kwargs: Any) -> Any:
        return module.init(rngs, *args, **kwargs)

    def apply(*args: Any, **kwargs: Any) -> Any:
        return module.apply(*args, mutable=linen.DenyList(_READ_ONLY), **kwargs)[0]

    if variables is None:
        start = staged(initialise, None)
        variables = jax.eval_shape(lambda *arrays: start.call(arrays)[0], *start.inputs.arrays)
    return staged(apply, variables)
