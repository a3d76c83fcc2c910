import re
import runpy

import nnxprof
from support.folders import ROOT

SCRIPT = ROOT / "examples" / "tutorial.py"


def test_the_tutorial_ends_with_a_faster_model(tmp_path, capsys):
    runpy.run_path(str(SCRIPT))["main"](tmp_path)
    slow, lookup, fast = (nnxprof.load(tmp_path / name) for name in ("slow", "lookup", "fast"))

    assert "The same losses" in capsys.readouterr().out
    assert nnxprof.diff(slow, lookup).modules["Classifier/embed"].verdict == "faster"
    assert {"input-pipeline", "blocking-read"} & {finding.code for finding in lookup.findings}
    assert "blocking-read" not in {finding.code for finding in fast.findings}
    assert nnxprof.diff(slow, fast).step.verdict == "faster"


def test_the_guide_quotes_the_script_as_it_is():
    guide = (ROOT / "docs" / "tutorial.md").read_text()
    quoted = "".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)).splitlines()
    script = {line.strip() for line in SCRIPT.read_text().splitlines()}

    assert quoted
    assert [line for line in quoted if line.strip() not in script] == []
