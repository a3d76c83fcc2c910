"""Comparisons of built traces, whose true change and noise are known."""

import json
from functools import partial

import numpy as np
import pytest

import nnxprof
from nnxprof._cli import main
from support.traces import cpu_trace, gpu_trace, op, profile_of, save, tpu_trace

LAYERS = {"attn": 3, "mlp/up": 2, "mlp/down": 2, "norm": 0.5}
MODEL = {f"Net/b{n}/{layer}": ms for n in range(3) for layer, ms in LAYERS.items()}


def capture(
    changes=(),
    *,
    steps=8,
    seed=0,
    noise=0.02,
    speed=1,
    pause=0.1,
    work=(),
    trace=tpu_trace,
    **fields,
):
    """`changes` gives some scopes another time, or None to remove them. `work` scales FLOPs."""
    random, ops, now = np.random.default_rng(seed), [], 0
    times = {scope: ms for scope, ms in (MODEL | dict(changes)).items() if ms}
    for run, slowness in enumerate(np.broadcast_to(speed, steps)):
        for number, (scope, ms) in enumerate(times.items()):
            ms *= slowness * random.lognormal(0, noise)
            size = 1000 * dict(work).get(scope, 1)
            ops.append(op(f"add.{number}", scope, at=now, ms=ms, run=run, size=size, **fields))
            now += ms
        now += pause
    return trace(*ops)


on_cpu = partial(capture, trace=cpu_trace)


def diff(before, after):
    return nnxprof.diff(profile_of(before), profile_of(after))


def changed(comparison):
    return {path: row.verdict for path, row in comparison.modules.items() if row.verdict != "same"}


def codes(comparison):
    return [notice.code for notice in comparison.warnings]


def test_the_first_line_names_the_culprit_and_its_phase():
    backward = "transpose(jvp(Net))/b1/attn"

    comparison = diff(capture({backward: 9}, noise=0), capture({backward: 49}, noise=0))

    assert str(comparison).splitlines()[0] == (
        "Net/b1/attn is 4.3× slower (+40.0 ms a step), mostly backward"
    )
    assert changed(comparison) == {"Net": "slower", "Net/b1": "slower", "Net/b1/attn": "slower"}


def test_a_module_that_is_surely_slower_makes_its_parents_and_the_step_so():
    scattered = {scope: ms * (1.5, 1, 0.6)[n % 3] for n, (scope, ms) in enumerate(MODEL.items())}
    after = capture(scattered | {"Net/b1/mlp/up": 12}, work={"Net/b1/mlp/up": 4}, seed=1)

    comparison = diff(capture(), after)

    assert comparison.culprit == "Net/b1/mlp/up"
    assert (comparison.modules["Net"].verdict, comparison.step.verdict) == ("slower", "slower")


def test_children_that_changed_alike_leave_their_parent_the_culprit():
    after = capture({"Net/b1/mlp/up": 6.5, "Net/b1/mlp/down": 5.5}, seed=1)

    assert diff(capture(), after).culprit == "Net/b1/mlp"


def test_children_that_were_both_reworked_leave_their_parent_the_culprit():
    work = {"Net/b1/mlp/up": 2, "Net/b1/mlp/down": 2}
    after = capture({"Net/b1/mlp/up": 8, "Net/b1/mlp/down": 4}, work=work, seed=1)

    assert diff(capture(), after).culprit == "Net/b1/mlp"


def test_a_change_in_every_block_is_the_models():
    after = capture({f"Net/b{n}/attn": 9 for n in range(3)}, seed=1)

    assert diff(capture(), after).culprit == "Net"


def test_a_speed_up_has_no_culprit():
    comparison = diff(capture({"Net/b0/attn": 12}, noise=0), capture(noise=0))

    assert comparison.culprit is None
    assert comparison.summary == "Net/b0/attn is 4.0× faster (-9.00 ms a step)"


@pytest.mark.parametrize("speed", [2, 0.5])
def test_a_machine_that_was_slower_all_over_is_no_modules_fault(speed):
    comparison = diff(on_cpu(), on_cpu(speed=speed, seed=1))

    assert (changed(comparison), comparison.step.verdict) == ({}, "same")
    assert comparison.to_dict()["machine_ratio"] == pytest.approx(speed, rel=0.03)
    assert "all over" in comparison.summary


@pytest.mark.parametrize("speed", [2, 0.5])
def test_a_costlier_module_is_found_whatever_the_machine_did(speed):
    after = on_cpu({"Net/b2/attn": 6}, work={"Net/b2/attn": 2}, speed=speed, seed=1)

    comparison = diff(on_cpu(), after)

    assert changed(comparison)["Net/b2/attn"] == "slower"
    assert comparison.culprit == ("Net/b2/attn" if speed > 1 else None)  # Or the step got faster.
    assert comparison.modules["Net/b2/attn"].ratio == pytest.approx(2, rel=0.1)


def test_steps_that_vary_twofold_hide_nothing():
    speeds = np.random.default_rng(0).uniform(1, 2, (2, 8))
    after = capture({"Net/b0/mlp/up": 3}, speed=speeds[1], seed=1)

    assert diff(capture(speed=speeds[0]), after).culprit == "Net/b0/mlp/up"


def test_more_work_everywhere_is_not_the_machine():
    comparison = diff(capture(), capture(speed=2, work=dict.fromkeys(MODEL, 2), seed=1))

    assert (comparison.culprit, comparison.step.verdict) == ("Net", "slower")


def test_a_module_that_holds_most_of_the_time_is_not_the_machine():
    comparison = diff(capture({"Net/head": 500}), capture({"Net/head": 1000}, seed=1))

    assert comparison.culprit == "Net/head"


def test_a_module_that_stayed_the_same_is_not_slower_because_the_rest_got_faster():
    comparison = diff(on_cpu(), on_cpu({"Net/b0/attn": 6}, speed=0.5, seed=1))

    assert changed(comparison) == {}


@pytest.mark.parametrize(("steps", "noise"), [(3, 0.1), (10, 0.3)])
def test_identical_noisy_runs_are_seldom_flagged(steps, noise):
    profiles = [profile_of(capture(steps=steps, noise=noise, seed=seed)) for seed in range(21)]
    comparisons = map(nnxprof.diff, profiles, profiles[1:])

    assert sum(bool(changed(x)) or x.step.verdict != "same" for x in comparisons) <= 1


def test_one_slow_step_is_no_regression():
    after = capture(speed=[1, 1, 1, 30, 1, 1, 1, 1], seed=1)

    assert diff(capture(), after).step.verdict == "same"


def test_a_busy_machine_gets_a_warning():
    comparison = diff(capture(), capture(noise=1, seed=1))

    assert (changed(comparison), codes(comparison)) == ({}, ["busy-machine"])
    assert comparison.warnings[0].message.startswith("After: ")


def test_a_tenth_more_is_found_in_the_step_of_a_quiet_machine():
    assert diff(capture(), capture({"Net/b0/attn": 5.3}, seed=1)).step.verdict == "slower"


def test_a_longer_wait_for_the_host_is_no_modules_fault():
    comparison = diff(capture(noise=0), capture(noise=0, pause=22.7))

    assert comparison.culprit is None
    assert comparison.summary == (
        "The step is 2.0× slower (+22.6 ms a step): the device waits longer for the host"
    )


def test_modules_that_were_added_or_removed():
    comparison = diff(capture(noise=0), capture({"Net/b0/norm": None, "Net/extra": 9}, noise=0))
    added, removed = comparison.modules["Net/extra"], comparison.modules["Net/b0/norm"]

    assert comparison.summary == "Net/extra was added (+9.00 ms a step)"
    assert (added.verdict, added.before_ms, added.after_ms) == ("added", None, pytest.approx(9))
    assert (removed.verdict, removed.after_ms, removed.after_flops) == ("removed", None, None)


def test_a_renamed_module_is_no_culprit():
    comparison = diff(capture(), capture({"Net/b0/attn": None, "Net/b0/attention": 3}, seed=1))

    assert comparison.culprit is None
    assert changed(comparison) == {"Net/b0/attn": "removed", "Net/b0/attention": "added"}


def test_captures_may_differ_in_steps_and_programs():
    comparison = diff(capture(steps=4, noise=0), capture(steps=11, noise=0, program="other"))
    row = comparison.modules["Net/b0/attn"]

    assert (changed(comparison), codes(comparison)) == ({}, [])
    assert (row.before_ms, row.after_ms) == pytest.approx((3, 3))
    assert (row.before_flops, row.after_flops) == (1000, 1000)


def test_other_hardware_gets_a_warning():
    (notice,) = diff(capture(), capture(trace=gpu_trace)).warnings

    assert notice.code == "different-hardware"
    assert "H100" in notice.message


def test_too_few_steps_are_said_to_be_too_few():
    comparison = diff(capture(steps=2), capture({"Net/b0/attn": 30}))

    assert (changed(comparison), codes(comparison)) == ({}, ["too-few-steps"])
    assert comparison.summary.startswith("Too few steps")
    assert comparison.modules["Net/b0/attn"].after_ms == pytest.approx(30, rel=0.1)


def test_a_part_of_each_capture_can_be_compared():
    backward = {"transpose(jvp(Net))/b1/attn": 9}
    before, after = (profile_of(capture(backward | x)) for x in ({}, {"Net/b0/attn": 30}))

    assert nnxprof.diff(before, after).culprit == "Net/b0/attn"
    assert changed(nnxprof.diff(*(x.select(phase="backward") for x in (before, after)))) == {}


def test_any_two_real_traces_compare(shared_traces):
    profiles = [nnxprof.load(folder) for folder in shared_traces.iterdir() if folder.is_dir()]

    for before in profiles:
        assert changed(nnxprof.diff(before, before)) == {}
        for after in profiles:
            comparison = nnxprof.diff(before, after)
            assert json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["summary"]
            assert str(comparison).startswith(comparison.summary)


@pytest.fixture
def regression(tmp_path):
    """Two files, of which the second has a step that is 40% slower."""
    traces = {"before": capture(noise=0), "after": capture({"Net/b1/attn": 12}, noise=0)}
    return [save(trace, tmp_path / name) for name, trace in traces.items()]


@pytest.mark.parametrize(("limit", "expected"), [("0", 1), ("35%", 1), ("45", 0)])
def test_fail_above(nnxprof_command, regression, limit, expected):
    status, output, errors = nnxprof_command("diff", *regression, "--fail-above", limit)

    assert (status, "39.8% slower" in errors) == (expected, bool(expected))
    assert output.startswith("Net/b1/attn is 4.0× slower")


def test_only_a_slowdown_with_fail_above_fails(nnxprof_command, regression):
    assert nnxprof_command("diff", *regression)[0] == 0
    assert nnxprof_command("diff", *regression[::-1], "--fail-above", 0)[0] == 0


def test_fail_above_does_not_pass_what_it_cannot_judge(nnxprof_command, regression, tmp_path):
    short = save(capture(steps=1), tmp_path / "short")

    status, _, errors = nnxprof_command("diff", regression[0], short, "--fail-above", 10)

    assert (status, "Record more steps" in errors) == (2, True)


@pytest.mark.parametrize(
    "flags", [("--fail-above", x) for x in ("nan", "-5", "ten")] + [("--program", "x")]
)
def test_bad_flags_are_refused(nnxprof_command, regression, flags):
    status, output, errors = nnxprof_command("diff", *regression, *flags)

    assert (status, output, repr(flags[1]) in errors) == (2, "", True)


def test_one_logdir_given_twice_gets_a_warning(regression):
    assert codes(nnxprof.diff(regression[0], regression[0].parents[3])) == ["same-capture"]


def test_json(nnxprof_command, regression):
    data = json.loads(nnxprof_command("diff", *regression, "--format", "json")[1])
    (row,) = (row for row in data["modules"] if row["path"] == data["culprit"])

    assert data == nnxprof.diff(*regression).to_dict()
    assert (row["path"], row["verdict"]) == ("Net/b1/attn", "slower")
    assert (row["before_ms"], row["after_ms"], row["net_ms"]) == pytest.approx((3, 12, 9))


def test_markdown_leads_with_what_changed(nnxprof_command, regression):
    output = nnxprof_command("diff", *regression, "--format", "markdown")[1]
    top = output.partition("<details>")[0]

    assert top.startswith("**Net/b1/attn is 4.0× slower (+9.00 ms a step)**")
    assert "| `Net/b1/attn` | 3.00 | 12.0 | +9.00 | 4.0× slower |" in top
    assert ("b0" in top, "b0" in output) == (False, True)


def test_a_name_stays_text_in_the_terminal():
    name = "Net/<b>\x1b[31m"

    assert "\x1b" not in str(diff(capture({name: 1}), capture({name: 20})))


@pytest.mark.parametrize(
    ("trace", "work", "status"),
    [
        (tpu_trace, {}, 1),
        (gpu_trace, {}, 1),
        (cpu_trace, {"Net/b0/norm": 2}, 1),
        (cpu_trace, {}, 0),
    ],
)
def test_drift_excuses_only_the_same_programs_on_a_cpu(tmp_path, trace, work, status):
    save(capture(trace=trace), tmp_path / "a")
    save(capture(trace=trace, speed=3, work=work, seed=1), tmp_path / "b")

    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--fail-above", "10"]) == status


def test_the_headline_has_the_figures_of_its_row_despite_slow_steps():
    after = capture({"Net/b1/attn": 30}, speed=[1, 1, 1, 3, 1, 1, 1, 1], noise=0)

    comparison = diff(capture(noise=0), after)

    assert comparison.modules["Net/b1/attn"].after_ms == pytest.approx(37.5)
    assert comparison.summary.startswith("Net/b1/attn is 12× slower (+34.5 ms a step")


def test_a_verdict_that_the_means_hide_has_no_factor_and_shows_its_own_figure():
    before = on_cpu({"Net/b0/attn": 9}, work={"Net/b0/attn": 3}, noise=0)

    text = str(diff(before, on_cpu(speed=3.2, noise=0)))

    row = next(line for line in text.splitlines() if line.strip().startswith("attn"))
    assert row.split()[:7] == ["attn", "9.00", "9.60", "+0.600", "net", "faster", "-6.00"]


def test_what_was_not_judged_never_reads_same_and_exact_figures_lead():
    comparison = diff(capture(steps=2), capture(steps=2, work=dict.fromkeys(MODEL, 2)))

    data = comparison.to_dict()
    assert "same" not in str(comparison)
    assert "FLOPs 12.0k → 24.0k" in comparison.summary
    assert (data["judged"], data["step"]["judged"], data["step"]["verdict"]) == (
        False,
        False,
        "same",
    )
