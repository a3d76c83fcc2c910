"""Traces and compiles a call for the target, and gives the file that holds the plan."""

import functools
import hashlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from nnxprof.capture.changes.change import Change, Planned, Tracing
from nnxprof.capture.changes.remat import Remat
from nnxprof.capture.inspection.targets import CallTarget
from nnxprof.capture.inspection.tracing import dumping, trace_target
from nnxprof.capture.internals import private_aot, private_jax
from nnxprof.capture.internals.hooks import installed
from nnxprof.capture.jaxprs.describe import describe
from nnxprof.capture.jaxprs.primitives import shape_of
from nnxprof.capture.planning.devices import (
    Placement,
    compiling_devices,
    mesh_among,
    mesh_inside,
    place_of,
    target_devices,
)
from nnxprof.capture.planning.pool import Pool, pool_on
from nnxprof.capture.planning.target_answers import as_if_on
from nnxprof.capture.recording.folders import ScratchFolder
from nnxprof.capture.recording.session import versions
from nnxprof.capture.scopes import naming
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.text import listed
from nnxprof.processing.format.record import (
    PLAN_FILE_NAME,
    ModuleRecord,
    PlanRecord,
    ProgramRecord,
    Record,
    UnreadRecord,
    encode_plan,
)
from nnxprof.processing.hardware.targets import Target
from nnxprof.processing.loading.capture import Capture, open_capture
from nnxprof.processing.planning.schedule import estimated_cycles
from nnxprof.processing.program.hlo.read import as_hlo_proto, read_hlo
from nnxprof.processing.program.opcodes import PLUMBING

_STAND_IN = Notice(
    "stand-in",
    "cuDNN builds its attention kernels on the device, so each is an opaque op here, with the same "
    "operands, results, residuals and FLOPs. Its workspace is taken to be one float32 copy of the "
    "queries, in the backward pass.",
)
# XLA would ask the device to build cuDNN's attention, so the kernel gets a name that XLA does not
# know. The two names are equally long, so that they can be exchanged in the program's bytes.
_ATTENTION, _DISGUISED = "__cudnn$fmha", "nnxprof$fmha"
_SKIP_UNKNOWN_CALLS = {"xla_gpu_mock_custom_calls": True}
_search: ContextVar[str | None] = ContextVar("search", default=None)


class Request(NamedTuple):
    """A call to plan."""

    call: Callable[[], CallTarget]  # Makes the target to trace from the values in `given`.
    given: Any
    target: Target
    counts: Mapping[str, int]  # The size of one step: {"tokens": 65536}.
    held: Mapping[str, jax.Array] = {}  # Other arrays that are on the devices, by name.
    warnings: tuple[Notice, ...] = ()


def compile_plan(
    request: Request,
    changes: Sequence[Change],
    on_stage: Callable[[str], None],
    before_compiling: Callable[[], None],
) -> Planned:
    call, given, target, counts, held, known_warnings = request
    tracing = Tracing(changes)
    remat = next((x for x in tracing.changes if isinstance(x, Remat)), Remat({}))
    target_devices(target)  # Reports a missing compiler before any other error.
    pool = pool_on(target)
    disguise = private_aot.attention_names_hook(lambda name: name.replace(_ATTENTION, _DISGUISED))
    with as_if_on(target) as asked, installed([disguise]):
        on_stage("Tracing")
        placement = Placement(mesh_among(given) or _hidden_mesh(call, target), target)
        with placement.in_force():
            called = call()
            try:
                with tracing.in_force():
                    lowering = lower(tracing.on_step(called), placement)
            except Exception as error:
                if not remat.policies or changes[-1].code != "remat":
                    raise
                lower(call(), placement)  # It raises if the fault is the step's own.
                raise _fails_with_remat(remat) from error
            made = tracing.finish()
            before_compiling()
            on_stage(f"Compiling {called.name}")
            uses_cudnn = private_aot.CUDNN_QUERY in asked
            options = _SKIP_UNKNOWN_CALLS if uses_cudnn else {}
            compiled = reused(
                lowering.lowered,
                (target.name, pool, options, [device.id for device in placement.devices]),
                lambda: _compile(lowering.lowered, options, called.name, target, pool),
            )
    warnings = [*known_warnings, *lowering.warnings, *([_STAND_IN] if uses_cudnn else [])]
    if len(placement.devices) < target.devices:
        warnings.append(_unsharded(target))
    plan = PlanRecord(
        target.name,
        tuple(place_of(device, target) for device in placement.devices),
        pool.usable_bytes,
        compiled.refused,
        {name: array.nbytes for name, array in held.items()} | dict(lowering.argument_bytes),
        compiled.cycles,
        (*lowering.unread, *(unread_record(name, x.aval, x.sharding) for name, x in held.items())),
        remat.policies,
        remat.sites,
        usable_set_by=pool.set_by,
        changes=made,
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
    hlo_proto = compiled.hlo_proto.replace(_DISGUISED.encode(), _ATTENTION.encode())
    return opened(f"jit_{called.name}", hlo_proto, record, changes)


def opened(name: str, hlo_proto: bytes, record: Record, changes: Sequence[Change]) -> Planned:
    """Opens a plan. Its edits keep the user's strings, which the plan's file leaves out."""
    assert record.plan
    stored = record.replace(plan=record.plan.without_strings())
    capture = read_plan(encode_plan(name, hlo_proto, stored))
    assert capture.profile.plan
    edits = {"remat_sites": record.plan.remat_edits, "changes": record.plan.changes}
    profile = replace(capture.profile, plan=capture.profile.plan.replace(**edits))
    whole = replace(capture, profile=profile)
    weakref.finalize(whole, id, capture)
    return Planned(whole, record, name, hlo_proto, tuple(changes))


def read_plan(data: bytes) -> Capture:
    # Read back as any capture is, so that a saved plan's figures cannot differ from this one's.
    scratch = ScratchFolder()
    file = Path(scratch.path, "plan", PLAN_FILE_NAME)
    file.parent.mkdir()
    file.write_bytes(data)
    capture = open_capture(file, use_disk_cache=False)
    weakref.finalize(capture, id, scratch)  # This keeps the folder for as long as the capture.
    return capture


def _fails_with_remat(remat: Remat) -> NnxprofError:
    return NnxprofError(
        f"The step cannot run with remat on {listed(list(remat.policies), 3)}. An array can leave "
        "a remat only in its result, so a module must not keep one elsewhere, as in a list of "
        "auxiliary losses. Return it, or choose that module's children instead."
    )


def _hidden_mesh(call: Callable[[], CallTarget], target: Target) -> Any:
    """Finds a mesh that is not among the arguments: in the step's closure, or in its code."""
    with suppress(Exception):  # The real tracing will raise the error again.
        called = call()
        if mesh := mesh_among(called.inputs.arrays):
            return mesh
        if target.devices > 1:
            return mesh_inside(trace_target(called).closed_jaxpr.jaxpr)
    return None


_TRITON = "xla_gpu_enable_triton_gemm"


class _Compiled(NamedTuple):
    hlo_proto: bytes
    refused: bool = False  # See `PlanRecord`.
    cycles: Mapping[str, int] = {}


def _compile(
    lowered: Any, options: dict[str, Any], name: str, target: Target, pool: Pool
) -> _Compiled:
    as_in_a_run = private_aot.compiling_hook(compiling_devices(target), pool.limit_bytes)
    with dumping() as dump, installed([as_in_a_run] if target.gpu else []):
        try:
            executable = lowered.compile(options | dump.options)
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler has assigned the buffers by the time it finds that they do not fit.
            if "RESOURCE_EXHAUSTED" in str(error) and "hbm" in str(error).lower() and dump.files():
                return _Compiled(dump.hlo_proto(), refused=True)
            # So has JAX 0.10's GPU compiler, by the time it fails to load CUB's kernels.
            if "Error loading CUDA libraries" in str(error) and dump.files():
                return _Compiled(dump.hlo_proto())
            # A run's autotuner would pass over such a kernel, and take cuBLAS's.
            if "Couldn't find output tile sizes" in str(error) and _TRITON not in options:
                return _compile(lowered, options | {_TRITON: False}, name, target, pool)
            lines = str(error).strip().splitlines()  # A partitioner's error is Python's own.
            reason = lines[-1 if "Traceback" in lines[0] else 0][:600].rstrip(".")
            raise NnxprofError(
                f"XLA cannot compile {name} for {target.title}: {reason}. If a real device "
                "would compile it, the cause is a kernel that needs one. Plan without that, "
                "or in a new process if this one has compiled Pallas kernels for another GPU."
            ) from error
        return _Compiled(
            dump.hlo_proto(), cycles=_cycles(executable) if target.backend == "tpu" else {}
        )


def _cycles(executable: jax.stages.Compiled) -> dict[str, int]:
    """Each op's estimated cycles. The dump lacks them, as they are added during code generation."""
    program = read_hlo(as_hlo_proto(private_jax.hlo_module_proto(executable)))
    ops = (op for op in program.walk() if op.opcode not in PLUMBING)
    return {op.name: cycles for op in ops if (cycles := estimated_cycles(op))}


def _unsharded(target: Target) -> Notice:
    return Notice(
        "unsharded",
        f"Nothing is sharded, so JAX would run this on one of the {target.devices:,} devices, and "
        "that is what was planned. Give the arguments a `jax.NamedSharding` over a mesh "
        f"of {target.devices:,}. For `nnxprof.plan`, a `jax.sharding.AbstractMesh` will do.",
    )


class Lowering(NamedTuple):
    lowered: Any
    modules: Mapping[str, ModuleRecord]
    warnings: Sequence[Notice]
    program: ProgramRecord
    argument_bytes: Mapping[str, int]  # See `PlanRecord`.
    unread: Sequence[UnreadRecord] = ()


def lower(called: CallTarget, placement: Placement) -> Lowering:
    """Lowers a call for the target's devices, as it would be lowered in a run."""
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
    """Lowers the user's own jit. Inside another it would lose its options and get other buffers."""
    seen: list[private_jax.Lowered] = []
    watch = functools.partial(_watch, seen)
    args, kwargs, _ = called.inputs.rebuild(called.inputs.arrays)
    calls: list[list[private_aot.Given]] = []
    hooks = [private_jax.lowering_hook(watch), private_aot.arguments_hook(calls.append)]
    with naming() as registry, installed([*hooks, private_aot.refusing_leaks_hook()]):
        lowered = called.function.lower(*args, **kwargs)  # type: ignore[attr-defined]
    modules, warnings = registry.modules(), registry.take_warnings()
    unread = tuple(_unread(calls[-1], seen[-1].names if seen else ()))
    if not seen:  # It uses none of its arguments.
        return Lowering(lowered, modules, warnings, ProgramRecord(devices, {}, (), {}), {}, unread)
    step = seen[-1]._replace(devices=devices)
    program = describe(step, modules)
    return Lowering(lowered, modules, warnings, program, _sizes(step.jaxpr, step.names), unread)


def _watch(seen: list[private_jax.Lowered], lowered: private_jax.Lowered) -> tuple[Any, str]:
    seen.append(lowered)
    return lowered.names, ""


def _unread(arguments: Sequence[private_aot.Given], read: Sequence[str]) -> Iterator[UnreadRecord]:
    """Yields the unused arguments, which JAX drops but the caller still holds on the device."""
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
    calls: list[private_jax.Lowered] = []
    with installed([private_jax.lowering_hook(functools.partial(_watch, calls))]):
        lowered = traced.lowered
    shardings = calls[-1].shardings if calls else ()  # A change may have replaced some.
    roles = [argument.role for argument in traced.arguments]
    program = describe(private_jax.Lowered(jaxpr, names, shardings, devices), traced.modules, roles)
    return Lowering(lowered, traced.modules, traced.warnings, program, _sizes(jaxpr, names))


def _sizes(jaxpr: Any, names: Sequence[str]) -> dict[str, int]:
    return {name: shape_of(x.aval).bytes for name, x in zip(names, jaxpr.invars, strict=True)}


@functools.lru_cache(maxsize=1)  # A worker keeps the programs of its latest search alone.
def _programs(search: str) -> dict[bytes, _Compiled]:
    return {}


@contextmanager
def within_search(search: str) -> Iterator[None]:
    """Within one search, equal programs are compiled once in each process."""
    token = _search.set(search)
    try:
        yield
    finally:
        _search.reset(token)


def forget_programs() -> None:
    _programs.cache_clear()


def reused(lowered: Any, settings: object, compile: Callable[[], _Compiled]) -> _Compiled:
    """Compiles, or reuses this search's equal program. `settings` has the other inputs."""
    if (search := _search.get()) is None:
        return compile()
    options = private_aot.compiler_options(lowered), jax.config.values
    text = lowered.as_text(debug_info=True) + ascii((settings, options))
    programs, key = _programs(search), hashlib.sha256(text.encode()).digest()
    if key not in programs:
        programs[key] = compile()
    return programs[key]
