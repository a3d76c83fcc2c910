"""Turning module names on and off."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from flax import nnx

from nnxprof.capture.frameworks.known import FRAMEWORKS
from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.hooks import installed
from nnxprof.capture.jaxprs.describe import describe, has_scopes
from nnxprof.capture.naming.context import NAMING
from nnxprof.capture.naming.host_marks import wait_hook
from nnxprof.capture.naming.registry import ModuleRegistry
from nnxprof.capture.naming.stack import active_registry, staging
from nnxprof.processing.errors import NnxprofError
from nnxprof.processing.format.scope_syntax import tagged

Models = Mapping[str, Any]

# Without it, the persistent cache serves executables that have stale names or none.
_METADATA_IN_KEY = "jax_compilation_cache_include_metadata_in_key"


@dataclass(eq=False)
class _Active:
    """One open `naming_everywhere`. Without `models=` it takes those of the one around it."""

    registry: ModuleRegistry
    models: Models


_lock = threading.RLock()
_users = 0
_undo = contextlib.ExitStack()
# One registry, and so one compilation, for each choice of names.
_registries: dict[tuple[tuple[str, int], ...], ModuleRegistry] = {}
_active: list[_Active] = []


@contextlib.contextmanager
def naming(models: Models | None = None) -> Iterator[ModuleRegistry]:
    """Names modules in this thread, with a registry of its own. Every function is traced anew."""
    registry = ModuleRegistry(FRAMEWORKS, for_traces=False)
    registry.meet(checked(models))
    with _installed(), NAMING((registry, None)):
        yield registry


@contextlib.contextmanager
def naming_everywhere(models: Models | None = None) -> Iterator[ModuleRegistry]:
    """Names modules in all threads. A function is compiled for it once, however often it is on."""
    models = checked(models)
    with _installed():
        with _lock:
            if models or not _active:
                entry = _Active(_registry_for(models), models)
            else:
                entry = replace(_active[-1])
            entry.registry.meet(entry.models)
            _active.append(entry)
            NAMING.set_global((entry.registry, None))
        try:
            yield entry.registry
        finally:
            with _lock:
                # `enable` and `disable` need not nest with a `with` block.
                _active.remove(entry)
                NAMING.set_global((_active[-1].registry, None) if _active else None)


def checked(models: Models | None) -> Models:
    """A copy of `models=`, if it is usable."""
    if models is None:
        return {}
    example = 'as in models={"teacher": a, "student": b}'
    if not isinstance(models, Mapping) or isinstance(models, nnx.State):
        raise NnxprofError(f"models= is a {type(models).__name__}. Give a dict, {example}.")
    seen: list[Any] = []
    for name, model in models.items():
        if not isinstance(name, str) or not name:
            raise NnxprofError(f"{name!r} cannot name a model. Give each a string, {example}.")
        framework = next((x for x in FRAMEWORKS if x.is_module(type(model))), None)
        if framework is None:
            known = " or ".join(x.name for x in FRAMEWORKS)
            raise NnxprofError(
                f"models[{name!r}] is a {type(model).__name__}. Give an {known} module."
            )
        if any(x is model or framework.is_same(model, x) for x in seen):
            raise NnxprofError(
                f"models[{name!r}] equals an earlier entry. Name each model once. To tell apart "
                "two uses of one module, put each in a `jax.named_scope`."
            )
        seen.append(model)
    return dict(models)


def _registry_for(models: Models) -> ModuleRegistry:
    key = tuple(sorted((name, id(model)) for name, model in models.items()))
    if key not in _registries:
        _registries[key] = ModuleRegistry(FRAMEWORKS)
        for model in models.values():
            weakref.finalize(model, _registries.pop, key, None)
    return _registries[key]


@contextlib.contextmanager
def _installed() -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            _undo.enter_context(_hooks())
            _undo.callback(
                jax.config.update, _METADATA_IN_KEY, getattr(jax.config, _METADATA_IN_KEY)
            )
            jax.config.update(_METADATA_IN_KEY, True)  # type: ignore[no-untyped-call]
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


@contextlib.contextmanager
def _hooks() -> Iterator[None]:
    hooks = [private_jax.staging_hook(staging), private_jax.lowering_hook(_describe), wait_hook()]
    with (
        installed(hooks),
        contextlib.ExitStack() as undo,
    ):
        for framework in FRAMEWORKS:
            undo.enter_context(framework.hooks())
        yield


def _describe(
    jaxpr: Any, names: Sequence[str], shardings: Sequence[Any], devices: int
) -> Sequence[str]:
    """Records a program that is being lowered, and returns names for its arguments."""
    # Without a description a few figures are unknown, so a failure is passed over.
    with contextlib.suppress(Exception):
        registry = active_registry()
        if registry and registry.for_traces and has_scopes(jaxpr):
            program = describe(jaxpr, names, devices, registry.modules(), shardings)
            return tagged(names, registry.add_program(program))
    return names
