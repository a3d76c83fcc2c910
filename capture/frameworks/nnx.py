"""Flax NNX, which leaves no names by itself, so its methods are wrapped."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from flax import nnx

from nnxprof.capture.internals import private_flax, releases
from nnxprof.capture.internals.hooks import Hook, StandIn
from nnxprof.capture.naming.calls import call_optimizer
from nnxprof.capture.naming.context import NAMING
from nnxprof.capture.naming.framework import (
    Framework,
    Invoke,
    Items,
    Kind,
    Members,
    RematFunction,
    find_members,
    is_container,
    is_float_array,
    items_of,
    split_arguments,
    through_transform,
)
from nnxprof.capture.naming.marks import host_mark
from nnxprof.capture.naming.stack import active_registry, thread_state
from nnxprof.processing.format.record import BOUND_NNX_CALL, NNX_CALL

_NOT_COMPUTATION = {*dir(nnx.Module), "init_cache", "initialize_carry", "set_view"} - {"__call__"}
_PLUMBING = {*nnx.Module.__mro__, *nnx.List.__mro__, *nnx.Dict.__mro__}
_NO_WEIGHTS = (nnx.Rngs, nnx.RngStream)  # They are callable, but are not layers.


class Nnx(Framework):
    holds_state = True
    remat = RematFunction("flax.nnx", "nnx", "remat", takes_module=True)

    def base_class(self) -> type:
        return nnx.Pytree

    def hooks(self) -> list[Hook]:
        def update(proceed: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
            return call_optimizer(proceed, args, kwargs)

        optimizer: Hook = (nnx.Optimizer, "update", lambda method: StandIn(method, update))
        return [*private_flax.nnx_jit_hooks(lambda call: StandIn(call, _call_jitted)), optimizer]

    def is_plumbing(self, cls: type) -> bool:
        return cls in _PLUMBING

    def computes(self, method: str) -> bool:
        return method not in _NOT_COMPUTATION

    def is_module(self, cls: type) -> bool:
        return _is_module(cls)

    def members(self, module: Any) -> Members:
        return find_members(sorted(vars(module).items()), _kind_of, _items_of)

    def arrays(self, parameter: Any) -> list[Any]:
        if isinstance(parameter, jax.core.Tracer) or not isinstance(parameter, nnx.Variable):
            return [parameter]  # Reading a traced hijax variable would add an op.
        return jax.tree.leaves(releases.raw_value(parameter))

    def shapes(self, parameter: Any) -> list[tuple[int, ...]]:
        arrays = private_flax.hijax_contents(parameter) or self.arrays(parameter)
        return [tuple(getattr(array, "shape", ())) for array in arrays]

    def is_container(self, module: Any) -> bool:
        return _kind_of(module) != "module"

    def is_state(self, value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    def tag(self, module: Any) -> Any:
        return private_flax.tag_of(module)

    def retag(self, module: Any) -> Any:
        return private_flax.retag(module)

    def is_read_only(self, state: Any) -> bool:
        variables = [x for _, x in nnx.iter_graph(state) if isinstance(x, nnx.Variable)]
        return not any(map(private_flax.can_change_here, variables or [state]))

    def rematerialised(
        self, module: Any, invoke: Invoke, args: Any, kwargs: Any, policy: Any
    ) -> Any:
        """Only NNX objects are passed in. The rest is closed over, so a flag stays a flag."""
        state, merge = split_arguments((args, kwargs), self.is_state, self.is_state)
        module, state = jax.tree.map(
            lambda x: nnx.clone(x) if self.is_read_only(x) else x,
            (module, state),
            is_leaf=self.is_state,
        )
        return through_transform(
            lambda function: nnx.remat(function, policy=policy)(module, state),
            lambda copy, state: invoke(copy, *merge(state)),
            self.is_state,
        )


NNX = Nnx()


def _kind_of(value: Any) -> Kind:
    cls: type = type(value)
    kind = _kind_of_class(cls)
    if kind != "array":
        return kind
    if variable_type := private_flax.hijax_type(value):
        return "parameter" if issubclass(variable_type, nnx.Param) else None
    held = releases.raw_value(value) if isinstance(value, nnx.Variable) else value
    return "array" if is_float_array(held) else None


@lru_cache(maxsize=1024)
def _is_module(cls: type) -> bool:
    return _kind_of_class(cls) == "module" or issubclass(cls, nnx.Module)


@lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> Kind:
    """Goes by class, as `isinstance` is slow in Flax. `_kind_of` refines an "array" by value."""
    if issubclass(cls, nnx.Param):
        return "parameter"
    if issubclass(
        cls, nnx.Variable | jax.Array | jax.core.Tracer | jax.ShapeDtypeStruct | np.ndarray
    ):
        return "array"
    if issubclass(cls, _NO_WEIGHTS):
        return None
    if issubclass(cls, nnx.Pytree):
        is_callable = any("__call__" in vars(base) for base in cls.__mro__)
        is_layer = issubclass(cls, nnx.Module) and not issubclass(cls, nnx.List | nnx.Dict)
        return "module" if is_callable or is_layer else "container"
    if private_flax.is_hijax_class(cls):
        return "array"
    return "container" if is_container(cls) else None


def _items_of(container: Any) -> Items:
    if isinstance(container, nnx.Dict | nnx.State):
        return container.items()
    if isinstance(container, nnx.List):
        return enumerate(container)
    if isinstance(container, nnx.Pytree):
        return sorted(vars(container).items())
    return items_of(container)


def _call_jitted(proceed: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
    """Marks the call for the findings, and gives each model in `models=` its own executable."""
    registry = active_registry()
    with host_mark(BOUND_NNX_CALL if private_flax.is_bound(function) else NNX_CALL):
        if registry is None or thread_state.stages or not registry.instances.has_namesakes:
            return proceed(*args, **kwargs)
        names = tuple(map(registry.instances.given_name, (*args, *kwargs.values())))
        with NAMING((registry, (NAMING.value[1], names))):
            return proceed(*args, **kwargs)
