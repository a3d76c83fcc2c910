"""How NNX modules hold their children and weights."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import jax
from flax import nnx

from nnxprof.capture.frameworks.nnx.patches import patched
from nnxprof.capture.internals import private_flax
from nnxprof.capture.naming.framework import Framework, Keys, Members


class Nnx(Framework):
    name = "NNX"
    holds_state = True

    def hooks(self) -> AbstractContextManager[None]:
        return patched(self)

    def is_module(self, cls: type) -> bool:
        return issubclass(cls, nnx.Module)

    def members(self, module: Any) -> Members:
        found: dict[str, dict[Keys, Any]] = {"module": {}, "param": {}}
        _collect((), sorted(vars(module).items()), found)
        return Members(found["module"], found["param"])

    def arrays(self, parameter: Any) -> list[Any]:
        return jax.tree.leaves(parameter.get_raw_value())

    def is_container(self, module: Any) -> bool:
        return _kind(module.__class__) != "module"

    def is_state(self, value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    def tag(self, module: Any) -> Any:
        return private_flax.tag_of(module)

    def retag(self, module: Any) -> Any:
        return private_flax.retag(module)


@lru_cache(maxsize=1024)
def _kind(cls: type) -> str | None:
    """By class, because `isinstance` is slow for Flax's abstract classes."""
    if issubclass(cls, nnx.Param):
        return "param"
    is_callable = any("__call__" in vars(base) for base in cls.__mro__)
    if issubclass(cls, nnx.List | list | tuple) and not is_callable:
        return "sequence"
    if issubclass(cls, nnx.Dict | nnx.State | dict) and not is_callable:
        return "mapping"
    return "module" if issubclass(cls, nnx.Module) else None


def _collect(keys: Keys, items: Iterable[tuple[Any, Any]], found: dict[str, Any]) -> None:
    for key, value in items:
        kind = _kind(value.__class__)
        if kind in found:
            found[kind][*keys, str(key)] = value
        elif kind:
            inner = value.items() if kind == "mapping" else enumerate(value)
            _collect((*keys, str(key)), inner, found)
