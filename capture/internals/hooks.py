"""Replacing another library's attributes for a while, and leaving no sign of it.

A fault in a replacement never reaches the user's program. It becomes a warning instead.
"""

import contextlib
import functools
import inspect
import operator
import os
import pkgutil
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType, TracebackType
from typing import Any, Generic, ParamSpec, TypeVar, cast

from nnxprof import capture
from nnxprof.processing.base.errors import Notice

# An object, the name of its attribute, and a function that makes a replacement from the original.
Hook = tuple[Any, str, Callable[[Any], Any]]

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")
_failures: dict[str, None] = {}  # An ordered set of descriptions.
# A route is given a function that calls the bound method, its object, and the args and kwargs.
Route = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_own = object.__getattribute__


class Patches:
    """Installs hooks. Each is noted before it is made, so `undo` works after any interrupt."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def install(self, hooks: Iterable[Hook]) -> None:
        """Installs the hooks, and skips any whose attribute does not exist."""
        for owner, name, wrap in hooks:
            if name in getattr(owner, "__dict__", ()):
                original = vars(owner)[name]
                replacement = wrap(original)
                self._made.append((owner, name, original, replacement))
                setattr(owner, name, replacement)

    def undo(self) -> None:
        """Restores the originals, except where the user's program has since replaced ours."""
        while self._made:
            owner, name, original, replacement = self._made[-1]
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)
            self._made.pop()


def public_modules() -> Iterator[tuple[ModuleType, dict[str, Any]]]:
    """Yields each imported module and its attributes, except for JAX's private modules."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not name.startswith("jax._src"):
            yield module, _own(module, "__dict__")  # This wakes no lazy module.


def wherever_imported(owner: Any, name: str, wrap: Callable[[Any], Any]) -> list[Hook]:
    """Hooks for a public function, also in the modules that have imported it by its name."""
    original = getattr(owner, name)
    return [(x, name, wrap) for x, values in public_modules() if values.get(name) is original]


def finish_despite_interrupts(clean_up: Callable[[], None]) -> None:
    """Restarts `clean_up` after each Ctrl-C until it finishes, and then raises the interrupt."""
    interrupt = None
    while True:
        try:
            clean_up()
            break
        except (KeyboardInterrupt, SystemExit) as error:
            interrupt = error
    if interrupt:
        raise interrupt


class _Context(contextlib.ContextDecorator, Generic[_Value]):
    def __init__(self, start: Callable[[], Iterator[_Value]]) -> None:
        self._start = start

    def _recreate_cm(self) -> "_Context[_Value]":
        return _Context(self._start)

    def __enter__(self) -> _Value:
        self._steps = cast(Generator[_Value, None, None], self._start())
        return next(self._steps)

    def __exit__(
        self, kind: type | None, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        try:
            self._steps.throw(error) if error is not None else next(self._steps)
        except StopIteration:
            pass
        except BaseException as raised:
            was_wrapped = isinstance(error, StopIteration) and raised.__cause__ is error
            if error is None or (raised is not error and not was_wrapped):
                raise
            BaseException.with_traceback(error, frames)


def around_user_code(
    generator: Callable[_Arguments, Iterator[_Value]],
) -> Callable[_Arguments, _Context[_Value]]:
    """Like `contextlib.contextmanager`, but also works if an exception is a frozen dataclass.

    It never suppresses an exception.
    """

    @functools.wraps(generator)
    def context(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Context[_Value]:
        return _Context(functools.partial(generator, *args, **kwargs))

    return context


@around_user_code
def installed(hooks: Iterable[Hook]) -> Iterator[None]:
    patches = Patches()
    try:
        patches.install(hooks)
        yield
    finally:
        finish_despite_interrupts(patches.undo)


def _note(error: Exception) -> None:
    """Notes an error's type and our line, but not its message, which may quote the user's data."""
    place, frames = "", error.__traceback__
    while frames:
        file = frames.tb_frame.f_code.co_filename
        if file.startswith(capture.FOLDER):
            place = f" at {os.path.basename(file)}:{frames.tb_lineno}"
        frames = frames.tb_next
    _failures[type(error).__name__ + place] = None


def take_failures() -> list[Notice]:
    """The warnings for the faults since the last call."""
    failures = list(_failures)
    _failures.clear()
    return [
        Notice(
            "naming-failed",
            f"nnxprof failed while it followed the program ({failure}). The program ran as usual, "
            "but a module's time may be in its caller's row, or a figure unknown. Please report "
            "this, with your versions of JAX and Flax.",
        )
        for failure in failures
    ]


class contained:
    """A block of our own work, whose exception is noted and suppressed."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, frames: TracebackType | None
    ) -> bool:
        if isinstance(error, Exception):
            _note(error)
        return isinstance(error, Exception)


def listener(ours: Callable[..., None]) -> Callable[..., None]:
    """Wraps a callback of ours that JAX calls, so that its faults only give a warning."""

    def listen(*args: Any, **kwargs: Any) -> None:
        with contained():
            ours(*args, **kwargs)

    return listen


def call_through(ours: Callable[..., Any], original: Callable[..., Any], *given: Any) -> Any:
    """Returns `ours(proceed, *given)`, where `given` ends with the args and kwargs of a call.

    `proceed` calls `original`. If `ours` fails, the user still gets that call's result or
    exception. If `ours` fails before it has called `proceed`, `original` is called directly.
    """
    results: list[Any] = []
    errors: list[BaseException] = []

    def proceed(*args: Any, **kwargs: Any) -> Any:
        try:
            results.append(original(*args, **kwargs))
        except BaseException as error:
            errors.append(error)
            raise
        return results[-1]

    proceed.__wrapped__ = original  # type: ignore[attr-defined]
    try:
        try:
            return ours(proceed, *given)
        except Exception as error:
            if errors and error is errors[-1]:
                raise
            _note(error)
        if errors:
            raise errors[-1]
    finally:
        errors.clear()  # Its traceback leads back here, and the cycle would keep arrays alive.
    return results[0] if results else original(*given[-2], **given[-1])


def shielded(ours: Callable[..., Any]) -> Callable[[Any], Any]:
    """For a `Hook`: sends each call of a function to `ours(proceed, *args, **kwargs)`."""

    def route(proceed: Any, args: Any, kwargs: Any) -> Any:
        return ours(proceed, *args, **kwargs)

    def replace(original: Any) -> Any:
        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return call_through(route, original, args, kwargs)

        return hooked

    return replace


def inside(context_for: Callable[..., Any]) -> Callable[[Any], Any]:
    """For a `Hook`: makes each call of a function inside `context_for(*args)`."""

    def call(proceed: Any, *args: Any, **kwargs: Any) -> Any:
        with context_for(*args):
            return proceed(*args, **kwargs)

    return shielded(call)


@around_user_code
def within(theirs: Any, ours: Callable[[], Any]) -> Iterator[None]:
    """Enters another library's context, and inside it the one that `ours` makes."""
    with theirs:
        stack = contextlib.ExitStack()
        with contained():
            stack.enter_context(ours())
        try:
            yield
        finally:
            with contained():
                stack.close()


class _Proxy:
    __slots__ = ("__weakref__", "_original", "_route")

    def __init__(self, original: Any, route: Route) -> None:
        object.__setattr__(self, "_original", original)
        object.__setattr__(self, "_route", route)

    def __getattribute__(self, name: str) -> Any:
        original = _own(self, "_original")
        if name in ("__call__", "__get__", "__reduce_ex__"):
            getattr(original, name)  # Raises if the original lacks the attribute.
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
    """Takes a method's place in its class, and passes for it in all but `is` and `type`.

    It sends each call of a function, or of any other descriptor that binds, through `route`.

    A function made with `functools.wraps` would not pass: it has its own code, so `getfullargspec`
    sees `*args`, and cloudpickle stores it with all that it refers to. A stand-in has the
    original's class, code and attributes, equals it, and is pickled as the original.
    """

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
    """A proxy for what a descriptor such as `partialmethod` returned for one instance."""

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
    """Whether `inspect` takes this callable's signature from its type, which a proxy changes."""
    known = isinstance(callable_, FunctionType | MethodType | functools.partial)
    return not known and not hasattr(callable_, "__wrapped__") and callable(callable_)
