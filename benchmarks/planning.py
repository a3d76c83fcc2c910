"""Plans large models, beside lowering and compiling them alone. It needs `make compilers`.

Each figure is from a process of its own.
"""

import json
import resource
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "examples")]

from harness import print_ratio  # noqa: E402

from nnxprof.processing.hardware.targets import find_target  # noqa: E402
from support import compilers  # noqa: E402

LLAMA_70B = {"layers": 80, "width": 8192, "hidden": 28672, "kv_heads": 8}
# The target, the model's sizes, and the batch.
CASES = {
    "7B on 1xH100": ("1xH100", {}, 1),
    "7B on 8xH100": ("8xH100", {}, 16),
    "7B on v6e-16": ("v6e-16", {"length": 2048}, 16),
    "70B on 64xH100": ("64xH100", LLAMA_70B, 128),
}


def arguments_for(case: str) -> tuple:
    import jax
    from searching import Config, arguments

    import nnxprof

    on, sizes, batch = CASES[case]
    devices = nnxprof.devices(on)
    mesh = jax.make_mesh((len(devices),), ("data",), (jax.sharding.AxisType.Auto,), devices=devices)
    return mesh, arguments(Config(remat=True, **sizes), mesh, batch, fsdp=True)


def measure(case: str, how: str) -> dict[str, float]:
    import jax
    from searching import train_step

    import nnxprof
    from nnxprof.capture.internals.hooks import installed
    from nnxprof.capture.internals.private_aot import compiling_hook
    from nnxprof.capture.planning.pool import pool_on
    from nnxprof.capture.planning.target_answers import as_if_on

    target = find_target(CASES[case][0])
    mesh, arguments = arguments_for(case)
    began = time.perf_counter()
    if how == "plan":
        plan = nnxprof.plan(train_step, *arguments, on=target.name)
        print(str(plan).splitlines()[0])
        seconds, held = time.perf_counter() - began, plan.memory().total_bytes
    else:
        # Without these two, cuDNN's attention does not compile with no device.
        options = {"xla_gpu_experimental_disable_binary_libraries": True} if target.gpu else {}
        limit = compiling_hook(nnxprof.devices(target.name), pool_on(target).limit_bytes)
        with jax.set_mesh(mesh), as_if_on(target), installed([limit]):
            sizes = train_step.lower(*arguments).compile(options).memory_analysis()
        seconds = time.perf_counter() - began
        held = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
        held += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return {"seconds": seconds, "bytes": held, "peak_gb": peak_gb}


def main() -> None:
    if reason := compilers.why_unusable("gpu"):
        print(f"Skipped: {reason}.")
        return
    for case in sys.argv[1:] or CASES:
        if reason := compilers.why_unusable(find_target(CASES[case][0]).backend):
            print(f"{case}: skipped: {reason}.")
            continue
        *said, ours = compilers.run_python(__file__, "--measure", case, "plan").splitlines()
        ours, alone = (
            json.loads(ours),
            json.loads(compilers.run_python(__file__, "--measure", case, "alone")),
        )
        print(*said)
        print_ratio(
            f"{case}: plan ÷ lower and compile", ours["seconds"], alone["seconds"], "s", 1.2
        )
        print_ratio(f"{case}: our process ÷ 3 GB", ours["peak_gb"], 3, "GB", 1)
        print(f"{case}: bytes less memory_analysis()'s: {ours['bytes'] - alone['bytes']:,}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
