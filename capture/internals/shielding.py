"""Keeps a fault in our hooks from reaching the user's program. It becomes a warning instead."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from nnxprof import capture
from nnxprof.capture.internals.hooks import around_user_code
from nnxprof.processing.base.errors import Notice

_failures: dict[str, None] = {}  # An ordered set of descriptions.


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
