"""The variables that let the GPU and TPU compilers load on a machine with neither device.

They are set only while a compiler loads. A child job, as under `sbatch`, inherits the environment,
and may run on a real device. On a machine that has the device, nothing is set.
"""

import glob
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from nnxprof.capture.internals.hooks import Patches
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.hardware.targets import Target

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
# Each compiler reads its own log level once, as it loads. JAX's default would show its complaints
# of a missing driver.
_LOG_LEVEL, _JAXS_LEVEL, _ONLY_FATAL = "TF_CPP_MIN_LOG_LEVEL", "1", "3"
_DEVICE_FILES = {
    "tpu": ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*"),
    "gpu": ("/dev/nvidia[0-9]*", "/dev/dxg"),
}
_PACKAGES = {"tpu": ("libtpu",), "gpu": ("jax_cuda12_plugin", "jax_cuda13_plugin")}


def has_compiler(backend: str) -> bool:
    return any(map(find_spec, _PACKAGES[backend]))


def require_compiler(target: Target) -> None:
    if not sys.platform.startswith("linux"):
        raise NnxprofError(
            f"XLA's GPU and TPU compilers exist only for Linux, and this is {sys.platform}. Plan "
            "on a Linux machine, in a container or in WSL. It needs no accelerator."
        )
    if not has_compiler(target.backend):
        raise NnxprofError(
            f"Planning for {target.title} needs XLA's {target.backend.upper()} compiler. Install "
            f"it with `pip install 'nnxprof[plan-{target.backend}]'`, then start Python again."
        )


def prepare_backends() -> None:
    """Unless it is told its platforms, JAX loads every installed compiler when it starts."""
    backends = [x for x in _PACKAGES if has_compiler(x) and not _has_device(x)]
    if backends and not os.environ.get("JAX_PLATFORMS"):
        from nnxprof.capture.internals.private_aot import loading_hooks

        Patches().install(loading_hooks(lambda: compiler_variables(*backends)))


@contextmanager
def compiler_variables(*backends: str) -> Iterator[None]:
    wanted: dict[str, str] = {}
    for backend in backends:
        if not _has_device(backend):
            wanted |= {k: x for k, x in _WITHOUT_DEVICE[backend].items() if k not in os.environ}
            if os.environ.get(_LOG_LEVEL, _JAXS_LEVEL) == _JAXS_LEVEL:
                wanted[_LOG_LEVEL] = _ONLY_FATAL
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)


def _has_device(backend: str) -> bool:
    return any(map(glob.glob, _DEVICE_FILES[backend]))
