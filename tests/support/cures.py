"""Pairs of a model and the same model cured as a finding's words say, and well-written models.

Each function builds a `Run`. It is given `advice`, which is empty at first and then the finding's
message, and `size`, which picks the first of two values for a plan and the second for a CPU. Every
step returns its loss first. Run as a script under `compilers.run`, this saves the pairs' plans.
"""

import json
import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn, nnx
from jax.sharding import PartitionSpec as P

import nnxprof
from support import workloads as w

BF16, F32 = jnp.bfloat16, jnp.float32
KEY = partial(jax.random.key, 0)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Run(NamedTuple):
    step: Callable
    arguments: Callable
    on: str = "H100"
    mesh: dict = {}  # noqa: RUF012
    spec: Callable = lambda name, shape: P()
    environment: dict = {}  # noqa: RUF012
    settings: dict = {}  # noqa: RUF012
    batches: int = 1  # How many of the first version's its step holds.

    @contextmanager
    def _set_up(self, devices):
        before = {name: getattr(jax.config, name) for name in self.settings}
        with (
            mock.patch.dict(os.environ, self.environment),
            jax.set_mesh(mesh := self._mesh(devices)),
        ):
            try:
                for name, value in self.settings.items():
                    jax.config.update(name, value)
                yield mesh
            finally:
                for name, value in before.items():
                    jax.config.update(name, value)

    def _mesh(self, devices):
        shape = tuple(self.mesh.values())
        devices = np.array(devices[: math.prod(shape)]).reshape(shape)
        return jax.sharding.Mesh(devices, tuple(self.mesh)) if self.mesh else None

    def _placed(self, arguments, mesh, place):
        def one(path, x):
            return place(x, jax.NamedSharding(mesh, self.spec(jax.tree_util.keystr(path), x.shape)))

        return jax.tree.map_with_path(one, arguments) if mesh else arguments

    def plan(self):
        def place(x, sharding):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        with without_cudnn(), self._set_up(jax.devices("cpu")):
            arguments = nnx.eval_shape(self.arguments)
        with self._set_up(nnxprof.devices(self.on)) as mesh:
            return nnxprof.plan(self.step, *self._placed(arguments, mesh, place), on=self.on)

    def loss(self):
        with without_cudnn(), self._set_up(jax.devices("cpu")) as mesh:
            results = self.step(*self._placed(self.arguments(), mesh, jax.device_put))
            # XLA's threads read the environment, and crash if it is restored while they run.
            jax.block_until_ready(results)
        return np.asarray(jax.tree.leaves(results)[0], np.float32)


def without_cudnn():
    """On the CPU, XLA's attention stands for cuDNN's."""
    attend = jax.nn.dot_product_attention

    def on_cpu(*qkv, implementation=None, **options):
        return attend(*qkv, **options)

    return mock.patch.object(jax.nn, "dot_product_attention", on_cpu)


class Pair(NamedTuple):
    code: str | None  # None for a well-written model.
    words: str  # Of the cure that is followed.
    build: Callable


PAIRS = {}


def pair(code, words="", **variants):
    """`variants` has the keywords of several pairs that one function builds."""

    def register(build):
        for name, keywords in (variants or {build.__name__: {}}).items():
            PAIRS[name] = Pair(code, words, partial(build, **keywords))
        return build

    return register


def large(for_a_plan, for_a_cpu):
    return for_a_plan


def small(for_a_plan, for_a_cpu):
    return for_a_cpu


def normal(*shape, dtype=BF16, scale=1):
    return (jax.random.normal(jax.random.key(sum(shape)), shape) * scale).astype(dtype)


def matrix(*shape, dtype=BF16):
    return normal(*shape, dtype=dtype, scale=shape[-2] ** -0.5)


def ids(*shape, below):
    return jax.random.randint(KEY(), shape, 0, below)


def squared(x):
    return jnp.square(x.astype(F32)).mean()


def gradient(loss, **options):
    return jax.jit(jax.value_and_grad(loss), **options)


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def language(sizes, **options):
    return w._language(w.Transformer, sizes, **{"attention": "cudnn", **options})


def feed_forward(x, layer):
    return x + jax.nn.gelu(x @ layer["up"]) @ layer["down"], None


def stacked(layers, width, dtype=BF16):
    up, down = (layers, width, 4 * width), (layers, 4 * width, width)
    return {"up": matrix(*up, dtype=dtype), "down": matrix(*down, dtype=dtype)}


class LinenBlock(nn.Module):
    dtype: type | None = BF16
    param_dtype: type = F32

    @nn.compact
    def __call__(self, x):
        options = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], **options)(nn.LayerNorm(**options)(x)))
        return x + nn.Dense(x.shape[-1], **options)(hidden)


def linen_run(model, make, *others, loss=squared, **options):
    """`make` gives the model's input."""
    step = gradient(lambda params, x: loss(model.apply(params, x)))
    return Run(step, lambda: (model.init(KEY(), make()), make()), *others, **options)


class EquinoxBlock(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, width):
        self.up = eqx.nn.Linear(width, 4 * width, key=KEY())
        self.down = eqx.nn.Linear(4 * width, width, key=KEY())

    def __call__(self, x):
        return x + self.down(jax.nn.gelu(self.up(x)))


# float32-compute and wide-dtype


class FlaxBlock(nnx.Module):
    def __init__(self, width, rngs, dtype=None, **attention):
        options = {"dtype": dtype, "rngs": rngs}
        self.norm = nnx.LayerNorm(width, **options)
        self.attn = nnx.MultiHeadAttention(8, width, decode=False, **options, **attention)
        self.up = nnx.Linear(width, 4 * width, **options)
        self.down = nnx.Linear(4 * width, width, **options)

    def __call__(self, x, **masks):
        x = x + self.attn(self.norm(x), **masks)
        return x + self.down(nnx.gelu(self.up(x)))


@pair("float32-compute", "dtype=jnp.bfloat16")
def flax_defaults(advice, size):
    width = size(1024, 64)

    def arguments():
        block = FlaxBlock(width, nnx.Rngs(0), BF16 if advice else None)
        return block, normal(size(64, 2), size(256, 8), width, dtype=F32)

    return Run(gradient(lambda model, x: squared(model(x))), arguments)


@pair("float32-compute", "cast")
def equinox_in_float32(advice, size):
    def loss(model, x):
        model, x = cast((model, x), BF16) if advice else (model, x)
        return squared(jax.vmap(model)(x))

    def arguments():
        return EquinoxBlock(size(512, 16)), normal(size(98304, 8), size(512, 16), dtype=F32)

    return Run(gradient(loss), arguments, "A100")


@pair("float32-compute", "promotes")
def table_promotes_a_scan(advice, size):
    width, length = size(1024, 16), size(2048, 8)

    def loss(params, x):
        x = x + jnp.sin(jnp.arange(length)[:, None] / jnp.arange(1, width + 1))
        return squared(jax.lax.scan(feed_forward, x.astype(BF16) if advice else x, params)[0])

    return Run(gradient(loss), lambda: (stacked(4, width), normal(8, length, width)))


@pair("float32-compute", "promotes")
def norm_promotes_linen(advice, size):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RMSNorm()(x)
            x = x.astype(BF16) if advice else x
            return LinenBlock(None, BF16)(LinenBlock(None, BF16)(x))

    return linen_run(Net(), lambda: normal(size(16384, 8), size(1024, 16)))


@pair("wide-dtype", "dtype=")
def one_linen_block_is_wide(advice, size):
    dtypes = [BF16, BF16, BF16, BF16 if advice else F32]
    model = nn.Sequential([LinenBlock(x) for x in dtypes])
    return linen_run(model, lambda: normal(size(16384, 8), size(1024, 16)))


@pair("wide-dtype", "dtype=")
def nnx_head_is_wide(advice, size):
    sizes = size(w.Sizes(), w.Sizes().shrink(16))

    def arguments():
        model, *rest = language(sizes)
        model.head.dtype = BF16 if advice else None
        return model, *rest

    return Run(w.train_step, arguments)


# large-logits


@pair("large-logits", "chunk")
def nnx_head_and_optax(advice, size):
    sizes = size(w.Sizes(8, 4096, 1024, 65536), w.Sizes(2, 16, 64, 128))

    def loss(model, tokens):
        x = model.blocks[0](model.embed(tokens))

        def part(chunk):
            return cross_entropy(nnx.clone(model.head)(chunk[0]).astype(F32), chunk[1]).mean()

        if not advice:
            return part((x, tokens))
        chunks = [z.reshape(len(z), 8, -1, *z.shape[2:]).swapaxes(0, 1) for z in (x, tokens)]
        return jax.lax.map(jax.checkpoint(part), chunks).mean()

    return Run(gradient(loss), lambda: language(sizes, layers=1)[::2])


@pair("large-logits", "chunk")
def tied_table_and_one_hot(advice, size, length=2048):
    width, words = size(768, 16), size(50304, 64)

    def loss(params, tokens):
        x = jax.lax.scan(feed_forward, params["table"][tokens], params["layers"])[0]

        def part(chunk):
            logits = jax.nn.log_softmax((chunk[0] @ params["table"].T).astype(F32))
            return -(logits * jax.nn.one_hot(chunk[1], words)).sum(-1).mean()

        if not advice:
            return part((x, tokens))
        chunks = x.reshape(8, -1, width), tokens.reshape(8, -1)
        return jax.lax.map(jax.checkpoint(part), chunks).mean()

    def arguments():
        params = {"table": matrix(words, width), "layers": stacked(2, width)}
        return params, ids(16, size(length, 4), below=words)

    return Run(gradient(loss), arguments, "L4")


@pair("large-logits", "last position")
def prefill(advice, size):
    width, words = size(1024, 16), size(131072, 64)

    def step(params, x, last):
        x = jax.lax.scan(feed_forward, x, params["layers"])[0]
        return x[:, last] @ params["head"] if advice else (x @ params["head"])[:, last]

    def arguments():
        params = {"head": matrix(width, words), "layers": stacked(4, width)}
        return params, normal(4, size(2048, 8), width), jnp.int32(5)

    return Run(jax.jit(step), arguments)


# cache-copies and no-donation


def attend_to_cache(q, keys, values, axes):
    weights = jax.nn.softmax(jnp.einsum(f"bkgh,{axes}->bkgs", q, keys).astype(F32) / 8)
    return jnp.einsum(f"bkgs,{axes}->bkgh", weights.astype(q.dtype), values)


class Decoder(nnx.Module):
    def __init__(self, width, head, axes="bksh", update="slice"):
        options = {"use_bias": False, "param_dtype": BF16, "rngs": nnx.Rngs(0)}
        self.q = nnx.LinearGeneral(width, (8, 4, head), **options)
        self.kv = nnx.LinearGeneral(width, (2, 8, head), **options)
        self.axes, self.update = axes, update

    def write(self, cache, new, at):
        time = self.axes.index("s")
        new = jnp.expand_dims(new, time)
        if self.update == "slice":
            return jax.lax.dynamic_update_slice_in_dim(cache, new, at, time)
        return jnp.where(jax.lax.broadcasted_iota(int, cache.shape, time) == at, new, cache)

    def __call__(self, x, caches, at):
        new = self.kv(x).swapaxes(0, 1)
        caches = [self.write(cache, one, at) for cache, one in zip(caches, new, strict=True)]
        return attend_to_cache(self.q(x), *caches, self.axes), caches


def decoding(size, axes="bksh", update="slice", donate=2):
    width, head = size(4096, 16), size(128, 8)

    def arguments():
        cache = normal(size(32, 2), 8, size(4096, 16), head)
        cache = jnp.einsum(f"bksh->{axes}", cache)
        model = Decoder(width, head, axes, update)
        return model, normal(len(cache), width), [cache, -cache], jnp.int32(3)

    return Run(jax.jit(lambda model, *rest: model(*rest), donate_argnums=donate), arguments)


@pair("cache-copies", "axes")
def cache_has_time_before_heads(advice, size):
    return decoding(size, axes="bksh" if advice else "bskh")


@pair("cache-copies", "dynamic_update_slice")
def cache_is_updated_by_where(advice, size):
    return decoding(size, update="slice" if advice else "where")


@pair("cache-copies", "donate")
def cache_is_not_donated(advice, size):
    return decoding(size, donate=2 if advice else ())


@pair("cache-copies", "scan")
def scan_restacks_the_cache(advice, size):
    head = size(128, 8)

    def layer(x, weight_and_cache, at):
        weight, cache = weight_and_cache
        x = x @ weight
        cache = jax.lax.dynamic_update_slice_in_dim(cache, x[:, :, :1], at, 2)
        return attend_to_cache(x, cache, cache, "bksh"), cache

    def step(params, state, x, at):
        if not advice:
            return jax.lax.scan(partial(layer, at=at), x, (params, state))
        caches = []
        for each in zip(params, state, strict=True):
            x, cache = layer(x, each, at)
            caches.append(cache)
        return x, caches

    def arguments():
        state = normal(4, size(32, 2), 8, size(4096, 16), head)
        x = normal(state.shape[1], 8, 4, head)
        return matrix(4, head, head), list(state) if advice else state, x, jnp.int32(3)

    return Run(jax.jit(step, donate_argnums=1), arguments)


@pair("cache-copies", "only the new position")
def scan_carries_the_stack(advice, size):
    head = size(128, 8)

    def step(params, stack, x, at):
        def layer(carry, number):
            x, stack = carry
            new = (x @ params[number])[:, :, :1]
            if advice:
                stack = jax.lax.dynamic_update_slice(stack, new[None], (number, 0, 0, at, 0))
                cache = stack[number]
            else:
                cache = jax.lax.dynamic_update_slice_in_dim(stack[number], new, at, 2)
                stack = stack.at[number].set(cache)
            return (attend_to_cache(x, cache, cache, "bksh")[:, :, :1], stack), None

        return jax.lax.scan(layer, (x, stack), jnp.arange(4))[0]

    def arguments():
        stack = normal(4, size(32, 2), 8, size(4096, 16), head)
        return matrix(4, head, head), stack, normal(stack.shape[1], 8, 1, head), jnp.int32(3)

    return Run(jax.jit(step, donate_argnums=1), arguments)


def printed_unroll(advice):
    return int(re.search(r"unroll=(\d+)", advice)[1]) if advice else 1


@pair("cache-copies", "unroll=")
def scan_stacks_its_activations(advice, size):
    def loss(params, x):
        return squared(jax.lax.scan(feed_forward, x, params, unroll=printed_unroll(advice))[0])

    width = size(1024, 16)
    return Run(gradient(loss), lambda: (stacked(6, width), normal(size(32768, 8), width)))


@pair("cache-copies", "unroll=")
def nnx_scan_stacks_a_transformer(advice, size):
    sizes = size(w.Sizes(32, 1024), w.Sizes().shrink(16))

    def loss(model, tokens):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry, unroll=printed_unroll(advice))
        def layers(x, block):
            return block(x)

        return squared(layers(model.embed(tokens), model.blocks))

    def arguments():
        return w.Scanned(sizes, nnx.Rngs(0), 4, attention="cudnn"), w.tokens(sizes)

    return Run(jax.jit(nnx.value_and_grad(loss)), arguments)


@pair("cache-copies", "unroll=")
def linen_scan_stacks_its_activations(advice, size):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 8}
            scan = nn.scan(lambda m, x: (m(x), None), **options, unroll=printed_unroll(advice))
            return scan(LinenBlock(), x)[0]

    return linen_run(Net(), lambda: normal(size(16384, 8), size(2048, 16)), "A100")


@pair("cache-copies", "repeated")
def heads_are_repeated(advice, size):
    def step(q, caches, at):
        caches = [jax.lax.dynamic_update_slice_in_dim(x, q[:, :, :1], at, 2) for x in caches]
        if advice:
            return attend_to_cache(q * 8 / q.shape[-1] ** 0.5, *caches, "bksh"), caches
        repeated = [jnp.repeat(x.swapaxes(1, 2), 4, axis=2) for x in caches]
        heads = q.reshape(len(q), 1, 32, -1)
        return jax.nn.dot_product_attention(heads, *repeated).reshape(q.shape), caches

    def arguments():
        cache = normal(size(32, 2), 8, size(4096, 16), size(128, 64))
        return normal(len(cache), 8, 4, cache.shape[-1]), [cache, -cache], jnp.int32(3)

    return Run(jax.jit(step, donate_argnums=1), arguments)


@pair("cache-copies", "donate")
def replay_buffer_is_not_donated(advice, size):
    def step(w, buffer, new, at):
        buffer = buffer.at[at + jnp.arange(len(new))].set(new)
        return *jax.value_and_grad(lambda w: squared(buffer[:256] @ w))(w), buffer

    def arguments():
        return matrix(256, 256), normal(size(1 << 20, 512), 256), normal(16, 256), jnp.int32(3)

    return Run(jax.jit(step, donate_argnums=1 if advice else ()), arguments)


@pair("no-donation", "donate_argnums")
def linen_state_is_not_donated(advice, size, width=4096):
    model, adam = nn.Sequential([LinenBlock(), LinenBlock()]), optax.adam(1e-3)

    def step(params, opt_state, x):
        loss, grads = jax.value_and_grad(lambda p: squared(model.apply(p, x)))(params)
        updates, opt_state = adam.update(grads, opt_state)
        return loss, optax.apply_updates(params, updates), opt_state

    def arguments():
        params = model.init(KEY(), x := normal(size(8192, 8), size(width, 16)))
        return params, adam.init(params), x

    return Run(jax.jit(step, donate_argnums=(0, 1) if advice else ()), arguments)


@pair("no-donation", "jax.jit")
def serving_returns_its_weights(advice, size):
    sizes = size(w.Sizes(), w.Sizes().shrink(16))
    return Run(w.serve_with_jax if advice else w.serve_with_nnx, lambda: w._serving(sizes))


@pair("no-donation", "donate_argnums")
def small_cache_beside_large_weights(advice, size):
    width = size(8192, 8)

    def step(params, memory, x, at):
        x = jax.lax.scan(feed_forward, x, params)[0]
        memory = memory.at[at].set(x)
        return jnp.einsum("bd,sbd->bs", x, memory), memory

    def arguments():
        return stacked(16, width), normal(size(1024, 4), 64, width), normal(64, width), jnp.int32(3)

    return Run(jax.jit(step, donate_argnums=1 if advice else ()), arguments)


@pair("unusable-donation", "Cast the result")
def moment_is_narrowed(advice, size):
    def step(state):
        new = state["moment"].astype(BF16) * 2
        return {"moment": new.astype(F32) if advice else new}

    side = size(8192, 8)
    return Run(
        jax.jit(step, donate_argnums=0), lambda: ({"moment": matrix(side, side, dtype=F32)},)
    )


@pair("unusable-donation", "Cast the result")
def update_promotes_the_weights(advice, size):
    def step(model, updates):
        model = eqx.apply_updates(model, updates)
        return cast(model, BF16) if advice else model

    def arguments():
        block = EquinoxBlock(size(4096, 8))
        return cast(block, BF16), block

    return Run(jax.jit(step, donate_argnums=0), arguments)


# unpinned-activations and collectives

EIGHT = {"on": "8xH100", "mesh": {"data": 8}}


def pin(x):
    return jax.lax.with_sharding_constraint(x, P("data"))


def split_batch(name, shape):
    return P("data") if name == "[1]" else P()


def split_last_axis(name, shape):
    """The first argument is the weights, and the second the batch."""
    if name.startswith("[1]"):
        return P("data")
    return P(*[None] * (len(shape) - 1), "data") if len(shape) > 1 else P()


@pair("unpinned-activations", "with_sharding_constraint")
def fsdp_scan(advice, size):
    width, place = size(2048, 16), pin if advice else lambda x: x

    def loss(params, tokens):
        def layer(x, each):
            return place(x + place(jax.nn.relu(x @ each["down"].T)) @ each["up"].T), None

        return squared(jax.lax.scan(layer, place(params["table"][tokens]), params["layers"])[0])

    def arguments():
        params = {"table": matrix(4096, width), "layers": stacked(4, width)}
        return params, ids(size(128, 8), size(1024, 4), below=4096)

    return Run(gradient(loss), arguments, **EIGHT, spec=split_last_axis)


@pair("unpinned-activations", "with_sharding_constraint")
def fsdp_linen(advice, size):
    width, place = size(1024, 16), pin if advice else lambda x: x

    class Net(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = place(nn.Embed(4096, width, dtype=BF16)(tokens))
            for _ in range(2):
                hidden = place(nn.gelu(nn.Dense(4 * width, dtype=BF16)(x)))
                x = place(x + nn.Dense(width, dtype=BF16)(hidden))
            return x

    make = partial(ids, size(128, 8), size(1024, 4), below=4096)
    return linen_run(Net(), make, **EIGHT, spec=split_last_axis)


@pair("collectives", "each micro-batch")
def gradients_are_summed_for_each_micro_batch(advice, size):
    width = size(2048, 16)

    def loss(params, x):
        return squared(jax.lax.scan(feed_forward, x, params, unroll=True)[0])

    def accumulate(params, batches):
        def one(total, x):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(params, x)), None

        zeros = jax.tree.map(jnp.zeros_like, (F32(0), params))
        return jax.lax.scan(one, zeros, batches)[0]

    @jax.shard_map(in_specs=(P(), P(None, "data")), out_specs=P(), check_vma=False)
    def once(params, batches):
        return jax.lax.pmean(accumulate(params, batches), "data")

    def arguments():
        return stacked(2, width), normal(8, size(16384, 8), width)

    def spec(name, shape):
        return P(None, "data") if name == "[1]" else P()

    return Run(jax.jit(once if advice else accumulate), arguments, **EIGHT, spec=spec)


def pinned_layer(x, each):
    return pin(x + pin(jax.nn.relu(x @ each["up"])) @ each["down"]), None


@pair("collectives", "half as many micro-batches")
def fsdp_gathers_for_each_micro_batch(advice, size):
    width = size(2048, 16)

    def loss(params, x):
        return squared(jax.lax.scan(pinned_layer, pin(x), params)[0])

    def step(params, x):
        def one(total, x):
            new = jax.value_and_grad(loss)(params, x)
            return jax.tree.map(lambda a, b: a + b / len(batches), total, new), None

        batches = x.reshape(-1, 2 if advice else 4, width).swapaxes(0, 1)
        return jax.lax.scan(one, jax.tree.map(jnp.zeros_like, (F32(0), params)), batches)[0]

    def spec(name, shape):
        return P("data") if name == "[1]" else P(None, "data")

    def arguments():
        return stacked(4, width), normal(size(32768, 32), width)

    return Run(jax.jit(step), arguments, **EIGHT, spec=spec)


@pair("collectives", "threefry")
def dropout_bits_are_made_on_one_device(advice, size):
    width = size(1024, 16)

    def loss(params, x):
        kept = jax.random.bernoulli(KEY(), 0.9, x.shape)
        return squared(feed_forward(x * kept, jax.tree.map(lambda z: z[0], params))[0])

    def arguments():
        return stacked(1, width), normal(size(128, 8), size(1024, 64), width)

    settings = {"jax_threefry_partitionable": bool(advice)}
    return Run(gradient(loss), arguments, **EIGHT, spec=split_batch, settings=settings)


@pair("collectives", "whole on each device")
def serving_gathers_its_weights(advice, size):
    width = size(2048, 16)

    def spec(name, shape):
        return P("data") if name == "[1]" else P() if advice else P(None, "data")

    def step(params, x):
        def layer(x, each):
            whole = jax.lax.with_sharding_constraint(each, P())
            return pin(feed_forward(x, whole)[0]), None

        return jax.lax.scan(layer, x, params)[0]

    def arguments():
        return stacked(8, width), normal(size(4096, 8), width)

    return Run(jax.jit(step), arguments, **EIGHT, spec=spec)


@pair("collectives", "jax_optimization_level")
def gathers_wait_for_each_layer(advice, size):
    def loss(params, x):
        return squared(jax.lax.scan(pinned_layer, x, params)[0])

    def spec(name, shape):
        return P("data") if name == "[1]" else P(None, "data")

    def arguments():
        return stacked(8, size(2048, 16)), normal(size(32768, 8), size(2048, 16))

    settings = {"jax_optimization_level": "O1"} if advice else {}
    return Run(gradient(loss), arguments, **EIGHT, spec=spec, settings=settings)


def tensor_parallel(width, tokens, mesh):
    def spec(name, shape):
        if name == "[1]":
            return P("data")
        return P(None, None, "tp") if "up" in name else P(None, "tp")

    def loss(params, x):
        return squared(jax.lax.scan(feed_forward, x, params)[0])

    return Run(
        gradient(loss), lambda: (stacked(4, width), normal(tokens, width)), "8xH100", mesh, spec
    )


@pair("collectives", "half as many devices")
def narrow_model_is_tensor_parallel(advice, size):
    mesh = {"data": 2, "tp": size(8, 4)} if advice else {"data": 1, "tp": size(16, 8)}
    return tensor_parallel(size(1024, 16), size(65536, 8), mesh)._replace(on="16xH100")


@pair("collectives", "twice the examples")
def small_batch_is_data_parallel(advice, size):
    def make():
        return jnp.tile(normal(size(6144, 8), size(4096, 16)), (2 if advice else 1, 1))

    model = nn.Sequential([LinenBlock(BF16, BF16), LinenBlock(BF16, BF16)])
    return linen_run(model, make, **EIGHT, spec=split_batch, batches=2 if advice else 1)


# replicated-weights, resharding, slow-sibling and slow-optimizer


def with_optimizer(loss, make, optimizer, **options):
    """`make` gives the weights and the batch. They are the arguments 0 and 1."""

    def step(params, x, opt_state):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return value, optax.apply_updates(params, updates), opt_state

    def arguments():
        params, x = make()
        return params, x, optimizer.init(params)

    return Run(jax.jit(step, donate_argnums=(0, 2)), arguments, **options)


def split_by_features(name, shape):
    """Tensor parallelism, for the weights of a `FlaxBlock` or a `LinenBlock`."""
    if len(shape) != 2 or name.startswith("[1]"):
        return P()
    return P(None, "data") if shape[0] < shape[1] else P("data")


@pair("replicated-weights", "like theirs")
def fsdp_leaves_out_the_head(advice, size):
    sizes = size(w.Sizes(64, 1024, 2048, 65536), w.Sizes(8, 8, 64, 128))

    def loss(model, tokens):
        x = pin(model.blocks[0].mlp(pin(model.embed(tokens))))
        return squared(pin(model.head(x[:, -1])))

    def spec(name, shape):
        return P("data") if len(shape) > 1 and (advice or "head" not in name) else P()

    def make():
        return language(sizes, layers=1)[::2]

    return with_optimizer(loss, make, optax.adam(1e-3), **EIGHT, spec=spec)


@pair("replicated-weights", "like theirs")
def tensor_parallelism_leaves_out_a_layer(advice, size):
    def spec(name, shape):
        return split_by_features(name, shape) if advice or "layers_1" not in name else P()

    model = nn.Sequential([LinenBlock() for _ in range(4)])
    return linen_run(model, lambda: normal(size(64, 8), size(8192, 16)), **EIGHT, spec=spec)


@pair("resharding", "PartitionSpecs")
def one_layer_has_its_spec_transposed(advice, size):
    def spec(name, shape):
        usual = split_by_features(name, shape)
        is_odd = not advice and usual != P() and "layers_2" in name and "Dense_1" in name
        return P(None, "data") if is_odd else usual

    model = nn.Sequential([LinenBlock() for _ in range(4)])
    return linen_run(model, lambda: normal(size(8192, 8), size(8192, 16)), **EIGHT, spec=spec)


class Pinned(w.MLP):
    def __init__(self, width, spec):
        super().__init__(width, nnx.Rngs(0))
        self.spec = spec

    def __call__(self, x):
        hidden = jax.lax.with_sharding_constraint(nnx.gelu(self.up(pin(x))), self.spec)
        return pin(x + self.down(hidden))


@pair("resharding", "constraints")
def one_layer_has_another_constraint(advice, size):
    def arguments():
        specs = [P("data"), P("data") if advice else P(None, "data"), P("data"), P("data")]
        model = nnx.Sequential(*(Pinned(size(1024, 16), spec) for spec in specs))
        return model, normal(size(131072, 8), size(1024, 16))

    return Run(gradient(lambda model, x: squared(model(x))), arguments, **EIGHT, spec=split_batch)


@pair("slow-sibling", "an option")
def one_linen_layer_repeats(advice, size):
    class Repeated(nn.Module):
        times: int

        @nn.compact
        def __call__(self, x):
            block = LinenBlock(name="block")
            return sum(block(x + number) * (number == 0 or 1e-9) for number in range(self.times))

    model = nn.Sequential([Repeated(times) for times in (1, 1, 1 if advice else 4, 1)])
    return linen_run(model, lambda: normal(size(16384, 8), size(2048, 16)))


class Windowed(nnx.Module):
    """Each position sees its own block. The other scores are masked, or never made."""

    def __init__(self, width, window, is_blocked):
        self.qkv, self.window = w.linear(width, 3 * width, nnx.Rngs(0)), window
        self.is_blocked = is_blocked

    def __call__(self, x):
        length = self.window if self.is_blocked else x.shape[1]
        block = jnp.arange(length) // self.window
        qkv = jnp.split(self.qkv(x).reshape(-1, length, 24, x.shape[-1] // 8), 3, axis=2)
        mask = None if self.is_blocked else (block[:, None] == block)[None, None]
        mixed = jax.nn.dot_product_attention(*qkv, mask=mask, implementation="cudnn")
        return x + mixed.reshape(x.shape)


@pair("slow-sibling", "an option")
def one_nnx_layer_masks_its_window(advice, size):
    width = size(1024, 64)

    def arguments():
        layers = (Windowed(width, size(256, 4), bool(advice) or n != 2) for n in range(4))
        return nnx.Sequential(*layers), normal(2, size(16384, 16), width)

    return Run(gradient(lambda model, x: squared(model(x))), arguments)


def wide_and_short(size, tokens, place=jnp.asarray, batches=1, **options):
    layers = [nn.Dense(size(8192, 16), dtype=BF16) for _ in range(8)]
    model = nn.Sequential([x for layer in layers for x in (layer, nn.relu, place)])

    def make():
        x = jnp.tile(normal(size(tokens, 8), size(8192, 16)), (batches, 1))
        return model.init(KEY(), x), x

    def loss(params, x):
        return squared(model.apply(params, x))

    return with_optimizer(loss, make, optax.adam(1e-3), batches=batches, **options)


@pair("slow-optimizer", "twice as many examples")
def update_follows_few_examples(advice, size):
    return wide_and_short(size, 1280, batches=2 if advice else 1)


@pair("slow-optimizer", "Shard each weight")
def each_device_repeats_the_update(advice, size):
    def spec(name, shape):
        return P("data") if name == "[1]" or (advice and shape) else P()

    return wide_and_short(size, 256, pin if advice else jnp.asarray, **EIGHT, spec=spec)


# launch-bound-loop


@pair("launch-bound-loop", "unroll=")
def scalar_recurrence(advice, size):
    def step(x, gain):
        def one(h, _):
            return (gain * h * (1 - h),) * 2

        return jax.lax.scan(one, x, length=size(20_000, 32), unroll=16 if advice else 1)[1]

    return Run(jax.jit(step), lambda: (F32(0.3), F32(2.5)), "L4")


@pair("launch-bound-loop", "unroll=")
def linen_gru(advice, size):
    model = nn.RNN(nn.GRUCell(size(64, 8), dtype=BF16), unroll=16 if advice else 1)
    return linen_run(model, lambda: normal(16, size(512, 32), 16))


@pair("launch-bound-loop", "unroll=")
def discounted_returns(advice, size):
    def step(rewards, done):
        def one(later, now):
            return (now[0] + 0.99 * later * (now[1] > 0),) * 2

        unroll = 16 if advice else 1
        return jax.lax.scan(one, rewards[0], (rewards, done), reverse=True, unroll=unroll)[1]

    return Run(jax.jit(step), lambda: (normal(size(2048, 32), 256, dtype=F32),) * 2, "A100")


@pair("launch-bound-loop", "jax.vmap", examples_are_mapped={}, mapped_in_training={"trains": True})
def map_over_examples(advice, size, trains=False):
    def loss(params, x):
        def one(x):
            return squared(feed_forward(x, jax.tree.map(lambda z: z[0], params))[0])

        return (jax.vmap(one)(x) if advice else jax.lax.map(one, x)).mean()

    step = gradient(loss) if trains else jax.jit(loss)
    return Run(step, lambda: (stacked(1, 128), normal(size(1024, 8), 128)))


# both-branches


def for_those_that_need_it(branch, needs, x, most):
    """The rare branch runs on at most `most` examples, outside the `vmap` of the whole batch."""
    (rows,) = jnp.nonzero(needs, size=most, fill_value=len(x))
    return x.at[rows].set(jax.vmap(branch)(x[rows]))


@pair("both-branches", "gather")
def environment_resets(advice, size):
    count, width = size(32768, 32), size(1024, 8)

    def step(params, state, clock):
        def reset(x):
            for _ in range(4):
                x = jnp.cumsum(jnp.sin(jnp.sort(x)))
            return x

        state = jnp.tanh(state @ params["up"][0, :, :width])
        if advice:
            return for_those_that_need_it(reset, clock == 0, state, count // 16)
        return jax.vmap(lambda x, t: jax.lax.cond(t == 0, reset, lambda x: x, x))(state, clock)

    def arguments():
        return stacked(2, width), normal(count, width), jnp.arange(count) % 16

    return Run(jax.jit(step), arguments)


@pair("both-branches", "gather")
def equinox_expert_in_training(advice, size):
    count, width = size(32768, 32), size(1024, 8)

    def loss(model, x, kind):
        trunk, expert = model
        x = jax.vmap(trunk)(x)
        if advice:
            return squared(for_those_that_need_it(expert, kind == 1, x, count // 16))
        return squared(
            jax.vmap(lambda x, k: jax.lax.switch(k, [lambda x: x, lambda x: expert(x)], x))(x, kind)
        )

    def arguments():
        model = eqx.nn.Linear(width, width, key=KEY()), EquinoxBlock(width)
        return cast(model, BF16), normal(count, width), (jnp.arange(count) % 16 == 0).astype(int)

    return Run(gradient(loss), arguments)


# does-not-fit and recompute

NEARLY_ALL = {"XLA_CLIENT_MEM_FRACTION": "0.95"}


def scanned_training(size, layers, tokens, wrap=lambda layer: layer):
    width = size(2048, 16)

    def loss(params, x):
        return squared(jax.lax.scan(wrap(feed_forward), x, params)[0])

    def arguments():
        return stacked(size(layers, 2), width), normal(size(tokens, 8), width)

    return Run(gradient(loss), arguments, environment=NEARLY_ALL)


@pair("does-not-fit", "under `jax.checkpoint`")  # It has no module for `add_remat=` to wrap.
def scan_without_remat(advice, size):
    return scanned_training(size, 24, 65536, jax.checkpoint if advice else lambda layer: layer)


@pair("does-not-fit", "no `policy`")
def remat_keeps_its_matmuls(advice, size):
    policy = None if advice else jax.checkpoint_policies.dots_saveable
    return scanned_training(size, 24, 262144, partial(jax.checkpoint, policy=policy))


@pair("does-not-fit", "add_remat=")
def linen_layers_without_remat(advice, size):
    block = nn.remat(LinenBlock) if advice else LinenBlock
    model = nn.Sequential([block() for _ in range(size(12, 2))])
    return linen_run(
        model, lambda: normal(size(262144, 8), size(1024, 16)), "L4", environment=NEARLY_ALL
    )


@pair("does-not-fit", "micro-batches")
def remat_is_not_enough(advice, size):
    whole = scanned_training(size, 48, 393216, jax.checkpoint)
    if not advice:
        return whole
    count = int(re.search(r"(\d+) micro-batches", advice)[1])

    def step(params, x):
        def one(total, x):
            return jax.tree.map(lambda a, b: a + b / count, total, whole.step(params, x)), None

        zeros = jax.tree.map(jnp.zeros_like, (F32(0), params))
        return jax.lax.scan(one, zeros, x.reshape(count, -1, x.shape[-1]))[0]

    return whole._replace(step=jax.jit(step))


@pair("does-not-fit", "XLA_CLIENT_MEM_FRACTION")
def pool_is_too_small(advice, size):
    width = size(8192, 8)
    fraction = re.search(r"FRACTION=([\d.]+)", advice)[1] if advice else "0.75"
    step = jax.jit(lambda params, x: jax.lax.scan(feed_forward, x, params)[0])
    return Run(
        step,
        lambda: (stacked(19, width), normal(64, width)),
        "RTX4090",
        environment={"XLA_CLIENT_MEM_FRACTION": fraction},
    )


@pair("does-not-fit", "chunk")
def logits_do_not_fit(advice, size):
    run = tied_table_and_one_hot(advice, size, length=10240)
    return run._replace(environment=NEARLY_ALL)


@pair("does-not-fit", "donate")
def state_does_not_fit_twice(advice, size):
    run = linen_state_is_not_donated(advice, size, width=8192)
    return run._replace(on="L4", environment=NEARLY_ALL)


@pair("does-not-fit", "shard the optimizer state")
def optimizer_state_is_replicated(advice, size):
    def spec(name, shape):
        is_split = name == "[2]" or (advice and name.startswith("[1]") and shape)
        return P("data") if is_split else P()

    def step(params, opt_state, x):
        loss, params, opt_state = run.step(params, opt_state, x)
        return loss, jax.lax.with_sharding_constraint(params, P()), opt_state

    run = linen_state_is_not_donated("donated", size, width=20480)
    step = jax.jit(step, donate_argnums=(0, 1))
    return run._replace(step=step, **EIGHT, spec=spec, environment=NEARLY_ALL)


@pair("does-not-fit", "in bfloat16")
def float32_state_is_too_large(advice, size):
    adam = optax.adam(1e-3)

    def step(params, opt_state, x):
        def loss(params):
            layer = jax.checkpoint(lambda x, each: feed_forward(x, cast(each, BF16)))
            return squared(jax.lax.scan(layer, x, params)[0])

        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = adam.update(grads, opt_state)
        return value, optax.apply_updates(params, updates), opt_state

    def arguments():
        params = stacked(size(52, 2), size(4096, 16), BF16 if advice else F32)
        return params, adam.init(params), normal(4, size(2048, 2), size(4096, 16))

    return Run(jax.jit(step, donate_argnums=(0, 1)), arguments, environment=NEARLY_ALL)


@pair("recompute", "saveable")
def scan_recomputes_with_room(advice, size):
    policy = advice and getattr(jax.checkpoint_policies, re.search(r"\w+saveable", advice)[0])
    return scanned_training(size, 8, 16384, partial(jax.checkpoint, policy=policy or None))


@pair("recompute", "saveable")
def linen_recomputes_with_room(advice, size):
    class Deep(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(4):
                x = nn.relu(nn.Dense(x.shape[-1], dtype=BF16)(x))
            return x

    policy = advice and getattr(jax.checkpoint_policies, re.search(r"\w+saveable", advice)[0])
    model = nn.Sequential([nn.remat(Deep, policy=policy or None)() for _ in range(2)])
    return linen_run(model, lambda: normal(size(16384, 8), size(4096, 16)))


# unfused-attention


def printed_attention(advice):
    code = re.search(r"`attention_fn=(.*?)`", advice)
    return {"attention_fn": eval(code[1], {"jax": jax, "jnp": jnp})} if advice else {}


@pair(
    "unfused-attention",
    "attention_fn=",
    nnx_vit={"length": 197, "mask": None},
    nnx_causal={"length": 1024, "mask": "causal"},
    nnx_padded={"length": 1024, "mask": "padding"},
    nnx_odd_and_padded={"length": 577, "mask": "padding"},
)
def nnx_attention(advice, size, length, mask):
    width, batch = size(512, 64), size(32768 // length, 2)

    def loss(model, x, lengths):
        masks = {
            "causal": nnx.make_causal_mask(x[..., 0]),
            "padding": (jnp.arange(length) < lengths[:, None])[:, None, None],
        }
        return squared(model(x, mask=masks.get(mask)))

    def arguments():
        block = FlaxBlock(width, nnx.Rngs(0), BF16, **printed_attention(advice))
        return block, normal(batch, length, width), 9 + ids(batch, below=length - 9)

    return Run(gradient(loss), arguments)


@pair("unfused-attention", "attention_fn=")
def linen_attention(advice, size):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = nn.MultiHeadDotProductAttention(8, dtype=BF16, **printed_attention(advice))
            return layer(x, mask=nn.make_attention_mask(jnp.ones(x.shape[:2]), x[..., 0] > -1))

    return linen_run(Net(), lambda: normal(size(16, 2), size(2048, 16), size(512, 64)), "A100")


@pair("unfused-attention", "is_causal=True")
def own_causal_attention(advice, size):
    sizes = size(w.Sizes(length=2048), w.Sizes().shrink(16))
    return Run(w.train_step, lambda: language(sizes, attention="cudnn" if advice else None))


# slow-op, extra-flops and weight-casts


def of_workloads(code, advice, size):
    workload = w.CURES[code][bool(advice)]
    return Run(workload.step, partial(workload.arguments, size(w.Sizes(), w.Sizes().shrink(16))))


pair("slow-op", "reshape", max_pool={"code": "slow-op"})(
    lambda advice, size, code: of_workloads(code, advice, size)
)
pair("extra-flops", "capacity", ragged_dot={"code": "extra-flops"})(
    lambda advice, size, code: of_workloads(code, advice, size)
)
pair("weight-casts", "Cast them once", nnx_decoding={"code": "weight-casts"})(
    lambda advice, size, code: of_workloads(code, advice, size)
)


@pair("weight-casts", "param_dtype=")
def linen_serving(advice, size):
    model, x = LinenBlock(), partial(normal, 1, size(8192, 16))
    dtype = BF16 if advice else F32
    return Run(jax.jit(model.apply), lambda: (cast(model.init(KEY(), x()), dtype), x()))


@pair("weight-casts", "Cast them once")
def weights_have_no_telling_name(advice, size):
    def step(p, x):
        for layer in p:
            x, _ = feed_forward(x, cast(layer, BF16))
        return x

    def arguments():
        width, dtype = size(4096, 16), BF16 if advice else F32
        layer = {"up": matrix(width, 4 * width), "down": matrix(4 * width, width)}
        return cast([layer] * 2, dtype), normal(8, width)

    return Run(jax.jit(step), arguments)


@pair("extra-flops", "Shard")
def replicas_repeat_the_work(advice, size):
    def spec(name, shape):
        return P("data") if advice and name == "[1]" else P()

    def arguments():
        block = cast(EquinoxBlock(size(2048, 16)), BF16)
        return block, normal(size(65536, 8), size(2048, 16))

    return Run(jax.jit(lambda model, x: jax.vmap(model)(x)), arguments, **EIGHT, spec=spec)


@pair("slow-op", "top_k")
def sampler_sorts_the_vocabulary(advice, size):
    def step(head, x):
        logits = (x @ head).astype(F32)
        if not advice:
            return jnp.argsort(-logits)[:, :16]
        return jax.lax.top_k(logits, 16)[1]

    return Run(jax.jit(step), lambda: (matrix(768, size(50304, 64)), normal(64, 768)))


@pair("slow-op", "float32")
def contended_scatter(advice, size):
    def step(values, segments):
        return jax.ops.segment_sum(values.astype(F32) if advice else values, segments, 16)

    count = size(1 << 20, 64)
    return Run(jax.jit(step), lambda: (normal(count), ids(count, below=16)))


@pair("slow-op", "one-hot")
def scatter_into_few_rows(advice, size):
    def step(values, segments):
        if advice:
            return jax.nn.one_hot(segments, 256, dtype=values.dtype).T @ values
        return jax.ops.segment_sum(values, segments, 256)

    count = size(1 << 18, 64)
    return Run(jax.jit(step), lambda: (normal(count, 1024, dtype=F32), ids(count, below=256)))


@pair("slow-op", "unique_indices=True")
def permutation_has_a_gradient(advice, size):
    def loss(x, order):
        return squared(jnp.tanh(x.at[order].get(unique_indices=bool(advice))))

    count = size(65536, 16)
    return Run(gradient(loss), lambda: (normal(count, 1024), jnp.arange(count)[::-1]))


@pair("slow-op", "Fold")
def patch_embedding(advice, size):
    def step(kernel, x):
        if advice:
            x = x.reshape(-1, 14, 16, 14, 16, 3).swapaxes(2, 3).reshape(-1, 14, 14, 768)
            kernel = kernel.reshape(1, 1, 768, -1)
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, kernel.shape[:2], "VALID", None, None, layout
        )

    return Run(jax.jit(step), lambda: (normal(16, 16, 3, 768), normal(size(256, 1), 224, 224, 3)))


@pair("slow-op", "Cast it to float32")
def top_k_in_16_bits(advice, size):
    step = jax.jit(lambda x: jax.lax.top_k(x.astype(F32) if advice else x, 50))
    return Run(step, lambda: (normal(64, size(50257, 64)),))


@pair("slow-op", "lax.pad")
def transposed_convolution(advice, size):
    def loss(kernel, x):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "padding": [(2, 2)] * 2}
        if advice:
            x = jax.lax.pad(x, BF16(0), [(0, 0, 0), (2, 2, 1), (2, 2, 1), (0, 0, 0)])
            x, options["padding"] = jax.lax.optimization_barrier(x), "VALID"
        else:
            options["lhs_dilation"] = 2, 2
        return squared(jax.lax.conv_general_dilated(x, kernel, (1, 1), **options))

    side = size(256, 8)
    return Run(gradient(loss), lambda: (matrix(4, 4, 64, 64), normal(2, side, side, 64)))


# Well-written models


@pair(None)
def well_written_nnx(advice, size):
    return Run(w.train_step, lambda: language(w.Sizes(8, 2048, 2048, 8192), layers=4))


@pair(None)
def well_written_linen(advice, size):
    return linen_run(nn.Sequential([LinenBlock(), LinenBlock()]), lambda: normal(16384, 2048))


@pair(None)
def well_written_remat(advice, size):
    return scanned_training(size, 24, 262144, jax.checkpoint)


@pair(None)
def well_written_loss_in_chunks(advice, size):
    def loss(params, x):
        def part(chunk):
            logits = (chunk @ params["head"]).astype(F32)
            return cross_entropy(logits, jnp.zeros(len(chunk), int)).mean()

        x = jax.lax.scan(jax.checkpoint(feed_forward), x, params["layers"])[0]
        return jax.lax.map(jax.checkpoint(part), x.reshape(16, -1, 2048)).mean()

    def arguments():
        return {"layers": stacked(24, 2048), "head": matrix(2048, 65536)}, normal(196608, 2048)

    return Run(gradient(loss), arguments)


@pair(None)
def well_written_decoding(advice, size):
    return decoding(size)


@pair(None)
def well_written_rollout(advice, size):
    """Its state is updated in part and then stacked, but it never came out of a stack."""

    def rollout(params, state, clocks):
        def one(state, clock):
            state = jnp.tanh(state @ params["up"][0, :, :512])
            return (for_those_that_need_it(jnp.sin, clock == 0, state, 1024),) * 2

        return jax.lax.scan(one, state, clocks)

    arguments = lambda: (stacked(1, 512), normal(65536, 512), ids(16, 65536, below=99))  # noqa: E731
    return Run(jax.jit(rollout), arguments)


@pair(None)
def well_written_convolutions(advice, size):
    layers = [nn.Conv(256, (3, 3), dtype=BF16), nn.relu, nn.Conv(256, (3, 3), 2, dtype=BF16)]
    return linen_run(nn.Sequential(layers), lambda: normal(128, 32, 32, 128))


@pair(None)
def well_written_fsdp(advice, size):
    return fsdp_scan("pinned", size)


@pair(None)
def well_written_sharded_table(advice, size):
    return fsdp_leaves_out_the_head("sharded", size)


@pair(None)
def well_written_small_gradients(advice, size):
    """XLA joins them into one array for their all-reduce."""
    model = nn.Sequential([nn.Dense(256, dtype=BF16), nn.Dense(256, dtype=BF16)])
    return linen_run(model, lambda: normal(262144, 256), **EIGHT, spec=split_batch)


@pair(None)
def well_written_data_parallel(advice, size):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(8):
                x = nn.Conv(128, (3, 3), dtype=BF16)(x)
                x = nn.relu(nn.GroupNorm(dtype=BF16)(x - x.mean((0, 1, 2))))
            return x

    return linen_run(Net(), lambda: normal(512, 32, 32, 128), **EIGHT, spec=split_batch)


@pair(None)
def well_written_transposed_convolution(advice, size):
    model = nn.ConvTranspose(128, (4, 4), (2, 2), dtype=BF16)
    return linen_run(model, lambda: normal(128, 16, 16, 128))


@pair(None)
def well_written_tensor_parallel(advice, size):
    return tensor_parallel(8192, 8192, {"data": 1, "tp": 8})


if jax.__version_info__ < (0, 12):  # It pipelines gathers by default, and sorts for any large k.
    del PAIRS["gathers_wait_for_each_layer"], PAIRS["top_k_in_16_bits"]


def finding_of(plan, code):
    return next((finding for finding in plan.findings if finding.code == code), None)


def save(name, folder):
    """Its plan as written, and after the cure. A plan that is there already is kept."""
    (code, _, build), folder = PAIRS[name], Path(folder, name)
    if not (folder / "before").exists():
        build("", large).plan().save(folder / "before")
    finding = finding_of(nnxprof.load(folder / "before"), code)
    if finding and not (folder / "after").exists():
        losses = [build(advice, small).loss() for advice in ("", finding.message)]
        build(finding.message, large).plan().save(folder / "after")
        apart = np.abs(losses[0] - losses[1]).max() / np.abs(losses[0]).max()
        (folder / "apart.json").write_text(json.dumps(float(apart)))


class Outcome(NamedTuple):
    faults: list
    promised: float = np.nan
    saved: float = np.nan
    unit: str = ""
    apart: float = np.nan  # The losses on the CPU, relative to their size.

    @property
    def ratio(self):
        return self.saved / self.promised


def outcome(name, folder):
    """A finding with no time at stake promises memory, or just that the step fits."""
    (code, words, build), folder = PAIRS[name], Path(folder, name)
    before = nnxprof.load(folder / "before")
    if not code:
        return Outcome([f"it has {x.code}" for x in before.findings])
    if not (finding := finding_of(before, code)):
        return Outcome(["it is not found"])
    after, message = nnxprof.load(folder / "after"), finding.message
    after_ms = after.wall_ms / build(message, large).batches
    promised, saved, unit = finding.at_stake_ms, before.wall_ms - after_ms, "ms"
    if not promised:
        sizes = re.findall(r"([\d.]+) ([GM])iB (?:less|is held twice)", message)
        promised = sum(float(x) / {"G": 1, "M": 1024}[prefix] for x, prefix in sizes) or np.nan
        saved, unit = (before.memory().total_bytes - after.memory().total_bytes) / 2**30, "GiB"
    apart = json.loads((folder / "apart.json").read_text())
    # Sums in another order round differently in bfloat16.
    allowed = 0.05 if "rounding" in message else 0.01
    is_said = re.search(r"changes the (random stream|sampling|result)", message)
    checks = {
        f"it does not say {words!r}": words in message,
        "it stays": not any(x.code == code and words in x.message for x in after.findings),
        "it no longer fits": after.fits,
        "the promise is not kept": "FRACTION" in words or promised / 2 <= saved <= promised * 2,
        "the loss differs": is_said or apart < allowed,
        "the stakes exceed the step": sum(x.at_stake_ms for x in before.findings) <= before.wall_ms,
    }
    return Outcome([x for x, holds in checks.items() if not holds], promised, saved, unit, apart)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 16)
    for name in sys.argv[2:] or PAIRS:
        save(name, sys.argv[1])
