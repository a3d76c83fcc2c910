"""What must happen as soon as JAX is imported, whether that is before nnxprof or after it.

This file imports no JAX, since reading a capture never does.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_waiting: list[Callable[[], None]] = []


def after_importing_jax(action: Callable[[], None]) -> None:
    """JAX reads its environment variables on import, and scripts set them just before."""
    if "jax" in sys.modules:
        action()
        return
    if _JaxFinder not in sys.meta_path:
        sys.meta_path.insert(0, _JaxFinder)
    _waiting.append(action)


def prepare_for_jax() -> None:
    # Before the user warms anything up, since making the context empties JAX's caches.
    importlib.import_module("nnxprof.capture.naming.context")
    importlib.import_module("nnxprof.capture.planning.environment").prepare_backends()


class _JaxFinder:
    """Finds JAX as Python would, and runs the waiting actions when its import ends."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "jax" else None
        if spec is None or (loader := spec.loader) is None:
            return None

        def execute(module: ModuleType) -> None:
            type(loader).exec_module(loader, module)
            if _JaxFinder in sys.meta_path:
                sys.meta_path.remove(_JaxFinder)
                while _waiting:
                    _waiting.pop(0)()

        vars(loader)["exec_module"] = execute
        return spec
