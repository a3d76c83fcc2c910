"""Tunes first drafts, follows the printed edits, and compares the result with a full rewrite.

It needs `make gpu-compiler`. The drafts are in `tests/support/drafts.py`.

    python benchmarks/tuning.py [NAME ...]
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import compilers, drafts

PLANS = ("before", "best", "followed", "rewrite")


def main(names):
    if reason := compilers.why_unusable("gpu"):
        sys.exit(f"Skipped: {reason}.")
    print(f"{'ms and GiB':12}", *(f"{x:>16}" for x in PLANS), "  apart: exact, all   s  kept")
    failed = 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            score = json.loads(compilers.run_python(drafts.__file__, folder, name))[name]
        cells = (
            f"{x['ms']:9.2f}{x['bytes'] / 2**30:7.2f}" if (x := score[y]) else "" for y in PLANS
        )
        rest = f"{score['exact_apart']:13.0e}{score['all_apart']:7.0e}{score['seconds']:4.0f} "
        print(f"{name:12}", *(f"{x:16}" for x in cells), rest, *score["kept"], flush=True)
        for fault in drafts.faults(score):
            print(f"{'':13}FAULT: {fault}")
            failed += 1
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(sys.argv[1:] or drafts.DRAFTS)
