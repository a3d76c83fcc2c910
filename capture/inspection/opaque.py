"""Arrays inside objects that are no pytrees, such as a plain dataclass."""

import enum
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from nnxprof.processing.base.errors import Notice

_DEEPEST = 4
_HOLD_NO_ARRAYS = (numbers.Number, str, bytes, enum.Enum, type, np.dtype, np.generic)


def arrays_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """The arrays among its leaves, and in the attributes of those that are other objects."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.Array | np.ndarray):
            yield leaf
        elif depth < _DEEPEST and not isinstance(leaf, _HOLD_NO_ARRAYS) and not callable(leaf):
            names = [*getattr(leaf, "__dict__", ()), *getattr(type(leaf), "__slots__", ())]
            yield from arrays_in(
                [getattr(leaf, x, None) for x in names if x[:2] != "__"], depth + 1
            )


def opaque_inputs(leaves: list[Any]) -> list[Notice]:
    """`leaves` are the inputs that are passed as they are."""
    kinds = {
        type(leaf).__name__: None for leaf in leaves if next(arrays_in(leaf), None) is not None
    }
    return [
        Notice(
            "opaque-value",
            f"An input of type {kind} is no pytree, so its arrays count as constants: they get no "
            "gradient. Register it, as with `jax.tree_util.register_dataclass`.",
        )
        for kind in kinds
    ]


def opaque_results(result: Any) -> list[Notice]:
    leaves = (x for x in jax.tree.leaves(result) if not isinstance(x, _HOLD_NO_ARRAYS))
    kinds = {type(leaf).__name__: None for leaf in leaves if next(arrays_in(leaf), None) is None}
    return [
        Notice(
            "opaque-value",
            f"nnxprof finds no array in a result of type {kind}. If it holds some, the VJP FLOPs "
            "and the memory leave them out. Return them in a tuple or a dict.",
        )
        for kind in kinds
    ]
