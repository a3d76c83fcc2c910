"""Comparisons of real captures, in what has no noise."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import nnxprof
from support.layers import Layer, Net, X, loss


def record(folder, *calls):
    with nnxprof.trace(folder, skip=1, steps=4) as recording:
        for _ in range(5):
            jax.block_until_ready([call() for call in calls])
            recording.step()
    return recording.profile


def test_a_heavier_evaluation_is_no_change_in_the_memory_of_training(tmp_path):
    model, large = Net(), jnp.tile(X, (64, 1))
    train, evaluate = nnx.jit(nnx.grad(loss)), nnx.jit(lambda model, x: model(x))
    before = record(tmp_path / "a", lambda: train(model, X))
    after = record(tmp_path / "b", lambda: train(model, X), lambda: evaluate(model, large))

    row = nnxprof.diff(before, after).modules["Net"]

    assert after.modules["Net"].peak_bytes != before.modules["Net"].peak_bytes
    assert row.before_peak_bytes == row.after_peak_bytes == before.modules["Net"].peak_bytes


class Scanned(nnx.Module):
    def __init__(self, remat):
        self.layer, self.remat = Layer(), remat

    def __call__(self, x):
        def body(x, _):
            return jnp.sin(jnp.cos(self.layer(x))), None

        return jax.lax.scan(jax.checkpoint(body) if self.remat else body, x, length=16)[0]


@pytest.mark.parametrize(("order", "words"), [(1, "Remat saves "), (-1, "Dropping remat costs ")])
def test_remat_reads_as_memory_saved_and_time_paid(tmp_path, order, words):
    train, x = nnx.jit(nnx.grad(loss)), jnp.tile(X, (4, 1))
    models = Scanned(remat=False), Scanned(remat=True)
    sides = [record(tmp_path / str(m.remat), lambda m=m: train(m, x)) for m in models]

    summary = nnxprof.diff(*sides[::order]).summary

    assert summary.startswith(words)
    assert "and the step is" in summary
