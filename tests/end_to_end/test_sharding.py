"""Real sharded runs on CPU devices, against counts made from the shapes."""

import csv
import io
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, PartitionSpec as P

import nnxprof
from support import sharded
from support.folders import ROOT
from support.sharded import LAYERS, batch, mesh, network, sent, train

KERNEL = 64 * 128 * 4
ACTIVATIONS = 512 * 64 * 4
NEW_FINDINGS = {"replicated-weights", "resharding", "no-donation", "wide-dtype", "slow-optimizer"}


def planted(profile):
    return {each.code: each for each in profile.findings if each.code in NEW_FINDINGS}


def each_layer(*rows, first=0):
    return {
        (f"layers.{n}{name}", phase, kind): size
        for n in range(first, LAYERS)
        for name, phase, kind, size in rows
    }


GRADIENTS = each_layer(*[(x, "backward", "all-reduce", KERNEL) for x in ("/up", "/down")])
EXPECTED = {
    "data": GRADIENTS,
    # The CPU's compiler has no reduce-scatter for this, and keeps a gathered kernel.
    "fsdp": GRADIENTS
    | each_layer(*[(x, "forward", "all-gather", KERNEL) for x in ("/up", "/down")]),
    # The batch needs no gradient.
    "tensor": each_layer(("/down", "forward", "all-reduce", ACTIVATIONS))
    | each_layer(("/up", "backward", "all-reduce", ACTIVATIONS), first=1),
    "experts": each_layer(
        *[("", x, "all-to-all", 2 * ACTIVATIONS / 4) for x in ("forward", "backward")]
    )
    | {("layers.0", "backward", "all-to-all"): ACTIVATIONS / 4},
}


@pytest.mark.parametrize("kind", EXPECTED)
def test_each_layers_collectives_are_those_that_its_shapes_need(kind, tmp_path):
    with mesh():
        profile = train(tmp_path, network(kind), batch(kind))

    assert sent(profile) == EXPECTED[kind]
    assert {(*row.axes, row.group_size) for row in profile.collectives} == {("x", 4)}
    assert all(0 < row.exposed_ms <= row.ms * 1.000001 for row in profile.collectives)
    row = max(profile.collectives, key=lambda row: row.bytes)
    rounds = 2 if row.kind == "all-reduce" else 1
    assert row.bus_bytes_per_s == pytest.approx(
        rounds * 0.75 * row.bytes * row.count / row.ms * 1e3
    )
    assert profile.examples_per_s == pytest.approx(512 / profile.step.wall_ms * 1e3)
    assert profile.tokens_per_s is None


@pytest.mark.parametrize("kind", EXPECTED)
def test_a_healthy_run_has_no_finding_on_its_sharding(kind, tmp_path):
    with mesh():
        profile = train(tmp_path, network(kind, 512), batch(kind, 1024, 512))

    assert planted(profile) == {}


def test_a_merged_reduction_is_split_for_time_and_memory_under_explicit_sharding(tmp_path):
    with mesh(AxisType.Explicit):
        layers = [nnx.Linear(256, 256, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(4)]
        profile = train(tmp_path, nnx.Sequential(*layers), batch("data", 16, 256))

    rows, memory = profile.modules, profile.memory()
    for n in range(4):
        share = rows[f"Sequential/layers.{n}"].collective_ms / rows["Sequential"].collective_ms
        assert share == pytest.approx(0.25)
        assert memory.modules[f"Sequential/layers.{n}"].kinds["gradients"] >= 256 * 256 * 4
    assert memory.kinds["activations"] < 256 * 256 * 4


def test_gradients_averaged_under_pmap_belong_to_their_layers(record):
    model = linen.Sequential([linen.Dense(32, use_bias=False), linen.Dense(8, use_bias=False)])
    x = jnp.ones((4, 2, 16))
    variables = jax.vmap(lambda x: model.init(jax.random.key(0), x))(x)

    def gradients(variables, x):
        return jax.lax.pmean(jax.grad(lambda v: (model.apply(v, x) ** 2).sum())(variables), "i")

    profile = record(jax.pmap(gradients, "i"), variables, x)

    assert sent(profile) == {
        ("layers_0", "backward", "all-reduce"): 16 * 32 * 4,
        ("layers_1", "backward", "all-reduce"): 32 * 8 * 4,
    }


def test_weights_have_their_names_specs_and_bytes_on_a_device(tmp_path, nnxprof_command):
    with mesh():
        profile = train(tmp_path, network("tensor"), batch("tensor"))

    assert profile.modules["Sequential/layers.1/up"].weights == [
        nnxprof.Weight("kernel", "f32[64,128]", "P(None, 'x')", KERNEL // 4)
    ]
    assert profile.modules["Sequential/layers.1"].weights == []
    assert "Sequential/layers.1/down.kernel" in {buffer.op for buffer in profile.memory().buffers}
    assert "replica_groups={{0,1,2,3}}" in profile.ir("Sequential/layers.1/down")
    assert "/* kernel: f32[64,128], P(None, 'x') */" in profile.ir("Sequential/layers.1/up")
    table = nnxprof_command("report", tmp_path, "--collectives")[1]
    assert table.startswith("mesh: x 4\nalong x: 640 KiB a step in ")
    rows = csv.DictReader(
        io.StringIO(nnxprof_command("report", tmp_path, "--collectives", "--format", "csv")[1])
    )
    assert [row["path"] for row in rows] == [row.path for row in profile.collectives]


def test_a_linen_modules_weights_are_found_by_name(record):
    model, x = linen.Dense(8), jnp.ones((2, 4))

    row = record(jax.jit(model.apply), model.init(jax.random.key(0), x), x).modules["Dense"]

    assert [(x.name, x.spec, x.shard_bytes) for x in row.weights] == [
        ("bias", None, 32),
        ("kernel", None, 128),
    ]


def test_a_large_weight_left_replicated_is_found(tmp_path):
    with mesh():
        model = network("fsdp", 512)
        model.layers[1].down = sharded.Linear((1024, 512), P())
        finding = planted(train(tmp_path, model, batch("fsdp", 256, 512)))["replicated-weights"]

    assert finding.path == "Sequential/layers.1/down"
    assert "2.00 MiB" in finding.message


def test_a_layer_in_float32_among_bfloat16_ones_is_found(tmp_path):
    with mesh():
        # Narrower layers take so little of the step that a finding about one may not be listed.
        model, x = network("data", 512, dtype=jnp.bfloat16), batch("data", 1536, 512)
        healthy = train(tmp_path / "healthy", model, x)
        model.layers[2].up.dtype = jnp.float32
        finding = planted(train(tmp_path / "wide", model, x))["wide-dtype"]

    assert (finding.path, planted(healthy)) == ("Sequential/layers.2/up", {})


def test_undonated_state_and_a_slow_optimizer_are_found(tmp_path):
    model = nnx.Sequential(
        *[nnx.Linear(1024, 1024, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(4)]
    )

    found = planted(train(tmp_path, model, jnp.ones((2, 1024)), donate=(), rule=optax.lamb(1e-6)))

    assert "48.0 MiB of state twice" in found["no-donation"].message
    assert found["slow-optimizer"].path == "[optimizer]"


def test_the_tutorial_finds_the_wrong_sharding_and_the_diff_shows_the_fix(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/sharding_tutorial.py"))["main"](tmp_path)
    wrong, fixed = (nnxprof.load(tmp_path / name) for name in ("wrong", "fixed"))

    assert planted(wrong)["resharding"].path == "Model/blocks.2/down"
    assert planted(fixed) == {}
    assert "kernel P(None, 'tp') → P('tp', None)" in capsys.readouterr().out
    assert {tuple(row.axes) for row in fixed.collectives} == {("data",), ("tp",)}
    change = nnxprof.diff(wrong, fixed).modules["Model"]
    assert change.before_collective_bytes > change.after_collective_bytes


def test_sharded_work_whose_result_was_dropped_is_waited_for(tmp_path):
    model, predict = (
        nnx.Linear(256, 256, use_bias=False, rngs=nnx.Rngs(0)),
        jax.jit(lambda m, x: m(x)),
    )
    with mesh():
        x = sharded.placed(np.ones((4096, 256), np.float32), P("x"))
        with nnxprof.trace(tmp_path, skip=1) as recording:
            for _ in range(9):
                predict(model, x)
                recording.step()

    assert recording.profile.modules["Linear"].flops == 8 * 2 * 4096 * 256 * 256
