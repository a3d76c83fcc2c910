"""Compiles a program for its optimised HLO and its buffer assignment."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax

from nnxprof.capture.internals import private_jax
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.by_module.memory.assignment import as_assigned_hlo
from nnxprof.processing.program.hlo.read import as_hlo_proto


class Compilation(NamedTuple):
    executable: jax.stages.Compiled
    backend: str  # "cpu", "gpu" or "tpu"
    hlo_proto: bytes  # With the buffer assignment.


def compile_with_buffers(lowered: jax.stages.Lowered) -> Compilation:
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
    """A GPU's or TPU's plugin never hands JAX the buffer assignment, but it does dump it."""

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
