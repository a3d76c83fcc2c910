"""Our own models, as an H200 recorded them. `benchmarks/accelerator.py` makes such recordings."""

import itertools
import subprocess
import sys

import pytest

import nnxprof
from nnxprof.processing.trace.read import read_host
from nnxprof.processing.xplane.schema import XSpace
from nnxprof.processing.xplane.space import read_space
from support.folders import ROOT
from support.h200 import MODELS, device_events, file_of, recorded, recording
from support.traces import moved, own, profile_of, warning_codes

# By CUDA's events around the same steps, with no profiler.
CUDA_MS = dict(zip(MODELS, [2.862, 5.304, 2.373, 3.343, 0.681, 1.416], strict=True))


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


def kernels(trace):
    """Each kernel's name, its place among the launches, and its op, in order of time."""
    plane, _, events = device_events(XSpace.FromString(trace))
    names = {entry.key: entry.value.name for entry in plane.event_metadata}
    ids = [x.key for x in plane.stat_metadata if x.value.name.endswith(("ation_id", "node_id"))]
    read = read_host(read_space(trace))
    slices = read.activity.slices
    ops = slices.op[slices.start.argsort(kind="stable")]
    return [
        (
            names[event.metadata_id],
            [x.uint64_value or x.int64_value for x in event.stats if x.metadata_id in ids],
            read.ops[op].row,
        )
        for event, op in zip(events, ops, strict=True)
    ]


def in_launch_order(ran):
    """Without the libraries' memsets, of which a graph has fewer. A graph's copies run together."""
    ran = [x for x in ran if not x[0].startswith("Memset")]
    for is_copy, group in itertools.groupby(ran, lambda x: x[0].lower().startswith("memcpy")):
        for name, _, op in sorted(group, key=lambda x: x[1]) if is_copy else group:
            yield "copy" if is_copy else name, op.name


@pytest.mark.parametrize("model", MODELS)
def test_each_kernel_in_a_graph_has_the_op_that_xla_names_without_graphs(model):
    on, off = (kernels(recording(f"{model}.{kind}")) for kind in ("warm", "graphs-off"))

    assert list(in_launch_order(on)) == list(in_launch_order(off))
    assert {op.name for name, _, op in on if name.startswith("Memset")} <= {
        op.name for name, _, op in off if name.startswith("Memset")
    }


@pytest.mark.parametrize("model", MODELS)
def test_a_default_capture_is_no_more_estimated_than_one_without_graphs(model):
    on, off = recorded(f"{model}.warm"), recorded(f"{model}.graphs-off")
    shares = [sum(own(x, lambda row: row.estimated_ms).values()) / x.busy_ms for x in (on, off)]

    assert shares[0] == pytest.approx(shares[1], abs=0.015)
    assert on.warnings == []


def test_node_ids_that_the_names_contradict_are_not_believed():
    space = XSpace.FromString(recording("transformer.warm"))
    plane, _, events = device_events(space)
    (key,) = (x.key for x in plane.stat_metadata if x.value.name == "cuda_graph_node_id")
    for stat in (x for event in events for x in event.stats if x.metadata_id == key):
        graph, node = divmod(stat.uint64_value, 1 << 32)
        stat.uint64_value = (graph << 32) + node * 37 % 211
    profile = profile_of(space.SerializeToString())

    assert moved(profile, recorded("transformer.warm")) < 1e-9
    assert warning_codes(profile) == ["gpu-graphs"]


def test_xlas_own_label_on_a_kernel_in_a_graph_is_believed():
    """As with `xla_gpu_enable_command_buffer_telemetry`, but with a label that tells."""
    space = XSpace.FromString(recording("flash.warm"))
    plane, _, events = device_events(space)
    (key,) = (x.key for x in plane.stat_metadata if x.value.name == "hlo_op")
    for stat in (x for event in events for x in event.stats if x.metadata_id == key):
        stat.str_value = "command_buffer_1::dot_product_attention_fwd.5"
    profile = profile_of(space.SerializeToString())

    assert profile.modules["Transformer/blocks.0/attn"].total_ms == pytest.approx(profile.busy_ms)


def cut_short(part):
    space = XSpace.FromString(recording("transformer.warm"))
    _, line, events = device_events(space)
    del line.events[:]
    line.events.extend(events[: int(len(events) * part)])
    space.warnings.append("Detected GPU events dropped on host: 9 events dropped.")
    return profile_of(space.SerializeToString())


@pytest.mark.parametrize(("part", "steps"), [(0.4, 1), (0.9, 2)])
def test_a_step_that_lost_events_is_left_out(part, steps):
    whole, cut = recorded("transformer.warm"), cut_short(part)

    assert (cut.steps, warning_codes(cut)[0]) == (steps, "lost-events")
    assert cut.step.busy_ms == pytest.approx(whole.step.busy_ms, rel=0.01)
    assert cut.busy_ms == pytest.approx(steps * cut.step.busy_ms)


def test_with_no_whole_step_there_is_no_figure_for_a_step():
    cut = cut_short(0.2)

    assert (cut.steps, cut.step, cut.mfu, cut.findings) == (0, None, None, [])
    assert cut.busy_ms > 0
    assert "ms/step" not in str(cut)
    assert "No step is whole" in str(cut)


def test_an_event_for_a_whole_graph_goes_to_no_module():
    space = XSpace.FromString(recording("transformer.warm"))
    plane, line, events = device_events(space)
    plane.event_metadata.add(key=9999, value={"id": 9999, "name": "CudaGraphExec:43"})
    del line.events[:]
    for first in events[:: len(events) // 3]:
        first.metadata_id, first.duration_ps = 9999, 3 * 10**9
        line.events.append(first)
    profile = profile_of(space.SerializeToString())

    assert profile.modules["[unattributed]"].total_ms == pytest.approx(9)
    assert "gpu-whole-graphs" in warning_codes(profile)


def test_a_graph_of_the_optimised_program_says_so_and_has_no_edge_for_a_weight():
    graph = nnxprof.load(file_of("transformer.warm")).graph()
    block = "Transformer/blocks.0/"
    links = {(x.source.removeprefix(block), x.target.removeprefix(block)) for x in graph.edges}

    assert {x for x, target in links if target == "norm1"} == {"Transformer/embed"}
    assert {x for source, x in links if source == "norm1"} == {
        "attn/query",
        "attn/key",
        "attn/value",
    }
    assert all(x.shape[:2] in ((8, 512), ()) for x in graph.edges)
    assert "optimised program" in graph.to_dot()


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


@pytest.mark.long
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
    assert nnxprof.load(tmp_path / "cache_has_time_before_heads.after.xplane.pb.gz").steps == 3
    for kind in ("cold", "warm"):
        profile = nnxprof.load(tmp_path / f"decode.{kind}.xplane.pb.gz")
        assert profile.modules["Transformer/head"].model_flops == 3 * 4 * 2 * 64 * 512
