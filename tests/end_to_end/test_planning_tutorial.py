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
    assert str(before).startswith("Predicted for 8 × H100 | does not fit")
    assert "less memory, and now fits" in str(nnxprof.diff(before, best))


@pytest.mark.long
def test_auto_remat_takes_a_part_of_each_block_of_the_searchs_model(tmp_path):
    compilers.require("gpu")
    plan = f"runpy.run_path({str(SCRIPT.with_name('searching.py'))!r})['plan'](16, remat='auto')"
    code = f"import runpy, sys, nnxprof; print(plan := {plan}); plan.save(sys.argv[1])"

    printed = compilers.run("-c", code, tmp_path, as_installed=True).stdout
    saved = nnxprof.load(tmp_path)

    assert saved.added_remat["LM/blocks/mlp"] == "dots"
    # The norm stays outside the MLP's remat, and has its own.
    assert "(self.mlp, nnx.remat(lambda m: m(x))(self.norm2)))`" in printed
    assert "the FLOPs of its code" not in printed
    assert [path for path in saved.modules if "blocks/blocks" in path] == []
    assert (saved.fits, saved.modules["LM"].params) == (True, 6_738_411_520)
    assert 0.3 < saved.mfu < 0.65


def test_the_guide_quotes_the_script_as_it_is():
    quoted = "".join(re.findall(r"```python\n(.*?)```", guide(), re.DOTALL)).splitlines()
    script = {line.strip() for line in SCRIPT.read_text().splitlines()}

    assert quoted
    assert [line for line in quoted if line.strip() not in script] == []
