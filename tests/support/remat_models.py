"""One residual network in each library, as written and with the remat that a plan prints."""

# ruff: noqa: B023

import os

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import linen as nn, nnx

import nnxprof


def compile_quickly():
    """Triton's kernels take most of a small model's compilation."""
    os.environ["XLA_FLAGS"] += " --xla_gpu_enable_triton_gemm=false"


WIDTH, LAYERS, ROWS = 128, 2, 32768


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.drop = nnx.Dropout(0.1, broadcast_dims=(0,))
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, train, rngs=None):
        hidden = nnx.gelu(self.up(self.norm(x)))
        return x + self.down(self.drop(hidden, rngs=rngs) if train else hidden)


class Net(nnx.Module):
    def __init__(self, remat, scan):
        self.remat, self.scan = remat, scan
        if scan:
            keys = jax.random.split(jax.random.key(0), LAYERS)
            self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)
        else:
            self.blocks = nnx.List(Block(nnx.Rngs(n)) for n in range(LAYERS))

    def __call__(self, x, rngs):
        def layer(x, block):
            if self.remat:
                return nnx.remat(lambda m: m(x, False))(block)  # Printed for nnx-scan.
            return block(x, False)

        if self.scan:
            return nnx.scan(layer, out_axes=nnx.Carry)(x, self.blocks)
        for b in self.blocks:
            if self.remat:
                x = nnx.remat(lambda m, rngs: m(x, True, rngs))(b, rngs)  # Printed for nnx.
            else:
                x = b(x, True, rngs)
        return x


def _inputs(rows, real):
    make = lambda: jax.random.normal(jax.random.key(1), (rows, WIDTH))  # noqa: E731
    return make() if real else jax.eval_shape(make)


def nnx_step(remat, rows=ROWS, real=False, scan=False):
    @nnx.jit
    def step(model, rngs, x):
        found = nnx.value_and_grad(lambda model, rngs: (model(x, rngs) ** 2).mean())(model, rngs)
        return found, nnx.state(model, nnx.BatchStat), nnx.state(rngs, nnx.RngCount)

    return step, Net(remat, scan), nnx.Rngs(0), _inputs(rows, real)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.BatchNorm(use_running_average=False)(x)))
        return x + nn.Dense(WIDTH)(nn.Dropout(0.1, (0,), deterministic=False)(hidden)), None


class Stack(nn.Module):
    remat: bool
    scan: bool

    @nn.compact
    def __call__(self, x):
        if self.scan:
            layer = Layer
            if self.remat:
                layer = nn.remat(Layer)  # Said in words for linen-scan.
            axes, rngs = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
            scan = nn.scan(layer, variable_axes=axes, split_rngs=rngs, length=LAYERS)
            return scan(name="layers")(x, None)[0]
        for _ in range(LAYERS):
            if self.remat:
                x, _ = nn.remat(lambda m: m(x))(Layer())  # Printed for linen.
            else:
                x, _ = Layer()(x)
        return x


def linen_step(remat, rows=ROWS, real=False, scan=False):
    model = Stack(remat, scan)

    @jax.jit
    def step(variables, key, x):
        def loss(params):
            given = {**variables, "params": params}
            y, state = model.apply(given, x, rngs={"dropout": key}, mutable="batch_stats")
            return (y**2).mean(), state

        return jax.value_and_grad(loss, has_aux=True)(variables["params"])

    key = jax.random.key(0)
    return step, jax.jit(model.init)(key, _inputs(8, True)), key, _inputs(rows, real)


class Residual(eqx.Module):
    mlp: eqx.nn.MLP

    def __call__(self, x):
        return x + jax.vmap(self.mlp)(x)


class Tower(eqx.Module):
    layers: list
    remat: bool = eqx.field(static=True)

    def __call__(self, x):
        for layer in self.layers:
            if self.remat:  # noqa: SIM108
                x = eqx.filter_checkpoint(layer)(x)  # Printed for equinox.
            else:
                x = layer(x)
        return x


def equinox_step(remat, rows=ROWS, real=False):
    keys = jax.random.split(jax.random.key(0), LAYERS)
    layers = [Residual(eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jnp.sin, key=key)) for key in keys]
    step = eqx.filter_value_and_grad(lambda model, x: (model(x) ** 2).mean())
    return lambda model, x: step(model, x), Tower(layers, remat), _inputs(rows, real)


MODELS = {
    "nnx": (nnx_step, "Net/blocks.*"),
    "nnx-scan": (lambda remat, **sizes: nnx_step(remat, scan=True, **sizes), "Net/blocks"),
    "linen": (linen_step, "Stack/Layer_*"),
    "linen-scan": (lambda remat, **sizes: linen_step(remat, scan=True, **sizes), "Stack/layers"),
    "equinox": (equinox_step, "Tower/layers.*"),
}


@nnx.jit
def _predict(layer, x):
    return layer(x)


def candidate(rows, note):
    if rows == 0:
        raise KeyboardInterrupt
    if rows < 0:
        raise ValueError("no rows")
    layer = nnx.eval_shape(lambda: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)))
    return nnxprof.plan(_predict, layer, _inputs(rows, False), on="H100", tokens_per_step=rows)
