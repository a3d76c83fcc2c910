"""Checks nnxprof on the hardware at hand, and writes recordings that are fit to commit.

    python benchmarks/accelerator.py --out tests/fixtures/h200

Each of the corpus's models is recorded cold (compiling inside the capture), warm, and on GPU with
CUDA graphs off. Then the share of each part of a model is compared with that part timed alone.
A sharded model uses all the devices, if their number divides 8.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from accuracy import Model, compiled, verdict
from flax import nnx

import nnxprof
from nnxprof.memory import profile_context

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import workloads
from support.scrubbing import FOLDERS, fit_to_commit
from support.traces import moved

STEPS = 3
ROUNDS = 5
ON_CPU = 16  # How many times narrower and shorter the models are there.

Timer = Callable[[Callable[[], Any]], float]


def wall_ms(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready([work() for _ in range(STEPS)])
    return (time.perf_counter() - start) * 1e3 / STEPS


def device_timer() -> Timer:
    """CUDA's events on an NVIDIA GPU, and the host's clock elsewhere."""
    if "cuda" not in jax.devices()[0].client.platform_version.lower():
        return wall_ms
    from cuda_events import CudaTimer

    return CudaTimer()


def model_sizes() -> workloads.Sizes:
    return workloads.Sizes().shrink(ON_CPU if jax.default_backend() == "cpu" else 1)


def on_devices(workload: workloads.Workload) -> tuple[jax.sharding.Mesh, tuple[Any, ...]]:
    devices = jax.devices() if 8 % jax.device_count() == 0 else jax.devices()[:1]
    return workloads.placed(workload, model_sizes(), devices, abstract=False)


def record(work: Callable[[], Any], file: Path, skip: int) -> nnxprof.Profile:
    with tempfile.TemporaryDirectory() as logdir:
        with nnxprof.trace(logdir, skip=skip, steps=STEPS) as recording:
            for _ in range(skip + STEPS):
                work()
                recording.step()
        (xplane,) = Path(logdir).rglob("*.xplane.pb")
        file.write_bytes(fit_to_commit(xplane.read_bytes()))
    return nnxprof.load(file, cache=False)


def check_model(name: str, out: Path, timer: Timer) -> None:
    workload = workloads.WORKLOADS[name]
    mesh, arguments = on_devices(workload)
    work = functools.partial(workload.step, *arguments)
    with jax.set_mesh(mesh):
        cold = record(work, out / f"{name}.cold.xplane.pb.gz", skip=0)
        warm = record(work, out / f"{name}.warm.xplane.pb.gz", skip=STEPS)
        with nnxprof.scopes():
            theirs = statistics.median(timer(work) for _ in range(ROUNDS))
            analysis = workload.step.lower(*arguments).compile().memory_analysis()
            with profile_context("step") as block:
                jax.block_until_ready(work())
        inspected = nnxprof.inspect(workload.step, *arguments).memory().total_bytes
    ours = warm.busy_ms / warm.steps / warm.devices
    print(
        f"{name:<12}busy {ours:.3f} ms a step, timed {theirs:.3f}, coverage {warm.coverage:.1%}; "
        f"cold has {cold.steps} steps and {moved(cold, warm):.1%} of the time elsewhere"
    )
    added = analysis.temp_size_in_bytes + analysis.output_size_in_bytes
    added -= analysis.alias_size_in_bytes
    total, results = added + analysis.argument_size_in_bytes, block.get_results()
    print(
        f"{'':<12}memory over memory_analysis(): trace {warm.memory().total_bytes / total:.4f}, "
        f"inspect {inspected / total:.4f}, rise in a block "
        f"{(results.peak_memory_mb - results.min_memory_mb) * 2**20 / added:.4f}"
    )


def check_graphs_off(name: str, out: Path) -> None:
    workload = workloads.WORKLOADS[name]
    mesh, arguments = on_devices(workload)
    with jax.set_mesh(mesh):
        work = functools.partial(workload.step, *arguments)
        off = record(work, out / f"{name}.graphs-off.xplane.pb.gz", skip=STEPS)
    warm = nnxprof.load(out / f"{name}.warm.xplane.pb.gz", cache=False)
    flops = [
        sum(x.flops or 0 for x in p.modules.values() if "/" not in x.path) for p in (warm, off)
    ]
    print(
        f"{name:<12}against graphs off: {moved(warm, off):.1%} of the time elsewhere, "
        f"{flops[0] / flops[1]:.2%} of the FLOPs"
    )


def models_in_parts() -> dict[str, tuple[Model, jax.Array]]:
    sizes = model_sizes()
    # Larger, so that even a small part takes far longer than its launch.
    sizes = sizes._replace(batch=4 * sizes.batch)
    language, vision = (
        workloads.Transformer(sizes, nnx.Rngs(0)),
        workloads.ConvNet(sizes, nnx.Rngs(0)),
    )
    vision.eval()
    block, experts = language.blocks[0], workloads.Experts(sizes.width, nnx.Rngs(0))
    parts = {"embed": language.embed, "norm": block.norm1, "attention": block.attn}
    parts |= {"mlp": block.mlp, "experts": experts, "head": language.head}
    stages = {f"stage{number}": stage for number, stage in enumerate(vision.stages)}
    return {
        "language": (Model(**parts), workloads.tokens(sizes)),
        "vision": (Model(**stages), workloads.images(sizes)),
    }


def check_parts(name: str, model: Model, x: jax.Array, timer: Timer) -> None:
    with nnxprof.scopes():
        whole = compiled(model, x, None)
    with tempfile.TemporaryDirectory() as logdir:
        with nnxprof.trace(logdir):
            wall_ms(whole)
        profile = nnxprof.load(logdir, cache=False)
    alone = {}
    for part in model.order:
        work = compiled(getattr(model, part), x, None)
        alone[part], x = statistics.median(timer(work) for _ in range(ROUNDS)), jnp.copy(work())
    for part, ms in alone.items():
        theirs = ms / sum(alone.values())
        our = profile.modules[f"Model/{part}"].total_ms / profile.busy_ms
        print(f"{name:<12}{part:<11} alone {theirs:6.1%}  ours {our:6.1%}  {verdict(our - theirs)}")


def run_stage(stage: str, out: Path, names: list[str]) -> None:
    jax.config.update("jax_hlo_source_file_canonicalization_regex", FOLDERS)
    if stage == "graphs-off":
        for name in names if jax.default_backend() == "gpu" else ():
            check_graphs_off(name, out)
        return
    print(f"{jax.device_count()} × {jax.devices()[0].device_kind}, jax {jax.__version__}")
    timer = device_timer()
    for name in names:
        check_model(name, out, timer)
    for name, (model, x) in models_in_parts().items():
        check_parts(name, model, x, timer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, help="the folder for the recordings")
    parser.add_argument("--only", nargs="+", choices=workloads.WORKLOADS, help="these models")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.only or list(workloads.WORKLOADS)
    if options.stage:
        run_stage(options.stage, options.out, names)
        return
    # XLA reads its flags once, so each stage is a process. The second takes the first's kernels.
    with tempfile.TemporaryDirectory() as folder:
        out, tuned = options.out or Path(folder), Path(folder, "tuned.textproto")
        out.mkdir(parents=True, exist_ok=True)
        for stage, flags in {
            "default": f"--xla_gpu_dump_autotune_results_to={tuned}",
            "graphs-off": f"--xla_gpu_load_autotune_results_from={tuned} "
            "--xla_gpu_enable_command_buffer=",
        }.items():
            command = [sys.executable, __file__, "--stage", stage, "--out", out, "--only", *names]
            environment = os.environ | {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {flags}"}
            subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
