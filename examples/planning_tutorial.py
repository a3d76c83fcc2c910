"""Tunes the first draft of a 6.6B model, which is far too large for 8 H100s. It needs no GPU.

docs/planning.md goes through it.

    pip install '.[plan-gpu]'
    python examples/planning_tutorial.py logs
"""

import sys

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import nnxprof

LAYERS, WIDTH, VOCABULARY, BATCH, LENGTH = 32, 4096, 32000, 16, 4096


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1 = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(32, WIDTH, use_bias=False, decode=False, rngs=rngs)
        self.norm2 = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x):
        x = x + self.attn(self.norm1(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class LM(nnx.Module):
    def __init__(self, rngs):
        keys = jax.random.split(rngs.params(), LAYERS)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)

    def __call__(self, tokens):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def layers(x, block):
            return block(x)

        return self.embed.attend(layers(self.embed(tokens), self.blocks))


@nnx.jit
def train_step(model, optimizer, tokens):
    def loss(model):
        labels = jnp.roll(tokens, -1, axis=1)
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens), labels).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def shapes():
    """The model, its optimizer and a batch, with no memory behind them. Only the batch is split."""
    mesh = jax.sharding.AbstractMesh((8,), ("data",), (jax.sharding.AxisType.Auto,))
    by_batch = jax.NamedSharding(mesh, jax.P("data"))

    def make():
        model = LM(nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)

    return *nnx.eval_shape(make), jax.ShapeDtypeStruct((BATCH, LENGTH), "int32", sharding=by_batch)


def main(logdir):
    model, optimizer, tokens = shapes()
    tuned = nnxprof.tune(train_step, model, optimizer, tokens, on="8xH100", tokens_per_step=65536)
    print(tuned)
    tuned.save(logdir)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "logs")
