"""An exception is planted in our functions that a user's step runs, one at a time."""

import random
import sys

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import nnxprof
from nnxprof import capture
from nnxprof.capture.internals.hooks import take_failures
from nnxprof.capture.recording.window import StepCounter
from nnxprof.capture.scopes import naming_everywhere
from support.layers import Net, X, loss

# The shield itself, and the few lines that lead to it.
SHIELD = ("hooks.py",)
ENTRIES = (
    "_TracingCache.__call__",
    "_NoTracing.value",
    "_Replacing.__getattr__",
    "after_fast_call",
)


def job():
    """A warm function, and a step that uses it and every kind of hook."""
    net = Net(nnx.remat(lambda layer, x: layer(x)))
    optimizer = nnx.Optimizer(net, optax.sgd(0.1), wrt=nnx.Param)
    norm, dropout = linen.LayerNorm(use_bias=False, use_scale=False), eqx.nn.Dropout(inference=True)
    warm = jax.jit(lambda x: dropout(norm.apply({}, x)) + X)
    warm.trace(X)

    @nnx.jit
    def train(net, optimizer, x):
        with jax.named_scope("loss"):
            optimizer.update(net, nnx.grad(loss)(net, warm(x)))

    def step():
        train.lower(net, optimizer, X)
        return float(jax.block_until_ready(twice(twice(np.float32(1)))))

    twice = jax.jit(lambda x: x * 2)
    return step


def is_ours(frame):
    code = frame.f_code
    is_shield = code.co_filename.endswith(SHIELD) or code.co_qualname.endswith(ENTRIES)
    return code.co_filename.startswith(capture.FOLDER) and not is_shield


def run(on_call):
    def tracer(frame, event, _):
        if is_ours(frame):
            on_call((frame.f_code.co_filename, frame.f_code.co_qualname), is_ours(frame.f_back))

    step = job()
    with naming_everywhere() as registry, StepCounter(registry, 1, 1, int, int).counting():
        sys.settrace(tracer)
        try:
            return step()
        finally:
            sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_no_exception_of_ours_reaches_the_step():
    outermost, inner = set(), set()
    run(lambda function, is_inner: (inner if is_inner else outermost).add(function))
    assert take_failures() == []

    def failing(chosen):
        def fail(function, _):
            if function == chosen:
                raise RuntimeError("PRIVATE")

        return fail

    reached = []
    # An inner function's exception passes through an outermost one, so a sample of those will do.
    for function in [*sorted(outermost), *random.Random(0).sample(sorted(inner), 10)]:
        try:
            assert run(failing(function)) == 4
        except RuntimeError:
            reached.append(function)

    failures = take_failures()
    assert (len(outermost) > 20, reached) == (True, [])
    assert len(failures) > 20
    assert not any("PRIVATE" in failure.message for failure in failures)


def test_the_users_own_exception_passes_unchanged_and_its_code_runs_once():
    calls = []

    class Failing(nnx.Module):
        def __call__(self, x):
            calls.append(error)
            raise error

    error = ValueError("mine")
    with nnxprof.scopes(), pytest.raises(ValueError, match="mine") as raised:
        jax.jit(lambda x: Failing()(x))(X)

    assert (raised.value, calls, take_failures()) == (error, [error], [])
