"""What nnxprof does without when a release of JAX or Flax lacks one of its private names."""

import importlib
from collections.abc import Mapping
from functools import cached_property, reduce
from types import SimpleNamespace
from typing import Any

from nnxprof.processing.errors import Notice


def optional_module(name: str) -> Any:
    """An empty stand-in if it has moved, so that each of its names is found to be missing."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return SimpleNamespace()


class Features:
    def __init__(self, modules: Mapping[str, Any], needs: Mapping[str, tuple[str, str]]) -> None:
        """`needs` has, for each feature, its dotted names in `modules` and what is lost without."""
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
                f"{library} has no `{name.rpartition('.')[2]}`, which nnxprof relies on, so "
                f"{self.needs[feature][1]}. Upgrade nnxprof, or use an earlier release.",
            )
            for feature, name in self.missing.items()
        ]

    def _exists(self, dotted: str) -> bool:
        module, *names = dotted.split(".")
        try:
            reduce(getattr, names, self._modules[module])
        except AttributeError:
            return False
        return True
