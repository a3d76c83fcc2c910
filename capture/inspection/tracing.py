"""Traces a target once. Its gradient, StableHLO and HLO all come from that one jaxpr."""

import inspect
import keyword
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from nnxprof.capture.inspection.targets import CallTarget, arrays_in, opaque_results
from nnxprof.capture.internals import private_jax, releases
from nnxprof.capture.internals.features import flax_errors
from nnxprof.capture.jaxprs.describe import describe
from nnxprof.capture.jaxprs.primitives import shape_of
from nnxprof.capture.jaxprs.read import Argument, read_jaxpr
from nnxprof.capture.scopes import naming
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.by_module.memory.assignment import as_assigned_hlo
from nnxprof.processing.format.record import ModuleRecord, ProgramRecord
from nnxprof.processing.program.arguments import whole_argument
from nnxprof.processing.program.hlo.read import as_hlo_proto, read_hlo
from nnxprof.processing.program.model import Program
from nnxprof.processing.program.stablehlo import read_stablehlo


class Compilation(NamedTuple):
    executable: jax.stages.Compiled
    backend: str  # "cpu", "gpu" or "tpu"
    hlo_proto: bytes  # With the buffer assignment.


def compile_with_buffers(lowered: jax.stages.Lowered) -> Compilation:
    """Compiles a program for its optimised HLO and its buffer assignment."""
    platform = private_jax.platform_of(lowered)
    if platform == "cpu":
        executable = lowered.compile()
        buffers = getattr(executable.memory_analysis(), "serialized_buffer_assignment_proto", b"")
        module = as_hlo_proto(private_jax.hlo_module_proto(executable))
        return Compilation(executable, "cpu", module + as_assigned_hlo(buffers))
    backend = "tpu" if platform == "tpu" else "gpu"
    # This host may be the only one that inspects, and XLA would wait for the others' autotuning.
    alone = {"xla_gpu_shard_autotuning": False} if backend == "gpu" else {}
    try:
        return _from_dump(lowered, backend, alone)
    except jax.errors.JaxRuntimeError as error:
        if backend != "gpu" or "RESOURCE_EXHAUSTED" not in str(error):
            raise
        # Autotuning runs each matmul on real arrays, and one of those does not fit.
        return _from_dump(lowered, backend, {"xla_gpu_autotune_level": 0})


def _from_dump(lowered: jax.stages.Lowered, backend: str, options: dict[str, Any]) -> Compilation:
    with dumping() as dump:
        return Compilation(lowered.compile(options | dump.options), backend, dump.hlo_proto())


class Dump(NamedTuple):
    """XLA's dump folder, the only place where a GPU or TPU plugin gives the buffer assignment."""

    folder: str

    @property
    def options(self) -> dict[str, Any]:
        return {
            "xla_dump_to": self.folder,
            "xla_dump_hlo_as_proto": True,
            "xla_dump_hlo_module_re": "^jit_",
        }

    def files(self) -> list[Path]:
        return sorted(Path(self.folder).glob("*after_optimizations.hlo.pb"))

    def hlo_proto(self) -> bytes:
        if not (files := self.files()):
            raise NnxprofError(
                "The compiler dumped no program, so its memory and HLO are unknown. Remove any "
                "--xla_dump flags from XLA_FLAGS, and try again."
            )
        return files[0].read_bytes()


@contextmanager
def dumping() -> Iterator[Dump]:
    # An executable from the persistent cache would leave no dump.
    with tempfile.TemporaryDirectory() as folder, private_jax.without_storing_executables():
        yield Dump(folder)


class _Settings:
    """The settings that a `with` block around `inspect` may have made, kept for later work."""

    def __init__(self) -> None:
        self._x64 = jax.enable_x64.value
        self._mesh = None if private_jax.is_staging() else releases.mesh_in_force()
        self._abstract_mesh = jax.sharding.get_abstract_mesh()

    @contextmanager
    def restored(self) -> Iterator[None]:
        mesh = nullcontext() if self._mesh is None else jax.set_mesh(self._mesh)
        with jax.enable_x64(self._x64), mesh, jax.sharding.use_abstract_mesh(self._abstract_mesh):
            yield


@dataclass(frozen=True, eq=False)
class Traced:
    name: str
    is_model: bool  # Rather than a function.
    closed_jaxpr: Any
    arrays: list[Any]  # Abstract.
    arguments: list[Argument]  # One for each array. They are the HLO's last parameters.
    results: int  # How many of the outputs were returned. The others are changed state.
    modules: Mapping[str, ModuleRecord]
    warnings: tuple[Notice, ...]
    settings: _Settings
    donated: tuple[str, ...]  # See `CallTarget`.

    @cached_property
    def jaxpr(self) -> Program:
        return read_jaxpr(self.closed_jaxpr.jaxpr, self.name, self.arguments, self.results)

    def vjp(self) -> Program:
        """The forward and backward pass, for the weights and the floating-point inputs."""
        varying = [
            number
            for number, (array, argument) in enumerate(
                zip(self.arrays, self.arguments, strict=True)
            )
            if argument.role != "state" and shape_of(array).is_float
        ]

        def both_passes(*arrays: Any) -> Any:
            def forward(values: dict[int, Any]) -> list[Any]:
                given = (values.get(number, array) for number, array in enumerate(arrays))
                results = jaxpr_as_fun(self.closed_jaxpr)(*given)[: self.results]
                return [result for result in results if shape_of(result).is_float]

            results, backward = jax.vjp(forward, {number: arrays[number] for number in varying})
            return backward(results)

        with self.settings.restored():
            closed = jax.jit(both_passes).trace(*self.arrays).jaxpr
        return read_jaxpr(closed.jaxpr, self.name, self.arguments, len(varying))

    @cached_property
    def lowered(self) -> jax.stages.Lowered:
        def run(*arrays: Any) -> Any:
            return jaxpr_as_fun(self.closed_jaxpr)(*arrays)

        named = _named(run, self.name, self.arguments)
        with self.settings.restored():
            jitted = jax.jit(named, keep_unused=True, donate_argnums=self._donated())
            return jitted.lower(*self.arrays)

    @cached_property
    def stablehlo(self) -> Program:
        return read_stablehlo(self.lowered.as_text(debug_info=True))

    @cached_property
    def compiled(self) -> Compilation:
        # The persistent cache must not answer with an executable that has no names.
        with naming():
            return compile_with_buffers(self.lowered)

    @cached_property
    def hlo(self) -> Program:
        return read_hlo(self.compiled.hlo_proto)

    @cached_property
    def described(self) -> ProgramRecord:
        """The program's record, with the names that the HLO gives the arguments."""
        names = _parameter_names(self.arguments)
        return describe(private_jax.Lowered(self.closed_jaxpr.jaxpr, names), self.modules)

    def text(self, level: str) -> str:
        """The whole program, as JAX prints it."""
        if level == "jaxpr":
            return str(self.closed_jaxpr.pretty_print(name_stack=True, use_color=False))
        return str((self.lowered if level == "stablehlo" else self.compiled.executable).as_text())

    def _donated(self) -> tuple[int, ...]:
        """The arguments to donate. JAX ignores a jit's own donation inside another jit."""
        jaxpr = self.closed_jaxpr.jaxpr
        donated = {
            id(atom)
            for eqn in jaxpr.eqns
            for atom, gone in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
            if gone
        }
        return tuple(
            number
            for number, (atom, argument) in enumerate(
                zip(jaxpr.invars, self.arguments, strict=True)
            )
            if id(atom) in donated or whole_argument(argument.name) in self.donated
        )


def _parameter_names(arguments: list[Argument]) -> list[str]:
    names: dict[str, None] = {}
    for number, argument in enumerate(arguments):
        word = "_".join(re.findall(r"[A-Za-z0-9]+", argument.name))
        usable = word.isidentifier() and not keyword.iskeyword(word) and word not in names
        names[word if usable else f"_{number}"] = None
    return list(names)


def _named(function: Any, name: str, arguments: list[Argument]) -> Callable[..., Any]:
    """Gives `function` the names that the IR and JAX's errors will use."""
    function.__name__ = name
    function.__signature__ = inspect.Signature(
        [
            inspect.Parameter(x, inspect.Parameter.POSITIONAL_ONLY)
            for x in _parameter_names(arguments)
        ]
    )
    return function  # type: ignore[no-any-return]


def trace_target(target: CallTarget) -> Traced:
    warnings = list(target.inputs.warnings)

    def flat(*arrays: Any) -> Any:
        result, changed = target.call(arrays)
        warnings.extend(opaque_results(result))
        return [leaf for leaf in arrays_in(result) if isinstance(leaf, jax.Array)], changed

    try:
        with naming() as notes:
            traced = jax.jit(_named(flat, target.name, target.inputs.arguments)).trace(
                *target.inputs.arrays
            )
    except flax_errors.TraceContextError as error:
        raise NnxprofError(
            f"{target.name} changes the state of an NNX object that is not among its arguments. "
            "Pass the object in, as in `inspect(lambda model, x: ..., model, x)`, so that a copy "
            "of it can be traced."
        ) from error
    inputs, results = target.inputs, len(traced.out_info[0])
    return Traced(
        target.name,
        inputs.has_model,
        traced.jaxpr,
        inputs.arrays,
        inputs.arguments,
        results,
        notes.modules(),
        (*notes.take_warnings(), *warnings),
        _Settings(),
        target.donated,
    )
