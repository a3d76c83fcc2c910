"""Scripts under `nnxprof run`."""

import os
import subprocess
import sys

from support.folders import TESTS

NNXPROF = [sys.executable, "-c", "import sys; from nnxprof._cli import main; sys.exit(main())"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(TESTS)}
NET = {"Net/layers.0/fc", "Net/layers.1/fc"}
SCRIPT = """
import os, sys, time
os.environ["JAX_NUM_CPU_DEVICES"] = "3"
import jax
jax.config.update("jax_platforms", "cpu")
from support.layers import Net, X, forward_step
net, step = Net(), forward_step()
step(net, X)
print(__name__, jax.device_count(), sys.argv[1:], flush=True)
"""


def run(folder, script, *arguments):
    (folder / "train.py").write_text(script)
    command = [*NNXPROF, "run", *arguments]
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=120
    )
