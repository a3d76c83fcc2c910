"""Plans for the tests: of the corpus's programs, which needs no compiler, and of small functions.

Run as a script under `compilers.run`, it saves the latter in a folder, with some facts as JSON.
"""

import functools
import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from jax.sharding import AbstractMesh, AxisType, PartitionSpec as P

import nnxprof
from nnxprof.processing.format import record
from nnxprof.processing.format.record import PLAN_FILE_NAME, encode_plan
from nnxprof.processing.hardware.targets import find_target, most_usable_bytes
from nnxprof.processing.program.hlo.read import read_hlo
from nnxprof.processing.trace.read import read_record
from nnxprof.processing.xplane.space import read_space
from support import corpus

SQUARE = [(0, 0), (0, 1), (1, 1), (1, 0)]
_CORPUS_TARGETS = {
    "h100": ("4xH100", [(0, number) for number in range(4)]),
    "v5e": ("v5e-4", SQUARE),
    "v6e": ("v6e-4", SQUARE),
    "tpu7x": ("tpu7x-8", [(*chip, 0) for chip in SQUARE for _ in range(2)]),
}


def save_corpus_plan(name, folder, tokens=None, **changes):
    """`changes` are to its `PlanRecord`."""
    compiled = corpus.read(name)
    target, places = _CORPUS_TARGETS[name.partition(".")[0].partition("-")[0]]
    usable = most_usable_bytes(find_target(target))
    plan = record.PlanRecord(target, tuple(places[: compiled.devices]), usable, False, {}, {})
    described = read_record(read_space(compiled.record)).replace(plan=plan.replace(**changes))
    if tokens:
        described = described.replace(counts=({"tokens": tokens},))
    file = Path(folder, "plugins/profile/first", PLAN_FILE_NAME)
    file.parent.mkdir(parents=True)
    file.write_bytes(encode_plan(read_hlo(compiled.hlo_proto).name, compiled.hlo_proto, described))
    return folder


def shaped(*shape, mesh=None, spec=(), dtype=jnp.bfloat16):
    sharding = mesh and jax.NamedSharding(mesh, P(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def abstract_mesh(devices):
    return AbstractMesh((devices,), ("data",), (AxisType.Auto,))


class Net(nnx.Module):
    def __init__(self, width):
        self.fc = nnx.Linear(width, width, use_bias=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.tanh(self.fc(x))


def train(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda m: m(x).astype(jnp.float32).sum())(model))


def training(width, batch, mesh):
    def make():
        model = Net(width)
        return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(make))
    state = jax.tree.map(lambda x: shaped(*x.shape, mesh=mesh, dtype=x.dtype), state)
    return *nnx.merge(graph, state), shaped(batch, width, mesh=mesh, spec=["data"])


def attention_gradients(attend):
    return jax.grad(lambda *qkv: attend(*qkv).astype(jnp.float32).sum(), (0, 1, 2))


def analysed(on, width):
    """What JAX itself says of the same step."""
    devices = nnxprof.devices(on)
    mesh = jax.make_mesh((len(devices),), ("data",), (AxisType.Auto,), devices=devices)
    with jax.set_mesh(mesh):
        lowered = nnx.jit(train, donate_argnums=(0, 1)).lower(*training(width, 256, mesh))
        sizes = lowered.compile().memory_analysis()
    kinds = ("argument", "output", "alias", "temp")
    return {f"{kind}_bytes": getattr(sizes, f"{kind}_size_in_bytes") for kind in kinds}


def gpu_plans():
    from jax.experimental import pallas
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    donating = nnx.jit(train, donate_argnums=(0, 1))
    yield "data", nnxprof.plan(donating, *training(1024, 256, abstract_mesh(16)), on="16xH100")
    yield "too-large", nnxprof.plan(train, *training(65536, 256, abstract_mesh(2)), on="2xA100")

    def by_backend(*qkv):
        kernel = {"gpu": "cudnn", "cpu": "xla"}[jax.default_backend()]
        return jax.nn.dot_product_attention(*qkv, is_causal=True, implementation=kernel)

    qkv = [shaped(4, 8192, 8, 128, mesh=abstract_mesh(4), spec=["data"])] * 3
    yield "cudnn", nnxprof.plan(attention_gradients(by_backend), *qkv, on="4xH200")

    def double(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    kernel = pallas.pallas_call(double, out_shape=shaped(128, 128))
    yield "pallas", nnxprof.plan(lambda x: kernel(x), shaped(128, 128), on="2xH100")

    blocks = dict.fromkeys(("block_q", "block_kv", "block_q_dq", "block_kv_dq"), 64)
    blocks |= {"block_q_dkv": 64, "block_kv_dkv": 64}
    tuning = attention_mgpu.TuningConfig(max_concurrent_steps=2, compute_wgs_bwd=1, **blocks)
    mosaic = attention_gradients(functools.partial(attention_mgpu.attention, config=tuning))
    yield (
        "mosaic",
        nnxprof.plan(mosaic, *[shaped(1, 256, 2, 128, dtype=jnp.float16)] * 3, on="H100"),
    )

    # The function names a mesh of this process's own devices, and its argument names none.
    cpus = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    summed = jax.shard_map(
        lambda x: jax.lax.psum(x, "data"), mesh=cpus, in_specs=P("data"), out_specs=P()
    )
    split = jax.NamedSharding(cpus, P("data"))
    on_cpus = jax.jit(
        lambda x: summed(jax.lax.with_sharding_constraint(x + 1, split)), in_shardings=split
    )
    yield "cpu-mesh", nnxprof.plan(on_cpus, shaped(4096, 256), on="4xGB200")
    yield "linen", nnxprof.plan(linen.Dense(256), shaped(256, 256), on="B200")


def tpu_plans():
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    donating = nnx.jit(train, donate_argnums=(0, 1))
    yield "tpu-data", nnxprof.plan(donating, *training(1024, 256, abstract_mesh(4)), on="v5e-4")
    yield "tpu-too-large", nnxprof.plan(lambda x: x + x[::-1], shaped(100_000, 51_200), on="v5e-1")

    def attend(*qkv):
        mask = splash.MultiHeadMask([splash.CausalMask((256, 256))] * 2)
        return splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1)(*qkv)

    yield (
        "splash",
        nnxprof.plan(attention_gradients(attend), *[shaped(2, 256, 128)] * 3, on="v6e-1"),
    )


def error_of(action):
    try:
        action()
    except nnxprof.NnxprofError as error:
        return str(error)
    return None


def process_state():
    lowered = jax.jit(lambda x: x @ x).lower(jnp.ones((2, 2)))
    return [
        str(jax.devices()),
        jax.default_backend(),
        lowered.as_text(),
        {x: os.environ[x] for x in os.environ if x.startswith(("JAX", "TPU", "XLA", "LIBTPU"))},
    ]


def main(folder, with_tpu):
    jax.config.update("jax_num_cpu_devices", 4)
    before = process_state()
    print("started", file=sys.stderr, flush=True)
    for name, plan in [*gpu_plans(), *(tpu_plans() if with_tpu else ())]:
        plan.save(Path(folder, name))
    print("planned", file=sys.stderr, flush=True)
    plan = functools.partial(nnxprof.plan, on="8xH100")
    facts = {
        "before": before,
        "after": process_state(),
        "data": analysed("16xH100", 1024),
        "wrong-mesh": error_of(lambda: plan(train, *training(8, 8, abstract_mesh(4)))),
        "no-arrays": error_of(lambda: plan(lambda: jnp.ones(4))),
        "72xGB200": len(nnxprof.devices("72xGB200")),
    }
    if with_tpu:
        facts["tpu-data"] = analysed("v5e-4", 1024)
        facts |= {on: len(nnxprof.devices(on)) for on in ("v5p-16", "tpu7x-16", "v6e-8")}
    Path(folder, "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1], with_tpu="--tpu" in sys.argv[2:])
