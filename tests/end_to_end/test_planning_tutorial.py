import re

import pytest

import nnxprof
from support import compilers
from support.folders import ROOT

SCRIPT = ROOT / "examples" / "planning_tutorial.py"


@pytest.mark.long
def test_the_tutorial_takes_a_model_that_does_not_fit_to_one_that_does(tmp_path):
    compilers.require("gpu")

    printed = compilers.run(SCRIPT, tmp_path, as_installed=True).stdout
    saved = nnxprof.load(tmp_path)

    assert printed.startswith("Predicted for 8 × H100 | does not fit")
    assert "less memory, and now fits" in printed
    assert saved.added_remat["LM/blocks/mlp"] == "dots"
    # The norm stays outside the MLP's remat, and has its own.
    assert "(self.mlp, nnx.remat(lambda m: m(x))(self.norm2)))`" in printed
    assert "the FLOPs of its code" not in printed
    assert [path for path in saved.modules if "blocks/blocks" in path] == []
    assert (saved.fits, saved.modules["LM"].params) == (True, 6_738_411_520)
    assert 0.3 < saved.mfu < 0.65


def test_the_guide_quotes_the_script_as_it_is():
    guide = (
        (ROOT / "docs" / "planning.md")
        .read_text()
        .partition("## From too large")[2]
        .partition("\n## ")[0]
    )
    quoted = "".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)).splitlines()
    script = {line.strip() for line in SCRIPT.read_text().splitlines()}

    assert quoted
    assert [line for line in quoted if line.strip() not in script] == []
