"""Wrapping the methods of a library's module classes, and putting them back."""

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from nnxprof.capture.internals.hooks import Patches, StandIn, original_of
from nnxprof.capture.naming.calls import call_method
from nnxprof.capture.naming.framework import Framework


class MethodWrappers:
    """Wraps modules' methods. While names are off in a thread, the wrappers only pass calls on.

    A class that is defined meanwhile is wrapped when it is first used, and not as it is made. So
    its decorators, `dataclass` among them, see and keep the real methods.
    """

    def __init__(self, frameworks: Sequence[Framework]) -> None:
        self._frameworks = frameworks
        self._lock = threading.RLock()
        self._is_on = False
        self._patches = Patches()
        self._bases: dict[type, Framework] = {}
        self._wrapped: weakref.WeakSet[type] = weakref.WeakSet()
        self._made: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()

    def start(self) -> None:
        self._is_on = True
        self.refresh()

    def refresh(self) -> None:
        """Wraps the classes, and the libraries, that have appeared since the last refresh."""
        with self._lock:
            for framework in self._frameworks if self._is_on else ():
                if base := framework.base_class():
                    self._watch(framework, base)
                    for cls in _subclasses(base):
                        self._wrap_class(framework, cls)

    def undo(self) -> None:
        with self._lock:
            self._is_on = False
            self._patches.undo()
            # Every class is searched, since the program may have copied a wrapper to another.
            for cls in _subclasses(object):
                for name, value in list(vars(cls).items()):
                    if type(value) is StandIn and id(value) in self._made:
                        type.__setattr__(cls, name, original_of(value))
            self._wrapped.clear()
            self._bases.clear()

    def _watch(self, framework: Framework, base: type) -> None:
        def instantiate(proceed: Any, cls: type, args: Any, kwargs: Any) -> Any:
            if cls not in self._wrapped:
                with self._lock:
                    if self._is_on:
                        self._wrap_class(framework, cls)
            return proceed(*args, **kwargs)

        if base not in self._bases:
            self._bases[base] = framework
            makers = [x for x in inspect.getmro(type(base))[:-2] if "__call__" in vars(x)]
            self._patches.install(
                (x, "__call__", lambda f: StandIn(f, instantiate)) for x in makers[:1]
            )

    def _wrap_class(self, framework: Framework, cls: type) -> None:
        if cls in self._wrapped:
            return
        if framework.is_module(cls):
            for owner in cls.__mro__:
                if _is_users(owner, cls) and not framework.is_plumbing(owner):
                    self._wrap_methods(framework, owner)
        self._wrapped.add(cls)

    def _wrap_methods(self, framework: Framework, cls: type) -> None:
        fields = vars(cls).get("__dataclass_fields__", ())  # A function there is a default value.
        for name, method in list(vars(cls).items()):
            is_public = name == "__call__" or not name.startswith("_")
            if is_public and name not in fields and framework.computes(name) and _is_method(method):
                jitted = type(method) is not FunctionType
                route = functools.partial(call_method, framework, name, jitted)
                wrapper = StandIn(method, route)
                self._made[id(wrapper)] = wrapper
                with suppress(TypeError):  # A mixin written in C.
                    type.__setattr__(cls, name, wrapper)


def _subclasses(base: type) -> Iterator[type]:
    waiting, seen = [base], {id(base)}
    while waiting:
        yield (cls := waiting.pop())
        children: list[type] = type.__subclasses__(cls)
        new = [each for each in children if id(each) not in seen]
        seen.update(map(id, new))
        waiting += new


def _is_users(owner: type, cls: type) -> bool:
    """False for a standard library base. `cls` itself counts, as a script may have such a name."""
    return owner is cls or str(owner.__module__).partition(".")[0] not in sys.stdlib_module_names


def _is_method(value: Any) -> bool:
    kind = type(value)
    if kind is FunctionType:  # The body of a generator or coroutine runs after the call.
        lazy = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        return not value.__code__.co_flags & lazy
    if issubclass(kind, StandIn | staticmethod | classmethod | type | functools.partial):
        return False
    binds = hasattr(kind, "__get__") and not hasattr(kind, "__set__")
    return binds and (
        callable(value) or kind in (functools.partialmethod, functools.singledispatchmethod)
    )
