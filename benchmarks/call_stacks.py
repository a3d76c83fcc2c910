"""Each class's share of the demo's time, in a plain JAX trace and in a named capture."""

import statistics
import tempfile
from collections import defaultdict

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import nnxprof
from nnxprof._cli import demo_model

PAIRS, STEPS = 5, 10
MOST_POINTS = 2

model = demo_model.GPT(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
batch = jnp.zeros((demo_model.BATCH, demo_model.LENGTH + 1), jnp.int32)


def step():
    jax.block_until_ready(demo_model.train_step(model, optimizer, batch))


def shares(record):
    """Each class's part of the busy time, with its children and without, in percent."""
    with tempfile.TemporaryDirectory() as logdir:
        with record(logdir):
            for _ in range(STEPS):
                step()
        profile = nnxprof.load(logdir, cache=False)
    return {
        (row["path"], figure): 100 * row[f"{figure}_ms"] / profile.busy_ms
        for row in profile.table(by="class")
        for figure in ("total", "self")
        if row["class"] or row["path"] == "[optimizer]"
    }


if __name__ == "__main__":
    with nnxprof.scopes():
        step()
    step()
    found = defaultdict(lambda: ([], []))
    for _ in range(PAIRS):  # In turns, so that a slow spell hits both sides alike.
        for side, record in enumerate((nnxprof.trace, jax.profiler.trace)):
            for key, share in shares(record).items():
                found[key][side].append(share)
    for (name, figure), sides in found.items():
        named, plain = (statistics.median(side or [0]) for side in sides)
        verdict = "holds" if abs(named - plain) <= MOST_POINTS else "MISSED"
        print(f"{name:20} {figure:5} {named:5.1f}% named, {plain:5.1f}% plain: {verdict}")
