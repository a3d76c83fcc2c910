"""Sets `add_remat="auto"` against choices that are planned one by one. It needs the GPU compiler.

Each model's memory is limited to a point between its need as written and with full remat.
"""

import os
import sys
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "examples")]

from support import compilers  # noqa: E402

LAYERS = 6


def llama() -> tuple:
    import jax
    from searching import Config, arguments, train_step

    mesh = jax.sharding.AbstractMesh((8,), ("data",), (jax.sharding.AxisType.Auto,))
    call = train_step, *arguments(Config(), mesh, 16, fsdp=True)
    return call, "8xH100", by_parts("LM/blocks")


def transformer() -> tuple:
    import nnxprof
    from support import workloads as w

    workload = w.Workload(w.train_step, partial(w._language, w.Transformer, layers=LAYERS))
    _, arguments = w.placed(workload, w.Sizes(batch=32), nnxprof.devices("H100"))
    some = [
        {f"Transformer/blocks.{n}{part}": policy for n in range(count)}
        for part, policy in (("", "full"), ("", "dots"), ("/attn", "dots"))
        for count in (3, 5)
    ]
    return (workload.step, *arguments), "H100", [*by_parts("Transformer/blocks.*")[:6], *some]


def convolutions() -> tuple:
    import jax
    import jax.numpy as jnp
    from flax import nnx

    class Residual(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            conv = partial(nnx.Conv, 64, 64, (3, 3), dtype=jnp.bfloat16, rngs=rngs)
            norm = partial(nnx.BatchNorm, 64, dtype=jnp.bfloat16, rngs=rngs)
            self.conv1, self.norm1, self.conv2, self.norm2 = conv(), norm(), conv(), norm()

        def __call__(self, x: jax.Array) -> jax.Array:
            return nnx.gelu(x + self.norm2(self.conv2(nnx.gelu(self.norm1(self.conv1(x))))))

    step = nnx.jit(nnx.grad(lambda model, x: model(x).astype(jnp.float32).var()))
    model = nnx.eval_shape(lambda: nnx.Sequential(*(Residual(nnx.Rngs(0)) for _ in range(LAYERS))))
    choices = [
        {f"Sequential/layers.{n}": policy for n in range(count)}
        for policy in ("full", "dots_saveable")
        for count in range(LAYERS, 1, -1)
    ]
    return (step, model, jax.ShapeDtypeStruct((256, 56, 56, 64), jnp.bfloat16)), "H100", choices


def by_parts(blocks: str) -> list[dict[str, str]]:
    attn, mlp = f"{blocks}/attn", f"{blocks}/mlp"
    return [
        *({path: policy} for path in (blocks, attn, mlp) for policy in ("full", "dots")),
        {attn: "full", mlp: "full"},
        {attn: "dots", mlp: "dots"},
        {attn: "full", mlp: "dots"},
        {f"{blocks}/norm*": "full", mlp: "dots"},
    ]


def compare(name: str) -> None:
    import nnxprof
    from nnxprof.capture.planning import plan as planning
    from nnxprof.processing.hardware.targets import find_target

    call, on, choices = MODELS[name]()
    plan = partial(nnxprof.plan, *call, on=on)
    os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.75"
    if name != "llama":
        most, least = (plan(add_remat=x).memory().total_bytes for x in (None, choices[0]))
        limit = least + 0.4 * (most - least)
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(limit / find_target(on).memory_bytes)
    best = min((x for x in (plan(add_remat=x) for x in choices) if x.fits), key=lambda x: x.wall_ms)
    compile, compilations = planning._compile, []
    planning._compile = lambda *args: compilations.append(args) or compile(*args)
    auto = plan(add_remat="auto")
    print(f"{name}: auto ÷ the best of {len(choices)} is {auto.wall_ms / best.wall_ms:.3f}")
    print(f"  fits: {auto.fits}; {len(compilations)} compilations; {auto.added_remat}")
    print(f"  the best of the others: {best.added_remat}")


MODELS = {"llama": llama, "transformer": transformer, "convolutions": convolutions}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--compare"]:
        compare(sys.argv[2])
    elif reason := compilers.why_unusable("gpu"):
        print(f"Skipped: {reason}.")
    else:
        for model in sys.argv[1:] or MODELS:
            print(compilers.run_python(__file__, "--compare", model), end="", flush=True)
