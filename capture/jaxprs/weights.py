"""Finds which of a program's arguments are whose parameters, and how each is sharded.

Under `nnx.jit` an argument is called `model.states[0][3]`. The module that computes with it is
known, so its shape tells which of that module's parameters it is.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from nnxprof.processing.format.record import ModuleRecord, WeightRecord
from nnxprof.processing.program.arguments import roles
from nnxprof.processing.program.model import Op

_WORD = re.compile(r"[A-Za-z_]\w*")

Axes = tuple[tuple[str, ...], ...]


def mesh_of(shardings: Sequence[Any]) -> dict[str, int]:
    meshes = [x.mesh for x in shardings if isinstance(x, jax.NamedSharding)]
    largest = max([*meshes, jax.sharding.get_abstract_mesh()], key=lambda mesh: mesh.size)
    return {str(name): size for name, size in largest.shape.items()} if largest.size > 1 else {}


def weights_among(
    shardings: Mapping[Op, Any],
    readers: Mapping[str, str],
    modules: Mapping[str, ModuleRecord],
    devices: int,
) -> Iterator[WeightRecord]:
    """`shardings` has every argument, in order, and `readers` the modules by argument name."""
    read: dict[str, list[Op]] = defaultdict(list)
    for op, role in roles(list(shardings)).items():
        if role != "input" and op.op_name in readers and op.shapes:
            read[readers[op.op_name]].append(op)
    for path, arguments in read.items():
        own = modules.get(path, ModuleRecord()).weights
        for name, candidates in _named(arguments) if own is None else _matched(arguments, own):
            splits = {_split(op, shardings[op], devices) for op in candidates}
            axes, shard_bytes = splits.pop() if len(splits) == 1 else (None, None)
            argument = candidates[0].op_name if len(candidates) == 1 else None
            yield WeightRecord(
                path, name, argument, str(candidates[0].shapes[0]), axes, shard_bytes
            )


def _named(arguments: list[Op]) -> Iterator[tuple[str, list[Op]]]:
    """A Linen module's are in a dictionary, by name."""
    for op, role in roles(arguments).items():
        if role == "weight" and (words := _WORD.findall(op.op_name)):
            yield words[-1], [op]


def _matched(arguments: list[Op], weights: Sequence[str]) -> Iterator[tuple[str, list[Op]]]:
    """Each parameter's name, and the arguments that it may be."""
    names: dict[str, list[str]] = defaultdict(list)
    for weight in sorted(weights):  # NNX flattens a module in this order.
        name, _, dims = weight.rpartition(" ")
        names[dims].append(name)
    for dims, alike in names.items():
        fitting = [op for op in arguments if ",".join(map(str, op.shapes[0].dims)) == dims]
        for position, name in enumerate(alike if fitting else ()):
            called = [op for op in fitting if name in _WORD.findall(op.op_name)[1:]]
            in_order = fitting[position : position + 1] if len(fitting) == len(alike) else fitting
            yield name, called if len(called) == 1 else in_order


def _split(argument: Op, sharding: Any, devices: int) -> tuple[Axes | None, int | None]:
    """The mesh axes that split each axis of the array, and the bytes on one device."""
    shape = argument.shapes[0]
    if devices == 1:
        return None, shape.bytes
    if not isinstance(sharding, jax.NamedSharding):
        return None, None  # It was left to XLA.
    axes = tuple(
        () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        for entry in sharding.spec
    )
    shards = math.prod(sharding.mesh.shape[name] for names in axes for name in names)
    return tuple(tuple(map(str, names)) for names in axes), shape.bytes // shards
