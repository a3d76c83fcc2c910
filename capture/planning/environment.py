"""The variables that let the GPU and TPU compilers load on a machine with neither device.

This file imports no JAX. On a machine that has the device, it sets nothing.
"""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_WITHOUT_DEVICE = {
    "tpu": {
        "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu asks a cloud's metadata server where it is.
        "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        # It wants these three answers, which have no bearing on the slice that is planned.
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # Its lock guards chips, and here there are none.
    },
    "gpu": {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"},  # The check is for libraries that run code.
}
_DEVICE_FILES = {
    "tpu": ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*"),
    "gpu": ("/dev/nvidia[0-9]*", "/dev/dxg"),
}
_PACKAGES = {"tpu": ("libtpu",), "gpu": ("jax_cuda12_plugin", "jax_cuda13_plugin")}


def has_compiler(backend: str) -> bool:
    return any(map(find_spec, _PACKAGES[backend]))


def prepare_for_jax() -> None:
    """Unless it is told its platforms, JAX loads every installed compiler when it starts."""
    if not os.environ.get("JAX_PLATFORMS"):
        for backend in filter(has_compiler, _PACKAGES):
            os.environ.update(_missing(backend))


@contextmanager
def compiler_variables(backend: str) -> Iterator[None]:
    missing = _missing(backend)
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)


def _missing(backend: str) -> dict[str, str]:
    if any(map(glob.glob, _DEVICE_FILES[backend])):
        return {}
    return {name: x for name, x in _WITHOUT_DEVICE[backend].items() if name not in os.environ}
