"""Single programs that the authors of Tokamax timed on an H100, written from their description.

The source is https://github.com/openxla/tokamax, `tokamax/data/autotuning` at 783ea957.
"""

import re
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

import nnxprof

einsum = partial(jnp.einsum, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32)


def gate(x, w, option):
    halves = einsum("...k,kpn->...pn", x, w).astype(jnp.float32)
    return (getattr(jax.nn, option)(halves[..., 0, :]) * halves[..., 1, :]).astype(x.dtype)


def loss(x, w, labels, option):
    chosen = jax.nn.log_softmax(x @ w) * jax.nn.one_hot(labels, w.shape[1], dtype=x.dtype)
    return -chosen.sum(-1, dtype=jnp.float32).mean()


def attention(q, k, v, option):
    scores = einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    scores *= q.shape[-1] ** -0.5
    if option == "causal":
        scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, jnp.finfo("f").min)
    weights = jax.nn.softmax(scores)
    return einsum("bhqk,bkhd->bqhd", weights, v, preferred_element_type=jnp.float32).astype(q.dtype)


def cudnn_attention(q, k, v, option):
    is_causal = option == "causal"
    return jax.nn.dot_product_attention(q, k, v, is_causal=is_causal, implementation="cudnn")


PROGRAMS = {f.__name__: f for f in (gate, loss, attention, cudnn_attention)}


class Row(NamedTuple):
    program: str
    arguments: str  # "bf16[8,128] bf16[128,2,256]"
    option: str
    ms: float
    peak_mb: float

    def plan(self):
        first, second = (
            jax.ShapeDtypeStruct(tuple(map(int, dims.split(","))), dtype.replace("f", "float"))
            for dtype, dims in re.findall(r"(\w+)\[([\d,]+)]", self.arguments)
        )
        labels = jax.ShapeDtypeStruct(first.shape[:1], jnp.int32)
        more = {"gate": [], "loss": [labels]}.get(self.program, [second])
        function = jax.jit(partial(PROGRAMS[self.program], option=self.option))
        return nnxprof.plan(function, first, second, *more, on="H100")


def read_rows(file):
    lines = (line.split("\t") for line in file.read_text().splitlines()[1:])
    return [Row(*words[:3], *map(float, words[3:])) for words in lines]
