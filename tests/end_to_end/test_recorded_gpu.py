"""Our own models, as an H200 recorded them. `benchmarks/accelerator.py` makes such recordings."""

import functools
import gzip
import subprocess
import sys

import pytest

import nnxprof
from nnxprof.processing.xplane.schema import XSpace
from support.folders import FIXTURES, ROOT
from support.traces import moved, own, profile_of, warning_codes

MODELS = ["transformer", "fsdp", "conv", "experts", "decode", "flash"]
# By CUDA's events around the same steps, with no profiler.
CUDA_MS = dict(zip(MODELS, [2.862, 5.304, 2.373, 3.343, 0.681, 1.416], strict=True))


def recording(name):
    return gzip.decompress((FIXTURES / "h200" / f"{name}.xplane.pb.gz").read_bytes())


@functools.cache
def recorded(name):
    return profile_of(recording(name))


def without_labels(trace):
    """A trace that was recorded with graphs off, as if each run had been one graph."""
    space = XSpace.FromString(trace)
    for plane in (plane for plane in space.planes if "GPU" in plane.name):
        ids = {entry.value.name: entry.key for entry in plane.stat_metadata}
        stats = (stat for line in plane.lines for event in line.events for stat in event.stats)
        for stat in stats:
            if stat.metadata_id in (ids["hlo_op"], ids["name"]):
                stat.str_value = "command_buffer_1" if stat.metadata_id == ids["hlo_op"] else ""
    return space.SerializeToString()


@pytest.mark.parametrize("model", MODELS)
def test_busy_time_is_what_cudas_events_gave_less_the_gaps_between_kernels(model):
    profile = recorded(f"{model}.warm")

    assert (profile.steps, profile.coverage) == (3, 1)
    assert profile.busy_ms / 3 == pytest.approx(CUDA_MS[model], abs=0.06)


@pytest.mark.parametrize("model", MODELS)
def test_real_kernels_find_their_modules_without_their_labels(model):
    truth = recorded(f"{model}.graphs-off")
    guess = profile_of(without_labels(recording(f"{model}.graphs-off")))

    assert (warning_codes(truth), warning_codes(guess)) == ([], ["gpu-graphs"])
    assert moved(truth, guess) < 0.02
    assert own(guess, lambda row: row.flops) == pytest.approx(
        own(truth, lambda row: row.flops), abs=9
    )


@pytest.mark.parametrize("model", MODELS)
def test_a_run_with_graphs_agrees_with_one_without(model):
    on, off = recorded(f"{model}.warm"), recorded(f"{model}.graphs-off")

    assert moved(on, off) < 0.03  # These are two runs, and a graph changes the kernels' times.
    assert own(on, lambda row: row.flops) == pytest.approx(own(off, lambda row: row.flops), abs=9)


@pytest.mark.parametrize("model", ["fsdp", "decode", "flash"])
def test_a_cold_capture_sets_autotuning_apart(model):
    cold, warm = recorded(f"{model}.cold"), recorded(f"{model}.warm")

    assert cold.steps == 3
    assert cold.busy_ms == pytest.approx(warm.busy_ms, rel=0.01)
    assert moved(cold, warm) < 0.01
    assert cold.compile_ms > cold.to_dict()["compile_device_ms"] > 0


def test_only_the_branch_that_ran_has_flops_and_a_callback_is_no_collective():
    rows = recorded("branch.graphs-off").modules

    assert rows["Maybe/taken"].flops == pytest.approx(3 * 2 * 512**3, rel=0.01)
    assert rows["Maybe/after"].flops == pytest.approx(3 * 3 * 2 * 512**3, rel=0.01)
    assert rows["Maybe/untaken"].flops == 0
    assert not any(row.collective_ms for row in rows.values())


def test_a_loop_inside_a_graph_is_warned_of_as_cupti_leaves_its_kernels_out():
    assert "gpu-graph-control-flow" in warning_codes(recorded("branch.in-graph"))


def test_the_benchmark_runs_on_cpu_and_its_recordings_open(tmp_path):
    command = [
        sys.executable,
        ROOT / "benchmarks/accelerator.py",
        "--out",
        tmp_path,
        "--only",
        "decode",
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "trace 1.0000, inspect 1.0000" in printed
    assert printed.count("within 5 points") == 9
    for kind in ("cold", "warm"):
        profile = nnxprof.load(tmp_path / f"decode.{kind}.xplane.pb.gz")
        assert profile.modules["Transformer/head"].model_flops == 3 * 4 * 2 * 64 * 512
