"""Traces and compiles a call for the target, and gives the file that holds the plan."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax

from nnxprof.capture.inspection.compiling import dumping
from nnxprof.capture.inspection.targets import CallTarget
from nnxprof.capture.inspection.tracing import trace_target
from nnxprof.capture.internals import private_aot, private_jax
from nnxprof.capture.naming.remat import Policy, Remat, adding
from nnxprof.capture.planning.devices import place_of, target_devices
from nnxprof.capture.planning.lowering import lower, unread_record
from nnxprof.capture.planning.meshes import Placement, mesh_among, mesh_inside
from nnxprof.capture.planning.reuse import reused
from nnxprof.capture.planning.target_answers import as_if_on
from nnxprof.capture.recording.session import versions
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.text import listed
from nnxprof.processing.format.record import PlanRecord, Record, RematSite, encode_plan
from nnxprof.processing.hardware.targets import Target, default_usable_bytes
from nnxprof.processing.planning.kernels import estimated_cycles
from nnxprof.processing.program.hlo.read import as_hlo_proto, read_hlo
from nnxprof.processing.program.opcodes import PLUMBING

_STAND_IN = Notice(
    "stand-in",
    "cuDNN builds its attention kernels on the device, so each is an opaque op here, with the same "
    "operands, results, residuals and FLOPs. Its workspace is taken to be one float32 copy of the "
    "queries, in the backward pass.",
)


class Request(NamedTuple):
    """A call to plan."""

    call: Callable[[], CallTarget]  # Makes what is to be traced of the values in `given`.
    given: Any
    target: Target
    counts: Mapping[str, int]  # Of one step: {"tokens": 65536}.
    held: Mapping[str, jax.Array] = {}  # Other arrays that are on its devices, by name.
    warnings: tuple[Notice, ...] = ()


def compile_plan(
    request: Request, add_remat: Mapping[str, Policy], on_stage: Callable[[str], None]
) -> tuple[bytes, tuple[RematSite, ...]]:
    """The file, and its remat's edits with the user's strings, which the file leaves out."""
    call, given, target, counts, held, known_warnings = request
    remat = Remat(add_remat)
    target_devices(target)  # A missing compiler is the first thing to hear of.
    with as_if_on(target) as asked:
        on_stage("Tracing")
        placement = Placement(mesh_among(given) or _hidden_mesh(call, target), target)
        with placement.in_force():
            called = call()
            try:
                with adding(remat):
                    lowering = lower(called, placement)
            except Exception as error:
                if not remat.policies:
                    raise
                lower(call(), placement)  # It raises if the fault is the step's own.
                raise _fails_with_remat(remat) from error
            remat_sites = remat.sites()
            on_stage(f"Compiling {called.name}")
            uses_cudnn = private_aot.CUDNN_QUERY in asked
            options = _options(uses_cudnn)
            compiled = reused(
                lowering.lowered,
                (target.name, options, [device.id for device in placement.devices]),
                lambda: _compile(lowering.lowered, options, called.name, target),
            )
    warnings = [*known_warnings, *lowering.warnings, *([_STAND_IN] if uses_cudnn else [])]
    if len(placement.devices) < target.devices:
        warnings.append(_unsharded(target))
    plan = PlanRecord(
        target.name,
        tuple(place_of(device, target) for device in placement.devices),
        _usable_bytes(target),
        compiled.refused,
        {name: array.nbytes for name, array in held.items()} | dict(lowering.argument_bytes),
        compiled.cycles,
        (*lowering.unread, *(unread_record(name, x.aval, x.sharding) for name, x in held.items())),
        remat.policies,
        tuple(site.without_strings() for site in remat_sites),
    )
    programs = {"": lowering.program}
    record = Record(
        lowering.modules,
        versions(),
        tuple(warnings),
        programs=programs,
        counts=(counts,) if counts else (),
        in_call_order=True,
        plan=plan,
    )
    return encode_plan(f"jit_{called.name}", compiled.hlo_proto, record), remat_sites


def _fails_with_remat(remat: Remat) -> NnxprofError:
    return NnxprofError(
        f"The step cannot run with remat on {listed(list(remat.policies), 3)}. An array can leave "
        "a remat only in its result, so a module must not keep one elsewhere, as in a list of "
        "auxiliary losses. Return it, or choose that module's children instead."
    )


def _hidden_mesh(call: Callable[[], CallTarget], target: Target) -> Any:
    """One that only the function knows: its weights may be in its closure, or it may name one."""
    with suppress(Exception):  # The tracing that counts will raise it again.
        called = call()
        if mesh := mesh_among(called.inputs.arrays):
            return mesh
        if target.devices > 1:
            return mesh_inside(trace_target(called).closed_jaxpr.jaxpr)
    return None


class _Compiled(NamedTuple):
    hlo_proto: bytes
    refused: bool = False  # See `PlanRecord`.
    cycles: Mapping[str, int] = {}


def _compile(lowered: Any, options: dict[str, Any], name: str, target: Target) -> _Compiled:
    with dumping() as dump:
        try:
            executable = lowered.compile(options | dump.options)
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler has assigned the buffers by the time it finds that they do not fit.
            if "RESOURCE_EXHAUSTED" in str(error) and "hbm" in str(error).lower() and dump.files():
                return _Compiled(dump.hlo_proto(), refused=True)
            reason = str(error).strip().splitlines()[0][:600].rstrip(".")
            raise NnxprofError(
                f"XLA cannot compile {name} for {target.title}: {reason}. If a real device "
                "would compile it, the cause is a kernel that needs one. Plan without that, "
                "or in a new process if this one has compiled Pallas kernels for another GPU."
            ) from error
        return _Compiled(
            dump.hlo_proto(), cycles=_cycles(executable) if target.backend == "tpu" else {}
        )


def _options(uses_cudnn: bool) -> dict[str, Any]:
    """Without this one, XLA would ask the device to build cuDNN's kernels."""
    return {"xla_gpu_experimental_disable_binary_libraries": True} if uses_cudnn else {}


def _cycles(executable: jax.stages.Compiled) -> dict[str, int]:
    """They are added as the code is made, which is after the dump."""
    program = read_hlo(as_hlo_proto(private_jax.hlo_module_proto(executable)))
    ops = (op for op in program.walk() if op.opcode not in PLUMBING)
    return {op.name: cycles for op in ops if (cycles := estimated_cycles(op))}


def _usable_bytes(target: Target) -> int:
    text = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(
        "XLA_PYTHON_CLIENT_MEM_FRACTION"
    )
    with suppress(ValueError):  # JAX itself refuses a malformed one.
        if target.backend == "gpu" and text and 0 < float(text) <= 1:
            return int(target.memory_bytes * float(text))
    return default_usable_bytes(target)


def _unsharded(target: Target) -> Notice:
    return Notice(
        "unsharded",
        f"Nothing is sharded, so JAX would run this on one of the {target.devices:,} devices, and "
        "that is what was planned. Give the arguments a `jax.NamedSharding` over a mesh "
        f"of {target.devices:,}. For `nnxprof.plan`, a `jax.sharding.AbstractMesh` will do.",
    )
