"""Scores plans against measurements. It needs `make gpu-compiler`.

1. `nnxprof.plan` of each model that was recorded on an H200, called as a user would.
2. Collectives, against the measured table that XLA's CUDA plugin holds in JAX 0.10.
3. Other people's traces in NNXPROF_TEST_TRACES. These have no source, so their HLO is predicted.

docs/accuracy.md says which constants were fitted on which of these.
"""

import mmap
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import nnxprof
from nnxprof.processing.hardware.links import LinkTimes
from nnxprof.processing.hardware.targets import find_target
from support import compilers
from support.folders import FIXTURES
from support.scoring import scores

TABLES = {"sm_90": "H100", "sm_100_B200": "B200", "sm_100_GB200": "GB200", "sm_103": "GB300"}
LEAST_BYTES = 1 << 20


def own_ms(profile: nnxprof.Profile) -> dict[str, float]:
    """Each row's own time in a step. The functions under a bracketed row count as that row."""
    rows = (row for path, row in profile.modules.items() if "]/" not in path)
    return {x.path: (x.total_ms if x.path[0] == "[" else x.self_ms) / profile.steps for x in rows}


def score_plans() -> None:
    from support import workloads as w

    flash = partial(w._language, w.Transformer, layers=1, attention="cudnn")
    models = w.WORKLOADS | {"flash": w.Workload(w.train_step, flash)}
    print(f"{'H200':14}{'measured ms':>12}{'planned':>9}{'step':>7}{'modules':>9}{'memory':>8}")
    for file in sorted((FIXTURES / "h200").glob("*.warm.*")):
        name, run = file.name.partition(".")[0], nnxprof.load(file)
        _, arguments = w.placed(models[name], w.Sizes(), nnxprof.devices("H200"))
        plan = nnxprof.plan(models[name].step, *arguments, on="H200")
        planned, measured, ms = own_ms(plan), own_ms(run), run.step.busy_ms
        apart = sum(abs(planned.get(x, 0) - measured.get(x, 0)) for x in planned | measured)
        memory = plan.memory().total_bytes / run.memory().total_bytes - 1
        errors = f"{plan.wall_ms / ms - 1:+7.0%}{apart / ms:9.0%}{memory:+8.0%}"
        print(f"{name:14}{ms:12.2f}{plan.wall_ms:9.2f}{errors}")


def measured_collectives() -> Iterator[tuple[str, str, int, int, float]]:
    """The GPU, kind, group size, bytes and seconds of each entry for 8 devices."""
    for plugin in compilers.FOLDER.glob("jax_plugins/*/xla_cuda_plugin.so"):
        with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if (inside := data.find(b"network_throughput_bytes_per_sec: ")) < 0:
                return
            text = data[data.rfind(b"\0", 0, inside) + 1 : data.find(b"\0", inside)].decode()
        parts = re.split(r'key: "(sm[^"]*)"', " ".join(text.split()))[1:]
        for key, body in zip(parts[::2], parts[1::2], strict=True):
            for entry in body.split("entries { instruction")[1:]:
                kind = re.search(r'opcode: "([^"]*)"', entry)[1]
                dtype, count = re.search(r"element_type: (\w+) dimensions: (\d+)", entry).groups()
                group = re.search(r"num_devices_per_group: (\d+)", entry)
                if group and (rate := re.search(r"per_sec: (\d+)", entry)) and key in TABLES:
                    size = int(count) * {"F32": 4, "BF16": 2}[dtype]
                    size *= int(group[1]) if kind == "reduce-scatter" else 1
                    yield TABLES[key], kind, int(group[1]), size, size / int(rate[1])


def score_collectives() -> None:
    ratios = defaultdict(list)
    for gpu, kind, count, size, seconds in measured_collectives():
        if size >= LEAST_BYTES and count > 1:
            links = find_target(f"16x{gpu}").links
            group = [divmod(number, links.domain) for number in range(count)]
            ratios[gpu].append(LinkTimes(links, group).seconds_in(group, kind, size) / seconds)
    print(
        "\nCollectives of 1 MiB and more" if ratios else "\nThis JAX has no table of collectives."
    )
    for gpu, each in ratios.items():
        error = statistics.median(abs(ratio - 1) for ratio in each)
        print(
            f"{gpu:8}{len(each):5} entries: median {statistics.median(each):.2f}×, off {error:.0%}"
        )


def score_traces(shared: Path) -> None:
    print(f"\n{'':44}{'measured ms':>12}{'floor':>10}{'estimate':>10}{'error':>8}")
    errors = []
    for folder in sorted(
        x for x in shared.iterdir() if x.name.startswith(("amd", "nvidia", "tpu"))
    ):
        found = scores(folder)
        for each in found[:3]:
            times = f"{each.measured_ms:12.3f}{each.floor_ms:10.3f}{each.estimate_ms:10.3f}"
            print(f"{folder.name + ' ' + each.program:44.44}{times}{each.error:+8.0%}")
        errors += [abs(each.error) for each in found]
        assert all(each.floor_ms <= each.measured_ms for each in found), "a floor was beaten"
    print(f"{len(errors)} programs; median error {statistics.median(errors):.0%}")


def main() -> None:
    if reason := compilers.why_unusable("gpu"):
        print(f"Plans are skipped: {reason}.")
    else:
        print(compilers.run_python(__file__, "--plans"), end="")
        score_collectives()
    if shared := os.environ.get("NNXPROF_TEST_TRACES"):
        score_traces(Path(shared))
    else:
        print("Set NNXPROF_TEST_TRACES to score the other traces too.")


if __name__ == "__main__":
    score_plans() if sys.argv[1:] == ["--plans"] else main()
