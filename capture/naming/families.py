"""Following a module into its copies.

A transform such as `scan` hands its function a new object, which shares a tag with the original.
So does a clone. A family is all the modules that started with one tag; within it, `own_tag` gives
a module a tag that only its later copies carry.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from nnxprof.capture.naming.framework import Framework


@dataclass(frozen=True)
class _Tagged:
    tag: weakref.ref[Any]
    owner: weakref.ref[Any] | None
    family: object


_tagged: dict[int, _Tagged] = {}


def family_of(framework: Framework, module: Any) -> object:
    """Equal for a module, its clones and the copies that transforms make of either."""
    tag = framework.tag(module)
    if tag is None:
        return type(module)
    if id(tag) not in _tagged:
        _remember(tag, None, object())
    return _tagged[id(tag)].family


def own_tag(framework: Framework, module: Any) -> Any:
    """A tag that only `module` and its later copies carry. Clones start with the same one."""
    family, tag = family_of(framework, module), framework.tag(module)
    owner = None if tag is None else _tagged[id(tag)].owner
    if (owner is None or owner() is not module) and (tag := framework.retag(module)) is not None:
        _remember(tag, weakref.ref(module), family)
    return tag


def start_family(framework: Framework, module: Any) -> object:
    """Sets `module` and its later copies apart from its clones."""
    if (tag := framework.retag(module)) is not None:
        _remember(tag, weakref.ref(module), object())
    return family_of(framework, module)


def _remember(tag: Any, owner: weakref.ref[Any] | None, family: object) -> None:
    key, table = id(tag), _tagged
    table[key] = _Tagged(weakref.ref(tag, lambda _: table.pop(key, None)), owner, family)
