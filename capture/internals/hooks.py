"""Replacing another library's attributes for a while, and leaving no sign of it."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from types import TracebackType
from typing import Any, Generic, ParamSpec, TypeVar, cast

# An attribute to replace, and what makes its replacement from the original.
Hook = tuple[Any, str, Callable[[Any], Any]]

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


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
