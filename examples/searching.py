"""Searches for the best batch, mesh and remat of a 7B model on 8 H100s. It needs no GPU.

pip install '.[plan-gpu]'
python examples/searching.py logs
"""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import nnxprof


class Config(NamedTuple):
    """The sizes are Llama 2 7B's."""

    layers: int = 32
    width: int = 4096
    hidden: int = 11008
    kv_heads: int = 32
    vocabulary: int = 32000
    length: int = 4096
    remat: bool = False
    policy: object = None


HEAD = 128


def linear(inputs, outputs, rngs):
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=jnp.bfloat16, rngs=rngs)


class Attention(nnx.Module):
    def __init__(self, config, rngs):
        self.splits = (config.width // HEAD, config.width // HEAD + config.kv_heads)
        self.qkv = linear(config.width, config.width + 2 * config.kv_heads * HEAD, rngs)
        self.out = linear(config.width, config.width, rngs)

    def __call__(self, x):
        heads = jnp.split(self.qkv(x).reshape(*x.shape[:2], -1, HEAD), self.splits, axis=2)
        kernel = "cudnn" if jax.default_backend() == "gpu" else "xla"
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True, implementation=kernel)
        return self.out(mixed.reshape(x.shape))


class MLP(nnx.Module):
    def __init__(self, config, rngs):
        self.up = linear(config.width, 2 * config.hidden, rngs)
        self.down = linear(config.hidden, config.width, rngs)

    def __call__(self, x):
        gate, value = jnp.split(self.up(x), 2, axis=-1)
        return self.down(nnx.silu(gate) * value)


class Block(nnx.Module):
    def __init__(self, config, rngs):
        self.norm1 = nnx.RMSNorm(config.width, dtype=jnp.bfloat16, rngs=rngs)
        self.attn = Attention(config, rngs)
        self.norm2 = nnx.RMSNorm(config.width, dtype=jnp.bfloat16, rngs=rngs)
        self.mlp = MLP(config, rngs)

    def __call__(self, x):
        x = by_batch(x + self.attn(self.norm1(x)))
        return by_batch(x + self.mlp(self.norm2(x)))


class LM(nnx.Module):
    def __init__(self, config, rngs):
        self.config = nnx.static(config)
        keys = jax.random.split(rngs.params(), config.layers)
        self.embed = nnx.Embed(config.vocabulary, config.width, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.head = linear(config.width, config.vocabulary, rngs)

    def __call__(self, tokens):
        def layer(x, block):
            return block(x)

        if self.config.remat:
            layer = nnx.remat(layer, policy=self.config.policy)
        layers = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(layers(by_batch(self.embed(tokens)), self.blocks))


def by_batch(x):
    return jax.lax.with_sharding_constraint(x, P("data"))


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, tokens):
    def loss(model):
        logits = model(tokens).astype(jnp.float32)
        labels = jnp.roll(tokens, -1, axis=1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def arguments(config, mesh, batch, *, fsdp):
    """The model, its optimizer and a batch, as shapes. With `fsdp`, each matrix is split."""

    def make():
        model = LM(config, nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)

    def shaped(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))

    def place(array):
        if not fsdp or array.size <= config.layers * config.width:
            return shaped(array.shape, array.dtype)
        spec = [None] * array.ndim
        spec[array.shape.index(config.width)] = "data"
        if "tp" in mesh.axis_names:  # It takes the matrix's other axis.
            spec[-1 if spec[-2] else -2] = "tp"
        return shaped(array.shape, array.dtype, *spec)

    graph, state = nnx.split(nnx.eval_shape(make))
    tokens = shaped((batch, config.length), jnp.int32, "data")
    return *nnx.merge(graph, jax.tree.map(place, state)), tokens


def plan(batch, *, fsdp=True, tp=1, remat=None):
    axes = {"data": 8 // tp} | ({"tp": tp} if tp > 1 else {})
    auto = (jax.sharding.AxisType.Auto,) * len(axes)
    mesh = jax.sharding.AbstractMesh(tuple(axes.values()), tuple(axes), auto)
    call = train_step, *arguments(Config(), mesh, batch, fsdp=fsdp)
    return nnxprof.plan(*call, on="8xH100", tokens_per_step=batch * 4096, add_remat=remat)


def candidate(batch, tp, remat):
    return plan(batch, tp=tp, remat={"LM/blocks": remat})


def main(logdir):
    found = nnxprof.search(candidate, batch=[16, 32, 64], tp=[1, 2], remat=["dots", "full"])
    print(found)
    found.save(f"{logdir}/search")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "logs")
