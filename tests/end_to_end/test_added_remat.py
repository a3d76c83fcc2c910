"""`add_remat=`, `search` and `nnxprof plan`, with the real GPU compiler."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import nnxprof
from nnxprof._cli import main
from support import compilers, remat_models

pytestmark = pytest.mark.long

PLANS = """
import json, sys, nnxprof
from support import remat_models as models

models.compile_quickly()
found = {}
for name, (make, path) in models.MODELS.items():
    for policy in ("plain", "full", "dots")[: 3 if "scan" in name else 2]:
        added = {} if policy == "plain" else {path: policy}
        plan = nnxprof.plan(*make(False), on="H100", add_remat=added, tokens_per_step=4096)
        plan.save(f"{sys.argv[1]}/{name}.{policy}")
    nnxprof.plan(*make(True), on="H100").save(f"{sys.argv[1]}/{name}.written")
for wrong in ({"Net/block.0": "full"}, {"Net/blocks.0": "most"}, "all"):
    try:
        nnxprof.plan(*models.nnx_step(False), on="H100", add_remat=wrong)
    except nnxprof.NnxprofError as error:
        found[str(wrong)] = str(error)
print(json.dumps(found))
"""

AUTO = """
import os, sys, nnxprof
from nnxprof.processing.hardware.targets import find_target
from nnxprof.capture.planning import plan as planning
from support import remat_models as models

models.compile_quickly()
compile, count = planning._compile, []
planning._compile = lambda *args: count.append(1) or compile(*args)
def plan(add_remat=None):
    return nnxprof.plan(*models.equinox_step(False), on="H100", add_remat=add_remat)

def limit(size):
    os.environ["XLA_CLIENT_MEM_FRACTION"] = str(size / find_target("H100").memory_bytes)

most, least = (plan(x).memory().total_bytes for x in (None, {"Tower/layers.*": "full"}))
sizes = {"roomy": 2 * most, "between": (most + least) / 2}
limit(sizes["between"])
plan().save(f"{sys.argv[1]}/left-to-xla")
for name, size in (sizes | {"hopeless": least / 4}).items():
    limit(size)
    count.clear()
    plan("auto").save(f"{sys.argv[1]}/{name}")
    assert len(count) <= (1 if name == "roomy" else 8)
limit(2 * most)
plan({"Tower/layers.*": "full"}).save(f"{sys.argv[1]}/all")

# XLA cannot recompute by itself what a scan stacks.
scanned = lambda x: nnxprof.plan(*models.nnx_step(False, scan=True), on="H100", add_remat=x)
limit(1.1 * scanned({"Net/blocks": "full"}).memory().total_bytes)
scanned("auto").save(f"{sys.argv[1]}/short")
"""

SEARCH = """
import concurrent.futures, multiprocessing, sys, nnxprof, numpy
from nnxprof.capture.planning import plan as planning
from support.remat_models import candidate

compile, count = planning._compile, []
planning._compile = lambda *args: count.append(1) or compile(*args)
found = nnxprof.search(candidate, rows=[64, -1, 4096, 1 << 27], note=["<b>/..", "b"])
assert len(count) == 3, count
assert [x.settings["rows"] for x in found.candidates[::2]] == [4096, 64, 1 << 27, -1]
assert found.best is found.candidates[0] and "ValueError: no rows" in found.candidates[-1].error
assert "<b>/" not in found._repr_html_() and found._repr_html_().count("<circle") == 6
found.save(sys.argv[1])
print(found)

stopped = nnxprof.search(candidate, rows=[64, 0, 128], note=["a"])
assert [x.settings["rows"] for x in stopped.candidates] == [64] and "2 left" in str(stopped)
by_count = nnxprof.search(
    lambda on: nnxprof.plan(lambda x: x * 2, numpy.ones(8), on=on), on=["8xH100", "2xH100"]
)
assert by_count.best.settings == {"on": "2xH100"} and "steps/s/device  steps/s" in str(by_count)
assert "/device" not in str(found)
spawn = multiprocessing.get_context("spawn")
with concurrent.futures.ProcessPoolExecutor(1, mp_context=spawn) as pool:
    pooled = nnxprof.search(candidate, executor=pool, rows=[4096, -1], note=["a"])
assert pooled.best.plan.wall_ms == found.best.plan.wall_ms and pooled.candidates[1].error
"""

SCRIPT = """
import sys, jax, jax.numpy as jnp, optax
from flax import nnx

mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
with jax.set_mesh(mesh):
    make = lambda: nnx.Sequential(*(nnx.Linear(256, 256, rngs=nnx.Rngs(0)) for _ in "ab"))
    model = nnx.jit(make)()
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    x = jax.device_put(jnp.ones((64, 256)), jax.P("data"))
    print("before", nnx.jit(lambda model, x: model(x).shape[0])(model, x))

    @nnx.jit
    def train_step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).sum())(model))

    for _ in range(3 if sys.argv[1] == "call" else 0):
        train_step(model, optimizer, x)
    if sys.argv[1] == "lower":
        train_step.lower(model, optimizer, x).compile()
print("after")
"""

NAMES = ["nnx", "nnx-scan", "linen", "linen-scan", "equinox"]


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    compilers.require("gpu")
    folder = tmp_path_factory.mktemp("remat")
    errors = json.loads(compilers.run("-c", PLANS, folder).stdout.splitlines()[-1])
    return lambda name: errors[name] if name in errors else nnxprof.load(folder / name)


@pytest.mark.parametrize("name", NAMES)
def test_added_remat_is_the_program_that_the_printed_code_gives(planned, name):
    plain, full, written = (planned(f"{name}.{x}") for x in ("plain", "full", "written"))
    if name == "linen-scan":  # The class is given to `nn.scan` on another line than the call's.
        assert "wrap Stack/layers in `nn.remat` with no policy" in str(full)
        assert "the class `nn.remat(Block)`" in str(full)
    else:
        (code,) = re.findall(r"remat_models.py:\d+, in place of `.*`, write `(.*)`", str(full))
        assert f" {code}  # Printed for {name}." in Path(remat_models.__file__).read_text()
    assert full.memory().total_bytes == pytest.approx(written.memory().total_bytes, rel=0.02)
    assert full.wall_ms == pytest.approx(written.wall_ms, rel=0.02)
    assert full.memory().total_bytes < 0.9 * plain.memory().total_bytes
    assert set(full.modules) == set(plain.modules)
    assert (plain.added_remat, list(full.added_remat.values())) == ({}, ["full"])
    assert full.tokens_per_s == pytest.approx(4096 / full.wall_ms * 1e3)
    assert full.warnings == []


@pytest.mark.parametrize("name", ["nnx-scan", "linen-scan"])
def test_dots_recomputes_no_matmul(planned, name):
    full, dots = (next(iter(planned(f"{name}.{x}").modules.values())) for x in ("full", "dots"))

    assert dots.recompute_flops < full.recompute_flops / 4


@pytest.mark.parametrize("name", NAMES)
def test_the_printed_code_keeps_the_loss_the_gradients_and_the_state(name):
    make = remat_models.MODELS[name][0]
    plain, written = (
        step(*args) for step, *args in (make(x, rows=8, real=True) for x in (False, True))
    )

    assert len(jax.tree.leaves(plain)) > 2
    for one, other in zip(jax.tree.leaves(plain), jax.tree.leaves(written), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)


def test_a_wrong_choice_is_refused_with_the_next_step(planned):
    assert "Did you mean 'Net/blocks.0'" in planned("{'Net/block.0': 'full'}")
    assert '"full", "dots" or a policy' in planned("{'Net/blocks.0': 'most'}")
    assert 'Give "auto"' in planned("all")


def test_auto_adds_no_more_than_is_needed(tmp_path):
    compilers.require("gpu")
    compilers.run("-c", AUTO, tmp_path)
    roomy, between, short, hopeless, everywhere = (
        nnxprof.load(tmp_path / name) for name in ("roomy", "between", "short", "hopeless", "all")
    )

    assert (roomy.fits, roomy.added_remat) == (True, {})
    assert between.fits
    assert between.wall_ms < everywhere.wall_ms
    assert between.wall_ms <= nnxprof.load(tmp_path / "left-to-xla").wall_ms
    assert between.added_remat or between.wall_ms == nnxprof.load(tmp_path / "left-to-xla").wall_ms
    assert short.fits
    assert short.added_remat
    assert (hopeless.fits, hopeless.findings[0].code) == (False, "does-not-fit")
    assert hopeless.memory().total_bytes <= everywhere.memory().total_bytes


def test_a_search_ranks_keeps_errors_and_saves_by_settings(tmp_path):
    compilers.require("gpu")
    printed = compilers.run("-c", SEARCH, tmp_path).stdout

    assert "4 of 8 candidates fit. The best is rows=4096" in printed
    assert nnxprof.load(tmp_path / "rows=4096,note=b").tokens_per_s
    assert len(list(tmp_path.iterdir())) == 6


@pytest.mark.parametrize("how", ["call", "lower"])
def test_a_script_is_planned_at_its_training_step_and_ends_there(how, tmp_path):
    compilers.require("gpu")
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = ["--on=2xH100", "--tokens-per-step=64", "--add-remat=Sequential/layers.*=full"]

    done = compilers.run(
        "-m", "nnxprof", "plan", *flags, "--logdir", tmp_path, tmp_path / "train.py", how
    )

    plan = nnxprof.load(tmp_path)
    assert done.stdout.startswith("before 64\nPredicted for 2 × H100")
    assert "after" not in done.stdout.split()
    assert (plan.programs, plan.devices, plan.warnings) == (["jit_train_step"], 2, [])
    assert plan.added_remat == {"Sequential/layers.*": "full"}
    assert {row.kind for row in plan.collectives} == {"all-reduce"}
    assert plan.findings == []  # XLA joins such small gradients, and they stay gradients.


@pytest.mark.parametrize("flags", [["--on=Z900"], ["--on=H100", "--add-remat=full"]])
def test_bad_flags_are_refused_before_the_script_starts(flags, tmp_path, capsys):
    (tmp_path / "train.py").write_text("print('ran')")

    assert main(["plan", *flags, str(tmp_path / "train.py")]) == 2
    assert capsys.readouterr().out == ""
