"""Wrapping the methods of NNX's classes, and putting them back."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from flax import nnx

from nnxprof.capture.internals import private_flax, private_jax
from nnxprof.capture.internals.hooks import Hook, installed, replaced
from nnxprof.capture.naming.calls import call_method, call_optimizer
from nnxprof.capture.naming.context import NAMING
from nnxprof.capture.naming.framework import Framework
from nnxprof.capture.naming.host_marks import host_mark
from nnxprof.capture.naming.stack import active_registry, thread_state
from nnxprof.processing.format.record import NNX_CALL

private_jax.hide_from_tracebacks(__file__)

_MARK = "_nnxprof_wraps"  # On a wrapper: `(wrapper, class, original)`.
_NOT_COMPUTATION = {*dir(nnx.Module), "init_cache", "initialize_carry", "set_view"} - {"__call__"}
_PLUMBING = {*nnx.Module.__mro__, *nnx.List.__mro__, *nnx.Dict.__mro__}


@contextlib.contextmanager
def patched(framework: Framework) -> Iterator[None]:
    """While names are off in a thread, the wrappers only pass its calls on."""
    hooks: list[Hook] = [
        *private_flax.nnx_jit_hooks(_call_jitted),
        (nnx.Optimizer, "update", _optimizer_update),
    ]
    with installed(hooks), contextlib.ExitStack() as undo:
        undo.callback(_unwrap_all)
        undo.enter_context(replaced(nnx.Module, "__init_subclass__", _init_subclass(framework)))
        for cls in _module_classes():
            _wrap_methods(framework, cls)
        yield


def _call_jitted(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Marks the call for the findings, and gives each model in `models=` its own executable."""
    registry = active_registry()
    with host_mark(NNX_CALL):
        if registry is None or thread_state.stages or not registry.instances.has_namesakes:
            return function(*args, **kwargs)
        names = tuple(map(registry.instances.given_name, (*args, *kwargs.values())))
        with NAMING((registry, (NAMING.value[1], names))):
            return function(*args, **kwargs)


def _init_subclass(framework: Framework) -> Any:
    """Wraps the classes that are defined while names are on."""
    original = inspect.getattr_static(nnx.Module, "__init_subclass__")

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        original.__get__(None, cls)(**kwargs)
        for base in cls.__mro__:
            _wrap_methods(framework, base)

    return classmethod(init_subclass)


def _module_classes() -> set[type]:
    """Every subclass of `nnx.Module`, and their mixins."""
    found: set[type] = set()
    waiting: list[type] = [nnx.Module]
    while waiting:
        cls = waiting.pop()
        found.update(cls.__mro__)
        waiting += type.__subclasses__(cls)
    return found


def _wrap_methods(framework: Framework, cls: type) -> None:
    from_python = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names
    if cls in _PLUMBING or (from_python and nnx.Module not in cls.__mro__):
        return
    for name, method in list(vars(cls).items()):
        is_public = name == "__call__" or not name.startswith("_")
        if is_public and name not in _NOT_COMPUTATION and _is_method(method) and not _mark(method):
            wrapper = _wrap(framework, method, name)
            setattr(wrapper, _MARK, (wrapper, cls, method))
            with contextlib.suppress(TypeError):  # A mixin written in C.
                setattr(cls, name, wrapper)


def _is_method(value: Any) -> bool:
    if isinstance(value, staticmethod | classmethod | type):
        return False
    is_callable = callable(value) or isinstance(value, functools.partialmethod)
    return is_callable and hasattr(type(value), "__get__") and type(value) is not functools.partial


def _mark(value: Any) -> tuple[Any, type, Any] | None:
    if not isinstance(value, types.FunctionType | _Decorated):
        return None
    mark = vars(value).get(_MARK)
    return mark if mark and mark[0] is value else None  # `functools.wraps` copies attributes.


def _unwrap_all() -> None:
    # Every class is searched, since `nnx.tabulate` copies wrappers to classes that inherit them.
    for cls in _module_classes():
        for name, value in list(vars(cls).items()):
            if mark := _mark(value):
                _, owner, original = mark
                if owner is not cls and name in vars(owner) and owner in cls.__mro__:
                    delattr(cls, name)
                else:
                    setattr(cls, name, original)


def _wrap(framework: Framework, method: Any, name: str) -> Any:
    if not isinstance(method, types.FunctionType):
        return _Decorated(framework, method, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not args:
            return method(**kwargs)
        bound = types.MethodType(method, args[0])
        return call_method(framework, bound, name, args[0], args[1:], kwargs, jitted=False)

    return wrapper


class _Decorated:
    """Wraps a method that a decorator such as `jax.jit` made into an object, keeping `.lower`."""

    def __init__(self, framework: Framework, method: Any, name: str) -> None:
        self._framework = framework
        self._method, self._name = method, name

    def __get__(self, module: Any, cls: type | None = None) -> Any:
        return self if module is None else types.MethodType(self, module)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._method.__get__(module, type(module))
        return call_method(self._framework, bound, self._name, module, args, kwargs, jitted=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)


def _optimizer_update(update: Callable[..., Any]) -> Any:
    @functools.wraps(update)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call_optimizer(update, args, kwargs)

    return wrapper
