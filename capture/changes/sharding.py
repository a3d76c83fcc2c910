"""`shard-weights` and `pin-activations`, which shard arrays over the batch's mesh axes."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax

from nnxprof.capture.changes.change import Change, Planned, defined, on_this_thread
from nnxprof.capture.changes.source import Site, with_keywords, wrapped
from nnxprof.capture.inspection.targets import CallTarget
from nnxprof.capture.internals import private_aot, private_jax
from nnxprof.capture.internals.hooks import Hook, wherever_imported
from nnxprof.capture.naming.changing import Invocation, Proceed
from nnxprof.capture.naming.framework import is_float_array, weights_of
from nnxprof.capture.naming.stack import thread_state
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.program.arguments import whole_argument

_SPLIT = """\
def split_sharding(shape, spec=()):
    spec = [*spec, *[None] * len(shape)][: len(shape)]
    free = [n for n, size in enumerate(shape) if spec[n] is None and size % {devices} == 0]
    if free and {first} not in jax.tree.leaves(spec):
        spec[max(free, key=lambda n: shape[n])] = {axes}
    return jax.NamedSharding(jax.sharding.get_mesh(), jax.P(*spec))"""
_PUT = """\
def split(x):
    if getattr(x, "size", 0) < {least}:
        return x
    sharding = split_sharding(x.shape, getattr(x.sharding, "spec", ()))
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(sharding=sharding)
    return jax.device_put(x, sharding)"""
_PIN = """\
def pin_to_batch(x):
    if not isinstance(x, jax.core.Tracer):  # Outside jit, as in Linen's `init`.
        return x
    return jax.lax.with_sharding_constraint(x, jax.P({spec}))"""
_MAPS = ("vmap", "filter_vmap")
_SLOW_UPDATE = 0.1  # A fraction of the modules' time.
_LEAST_SPLIT = 1 << 16  # Elements.
_WITH_THE_MESH = "It needs your mesh in force, as by `jax.set_mesh(mesh)`"


@dataclass(eq=False)
class _OverTheBatch(Change):
    axes: tuple[str, ...]

    @classmethod
    def ways(cls, plan: Planned) -> Iterator[Self]:
        program = plan.record.programs[""]
        if math.prod(program.mesh.get(axis, 1) for axis in program.batch_axes) > 1:
            yield cls(program.batch_axes)
        elif math.prod(program.mesh.values()) > 1:
            raise NnxprofError(
                "It needs a batch that is split over automatic axes. `jax.make_mesh` makes "
                "explicit ones, so if your code allows, give it "
                "`axis_types=(jax.sharding.AxisType.Auto,) * len(names)`, and tune again."
            )

    @property
    def _devices(self) -> int:
        return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in self.axes)

    @property
    def _as_code(self) -> str:
        return repr(self.axes if self.axes[1:] else self.axes[0]).replace("'", '"')


@dataclass(eq=False)
class ShardWeights(_OverTheBatch):
    code = "shard-weights"
    answers = ("replicated-weights", "slow-optimizer")
    if_unused = "The step has no large array that could still be split over a batch's mesh axes."

    @classmethod
    def is_worth_trying(cls, plan: Planned) -> bool:
        """Sharding also helps a slow optimizer, as each device updates only its own shard."""
        is_sharded = any(any(x.axes or ()) for x in plan.record.programs[""].weights)
        is_slow = plan.share_of("optimizer") > _SLOW_UPDATE and not is_sharded
        return is_slow or plan.lacks_memory or super().is_worth_trying(plan)

    @classmethod
    def leads_to(cls, before: Planned, after: Planned) -> tuple[str, ...]:
        return ("pin-activations",)

    def summary(self) -> str:
        axes = " and ".join(self.axes)
        return f"Split the weights and their optimizer state over {axes}. {_WITH_THE_MESH}"

    def on_step(self, step: CallTarget) -> CallTarget:
        self._step = step
        self._code = _SPLIT.format(
            devices=self._devices, first=json.dumps(self.axes[0]), axes=self._as_code
        )
        return step

    def hooks(self) -> list[Hook]:
        return [private_aot.resharding_hook(on_this_thread, self._sharding_for)]

    def _sharding_for(self, aval: Any, old: Any) -> Any:
        if thread_state.stages or aval.size < _LEAST_SPLIT or private_aot.offloaded_to(old):
            return None
        spec = getattr(old, "spec", ())
        new = defined(self._code)(aval.shape, spec)
        if jax.tree.leaves(tuple(new.spec)) == jax.tree.leaves(tuple(spec)):
            return None
        inputs = self._step.inputs
        pairs = zip(inputs.arrays, inputs.arguments, strict=True)
        for name in {whole_argument(x.name) for array, x in pairs if array.shape == aval.shape}:
            self._note(name)
        return new

    def _note(self, name: str) -> None:
        self.note_mapping(self._step, name, "split", [self._code, _PUT.format(least=_LEAST_SPLIT)])
        if private_aot.states_shardings(self._step.function):
            words = (
                f"in the jit's `in_shardings` and `out_shardings`, give `{name}` its new ones, "
                f"`jax.tree.map(lambda x: x.sharding, {name})`, or `None`"
            )
            self.note(self.sources.of_function(self._step.function)[0], words, [])


@dataclass(eq=False)
class PinActivations(_OverTheBatch):
    """Constrains the sharding of each result of a module with a matrix, in the user's code."""

    code = "pin-activations"
    answers = ("unpinned-activations",)
    if_unused = "The step's own code calls no module that returns one array of a sharded batch."

    _batch: int | None = field(default=0, init=False)  # None under a `vmap` over the batch.
    _is_mapped: bool = field(default=False, init=False)  # Inside a `vmap` that we changed.
    _pins: int = field(default=0, init=False)

    def summary(self) -> str:
        return f"Hold the layers' results to the batch's sharding. {_WITH_THE_MESH}"

    def on_step(self, step: CallTarget) -> CallTarget:
        pairs = zip(step.inputs.arrays, step.inputs.arguments, strict=True)
        self._sizes = {size for array, x in pairs if x.role == "input" for size in array.shape[:2]}
        return step

    def hooks(self) -> list[Hook]:
        return wherever_imported(jax, "vmap", on_this_thread(self._vmap))

    def _vmap(self, vmap: Any, function: Any, *args: Any, **options: Any) -> Any:
        """Gives a `vmap` over the batch `spmd_axis_name`, the only way to pin its mapped axis."""
        as_written = vmap(function, *args, **options)

        @functools.wraps(as_written)
        def mapped(*given: Any, **named: Any) -> Any:
            framework = thread_state.calls[-1].framework if thread_state.calls else None
            if framework and framework.is_module(type(function)):  # As Equinox's layers are called.
                weights = weights_of(framework, function)
                return self._pinned(as_written(*given, **named), self.sources.here(), weights)
            sizes = {x.shape[0] for x in jax.tree.leaves(given) if getattr(x, "ndim", 0)}
            is_over_batch = any(x % self._devices == 0 for x in sizes & self._sizes)
            is_outermost = not thread_state.calls and not self._is_mapped
            if not is_over_batch or not is_outermost or options.get("spmd_axis_name"):
                return as_written(*given, **named)
            site, pins, self._is_mapped = self.sources.here(), self._pins, True
            try:
                result = vmap(function, *args, **options | {"spmd_axis_name": self.axes})(
                    *given, **named
                )
            finally:
                self._is_mapped = False
            if self._pins > pins:
                words = f"give the `vmap` over the batch `spmd_axis_name={self._as_code}`"
                patch = functools.partial(with_keywords, spmd_axis_name=self._as_code)
                self.note(site, words, site.makers(_MAPS)[:1], patch)
            return result

        return mapped

    def on_call(self, called: Invocation, proceed: Proceed, args: Any, kwargs: Any) -> Any:
        call, site = called.call, self.sources.here()
        if not thread_state.calls:
            arrays = [x for x in jax.tree.leaves((args, kwargs)) if getattr(x, "ndim", 0)]
            is_mapped = any(private_jax.unbatched_shape(x) != x.shape for x in arrays)
            self._batch = None if is_mapped else arrays[0].shape[0] if arrays else 0
        result = proceed(args, kwargs)
        if call.node.parent is None:
            return result
        return self._pinned(result, site, weights_of(called.framework, call.module), called.path)

    def _pinned(self, result: Any, site: Site, weights: Sequence[Any], path: str = "") -> Any:
        if site.is_direct and not self._has_batch(result):
            self.note(site, "", [site.node], path=path)
        elif site.is_direct and any(x.ndim > 1 for x in weights):
            code = _PIN.format(spec=self._spec())
            words = "put `pin_to_batch(...)` around the module's call"
            patch = functools.partial(wrapped, template="pin_to_batch({})")
            self.note(site, words, [site.node], patch, definitions=[code], path=path)
            result, self._pins = defined(code)(result), self._pins + 1
        return result

    def _has_batch(self, result: Any) -> bool:
        if not is_float_array(result) or self._batch is None:
            return is_float_array(result)
        return result.shape[:1] == (self._batch,) and self._batch % self._devices == 0

    def _spec(self) -> str:
        """The arguments of `jax.P`. They are empty under `vmap`, which hides the batch axis."""
        has_other_axes: bool = jax.sharding.get_abstract_mesh().size > self._devices
        if self._batch is None:
            return ""
        return self._as_code + ", *[jax.P.UNCONSTRAINED] * (x.ndim - 1)" * has_other_axes
