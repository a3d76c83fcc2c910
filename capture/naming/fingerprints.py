"""What can be told of a model from inside one function, and the search for its original."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from nnxprof.capture.internals import private_jax
from nnxprof.capture.naming import callers
from nnxprof.capture.naming.families import family_of
from nnxprof.capture.naming.framework import Framework, parameters_of, weights_of

# The traced functions whose arguments a model's weights are. None stands for concrete arrays.
Level = frozenset[int | None]


@dataclass
class ModelFingerprint:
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
        """For a model that holds its state."""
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


Frames = list[list[ModelFingerprint]]  # What each calling frame holds, from the innermost outward.


def relatives_in_sight(seen: ModelFingerprint) -> Frames:
    """The models of its family that the calling functions hold."""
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
    """The models that `seen` may have been copied from, and the frames from theirs outward."""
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
