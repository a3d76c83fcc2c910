"""Finds and fixes a wrong sharding, on four CPU devices. docs/sharding.md goes through it.

python examples/sharding_tutorial.py logs
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import nnxprof

WIDTH, TOKENS = 256, 1024


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.gelu(self.up(x)))


class Model(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([Block(rngs) for _ in range(4)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def place(layer, spec):
    layer.kernel = nnx.Param(jax.device_put(layer.kernel[...], spec))


def sharded_model():
    model = Model(nnx.Rngs(0))
    for block in model.blocks:
        place(block.up, P(None, "tp"))
        place(block.down, P("tp", None))
    return model


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, batch):
    loss, grads = nnx.value_and_grad(lambda model: (model(batch) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def record(model, logdir):
    optimizer = nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param)
    batch = jax.device_put(jnp.ones((TOKENS, WIDTH)), P("data"))
    with nnxprof.trace(logdir, skip=2, steps=5) as recording:
        for _ in range(7):
            train_step(model, optimizer, batch)
            recording.step(tokens=TOKENS)
    return recording.profile


def main(logs):
    auto = jax.sharding.AxisType.Auto
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "tp"), (auto, auto))):
        model = sharded_model()
        place(model.blocks[2].down, P(None, "tp"))  # The mistake.
        wrong = record(model, logs / "wrong")
        print(wrong)
        print(wrong.modules["Model/blocks.2/down"].weights)

        fixed = record(sharded_model(), logs / "fixed")
        print(nnxprof.diff(wrong, fixed))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "logs"))
