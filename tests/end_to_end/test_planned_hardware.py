"""Plans against what real GPUs were measured to do, with the real compiler."""

import statistics

import pytest

import nnxprof
from nnxprof.processing.loading.capture import open_capture
from support import compilers
from support.measured import Row
from support.traces import warning_codes

ROWS = [
    Row("gate", "bf16[2560,384] bf16[384,2,1536]", "silu", 0.0204, 27.9),
    Row("gate", "f32[5,2048,768] f32[768,2,1536]", "silu", 0.1622, 250.1),
    Row("loss", "bf16[16384,7168] bf16[7168,128256]", "-", 47.1765, 6309.9),
    Row("loss", "f32[1024,3840] bf16[3840,262144]", "-", 7.9723, 7162.8),
    Row("attention", "bf16[8,2048,32,64] bf16[8,2048,32,64]", "-", 6.0256, 8858.4),
    Row("attention", "bf16[8,2048,32,64] bf16[8,2048,32,64]", "causal", 7.6122, 8858.4),
    Row("cudnn_attention", "bf16[32,512,8,256] bf16[32,512,8,256]", "causal", 0.1046, 268.4),
    Row("cudnn_attention", "bf16[2,8192,32,64] bf16[2,8192,32,64]", "-", 1.9646, 268.4),
]
PLANS = f"""
import os, sys, jax, jax.numpy as jnp, nnxprof
from jax.sharding import AbstractMesh, AxisType, PartitionSpec as P
from support.measured import Row
from support.plans import shaped

def save(name, *call, on="H100"):
    nnxprof.plan(*call, on=on).save(f"{{sys.argv[1]}}/{{name}}")

for number, row in enumerate({ROWS}):
    row.plan().save(f"{{sys.argv[1]}}/{{number}}")

for on in ("H100", "L4"):
    save(f"sort-{{on}}", jnp.argsort, shaped(64, 128256, dtype=jnp.float32), on=on)

for kernel in ("xla", "cudnn"):
    def step(x, w, q):
        mixed = jax.nn.dot_product_attention(q, q, q, implementation=kernel)
        return jax.lax.conv(x, w, (1, 1), "SAME"), mixed
    save(kernel, step, shaped(32, 320, 64, 64), shaped(320, 320, 3, 3), shaped(1, 16, 1, 64))

ids = shaped(10**6, dtype=jnp.int32)
for name, dtype, rows in ("bf16", jnp.bfloat16, 10), ("f32", "f", 10), ("unique", "f", 10**6):
    add = lambda table, ids, x: table.at[ids].add(x, unique_indices=name == "unique")
    save(name, add, shaped(rows, 10, dtype=dtype), ids, shaped(10**6, 10, dtype=dtype))

for unroll in (1, 10):
    logistic = lambda x, _: (4 * x * (1 - x),) * 2
    scan = lambda x: jax.lax.scan(logistic, x, length=1000, unroll=unroll)[1]
    save(f"scan-{{unroll}}", scan, shaped(dtype=jnp.float32))

def dilated(w, x):
    return jax.lax.conv_general_dilated(x, w, (1,) * 3, [(1, 2)] * 3, (2,) * 3).astype("f").sum()
def padded(w, x):
    x = jax.lax.pad(x, jnp.bfloat16(0), [(0, 0, 0)] * 2 + [(0, 1, 1)] * 3)
    return jax.lax.conv(x, w, (1,) * 3, "SAME").astype("f").sum()
for loss in (dilated, padded):
    save(loss.__name__, jax.grad(loss), shaped(1, 64, 3, 3, 3), shaped(1, 64, 64, 64, 32))

save("two-keys", lambda *keys: jax.lax.sort(keys, num_keys=2), *[shaped(1 << 26, dtype="i")] * 2)
save("gather", lambda table, at: table[at], shaped(1 << 29, dtype="f"), shaped(1 << 27, dtype="i"))
depthwise = lambda x, w: jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=256)
save("depthwise", depthwise, shaped(128, 256, 56, 56), shaped(256, 1, 31, 31))
save("eigh", jnp.linalg.eigh, shaped(512, 512, dtype="f"))

def makes_its_mesh(x):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    return jax.lax.with_sharding_constraint(x + 1, jax.NamedSharding(mesh, P("data")))
save("made-mesh", makes_its_mesh, shaped(1024, 1024), on="8xH100")

mesh = AbstractMesh((8,), ("tp",), (AxisType.Explicit,))
whole, split = (jax.NamedSharding(mesh, spec) for spec in (P(), P(None, "tp")))
def named(x):
    with jax.sharding.use_abstract_mesh(mesh):
        x = x + jnp.ones(x.shape, x.dtype, out_sharding=P(None, "tp"))
    x = jax.sharding.auto_axes(jnp.sin, out_sharding=split)(x)
    return jnp.einsum("ab,cb->ac", x, x, out_sharding=whole)
save("explicit", jax.jit(named), shaped(32, 1024, mesh=mesh, spec=(None, "tp")), on="8xH100")

def deep(weights, x):
    for w in weights:
        x = jax.nn.gelu(x @ w)
    return x.astype("f").var()
for fraction in ("0.9", "0.25"):
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = fraction
    save(fraction, jax.jit(jax.grad(deep)), [shaped(4096, 4096)] * 8, shaped(200 << 10, 4096))

# The first two need the same, but only for one would cuBLAS want a float32 copy of the weights.
for name, dtype, rows in (("cast", jnp.float32, 16384), ("plain", jnp.bfloat16, 32768)):
    save(name, jnp.matmul, shaped(rows, 4096, dtype=dtype), shaped(4096, 262144))
save("roomy", jnp.matmul, shaped(8192, 4096, dtype=jnp.float32), shaped(4096, 262144))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    compilers.require("gpu")
    made = tmp_path_factory.mktemp("hardware")
    compilers.run("-c", PLANS, made)
    return made


@pytest.fixture
def plan(folder):
    return lambda name: nnxprof.load(folder / str(name))


def test_measured_programs_are_within_the_published_bounds(plan):
    errors = [abs(plan(number).wall_ms / row.ms - 1) for number, row in enumerate(ROWS)]

    assert statistics.median(errors) < 0.06
    assert max(errors) < 0.3


@pytest.mark.parametrize("number", range(len(ROWS)))
def test_a_run_needs_what_the_plan_does_or_at_most_what_it_warns_of(folder, number):
    planned = open_capture(folder / str(number)).profile.plan
    peak = ROWS[number].peak_mb * 1e6

    assert planned.needed_bytes < peak + 1e5
    assert peak < 1.001 * (planned.needed_bytes + planned.doubt_bytes) < 1.3 * peak + 2**25


def test_a_fit_is_tight_only_where_the_autotuner_could_want_more_than_is_left(plan):
    said = {name: str(plan(name)) for name in ("cast", "plain", "roomy")}

    assert "| fits, but tightly: 18.2 GiB of 19.8 GiB" in said["cast"]
    assert "may need up to 4.03 GiB more" in said["cast"]
    assert "| fits: 18.2 GiB of 19.8 GiB" in said["plain"]
    assert "| fits: " in said["roomy"]


def test_xla_compiles_under_the_allocators_limit(plan):
    roomy, short = plan("0.9"), plan("0.25")

    assert short.fits
    assert short.to_dict()["usable_bytes"] < roomy.memory().total_bytes
    assert "compiler-remat" in set(warning_codes(short)) - set(warning_codes(roomy))
    assert "`XLA_PYTHON_CLIENT_MEM_FRACTION=0.95` raises" in str(short)


@pytest.mark.parametrize("on", ["H100", "L4"])
def test_a_large_sort_is_cubs_with_its_scratch(plan, on):
    sort = plan(f"sort-{on}")

    assert sort.memory().temp_bytes == pytest.approx(251 << 20, rel=0.01)
    assert "opaque-kernels" not in warning_codes(sort)


def test_cudnns_attention_leaves_the_convolution_beside_it_alone(folder):
    def targets(name):
        return {op.target for op in open_capture(folder / name).program(0).program.walk()}

    assert targets("cudnn") - targets("xla") == {"__cudnn$fmhaSoftmax"}
    assert "__cudnn$convForward" in targets("cudnn")


def test_updates_that_collide_take_turns_and_most_slowly_in_16_bits(plan):
    """The times are from openxla/xla#26371."""
    assert plan("bf16").wall_ms == pytest.approx(18.2, rel=0.1)
    assert plan("f32").wall_ms == pytest.approx(0.96, rel=0.1)
    assert [x.code for x in plan("bf16").findings] == ["slow-op"]
    assert plan("unique").findings == []


def test_a_loop_of_tiny_kernels_waits_for_the_host_to_launch_them(plan):
    """The time is from QuantEcon/lecture-python-programming#440."""
    loop = plan("scan-1")

    assert loop.wall_ms == pytest.approx(8.2, rel=0.1)
    assert loop.step.idle_ms > 0.3 * loop.wall_ms
    assert plan("scan-10").wall_ms < loop.wall_ms / 4


def test_a_transposed_convolutions_gradient_is_slow_until_its_input_is_padded(plan):
    """The time is from jax-ml/jax#31662."""
    assert plan("dilated").wall_ms == pytest.approx(48.6, rel=0.1)
    assert "`jax.lax.pad`" in plan("dilated").findings[0].message
    assert plan("padded").wall_ms < plan("dilated").wall_ms / 20


def test_a_step_may_name_its_own_explicit_mesh(plan):
    assert [(x.kind, x.axes) for x in plan("explicit").collectives] == [("all-reduce", ["tp"])]


@pytest.mark.parametrize(
    ("name", "least_ms"),
    [
        ("two-keys", 120 * 2 * 2**29 / 3.35e9),  # XLA launches 120 kernels, which read and write.
        ("gather", 2**27 * 32 / 3.35e9),
        ("depthwise", 197e9 / 67e9),
    ],
)
def test_no_kernel_is_faster_than_the_units_that_it_runs_on(folder, name, least_ms):
    assert least_ms < nnxprof.load(folder / name).wall_ms < 2 * least_ms


def test_a_kernel_that_cannot_be_timed_is_named(folder):
    (notice,) = (x for x in nnxprof.load(folder / "eigh").warnings if x.code == "opaque-kernels")

    assert "`eigh`" in notice.message
    assert "cost_estimate" not in notice.message


def test_a_step_may_make_its_own_mesh(folder):
    assert nnxprof.load(folder / "made-mesh").memory().output_bytes == 2**21 / 8
