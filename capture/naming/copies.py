"""Following a module into its copies: by its tag, or else by where its weights came from.

A transform such as `scan` hands its function a new object, which shares a tag with the original.
So does a clone. A family is all the modules that started with one tag; within it, `own_tag` gives
a module a tag that only its later copies carry.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from nnxprof.capture.internals.private_tracing import passed_arguments, sources_of, unwrapped
from nnxprof.capture.naming.framework import Framework, Keys, is_float_array, members_of

_FURTHEST = 1000  # The most arrays that are looked at for one weight.


@dataclass(frozen=True)
class _Tagged:
    tag: weakref.ref[Any]
    owner: weakref.ref[Any] | None
    family: object


_tagged: dict[int, _Tagged] = {}


def family_of(framework: Framework, module: Any) -> object:
    """A key that is equal for a module, its clones and the copies that transforms make of them."""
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
    """Gives `module` and its later copies a new family, apart from its clones."""
    if (tag := framework.retag(module)) is not None:
        _remember(tag, weakref.ref(module), object())
    return family_of(framework, module)


def _remember(tag: Any, owner: weakref.ref[Any] | None, family: object) -> None:
    key, table = id(tag), _tagged
    table[key] = _Tagged(weakref.ref(tag, lambda _: table.pop(key, None)), owner, family)


class Lineage:
    """Finds the original of `copy`, which has no tag, among the `modules` that have its class.

    In Equinox, `partition`, `combine`, `tree_at` and every transform make new modules. Take

        arrays, rest = eqx.partition(self.decoder, eqx.is_array)
        jax.lax.scan(lambda x, layer: (eqx.combine(layer, rest)(x), None), x, arrays)

    The copy's `fc.weight` is an argument of the scan's body. It leads back through the scan, and
    any casts or slices, to the very array that is `fc.weight` of `self.decoder`. So the copy is the
    decoder, even if the encoder has the same class and shapes.
    """

    def __init__(self, framework: Framework, copy: Any, modules: Iterable[Any]) -> None:
        alike = (x for x in modules if type(x) is type(copy))
        self._candidates = [(x, dict(_weights(framework, x))) for x in alike]
        self._weights = dict(_weights(framework, copy)) if self._candidates else {}
        self.is_lost = False  # Whether `originals` met a transform that it cannot see through.

    def originals(self, *, outside_jit: bool = False) -> list[Any]:
        """The modules that most of the copy's weights came from. Mixed weights give several.

        The outermost jit's arguments are followed only with `outside_jit`, as its one executable
        serves equal modules too.
        """
        holders: dict[Keys, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number, (_, weights) in enumerate(self._candidates):
            for keys, weight in weights.items():
                holders[keys][id(unwrapped(weight))].append(number)
        passed = passed_arguments(to_outermost=outside_jit) if self._weights else {}
        votes: Counter[int] = Counter()
        for keys, weight in self._weights.items():
            found = self._ancestors(weight, holders[keys], passed)
            votes.update({number for array in found for number in holders[keys][array]})
        most = max(votes.values(), default=0)
        return [self._candidates[number][0] for number in sorted(votes) if votes[number] == most]

    def lookalikes(self, *, only_stacks: bool = False) -> list[Any]:
        """The modules whose weights have the copy's shapes, apart from leading stacked axes."""

        def fits(whole: Any, part: Any) -> bool:
            axes = -1 if whole is None else whole.ndim - part.ndim
            return axes >= (1 if only_stacks else 0) and whole.shape[axes:] == part.shape

        return [
            module
            for module, weights in (self._candidates if self._weights else ())
            if all(fits(weights.get(keys), part) for keys, part in self._weights.items())
        ]

    def _ancestors(self, weight: Any, known: Collection[int], passed: dict[int, Any]) -> set[int]:
        """The ids of the nearest `known` arrays from which `weight` was made."""
        seen: set[int] = set()
        waiting = [weight]
        while waiting and len(seen) < _FURTHEST:
            value = unwrapped(waiting.pop())
            if id(value) in seen:
                continue
            seen.add(id(value))
            sources = [] if id(value) in known else sources_of(value, passed)
            self.is_lost |= sources is None
            # An index or a scale would lead on to the activations, and so to other layers.
            waiting += [x for x in sources or () if is_float_array(x) and x.size >= weight.size]
        return {array for array in seen if array in known}


def stack_of(framework: Framework, layer: Any, modules: Iterable[Any]) -> Any:
    """The one of `modules` from whose stacked weights `layer` was sliced, or None."""

    def axes(module: Any) -> int:
        return next((int(weight.ndim) for _, weight in _weights(framework, module)), 0)

    least = axes(layer) + 1
    stacks = (x for x in modules if type(x) is type(layer) and axes(x) >= least)
    return next(iter(Lineage(framework, layer, stacks).originals()), None)


def _weights(framework: Framework, module: Any, above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    children, parameters, _ = members_of(framework, module)
    for keys, parameter in parameters.items():
        yield (*above, *keys), parameter
    for keys, child in children.items():
        yield from _weights(framework, child, (*above, *keys))
