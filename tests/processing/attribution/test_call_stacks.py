"""Real traces that were recorded without nnxprof get their rows from Python's call stacks."""

from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import nnxprof
from support.layers import X, codes, linear, loss, phases
from support.models import gpt_training, train_step


def plain_trace(folder, function, *arguments):
    jax.block_until_ready(function(*arguments))
    with jax.profiler.trace(folder):
        jax.block_until_ready(function(*arguments))
    return nnxprof.load(folder)


def flops_by_class(profile):
    return Counter(
        {x["path"]: x["flops"] for x in profile.table(by="class") if x["path"][0] != "["}
    )


def test_each_class_has_the_work_that_a_named_capture_gives_it(tmp_path):
    step, arguments = nnx.jit(train_step), gpt_training()
    plain = plain_trace(tmp_path / "plain", step, *arguments)
    with nnxprof.trace(tmp_path / "named") as recording:
        step(*arguments)

    named, found = flops_by_class(recording.profile), flops_by_class(plain)

    assert codes(plain) == {"no-scopes"}
    assert {"forward", "backward"} <= phases(plain, "GPT/Block")
    assert plain.modules["[optimizer]"].total_ms > 0
    for name, flops in named.items():
        assert found[name] == pytest.approx(flops, abs=0.01 * named["GPT"]), name


def attend(x):
    return jnp.tanh(x @ x.T) @ x


def predict(x):
    return attend(x) @ x.T


def test_plain_functions_are_rows(tmp_path):
    profile = plain_trace(tmp_path, jax.jit(predict), X)

    assert profile.modules["predict/attend"].flops > profile.modules["predict"].flops / 2


class Deep(nnx.Module):
    def __init__(self):
        self.fc = linear()

    def __call__(self, x, levels=12):
        return self._descend(x, levels)

    def _descend(self, x, levels):
        return self._descend(x, levels - 1) if levels else self.fc(x)


class Shallow(nnx.Module):
    def __init__(self):
        self.fc, self.deep = linear(), Deep()

    def __call__(self, x):
        return self.deep(self.fc(x))


def test_a_stack_that_was_cut_short_is_joined_to_no_wrong_parent(tmp_path):
    limit = jax.config.jax_traceback_in_locations_limit
    jax.config.update("jax_traceback_in_locations_limit", 10)
    try:
        profile = plain_trace(tmp_path, nnx.jit(loss), Shallow(), X)
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)

    products = {path: x.flops for path, x in profile.modules.items() if path.endswith("Linear")}

    assert len(products) == 2
    assert next(path for path in products if path != "Shallow/Linear").startswith("…/Deep")
