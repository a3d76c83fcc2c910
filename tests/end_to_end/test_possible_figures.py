"""Every real recording, the corpus and some plans, under every filter: each figure is possible,
and has one value in every output.
"""

import functools
import json
import re
import statistics

import pytest

import nnxprof
from nnxprof.processing.base.units import duration
from nnxprof.processing.profile.ops import op_stats, op_totals
from nnxprof.report.dashboard.views import answer
from support import corpus, simulation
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


@pytest.fixture(
    scope="module", params=[*OURS, *SHARED, *corpus.NAMES, *PLANS], ids=lambda x: str(x)[-30:]
)
def whole(request, tmp_path_factory):
    if request.param in SHARED:
        return nnxprof.load(request.getfixturevalue("shared_traces") / request.param)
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
    device = profile._data.devices[0]
    cache_speedup = (device.cache_bytes_per_s or 0) / (device.peak_bytes_per_s or 1)
    for row in profile.modules.values():
        assert (row.floor_ms or 0) <= row.total_ms * ROUNDING, row.path
        assert max(row.utilization or 0, row.model_utilization or 0) <= 1, row.path
        assert (row.bandwidth_utilization or 0) <= max(cache_speedup, 1), row.path
    assert max(profile.mfu or 0, profile.hfu or 0) <= 1
    assert (profile.floor_ms or 0) <= profile.wall_ms * ROUNDING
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
            assert all(x.at_stake_ms <= profile.step.wall_ms for x in profile.findings)


def test_the_h200_transformers_step_includes_its_wait():
    """Its marks start at 10.21, 17.31 and 25.87 ms, and the last ends at 36.18."""
    profile = nnxprof.load(FIXTURES / "h200/transformer.warm.xplane.pb.gz")

    steps = [profile.select(step=step).step.wall_ms for step in range(3)]

    assert steps == pytest.approx([7.10, 8.56, 10.31], abs=0.01)
    assert profile.step.busy_ms == pytest.approx(2.86, abs=0.01)
