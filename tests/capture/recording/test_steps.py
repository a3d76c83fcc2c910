"""`recording.step()`, `skip=` and `steps=`."""

import jax
import pytest

import nnxprof
from nnxprof.capture.internals.private_jax import is_profiling
from support.layers import Net, X, codes, forward_step, leaves


def loop(logdir, count, **options):
    step, net, states = forward_step(), Net(), []
    with nnxprof.trace(logdir, **options) as recording:
        for _ in range(count):
            states.append(is_profiling())
            step(net, X), step(net, X)
            recording.step()
    return recording, states


def test_a_step_is_what_comes_before_each_call_of_step(tmp_path):
    assert loop(tmp_path, 3)[0].profile.steps == 3


def test_only_the_chosen_steps_are_recorded_and_compilation_stays_out(tmp_path):
    recording, states = loop(tmp_path, 7, skip=2, steps=3)

    assert states == [False, False, True, True, True, False, False]
    profile = recording.profile
    assert (profile.steps, profile.compile_ms) == (3, 0)
    assert "ended-early" not in codes(profile)
    assert set(leaves(profile)) == {"Net/layers.0/fc", "Net/layers.1/fc"}


def test_a_loop_that_ends_early_keeps_its_steps_and_says_so(tmp_path, capsys):
    recording, _ = loop(tmp_path, 3, skip=1, steps=5)

    assert "after 2 of 5 steps" in capsys.readouterr().err
    assert recording.profile.steps == 2
    assert "ended-early" in codes(recording.profile)


def test_a_loop_that_ends_while_skipping_says_that_nothing_was_recorded(tmp_path, capsys):
    recording, _ = loop(tmp_path, 2, skip=3)

    assert "Nothing was recorded" in capsys.readouterr().err
    with pytest.raises(nnxprof.NnxprofError, match="after 2 of the 3 steps to skip"):
        _ = recording.profile


def test_a_start_that_fails_in_the_loop_does_not_stop_the_loop(tmp_path, capsys):
    with nnxprof.trace(tmp_path / "ours", skip=1) as recording, jax.profiler.trace(tmp_path):
        recording.step()

    assert "Nothing was recorded" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"skip": -1}, {"skip": 1.5}, {"steps": 0}, {"steps": "3"}])
def test_unusable_counts_are_refused(tmp_path, options):
    with pytest.raises(nnxprof.NnxprofError, match="whole number"):
        loop(tmp_path, 1, **options)


def test_step_inside_jit_is_refused(tmp_path):
    with nnxprof.trace(tmp_path) as recording, pytest.raises(nnxprof.NnxprofError, match="loop"):
        jax.jit(recording.step)()
