"""Records demo_logs/ again, with nothing in it about this machine.

python examples/record_demo_logs.py [RUN ...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parent
sys.path.insert(0, str(EXAMPLES.parent / "tests"))

from support.scrubbing import FOLDERS, scrubbed  # noqa: E402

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


def record(arguments, run):
    environment = {**os.environ, "JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX": FOLDERS}
    with tempfile.TemporaryDirectory() as logdir:
        subprocess.run([sys.executable, *arguments, logdir], env=environment, check=True)
        file = max(Path(logdir).rglob("*.xplane.pb"))  # Of the tutorial's two, the wrong one.
        xplane = scrubbed(file.read_bytes(), "demo")
    shutil.rmtree(run, ignore_errors=True)
    folder = run / "plugins/profile" / file.parent.name
    folder.mkdir(parents=True)
    (folder / "demo.xplane.pb").write_bytes(xplane)


if __name__ == "__main__":
    for name in sys.argv[1:] or RUNS:
        record(RUNS[name], EXAMPLES.parent / "demo_logs" / name)
