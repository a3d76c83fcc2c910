"""What the timeline says about the time in which a device does nothing."""

import json
import time

import jax
import pytest
from flax import nnx

import nnxprof
from nnxprof.report.dashboard.views import answer
from support.layers import Net, X
from support.traces import op, profile_of, tpu_trace


def view(profile, name="timeline", **query):
    return json.loads(answer(name, profile._capture, query))


def texts(timeline, kind):
    return {label["text"] for label in timeline["labels"] if label["kind"] == kind}


def read_batch():
    time.sleep(0.005)


@pytest.mark.parametrize("python_tracer", [0, 1])
def test_a_gap_is_explained_and_steps_have_the_users_numbers(tmp_path, python_tracer):
    options, model, predict = jax.profiler.ProfileOptions(), Net(), nnx.jit(lambda m, x: m(x))
    options.python_tracer_level = python_tracer
    with nnxprof.scopes():
        predict(model, X)
    with nnxprof.trace(tmp_path, profiler_options=options) as recording:
        for number in range(1000, 1003):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                with jax.profiler.TraceAnnotation("load batch"):
                    read_batch()
                predict(model, X).block_until_ready()

    timeline = view(recording.profile)

    host = texts(timeline, "host")
    assert "load batch" in host
    assert any("read_batch" in text for text in host) == bool(python_tracer)
    assert not [text for text in host if "::" in text]
    assert {"step 1000", "step 1002"} < texts(timeline, "step")
    modules = view(recording.profile, "modules")
    assert modules["step_names"] == ["Step 1000", "Step 1001", "Step 1002"]
    start, end = modules["step_window_ms"]
    assert end - start > 5  # It opens on the wait too.


def marks_around(recording, number, work):
    with jax.profiler.StepTraceAnnotation("train", step_num=number):
        work()
        recording.step()


def marks_inside(recording, number, work):
    with jax.profiler.StepTraceAnnotation("train", step_num=number):
        work()
    recording.step()


def marks_alone(recording, number, work):
    with jax.profiler.StepTraceAnnotation("step", step_num=number):
        if number != 502:
            work()


@pytest.mark.parametrize(
    ("loop", "options", "marked", "with_work"),
    [
        (marks_alone, {}, [500, 501, 502, 503, 504], [500, 501, 503, 504]),
        (marks_inside, {}, [500, 501, 502, 503, 504], [500, 501, 502, 503, 504]),
        (marks_inside, {"skip": 1, "steps": 3}, [501, 502, 503], [501, 502, 503]),
        (marks_around, {"skip": 1, "steps": 3}, [501, 502, 503], [501, 502, 503]),
    ],
)
def test_every_track_has_the_users_numbers(tmp_path, loop, options, marked, with_work):
    model, predict = Net(), nnx.jit(lambda m, x: m(x))
    with nnxprof.trace(tmp_path, **options) as recording:
        for number in range(500, 505):
            loop(recording, number, lambda: predict(model, X).block_until_ready())

    timeline = view(recording.profile)

    numbers = {
        track["name"]: [timeline["labels"][x]["text"] for x in track["lanes"][0]["label"]]
        for track in timeline["tracks"]
    }
    assert numbers["Steps"] == [f"step {number}" for number in with_work]
    assert [x for x in numbers["Host"] if x.startswith("step")] == [f"step {x}" for x in marked]


def test_a_programs_calls_are_named_by_their_steps_or_else_as_calls(tmp_path):
    ops = [op("add.1", "Net", at=20 * n, ms=9, program="train", run=n) for n in range(3)]
    ops += [op("add.1", "Net", at=30 + n, program="log", run=n) for n in range(2)]
    ops += [op("add.1", "Net", at=50, program="evaluate")]
    profile = profile_of(tpu_trace(*ops), folder=tmp_path)

    assert view(profile, "modules", program="evaluate")["step_names"] == ["Step 2"]
    assert view(profile, "modules", program="log")["step_names"] == ["Call 0", "Call 1"]


def test_time_before_a_devices_first_op_is_idle(tmp_path):
    late = op("add.1", "Net", at=7, ms=3, device=1)
    timeline = view(profile_of(tpu_trace(op("add.1", "Net", at=0, ms=10), late), folder=tmp_path))

    [idle] = next(track["lanes"] for track in timeline["tracks"] if track["name"] == "Idle")

    assert (idle["start_ms"], idle["end_ms"]) == ([0], [7])


def test_set_up_is_in_no_step_of_a_real_tpu_trace(shared_traces):
    profile = nnxprof.load(shared_traces / "tpu-v6e-offload")

    first, second = (profile.select(step=n).wall_ms for n in range(2))

    assert first == pytest.approx(second, rel=0.25)
    assert view(profile, "modules")["step"]["wall_ms"] == pytest.approx(784, abs=1)
