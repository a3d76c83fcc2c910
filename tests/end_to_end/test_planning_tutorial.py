import re

import pytest

import nnxprof
from support import compilers
from support.folders import ROOT

SCRIPT = ROOT / "examples" / "planning_tutorial.py"


def guide():
    text = (ROOT / "docs" / "planning.md").read_text()
    return text.partition("## Tuning a first draft")[2].partition("\n## ")[0]


@pytest.mark.long
def test_the_tutorial_takes_a_draft_that_does_not_fit_to_one_that_does(tmp_path):
    compilers.require("gpu")

    printed = compilers.run(SCRIPT, tmp_path, as_installed=True).stdout
    best, before = nnxprof.load(tmp_path), nnxprof.load(tmp_path / "before")

    listed = re.compile(r"^\d\. ([\w-]+): ", re.MULTILINE)
    assert " | now fits: " in printed.splitlines()[0]
    assert listed.findall(printed) == listed.findall(guide())
    assert "+ return pin_to_batch(nnx.remat(lambda m: m(x), policy=" in printed
    assert "the FLOPs of its code" not in printed
    assert [path for path in best.modules if "blocks/blocks" in path] == []
    assert (before.fits, best.fits, best.modules["LM"].params) == (False, True, 6_573_785_088)
    assert 0.3 < best.mfu < 0.65


def test_the_guide_quotes_the_script_as_it_is():
    quoted = "".join(re.findall(r"```python\n(.*?)```", guide(), re.DOTALL)).splitlines()
    script = {line.strip() for line in SCRIPT.read_text().splitlines()}

    assert quoted
    assert [line for line in quoted if line.strip() not in script] == []
