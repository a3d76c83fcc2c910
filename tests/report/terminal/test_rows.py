"""The text table has a row for each thing that the model does, once and in the model's order."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import nnxprof
from nnxprof.processing.base.units import count, percent
from support.folders import ROOT
from support.plans import save_corpus_plan


def names(report):
    """The table's first column, with its indentation."""
    table = str(report).partition("\nmodule ")[2].splitlines()[1:]
    rows = (re.match(r" *\w[\w.]*( \(\w+\))?(?=  | ×)", line) for line in table)
    return [row[0] for row in rows if row]


class MLP(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(8, 16, rngs=rngs)
        self.down = nnx.Linear(16, 8, rngs=rngs)

    @jax.named_scope("mlp")
    def __call__(self, x):
        return self.down(nnx.relu(self.up(x)))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.mix, self.mlp = nnx.RMSNorm(8, rngs=rngs), MLP(rngs), MLP(rngs)

    def __call__(self, x):
        with jax.named_scope("mix"):
            x = x + self.mix(self.norm(x))
        return x + self.mlp(x)


class Stack(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)

    def __call__(self, x):
        return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks).sum()


def test_a_scanned_train_step_has_each_module_once(record):
    step = nnx.jit(nnx.value_and_grad(lambda model, x: model(x)))

    profile = record(step, Stack(), jnp.ones((64, 8)))

    assert names(profile) == [
        "Stack",
        "  blocks (Block)",
        "    mix",
        "      norm (RMSNorm)",
        "      mix (MLP)",
        "        mlp",
        "          up (Linear)",
        "          down (Linear)",
        "    mlp (MLP)",
        "      up (Linear)",
        "      down (Linear)",
    ]
    assert [path for path in profile.modules if path.count("blocks") > 1] == []
    assert profile.modules["Stack/blocks/mix/norm"].params == 3 * 8


def test_a_capture_that_did_not_record_the_order_of_calls_has_it_from_its_ops():
    shown = names(nnxprof.load(ROOT / "demo_logs/h200"))

    first, second = (shown.index(f"  blocks.{n} (Block)") for n in range(2))
    assert shown[1:first] == ["  embed (Embed)"]
    assert shown[first + 1 : second] == shown[second + 1 : 2 * second - first]
    assert [name.split()[0] for name in shown[first + 3 : first + 6]] == ["query", "key", "value"]


class TimesOne(nnx.Module):
    def __call__(self, x):
        return x * 1.0


def test_a_module_with_no_time_and_no_memory_has_no_line(record):
    first, last = (nnx.Linear(8, 8, rngs=nnx.Rngs(n)) for n in range(2))
    model = nnx.Sequential(first, TimesOne(), last)

    profile = record(nnx.jit(lambda model, x: model(x)), model, jnp.ones((4, 8)))

    assert profile.modules["Sequential/layers.1"].total_ms == 0
    assert [name for name in names(profile) if "TimesOne" in name] == []
    assert "  layers.2 (Linear)" in names(profile)


def test_a_module_under_two_scopes_has_its_parameters_once_in_its_class(record):
    def step(model, x):
        with jax.named_scope("again"):
            y = model(x + 1)
        return model(x) * y

    profile = record(nnx.jit(step), nnx.Linear(8, 8, rngs=nnx.Rngs(0)), jnp.ones((4, 8)))

    (linear,) = (row for row in profile.table(by="class") if row["path"] == "Linear")
    assert (linear["members"], linear["params"]) == (2, 72)


def test_a_diff_of_different_batches_has_one_measure(tmp_path):
    small, large = (
        save_corpus_plan("h100-cublas.transformer", tmp_path / str(tokens), tokens=tokens)
        for tokens in (1000, 4000)
    )

    text = str(nnxprof.diff(small, large))

    before, after = re.search(r"1.00k tokens take (\S+) .s → (\S+) .s \(4.0× faster", text).groups()
    assert float(after) == pytest.approx(float(before) / 4, rel=0.01)
    assert re.search(r"\+\d", text.partition("\nmodule ")[2]) is None


def test_a_small_figure_is_not_written_as_zero():
    assert [count(0.25), count(1.5), count(3), count(123.4)] == ["0.250", "1.50", "3", "123"]
    assert [percent(0), percent(1e-5), percent(0.001)] == ["0.0%", "<0.1%", "0.1%"]
