"""Replacing another library's attributes for a while."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# An attribute to replace, and what makes its replacement from the original.
Hook = tuple[Any, str, Callable[[Any], Any]]

_ABSENT = object()


@contextlib.contextmanager
def installed(hooks: Iterable[Hook]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, wrap in hooks:
            if name in vars(owner):
                undo.enter_context(replaced(owner, name, wrap(vars(owner)[name])))
        yield


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
