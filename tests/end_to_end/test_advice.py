"""Findings about a model's own kernels: on the H200's recordings, and in plans with the cure."""

import pytest

import nnxprof
from support import compilers, h200

CODES = {"unfused-attention", "extra-flops", "weight-casts", "slow-op", "unusable-donation"}

PLANS = """
import os, sys, jax, jax.numpy as jnp, nnxprof
from flax import linen as nn, nnx
from support import workloads as w
from support.plans import abstract_mesh, shaped

def save(name, *call, on="H200"):
    nnxprof.plan(*call, on=on).save(f"{sys.argv[1]}/{name}")

for code in ("extra-flops", "weight-casts", "slow-op", "no-donation"):
    for name, workload in zip((code, f"{code}.cured"), w.CURES[code]):
        save(name, workload.step, *w.placed(workload, w.Sizes(), nnxprof.devices("H200"))[1])

class Grouped(nn.Module):
    fused: bool
    cap: float = 0

    def __call__(self, q, k):
        if self.fused:
            return jax.nn.dot_product_attention(q, k, k, implementation="cudnn")
        scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(4, 2048, 2, 4, 128), k)
        scores = jnp.tanh(scores / self.cap) * self.cap if self.cap else scores
        weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(q.dtype)
        return jnp.einsum("bkgts,bskd->btkgd", weights, k).reshape(q.shape)

for name, fields in {"einsums": [False], "einsums.cured": [True], "capped": [False, 50.0]}.items():
    save(name, Grouped(*fields), shaped(4, 2048, 8, 128), shaped(4, 2048, 2, 128))

dense = nn.Dense(8192, dtype=jnp.bfloat16)
for name, dtype in (("linen-casts", jnp.float32), ("linen-casts.cured", jnp.bfloat16)):
    save(name, dense.clone(param_dtype=dtype), shaped(1, 8192))

layer = nnx.eval_shape(lambda: nnx.Linear(4096, 4096, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
for name, spec in (("replicas", ()), ("replicas.cured", ("data",))):
    save(name, layer, shaped(16384, 4096, mesh=abstract_mesh(8), spec=spec), on="8xH200")

for name, dtype in (("donation", jnp.bfloat16), ("donation.cured", jnp.float32)):
    step = jax.jit(lambda state: {"moment": (state["moment"] * 2).astype(dtype)}, donate_argnums=0)
    save(name, step, {"moment": shaped(8192, 8192, dtype=jnp.float32)})
"""


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    compilers.require("gpu")
    folder = tmp_path_factory.mktemp("advice")
    compilers.run("-c", PLANS, folder)
    return lambda name: nnxprof.load(folder / name)


def found(profile, code):
    return [finding for finding in profile.findings if finding.code == code]


@pytest.mark.parametrize(
    ("model", "code", "path"),
    [
        ("transformer", "unfused-attention", "/attn"),
        ("experts", "extra-flops", "/mlp"),
        ("decode", "weight-casts", ""),
        ("conv", "slow-op", "ConvNet"),
    ],
)
def test_each_recording_has_its_finding(model, code, path):
    assert path in found(h200.recorded(f"{model}.warm"), code)[0].path


def test_fused_attention_saves_what_was_at_stake_and_leaves_no_finding():
    stored, fused = (h200.recorded(f"{name}.warm") for name in ("transformer", "flash"))
    before, after = (
        x.modules["Transformer/blocks.0/attn"].total_ms / x.steps for x in (stored, fused)
    )
    (finding,) = found(stored, "unfused-attention")

    assert 0.5 < (before - after) / (finding.at_stake_ms / 2) < 2  # It has two layers.
    assert CODES.isdisjoint(x.code for x in fused.findings)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("einsums", "unfused-attention"),
        ("extra-flops", "extra-flops"),
        ("replicas", "extra-flops"),
        ("weight-casts", "weight-casts"),
        ("linen-casts", "weight-casts"),
        ("slow-op", "slow-op"),
        ("no-donation", "no-donation"),
    ],
)
@pytest.mark.long
def test_the_cure_removes_the_finding_and_saves_about_what_was_at_stake(plan, name, code):
    before, after = plan(name), plan(f"{name}.cured")
    worst = found(before, code)[0]
    at_stake = worst.at_stake_ms

    assert worst.path not in [finding.path for finding in found(after, code)]
    assert at_stake / 2 < before.wall_ms - after.wall_ms < at_stake * 2


@pytest.mark.long
def test_the_advice_says_when_the_fused_kernel_cannot_do_what_the_layer_does(plan):
    assert "cap" in found(plan("capped"), "unfused-attention")[0].message
    assert "cap" not in found(plan("einsums"), "unfused-attention")[0].message


@pytest.mark.long
def test_a_donated_array_whose_dtype_changes_is_named(plan):
    (finding,) = found(plan("donation"), "unusable-donation")

    assert "moment" in finding.message
    assert "bf16" in finding.message
    assert found(plan("donation.cured"), "unusable-donation") == []


def test_the_costliest_op_says_what_it_computes(nnxprof_command):
    _, printed, _ = nnxprof_command("report", h200.file_of("transformer.warm"), "--ops", "--top", 1)

    assert "softmax, backward, f32[8,8,512,512]" in printed.splitlines()[1]


@pytest.mark.parametrize("model", ["transformer", "fsdp", "conv", "experts", "decode", "flash"])
def test_the_default_table_fits_in_110_characters(model):
    tables = str(h200.recorded(f"{model}.warm")).partition("Finding:")[0]

    assert max(map(len, tables.splitlines())) <= 110
