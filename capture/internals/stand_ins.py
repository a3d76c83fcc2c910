"""An object that takes a method's place in its class, and passes for it in all but `is` and `type`.

A function made with `functools.wraps` would not: it has its own code, so `getfullargspec` sees
`*args`, and cloudpickle stores it with all that it refers to. A stand-in has the original's class,
code and attributes, equals it, and is pickled as the original.
"""

import functools
import inspect
import operator
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from nnxprof.capture.internals.hooks import call_through

# Is given what calls the bound method, the object that it is bound to, and the args and kwargs.
Route = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_own = object.__getattribute__


class _Proxy:
    __slots__ = ("__weakref__", "_original", "_route")

    def __init__(self, original: Any, route: Route) -> None:
        object.__setattr__(self, "_original", original)
        object.__setattr__(self, "_route", route)

    def __getattribute__(self, name: str) -> Any:
        original = _own(self, "_original")
        if name in ("__call__", "__get__", "__reduce_ex__"):
            getattr(original, name)  # It has only what the original has.
            return _own(self, name)
        if name == "__signature__" and _is_plain_object(original):
            with suppress(TypeError, ValueError):
                return inspect.signature(original)
        return getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_own(self, "_original"), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_own(self, "_original"), name)

    def __eq__(self, other: object) -> Any:
        return _own(self, "_original") == original_of(other)

    def __hash__(self) -> int:
        return hash(_own(self, "_original"))

    def __repr__(self) -> str:
        return repr(_own(self, "_original"))

    def __dir__(self) -> list[str]:
        return dir(_own(self, "_original"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        original = _own(self, "_original")
        # Pickle stores a function by its name, and checks that the name leads back to it.
        with suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(f"{original.__module__}:{original.__qualname__}") is self:
                return original.__qualname__
        return operator.getitem, ((original,), 0)


class StandIn(_Proxy):
    """Sends each call of a function, or of any other descriptor that binds, through `route`."""

    __slots__ = ()

    def __get__(self, instance: Any, cls: type | None = None) -> Any:
        original = _own(self, "_original")
        if type(original) is FunctionType:
            return self if instance is None else MethodType(self, instance)
        bound = type(original).__get__(original, instance, cls)
        if instance is None or not callable(bound):
            return self if bound is original else bound
        if type(bound) is MethodType and bound.__func__ is original:
            return MethodType(self, bound.__self__)
        return _Bound(bound, _own(self, "_route"), instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        original = _own(self, "_original")
        if not args or args[0] is None:
            return original(*args, **kwargs)
        method = MethodType(original, args[0])
        return call_through(_own(self, "_route"), method, args[0], args[1:], kwargs)


class _Bound(_Proxy):
    """What a descriptor such as `partialmethod` gave for one instance."""

    __slots__ = ("_instance",)

    def __init__(self, bound: Any, route: Route, instance: Any) -> None:
        _Proxy.__init__(self, bound, route)
        object.__setattr__(self, "_instance", instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        route, method = _own(self, "_route"), _own(self, "_original")
        return call_through(route, method, _own(self, "_instance"), args, kwargs)


def original_of(value: Any) -> Any:
    return _own(value, "_original") if issubclass(type(value), _Proxy) else value


def _is_plain_object(callable_: Any) -> bool:
    """Whether `inspect` would take its signature from its type, and so from the proxy's."""
    known = isinstance(callable_, FunctionType | MethodType | functools.partial)
    return not known and not hasattr(callable_, "__wrapped__") and callable(callable_)
