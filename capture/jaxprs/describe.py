"""Describes a program from its jaxpr, just before XLA rewrites it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nnxprof.capture.jaxprs.read import Argument, read_jaxpr
from nnxprof.capture.jaxprs.weights import mesh_of, weights_among
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import ScopeResolver
from nnxprof.processing.by_module.flops import tally
from nnxprof.processing.format.record import ModuleRecord, ProgramRecord
from nnxprof.processing.paths import SPECIAL_ROWS
from nnxprof.processing.program.cost.time import is_product
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.dtypes import bits
from nnxprof.processing.program.model import Op, Program

_SEARCHED = 64  # Arrays, from any one argument.


def describe(
    jaxpr: Any,
    names: Sequence[str],
    devices: int,
    modules: Mapping[str, ModuleRecord],
    shardings: Sequence[Any] = (),
) -> ProgramRecord | None:
    """`names` and `shardings` are those of the jaxpr's arguments. None if it has no module."""
    arguments = [Argument(name, "input") for name in names]
    program = read_jaxpr(jaxpr, "", arguments, len(jaxpr.outvars))
    attributor = OpAttributor(program, ScopeResolver(modules))
    if not attributor.rows:
        return None
    for op in _parameters(program):  # So that the names decide.
        op.attributes = {key: x for key, x in op.attributes.items() if key != "role"}
    return _record(program, attributor, names, devices, shardings)


def describe_known(
    jaxpr: Any,
    arguments: Sequence[Argument],
    devices: int,
    modules: Mapping[str, ModuleRecord],
    shardings: Sequence[Any],
) -> ProgramRecord:
    """The same for a call that we traced ourselves, so that its arguments' roles are known."""
    program = read_jaxpr(jaxpr, "", arguments, len(jaxpr.outvars))
    attributor, names = OpAttributor(program, ScopeResolver(modules)), [x.name for x in arguments]
    record = _record(program, attributor, names, devices, shardings)
    return replace(record, roles=tuple(argument.role for argument in arguments))


def _parameters(program: Program) -> list[Op]:
    return [op for op in program.entry.ops if op.opcode == "parameter" and op.op_name]


def _record(
    program: Program,
    attributor: OpAttributor,
    names: Sequence[str],
    devices: int,
    shardings: Sequence[Any],
) -> ProgramRecord:
    counted = tally(program, attributor)
    flops: dict[str, dict[str, int]] = {}
    for (path, phase), count in counted.own.items():
        if phase != "recompute":
            flops.setdefault(path, {})[phase] = count
    parameters = _parameters(program)
    readers = {op.op_name: _readers(op, attributor) for op in parameters}
    only = {name: paths.pop() for name, paths in readers.items() if len(paths) == 1}
    given = dict(zip(names, shardings, strict=False))
    weights = weights_among(
        {op: given.get(op.op_name) for op in parameters}, only, attributor.rows, devices
    )
    return ProgramRecord(
        devices,
        flops,
        tuple(sorted(counted.varying)),
        only,
        tuple(names),
        mesh_of(shardings) if devices > 1 else {},
        tuple(weights),
        _dtypes(program, attributor),
    )


def _dtypes(program: Program, attributor: OpAttributor) -> dict[str, str]:
    """See `ProgramRecord.dtypes`."""
    used: dict[str, list[str]] = defaultdict(list)
    for op in filter(is_product, program.walk()):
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
