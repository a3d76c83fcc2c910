"""`nnxprof.tune` with the real compiler. `benchmarks/tuning.py` has all the drafts."""

# ruff: noqa: E501

import json
import subprocess
import sys

import pytest

import nnxprof
from nnxprof._cli import main
from nnxprof.capture.planning.tuning import beats
from nnxprof.processing.format.record import Cost
from support import compilers, drafts
from support.folders import TESTS

SAVED = TESTS / "fixtures" / "tuned"

SMALL = """
import jax, jax.numpy as jnp, optax
from flax import nnx

class Net(nnx.Module):
    def __init__(self, rngs, dropout=0.0):
        self.attn = nnx.MultiHeadAttention(8, 512, dropout_rate=dropout, decode=False, deterministic=False, rngs=rngs)
        self.up = nnx.Linear(512, {"<b>secret": 4096}["<b>secret"], rngs=rngs)

    def __call__(self, x):
        return self.up(self.attn(x))

@nnx.jit
def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x)).mean())(model))

def arguments(**options):
    model = Net(nnx.Rngs(0), **options)
    return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param), jnp.ones((2, 1024, 512))
"""

TUNE = """
import json, sys, jax, nnxprof
from flax import nnx
from nnxprof.capture.planning import plan as planning
from support.remat_models import compile_quickly
compile_quickly()
sys.path.insert(0, sys.argv[1])
import small

def surroundings():
    functions = jax.lax.scan, jax.vmap, jax.nn.dot_product_attention, nnx.Linear.__call__
    layers = [(x, sorted(vars(x)), x.dtype) for x in (model.up, model.attn, model.attn.query)]
    program = small.step.lower(*nnx.clone(given)).as_text()
    return functions, layers, model.attn.attention_fn, dict(jax.config.values), program

def facts(tuned):
    trials = [[x.code, x.kept, x.exact, x.plan is not None, x.error] for x in tuned.trials]
    return {"text": str(tuned), "trials": trials, "ms": [tuned.before.wall_ms, tuned.best.wall_ms]}

model, *_ = given = small.arguments()
before, compile, count, found = surroundings(), planning._compile, [], {}
planning._compile = lambda *args: count.append(1) or compile(*args)
tuned = nnxprof.tune(small.step, *given, on="H100", tokens_per_step=2048)
tuned.save(sys.argv[1] + "/logs")
found["whole"] = facts(tuned) | {"compilations": len(count), "html": tuned._repr_html_()}
found["whole"]["edits"] = [x.edit for x in tuned.trials]

def interrupted(*args):
    count.append(1)
    if len(count) == 3:
        raise KeyboardInterrupt
    return compile(*args)
count.clear()
planning._compile = interrupted
found["stopped"] = facts(nnxprof.tune(small.step, *given, on="H100"))
planning._compile = compile
found["is_as_before"] = surroundings() == before
only = ["fused-attention", "unroll", "shard-weights"]
found["float32"] = facts(nnxprof.tune(small.step, *given, on="H100", only=only))
half = nnx.jit(small.step.__wrapped__, donate_argnames="optimizer")
found["half"] = nnxprof.tune(half, *given, on="H100", only=["donate"]).trials[0].edit

def gradient(w, x): return jax.grad(lambda w: ((x @ w) ** 2).sum())(w)
def momentum(w, m, x): return w - (m := 0.9 * m + gradient(w, x)), m
def decayed_gradient(w, m, x): return gradient(w, x) + 0.1 * w
square = [jax.ShapeDtypeStruct((1024, 1024), "float32") for _ in range(3)]
for step in momentum, decayed_gradient:
    found[step.__name__] = nnxprof.tune(jax.jit(step), *square, on="H100", only=["donate"]).trials[0].edit
print(json.dumps(found))
"""

SCRIPT = """
import sys, jax, jax.numpy as jnp
print("the script's own line")
@jax.jit
def evaluate(w):
    return jax.lax.scan(lambda x, _: (x @ w, None), w, length=int(sys.argv[1]))[0].sum()
@jax.jit
def decode(w, cache, x):
    return cache.at[0].set(x @ w)
w, cache = jnp.ones((256, 256)), jnp.ones((65536, 256))
if int(sys.argv[1]):
    evaluate(w)
decode(w, cache, w[0])
"""

EQUINOX = """
import equinox as eqx, jax, optax
@eqx.filter_jit
def step(model, x):
    grads = eqx.filter_grad(lambda model: jax.numpy.tanh(model(x)).sum())(model)
    return optax.apply_updates(model, grads)
step(eqx.nn.Linear(4096, 4096, key=jax.random.key(0)), jax.numpy.ones(4096))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    compilers.require("gpu")
    made = tmp_path_factory.mktemp("tuning")
    (made / "small.py").write_text(SMALL)
    (made / "serve.py").write_text(SCRIPT)
    return made


@pytest.fixture(scope="module")
def found(folder):
    return json.loads(compilers.run_python("-c", TUNE, folder))


def test_a_draft_gets_a_list_of_changes_with_their_lines(found):
    whole = found["whole"]

    assert whole["trials"] == [
        ["donate", True, True, True, None],
        ["bfloat16", True, False, True, None],
        ["fused-attention", True, False, True, None],
    ]
    assert whole["compilations"] == 4
    assert whole["ms"][1] < whole["ms"][0] / 2
    assert "small.py:13\n- @nnx.jit\n+ @nnx.jit(donate_argnums=(0, 1))" in whole["edits"][0]
    assert "+ return self.up(self.attn(x)).astype(jnp.float32)" in whole["edits"][1]
    assert "dtype=jnp.bfloat16, attention_fn=fused_attention)" in whole["edits"][2]
    assert "tokens/s" in whole["text"].splitlines()[0]
    assert whole["text"].count("That changes the rounding.") == 2


def test_the_users_objects_and_jax_are_as_they_were_even_after_ctrl_c(found):
    assert found["is_as_before"]


def test_a_step_that_donates_half_its_state_is_told_the_other_half(found):
    assert found["half"].startswith("Donate `model`, whose")
    assert "donate_argnums=(0, 1)" in found["half"]


def test_an_update_that_is_written_out_is_donated_and_a_gradient_is_not(found):
    assert found["momentum"].startswith("Donate `w` and `m`, whose")
    assert found["decayed_gradient"] == ""


def test_ctrl_c_gives_what_has_been_found(found):
    assert [code for code, *_ in found["stopped"]["trials"]] == ["donate"]
    assert "1. donate: " in found["stopped"]["text"]
    assert "It was stopped early" in found["stopped"]["text"]


def test_a_trial_that_fails_is_listed_with_its_reason(found):
    (code, kept, _, has_plan, error), *others = found["float32"]["trials"]

    assert (code, kept, has_plan) == ("fused-attention", False, False)
    assert "takes no float32" in error
    assert [(x[0], x[4].split()[:4]) for x in others] == [
        (code, ["The", "step", "has", "no"]) for code in ("unroll", "shard-weights")
    ]
    assert error in found["float32"]["text"]
    assert found["float32"]["ms"][0] == found["float32"]["ms"][1]


def test_the_users_strings_are_text_in_a_notebook_and_absent_from_a_file(found, folder):
    saved = nnxprof.load(folder / "logs")

    assert "&lt;b&gt;secret" in found["whole"]["html"]
    assert "<b>" not in found["whole"]["html"]
    assert saved.wall_ms == found["whole"]["ms"][1]
    assert "small.py:8: give the `Linear` `dtype=jnp.bfloat16`." in str(saved)
    assert not any(b"secret" in x.read_bytes() for x in (folder / "logs").rglob("*.pb"))


def test_the_command_tunes_any_function_and_prints_only_its_json(folder):
    flags = "--on=H100", "--tune", "--function=decode", "--format=summary"

    done = compilers.run("-m", "nnxprof", "plan", *flags, folder / "serve.py", 0)

    (change,) = json.loads(done.stdout)["changes"]
    assert change["after"]["bytes"] < 0.6 * change["before"]["bytes"]
    assert [(x["source"], x["new"]) for x in change["edits"]] == [
        ("serve.py:7", "@jax.jit(donate_argnums=(1,))")
    ]
    assert "the script's own line" in done.stderr


def test_an_evaluation_that_would_take_hours_is_named_and_not_run(folder):
    with pytest.raises(RuntimeError, match=r"runs evaluate on the CPU.*turn it off"):
        compilers.run("-m", "nnxprof", "plan", "--on=H100", folder / "serve.py", 10**9)


@pytest.mark.long
def test_a_function_that_is_not_found_is_told_from_those_that_were_called(folder):
    with pytest.raises(RuntimeError, match=r"jitted decoder .* called evaluate, decode\."):
        compilers.run(
            "-m", "nnxprof", "plan", "--on=H100", "--function=decoder", folder / "serve.py", 1
        )


def test_an_equinox_script_keeps_its_name_and_the_shells_pipe(folder):
    """In `2> >(cat)` the reader is a child of the process, and none of the script's."""
    script = folder / "eqx.py"
    script.write_text(EQUINOX)
    command = f"{sys.executable} -m nnxprof plan --on=H100 {script} 2> >(cat >&2)"

    done = compilers.run(
        "-c", f"import os; os.execvp('bash', ['bash', '-c', {f'exec {command}'!r}])"
    )

    assert f"planning step at {script}:3" in done.stderr
    assert 'Give `eqx.filter_jit` `donate="all"`' in done.stdout


@pytest.mark.long
def test_ctrl_c_in_the_command_prints_what_has_been_found(folder):
    interrupt = "nnxprof._api.tuning.say = lambda text: os.kill(os.getpid(), signal.SIGINT)"
    script = f"{SMALL}\nimport os, signal, nnxprof._api.tuning\n{interrupt}\nstep(*arguments())"
    (folder / "train.py").write_text(script)

    printed = compilers.run_python(
        "-m", "nnxprof", "plan", "--on=H100", "--tune", folder / "train.py"
    )

    assert printed.startswith("Predicted for 1 × H100")
    assert "It was stopped early" in printed


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "kept"),
    [("decoder", ["donate"]), ("plain", ["unroll"])],
)
def test_the_printed_edits_give_the_best_plan_and_the_same_numbers(tmp_path, name, kept):
    compilers.require("gpu")

    score = json.loads(compilers.run_python(drafts.__file__, tmp_path, name))[name]

    assert score["kept"] == kept
    assert drafts.faults(score) == []


def test_a_stored_tuning_opens_on_its_best_plan_with_its_list(capsys):
    best, before = nnxprof.load(SAVED), nnxprof.load(SAVED / "before")
    main(["report", str(SAVED), "--format", "markdown"])

    assert best.wall_ms < before.wall_ms / 2
    assert [x["code"] for x in best.to_dict()["changes"]] == [
        "donate",
        "bfloat16",
        "fused-attention",
    ]
    assert "\n    + @nnx.jit(donate_argnums=(0, 1))\n" in capsys.readouterr().out
    assert before.to_dict()["changes"] == []


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (Cost(9, 9, True), Cost(1, 1, False)),
        (Cost(90, 200, True), Cost(100, 100, True)),
        (Cost(100.5, 90, True), Cost(100, 100, True)),
        (Cost(200, 101, False), Cost(100, 113, False)),
    ],
)
def test_fit_comes_before_speed_and_speed_before_size(better, worse):
    assert beats(better, worse)
    assert not beats(worse, better)
    assert not beats(better, better)


@pytest.mark.parametrize("only", [[], ["fp8"], "bf16", 3, [None]])
def test_only_takes_a_list_of_codes(only):
    with pytest.raises(nnxprof.NnxprofError, match=r"only=.* is not usable.*'donate'"):
        nnxprof.tune(abs, 1.0, on="H100", only=only)


@pytest.mark.parametrize("executor", [4, "processes", subprocess.Popen])
def test_an_executor_that_is_none_gets_a_clear_error(executor):
    with pytest.raises(nnxprof.NnxprofError, match=r"executor=.* Give a `concurrent"):
        nnxprof.search(lambda n: None, executor=executor, n=[1])
