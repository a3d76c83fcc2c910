"""Records demo_logs/ again, with nothing in it about this machine.

python examples/record_demo_logs.py [RUN ...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nnxprof.processing.xplane.schema import XSpace

EXAMPLES = Path(__file__).parent
RUNS = {
    "cnn_nnx": [EXAMPLES / "cnn_nnx.py"],
    "cnn_linen": [EXAMPLES / "cnn_linen.py"],
    "sharded": [EXAMPLES / "sharding_tutorial.py"],
    "transformer": [
        "-c",
        "import sys; from nnxprof._cli import main; sys.exit(main())",
        *("demo", "--no-serve", "--logdir"),
    ],
}
# A library's file keeps its path from "site-packages" on, and any other only its name.
FOLDERS = r"^.*/(?=site-packages/)|^/.*/"


def record(arguments, run):
    environment = {**os.environ, "JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX": FOLDERS}
    with tempfile.TemporaryDirectory() as logdir:
        subprocess.run([sys.executable, *arguments, logdir], env=environment, check=True)
        file = max(Path(logdir).rglob("*.xplane.pb"))  # Of the tutorial's two, the wrong one.
        space = XSpace.FromString(file.read_bytes())
    space.hostnames[:] = ["demo"]
    shutil.rmtree(run, ignore_errors=True)
    folder = run / "plugins/profile" / file.parent.name
    folder.mkdir(parents=True)
    (folder / "demo.xplane.pb").write_bytes(space.SerializeToString())


if __name__ == "__main__":
    for name in sys.argv[1:] or RUNS:
        record(RUNS[name], EXAMPLES.parent / "demo_logs" / name)
