"""Reads the Python stack, for the modules that a function's callers hold, and their lines."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FrameType, SimpleNamespace
from typing import Any

from nnxprof import capture
from nnxprof.capture.internals import private_flax, private_jax
from nnxprof.capture.naming.framework import Framework

_FLAX = private_flax.FOLDER
_JAX = private_jax.FOLDER
_USES_LOCALS = frozenset({"eval", "exec", "locals", "vars"})
_LIBRARY = re.compile(r"[/\\](equinox[/\\]|contextlib\.py$)")
# These only hand a call on to a module's method.
_DISPATCH = re.compile(r"[/\\](flax[/\\]linen[/\\]module\.py|equinox[/\\]_module[/\\]\w+\.py)$")
_PYTHONS_OWN = (sysconfig.get_path("stdlib"), "<frozen")
_WIDEST = 64  # A longer list holds data, not models.


def held_modules(framework: Framework) -> Iterator[list[Any]]:
    """The modules that each calling frame refers to, from the innermost frame outward."""
    for frame in private_jax.calling_frames():
        file = frame.f_code.co_filename
        if file.startswith(capture.FOLDER):
            continue
        variables = variables_of(frame)
        values = list(variables.values())
        if not file.startswith((_FLAX, _JAX)):
            if not framework.is_module(type(owner := variables.get("self"))):
                values += _attributes(owner)  # A trainer's `self.model`.
            names = frame.f_code.co_names
            values += [frame.f_globals[name] for name in names if name in frame.f_globals]
        if found := {id(module): module for module in _modules(framework, values, depth=2)}:
            yield list(found.values())


def source_of(function: object) -> str | None:
    """Where a method is defined, or for a library's own layer, where the user calls it."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    if code and not code.co_filename.startswith(_FLAX) and not _LIBRARY.search(code.co_filename):
        return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    frame, _ = users_frame()
    return frame and f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def users_frame() -> tuple[FrameType | None, bool]:
    """The user's innermost frame, and whether it calls the module itself, through no transform."""
    is_direct = True
    for frame in private_jax.calling_frames():
        file = frame.f_code.co_filename
        if file.startswith((capture.FOLDER, "<frozen")) or _DISPATCH.search(file):
            continue
        if not is_library(file):
            return frame, is_direct
        is_direct = False
    return None, False


def is_library(file: str) -> bool:
    return file.startswith((capture.FOLDER, _FLAX, _JAX)) or bool(_LIBRARY.search(file))


@functools.cache
def is_users(file: str) -> bool:
    is_pythons = file.startswith(_PYTHONS_OWN) and "-packages" not in file
    return not is_pythons and not is_library(file)


def items_in(container: object) -> Iterable[object]:
    """The items of a list or a dict, or the attributes in which Flax's containers hold theirs."""
    if isinstance(container, Mapping):
        return container.values()
    return container if isinstance(container, list | tuple) else _attributes(container)


def variables_of(frame: FrameType) -> dict[str, object]:
    is_function = frame.f_code.co_flags & 1
    if (
        is_function
        and sys.version_info < (3, 13)
        and not _USES_LOCALS.isdisjoint(frame.f_code.co_names)
    ):
        return {}  # Reading `f_locals` would change the dictionary that these functions share.
    variables = frame.f_locals
    values = dict(variables)
    # Before Python 3.13, reading `f_locals` leaves a copy of the variables on the frame, which
    # would keep the user's arrays alive. It is emptied, unless the user's `locals()` holds it too.
    if is_function and type(variables) is dict and sys.getrefcount(variables) <= 3:
        variables.clear()
    return values


def _modules(framework: Framework, values: Iterable[object], depth: int) -> Iterator[Any]:
    for value in values:
        kind = type(value)  # `isinstance` would wake lazy proxies, by asking for `__class__`.
        if framework.is_module(kind):
            yield value
        elif depth and (contents := _contents(value, kind)):
            yield from _modules(framework, tuple(islice(contents, _WIDEST)), depth - 1)


def _contents(value: object, kind: type) -> Iterable[object]:
    if issubclass(kind, tuple) or kind is list:
        return value  # type: ignore[return-value]
    if kind is dict:
        return value.values()  # type: ignore[attr-defined, no-any-return]
    if kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__"):
        return _attributes(value)
    return ()


def _attributes(value: object) -> list[object]:
    """An object's attribute values, read without `__getattr__`, so that no user's code runs."""
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except (AttributeError, TypeError):
        return []
