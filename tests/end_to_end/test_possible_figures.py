"""Every real recording, the corpus and some plans, under every filter: each figure is possible,
and has one value in every output.
"""

import functools
import json
import re
import statistics

import pytest

import nnxprof
from nnxprof.processing.base.units import duration, percent
from nnxprof.processing.profile.ops import op_stats, op_totals, whole_ops
from nnxprof.processing.profile.summary import total_floor_ms
from nnxprof.report.dashboard.views import answer
from nnxprof.report.terminal.profile import module_cells
from support import compilers, corpus, h200, simulation, unusual_plans
from support.folders import FIXTURES, ROOT
from support.plans import save_corpus_plan
from support.traces import save

SHARED = """amd-8gpu-conv amd-attention-backward amd-attention-op-by-op cpu-jax0.4.38-linen
    nvidia-2gpu tpu-v6e-offload""".split()  # noqa: SIM905
OURS = [
    *sorted(FIXTURES.glob("h200/*")),
    *sorted(x for x in ROOT.glob("demo_logs/*") if x.is_dir()),
]
PLANS = [f"plan of {name}" for name in corpus.NAMES]
WAITS = ("nnx-traversal", "input-pipeline", "blocking-read", "dispatch", "recompilation")
ROUNDING = 1 + 1e-6


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    compilers.require("gpu")
    folder = tmp_path_factory.mktemp("unusual")
    compilers.run(unusual_plans.__file__, folder)
    return lambda name: nnxprof.load(folder / name)


@pytest.fixture(
    scope="module",
    params=[*OURS, *SHARED, *corpus.NAMES, *PLANS, *unusual_plans.NAMES],
    ids=lambda x: str(x)[-30:],
)
def whole(request, tmp_path_factory):
    if request.param in SHARED:
        return nnxprof.load(request.getfixturevalue("shared_traces") / request.param)
    if request.param in unusual_plans.NAMES:
        return request.getfixturevalue("unusual")(request.param)
    if request.param in OURS:
        return nnxprof.load(request.param)
    folder = tmp_path_factory.mktemp("corpus")
    if request.param in PLANS:
        save_corpus_plan(request.param.removeprefix("plan of "), folder)
    else:
        save(simulation.trace_of(corpus.read(request.param)), folder)
    return nnxprof.load(folder)


@functools.cache
def filters(whole):
    """Each filter alone, and the last step under each of the others."""
    phases = {phase for row in whole.modules.values() for phase in row.phases}
    alone = [{}, {"host": 0}, {"device": whole.devices - 1}]
    alone += [{"phase": x} for x in sorted(phases)] + [{"program": x} for x in whole.programs[:4]]
    steps = [{"step": 0}, *({**each, "step": -1} for each in alone)]
    chosen = [(each, whole.select(**each)) for each in [*alone, *steps]]
    return [(each, profile) for each, profile in chosen if profile.step]


def check_possible(profile):
    chip = profile._data.devices[0].chip
    for row in profile.modules.values():
        of_bandwidth = row.bandwidth_utilization or 0
        assert (row.floor_ms or 0) <= row.total_ms * ROUNDING, row.path
        assert max(row.utilization or 0, row.model_utilization or 0) <= 1, row.path
        assert of_bandwidth <= 1, row.path
        if row.floor_ms:
            assert of_bandwidth <= row.floor_ms / row.total_ms * ROUNDING, row.path
            fastest = chip.cache_bytes_per_s or chip.bytes_per_s
            assert (row.bytes_per_s or 0) <= fastest * ROUNDING, row.path
    assert max(profile.mfu or 0, profile.hfu or 0, profile.mbu or 0) <= 1
    assert (profile.floor_ms or 0) <= profile.wall_ms * ROUNDING
    in_steps = profile._selected.in_steps
    assert in_steps.per_step(total_floor_ms(in_steps) or 0) <= profile.step.wall_ms * ROUNDING
    assert profile.step.idle_ms >= 0


def test_no_module_beats_its_floor_or_a_peak_rate(whole):
    for _, profile in filters(whole):
        check_possible(profile)


def test_no_op_beats_its_floor_and_each_has_one_phase(whole):
    data, totals = whole._data, op_totals(whole._selected)
    floors, phases = {}, {}
    for op, floor in zip(data.shares.op.tolist(), data.shares.floor_ms.tolist(), strict=True):
        floors[op] = floors.get(op, 0) + floor
    for share in op_stats(whole._selected):
        phases.setdefault((share.program, share.name), set()).add(share.whole.phase)

    for op, floor in floors.items():
        ran = totals.get((data.ops[op].program, data.ops[op].name))
        assert not ran or floor * ran.executions <= ran.ms * ROUNDING, data.ops[op].name
    assert {len(each) for each in phases.values()} == {1}


def test_the_parts_sum_to_the_step_and_start_from_its_mfu(whole):
    for chosen, profile in filters(whole):
        step = profile.step
        if step.parts is None:
            assert profile.mfu is None
            continue
        assert sum(filter(None, step.parts.values())) == pytest.approx(step.wall_ms), chosen
        assert min(filter(None, step.parts.values()), default=0) > -1e-6, chosen
        if profile.mfu is not None and step.parts["extra_flops"] is not None:
            assert step.parts["ideal"] / step.wall_ms == pytest.approx(profile.mfu), chosen


def test_the_floor_holds_the_ideal_and_the_matmuls_traffic(whole):
    if whole.floor_ms and whole.step.parts:
        parts, floor_ms = (
            whole.step.parts,
            whole._selected.in_steps.per_step(total_floor_ms(whole._selected.in_steps)),
        )
        least = sum(parts[x] or 0 for x in ("ideal", "extra_flops", "matmul_traffic"))
        assert least <= floor_ms * ROUNDING
        assert (whole.mbu or 0) * whole.step.wall_ms <= floor_ms * ROUNDING


def test_the_tables_part_of_the_peak_is_the_floors_part_of_the_time(whole):
    rows = [row for row in whole.modules.values() if row.floor_ms]
    titles, cells, _ = module_cells(rows, [row.path for row in rows], whole._selected)

    shown = [line[titles.index("of peak")] for line in cells]
    assert shown == [percent(row.floor_ms / row.total_ms) for row in rows]


def test_a_step_has_one_length_in_every_output(whole):
    for chosen, profile in filters(whole):
        step, query = profile.step, {key: str(value) for key, value in chosen.items()}
        tab = json.loads(answer("modules", whole._capture, query))
        diff = nnxprof.diff(profile, profile).to_dict()

        assert tab["step"] == profile.to_dict()["step"] == vars(step)
        assert (diff["step"]["before_ms"], diff["idle"]["after_ms"]) == (step.wall_ms, step.idle_ms)
        assert sum(row["self_ms"] for row in tab["rows"]) == pytest.approx(step.busy_ms)
        if "program" in chosen or len(whole.programs) == 1:
            heading = str(profile).partition("\n")[0]
            assert re.search(f"step (≈ )?{duration(step.wall_ms)}", heading) or not step.busy_ms
            assert (
                f"idle {duration(step.idle_ms)}" in heading or "phase" in chosen or whole.predicted
            )


def test_single_steps_average_to_the_whole(whole):
    for chosen, profile in filters(whole):
        if "step" not in chosen:
            steps = [profile.select(step=step) for step in profile._selected.steps.tolist()]
            for figure in ("wall_ms", "busy_ms", "idle_ms"):
                figures = [getattr(each.step, figure) for each in steps]
                mean = statistics.fmean(figures, [each.devices for each in steps])
                assert mean == pytest.approx(getattr(profile.step, figure))


def test_no_finding_claims_more_than_there_is(whole):
    for chosen, profile in filters(whole):
        if not {"step", "phase"} & set(chosen):
            waits = [x.at_stake_ms for x in profile.findings if x.code in WAITS]
            assert sum(waits) <= profile.step.idle_ms * ROUNDING
            for finding in profile.findings if profile.hosts == 1 else ():
                said = re.search(r"is idle for (.+?) a step", finding.message)
                assert not said or said[1] == duration(profile.step.idle_ms)
            assert sum(x.at_stake_ms for x in profile.findings) <= profile.step.wall_ms


def test_the_h200_transformers_step_includes_its_wait():
    """Its marks start at 10.21, 17.31 and 25.87 ms, and the last ends at 36.18."""
    profile = nnxprof.load(FIXTURES / "h200/transformer.warm.xplane.pb.gz")

    steps = [profile.select(step=step).step.wall_ms for step in range(3)]

    assert steps == pytest.approx([7.10, 8.56, 10.31], abs=0.01)
    assert profile.step.busy_ms == pytest.approx(2.86, abs=0.01)


@pytest.mark.parametrize(
    ("name", "peak_tflops"),
    [
        ("highest on A100", 19.5),
        ("plain-float32 on H100", 67),
        ("complex64 on H100", 67 / 4),  # It makes four real products for each complex one.
        ("float64 on A100", 19.5),
        ("float64 on H100", 67),
        ("float64 on B200", 37),
        ("float64 on RTX4090", 1.29),
        ("float64 on L4", 0.47),
        ("high on A100", 156),
        ("highest-bfloat16 on A100", 312),
        ("one-pass on A100", 312),
        ("six-passes on A100", 312 / 6),
        ("three-tf32 on A100", 156 / 3),
    ],
)
def test_a_matmul_is_held_to_the_makers_rate_for_its_precision(unusual, name, peak_tflops):
    plan, flops = unusual(name), 2 * unusual_plans.SIDE**3

    assert flops / plan.step.parts["ideal"] / 1e9 == pytest.approx(peak_tflops, rel=0.01)
    assert 0.4 < flops / plan.wall_ms / 1e9 / peak_tflops < 1
    is_wide = not re.search("complex|bfloat16|one-pass|six-passes", name)
    assert [x.code for x in plan.findings] == ["float32-compute"] * is_wide


def test_a_convolution_of_the_highest_precision_misses_the_tensor_cores(unusual):
    row = unusual("highest-convolution").modules["[outside modules]"]

    assert row.flops / row.floor_ms / 1e9 == pytest.approx(67, rel=0.01)


@pytest.mark.parametrize(
    ("name", "batch"), [("decode-1", 1), ("decode-32", 32), ("decode-casts", 16)]
)
def test_planned_decoding_is_bound_by_its_matmuls_traffic(unusual, name, batch):
    """The matmuls read the weights, and the keys and values of three layers."""
    plan, caches = unusual(name), 3 * 2 * batch * 256 * 4096 * 2
    params, parts = plan.modules["Decoder"].params, plan.step.parts
    # JAX 0.10.2 casts some float32 weights in kernels of their own, and their matmuls read half.
    least, most = (params * size + caches for size in (2, 4 if "casts" in name else 2))

    assert 0.95 * least < (parts["ideal"] + parts["matmul_traffic"]) * 3.352e9 < 1.05 * most
    assert plan.mbu == pytest.approx(plan.floor_ms / plan.wall_ms, rel=0.05)
    assert f"MBU ≈ {plan.mbu:.0%}" in str(plan)
    assert "MFU" not in str(plan)
    assert plan.scalars()["step/mbu"] == plan.to_dict()["mbu"] == plan.mbu


def test_a_cache_that_is_updated_inside_a_kernel_is_still_read_whole(unusual):
    rows = unusual("decode-scan").modules

    # Each of 8 layers reads its 1 GiB for two products and for its new cache, and writes that.
    # The scan also fills its result with zeros first.
    moved = sum(row.bytes_moved for path, row in rows.items() if "/" not in path)
    assert moved == pytest.approx(8 * 5 * 2**30, rel=0.02)


def test_the_default_precision_and_high_are_both_tf32_on_a_gpu(unusual):
    assert unusual("high on H100").wall_ms == pytest.approx(unusual("float32 on H100").wall_ms)


def test_dense_experts_have_none_of_their_modules_other_work_at_stake(unusual):
    plan = unusual("experts")
    (finding,) = (x for x in plan.findings if x.code == "extra-flops")

    assert 1 < finding.at_stake_ms / plan.step.parts["extra_flops"] < 2


def test_a_step_that_computes_keeps_its_mfu_in_the_heading(unusual):
    assert "MFU ≈" in str(unusual("plain")).partition("\n")[0]


@pytest.mark.parametrize("name", ["gated", "gated-scan"])
def test_a_merged_matmuls_time_goes_to_the_layers_whose_weights_it_reads(unusual, name):
    rows = unusual(name).modules
    weights_ms = (4 if "scan" in name else 1) * unusual_plans.SIDE * 3584 * 2 / 3.352e9

    assert min(rows["gate"].total_ms, rows["up"].total_ms) > weights_ms
    assert rows["norm"].total_ms < weights_ms / 2


def test_the_h200s_first_norm_is_not_charged_for_joining_the_attentions_weights():
    rows = h200.recorded("transformer.warm").modules
    first, second = (rows[f"Transformer/blocks.0/norm{n}"].bytes_moved for n in (1, 2))

    assert first == pytest.approx(second, rel=0.25)


def test_matmuls_that_xla_removed_are_no_part_of_the_mfu(unusual):
    plan = unusual("repeated")

    assert plan.modules["[outside modules]"].model_flops == pytest.approx(2**39, rel=0.001)
    assert plan.mfu == pytest.approx(plan.hfu)


def test_the_h200s_dense_experts_are_no_part_of_the_ideal():
    """The recording lacks the model's FLOPs. Its six dense matmuls have 8 × 2^34 FLOPs each."""
    step = h200.recorded("experts.warm").step

    assert step.parts["extra_flops"] == pytest.approx(6 * 7 * 2**34 / 989e9, rel=0.01)
    assert step.parts["ideal"] / step.wall_ms == pytest.approx(0.10, abs=0.01)


def test_the_h200s_decoding_waits_for_its_launches():
    profile = h200.recorded("decode.warm")
    first, *_ = profile.findings

    assert first.code == "dispatch"
    assert first.at_stake_ms == pytest.approx(profile.step.idle_ms, rel=0.05)


def test_the_pooling_finding_holds_the_gradients_kernels_against_their_own_floor():
    profile = h200.recorded("conv.warm")
    (message,) = (x.message for x in profile.findings if "max pooling" in x.message)
    names = ("input_scatter_fusion", "loop_reduce_window_fusion")
    ops = [x for x in whole_ops(profile._selected, "ConvNet") if x.name.startswith(names)]
    ms, floor_ms = (sum(getattr(op, name) for op in ops) / 3 for name in ("ms", "floor_ms"))

    assert len(ops) == 6  # A scatter and a second pooling in each layer.
    assert f"takes {duration(ms)} a step against a floor of {duration(floor_ms)}" in message
