"""Follows each finding's advice to the letter, and checks that it works, is safe and pays.

It needs `make gpu-compiler`. The models are in `tests/support/cures.py`.

    python benchmarks/cures.py [FOLDER [NAME ...]]    # which keeps the plans, for the next run
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import compilers, cures


def main(folder, names):
    if reason := compilers.why_unusable("gpu"):
        sys.exit(f"Skipped: {reason}.")
    compilers.run(cures.__file__, folder, *names)
    print(f"{'':44}{'finding':22}{'promised':>10}{'saved':>10}{'ratio':>7}{'loss apart':>12}")
    outcomes = {name: cures.outcome(name, folder) for name in names or cures.PAIRS}
    for name, x in outcomes.items():
        figures = f"{x.promised:10.3g}{x.saved:10.3g}{x.ratio:7.2f}{x.apart:12.0e} {x.unit}"
        code = cures.PAIRS[name].code
        print(f"{name:44}{code or 'none':22}{figures * bool(code)}", *x.faults, sep="  ")
    failed = [name for name, x in outcomes.items() if x.faults]
    print(f"{len(outcomes) - len(failed)} of {len(outcomes)} hold.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1] if sys.argv[1:] else temporary, sys.argv[2:])
