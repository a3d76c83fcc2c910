"""A plan is a capture. These need no compiler."""

import gzip
import json
import re
import sys

import pytest

import nnxprof
from nnxprof._cli import main
from support.folders import FIXTURES, ROOT
from support.plans import save_corpus_plan

DEMO = ROOT / "demo_logs" / "plan"


@pytest.mark.parametrize(
    "command",
    [
        *(f"report --format {x}" for x in "text csv markdown perfetto pprof speedscope".split()),  # noqa: SIM905
        *(
            f"report {view} --format {x}"
            for view in ("--ops", "--memory", "--collectives")
            for x in ("text", "csv")
        ),
        "ir",
        *(f"graph --format {x}" for x in ("dot", "mermaid", "json")),
    ],
)
def test_every_output_says_that_it_is_predicted(command, tmp_path):
    name, *flags = command.split()

    assert main([name, str(DEMO), *flags, "--output", str(tmp_path / "out")]) == 0

    data = (tmp_path / "out").read_bytes()
    assert b"predicted" in (gzip.decompress(data) if "pprof" in flags else data).lower()


def test_the_json_of_a_plan_and_of_a_run_tell_which_they_are():
    plan, run = nnxprof.load(DEMO), nnxprof.load(FIXTURES / "format-1")
    keys = ("predicted", "target", "fits", "headroom_bytes", "floor_ms")

    assert [plan.to_dict()[key] for key in keys] == [
        True,
        "8 × H100",
        True,
        plan.headroom_bytes,
        plan.floor_ms,
    ]
    assert [run.to_dict()[key] for key in keys] == [False, None, None, None, None]
    assert (run.predicted, run.fits, run.headroom_bytes) == (False, None, None)


def test_a_plan_is_the_same_from_the_cache_and_after_saving(tmp_path):
    fresh = nnxprof.load(DEMO, cache=False)
    first, second = fresh.save(tmp_path), fresh.select(phase="forward").save(tmp_path)

    assert first != second
    for folder in (first, second, second):
        assert json.dumps(nnxprof.load(folder).to_dict()) == json.dumps(fresh.to_dict())


def test_two_plans_compare_with_no_talk_of_noise(tmp_path):
    near = save_corpus_plan("h100-cublas.tensor", tmp_path / "near")
    apart = {"target": "32xH100", "places": [(n, 0) for n in range(4)], "usable_bytes": 1}
    far = save_corpus_plan("h100-cublas.tensor", tmp_path / "far", **apart)

    comparison = nnxprof.diff(near, far)

    assert comparison.summary.startswith("Predicted: it needs the same memory, and no longer fits")
    assert (comparison.step.verdict, comparison.culprit) == ("slower", "Transformer/blocks.0")
    assert comparison.step.net_ms == pytest.approx(
        nnxprof.load(far).wall_ms - nnxprof.load(near).wall_ms
    )
    assert comparison.modules["Transformer/head"].verdict == "same"
    assert "noise" not in str(comparison)
    assert comparison.warnings == []
    assert main(["diff", str(near), str(far), "--fail-above", "5"]) == 1


@pytest.mark.parametrize(("order", "slower"), [(1, "slower"), (-1, "faster")])
def test_a_plan_against_a_run_shows_where_the_run_falls_short(order, slower, tmp_path):
    plan = save_corpus_plan("h100-cublas.conv", tmp_path, target="1xH200")
    run = FIXTURES / "h200/conv.warm.xplane.pb.gz"

    comparison = nnxprof.diff(*[plan, run][::order])

    assert "slower than the plan (+" in comparison.summary
    assert "the device waits for the host" in comparison.summary  # For half of this recording.
    # The first convolution ran slower than planned, and its stage as a whole within 6%.
    assert comparison.modules["ConvNet/stages.0/conv"].verdict == slower
    assert comparison.modules["ConvNet/stages.0"].ratio == pytest.approx(1, abs=0.06)
    assert re.search(r"\| idle (0 ms → 3.81 ms|3.81 ms → 0 ms)$", str(comparison), re.MULTILINE)


def test_a_run_falls_short_of_a_faster_gpus_plan_in_every_stage(tmp_path):
    plan = save_corpus_plan("h100-cublas.conv", tmp_path, target="1xB200")

    modules = nnxprof.diff(plan, FIXTURES / "h200/conv.warm.xplane.pb.gz").modules

    assert [modules[f"ConvNet/stages.{n}"].verdict for n in range(3)] == ["slower"] * 3


@pytest.mark.parametrize("changes", [{"places": []}, {"places": [(0, 0)]}, {"target": "8xZ900"}])
def test_a_damaged_plan_is_refused_with_one_message(changes, tmp_path):
    save_corpus_plan("h100-cublas.tensor", tmp_path, **changes)

    with pytest.raises(nnxprof.NnxprofError, match=r"damaged|no hardware called"):
        nnxprof.load(tmp_path)


def test_largest_takes_multiples_and_knows_when_nothing_fits(tmp_path):
    needed = (
        nnxprof.load(save_corpus_plan("h100-cublas.decode", tmp_path / "0")).memory().total_bytes
    )

    def plans(room):
        def plan_of(n):
            usable = needed + 1000 * (room - n)
            return nnxprof.load(
                save_corpus_plan(
                    "h100-cublas.decode", tmp_path / f"{room}-{n}", usable_bytes=usable
                )
            )

        return plan_of

    assert nnxprof.largest(plans(100), multiple_of=8) == 96
    assert nnxprof.largest(plans(7), multiple_of=8) is None


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: nnxprof.largest(lambda n: n), "a function from a number to a plan"),
        (lambda: nnxprof.largest(nnxprof.load(DEMO)), "a function from a number to a plan"),
        (lambda: nnxprof.largest(lambda n: nnxprof.load(DEMO)), "depend on n"),
        (lambda: nnxprof.largest(print, multiple_of=0), "a whole number from 1"),
        (lambda: nnxprof.plan(abs, 1.0, on="8xH100"), r"nnxprof\[plan-gpu\]"),
        (lambda: nnxprof.devices("v6e-16"), r"nnxprof\[plan-tpu\]"),
    ],
)
def test_a_bad_request_says_what_to_do(call, said):
    with pytest.raises(nnxprof.NnxprofError, match=said):
        call()


def test_planning_off_linux_says_where_it_works(monkeypatch):
    devices = nnxprof.devices
    monkeypatch.setattr(sys, "platform", "darwin")

    with pytest.raises(nnxprof.NnxprofError, match="only for Linux"):
        devices("H100")
