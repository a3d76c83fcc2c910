"""Training steps whose times others have published, written anew from their descriptions.

`benchmarks/time_model.py` scores their plans.

    python benchmarks/published.py NAME LOGDIR
"""

import os
import sys
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

import nnxprof

HEAD, BF16, BY_BATCH = 128, jnp.bfloat16, P(("data", "fsdp"))
QKV = ("query", "key", "value")
PIPELINED = (
    "--xla_gpu_pipeline_{}=on"
    if jax.__version_info__ >= (0, 12)
    else "--xla_gpu_enable_pipelined_{}=true"
)
# Those of NVIDIA's recipes. Their runs also gave the scheduler a profile, which a plan cannot.
NVIDIAS_FLAGS = """--xla_gpu_enable_latency_hiding_scheduler=true --xla_gpu_enable_triton_gemm=false
    --xla_gpu_all_reduce_combine_threshold_bytes=1073741824
    --xla_gpu_all_gather_combine_threshold_bytes=1073741824
    --xla_gpu_reduce_scatter_combine_threshold_bytes=134217728
    --xla_gpu_enable_while_loop_double_buffering=true --xla_disable_hlo_passes=rematerialization
    --xla_gpu_enable_all_gather_combine_by_dim=false
    --xla_gpu_enable_reduce_scatter_combine_by_dim=false
""" + " ".join(map(PIPELINED.format, ("all_gather", "all_reduce", "reduce_scatter")))


class Llama(NamedTuple):
    layers: int
    width: int
    hidden: int
    kv_heads: int
    vocabulary: int
    length: int
    kept: tuple[str, ...] | None = None  # By its remat, if it has one.
    is_fp8: bool = False
    is_scanned: bool = True


def pinned(x):
    return jax.lax.with_sharding_constraint(x, BY_BATCH)


def rotated(x):
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -jnp.linspace(0, 1, HEAD // 2)
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class LlamaBlock(nn.Module):
    config: Llama

    def project(self, x, features, name):
        fp8 = nn.Fp8DirectDotGeneralOp if self.config.is_fp8 else None
        dense = nn.Dense(features, use_bias=False, dtype=BF16, dot_general_cls=fp8, name=name)
        return checkpoint_name(pinned(dense(x)), name)

    @nn.compact
    def __call__(self, x, _=None):
        config, normed = self.config, nn.RMSNorm(dtype=BF16)(x)
        widths = (config.width, config.kv_heads * HEAD, config.kv_heads * HEAD)
        query, key, value = (
            self.project(normed, width, name).reshape(*x.shape[:2], -1, HEAD)
            for width, name in zip(widths, QKV, strict=True)
        )
        kernel = "cudnn" if jax.default_backend() == "gpu" else "xla"
        mixed = jax.nn.dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True, implementation=kernel
        )
        x = x + self.project(mixed.reshape(x.shape), config.width, "out")
        normed = nn.RMSNorm(dtype=BF16)(x)
        gate, up = (self.project(normed, config.hidden, name) for name in ("gate", "up"))
        return pinned(x + self.project(nn.silu(gate) * up, config.width, "down")), None


class LlamaModel(nn.Module):
    config: Llama

    @nn.compact
    def __call__(self, tokens):
        config, block = self.config, LlamaBlock
        x = pinned(nn.Embed(config.vocabulary, config.width, dtype=BF16)(tokens))
        if config.kept is not None:
            named = jax.checkpoint_policies.save_only_these_names(*config.kept)

            def keeps(primitive, *args, **params):
                is_kept = "attention" in config.kept and "attention" in str(primitive)
                return is_kept or named(primitive, *args, **params)

            block = nn.remat(block, policy=keeps, prevent_cse=not config.is_scanned)
        if config.is_scanned:
            axes = {"params": 0, "_overwrite_with_gradient": 0}
            scanned = nn.scan(block, axes, split_rngs={"params": True}, length=config.layers)
            x, _ = scanned(config)(x)
        else:
            for _ in range(config.layers):
                x, _ = block(config)(x)
        return pinned(nn.Dense(config.vocabulary, False, BF16)(nn.RMSNorm(dtype=BF16)(x)))


class ViT(nn.Module):
    """B/16, with XLA's attention and dropout."""

    @nn.compact
    def __call__(self, images):
        x = nn.Conv(768, (16, 16), 16, dtype=BF16)(images).reshape(len(images), -1, 768)
        first = self.param("class", nn.initializers.zeros, (1, 1, 768)).repeat(len(x), 0)
        positions = self.param("positions", nn.initializers.zeros, (197, 768))
        drop = nn.Dropout(0.1, deterministic=False, rng_collection="params")
        x = pinned(drop((jnp.concatenate([first, x], 1) + positions).astype(BF16)))
        for _ in range(12):
            x += drop(nn.MultiHeadAttention(12, dtype=BF16)(nn.LayerNorm(dtype=BF16)(x)))
            hidden = nn.gelu(nn.Dense(3072, dtype=BF16)(nn.LayerNorm(dtype=BF16)(x)))
            x = pinned(x + drop(nn.Dense(768, dtype=BF16)(drop(hidden))))
        return nn.Dense(1000, dtype=BF16)(nn.LayerNorm(dtype=BF16)(x[:, 0]))


class Step(NamedTuple):
    source: str
    ms: float
    model: Llama | None  # Or else the ViT.
    on: str
    rows: int  # For each GPU.
    fsdp: int
    flags: str = NVIDIAS_FLAGS


_7B = Llama(32, 4096, 11008, 32, 32000, 4096, (*QKV, "attention", "out", "gate", "up", "down"))
_70B = Llama(80, 8192, 28672, 8, 32000, 4096, (*QKV, "out", "down"))
_3_70B = _70B._replace(vocabulary=128256, length=8192, kept=QKV)
_1B = Llama(16, 2048, 5632, 8, 128256, 4096)
TOOLBOX, DGXC, BUX = "NVIDIA/JAX-Toolbox", "NVIDIA/dgxc-benchmarking", "pilot7747/bux"
STEPS = {
    # docs/frameworks/maxtext/README.md
    "Llama 2 7B, 8 H100": Step(TOOLBOX, 721, _7B._replace(is_scanned=False), "8xH100", 2, 8),
    # maxtext/README_70b.md at 143b90dd
    "Llama 2 70B, 64 H100": Step(DGXC, 6999, _70B, "64xH100", 2, 64),
    "Llama 2 70B, 2,048 H100": Step(DGXC, 7066, _70B, "2048xH100", 2, 128),
    "Llama 2 70B in FP8, 64 H100": Step(
        DGXC, 4324, _70B._replace(is_fp8=True, kept=(*QKV, "out")), "64xH100", 2, 64
    ),
    # The same file at 8f5cbb3
    "Llama 3 70B, 128 H100": Step(DGXC, 15563, _3_70B, "128xH100", 2, 128),
    "Llama 3 70B in FP8, 128 H100": Step(
        DGXC, 9074, _3_70B._replace(is_fp8=True), "128xH100", 2, 128
    ),
    # docs/performance/benchmarks.md at 93273494
    "1.3B with 1 row, 8 B300": Step(BUX, 50, _1B, "8xB300", 1, 8, ""),
    "1.3B with 8 rows, 8 B300": Step(BUX, 64 * 4096 / 1080, _1B, "8xB300", 8, 8, ""),
    "1.3B with 8 rows, 64 B300": Step(BUX, 8 * 4096 / 122.2, _1B, "64xB300", 8, 64, ""),
    # rosetta/rosetta/projects/vit/README.md at 8b3ce014, measured with an XLA of 2023
    "ViT-B/16, 8 A100": Step(TOOLBOX, 4096 / 7.200, None, "8xA100", 512, 1, ""),
    "ViT-B/16, 8 H100": Step(TOOLBOX, 4096 / 11.670, None, "8xH100", 512, 1, ""),
}


def plan(step):
    """XLA reads its flags once, so each plan needs a process of its own."""
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *step.flags.split()])
    os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.94"
    devices = nnxprof.devices(step.on)
    sizes, auto = (len(devices) // step.fsdp, step.fsdp), (jax.sharding.AxisType.Auto,) * 2
    mesh = jax.sharding.AbstractMesh(sizes, ("data", "fsdp"), auto)
    model, batch = LlamaModel(step.model) if step.model else ViT(), step.rows * len(devices)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-4))

    def shaped(shape, dtype, spec=BY_BATCH):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    def split(array):
        """A matrix is split along the model's width, and nothing else is."""
        width = step.model and min(array.shape[-2:] or [0]) >= HEAD and step.model.width
        axis = array.shape.index(width) if width in array.shape else None
        return shaped(array.shape, array.dtype, P() if axis is None else P(*[None] * axis, "fsdp"))

    @partial(jax.jit, donate_argnums=(0, 1))
    def train_step(variables, state, inputs, labels):
        key = jax.random.key(state[1][0].count)

        def loss(variables):
            logits = model.apply(variables, inputs, rngs=key).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, grads = jax.value_and_grad(loss)(variables)
        updates, state = optimizer.update(grads["params"], state, variables["params"])
        # FP8's scales come back in place of their gradients.
        return grads | {"params": optax.apply_updates(variables["params"], updates)}, state, value

    labels = shaped((batch, step.model.length) if step.model else (batch,), jnp.int32)
    inputs = labels if step.model else shaped((batch, 224, 224, 3), jnp.float32)
    with jax.sharding.use_abstract_mesh(mesh):
        variables = jax.eval_shape(lambda x: model.init(jax.random.key(0), x), inputs)
        state = jax.eval_shape(optimizer.init, variables["params"])
    weights = jax.tree.map(split, (variables, state))
    return nnxprof.plan(train_step, *weights, inputs, labels, on=step.on)


if __name__ == "__main__":
    plan(STEPS[sys.argv[1]]).save(sys.argv[2])
