"""Describes a program from its jaxpr, just before XLA rewrites it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.private_jax import Lowered
from nnxprof.capture.internals.releases import jaxprs_in_params
from nnxprof.capture.jaxprs import as_written
from nnxprof.capture.jaxprs.primitives import shape_of
from nnxprof.capture.jaxprs.read import Argument, read_jaxpr
from nnxprof.capture.naming.registry import RootScope
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import ScopeResolver
from nnxprof.processing.base.paths import SPECIAL_ROWS
from nnxprof.processing.by_module.flops import tally
from nnxprof.processing.by_module.graph import packed
from nnxprof.processing.by_module.graph_builder import module_graph
from nnxprof.processing.format.record import ModuleRecord, ProgramRecord, WeightRecord
from nnxprof.processing.format.scope_syntax import parse_scopes
from nnxprof.processing.program.arguments import Role, roles as roles_by_name
from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op

_SEARCHED = 64  # The most arrays that are followed from one argument.
_FORWARD = ("forward", "other")
_WORD = re.compile(r"[A-Za-z_]\w*")

Axes = tuple[tuple[str, ...], ...]


def trains(program: ProgramRecord) -> bool:
    return any("backward" in phases for phases in program.flops.values())


def describe(
    lowered: Lowered, modules: Mapping[str, ModuleRecord], roles: Sequence[Role] = ()
) -> ProgramRecord:
    """Describes a program. `roles` are its arguments' roles, which are found if not given."""
    jaxpr, names, shardings, devices, donated = lowered
    given_roles: Sequence[Role] = roles or ["input"] * len(names)
    arguments = list(map(Argument, names, given_roles))
    program = read_jaxpr(jaxpr, "", arguments, len(jaxpr.outvars))
    attributor = OpAttributor(program, ScopeResolver(modules))
    parameters = [op for op in program.entry.ops if op.opcode == "parameter" and op.op_name]
    if not roles:
        roles = _find_roles(jaxpr, names, parameters)
    counted = tally(program, attributor)
    flops: dict[str, dict[str, int]] = {}
    for (path, phase), count in counted.own.items():
        if phase != "recompute":
            flops.setdefault(path, {})[phase] = count
    readers = {op.op_name: _readers(op, attributor) for op in parameters}
    only = {name: paths.pop() for name, paths in readers.items() if len(paths) == 1}
    given = dict(zip(names, shardings, strict=False))
    weights = weights_among(
        {op: given.get(op.op_name) for op in parameters}, only, attributor.rows, devices
    )
    matmuls = [x for x in program.walk() if is_matmul(x) and attributor.owner(x).phase in _FORWARD]
    return ProgramRecord(
        devices,
        flops,
        tuple(sorted(counted.varying | {path for path, _ in counted.gaps})),
        only,
        tuple(names),
        mesh_of(shardings) if devices > 1 else {},
        tuple(weights),
        as_written.dtypes(matmuls, attributor),
        tuple(roles),
        donated=tuple(position for position, is_donated in enumerate(donated) if is_donated),
        graph=packed(module_graph(program, attributor)),
        promotions=as_written.promotions(matmuls, attributor),
        batch_axes=_batch_axes(jaxpr, parameters, given) if devices > 1 else (),
        batched_conds=tuple(as_written.batched_conds(program, attributor)),
        is_pipelined=jax.config.values["jax_optimization_level"] in ("O1", "O2", "O3"),
    )


def describe_plain(lowered: Lowered) -> ProgramRecord | None:
    """See `Record.plain_programs`."""
    if private_jax.is_jaxs_source(lowered.jaxpr.debug_info.func_src_info or ""):
        return None
    whole = describe(lowered._replace(donated=()), {})
    kept = whole.replace(flops={}, varying=(), readers={}, arguments=(), weights=(), graph="")
    return kept if kept.mesh or kept.promotions or kept.batched_conds else None


def _find_roles(jaxpr: Any, names: Sequence[str], parameters: Sequence[Op]) -> Sequence[Role]:
    """The arguments' roles. An array that a module holds is a weight, whatever its name.

    The result is empty if the names alone give these roles, as the compiled program has the names.
    """
    for op in parameters:
        op.attributes = {key: x for key, x in op.attributes.items() if key != "role"}
    records = (x.records for x in scopes_in(jaxpr) if isinstance(x, RootScope) and x.records)
    held = {id(variable) for each in records for variable in each.weights}
    weights = {name for name, x in zip(names, jaxpr.invars, strict=True) if id(x) in held}
    named = roles_by_name(parameters)
    missed = [op for op, role in named.items() if role == "input" and op.op_name in weights]
    for op in missed:
        op.attributes, named[op] = {**op.attributes, "role": "weight"}, "weight"
    found = {op.op_name: role for op, role in named.items()}
    return [found.get(name, "input") for name in names] if missed else ()


def _batch_axes(jaxpr: Any, parameters: Sequence[Op], given: Mapping[str, Any]) -> tuple[str, ...]:
    """The batch's mesh axes. The batch is the integer inputs, or the last with no gradient."""
    roles, results = roles_by_name(parameters), [shape_of(x.aval) for x in jaxpr.outvars]
    inputs = [op for op in parameters if roles[op] == "input" and op.shapes[0].dims]
    tokens = [op for op in inputs if op.shapes[0].dtype.startswith("i")]
    axes: list[str] = []
    for op in tokens or ([x for x in inputs if x.shapes[0] not in results] or inputs)[-1:]:
        if isinstance(sharding := given.get(op.op_name), jax.NamedSharding):
            split, _ = _split(op, sharding, sharding.mesh.size)
            # Tokens may have an axis of micro-batches first. Their last axis is the sequence.
            leading = max(len(op.shapes[0].dims) - 1, 1) if tokens else 1
            automatic = set(map(str, sharding.mesh.auto_axes))
            axes += [x for names in (split or ())[:leading] for x in names if x in automatic]
    return tuple(dict.fromkeys(axes))


def _readers(argument: Op, attributor: OpAttributor) -> set[str]:
    """The modules that first compute with an argument. Casts and the like are followed."""
    paths = set()
    values = [Value(argument)]
    for value in values:
        for result in attributor.flow.uses(value).results:
            op, path = result.op, attributor.owner(result.op).path
            if op.opcode == "move" and op.attributes["primitive"] != "gather":
                values += [result] if len(values) < _SEARCHED else []
            elif path not in SPECIAL_ROWS:
                paths.add(path)
    return paths


def scopes_in(jaxpr: Any) -> list[str]:
    """The string objects that a jaxpr's scopes were opened with. Empty if no scope makes a row."""
    scopes: dict[int, str] = {}
    waiting, seen = [jaxpr], set()
    while waiting:
        for eqn in waiting.pop().eqns:
            if id(stack := eqn.source_info.name_stack) not in seen:
                seen.add(id(stack))
                scopes |= {id(scope): scope for scope in private_jax.scopes_of(eqn)}
            waiting += jaxprs_in_params(eqn.params)
    has_rows = any(parse_scopes(scope).scopes for scope in scopes.values())
    return list(scopes.values()) if has_rows else []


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
    """Finds which of a program's arguments are whose parameters, and how each is sharded.

    Under `nnx.jit` an argument is called `model.states[0][3]`. The module that computes with it is
    known, so its shape tells which of that module's parameters it is. `shardings` has every
    argument, in order, and `readers` the modules by argument name.
    """
    read: dict[str, list[Op]] = defaultdict(list)
    for op, role in roles_by_name(list(shardings)).items():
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
    """Each Linen parameter's name and argument. Linen keeps them in a dictionary, by name."""
    for op, role in roles_by_name(arguments).items():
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
