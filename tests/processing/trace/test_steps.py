import jax
import jax.numpy as jnp
import pytest

import nnxprof
from support.traces import (
    call,
    cpu_trace,
    gpu_trace,
    host_event,
    op,
    profile_of,
    step,
    tpu_trace,
    warning_codes,
)

every_backend = pytest.mark.parametrize("trace", [cpu_trace, gpu_trace, tpu_trace])


def step_ms(profile):
    return [round(ms, 6) for ms in profile.to_dict()["step_ms"]]


@every_backend
def test_a_step_has_the_work_that_it_launched_however_late_that_runs(trace):
    host = [*step(0, 0, 1), *call("step", 0.1), *step(1, 1, 1), *call("step", 1.1)]
    host += call("step", 1.5)
    launches = [0.15, 1.15, 1.55]
    ops = [op("add.1", "A", at=10 * (n + 1), ms=n + 1, run=n, launch=launches[n]) for n in range(3)]

    assert step_ms(profile_of(trace(*ops, host=host))) == [1, 5]


@every_backend
def test_work_queued_before_the_trace_began_is_in_no_step(trace):
    host = [*step(0, 0, 20), *call("step", 0.1)]
    ops = [op("add.1", "A", at=1, ms=5), op("add.1", "A", at=6, ms=3, run=1, launch=0.15)]
    profile = profile_of(trace(*ops, host=host))

    assert (step_ms(profile), profile.busy_ms) == ([3], 8)
    assert warning_codes(profile) == ["work-outside-steps"]


@every_backend
def test_without_marks_a_step_is_a_run_of_the_heaviest_program(trace):
    train = [op("add.1", "A", at=10 * n, ms=5, run=n) for n in range(2)]
    evals = [op("add.2", "A", at=16 + n, ms=1, run=2 + n, program="eval") for n in range(3)]
    profile = profile_of(trace(*train, *evals))

    assert (profile.steps, step_ms(profile)) == (2, [5, 8])
    assert profile.programs == ["jit_step", "jit_eval"]
    apart = profile.select(program="eval")
    assert (apart.steps, apart.busy_ms, apart.wall_ms) == (3, 3, 3)


def test_a_step_inside_a_step_and_one_with_no_work_do_not_count():
    host = [*step(0, 0, 5), *step(0, 0.05, 1), *call("step", 0.1), *step(1, 5, 1)]

    assert profile_of(cpu_trace(op("add.1", "A", at=1), host=host)).steps == 1


def test_compile_time_runs_from_the_call_and_belongs_to_no_module():
    host = [*call("step", 0, ms=50), host_event("backend_compile_and_load", 10, 30)]
    profile = profile_of(cpu_trace(op("add.1", "A", at=50), host=host))

    assert (profile.compile_ms, profile.busy_ms) == (40, 1)


def test_real_steps_keep_their_work_though_the_host_runs_far_ahead(tmp_path):
    @jax.jit
    def square(x):
        with jax.named_scope("square"):
            return x @ x

    x = square(jnp.zeros((400, 400))).block_until_ready()
    with jax.profiler.trace(tmp_path):
        for number, calls in enumerate([1, 3, 2]):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                for _ in range(calls):
                    x = square(x)
        x.block_until_ready()

    profile = nnxprof.load(tmp_path)
    flops = [profile.select(step=n).modules["square"].flops for n in range(profile.steps)]
    assert flops == [calls * 2 * 400**3 for calls in (1, 3, 2)]
    assert profile.compile_ms == 0
