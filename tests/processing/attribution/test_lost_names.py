"""Products whose names XLA drops, and work that never ran, in real captures."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from nnxprof.processing.program.model import Op
from nnxprof.processing.program.opcodes import is_collective
from support.traces import cpu_trace, op, profile_of


class Block(nnx.Module):
    def __init__(self, rngs):
        self.split = nnx.Einsum("BTD,NDH->BTNH", (4, 256, 64), rngs=rngs)
        self.join = nnx.Einsum("BTNH,NHD->BTD", (4, 64, 256), rngs=rngs)
        self.dense = nnx.Linear(256, 256, use_bias=False, rngs=rngs)

    def __call__(self, x):
        x = x + self.join(jnp.tanh(self.split(x)))
        return x + nnx.gelu(self.dense(x))


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit])
def test_at_batch_1_each_product_stays_with_the_weight_that_it_reads(record, jit):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(64, 256, rngs=rngs), Block(rngs), Block(rngs))

    rows = record(jit(lambda model, x: model(x)), model, jnp.ones((1, 1), int)).modules

    for path in (f"Sequential/layers.{n}/{x}" for n in (1, 2) for x in ("split", "join", "dense")):
        assert rows[path].flops == pytest.approx(2 * 256 * 256, rel=0.01)
        assert rows[path].model_flops == 2 * 256 * 256
    assert rows["Sequential/layers.0"].flops < 1000


def test_flops_and_bytes_that_a_neighbour_gave_are_marked():
    nameless = op("add.1", at=0)
    named = op("add.2", "Net", at=1, reads=("add.1",))

    row = profile_of(cpu_trace(nameless, named)).modules["Net"]

    assert (row.flops, row.estimated_flops) == (2000, 1000)
    assert (row.bytes_moved, row.estimated_bytes) == (12000, 4000)


def test_a_branch_that_is_not_taken_has_no_flops(record):
    def maybe(layer, taken, x):
        return nnx.cond(taken, lambda layer, x: layer(x), lambda layer, x: x, layer, x + 1) * 2

    layer, x = nnx.Linear(512, 512, use_bias=False, rngs=nnx.Rngs(0)), jnp.ones((512, 512))
    rows = [record(nnx.jit(maybe), layer, taken, x).modules["Linear"] for taken in (False, True)]

    assert [(row.flops, row.model_flops) for row in rows] == [(0, 0), (2 * 512**3,) * 2]


def test_a_host_callbacks_send_is_no_collective():
    sends = [Op("send.1", "send", (), attributes={"is_host_transfer": x}) for x in (True, False)]

    assert list(map(is_collective, sends)) == [False, True]
