"""Telling the models of one class apart: `GPT` and `GPT (2)`, or the names in `models=`.

Under a transform a function never sees the user's object, only a copy with tracers for weights,
and a clone looks just like such a copy. So a model is known by the first of these that applies:

1. It is the very object, or its weights were made from the same arrays or jit arguments.
2. A calling function holds exactly one model that it can be a copy of.
3. It is of the family (see `copies.py`) of a model not yet seen in this traced function.

Take `nnx.jit(distil)(student, teacher, x)`, where `teacher` is a clone of `student`:

    def distil(student, teacher, x):
        target = teacher(x)
        return nnx.grad(lambda model: loss(model(x), target))(student)

`teacher(x)` matches no known weights. The frame of `distil` holds two copies and its caller two
real models, in the same order, so by rule 2 this copy is the caller's `teacher`. `model(x)` is a
copy of a copy, but its weights lead back to the jit arguments of `student`, and so in the same way
to the caller's `student`. From then on rule 1 knows both.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, Self

import jax
import numpy as np

from nnxprof.capture.internals import private_jax
from nnxprof.capture.naming import callers
from nnxprof.capture.naming.copies import family_of, own_tag, start_family
from nnxprof.capture.naming.framework import Framework, descendants, parameters_of, weights_of
from nnxprof.processing.format.scope_syntax import numbered

_FEW = 32

# The traced functions whose arguments a model's weights are. None stands for concrete arrays.
Level = frozenset[int | None]


@dataclass
class ModelFingerprint:
    """The facts about a model that are visible from inside one function."""

    framework: Framework
    model: Any
    family: Hashable
    origins: list[Any]  # For each weight, the array or the jit argument that it was made from.
    # The ids of its parameter objects, or none if it is being traced. A view of a model shares
    # these objects, while a clone shares only the arrays in them.
    variables: tuple[int, ...] = ()

    @classmethod
    def of_weights(
        cls, framework: Framework, model: Any, family: Hashable, weights: Iterable[Any]
    ) -> Self:
        return cls(framework, model, family, [private_jax.origin(weight) for weight in weights])

    @classmethod
    def of(cls, framework: Framework, model: Any) -> Self:
        """The fingerprint of a model that holds its own state."""
        weights = weights_of(framework, model)
        seen = cls.of_weights(framework, model, family_of(framework, model), weights)
        if not any(map(private_jax.level_of, weights)):
            seen.variables = tuple(map(id, parameters_of(framework, model)))
        return seen

    @cached_property
    def identity(self) -> tuple[int, ...]:
        return tuple(map(id, self.origins))

    @cached_property
    def level(self) -> Level:
        return frozenset(map(private_jax.level_of, self.origins))

    @property
    def is_concrete(self) -> bool:
        return self.level <= {None}


Frames = list[list[ModelFingerprint]]  # The models in each calling frame, innermost first.


def relatives_in_sight(seen: ModelFingerprint) -> Frames:
    """The models of the same family as `seen` that each calling function holds."""
    framework = seen.framework
    if not framework.holds_state:
        return []
    fingerprints: dict[int, ModelFingerprint] = {}
    frames = []
    for modules in callers.held_modules(framework):
        alike = (x for x in modules if type(x) is type(seen.model))
        kin = [x for x in alike if family_of(framework, x) == seen.family]
        fingerprints |= {
            id(x): ModelFingerprint.of(framework, x) for x in kin if id(x) not in fingerprints
        }
        held = (fingerprints[id(x)] for x in kin)
        frames.append(list({x.variables or x.identity: x for x in held}.values()))
    return frames


def sources(seen: ModelFingerprint, frames: Frames) -> tuple[list[ModelFingerprint], Frames]:
    """The models that `seen` may be a copy of, and the frames outward from where they are held."""
    if seen.is_concrete:
        real = [x for frame in frames for x in frame if x.variables and not seen.variables]
        return [x for x in real if x.identity == seen.identity][:1], []
    beside: list[tuple[int, ...]] = []
    for index, frame in enumerate(frames):
        here = [x.identity for x in frame if x.level == seen.level]
        beside = here if seen.identity in here else beside
        if outer := [x for x in frame if x.level != seen.level]:
            outer = [x for x in outer if x.level == outer[0].level]
            rest = [[x for x in later if x.level != seen.level] for later in frames[index:]]
            # A transform keeps its arguments in order.
            in_step = len(outer) == len(beside)
            return [outer[beside.index(seen.identity)]] if in_step else outer, rest
    return [], []


@dataclass(eq=False)
class Instance:
    name: str
    class_name: str
    framework: Framework
    given: bool = False
    concrete: weakref.ref[Any] | None = None  # The user's own object, outside any transform.
    families: set[Hashable] = field(default_factory=set)
    # Where its weights came from, in each traced function that has called it.
    origins: dict[Level, list[weakref.ref[Any]]] = field(default_factory=dict)

    @property
    def model(self) -> Any:
        return self.concrete and self.concrete()

    @property
    def gone(self) -> bool:
        in_use = self.model is not None or any(map(self.identity_at, self.origins))
        return self.concrete is not None and not in_use

    def identity_at(self, level: Level) -> tuple[int, ...] | None:
        origins = [reference() for reference in self.origins.get(level, ())]
        alive = origins and all(origin is not None for origin in origins)
        return tuple(map(id, origins)) if alive else None

    def is_surely(self, seen: ModelFingerprint) -> bool:
        if self.model is not None:
            is_same = self.framework.is_same(self.model, seen.model)
            if is_same or not self.framework.holds_state:
                return is_same
        if seen.variables and self.model is not None:
            return seen.variables == ModelFingerprint.of(self.framework, self.model).variables
        # Outside jit a fresh clone has its original's arrays, so equal arrays prove nothing there.
        is_copy = seen.is_concrete and self.model is not None
        return not is_copy and self.identity_at(seen.level) == seen.identity

    def could_be(self, seen: ModelFingerprint) -> bool:
        if not seen.origins:  # With no weights to tell them apart, a class's models are one.
            return not self.given or seen.family in self.families
        is_taken = self.identity_at(seen.level) or (seen.variables and self.model is not None)
        return not is_taken and (seen.family in self.families or not (self.families or self.given))

    def note(self, seen: ModelFingerprint) -> None:
        if not seen.origins:
            return
        self.families.add(seen.family)
        self.origins = {level: x for level, x in self.origins.items() if self.identity_at(level)}
        arrays = [x for x in seen.origins if isinstance(x, jax.Array | np.ndarray)]
        self.origins[seen.level] = list(map(weakref.ref, arrays))
        if seen.variables and self.model is None:
            self.concrete = weakref.ref(seen.model)


class Census:
    """Numbers the live models of each class, for the whole process.

    Names start again with each block, while a compiled program keeps those that it was traced with.
    These numbers show when two programs give one name to different models.
    """

    def __init__(self) -> None:
        self._models: dict[type, dict[int, weakref.ref[Any]]] = {}

    def number_of(self, framework: Framework, model: Any) -> int:
        known = self._models.setdefault(type(model), {})
        alive = {number: each for number, x in known.items() if (each := x()) is not None}
        own = ModelFingerprint.of(framework, model).variables
        for number, other in alive.items():
            if other is model or ModelFingerprint.of(framework, other).variables == own:
                return number
        number = next(n for n in count(1) if n not in alive)
        known[number] = weakref.ref(model)
        return number


class Instances:
    """The models met since names were turned on."""

    def __init__(self, models: Mapping[str, Any], frameworks: Sequence[Framework] = ()) -> None:
        self.has_namesakes = len(set(map(type, models.values()))) < len(models)
        self._known = [
            Instance(name, type(model).__name__, framework, True, weakref.ref(model))
            for name, model in models.items()
            for framework in frameworks
            if framework.is_module(type(model))
        ]
        self._by_clue: dict[Hashable, dict[Instance, None]] = defaultdict(dict)
        self._taken: Counter[str] = Counter()  # By class, the numbers known to be in use.
        self._names, self._next_clearing = set(models), 0
        given = [x for x in self._known if x.framework.holds_state]
        sizes = Counter(family_of(x.framework, x.model) for x in given)
        for instance in given:
            framework = instance.framework
            for module in descendants(framework, instance.model).values():
                own_tag(framework, module)
            instance.families.add(family := family_of(framework, instance.model))
            if sizes[family] > 1:  # Clones, whose copies can from now on be told apart.
                instance.families.add(start_family(framework, instance.model))

    def given(self) -> list[Any]:
        """The models in `models=`."""
        return [x.model for x in self._known if x.given and x.model is not None]

    def given_name(self, value: object) -> str | None:
        return next((x.name for x in self._known if x.given and x.model is value), None)

    def identify(self, seen: ModelFingerprint, frames: Frames | None = None) -> Instance:
        class_name = type(seen.model).__name__
        known = self._possible(seen, class_name)
        instance = (
            next((x for x in known if x.is_surely(seen)), None)
            or (self.has_namesakes and _by_arguments(seen, known))
            or self._by_descent(seen, known, frames)
            or self._add(class_name, seen.framework)
        )
        # Only the first sightings are kept, as a loop outside jit has new arrays on every pass.
        for clue in _clues(seen) if not instance.origins else ():
            self._by_clue[clue][instance] = None
        instance.note(seen)
        return instance

    def _possible(self, seen: ModelFingerprint, class_name: str) -> list[Instance]:
        """The instances that `seen` may be. They are indexed, as a list of layers makes many."""
        found: Iterable[Instance] = self._known
        if len(self._known) > _FEW and seen.origins and seen.framework.holds_state:
            sharing = (x for clue in _clues(seen) for x in self._by_clue.get(clue, ()))
            found = dict.fromkeys([*self._known[:_FEW], *sharing])
        return [x for x in found if x.class_name == class_name]

    def _by_descent(
        self, seen: ModelFingerprint, known: list[Instance], frames: Frames | None
    ) -> Instance | None:
        found, rest = sources(seen, relatives_in_sight(seen) if frames is None else frames)
        if len(found) == 1:
            source = self.identify(found[0], rest)
            return source if seen.is_concrete or not source.identity_at(seen.level) else None
        possible = [x for x in known if x.could_be(seen)]
        if sum(x.given and seen.family in x.families for x in known) > 1:
            # Several named models fit, and a wrong name is worse than none.
            possible = [x for x in possible if not x.given]
        return next(iter(possible), None)

    def _add(self, class_name: str, framework: Framework) -> Instance:
        if len(self._known) <= _FEW or len(self._known) >= self._next_clearing:
            self._forget_the_gone()
        numbers = count(self._taken[class_name] + 1)
        number = next(n for n in numbers if numbered(class_name, n) not in self._names)
        self._taken[class_name] = number
        self._known.append(Instance(numbered(class_name, number), class_name, framework))
        return self._known[-1]

    def _forget_the_gone(self) -> None:
        self._known = [x for x in self._known if x.given or not x.gone]
        self._names, self._next_clearing = {x.name for x in self._known}, 2 * len(self._known)
        self._taken.clear()
        kept = set(self._known)
        for clue, sharing in list(self._by_clue.items()):
            self._by_clue[clue] = {x: None for x in sharing if x in kept}
            if not self._by_clue[clue]:
                del self._by_clue[clue]


def _clues(seen: ModelFingerprint) -> list[Hashable]:
    """The keys that a model shares with its other sightings, by which instances are indexed."""
    return [seen.family, *seen.variables[:1], *seen.identity[:1]]


def _by_arguments(seen: ModelFingerprint, known: list[Instance]) -> Instance | None:
    """The one given model whose arrays were passed to jit, as when two states share a graphdef."""
    passed = tuple(map(id, private_jax.jit_arguments(seen.origins)))
    given = [x for x in known if x.given and x.framework.holds_state and x.model is not None]
    owners = [
        x for x in given if passed and tuple(map(id, weights_of(x.framework, x.model))) == passed
    ]
    return owners[0] if len(owners) == 1 else None
