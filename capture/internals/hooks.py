"""Replacing another library's attributes for a while, and leaving no sign of it.

A fault in a replacement never reaches the user's program. It becomes a warning instead.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from types import TracebackType
from typing import Any, Generic, ParamSpec, TypeVar, cast

from nnxprof import capture
from nnxprof.processing.base.errors import Notice

# An attribute to replace, and what makes its replacement from the original.
Hook = tuple[Any, str, Callable[[Any], Any]]

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")
_failures: dict[str, None] = {}  # An ordered set of descriptions.


class Patches:
    """Each is noted before it is made, so `undo` can follow an interrupt at any point."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def install(self, hooks: Iterable[Hook]) -> None:
        """One whose attribute does not exist is passed over."""
        for owner, name, wrap in hooks:
            if name in getattr(owner, "__dict__", ()):
                original = vars(owner)[name]
                replacement = wrap(original)
                self._made.append((owner, name, original, replacement))
                setattr(owner, name, replacement)

    def undo(self) -> None:
        """What the user's program has put in place of ours meanwhile stays."""
        while self._made:
            owner, name, original, replacement = self._made[-1]
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)
            self._made.pop()


def finish_despite_interrupts(clean_up: Callable[[], None]) -> None:
    """Starts `clean_up` again until it gets through, and only then lets a Ctrl-C pass."""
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
    """`contextlib.contextmanager`, which fails on an exception that is a frozen dataclass.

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
    """Keeps its type and our line. Its message could quote the user's data."""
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
    """For a function that JAX calls in the user's step, and whose result nobody needs."""

    def listen(*args: Any, **kwargs: Any) -> None:
        with contained():
            ours(*args, **kwargs)

    return listen


def call_through(ours: Callable[..., Any], original: Callable[..., Any], *given: Any) -> Any:
    """Returns `ours(proceed, *given)`, where `given` ends with the args and kwargs of a call.

    `proceed` calls `original`, whose result or exception is what the user gets if `ours` fails.
    If `ours` fails before it has proceeded, `original` is called without it.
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
