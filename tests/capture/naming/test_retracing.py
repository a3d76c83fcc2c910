"""A job computes under `nnxprof.trace` what it computes under `jax.profiler.trace`."""

import contextlib
import copy
import itertools
import random
import re
import subprocess
import sys
import threading
from functools import cache, partial

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen, nnx
from jax.experimental import checkify, ode

import nnxprof
from nnxprof.capture.internals import releases
from support.layers import WIDTH, Net, X, leaves, linear

NET = {"Net/layers.0/fc", "Net/layers.1/fc"}
SHARED = {"jit": jax.jit, "remat": jax.checkpoint, "nnx.jit": nnx.jit}


def unnamed(profile):
    return [x.message for x in profile.warnings if x.code == "no-scopes"]


@pytest.mark.parametrize("is_warm", [True, False], ids=["warm", "cold"])
@pytest.mark.parametrize("where", ["step", *SHARED])
@pytest.mark.parametrize("source", ["numpy", "random", "generator", "imported"])
def test_a_step_that_draws_while_it_is_traced(tmp_path, is_warm, where, source):
    def job(trace):
        np.random.seed(0), random.seed(0)
        draw = {
            "numpy": lambda: np.random.randn(),
            "random": lambda: random.random(),
            "generator": np.random.default_rng(0).normal,
            "imported": np.random.randn,
        }[source]
        net = Net(SHARED[where](lambda layer, x: layer(x) * draw()) if where in SHARED else None)
        step = jax.jit(lambda net, x: net(x).sum() * draw())
        seen = [float(step(net, X))] if is_warm else []
        with trace(tmp_path) as recording:
            seen += [float(step(net, X)), draw()]
        return [*seen, float(step(net, X)), float(step(net, X[:3])), draw()], recording

    (plain, _), (ours, recording) = job(jax.profiler.trace), job(nnxprof.trace)

    assert ours == plain
    assert (set(leaves(recording.profile)), unnamed(recording.profile)) == (NET, [])


def looped(step, trips):
    def body(_, x):
        return step(x)

    return lambda x: jax.lax.fori_loop(0, trips, body, x)


def with_a_static_flag(step):
    wrapped = jax.checkpoint(lambda x, flag: step(x), static_argnums=1)
    return lambda x: wrapped(x, True)


def integrated(step):
    def slope(x, time):
        return step(x) / 100

    return lambda x: ode.odeint(slope, x, np.array([0, 1], np.float32))


WRAPPERS = {
    "pmap": lambda step: (lambda mapped: lambda x: mapped(x[None]))(jax.pmap(step)),
    "fori_loop": partial(looped, trips=2),
    "fori_loop of unknown length": lambda step: looped(step, jax.numpy.array(2)),
    "checkify": lambda step: (lambda f: lambda x: f(x)[1])(jax.jit(checkify.checkify(step))),
    "a partial of JAX's": lambda step: jax.jit(partial(jax.tree.map, step)),
    "odeint": integrated,
    "static remat": with_a_static_flag,
}


@pytest.mark.parametrize("is_warm", [True, False], ids=["warm", "cold"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_step_that_jax_wraps_keeps_its_constants_and_gains_names(tmp_path, wrapper, is_warm):
    def job(trace):
        np.random.seed(0)
        net, scale = Net(), [1.0]
        step = WRAPPERS[wrapper](lambda x: net(x) * scale[0] * np.random.rand(WIDTH))
        seen = [np.asarray(step(X)).sum()] if is_warm else []
        scale[0] = 2.0
        with trace(tmp_path) as recording:
            seen.append(np.asarray(step(X)).sum())
        scale[0] = 3.0
        return [*seen, np.asarray(step(X)).sum(), np.random.rand()], recording

    (plain, _), (ours, recording) = job(jax.profiler.trace), job(nnxprof.trace)

    assert ours == plain
    if wrapper not in ("odeint", "static remat"):  # These have names only under a jit.
        assert (set(leaves(recording.profile)), unnamed(recording.profile)) == (NET, [])


class Holder:
    def __init__(self, generator):
        self._generator = generator

    @property
    def generator(self):
        return self._generator

    def stream(self):
        while True:
            yield self._generator.random()


def until_large(generator):
    while (drawn := generator.random()) < 0.9:
        pass
    return drawn


def over_several_lines(holder):
    return (
        holder.generator
        .uniform(
            0,
            float(jax.eval_shape(abs, X).ndim),
        )
    )  # fmt: skip


WAYS_TO_DRAW = {
    "a property": lambda g: partial(lambda holder: holder.generator.random(), Holder(g)),
    "a dict": lambda g: partial(lambda held: held["noise"][0].random(), {"noise": [g]}),
    "a partial": lambda g: partial(g.uniform, 0, 1),
    "an iterator": lambda g: partial(lambda stream: next(stream), Holder(g).stream()),
    "a getter": lambda g: partial(lambda get: get("a").random(), lambda name: {"a": g}[name]),
    "a cached getter": lambda g: partial(lambda get: get().random(), cache(lambda: g)),
    "a loop": lambda g: partial(until_large, g),
    "several lines": lambda g: partial(over_several_lines, Holder(g)),
}


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
@pytest.mark.parametrize("way", WAYS_TO_DRAW)
def test_a_generator_stays_where_it_was_while_another_thread_runs(kind, way):
    def job(block):
        generator, net = kind(0), Net()
        draw = WAYS_TO_DRAW[way](generator)

        @jax.jit
        def step(x):
            heartbeat = threading.Thread(target=sum, args=[range(1000)])
            heartbeat.start(), heartbeat.join()
            return net(x) * draw()

        step.trace(X)
        with block():
            text = step.trace(X).jaxpr.pretty_print(name_stack=True)
        return generator.random(), "layers.1" in text

    assert job(nnxprof.scopes) == (job(contextlib.nullcontext)[0], True)


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.SeedSequence])
def test_a_generator_spawns_the_children_that_it_would_have(kind):
    def job(block):
        parent, net = kind(0), Net()
        step = jax.jit(lambda x: net(x) * np.random.default_rng(parent.spawn(1)[0]).random())
        step.trace(X)
        with block():
            text = step.trace(X).jaxpr.pretty_print(name_stack=True)
        return np.random.default_rng(parent.spawn(1)[0]).random(), "layers.1" in text

    assert job(nnxprof.scopes) == (job(contextlib.nullcontext)[0], True)


def test_a_busy_loader_that_shares_the_steps_generator_gets_its_own_numbers():
    generator, net, batches, done = np.random.default_rng(0), Net(), [], threading.Event()
    step = jax.jit(lambda x: sum(net(x) * generator.normal(size=WIDTH) for _ in range(10)))
    step.trace(X)
    expected = copy.deepcopy(generator)

    def load():
        while not done.is_set():
            batches.append(generator.normal(size=1000)[0])

    loader = threading.Thread(target=load)
    loader.start()
    with nnxprof.scopes():
        step.trace(X)
    done.set(), loader.join()

    assert len(batches) > 10
    assert batches == [expected.normal(size=1000)[0] for _ in batches]


def test_a_generator_that_is_being_built_is_left_alone(tmp_path):
    """Reading its state would crash the process."""
    script = """if True:
        import sys, threading, nnxprof, jax, numpy as np
        inside, go_on = threading.Event(), threading.Event()
        class SlowSeed(list):
            def __len__(self):
                inside.set(), go_on.wait()
                return 2
        class Bits(np.random.PCG64):
            def __init__(self):
                str(type(self))
                super().__init__(0)
        step = jax.jit(lambda x: x * np.random.Generator(Bits()).random())
        step(1.0)
        threading.Thread(target=np.random.default_rng, args=[SlowSeed([0, 1])], daemon=True).start()
        assert inside.wait(30)
        with nnxprof.scopes():
            step(1.0)
    """

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


class TwoHeads(nnx.Module):
    def __init__(self, choice):
        self.a, self.b, self.choose = linear(0), linear(1), lambda: choice[0]

    def __call__(self, x):
        return getattr(self, self.choose())(x)


@pytest.mark.parametrize("weights", ["passed", "closed over", "closed over, with a draw"])
def test_names_never_go_to_a_sibling_that_did_not_run(record, weights):
    choice = ["a"]
    net = TwoHeads(choice)
    step = {
        "passed": partial(jax.jit(lambda net, x: net(x)), net),
        "closed over": jax.jit(lambda x: net(x)),
        "closed over, with a draw": jax.jit(lambda x: net(x) * np.random.rand()),
    }[weights]
    step(X)
    choice[0] = "b"

    profile = record(step, X)

    assert "TwoHeads/b" not in profile.modules
    assert "another program" in unnamed(profile)[0]


def test_a_warm_function_inside_a_new_one_keeps_its_constants(record):
    numbers, results = itertools.count(1), []
    scale = jax.jit(lambda x: x * next(numbers))
    warm, net = jax.jit(lambda net, x: scale(net(x))), Net()
    warm(net, X)

    record(lambda: (warm(net, X), results.append(jax.jit(lambda x: scale(x) + 0)(X))))

    assert (results[0] == 1).all()


def test_another_threads_draws_stand(record):
    def job(run):
        np.random.seed(0)
        own, batches, net = np.random.default_rng(0), [], Net()
        asked, drawn = threading.Event(), threading.Event()

        def load():
            asked.wait()
            batches.append((np.random.rand(), own.normal()))
            drawn.set()
            done.wait()

        def step(x):
            if loader.is_alive():
                asked.set(), drawn.wait()
            return net(x) * np.random.rand()

        loader, done, jitted = threading.Thread(target=load), threading.Event(), jax.jit(step)
        jitted(X), loader.start(), run(jitted, X), asked.set(), drawn.wait(), done.set()
        return batches, np.random.rand(), own.normal()

    assert job(record) == job(lambda step, x: step(x))


def test_a_changed_global_leaves_the_jobs_executable_and_a_warning(record, compiles):
    net, passes, results = Net(), [1], []

    @jax.jit
    def step(x):
        for _ in range(passes[0]):
            x = net(x)
        return x

    before, passes[0] = step(X), 2
    compiles.clear()

    profile, later = (record(lambda: results.append(step(X))) for _ in range(2))

    (message,) = unnamed(profile)
    assert "step ran as the job had traced it" in message
    assert "another program" in message
    assert "cannot be traced again" in unnamed(later)[0]
    assert any(path.endswith("Linear") for path in profile.modules)
    assert compiles == [] or releases.JIT_CACHES_APART  # That JAX compiles the same jaxpr again.
    assert np.array_equal(results[0], before)


def test_no_tracing_is_kept_and_raises_only_where_it_would(record):
    traced, net = [], Net()
    step = jax.jit(lambda x: traced.append(1) or net(x))
    step(X)

    def guarded():
        with jax.no_tracing(True):
            step(X)
            with pytest.raises(RuntimeError, match="no_tracing"):
                step(X[:2])

    assert "`jax.no_tracing` forbids" in unnamed(record(guarded))[0]
    assert traced == [1]


@pytest.mark.parametrize(("is_warm", "most"), [(True, 1), (True, 2), (False, 1)])
def test_assert_max_traces_counts_only_the_jobs_own(record, is_warm, most):
    net = Net()
    counted = eqx.debug.assert_max_traces(lambda x: net(x), max_traces=most)
    step = jax.jit(lambda x: counted(x))
    if is_warm:
        step(X)

    profile = record(step, X)
    step(X)

    assert eqx.debug.get_num_traces(counted) == 1
    assert bool(unnamed(profile)) == (is_warm and most == 1)


def test_a_function_first_traced_with_names_has_none_afterwards():
    net, dense = Net(nnx.remat(lambda layer, x: layer(x))), linen.Dense(WIDTH)
    weights = dense.init(jax.random.key(0), X)

    def scopes_after(block):
        step = jax.jit(lambda net, x: dense.apply(weights, jax.named_scope("while")(net)(x)))
        with block():
            step(net, X)
        return set(re.findall(r"# (.*)", step.trace(net, X).jaxpr.pretty_print(name_stack=True)))

    assert scopes_after(nnxprof.scopes) == scopes_after(contextlib.nullcontext)


def test_importing_nnxprof_before_jax_keeps_warm_functions_warm(tmp_path):
    script = """if True:
        import sys, nnxprof, jax, flax.nnx, numpy as np
        step = jax.jit(lambda x: x * np.random.rand())
        before = step(1.0)
        with nnxprof.trace(sys.argv[1]):
            assert step(1.0) == before
        assert step(1.0) == before
    """

    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0
