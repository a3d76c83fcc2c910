"""Describes a program from its jaxpr, just before XLA rewrites it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.releases import jaxprs_in_params
from nnxprof.capture.jaxprs.read import Argument, read_jaxpr
from nnxprof.capture.jaxprs.weights import mesh_of, weights_among
from nnxprof.capture.naming.registry import RootScope
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import ScopeResolver
from nnxprof.processing.base.paths import SPECIAL_ROWS
from nnxprof.processing.by_module.flops import tally
from nnxprof.processing.by_module.graph import packed
from nnxprof.processing.by_module.graph_builder import module_graph
from nnxprof.processing.format.record import ModuleRecord, ProgramRecord
from nnxprof.processing.format.scope_syntax import parse_scopes
from nnxprof.processing.program.arguments import Role, roles as roles_by_name
from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op, Program, bits

_SEARCHED = 64  # Arrays, from any one argument.


def trains(program: ProgramRecord) -> bool:
    return any("backward" in phases for phases in program.flops.values())


def describe(
    jaxpr: Any,
    names: Sequence[str],
    devices: int,
    modules: Mapping[str, ModuleRecord],
    shardings: Sequence[Any] = (),
    roles: Sequence[Role] = (),
) -> ProgramRecord:
    """`names`, `shardings` and `roles` are its arguments'. Roles are found if not given."""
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
    return ProgramRecord(
        devices,
        flops,
        tuple(sorted(counted.varying | {path for path, _ in counted.gaps})),
        only,
        tuple(names),
        mesh_of(shardings) if devices > 1 else {},
        tuple(weights),
        _dtypes(program, attributor),
        tuple(roles),
        graph=packed(module_graph(program, attributor)),
    )


def _find_roles(jaxpr: Any, names: Sequence[str], parameters: Sequence[Op]) -> Sequence[Role]:
    """An array that a module holds is a weight, whatever its argument is called.

    It is empty if the names tell as much, since those are in the compiled program too.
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


def positions_of(chosen: Sequence[bool]) -> tuple[int, ...]:
    return tuple(position for position, is_chosen in enumerate(chosen) if is_chosen)


def _dtypes(program: Program, attributor: OpAttributor) -> dict[str, str]:
    """See `ProgramRecord.dtypes`."""
    used: dict[str, list[str]] = defaultdict(list)
    for op in filter(is_matmul, program.walk()):
        if (owner := attributor.owner(op)).phase == "forward":
            used[owner.path] += [shape.dtype for x in op.operands[:2] for shape in x.shapes[:1]]
    return {path: max(dtypes, key=bits) for path, dtypes in used.items() if dtypes}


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
    """The very strings that its scopes were opened with. None, if no scope makes a row."""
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
