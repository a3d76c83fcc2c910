"""Which devices take part in a collective, from the four ways in which XLA writes that.

Devices go by their position in the program's mesh.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from nnxprof.processing.tables import Ints

Groups = tuple[tuple[int, ...], ...]

_MOST_DEVICES = 1 << 20


def listed_groups(groups: Sequence[Any]) -> Groups:
    return tuple(tuple(group.ids) for group in groups)


def iota_groups(message: Any) -> Groups:
    return _rows(_iota(message.dims, message.order).reshape(-1, message.size))


def mesh_groups(message: Any) -> Groups:
    """Each group spans some axes of a mesh, or a part of each."""
    mesh = message.mesh
    sizes = [axis.size for axis in mesh.axes]
    ids = np.array(mesh.ids) if mesh.ids else _iota(mesh.iota.dims or sizes, mesh.iota.order)
    dims: list[int] = []
    spanned = []
    for number, size in enumerate(sizes):
        parts = [ref.part for ref in message.axes if ref.axis == number]
        bounds = [(x.before, x.before * x.size) if x.size else (1, size) for x in parts]
        cuts = sorted({1, size, *(bound for pair in bounds for bound in pair)})
        for low, high in pairwise(cuts):
            if any(first <= low < last for first, last in bounds):
                spanned.append(len(dims))
            dims.append(high // low)
    others = [axis for axis in range(len(dims)) if axis not in spanned]
    ordered = ids.reshape(dims).transpose(others + spanned)
    return _rows(ordered.reshape(-1, math.prod(dims[axis] for axis in spanned)))


def _iota(dims: Sequence[int], order: Sequence[int]) -> Ints:
    if not 0 < math.prod(dims) <= _MOST_DEVICES:
        raise ValueError("no mesh has this size")
    return np.arange(math.prod(dims)).reshape(dims).transpose(order or range(len(dims))).ravel()


def _rows(ids: Ints) -> Groups:
    return tuple(map(tuple, ids.tolist()))
