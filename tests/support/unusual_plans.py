"""Plans of what a training step lacks: decoding, every precision, branches, and no modules.

Run as a script under `compilers.run`, it saves them in a folder.
"""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import nnxprof
from support.plans import shaped

SIDE = 8192
# By name: the operands' dtype, and what is passed to the matmul.
PRECISIONS = {
    "bfloat16": (jnp.bfloat16, {}),
    "float32": (jnp.float32, {}),
    "high": (jnp.float32, {"precision": "high"}),
    "highest": (jnp.float32, {"precision": "highest"}),
    "highest-bfloat16": (jnp.bfloat16, {"precision": "highest"}),
    "one-pass": (jnp.float32, {"precision": "BF16_BF16_F32"}),
    "six-passes": (jnp.float32, {"precision": "BF16_BF16_F32_X6"}),
    "three-tf32": (jnp.float32, {"precision": "TF32_TF32_F32_X3"}),
    "plain-float32": (jnp.float32, {"precision": "F32_F32_F32"}),
    "float64": (jnp.float64, {}),
    "complex64": (jnp.complex64, {"precision": "highest"}),
    "float8": (jnp.float8_e4m3fn, {"preferred_element_type": jnp.bfloat16}),
    "int8": (jnp.int8, {"preferred_element_type": jnp.int32}),
    "int32": (jnp.int32, {}),
}
MATMULS = [
    *(f"{precision} on {on}" for precision in PRECISIONS for on in ("A100", "H100")),
    *(f"{x} on {on}" for x in ("highest", "float64") for on in ("B200", "RTX4090", "L4")),
]


def gated_mlp(params, x):
    with jax.named_scope("norm"):
        size = jnp.sqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + 1e-6)
        h = (params["scale"] * x / size).astype(x.dtype)
    with jax.named_scope("gate"):
        gate = jax.nn.silu(h @ params["gate"])
    with jax.named_scope("up"):
        up = h @ params["up"]
    with jax.named_scope("down"):
        return x + (gate * up) @ params["down"]


def gated_weights(*stack):
    shapes = {"gate": (SIDE, 3584), "up": (SIDE, 3584), "down": (3584, SIDE), "scale": (SIDE,)}
    return {name: shaped(*stack, *shape) for name, shape in shapes.items()}


def scanned_mlps(params, x):
    return jax.lax.scan(lambda x, layer: (gated_mlp(layer, x), None), x, params)[0]


class Layer(nnx.Module):
    def __init__(self, width, rngs, dtype):
        options = {"dtype": jnp.bfloat16, "param_dtype": dtype, "rngs": rngs}
        linear = partial(nnx.Linear, use_bias=False, **options)
        self.norm1, self.norm2 = nnx.RMSNorm(width, **options), nnx.RMSNorm(width, **options)
        self.q, self.k, self.v, self.out = (linear(width, width) for _ in range(4))
        self.gate, self.up = linear(width, 3 * width), linear(width, 3 * width)
        self.down = linear(3 * width, width)

    def __call__(self, x, cache):
        h = self.norm1(x)
        q, k, v = (f(h).reshape(len(x), 1, -1, 128) for f in (self.q, self.k, self.v))
        cache = [old.at[:, -1:].set(new) for old, new in zip(cache, (k, v), strict=True)]
        x = x + self.out(jax.nn.dot_product_attention(q, *cache).reshape(x.shape))
        h = self.norm2(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h)), cache


class Decoder(nnx.Module):
    def __init__(self, dtype):
        self.layers = nnx.List([Layer(4096, nnx.Rngs(0), dtype) for _ in range(3)])

    def __call__(self, x, caches):
        renewed = []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, cache)
            renewed.append(cache)
        return x, renewed


def decoding(batch, dtype=jnp.bfloat16):
    caches = [[shaped(batch, 256, 32, 128)] * 2] * 3
    step = jax.jit(lambda model, x, caches: model(x, caches), donate_argnums=2)
    return step, nnx.eval_shape(lambda: Decoder(dtype)), shaped(batch, 1, 4096), caches


class Branches(nnx.Module):
    """Each branch has a layer of its own."""

    def __init__(self):
        linear = partial(nnx.Linear, use_bias=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        self.first, self.left, self.right = (linear(4096, 4096) for _ in range(3))
        self.far_right = linear(4096, 4096)

    def __call__(self, x):
        x = self.first(x)
        return jax.lax.cond(x.sum() > 0, self.left, lambda x: self.far_right(self.right(x)), x)


def train_branches(model, x):
    return jax.grad(lambda m: m(x).astype(jnp.float32).var())(model)


def plain_loss(weights, x):
    for weight in weights:
        x = jnp.tanh(x @ weight)
    return x.astype(jnp.float32).var()


def switched(weights, x, index):
    return jax.lax.switch(index, [partial(plain_loss, weights[:n]) for n in (1, 2, 3)], x)


def until_small(weight, x):
    return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: jnp.tanh(x @ weight), x)


def repeated(weight, x):
    """XLA runs its equal matmuls once, and the unused one not at all."""
    _ = x @ weight.T
    return (x @ weight) * (x @ weight) + jnp.tanh(x @ weight)


def attend_after_writing(caches, x, position):
    """XLA fuses the update of each layer's cache into the kernels that read it."""

    def layer(x, cache):
        cache = jax.lax.dynamic_update_slice(cache, x[:, None], (0, position, 0))
        with jax.named_scope("attention"):
            weights = jax.nn.softmax(jnp.einsum("bd,btd->bt", x, cache))
            return jnp.einsum("bt,btd->bd", weights, cache), cache

    return jax.lax.scan(layer, x, caches)


def experts_and_more(x, weights, sizes, other):
    with jax.named_scope("experts"):
        return jax.lax.ragged_dot(x, weights, sizes), jnp.tanh(other)


def elementwise(x):
    for _ in range(40):
        x = jnp.sin(x) * x + 1
    return x


def convolved(x, kernel):
    axes = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", None, None, axes, 1, 1, "highest"
    )


def _steps():
    square, batch, f32 = shaped(4096, 4096), shaped(16384, 4096), partial(shaped, dtype=jnp.float32)
    branches, position = nnx.eval_shape(Branches), shaped(dtype=jnp.int32)
    caches = shaped(8, 64, 2048, 4096)
    experts = shaped(8192, 1024), shaped(8, 1024, 4096), shaped(8, dtype=jnp.int32)
    return {
        "gated": lambda: (jax.jit(gated_mlp), gated_weights(), shaped(32, SIDE)),
        "gated-scan": lambda: (jax.jit(scanned_mlps), gated_weights(4), shaped(8, SIDE)),
        "decode-1": lambda: decoding(1),
        "decode-32": lambda: decoding(32),
        "decode-casts": lambda: decoding(16, jnp.float32),
        "decode-scan": lambda: (attend_after_writing, caches, shaped(64, 4096), position),
        "experts": lambda: (experts_and_more, *experts, f32(32768, 32768)),
        "cond": lambda: (jax.jit(lambda model, x: model(x)), branches, batch),
        "cond-training": lambda: (jax.jit(train_branches), branches, batch),
        "cond-vmap": lambda: (jax.jit(lambda model, x: jax.vmap(model)(x)), branches, batch),
        "switch": lambda: (jax.grad(switched), [square] * 3, batch, position),
        "while": lambda: (until_small, square, batch),
        "plain": lambda: (jax.grad(plain_loss), [square] * 3, batch),
        "repeated": lambda: (repeated, square, batch),
        "elementwise": lambda: (elementwise, f32(16384, 4096)),
        "highest-convolution": lambda: (convolved, f32(64, 64, 64, 256), f32(3, 3, 256, 256)),
    }


NAMES = [*_steps(), *MATMULS]


def main(folder):
    for name, step in _steps().items():
        nnxprof.plan(*step(), on="H100").save(Path(folder, name))
    with jax.enable_x64():
        for name in MATMULS:
            precision, on = name.split(" on ")
            dtype, options = PRECISIONS[precision]
            x = shaped(SIDE, SIDE, dtype=dtype)
            nnxprof.plan(partial(jnp.dot, **options), x, x, on=on).save(Path(folder, name))


if __name__ == "__main__":
    main(sys.argv[1])
