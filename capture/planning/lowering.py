"""Lowers a call for the target's devices, as it would be lowered in a run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from nnxprof.capture.inspection.targets import CallTarget
from nnxprof.capture.inspection.tracing import trace_target
from nnxprof.capture.internals import private_aot, private_jax
from nnxprof.capture.internals.hooks import installed
from nnxprof.capture.jaxprs.describe import describe, positions_of
from nnxprof.capture.jaxprs.primitives import shape_of
from nnxprof.capture.planning.meshes import Placement
from nnxprof.capture.scopes import naming
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.format.record import ModuleRecord, ProgramRecord, UnreadRecord


class Lowering(NamedTuple):
    lowered: Any
    modules: Mapping[str, ModuleRecord]
    warnings: Sequence[Notice]
    program: ProgramRecord
    argument_bytes: Mapping[str, int]  # See `PlanRecord`.
    unread: Sequence[UnreadRecord] = ()


def lower(called: CallTarget, placement: Placement) -> Lowering:
    inputs = called.inputs
    if not inputs.arrays:
        raise NnxprofError(
            f"{called.name} is given no array, so nothing ties it to the hardware. Pass its inputs "
            "as arguments, such as `jax.ShapeDtypeStruct((8, 512), jnp.int32)`."
        )
    given = list(zip(inputs.arrays, inputs.arguments, inputs.annotations, strict=True))
    lowering = _as_jitted if hasattr(called.function, "lower") else _under_our_jit
    inputs.arrays = [placement.move(array, x.name, spec) for array, x, spec in given]
    try:
        return lowering(called, len(placement.devices))
    except ValueError as error:
        plain = [placement.move(array, x.name) for array, x, _ in given]
        if "does not match the sharding" not in str(error) or plain == inputs.arrays:
            raise
    inputs.arrays = plain  # The jit's own `in_shardings=` outrank the annotations.
    return lowering(called, len(placement.devices))


def _as_jitted(called: CallTarget, devices: int) -> Lowering:
    """Inside another jit it would lose its options, and XLA would assign other buffers."""
    seen = []

    def watch(program: private_jax.Lowered) -> tuple[Sequence[str], str]:
        seen.append(program)
        return program.names, ""

    args, kwargs, _ = called.inputs.rebuild(called.inputs.arrays)
    calls: list[list[private_aot.Given]] = []
    hooks = [private_jax.lowering_hook(watch), private_aot.arguments_hook(calls.append)]
    with naming() as registry, installed([*hooks, private_aot.refusing_leaks_hook()]):
        lowered = called.function.lower(*args, **kwargs)  # type: ignore[attr-defined]
    modules, warnings = registry.modules(), registry.take_warnings()
    unread = tuple(_unread(calls[-1], seen[-1].names if seen else ()))
    if not seen:  # It uses none of its arguments.
        return Lowering(lowered, modules, warnings, ProgramRecord(devices, {}, (), {}), {}, unread)
    jaxpr, names, shardings, _, donated = seen[-1]
    program = describe(jaxpr, names, devices, modules, shardings)
    program = replace(program, donated=positions_of(donated))
    return Lowering(lowered, modules, warnings, program, _sizes(jaxpr, names), unread)


def _unread(arguments: Sequence[private_aot.Given], read: Sequence[str]) -> Iterator[UnreadRecord]:
    """JAX leaves them out of the program, but the caller holds them on the device all the same."""
    kept = set(read)
    for name, aval, sharding in arguments:
        if name not in kept and not private_aot.offloaded_to(sharding):
            yield unread_record(name, aval, sharding)


def unread_record(name: str, aval: Any, sharding: Any) -> UnreadRecord:
    shape = shape_of(aval)
    if isinstance(sharding, jax.NamedSharding) and shape.dims == aval.shape:
        shape = shape._replace(dims=sharding.shard_shape(aval.shape))
    return UnreadRecord(name, str(shape), shape.bytes)


def _under_our_jit(called: CallTarget, devices: int) -> Lowering:
    traced = trace_target(called)
    jaxpr, names = traced.closed_jaxpr.jaxpr, [argument.name for argument in traced.arguments]
    shardings = [array.sharding for array in traced.arrays]
    roles = [argument.role for argument in traced.arguments]
    program = describe(jaxpr, names, devices, traced.modules, shardings, roles)
    return Lowering(traced.lowered, traced.modules, traced.warnings, program, _sizes(jaxpr, names))


def _sizes(jaxpr: Any, names: Sequence[str]) -> dict[str, int]:
    return {name: shape_of(x.aval).bytes for name, x in zip(names, jaxpr.invars, strict=True)}
