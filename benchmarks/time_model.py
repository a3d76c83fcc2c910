"""Scores the time model: each real program's measured time against that from its HLO alone.

The shared traces are read from NNXPROF_TEST_TRACES. The model's constants were chosen on the H200
recordings, which are listed apart for that reason.
"""

import gzip
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.folders import FIXTURES
from support.scoring import scores

AIM = 0.25


def report(title: str, files: dict[str, Path]) -> None:
    print(f"\n{title}\n{'':44}{'measured ms':>12}{'floor':>10}{'estimate':>10}{'error':>8}")
    errors = []
    for name, file in files.items():
        found = scores(file)
        for each in found[:3]:
            times = f"{each.measured_ms:12.3f}{each.floor_ms:10.3f}{each.estimate_ms:10.3f}"
            print(f"{name + ' ' + each.program:44.44}{times}{each.error:+8.0%}")
        errors += [abs(each.error) for each in found]
        assert all(each.floor_ms <= each.measured_ms for each in found), "a floor was beaten"
    within = sum(error <= AIM for error in errors)
    median = statistics.median(errors)
    print(f"{within} of {len(errors)} programs within {AIM:.0%}; median error {median:.0%}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        own = {}
        for packed in sorted((FIXTURES / "h200").glob("*.warm.*")):
            name = packed.name.partition(".")[0]
            own[name] = Path(folder, f"{name}.xplane.pb")
            own[name].write_bytes(gzip.decompress(packed.read_bytes()))
        report("Our H200 recordings", own)
    if shared := os.environ.get("NNXPROF_TEST_TRACES"):
        folders = [
            x for x in sorted(Path(shared).iterdir()) if x.name.startswith(("amd", "nvidia", "tpu"))
        ]
        report("Other people's traces", {folder.name: folder for folder in folders})
    else:
        print("Set NNXPROF_TEST_TRACES to score the other traces too.")


if __name__ == "__main__":
    main()
