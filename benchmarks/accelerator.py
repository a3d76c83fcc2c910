"""Checks nnxprof on the hardware at hand, and writes recordings that are fit to commit.

    python benchmarks/accelerator.py --out tests/fixtures/h200

Each of the corpus's models is recorded cold (compiling inside the capture), warm, and on GPU with
CUDA graphs off. The share of each part of a model is compared with that part timed alone. On a GPU,
each finding is recorded before and after its cure, beside a model of 1.3 billion parameters and the
profiler's rarer modes. A first draft is run before and after its tuning. A sharded model uses all
the devices, if their number divides 8.

The checks run in order of their worth, and none starts after `--minutes`. One that fails is
reported, and the others go on.
"""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from accuracy import Model, compiled, verdict
from flax import nnx

import nnxprof
from nnxprof.memory import profile_context

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import cures, drafts, workloads
from support.scrubbing import FOLDERS, fit_to_commit
from support.traces import moved

STEPS = 3
ROUNDS = 5
ON_CPU = 16  # How many times narrower and shorter the models are there.
LONGEST_CHECK_S = 30
# Of the models in `support.cures`, those that are recorded before and after their cure.
PAIRS = """flax_defaults table_promotes_a_scan prefill nnx_head_and_optax linen_gru
    cache_has_time_before_heads discounted_returns environment_resets scan_recomputes_with_room
    sampler_sorts_the_vocabulary contended_scatter""".split()  # noqa: SIM905
GPUS = ("GB200", "B200", "H200", "H100", "A100", "L40S", "L4", "A10G")
MODES = {
    "lost-events": {"gpu_max_activity_api_events": 200},
    "whole-graphs": {"gpu_enable_cupti_activity_graph_trace": True},
}
TELEMETRY = (
    "--xla_gpu_enable_command_buffer_telemetry=true "
    "--xla_enable_command_buffers_during_profiling=true"
)

Timer = Callable[[Callable[[], Any]], float]


def wall_ms(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready([work() for _ in range(STEPS)])
    return (time.perf_counter() - start) * 1e3 / STEPS


@functools.cache
def device_timer() -> Timer:
    """CUDA's events on an NVIDIA GPU, and the host's clock elsewhere."""
    if "cuda" not in jax.devices()[0].client.platform_version.lower():
        return wall_ms
    from cuda_events import CudaTimer

    return CudaTimer()


def model_sizes() -> workloads.Sizes:
    return workloads.Sizes().shrink(ON_CPU if jax.default_backend() == "cpu" else 1)


def on_devices(
    workload: workloads.Workload, sizes: workloads.Sizes | None = None
) -> tuple[jax.sharding.Mesh, tuple[Any, ...]]:
    devices = jax.devices() if 8 % jax.device_count() == 0 else jax.devices()[:1]
    return workloads.placed(workload, sizes or model_sizes(), devices, abstract=False)


def record(work: Callable[[], Any], file: Path, skip: int, **advanced: Any) -> nnxprof.Profile:
    """The recordings lack module rows, so that the tests can add them."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    if advanced:
        options.advanced_configuration = advanced
    with tempfile.TemporaryDirectory() as logdir:
        settings = {"profiler_options": options, "module_rows": False}
        with nnxprof.trace(logdir, skip=skip, steps=STEPS, **settings) as recording:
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
    off = record_warm(workloads.WORKLOADS[name], out / f"{name}.graphs-off.xplane.pb.gz")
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


def record_warm(
    workload: workloads.Workload, file: Path, sizes: workloads.Sizes | None = None, **advanced: Any
) -> nnxprof.Profile:
    mesh, arguments = on_devices(workload, sizes)
    with jax.set_mesh(mesh):
        return record(functools.partial(workload.step, *arguments), file, STEPS, **advanced)


def check_cure(code: str, out: Path) -> None:
    before, after = (
        record_warm(workload, out / f"{code}.{when}.xplane.pb.gz")
        for workload, when in zip(workloads.CURES[code], ("before", "after"), strict=True)
    )
    print_saving(code, code, before, after)


def check_pair(name: str, out: Path) -> None:
    """The cure follows the recording's finding, or its usual words if that was missed."""
    code, words, build = cures.PAIRS[name]
    size = cures.small if jax.default_backend() == "cpu" else cures.large

    def recorded(advice: str, when: str) -> nnxprof.Profile:
        run = build(advice, size)
        calls = [run.arguments() for _ in range(2 * STEPS)]  # A step may donate its own.
        return record(lambda: run.step(*calls.pop()), out / f"{name}.{when}.xplane.pb.gz", STEPS)

    finding = cures.finding_of(before := recorded("", "before"), code)
    print_saving(name, code, before, recorded(finding.message if finding else words, "after"))


def print_saving(name: str, code: str, before: nnxprof.Profile, after: nnxprof.Profile) -> None:
    stakes = [sum(x.at_stake_ms for x in p.findings if x.code == code) for p in (before, after)]
    print(
        f"{name:<30}at stake {stakes[0]:.3f} ms, left {stakes[1]:.3f}; a step saved "
        f"{(before.busy_ms - after.busy_ms) / STEPS:.3f} ms of work, "
        f"{(before.wall_ms - after.wall_ms) / STEPS:.3f} ms in all and "
        f"{(before.memory().total_bytes - after.memory().total_bytes) / 2**20:,.0f} MiB"
    )


def check_tuning(name: str, out: Path) -> None:
    """Runs a first draft, and then that draft with the edits that `nnxprof.tune` prints."""
    kind, on_gpu = jax.devices()[0].device_kind, jax.default_backend() == "gpu"
    draft = drafts.DRAFTS[name]._replace(on=next((x for x in GPUS if x in kind), "H100"))
    with tempfile.TemporaryDirectory() as folder:
        try:
            tuned = drafts.planned(draft, draft.source, folder, function=nnxprof.tune)
            source, _ = drafts.followed(draft.source, str(tuned))
            print(f"{name:<12}{str(tuned).splitlines()[0]}")
        except nnxprof.NnxprofError as error:
            print(f"{name:<12}takes its full rewrite, as it cannot be tuned here: {error}")
            source = drafts.rewritten(draft)
        measured = []
        for text, when in (draft.source, "draft"), (source, "tuned"):
            module = drafts.imported(text, folder, cures.large if on_gpu else cures.small)
            with contextlib.nullcontext() if on_gpu else cures.without_cudnn():
                work = functools.partial(module.step, *module.arguments())
                measured.append(record(work, out / f"{name}.{when}.xplane.pb.gz", STEPS))
    times = " → ".join(f"{x.busy_ms / STEPS:.3f}" for x in measured)
    sizes = " → ".join(f"{x.memory().total_bytes / 2**30:.2f}" for x in measured)
    print(f"{name:<12}measured on {kind}: busy {times} ms a step, {sizes} GiB")


def check_large(out: Path) -> None:
    """Also what the allocator holds beside the program, which a plan must allow for."""
    profile = record_warm(workloads.LARGE, out / "large.warm.xplane.pb.gz", workloads.LARGE_SIZES)
    print(*str(profile).splitlines()[:2], *profile.findings, sep="\n")
    print(f"memory {profile.memory().total_bytes:,} bytes;", jax.devices()[0].memory_stats())


def check_mode(name: str, out: Path, **advanced: Any) -> None:
    file = out / f"transformer.{name}.xplane.pb.gz"
    profile = record_warm(workloads.WORKLOADS["transformer"], file, **advanced)
    warnings = [warning.code for warning in profile.warnings]
    print(f"{name:<14}{profile.steps} steps, coverage {profile.coverage}, {warnings}")


def checks_of(stage: str, out: Path, names: list[str]) -> Iterator[Callable[[], None]]:
    on_gpu = jax.default_backend() == "gpu"
    if stage == "default":
        print(f"{jax.device_count()} × {jax.devices()[0].device_kind}, jax {jax.__version__}")
        yield from (functools.partial(check_model, name, out, device_timer()) for name in names)
        if on_gpu:
            yield functools.partial(check_large, out)
            yield from (functools.partial(check_cure, code, out) for code in workloads.CURES)
    elif stage == "tuning":
        yield functools.partial(check_tuning, "transformer", out)
    elif stage == "cures":
        pairs = PAIRS if on_gpu else ["cache_has_time_before_heads"]
        yield from (functools.partial(check_pair, name, out) for name in pairs)
    elif stage == "graphs-off" and on_gpu:
        yield from (functools.partial(check_graphs_off, name, out) for name in names)
    elif stage == "telemetry" and on_gpu:
        yield functools.partial(check_mode, "telemetry", out)
    elif stage == "rest":
        for name, (model, x) in models_in_parts().items():
            yield functools.partial(check_parts, name, model, x, device_timer())
        for name, advanced in MODES.items() if on_gpu else ():
            yield functools.partial(check_mode, name, out, **advanced)


def run_stage(stage: str, out: Path, names: list[str], deadline: float) -> int:
    """Returns how many checks failed or did not start."""
    jax.config.update("jax_hlo_source_file_canonicalization_regex", FOLDERS)
    missed = 0
    for check in checks_of(stage, out, names):
        try:
            if time.time() > deadline:
                raise TimeoutError("There was no time for this check.")
            check()
        except Exception:
            traceback.print_exc()
            missed += 1
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, help="the folder for the recordings")
    parser.add_argument("--only", nargs="+", choices=workloads.WORKLOADS, help="these models")
    parser.add_argument("--minutes", type=float, default=7.5, help="the most that it may take")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names, deadline = options.only or list(workloads.WORKLOADS), time.time() + 60 * options.minutes
    if options.stage:
        return run_stage(options.stage, options.out, names, deadline - LONGEST_CHECK_S)
    # XLA reads its flags once, so each stage is a process. The others take the first's kernels.
    with tempfile.TemporaryDirectory() as folder:
        out, tuned = options.out or Path(folder), Path(folder, "tuned.textproto")
        out.mkdir(parents=True, exist_ok=True)
        load = f"--xla_gpu_load_autotune_results_from={tuned}"
        stages = {
            "default": f"--xla_gpu_dump_autotune_results_to={tuned}",
            "tuning": "",
            "cures": "",
            "graphs-off": f"{load} --xla_gpu_enable_command_buffer=",
            "rest": load,
        }
        if jax.__version_info__ >= (0, 12, 1):
            stages["telemetry"] = f"{load} {TELEMETRY}"
        failed = []
        for stage, flags in stages.items():
            left_s = deadline - time.time()
            command = [sys.executable, "-u", __file__, "--stage", stage, "--out", str(out)]
            command += ["--minutes", f"{left_s / 60:.3f}", "--only", *names]
            environment = os.environ | {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {flags}"}
            try:
                subprocess.run(command, env=environment, timeout=left_s, check=True)
            except subprocess.SubprocessError:
                failed.append(stage)
    if failed:
        print(f"Some checks failed or did not finish, in: {', '.join(failed)}.")
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
