"""Turning module names on and off."""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import jax

from nnxprof.capture import say
from nnxprof.capture.compilations.watch import WATCH
from nnxprof.capture.frameworks.known import FRAMEWORKS, NAMES, find_frameworks
from nnxprof.capture.internals import private_jax, releases
from nnxprof.capture.internals.features import nnx
from nnxprof.capture.internals.hooks import (
    Patches,
    around_user_code,
    contained,
    finish_despite_interrupts,
)
from nnxprof.capture.jaxprs.describe import describe, describe_plain, scopes_in
from nnxprof.capture.naming import hosts
from nnxprof.capture.naming.context import NAMING
from nnxprof.capture.naming.framework import Framework
from nnxprof.capture.naming.marks import user_scope_hooks, wait_hook
from nnxprof.capture.naming.methods import MethodWrappers
from nnxprof.capture.naming.registry import ModuleRegistry, RootScope, keyed_modules
from nnxprof.capture.naming.retracing import retracing_hooks
from nnxprof.capture.naming.stack import active_registry, staging, thread_state
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.format.scope_syntax import program_ending, tagged

Models = Mapping[str, Any]

# Without it, the persistent cache serves executables that have stale names or none.
_METADATA_IN_KEY = "jax_compilation_cache_include_metadata_in_key"


@dataclass(eq=False)
class _Active:
    """One open `naming_everywhere`. Without `models=`, it takes the enclosing block's models."""

    registry: ModuleRegistry
    models: Models
    has_names: bool = True  # False if the job's other hosts did not join in; see `hosts.py`.


_lock = threading.RLock()
# One registry, and so one compilation, for each choice of names.
_registries: dict[tuple[tuple[str, int], ...], ModuleRegistry] = {}
_active: list[_Active] = []
_users: set[object] = set()  # One for each open block.
_patches = Patches()
_hooked: list[Framework] = []
_methods = MethodWrappers(FRAMEWORKS)
_metadata_was_in_key: list[bool] = []


@around_user_code
def naming() -> Iterator[ModuleRegistry]:
    """Names modules in this thread, with a registry of its own. Every function is traced anew."""
    find_frameworks()
    registry = ModuleRegistry(FRAMEWORKS, for_traces=False)
    with _installed(), NAMING((registry, None)):
        yield registry


@around_user_code
def naming_everywhere(models: Models | None = None) -> Iterator[ModuleRegistry]:
    """Names modules in all threads. Later blocks reuse the functions that the first compiled."""
    models = checked(models)
    with _installed():
        with _lock:
            outer = _innermost_with_names()
            entry = (
                replace(outer) if outer and not models else _Active(_registry_for(models), models)
            )
        if not (outer and outer.registry is entry.registry) and not hosts.may_turn_names_on():
            entry.registry = outer.registry if outer else entry.registry
            _refuse(entry)

        def leave() -> None:
            with _lock:  # `enable` and `disable` need not nest with a `with` block.
                _active[:] = [each for each in _active if each is not entry]
                entry.registry.refusal = None
                _put_in_force()

        try:
            with _lock:
                if entry.has_names:
                    entry.registry.meet(entry.models)
                _active.append(entry)
                _put_in_force()
            yield entry.registry
        finally:
            finish_despite_interrupts(leave)


def _innermost_with_names() -> _Active | None:
    return next((entry for entry in reversed(_active) if entry.has_names), None)


def _put_in_force() -> None:
    entry = _innermost_with_names()
    releases.set_in_all_threads(NAMING, entry and (entry.registry, None))
    if entry and not _metadata_was_in_key:
        _metadata_was_in_key.append(getattr(jax.config, _METADATA_IN_KEY))
    if _metadata_was_in_key:
        jax.config.update(_METADATA_IN_KEY, bool(entry) or _metadata_was_in_key[0])  # type: ignore[no-untyped-call]
    if not entry:
        _metadata_was_in_key.clear()


def _refuse(entry: _Active) -> None:
    entry.has_names, entry.registry.refusal = False, hosts.WITHOUT_THE_OTHERS
    say(hosts.WITHOUT_THE_OTHERS.message)


def _ask_the_hosts_that_joined() -> None:
    """Checks again once other hosts join, as `nnxprof run` turns names on before they do."""
    if _innermost_with_names() and not hosts.may_turn_names_on():
        with _lock:
            for entry in _active:
                _refuse(entry)
            _put_in_force()


def _must_bypass_cache() -> bool:
    """Hosts' cache keys may differ by a line number, and a hit on only some hosts would hang."""
    return _innermost_with_names() is not None and hosts.compile_together()


def checked(models: Models | None) -> Models:
    """Returns a copy of `models=`, or raises if it is not usable."""
    find_frameworks()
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
            raise NnxprofError(
                f"models[{name!r}] is a {type(model).__name__}. Give an {NAMES} module."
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


@around_user_code
def _installed() -> Iterator[None]:
    user = object()

    def leave() -> None:
        with _lock:
            _users.discard(user)
            if not _users:
                _uninstall()

    try:
        with _lock:
            _users.add(user)
            if len(_users) == 1:
                _install()
        yield
    finally:
        finish_despite_interrupts(leave)


def _install() -> None:
    with contained():
        _patches.install([private_jax.joining_hook(_ask_the_hosts_that_joined)])
        _patches.install([private_jax.bypassing_cache_hook(_must_bypass_cache)])
        _patches.install([private_jax.staging_hook(_staging), private_jax.lowering_hook(_describe)])
        _patches.install([*retracing_hooks(), wait_hook(), *user_scope_hooks()])
        _hook_frameworks()
        _patches.install([WATCH.constants_hook()])
        WATCH.start()
        _methods.start()


def _hook_frameworks() -> None:
    """Hooks each framework that is new, as the program may import one while names are on."""
    find_frameworks()
    with _lock:
        for framework in FRAMEWORKS if _users else ():
            if framework not in _hooked:
                _hooked.append(framework)
                _patches.install(framework.hooks())


def _uninstall() -> None:
    _hooked.clear()
    for undo in (_methods.undo, WATCH.stop, _patches.undo):
        with contained():
            undo()


def _staging(function: private_jax.Staged) -> AbstractContextManager[None]:
    if not thread_state.stages:
        _hook_frameworks()
        _methods.refresh()
    return staging(function)


def _describe(lowered: private_jax.Lowered) -> tuple[Sequence[str], str]:
    """Records a program that is being lowered, and ties it to that record by a tag."""
    jaxpr, names = lowered.jaxpr, lowered.names
    with contained():  # Without a description, only a few figures are unknown.
        registry = active_registry()
        if registry:
            registry.functions.pop(jaxpr.debug_info.func_name, None)
        if registry and registry.for_traces and (scopes := scopes_in(jaxpr)):
            models = [x.records for x in scopes if isinstance(x, RootScope) and x.records]
            modules = keyed_modules(models)
            program = describe(lowered, registry.modules() | modules)
            instances = {each.name: each.instance for each in models if each.instance}
            program = program.replace(modules=modules, instances=instances)
            tag = registry.add_program(program, [str(each.aval) for each in jaxpr.invars])
            registry.functions[jaxpr.debug_info.func_name] = program
            # After a hit in the persistent cache, events have only the name to tell programs apart.
            is_cached = jax.config.values["jax_compilation_cache_dir"]
            return tagged(names, tag), program_ending(tag) if is_cached else ""
        if registry and registry.for_traces:
            registry.plain_programs[jaxpr.debug_info.func_name] = describe_plain(lowered)
    return names, ""
