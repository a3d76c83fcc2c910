"""Fits the GPU's time model, and scores plans on what it was not fitted on.

It needs `make gpu-compiler`, and `measurements/h100.tsv` beside the folder NNXPROF_TEST_TRACES.

Each kind of program on the H100, each model on the H200 and each source of published steps is left
out in turn. The model is fitted on the rest and on XLA's table of matmuls, from figures that know
nothing of any of them. Then the plans that `nnxprof.plan` saved for what was left out are read
under that fit. Collectives and other people's traces are read under the product's own figures.

    python benchmarks/time_model.py [FOLDER]    # which keeps the plans, for the next run
"""

import mmap
import os
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
import published
from scipy.optimize import least_squares

import nnxprof
from nnxprof.processing.hardware.fits import FITS, Fit
from nnxprof.processing.hardware.links import LinkTimes
from nnxprof.processing.hardware.targets import find_target
from nnxprof.processing.loading.capture import open_capture
from nnxprof.processing.planning.schedule import Schedule
from nnxprof.processing.program.cost.attention import Mask
from nnxprof.processing.program.cost.flops import Cost
from nnxprof.processing.program.cost.kernels import Kernel
from nnxprof.processing.program.cost.timing import Attention, attention_s, expected_s, good_s
from support import compilers, measured, workloads
from support.folders import FIXTURES
from support.scoring import scores

TABLES = {"sm_90": "H100", "sm_100_B200": "B200", "sm_100_GB200": "GB200", "sm_103": "GB300"}
LEAST_BYTES = 1 << 20
RECORDINGS = {x.name.partition(".")[0]: x for x in sorted((FIXTURES / "h200").glob("*.warm.*"))}
# cuDNN's attention with 64 heads of queries and 8 of keys, forward and backward, by batch, length,
# head size and mask. From benchmark/sdpa_benchmark_training in NVIDIA/cudnn-frontend at 3929da2.
CAUSAL, WINDOW = Mask(is_causal=True), Mask(is_causal=True, window=1024)
CUDNN_MS = {
    "H200": {
        (1, 2048, 128, CAUSAL): (0.142, 0.464),
        (1, 2048, 128, Mask()): (0.217, 0.681),
        (1, 8192, 128, CAUSAL): (1.708, 5.083),
        (1, 8192, 128, Mask()): (3.182, 9.262),
        (2, 4096, 64, WINDOW): (0.358, 1.042),
    },
    "GB200": {
        (2, 2048, 128, CAUSAL): (0.125, 0.389),
        (2, 8192, 128, CAUSAL): (1.397, 4.127),
        (2, 8192, 128, Mask()): (2.483, 7.831),
    },
}
# A figure that the data say nothing of stays here, where its cause has no effect.
START = Fit(2e-6, 2e-6, 0.8, 0.5, 0.8, 2, sustained=0.8)
MOST = Fit(1e-5, 1e-5, 1, 1, 1, 8, 1, 1, 1, 1, 200, 1e-8, 1)


class Point(NamedTuple):
    source: str  # Each has the same weight in all.
    predict: Callable[[], float]
    seconds: float
    weight: float = 1


def save_plans(folder, table):
    for number, row in enumerate(measured.read_rows(table)):
        row.plan().save(folder / str(number))
    w = workloads
    flash = partial(w._language, w.Transformer, layers=1, attention="cudnn")
    for name in RECORDINGS:
        model = w.WORKLOADS.get(name) or w.Workload(w.train_step, flash)
        _, arguments = w.placed(model, w.Sizes(), nnxprof.devices("H200"))
        nnxprof.plan(model.step, *arguments, on="H200").save(folder / name)


def xlas_tables(word):
    """The measurements that XLA's CUDA plugin holds as text, by GPU."""
    for plugin in compilers.FOLDER.glob("jax_plugins/*/xla_cuda_plugin.so"):
        with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if (inside := data.find(word)) < 0:
                return
            text = data[data.rfind(b"\0", 0, inside) + 1 : data.find(b"\0", inside)].decode()
        parts = re.split(r'key: "((?:sm_|gfx)[^"]*)"', " ".join(text.split()))[1:]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        yield from ((TABLES[key], body) for key, body in pairs if key in TABLES)


def matmul_points():
    """Two parts cannot be right, and are left out.

    Its H100 beats the peak in float8. And none of its matmuls takes under 5 µs, where a recorded
    program has a matmul of 35 times the FLOPs and a second kernel in 6.8.
    """
    for gpu, body in xlas_tables(b"flops {"):
        chip = find_target(gpu).chip
        for entry in body.split("entries { b:")[1::3]:
            b, m, n, k = map(int, re.match(r" (\d+) m: (\d+) n: (\d+) k: (\d+)", entry).groups())
            for dtype, precision, size in ("bf16", "16-bit", 2), ("f32", "float32", 4):
                rate = int(re.search(rf'"{dtype}x{dtype}->{dtype}" value: (\d+)', entry)[1])
                cost = Cost(2 * b * m * n * k, size * b * (m * k + k * n + m * n))
                kernel = Kernel(None, (), cost, "matmul", precision=precision, floor_s=0)._replace(
                    uncached_bytes=max(cost.bytes - chip.cache_bytes, 0),
                    matmul_s=cost.flops * chip.flop_s / chip.speedups[precision],
                )
                if (seconds := cost.flops / rate) > 10e-6:
                    yield Point(f"{gpu} matmuls", partial(good_s, kernel, chip), seconds)


def attention_points():
    for gpu, rows in CUDNN_MS.items():
        chip = find_target(gpu).chip
        for (batch, length, head_size, mask), both in rows.items():
            queries, keys = batch * length * 64, length * mask.computed(length, length)
            for is_backward, ms in enumerate(both):
                call = Attention(queries, head_size, keys, mask, bool(is_backward))
                moving_s = (1 + is_backward) * 4.5 * queries * head_size * chip.byte_s
                predict = partial(attention_s, call, chip.flop_s, moving_s / 0.9, chip)
                yield Point("cudnn_attention", predict, ms / 1e3)


def plan_point(source, path, ms):
    opened = open_capture(path, use_disk_cache=False).program(0)
    given = opened.program, opened.attributor, find_target(opened.plan.target), opened.plan
    return Point(source, lambda: Schedule(*given).seconds, ms / 1e3)


def recorded_points(name):
    """A long kernel counts more, but the short ones must still be heard on the launch."""
    capture = open_capture(RECORDINGS[name], use_disk_cache=False)
    times, opened = capture.profile.op_times, capture.program(0)
    ops, kernels = {op.name: op for op in opened.program.walk()}, opened.attributor.kernels
    for row, ms, executions in zip(times.op, times.op_ms, times.executions, strict=True):
        if (op := ops.get(capture.profile.ops[row].name)) and ms and kernels[op].cost.bytes:
            predict = partial(expected_s, kernels[op], kernels.chip)
            yield Point(name, predict, ms / executions / 1e3, ms**0.5)


@contextmanager
def under(fit):
    before, FITS["gpu"] = FITS["gpu"], fit
    yield
    FITS["gpu"] = before


def fitted(points, without=None):
    """Whole steps take long to play, so they have a say only in the figure for the power limit."""
    points = [x for x in points if x.source != without]
    sources = {step.source for step in published.STEPS.values()}
    kernels = _fitted([x for x in points if x.source not in sources], START, Fit._fields)
    return _fitted(points, kernels, ["sustained"])


def _fitted(points, start, names):
    totals = defaultdict(float)
    for point in points:
        totals[point.source] += point.weight
    weights = np.sqrt([point.weight / totals[point.source] for point in points])
    scale, first, neutral = (np.array([getattr(x, k) for k in names]) for x in (MOST, start, START))

    def with_values(x):
        return start._replace(**dict(zip(names, (x * scale).tolist(), strict=True)))

    def errors(x):
        with under(with_values(x)):
            logs = np.log([point.predict() / point.seconds for point in points])
        # Cauchy's loss, under which a kernel that is far off for a cause of its own counts little.
        softened = np.sign(logs) * 0.2 * np.sqrt(np.log1p((logs / 0.2) ** 2))
        return np.concatenate([weights * softened, 0.02 * (x - neutral / scale)])

    guess = np.clip(first / scale, 0.02, 0.98)
    return with_values(least_squares(errors, guess, bounds=(1e-4, 1), ftol=1e-3).x)


def own_ms(profile):
    """Each row's own time in a step. The functions under a bracketed row count as that row."""
    rows = (row for path, row in profile.modules.items() if "]/" not in path)
    return {x.path: (x.total_ms if x.path[0] == "[" else x.self_ms) / profile.steps for x in rows}


def most_bytes(path):
    """What its plan says that a run may need."""
    plan = open_capture(path, use_disk_cache=False).profile.plan
    return plan.needed_bytes + plan.doubt_bytes


def score_rows(folder, rows, points):
    print(f"\n{'Left out':17}{'rows':>5}{'median':>8}{'9 in 10':>9}{'worst':>7}  memory  at most")
    every = []
    for program in measured.PROGRAMS:
        own = {folder / str(n): row for n, row in enumerate(rows) if row.program == program}
        with under(fitted(points, program)):
            plans = {path: nnxprof.load(path, cache=False) for path in own}
        errors = [plans[path].wall_ms / row.ms - 1 for path, row in own.items()]
        least = min(plans[x].memory().total_bytes / own[x].peak_mb / 1e6 for x in own) - 1
        most = min(most_bytes(x) / own[x].peak_mb / 1e6 for x in own) - 1
        print(f"{program:17}{spread(errors)}{least:+8.0%}{most:+9.0%}")
        every += errors
    print(f"{'all':17}{spread(every)}")


def score_recordings(folder, points):
    print(
        f"\n{'Left out, H200':17}{'busy ms':>8}{'step':>7}{'modules':>9}{'memory':>8}{'at most':>9}"
    )
    for name, file in RECORDINGS.items():
        with under(fitted(points, name)):
            plan = nnxprof.load(folder / name, cache=False)
        run = nnxprof.load(file, cache=False)
        planned, recorded, ms, held = own_ms(plan), own_ms(run), run.step.busy_ms, run.memory()
        apart = sum(abs(planned.get(x, 0) - recorded.get(x, 0)) for x in planned | recorded)
        sizes = plan.memory().total_bytes, most_bytes(folder / name)
        memory = "".join(f"{x / held.total_bytes - 1:+8.0%} " for x in sizes)
        print(f"{name:17}{ms:8.2f}{plan.wall_ms / ms - 1:+7.0%}{apart / ms:9.0%}{memory}")


def spread(errors):
    median, most = np.percentile(np.abs(errors), [50, 90])
    return f"{len(errors):5}{median:8.0%}{most:9.0%}{max(errors, key=abs):+7.0%}"


def score_published(folder, points):
    print(f"\n{'Left out, with its source':32}{'ms':>8}{'error':>7}")
    without = cache(partial(fitted, points))
    for name, step in published.STEPS.items():
        with under(without(step.source)):
            plan = nnxprof.load(folder / name, cache=False)
        print(f"{name:32}{step.ms:8.0f}{plan.wall_ms / step.ms - 1:+7.0%}")


def measured_collectives():
    """The GPU, kind, group size, bytes and seconds of each entry for 8 devices."""
    for gpu, body in xlas_tables(b"network_throughput_bytes_per_sec: "):
        for entry in body.split("entries { instruction")[1:]:
            kind = re.search(r'opcode: "([^"]*)"', entry)[1]
            dtype, count = re.search(r"element_type: (\w+) dimensions: (\d+)", entry).groups()
            group = re.search(r"num_devices_per_group: (\d+)", entry)
            if group and (rate := re.search(r"per_sec: (\d+)", entry)):
                size = int(count) * {"F32": 4, "BF16": 2}[dtype]
                size *= int(group[1]) if kind == "reduce-scatter" else 1
                yield gpu, kind, int(group[1]), size, size / int(rate[1])


def score_collectives():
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


def score_traces(shared):
    """These have no source, so their HLO is predicted."""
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


def main(folder):
    if reason := compilers.why_unusable("gpu"):
        sys.exit(f"Skipped: {reason}.")
    traces = Path(os.environ.get("NNXPROF_TEST_TRACES", ""))
    if not (table := traces.parent / "measurements/h100.tsv").exists():
        sys.exit("Set NNXPROF_TEST_TRACES to the traces' folder, with `measurements` beside it.")
    if not (folder / max(RECORDINGS)).exists():
        compilers.run_python(__file__, "--plans", folder, table)
    for name in (x for x in published.STEPS if not (folder / x).exists()):
        compilers.run_python(published.__file__, name, folder / name)
    rows, points = measured.read_rows(table), [*matmul_points(), *attention_points()]
    points += [plan_point(x.program, folder / str(n), x.ms) for n, x in enumerate(rows)]
    points += [plan_point(x.source, folder / name, x.ms) for name, x in published.STEPS.items()]
    points += [point for name in RECORDINGS for point in recorded_points(name)]
    print("Fitted on all:", *(f"{k}={x:.3g}" for k, x in fitted(points)._asdict().items()))
    score_rows(folder, rows, points)
    score_recordings(folder, points)
    score_published(folder, points)
    score_collectives()
    score_traces(traces)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--plans"]:
        save_plans(*map(Path, sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(sys.argv[1] if sys.argv[1:] else temporary))
