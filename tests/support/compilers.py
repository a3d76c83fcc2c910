"""Runs Python with XLA's GPU or TPU compiler, neither of which needs a device.

`make compilers` installs them. Run as a script with `gpu` or `tpu`, this file lists the packages.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.folders import TESTS

FOLDER = Path(sys.prefix, "compilers")  # Off the path, or JAX would load them into every test.
_PACKAGES = {"gpu": "jax_cuda12_plugin", "tpu": "libtpu"}
# libtpu is made for a cloud, and must find no network to look for one in.
_WITHOUT_NETWORK = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
_TPU = {
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}


def packages(backend):
    version = importlib.metadata.version("jax")
    (libtpu,) = {x.partition(";")[0] for x in importlib.metadata.requires("jax") if "libtpu" in x}
    cuda = [f"jax-cuda12-{part}=={version}" for part in ("plugin", "pjrt")]
    return {"gpu": [*cuda, "nvidia-cuda-nvcc-cu12"], "tpu": [libtpu]}[backend]


def why_unusable(backend):
    package = _PACKAGES[backend]
    if not (FOLDER / package).is_dir():
        return f"{package} is not installed: `make compilers` gets it from an index that offers it"
    if not shutil.which("unshare") or subprocess.run([*_WITHOUT_NETWORK, "true"]).returncode:
        return "`unshare --net` is refused here, and the compilers are loaded only inside it"
    return None


def require(backend):
    """Skips the test without that compiler."""
    import pytest

    if reason := why_unusable(backend):
        pytest.skip(reason)


def run_python(*arguments):
    """Returns the output."""
    return run(*arguments).stdout


def run(*arguments, as_installed=False):
    """JAX finds both compilers on the path, so both get the precautions.

    With `as_installed` nothing else is set, as for a user who has only installed the extras.
    """
    with tempfile.TemporaryDirectory() as logs:
        settings = {
            **_TPU,
            "JAX_PLATFORMS": "cpu",
            "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={FOLDER / 'nvidia/cuda_nvcc'}",
        }
        environment = {
            **{name: value for name, value in os.environ.items() if name not in settings},
            **({} if as_installed else settings),
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_LOG_DIR": logs,
            "PYTHONPATH": os.pathsep.join([str(TESTS), str(FOLDER)]),
        }
        command = [*_WITHOUT_NETWORK, sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-5000:])
    return done


if __name__ == "__main__":
    print(*packages(sys.argv[1]))
