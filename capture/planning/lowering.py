"""Lowers a call for the target's devices, as it would be lowered in a run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nnxprof.capture.inspection.targets import CallTarget
from nnxprof.capture.inspection.tracing import trace_target
from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.hooks import installed
from nnxprof.capture.jaxprs.describe import describe
from nnxprof.capture.jaxprs.primitives import shape_of
from nnxprof.capture.planning.meshes import Placement
from nnxprof.capture.scopes import naming
from nnxprof.processing.errors import NnxprofError, Notice
from nnxprof.processing.format.record import ModuleRecord, ProgramRecord

private_jax.hide_from_tracebacks(__file__)


class Lowering(NamedTuple):
    lowered: Any
    modules: Mapping[str, ModuleRecord]
    warnings: Sequence[Notice]
    program: ProgramRecord
    argument_bytes: Mapping[str, int]  # See `PlanRecord`.


def lower(called: CallTarget, placement: Placement) -> Lowering:
    inputs = called.inputs
    if not inputs.arrays:
        raise NnxprofError(
            f"{called.name} is given no array, so nothing ties it to the hardware. Pass its inputs "
            "as arguments, such as `jax.ShapeDtypeStruct((8, 512), jnp.int32)`."
        )
    pairs = zip(inputs.arrays, inputs.arguments, strict=True)
    inputs.arrays = [placement.move(array, argument.name) for array, argument in pairs]
    is_jitted = hasattr(called.function, "lower")
    return (_as_jitted if is_jitted else _under_our_jit)(called, len(placement.devices))


def _as_jitted(called: CallTarget, devices: int) -> Lowering:
    """Inside another jit it would lose its options, and XLA would assign other buffers."""
    seen = []

    def watch(program: private_jax.Lowered) -> tuple[Sequence[str], str]:
        seen.append(program)
        return program.names, ""

    args, kwargs, _ = called.inputs.rebuild(called.inputs.arrays)
    with naming() as registry, installed([private_jax.lowering_hook(watch)]):
        lowered = called.function.lower(*args, **kwargs)  # type: ignore[attr-defined]
    modules, warnings = registry.modules(), registry.take_warnings()
    if not seen:  # It uses none of its arguments.
        return Lowering(lowered, modules, warnings, ProgramRecord(devices, {}, (), {}), {})
    jaxpr, names, shardings, _ = seen[-1]
    program = describe(jaxpr, names, devices, modules, shardings)
    return Lowering(lowered, modules, warnings, program, _sizes(jaxpr, names))


def _under_our_jit(called: CallTarget, devices: int) -> Lowering:
    traced = trace_target(called)
    jaxpr, names = traced.closed_jaxpr.jaxpr, [argument.name for argument in traced.arguments]
    shardings = [array.sharding for array in traced.arrays]
    roles = [argument.role for argument in traced.arguments]
    program = describe(jaxpr, names, devices, traced.modules, shardings, roles)
    return Lowering(traced.lowered, traced.modules, traced.warnings, program, _sizes(jaxpr, names))


def _sizes(jaxpr: Any, names: Sequence[str]) -> dict[str, int]:
    return {name: shape_of(x.aval).bytes for name, x in zip(names, jaxpr.invars, strict=True)}
