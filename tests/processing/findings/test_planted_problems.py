"""Each problem is planted in a real run, large enough to show on a crowded machine.

Other work on the machine may add findings or reorder them, so these only look for the planted one.
test_findings.py has the thresholds and the order, on traces whose times are known.
"""

import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec as P

import nnxprof
from nnxprof.processing.format.record import BOUND_NNX_CALL

WIDTH = 256


class Layer(nnx.Module):
    def __init__(self, passes=1):
        self.kernel = nnx.Param(jnp.eye(WIDTH))
        self.passes = passes

    def __call__(self, x):
        for _ in range(self.passes):
            x = jnp.tanh(x @ self.kernel)
        return x


class Stack(nnx.Module):
    def __init__(self, passes=(1, 1, 1, 1)):
        self.layers = nnx.List([Layer(n) for n in passes])

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def rows(count):
    return jax.device_put(np.ones((count, WIDTH), np.float32))


@nnx.jit
def forward(model, x):
    return model(x)


def record(folder, run_step, steps=6, skip=2):
    with nnxprof.trace(folder, skip=skip, module_rows=False) as recording:
        for number in range(skip + steps):
            run_step(number)
            recording.step()
    return recording.profile


def found(profile):
    return {finding.code: finding for finding in profile.findings}


def test_a_healthy_run_has_no_finding(tmp_path):
    graph, weights = nnx.split(Stack())
    batch = rows(512)

    @jax.jit
    def train_step(weights, x):
        grads = jax.grad(lambda weights: nnx.merge(graph, weights)(x).mean())(weights)
        return jax.tree.map(lambda weight, grad: weight - 0.01 * grad, weights, grads)

    weights = train_step(weights, batch)
    with nnxprof.trace(tmp_path) as recording:  # Compiles once more, for the names.
        for _ in range(10):
            weights = train_step(weights, batch)
            recording.step()

    assert recording.profile.compile_ms > 0
    assert recording.profile.findings == []


def test_a_slow_input_pipeline(tmp_path):
    model, batch = Stack(), rows(8)

    def run_step(_):
        time.sleep(0.06)
        forward(model, batch)

    finding = found(record(tmp_path, run_step))["input-pipeline"]

    assert finding.at_stake_ms > 30


class Crowd(nnx.Module):
    """Many variables, and next to no arithmetic."""

    def __init__(self):
        self.unused = nnx.List([nnx.Dict(a=nnx.Param(np.ones(1))) for _ in range(150)])
        self.layer = Layer()

    def __call__(self, x):
        return self.layer(x)


def test_nnx_walking_a_large_graph(tmp_path):
    model, batch = Crowd(), rows(8)
    nnx.update(model, jax.device_put(nnx.state(model)))

    finding = found(record(tmp_path, lambda _: forward(model, batch)))["nnx-traversal"]

    assert re.findall(r"`nnx\.(\w+)", finding.message) == ["jit_partial", "cached_partial", "split"]


@pytest.mark.parametrize("cure", ["jit_partial", "cached_partial"])
def test_a_traversal_that_is_already_bound_is_not_told_to_bind(tmp_path, cure):
    model, batch = Crowd(), rows(8)
    nnx.update(model, jax.device_put(nnx.state(model)))
    if cure == "jit_partial":
        step = nnx.jit_partial(lambda model, x: model(x), model, graph=False)
    else:
        step = nnx.cached_partial(forward, model)

    profile = record(tmp_path, lambda _: step(batch))

    assert BOUND_NNX_CALL in profile._data.labels
    assert not any(cure in finding.message for finding in profile.findings)


def test_a_sleep_is_not_blamed_on_a_read(tmp_path):
    model, batch = Stack(), rows(2048)

    def run_step(_):
        start = time.perf_counter()
        float(total(model, batch))
        time.sleep((time.perf_counter() - start) * 3)

    codes = list(found(record(tmp_path, run_step, steps=4)))

    assert codes[0] == "input-pipeline"
    assert "blocking-read" not in codes


def test_one_eager_call_hides_nothing(tmp_path):
    model, batch = Stack(passes=[1]), rows(8)

    def run_step(number):
        time.sleep(0.01)
        forward(model, batch)
        if number == 20:
            model(batch)

    profile = record(tmp_path, run_step, steps=20)

    assert "input-pipeline" in found(profile)
    assert not any("Wrap the step" in notice.message for notice in profile.warnings)


def test_one_program_a_step_is_not_told_to_become_one(tmp_path):
    arguments = [np.ones(4, np.float32)] * 600
    nudge = jax.jit(lambda xs: xs[0] + 1, keep_unused=True)

    message = found(record(tmp_path, lambda _: nudge(arguments)))["dispatch"].message

    assert "fewer than its 600 arrays" in message
    assert "one jit" not in message


def test_the_installed_flax_offers_the_cures_for_its_traversal():
    model, batch = Stack(passes=[1]), rows(8)
    cures = nnx.jit_partial(Stack.__call__, model, graph=False), nnx.cached_partial(forward, model)

    for cure in cures:
        np.testing.assert_allclose(cure(batch), np.tanh(batch), rtol=1e-5)


@pytest.mark.parametrize(
    "read",
    [
        float,
        lambda x: x.item(),
        lambda x: x.block_until_ready(),
        lambda x: jax.block_until_ready([x, x]),
    ],
    ids=["float", "item", "method", "several"],
)
def test_a_blocking_read(tmp_path, read):
    # XLA's threads can take the host's core for a time slice or two, which shortens its wait.
    # The step has to outlast many slices.
    model, batch = Stack(passes=(16, 16, 16, 16)), rows(4096)

    def run_step(_):
        start = time.perf_counter()
        read(total(model, batch))
        # Work that the device's time would have hidden, however fast the machine is.
        time.sleep((time.perf_counter() - start) * 0.5)

    assert "blocking-read" in found(record(tmp_path, run_step, steps=5))


@nnx.jit
def total(model, x):
    return model(x).sum()


def test_many_small_programs(tmp_path):
    x = jnp.ones(4)
    arguments = [x] * 300
    nudge = jax.jit(lambda xs: xs[0] + 1, keep_unused=True)

    def run_step(_):
        for _ in range(100):
            nudge(arguments)

    finding = found(record(tmp_path, run_step))["dispatch"]

    assert "100 programs" in finding.message


def test_recompilation_names_the_function(tmp_path):
    model = Stack(passes=[1])

    @nnx.jit
    def predict(model, x):
        return model(x)

    batches = [rows(size) for size in (8, 8, 9, 8, 10, 8)]
    predict(model, batches[0])

    finding = found(record(tmp_path, lambda n: predict(model, batches[n]), skip=0))["recompilation"]

    assert finding.message.startswith("predict compiled again 2 times")


def test_jit_inside_the_loop_is_recompilation(tmp_path):
    batch = rows(8)

    profile = record(tmp_path, lambda _: jax.jit(lambda x: x * 2)(batch), steps=3, skip=0)

    assert found(profile)["recompilation"].message.startswith("<lambda> compiled again 2 times")


def test_building_a_model_in_the_capture_is_no_recompilation(tmp_path):
    with nnxprof.trace(tmp_path) as recording:
        weights = [jnp.full((size, WIDTH), 0.5) for size in (1021, 3, 5)]
        for _ in range(3):
            forward(Stack(), weights[0])

    assert "recompilation" not in found(recording.profile)


def test_one_of_several_equal_layers_is_slow(tmp_path):
    model, batch = Stack(passes=(1, 1, 16, 1)), rows(256)

    finding = found(record(tmp_path, lambda _: forward(model, batch)))["slow-sibling"]

    assert finding.path == "Stack/layers.2"
    assert "16.0× their FLOPs" in finding.message


def test_recomputation(tmp_path):
    model, batch = Stack(passes=(2, 2)), rows(512)
    # Only the input's gradient, so that recomputation is a third of the arithmetic.
    run_step = nnx.jit(nnx.value_and_grad(nnx.remat(lambda model, x: model(x).sum()), argnums=1))

    finding = found(record(tmp_path, lambda _: run_step(model, batch)))["recompute"]

    assert finding.path.startswith("Stack")


@pytest.mark.parametrize("library", ["nnx", "plain"])
def test_both_branches(tmp_path, library):
    rare = Stack(passes=[8]) if library == "nnx" else lambda x: jnp.sort(jnp.cumsum(jnp.sin(x)))

    @jax.jit
    def run_step(needs, x):
        return jax.vmap(lambda need, x: jax.lax.cond(need, lambda x: rare(x), abs, x))(needs, x)

    needs, batch = np.arange(2048) % 16 == 0, rows(2048)

    finding = found(record(tmp_path, lambda _: run_step(needs, batch)))["both-branches"]

    assert finding.source.startswith("test_planted_problems.py:")


def test_a_cache_that_is_rewritten_whole(tmp_path):
    @jax.jit
    def run_step(cache, new, at):
        cache = jnp.where(jnp.arange(len(cache))[:, None] == at, new, cache)
        return cache[:8] @ new, cache

    cache = rows(16384)

    message = found(record(tmp_path, lambda n: run_step(cache, cache[0], n)))[
        "cache-copies"
    ].message

    assert "dynamic_update_slice" in message
    assert "donate_argnums" in message


@pytest.fixture
def mesh():
    return jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])


def test_collectives(tmp_path, mesh):
    x = jax.device_put(np.ones((2, 1 << 20), np.float32), NamedSharding(mesh, P("data")))
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))

    assert "collectives" in found(record(tmp_path, lambda _: gather(x).block_until_ready()))


def test_unpinned_activations_in_plain_jax(tmp_path, mesh):
    tokens = jax.device_put(np.ones((64, 512), np.int32), NamedSharding(mesh, P("data")))
    table = jax.device_put(rows(64), NamedSharding(mesh, P()))
    gather = jax.jit(lambda table, tokens: table[tokens][::-1])

    finding = found(record(tmp_path, lambda _: gather(table, tokens).block_until_ready()))

    assert "P('data')" in finding["unpinned-activations"].message


def test_one_device_lags(tmp_path, mesh):
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P(), check_vma=False)
    def run_step(x):
        passes = 1 + 40 * jax.lax.axis_index("data")
        with jax.named_scope("solver"):
            x = jax.lax.fori_loop(0, passes, lambda _, x: jnp.tanh(x @ x), x)
        return jax.lax.psum(x, "data")

    x = jax.device_put(np.ones((2 * WIDTH, WIDTH), np.float32), NamedSharding(mesh, P("data")))

    finding = found(record(tmp_path, lambda _: run_step(x).block_until_ready()))["slow-device"]

    assert finding.message.startswith("Device CPU:1 works")
    assert finding.path == "solver"


def test_one_host_lags(tmp_path):
    """Each host writes a file of its own, so two recordings make a capture of two hosts."""
    model = Stack()
    for host, batch in (("quick", rows(32)), ("late", rows(2048))):
        record(tmp_path / host, lambda _, batch=batch: forward(model, batch))
        (file,) = (tmp_path / host).rglob("*.xplane.pb")
        (tmp_path / "both").mkdir(exist_ok=True)
        file.rename(tmp_path / "both" / f"{host}.xplane.pb")

    assert found(nnxprof.load(tmp_path / "both"))["slow-host"].message.startswith("Host late works")


def test_transfers_in_a_real_tpu_run_that_offloads(shared_traces):
    assert "transfers" in found(nnxprof.load(shared_traces / "tpu-v6e-offload"))


def test_a_model_without_jit_gets_its_one_warning_and_no_findings_that_follow_from_it(tmp_path):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(n, n + 1, rngs=rngs) for n in (17, 18, 19)))

    with nnxprof.trace(tmp_path) as recording:
        for count in (3, 5, 7, 7, 7):
            model(np.ones((count, 17), np.float32))
            recording.step()

    assert [notice.code for notice in recording.profile.warnings] == ["eager"]
    assert recording.profile.findings == []
