"""The edits that a plan prints for its remat give the planned program, or else they are words."""

import json
import sys
from collections import Counter
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

import nnxprof
from nnxprof.capture.changes import call_sites
from nnxprof.capture.changes.change import Tracing
from nnxprof.capture.changes.remat import Remat
from nnxprof.capture.scopes import naming
from nnxprof.report.wording.plans import added_remat
from support import compilers
from support.folders import FIXTURES
from support.remat_shapes import (
    EQUINOX,
    LINEN,
    NNX,
    WITH_CODE,
    WITH_WORDS,
    A,
    Shape,
    imported,
    pasted,
)

PLAN_TWICE = """
import json, sys, nnxprof
from support.remat_shapes import LEAK, NNX, WITH_CODE, Shape, imported, pasted
from support.remat_models import compile_quickly

compile_quickly()
found, folder = {}, sys.argv[1]
for number, name in enumerate(sys.argv[2:]):
    shape = WITH_CODE[name]
    model = imported(shape.source, folder, f"model{number}")
    plan = nnxprof.plan(model.step, *model.arguments(), on="H100", add_remat=shape.add_remat)
    plan.save(f"{folder}/{number}")
    edited = imported(pasted(shape.source, str(plan)), folder, f"edited{number}")
    again = nnxprof.plan(edited.step, *edited.arguments(), on="H100")
    found[name] = [
        (x.modules["Net"].flops, x.modules["Net"].recompute_flops, x.memory().total_bytes)
        for x in (plan, again)
    ]
leaky = imported(Shape(NNX, LEAK, {}).source, folder, "leaky")
try:
    nnxprof.plan(leaky.step, *leaky.arguments(), on="H100", add_remat={"Net/a": "full"})
except nnxprof.NnxprofError as error:
    found["leak"] = str(error)
print(json.dumps(found))
"""


def traced(model, add_remat=None):
    """The step's jaxpr, its arguments, and what a plan would print. Nothing is compiled."""
    arrays, structure = jax.tree.flatten(model.arguments())
    step, tracing = model.step.__wrapped__, Tracing([Remat(add_remat or {})])
    (remat,) = tracing.changes
    with naming() as registry, tracing.in_force():
        jaxpr = jax.make_jaxpr(lambda *arrays: step(*structure.unflatten(arrays)))(*arrays)
    warnings = registry.take_warnings()
    tracing.finish()
    plan = SimpleNamespace(remat_sites=remat.sites, added_remat=remat.policies, changes=())
    assert warnings == []
    return SimpleNamespace(
        ops=Counter(ops_of(jaxpr.jaxpr)),
        run=lambda: jaxpr_as_fun(jaxpr)(*arrays),
        printed="\n".join(added_remat(plan)),
        added=remat.policies,
    )


def ops_of(jaxpr, around=()):
    """Each op with its shapes and the ops around it, whatever the order of their operands."""
    for eqn in jaxpr.eqns:
        shapes = [sorted(str(x.aval) for x in each) for each in (eqn.invars, eqn.outvars)]
        yield (here := (*around, (eqn.primitive.name, str(shapes), eqn.params.get("policy"))))
        for inner in jaxprs_in_params(eqn.params):
            yield from ops_of(inner, here)


def has_remat(program):
    return any("remat" in op[-1][0] or "checkpoint" in op[-1][0] for op in program.ops)


@pytest.mark.parametrize("name", WITH_CODE)
def test_pasted_edits_give_the_planned_program_and_the_same_results(name, tmp_path):
    shape = WITH_CODE[name]
    model = imported(shape.source, tmp_path, "model")

    plain, planned = traced(model), traced(model, shape.add_remat)
    edited = traced(imported(pasted(shape.source, planned.printed), tmp_path, "edited"))

    places = [line.partition(",")[0] for line in planned.printed.splitlines()[1:]]
    assert len(set(places)) == len(places) == planned.printed.count(", write `") > 0
    assert (has_remat(plain), has_remat(planned)) == (False, True)
    assert edited.ops == planned.ops
    for one, other in zip(plain.run(), edited.run(), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", WITH_WORDS)
def test_a_line_in_doubt_gets_its_remat_and_words(name, tmp_path):
    shape = WITH_WORDS[name]

    planned = traced(imported(shape.source, tmp_path, "model"), shape.add_remat)

    _, edit, how = planned.printed.splitlines()
    assert has_remat(planned)
    assert list(planned.added) == list(shape.add_remat)
    assert "write `" not in planned.printed
    assert edit.startswith("At model.py:")
    assert ", wrap Net/" in edit
    assert "policy" in edit
    assert edit.split("`")[1] in how


def test_words_name_each_layer_with_its_policy(tmp_path):
    shape = WITH_WORDS["two policies"]

    printed = traced(imported(shape.source, tmp_path, "model"), shape.add_remat).printed

    assert (
        "wrap Net/blocks.0 in `nnx.remat` with no policy, and Net/blocks.1 in `nnx.remat` with "
        "`policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable`."
    ) in printed


@pytest.mark.parametrize("cause", ["edited", "deleted", "broken", "our fault"])
def test_a_line_that_cannot_be_read_keeps_its_remat(cause, tmp_path, monkeypatch):
    shape, file = Shape(NNX, "x = self.a(x + 1)", A), tmp_path / "model.py"
    model = imported(shape.source, tmp_path, "model")
    if cause == "edited":
        file.write_text(shape.source.replace("x + 1", "x - 1"))
    elif cause == "broken":
        file.write_text(shape.source + "(")
    elif cause == "deleted":
        file.unlink()
    else:
        monkeypatch.setattr(call_sites, "_given", None)

    planned = traced(model, shape.add_remat)

    assert has_remat(planned)
    assert ", wrap Net/a in `nnx.remat` with no policy." in planned.printed


def test_only_the_remat_that_was_added_is_reported(tmp_path):
    model = imported(Shape(NNX, "x = self.a(x)", {}).source, tmp_path, "model")
    tracer = sys.gettrace()

    assert traced(model, {"Net/*": "dots", "Net/a": "full"}).added == {"Net/a": "full"}
    with pytest.raises(nnxprof.NnxprofError, match="Net/b"):
        traced(model, {"Net/a": "full", "Net/b": "full"})  # It is held, and never called.
    assert sys.gettrace() is tracer


def test_a_linen_module_that_is_never_called_itself_is_not_said_to_have_remat(tmp_path):
    model = imported(Shape(LINEN, "x = Block()(Block().halved(x))", {}).source, tmp_path, "model")

    assert traced(model, {"Net/Block_*": "full"}).added == {"Net/Block_0": "full"}
    with pytest.raises(nnxprof.NnxprofError, match="No remat can be added to Net/Block_1"):
        traced(model, {"Net/Block_1": "full"})


@pytest.mark.parametrize(
    ("template", "body", "reason"),
    [
        (NNX, "log = []\nx = self.a(x, log=log) + sum(log)", "It changes a"),
        (EQUINOX, "c = Context(x.sum())\nx = self.a.advance(x, c) + c.total", "It changes a"),
        (EQUINOX, "x = self.a.attend(x, x)", "It is given one array twice"),
    ],
    ids=["a list", "a dataclass", "an identity"],
)
def test_a_module_that_needs_its_very_arguments_is_refused(template, body, reason, tmp_path):
    shape = Shape(template, body, A)

    with pytest.raises(nnxprof.NnxprofError, match=f"Net/a cannot run under remat: {reason}"):
        traced(imported(shape.source, tmp_path, "model"), shape.add_remat)


def test_pasted_edits_plan_the_same_and_a_saved_plan_holds_no_string(tmp_path):
    compilers.require("gpu")
    names = ["a string", "linen: an f-string", "equinox: a scan"]

    found = json.loads(compilers.run("-c", PLAN_TWICE, tmp_path, *names).stdout.splitlines()[-1])

    for planned, again in map(found.get, names):
        assert planned == again
        assert planned[1] > 0
    assert found["leak"].startswith("The step cannot run with remat on Net/a.")
    (file,) = (tmp_path / "0").rglob("*.pb")
    assert b"train" not in file.read_bytes()
    assert b"A comment" not in file.read_bytes()
    assert "wrap Net/a in `nnx.remat` with no policy. A stored" in str(nnxprof.load(file))
    assert "eqx.filter_checkpoint(eqx.combine(a, rest))(x)" in str(nnxprof.load(tmp_path / "2"))


def test_the_code_that_an_earlier_release_stored_is_shown_as_words():
    plan = nnxprof.load(FIXTURES / "plan-with-remat-code" / "predicted.xplane.pb.gz")

    assert (plan.warnings, plan.memory().total_bytes) == ([], 1920)
    assert plan.added_remat == {"Net/first": "full", "Net/second": "dots"}
    assert "mode=" not in str(plan)
    assert "write `" not in str(plan)
    assert "At model.py:14, wrap Net/first in `nnx.remat` with no policy." in str(plan)
    assert "wrap Net/second in `nnx.remat` with `policy=jax.checkpoint_policies.dots_" in str(plan)
