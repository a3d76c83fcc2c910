"""The modules and private names that JAX or Flax may lack, and what nnxprof does without them."""

import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property, reduce
from types import CodeType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from nnxprof.processing.base.errors import Notice


def optional_module(name: str) -> Any:
    """Imports a module. A missing one gives an empty object, so all its names probe as missing."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return SimpleNamespace()


class Features:
    def __init__(self, modules: Mapping[str, Any], needs: Mapping[str, tuple[str, str]]) -> None:
        """`needs` maps each feature to its dotted names in `modules`, and the loss without it.

        A name inside a function follows a slash: "pjit._cpp_pjit/jit_info" asks that the code of
        that function has a variable, an attribute or a string `jit_info`.
        """
        self._modules, self.needs = modules, needs

    @cached_property
    def missing(self) -> dict[str, str]:
        """For each feature that cannot work, the first name that it lacks. Probed once."""
        return {
            feature: name
            for feature, (names, _) in self.needs.items()
            for name in reversed(names.split())
            if not self._exists(name)
        }

    def has(self, feature: str) -> bool:
        return feature not in self.missing

    def notices(self, library: str) -> list[Notice]:
        return [
            Notice(
                "unsupported-jax",
                f"{library} has no `{last_part(name)}`, which nnxprof relies on, so "
                f"{self.needs[feature][1]}. Upgrade nnxprof, or use an earlier release.",
            )
            for feature, name in self.missing.items()
        ]

    def _exists(self, name: str) -> bool:
        dotted, _, inner = name.partition("/")
        module, *attributes = dotted.split(".")
        try:
            found = reduce(getattr, attributes, self._modules[module])
            return not inner or inner in _names_in(inspect.unwrap(found).__code__)
        except AttributeError:
            return False


def last_part(name: str) -> str:
    return name.replace("/", ".").rpartition(".")[2]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def imported(name: str) -> Any:
    """The module, or None until its import has ended."""
    module = sys.modules.get(name)
    is_importing = getattr(getattr(module, "__spec__", None), "_initializing", False)
    return None if is_importing else module


class _AbsentError(Exception):
    """Stands for any class of an absent Flax. As an exception, it works in `except` too."""


class _IfImported:
    """One of Flax's modules, if the program has imported it. nnxprof never does so by itself.

    Importing Flax takes a second, and empties JAX's caches. Without it, no value can be one of
    Flax's, so each of its names stands for a class that has no instances.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        module = imported(self._name)
        return _AbsentError if module is None else getattr(module, attribute)


if TYPE_CHECKING:
    from flax import errors as flax_errors, linen, nnx
    from flax.core import meta as linen_meta
else:
    flax_errors, linen, linen_meta, nnx = (
        _IfImported(f"flax.{name}") for name in ("errors", "linen", "core.meta", "nnx")
    )

__all__ = ["flax_errors", "linen", "linen_meta", "nnx"]  # Or mypy would take them as private.
