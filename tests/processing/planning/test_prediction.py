"""The time model, on real programs: those of the corpus, and those of recorded traces."""

import gzip

import pytest

import nnxprof
from nnxprof.processing.hardware.links import LinkTimes
from nnxprof.processing.hardware.targets import find_target
from support import corpus
from support.folders import FIXTURES
from support.plans import save_corpus_plan
from support.scoring import scores
from support.traces import warning_codes


@pytest.mark.parametrize("name", corpus.NAMES)
def test_a_plan_adds_up_and_is_never_below_its_floor(name, tmp_path):
    plan = nnxprof.load(save_corpus_plan(name, tmp_path), cache=False)
    rows = plan.modules.values()

    assert sum(row.self_ms for row in rows) == pytest.approx(plan.step.busy_ms * plan.devices)
    # A GPU is idle for 2 µs between the iterations of a loop, and a TPU not at all.
    gaps = sum(loop.iterations for loop in plan.loops) / plan.devices * name.startswith("h100")
    assert plan.wall_ms - plan.step.busy_ms == pytest.approx(gaps * 2e-3, abs=1e-6)
    assert 0 < plan.floor_ms <= plan.wall_ms
    assert [row.path for row in rows if (row.floor_ms or 0) > 1.000001 * row.total_ms] == []
    assert all(row.exposed_ms <= row.ms + 1e-9 for row in plan.collectives)
    assert plan.coverage > 0.99
    assert "unknown-length" not in warning_codes(plan)


@pytest.mark.parametrize("target", ["h100-cublas", "v6e", "tpu7x"])
def test_a_loop_runs_as_often_as_it_was_written_to(target, tmp_path):
    plan = nnxprof.load(save_corpus_plan(f"{target}.fsdp", tmp_path), cache=False)
    blocks = plan.modules["Scanned/blocks"]

    assert {loop.iterations / plan.devices for loop in plan.loops} == {3}
    assert blocks.flops - blocks.recompute_flops == pytest.approx(blocks.model_flops, rel=0.05)


def test_a_collective_is_hidden_by_the_ops_that_xla_put_beside_it(tmp_path):
    rows = nnxprof.load(save_corpus_plan("v6e.fsdp", tmp_path), cache=False).collectives

    assert any(row.exposed_ms < row.ms / 2 for row in rows)
    assert any(row.exposed_ms == pytest.approx(row.ms) for row in rows)


def test_collectives_between_hosts_are_slower(tmp_path):
    def bus_rate(folder, places):
        save_corpus_plan("h100-cublas.tensor", tmp_path / folder, target="32xH100", places=places)
        rows = nnxprof.load(tmp_path / folder, cache=False).collectives
        return max(rows, key=lambda row: row.bytes).bus_bytes_per_s

    # These all-reduces have 8 MiB, too little to fill NVLink: XLA measured 148 GB/s, a third.
    assert bus_rate("near", [(0, n) for n in range(4)]) == pytest.approx(148e9, rel=0.05)
    assert 0.6 * 50e9 < bus_rate("far", [(n, 0) for n in range(4)]) < 0.8 * 50e9


@pytest.mark.parametrize(("mebibytes", "measured_s"), [(128, 738e-6), (1024, 5415e-6)])
def test_a_large_all_reduce_fills_most_of_nvlink(mebibytes, measured_s):
    """The times are from XLA's table for 4 H100s, which `benchmarks/time_model.py` reads."""
    group, size = [(0, n) for n in range(4)], mebibytes << 20

    seconds = LinkTimes(find_target("4xH100").links, group).seconds_in(group, "all-reduce", size)

    assert 0.6 * 450e9 < 1.5 * size / seconds < 0.8 * 450e9  # Each GPU sends it 1.5 times.
    assert seconds == pytest.approx(measured_s, rel=0.1)


def seconds_on(target, kind, size):
    found = find_target(target)
    group = [divmod(number, found.links.domain) for number in range(found.devices)]
    return LinkTimes(found.links, group).seconds_in(group, kind, size)


def test_a_small_sum_goes_over_a_tree_and_a_gather_round_a_ring():
    sums, gathers = (
        [seconds_on(f"{n}xH100", kind, 4096) for n in (64, 256, 1024)]
        for kind in ("all-reduce", "all-gather")
    )

    assert sums[2] - sums[1] == pytest.approx(sums[1] - sums[0], rel=0.01)
    assert sums[2] < 2 * sums[0]
    assert gathers[2] > 10 * gathers[0]


@pytest.mark.parametrize(("gpu", "switch_sums"), [("A100", False), ("L4", False), ("H100", True)])
def test_the_switches_sum_only_from_hopper_on(gpu, switch_sums):
    total, gather = (seconds_on(f"8x{gpu}", x, 1 << 30) for x in ("all-reduce", "all-gather"))

    assert (total < 1.9 * gather) == switch_sums


@pytest.mark.parametrize(
    ("target", "kind", "group", "gigabytes_per_s"),
    [
        ("16xH100", "all-reduce", [(h, n) for h in range(2) for n in range(8)], 400),
        ("16xH100", "all-to-all", [(h, n) for h in range(2) for n in range(8)], 50 * 15 / 8),
        ("v5e-16", "all-gather", [(0, y) for y in range(4)], 45),
        ("v5e-16", "all-gather", [(x, y) for x in range(4) for y in range(4)], 90),
        ("v5e-256", "all-gather", [(0, y) for y in range(16)], 90),  # A ring, used both ways.
        ("v5e-256", "all-gather", [(0, y) for y in range(0, 16, 4)], 90 / 4),
        ("v5e-256", "collective-permute", [(0, 15), (0, 0)], 45),
    ],
)
def test_a_group_has_the_bandwidth_of_the_links_between_its_devices(
    target, kind, group, gigabytes_per_s
):
    route = LinkTimes(find_target(target).links, group).route(kind, group)

    assert 0.7 < route.bytes_per_s / (gigabytes_per_s * 1e9) < 0.9  # Protocols take the rest.


@pytest.mark.parametrize("model", ["transformer", "fsdp", "conv", "experts", "decode", "flash"])
def test_an_h200s_programs_are_predicted_from_their_own_hlo(model, tmp_path):
    file = tmp_path / "host.xplane.pb"
    file.write_bytes(gzip.decompress((FIXTURES / f"h200/{model}.warm.xplane.pb.gz").read_bytes()))
    (score,) = scores(file)

    assert score.floor_ms <= score.measured_ms
    assert abs(score.error) < 0.11
    assert [
        x.path for x in nnxprof.load(file).modules.values() if (x.floor_ms or 0) > x.total_ms
    ] == []


@pytest.mark.parametrize(
    "name",
    [
        "amd-8gpu-conv",
        "amd-attention-backward",
        "amd-attention-op-by-op",
        "nvidia-2gpu",
        "tpu-v6e-offload",
    ],
)
def test_no_real_program_beats_its_floor(name, shared_traces):
    found = scores(shared_traces / name)

    assert found
    assert [each for each in found if each.floor_ms > each.measured_ms] == []


def test_a_floor_follows_the_selection_and_is_unknown_without_peak_rates():
    profile = nnxprof.load(FIXTURES / "h200/transformer.warm.xplane.pb.gz")
    phases = [
        profile.select(phase=x).floor_ms for x in ("forward", "backward", "optimizer", "other")
    ]

    assert profile.select(step=1).floor_ms == pytest.approx(profile.floor_ms / 3)
    assert sum(phases) == pytest.approx(profile.floor_ms)
    assert nnxprof.load(FIXTURES / "format-1").floor_ms is None
