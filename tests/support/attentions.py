"""Attention, written in many ways. Run as a script under `compilers.run`, it saves their plans.

Most share one program, each under a scope of its name, since that compiles fastest.
"""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import nnxprof

BATCH, LENGTH, HEADS, HEAD = 2, 128, 4, 16


def positions():
    return jnp.arange(LENGTH)[:, None], jnp.arange(LENGTH)[None]


def tril():
    return jnp.tril(jnp.ones((LENGTH, LENGTH), bool))


class Layer(NamedTuple):
    """Hand-written attention. `given` is an array of the scores' shape, known only when it runs."""

    mask: Callable | None = None  # From the queries' positions, the keys', and `given`.
    bias: Callable | None = None  # The same.
    scale: float = HEAD**-0.5
    query_scale: float = 1
    fill: float = -1e9
    before: Callable = lambda scores, given: scores
    softmax: Callable = jax.nn.softmax
    after: Callable = lambda weights, given: weights

    def __call__(self, q, k, v, given):
        scores = jnp.einsum("bthd,bshd->bhts", q * self.query_scale, k) * self.scale
        if self.bias:
            scores += self.bias(*positions(), given).astype(scores.dtype)
        if self.mask:
            scores = jnp.where(self.mask(*positions(), given), scores, self.fill)
        weights = self.after(self.softmax(self.before(scores, given)), given)
        return jnp.einsum("bhts,bshd->bthd", weights, v)


def key_of(given):
    return jax.random.key(given[0, 0, 0, 0].astype(jnp.int32), impl="rbg")


def dropped(weights, given):
    """No name in it says that it is dropout."""
    return weights * (jax.random.bits(key_of(given), weights.shape) > 1 << 28) * (16 / 15)


def keys_first(mask):
    def attend(q, k, v, _):
        scores = jnp.where(mask(), jnp.einsum("bthd,bshd->bhst", q, k) / 4, -1e9)
        return jnp.einsum("bhst,bshd->bthd", jax.nn.softmax(scores, axis=2), v)

    return attend


def scanned(next_mask):
    def attend(q, k, v, given):
        def layer(carry, _):
            q, mask = carry
            return (Layer(mask=lambda *_: mask)(q, k, v, given), next_mask(mask)), None

        return jax.lax.scan(layer, (q, tril()), length=3)[0][0]

    return attend


def causal_along_the_batch(q, k, v, given):
    """Its batch is as long as its sequence."""
    wide = [jnp.tile(x[:, :, :1], (LENGTH // BATCH, 1, 1, 1)) for x in (q, k, v)]
    return Layer(mask=lambda *_: tril()[:, None, None, :])(*wide, given)


def pooled_keys(q, k, v, _):
    """Twice as many queries as keys, which the compiled matmul cannot tell from two heads."""
    mask = positions()[1] <= jnp.arange(2 * LENGTH)[:, None] // 2
    return Layer(mask=lambda *_: mask)(jnp.concatenate([q, v], 1), k, v, None)


CAUSAL = Layer(mask=lambda i, j, _: j <= i)
WINDOW = Layer(mask=lambda i, j, _: (j <= i) & (i - j < LENGTH - 1))  # It lacks one score.
LAYERS = {
    "plain": Layer(),
    "causal": CAUSAL,
    "future": Layer(before=lambda scores, _: jnp.where(~tril(), -jnp.inf, scores)),
    "added": Layer(bias=lambda *_: -1e4 * (1 - jnp.tril(jnp.ones((LENGTH, LENGTH))))),
    "numpy": Layer(mask=lambda *_: np.tri(LENGTH, dtype=bool)),
    "numpy_hole": Layer(mask=lambda *_: np.tri(LENGTH, dtype=bool) ^ (np.eye(LENGTH, k=-99) > 0)),
    "padding": Layer(mask=lambda i, j, _: j < 100),
    "prefix": Layer(mask=lambda i, j, _: (j <= i) | (j < 2)),
    "upper": Layer(mask=lambda i, j, _: j >= i),
    "shifted": Layer(mask=lambda i, j, _: j <= i + 1),
    "window": WINDOW,
    "skipping": Layer(mask=lambda i, j, _: (j <= i) & (i - j != 7)),
    "rounded": Layer(
        mask=lambda i, j, _: (j + 999).astype("bfloat16") <= (i + 999).astype("bfloat16")
    ),
    "one_head": Layer(mask=lambda i, j, _: j <= i + (jnp.arange(HEADS) == 3)[:, None, None]),
    "causal_padded": Layer(mask=lambda i, j, given: (j <= i) & (given[:, :1, :1] > -9)),
    "alibi": CAUSAL._replace(bias=lambda i, j, _: (j - i) / 2 ** jnp.arange(HEADS)[:, None, None]),
    "gentle": Layer(bias=lambda i, j, _: jnp.where(j <= i, 0, -2.0)),
    "t5": Layer(bias=lambda i, j, given: given[0], scale=1),
    "scaled": Layer(scale=0.375),
    "scaled_queries": Layer(scale=1, query_scale=0.25),
    "scaled_twice": Layer(query_scale=0.5),
}
# No call of `jax.nn.dot_product_attention` does what these do, or their arguments differ.
OTHERS = {
    "zero_fill": CAUSAL._replace(fill=0),
    "capped_mask": CAUSAL._replace(before=lambda scores, _: jnp.tanh(scores)),
    "clipped": Layer(before=lambda scores, _: jnp.clip(scores, -5, 5)),
    "temperature": Layer(before=lambda scores, given: scores * given[0, 0, 0, 0]),
    "late_scale": Layer(bias=lambda i, j, given: given[0], before=lambda scores, _: scores * 2),
    "padded_queries": Layer(bias=lambda i, j, _: jnp.where(i < 100, 0, -1e9)),
    "masked_after": Layer(after=lambda weights, _: weights * tril()),
    "over_queries": CAUSAL._replace(softmax=lambda scores: jax.nn.softmax(scores, axis=2)),
    "dropout": Layer(after=dropped),
    "keys_first": keys_first(lambda: tril().T),
    "keys_first_upper": keys_first(tril),
    "batch": causal_along_the_batch,
    "pooled": pooled_keys,
    "carried": scanned(lambda mask: mask),
    "flipping": scanned(lambda mask: mask.T),
    "grouped": lambda q, k, v, _: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], is_causal=True
    ),
    "two_in_one": lambda q, k, v, given: WINDOW(CAUSAL(q, k, v, given), k, v, given),
    "linen": lambda q, k, v, _: linen.dot_product_attention(
        q, k, v, mask=linen.make_causal_mask(q[:, :, 0, 0])
    ),
    "equinox": lambda q, k, v, _: jax.vmap(
        jax.vmap(lambda *qkv: eqx.nn._attention.dot_product_attention(*qkv, tril()), 1)
    )(q, k, v),
}


def arguments(make):
    heads = (BATCH, LENGTH, HEADS, HEAD)
    return make(heads), make(heads), make(heads), make((BATCH, HEADS, LENGTH, LENGTH))


# Triton's kernels would take most of the time to compile. The other programs have them.
WITHOUT_TRITON = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
}


@functools.partial(jax.jit, compiler_options=WITHOUT_TRITON)
def every_layer(inputs):
    return [jax.named_call(x, name=name)(*inputs[name]) for name, x in (LAYERS | OTHERS).items()]


def alternating(q, k, v, given):
    for number, layer in enumerate([CAUSAL, WINDOW, CAUSAL]):
        q = jax.named_call(layer, name=f"layers.{number}")(q, k, v, given)
    return q


@jax.grad
def one_example_at_a_time(q):
    """XLA makes its mask outside the loops, and keeps it for the backward pass."""

    @jax.checkpoint
    def layer(q, _):
        future = jnp.tril(jnp.ones((1, LENGTH, LENGTH))) == 0
        scores = jnp.where(future, -jnp.inf, q @ q.swapaxes(1, 2))
        return jax.nn.softmax(scores / 4) @ q, None

    return jnp.square(jax.vmap(lambda x: jax.lax.scan(layer, x, length=2)[0])(q)).sum()


@jax.grad
def stopped(q):
    weights = jax.lax.stop_gradient(jax.nn.softmax(q @ q.swapaxes(1, 2) / 4))
    return jnp.square(weights @ q).sum()


def main(folder):
    def shaped(shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    for function, *inputs in [
        (every_layer, dict.fromkeys(LAYERS | OTHERS, arguments(shaped))),
        (alternating, *arguments(shaped)),
        (one_example_at_a_time, shaped((64, HEADS, LENGTH, HEAD))),
        (stopped, shaped((64 * HEADS, LENGTH, HEAD))),
    ]:
        nnxprof.plan(function, *inputs, on="H100").save(f"{folder}/{function.__name__}")


if __name__ == "__main__":
    main(sys.argv[1])
