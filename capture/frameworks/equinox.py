"""Equinox, whose modules are named as NNX's are. It is used only if the program has imported it."""

import sys
from functools import lru_cache
from typing import Any

import jax

from nnxprof.capture.naming.framework import (
    Framework,
    Invoke,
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


class Equinox(Framework):
    holds_state = True
    has_tags = False
    layers_have_dtypes = False
    remat = RematFunction("equinox", "eqx", "filter_checkpoint", takes_module=False)

    def base_class(self) -> type | None:
        return getattr(sys.modules.get("equinox"), "Module", None)

    def is_plumbing(self, cls: type) -> bool:
        return _is_machinery(cls)

    def is_module(self, cls: type) -> bool:
        base = self.base_class()
        return base is not None and base in cls.__mro__ and not _is_machinery(cls)

    def members(self, module: Any) -> Members:
        """An Equinox module's parameters are its floating-point arrays."""
        return find_members(items_of(module), self._kind_of, items_of)

    def is_state(self, value: Any) -> bool:
        return self.is_module(type(value))

    def rematerialised(
        self, module: Any, invoke: Invoke, args: Any, kwargs: Any, policy: Any
    ) -> Any:
        """As in `filter_checkpoint`, the module is closed over and traced arguments are passed."""
        arrays, merge = split_arguments(
            (args, kwargs), lambda leaf: isinstance(leaf, jax.core.Tracer), self.is_state
        )
        return through_transform(
            lambda function: jax.checkpoint(function, policy=policy)(arrays),
            lambda arrays: invoke(module, *merge(arrays)),
        )

    def _kind_of(self, value: Any) -> Kind:
        if is_float_array(value):
            return "parameter"
        if self.is_module(type(value)):
            return "module"
        return "container" if is_container(type(value)) else None


@lru_cache(maxsize=1024)
def _is_machinery(cls: type) -> bool:
    """Whether a class is a module only to Equinox, such as a bound method or a `filter_jit`."""
    home = str(cls.__module__)
    return home.startswith("equinox.") and (
        not home.startswith("equinox.nn.") or cls.__name__ == "StateIndex"
    )
