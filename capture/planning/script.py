"""Finds a script's training step before it is compiled, and what else the script holds."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from traceback import walk_stack
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from nnxprof.capture import first_line, package_of, say
from nnxprof.capture.inspection.targets import as_target
from nnxprof.capture.internals import private_aot, private_compiling, private_flax, private_jax
from nnxprof.capture.internals.hooks import Hook, Patches, around_user_code
from nnxprof.capture.internals.private_compiling import JitCall
from nnxprof.capture.jaxprs.describe import describe, trains
from nnxprof.capture.planning.plan import Request
from nnxprof.capture.planning.target_answers import has_script_asked, set_up_as_if_on
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.text import listed, printable
from nnxprof.processing.base.units import count
from nnxprof.processing.hardware.targets import Target

_UNNAMED = "unnamed"  # An array in no variable, such as a queue's.
_NOTABLE_BYTES = 1 << 20
_TABLES = {"flax.linen.summary", "flax.nnx.summary"}  # `tabulate` lowers gradients to count FLOPs.
_LEAST_FLOPS = 1e8  # Calls of a function with fewer FLOPs are not counted.
_CORE_FLOPS_PER_S = 5e10
_NOTABLE_S, _LONGEST_S = 1, 180  # Each is a total over the calls of one function.
_LIBRARIES = ("equinox", "flax", "jax", "nnxprof")


class Step(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    held: dict[str, jax.Array]  # The script's other arrays on the first device, by name.
    source: str  # "step at /src/train.py:12"


_End = Callable[[Callable[[], Step]], NoReturn]


def watch_for_step(target: Target, name: str | None, end: _End, seen: list[str]) -> None:
    """At the script's step, calls `end` with a function that returns the step or raises.

    The step is the jitted function of that name, or else the first with a gradient. `end` runs
    inside the script's call, where the script's mesh and other settings are in force. `seen` gets
    the names of the script's other jitted functions.
    """
    try:
        private_aot.require_features()
    except NnxprofError as error:
        end(functools.partial(_raise, error))
    set_up_as_if_on(target)
    Patches().install(_StepCatcher(name, end, seen).hooks())


def request_for(step: Step, target: Target, counts: Mapping[str, int]) -> Request:
    function, args, kwargs, held, _ = step
    warnings = [*_about_held(held), *_about_hosts(target)]
    return Request(
        lambda: as_target(function, args, kwargs, None, None),
        (args, kwargs),
        target,
        counts,
        held,
        tuple(Notice("script", text) for text in warnings),
    )


def _about_held(held: Mapping[str, jax.Array]) -> Iterator[str]:
    sizes: Counter[str] = Counter()
    for name, array in held.items():
        sizes[re.split(r"[.\[]", name)[0]] += array.addressable_data(0).nbytes
    notable = [
        f"{size / 2**20:,.0f} MiB in {'no variable' if name == _UNNAMED else f'`{name}`'}"
        for name, size in sizes.most_common()
        if size >= _NOTABLE_BYTES
    ]
    if notable:
        yield (
            f"Beside the step's arguments, the script holds {listed(notable, 3)} on a device. "
            "That memory is counted. Any other function that works on it, such as a separate "
            "update, is in neither the time nor the memory."
        )


def _about_hosts(target: Target) -> Iterator[str]:
    if target.devices > target.devices_per_host and has_script_asked("process_count"):
        yield (
            f"The script was told that it is one process with all {target.devices:,} devices, "
            f"where the run has {target.devices // target.devices_per_host:,} processes. If it "
            "multiplies a batch by `jax.process_count()`, the planned batch is too small."
        )


class _StepCatcher:
    def __init__(self, name: str | None, end: _End, seen: list[str]) -> None:
        self._name, self._end, self._has_ended, self._seen = name, end, False, seen
        self._flops: dict[str, float] = {}  # Per call, for each function that runs on the CPU.
        self._spent_s = defaultdict[str, float](float)  # Estimated from the FLOPs.
        self._gradients = 0  # How many have been traced.
        self._traced: JitCall | None = None  # The last `.trace(...)`, which is lowered later.

    def hooks(self) -> list[Hook]:
        return [
            private_aot.gradient_hook(self._on_gradient),
            private_jax.lowering_hook(self._on_lowering),
            *private_aot.stage_hooks(self._around_tracing, self._around_lowering),
            private_aot.staying_alone_hook(),
            private_aot.slow_calls_hook(lambda: bool(self._flops)),
        ]

    def _finish(self, find_step: Callable[[], Step]) -> None:
        if not self._has_ended:  # Planning the step triggers these hooks too.
            self._has_ended = True
            with jax.core.eval_context():
                self._end(find_step)

    def _on_gradient(self) -> None:
        callers = _calling_modules()
        if callers & _TABLES:
            return
        self._gradients += 1
        # A model may differentiate inside itself, and so while Linen initialises it.
        if not (self._name or private_jax.is_staging() or "flax.linen.module" in callers):
            self._finish(_refuse_without_jit)

    def _on_lowering(self, lowered: private_jax.Lowered) -> tuple[Sequence[str], str]:
        name = lowered.jaxpr.debug_info.func_name
        if self._has_ended or _calling_modules() & _TABLES:
            return lowered.names, ""
        call = private_compiling.jit_call(name)
        program = functools.cache(lambda: describe(lowered._replace(shardings=()), {}))
        if self._may_be_step(name, 0) and (self._name or trains(program())):
            self._finish(functools.partial(_step_of, call or self._traced))
        elif call and not call.is_jaxs and not call.is_one_op:
            self._seen.append(name)
            flops = sum(x for phases in program().flops.values() for x in phases.values())
            if flops > _LEAST_FLOPS and not call.is_ahead_of_time:
                self._flops[name] = flops
                self._count_call(name)
        return lowered.names, ""

    def _count_call(self, name: str) -> None:
        """Warns of slow calls, or refuses them, as a GPU's seconds can be hours on the CPU."""
        before, flops = self._spent_s[name], self._flops[name]
        self._spent_s[name] += flops / (_CORE_FLOPS_PER_S * (os.cpu_count() or 1))
        running = f"{name} on the CPU, with {count(flops)} FLOPs a call"
        way_past = (
            "To get past it, turn it off with the script's own options, or skip that call. To plan "
            f"it in place of the step, give `--function {name}`."
        )
        if self._spent_s[name] > _LONGEST_S:
            message = f"Before its step the script runs {running}, which takes too long. {way_past}"
            self._finish(functools.partial(_raise, NnxprofError(message)))
        elif before <= _NOTABLE_S < self._spent_s[name]:
            say(printable(f"before its step, the script is running {running}. {way_past}"))

    def _may_be_step(self, name: str, gradients_before: int) -> bool:
        return name == self._name if self._name else self._gradients > gradients_before

    @around_user_code
    def _around_tracing(self, name: str) -> Iterator[None]:
        """Plans the step even if tracing it fails here, as it may need the target's devices."""
        gradients, is_outermost = self._gradients, not private_jax.is_staging()
        if is_outermost and name in self._flops and not self._has_ended:
            self._count_call(name)
        try:
            yield
        except Exception:
            call = private_compiling.jit_call(name, ("cache_miss", "jit_trace"))
            if is_outermost and self._may_be_step(name, gradients) and call:
                self._finish(functools.partial(_step_of, call))
            raise
        if is_outermost and self._may_be_step(name, gradients):
            self._traced = private_compiling.jit_call(name, ["jit_trace"])

    @around_user_code
    def _around_lowering(self, name: str) -> Iterator[None]:
        """Halts if lowering fails. The run would not, so the script must not save on the error."""
        try:
            yield
        except Exception as error:
            self._finish(functools.partial(_refuse_on_cpu, name, error))
            raise


def _calling_modules() -> set[str]:
    return {str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(None)}


def _raise(error: Exception) -> NoReturn:
    raise error


def _refuse_without_jit() -> NoReturn:
    raise NnxprofError(
        "The script takes a gradient, but not in a call or a `.lower(...)` of a jitted function, "
        "so it was stopped there. Jit the whole step, or give it to `nnxprof.plan`."
    )


def _refuse_on_cpu(name: str, error: Exception) -> NoReturn:
    raise NnxprofError(
        f"Before its step the script calls {name}, which cannot be compiled for the CPU: "
        f"{first_line(error)}. If it initialises the model, jit that, so that the unused result "
        "is dropped. Otherwise skip the call, or give the step to `nnxprof.plan`."
    )


def _step_of(call: JitCall | None) -> Step:
    passed = jax.tree.leaves((call.args, call.kwargs)) if call else []
    is_transformed = any(isinstance(x, jax.core.Tracer) for x in passed)
    if call is None or call.is_one_op or is_transformed or _is_in_shard_map():
        _refuse_without_jit()
    held = _held_beside(passed)
    if call.is_jaxs:  # `pmap` makes a mesh of its own, and moves its arguments onto that.
        call = call._replace(args=jax.tree.map(_without_sharding, call.args))
    function, call = private_flax.users_jit(call), private_flax.as_the_user_called(call)
    jit: Any = call.variables_of_caller("equinox._jit").get("jit_wrapper")
    if private_flax.is_filter_jit(jit):
        code = jit.__wrapped__.__code__
        source = f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"
        function, call = jit, private_compiling.before_filtering(call)._replace(source=source)
    return Step(function, call.args, call.kwargs, held, call.source)


def _is_in_shard_map() -> bool:
    """Outside jit, `shard_map` jits each op that it meets, and none of those is the whole step."""
    return "jax._src.shard_map" in _calling_modules()


def _without_sharding(array: Any) -> Any:
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)  # type: ignore[no-untyped-call]


def _held_beside(passed: Sequence[Any]) -> dict[str, jax.Array]:
    """The device's arrays that are not in `passed`, such as a separate update's state."""
    device, names = jax.devices()[0], _names_in_the_script()

    def buffer_of(array: Any) -> int | None:
        is_plain = isinstance(array, jax.Array) and isinstance(array.dtype, np.dtype)  # No key.
        shards = array.addressable_shards if is_plain and not array.is_deleted() else ()
        on_device = (x.data for x in shards if x.device == device)
        return next((x.unsafe_buffer_pointer() for x in on_device), None)

    seen = {None, *map(buffer_of, passed)}
    held: dict[str, jax.Array] = {}
    # An array shares its buffer with its shards, so those with a name and the larger come first.
    for array in sorted(device.client.live_arrays(), key=lambda x: (id(x) not in names, -x.size)):
        is_offloaded = private_aot.offloaded_to(array.sharding)
        if not is_offloaded and (buffer := buffer_of(array)) not in seen:
            seen.add(buffer)
            held[names.get(id(array), f"{_UNNAMED}[{len(held)}]")] = array
    return held


def _names_in_the_script() -> dict[int, str]:
    """The names, by id, of the arrays in the variables of the step's callers."""
    names: dict[int, str] = {}
    for frame, _ in walk_stack(None):
        if package_of(frame) in _LIBRARIES:
            continue
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        for variable, value in (frame.f_globals | attributes | dict(frame.f_locals)).items():
            with suppress(Exception):  # Not every value can be flattened.
                for path, leaf in jax.tree.leaves_with_path(value):
                    if issubclass(type(leaf), jax.Array):
                        names.setdefault(id(leaf), variable + jax.tree_util.keystr(path))
    return names
