"""Records demo_logs/ again, with nothing in it about this machine.

python examples/record_demo_logs.py [RUN ...]
"""

import gzip
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nnxprof

EXAMPLES = Path(__file__).parent
sys.path.insert(0, str(EXAMPLES.parent / "tests"))

from support import compilers  # noqa: E402
from support.scrubbing import FOLDERS, check_for_paths, scrubbed  # noqa: E402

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


def plan(run):
    """It needs `make compilers`. The trace viewer has no use for it, so it can be compressed."""
    os.environ["JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX"] = FOLDERS
    with tempfile.TemporaryDirectory() as logdir:
        plan = f"runpy.run_path({str(EXAMPLES / 'searching.py')!r})['plan'](16, remat='auto')"
        compilers.run("-c", f"import runpy; {plan}.save({logdir!r})")
        (file,) = Path(logdir).rglob("*.xplane.pb")
        packed = gzip.compress(check_for_paths(file.read_bytes()), mtime=0)
    shutil.rmtree(run, ignore_errors=True)
    folder = run / "plugins/profile" / file.parent.name
    folder.mkdir(parents=True)
    (folder / f"{file.name}.gz").write_bytes(packed)


def copy_recording(run):
    """A real one from an H200. It comes last, so that it is the newest and the tab opens on it."""
    shutil.rmtree(run, ignore_errors=True)
    nnxprof.load(EXAMPLES.parent / "tests/fixtures/h200/transformer.warm.xplane.pb.gz").save(run)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*RUNS, "plan", "h200"]:
        run = EXAMPLES.parent / "demo_logs" / name
        if name == "plan":
            plan(run)
        elif name == "h200":
            copy_recording(run)
        else:
            record(RUNS[name], run)
