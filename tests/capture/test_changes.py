"""Each change gives the very program that its printed edits give. Nothing is compiled."""

# ruff: noqa: E501

from collections import Counter
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import nnxprof
from nnxprof.capture.changes.attention import FusedAttention
from nnxprof.capture.changes.bfloat16 import Bfloat16
from nnxprof.capture.changes.change import Tracing, defined
from nnxprof.capture.changes.remat import Remat, RematPolicy
from nnxprof.capture.changes.sharding import PinActivations
from nnxprof.capture.changes.transforms import Donate, Unroll
from nnxprof.capture.inspection.targets import as_target
from nnxprof.capture.inspection.tracing import trace_target
from nnxprof.capture.internals.releases import jaxprs_in_params
from nnxprof.processing.program.score_steps import ScoreSteps
from nnxprof.report.terminal.lines import plain
from nnxprof.report.terminal.tuning import change_lines
from support import cures, drafts

MESH = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
NNX = """
class Net(nnx.Module):
    def __init__(self, rngs):
        {}
    def __call__(self, x):
        {}
def step(model, x): return nnx.grad(lambda model: jax.tree.leaves(model(x))[0].sum())(model)
def arguments(): return Net(nnx.Rngs(0)), jnp.ones((4, 8, 8))
""".format
LINEN = """
{}
class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        {}
def step(params, x): return jax.grad(lambda params: Net().apply(params, x).sum())(params)
def arguments(): return Net().init(KEY, jnp.ones((4, 8, 8))), jnp.ones((4, 8, 8))
""".format
TWO = "self.a, self.b = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs{})".format


def bfloat16(modules):
    return Bfloat16(modules)


def pin(modules):
    return PinActivations(("data",))


def policy(modules):
    return RematPolicy("dots_saveable")


def fused(line):
    source = f"draft.py:{len(drafts.HEAD.splitlines()) + line}"
    return lambda modules: FusedAttention({source: ScoreSteps(["causal"], 1)}, True)


def unroll(line):
    return lambda modules: Unroll({f"draft.py:{len(drafts.HEAD.splitlines()) + line}": 4})


# The source, the changes, and a piece of what they print.
CASES = {
    "a list in a loop": (NNX("self.all = nnx.List([nnx.Linear(8, 8, rngs=rngs) for _ in range(2)])", "for layer in self.all: x = layer(x)\n        return x"), [bfloat16, pin], "x = pin_to_batch(layer(x))"),
    "appended layers": (NNX("self.all = nnx.List([])\n        self.all.append(nnx.Conv(8, 8, 3, rngs=rngs))", "return self.all[0](x)"), [bfloat16], "3, rngs=rngs, dtype=jnp.bfloat16))"),
    "unpacked keywords": (NNX("options = dict(rngs=rngs, dtype=None)\n        self.a = nnx.Linear(8, 8, **options)", "return self.a(x) + 1"), [bfloat16], "**dict(options, dtype=jnp.bfloat16)"),
    "a router that is wide on purpose": (NNX(TWO(", dtype=jnp.float32").replace("self.a, self.b = ", "self.a = ").replace("), nnx", ")\n        self.b = nnx"), "return self.a(x) * self.b(x)"), [bfloat16], "+ self.a = "),
    "a tuple as the result": (NNX(TWO(""), "return self.a(x), self.b(x)"), [bfloat16], "return to_float32((self.a(x), self.b(x)))"),
    "three changes to one call": (NNX(TWO(""), "return self.b(self.a(x))"), [bfloat16, pin, lambda _: Remat({"Net/b": "full"}, is_given=False)], "pin_to_batch(nnx.remat("),
    "a partial": (LINEN("dense = partial(nn.Dense, use_bias=False)", "return dense(8)(dense(8)(x))"), [bfloat16, pin], "use_bias=False, dtype=jnp.bfloat16)"),
    "a partial that is passed on": (LINEN("class Block(nn.Module):\n    dense: type\n    @nn.compact\n    def __call__(self, x): return self.dense(8)(x)", "return Block(partial(nn.Dense, use_bias=False))(x)"), [bfloat16], "use_bias=False, dtype=jnp.bfloat16)"),
    "queries that a rotation has widened": (NNX(TWO(""), "q = self.a(x)[:, :, None] * jnp.ones(8)\n        return jax.nn.dot_product_attention(q, q, self.b(x)[:, :, None], is_causal=True)"), [bfloat16, fused(7)], 'q.astype(jnp.bfloat16), self.b(x)[:, :, None], is_causal=True, implementation="cudnn")'),
    "a subclass": ("class Mine(nnx.Linear):\n    def __init__(self, rngs):\n        super().__init__(8, 8, rngs=rngs)" + NNX("self.a = Mine(rngs)", "return self.a(x)"), [bfloat16], "super().__init__(8, 8, rngs=rngs, dtype=jnp.bfloat16)"),
    "a time step and a small table": (LINEN("", "return nn.Dense(8)(nn.Dense(8)(x[..., :1]) + nn.Embed(4, 8)(jnp.arange(8) % 4))"), [bfloat16], "+ return nn.Dense(8, dtype=jnp.bfloat16)(nn.Dense(8)(x[..., :1]) + nn.Embed(4, 8)("),
    "a lifted class": (LINEN("", "return nn.remat(nn.Dense)(8)(x)"), [bfloat16, policy], "(8, dtype=jnp.bfloat16)(x)"),
    "an RNN": (LINEN("", "return nn.RNN(nn.GRUCell(8))(x)"), [unroll(6), bfloat16], "nn.RNN(nn.GRUCell(8, dtype=jnp.bfloat16), unroll=4)"),
    "fori_loop": (NNX(TWO(""), "return jax.lax.fori_loop(0, 8, lambda _, x: x * x, self.a(x))"), [unroll(6)], "self.a(x), unroll=4)"),
    "a bare decorator in a scan": (NNX(TWO(""), "@jax.checkpoint\n        def f(x, _): return jnp.sin(x @ x), None\n        return jax.lax.scan(f, self.a(x), length=2)[0]"), [policy], "@functools.partial(jax.checkpoint, policy="),
    "equinox under vmap": (drafts.EQUINOX.replace("8, T, D", "4, T, D"), [pin, bfloat16, policy], 'jax.vmap(model, spmd_axis_name="data")'),
}  # fmt: skip


def ops_of(jaxpr):
    for eqn in jaxpr.eqns:
        options = [eqn.params.get(x) for x in ("unroll", "sharding", "policy")]
        yield eqn.primitive.name, str(sorted(str(x.aval) for x in eqn.outvars)), str(options)
        for inner in jaxprs_in_params(eqn.params):
            yield from ops_of(inner)


def traced(module, changes=()):
    tracing, arguments = Tracing(changes), module.arguments()
    with jax.sharding.use_abstract_mesh(MESH), cures.without_cudnn(), tracing.in_force():
        found = trace_target(tracing.on_step(as_target(module.step, arguments, {}, None, None)))
    remat = next((x for x in tracing.changes if isinstance(x, Remat)), Remat({}))
    plan = SimpleNamespace(
        changes=tracing.finish(), remat_sites=remat.sites, added_remat=remat.policies
    )
    ops = Counter(ops_of(found.closed_jaxpr.jaxpr))
    return SimpleNamespace(ops=ops, modules=found.modules, printed=plain(list(change_lines(plan))))


def changed(source, makers, folder):
    module = drafts.imported(source, folder, cures.small)
    first = traced(module)
    return module, first, traced(module, [make(first.modules) for make in makers])


@pytest.mark.parametrize("name", CASES)
def test_the_edits_give_the_changed_program(name, tmp_path):
    source, makers, piece = CASES[name]

    module, first, tried = changed(source, makers, tmp_path)
    edited = drafts.imported(drafts.followed(source, tried.printed)[0], tmp_path, cures.small)

    assert piece in tried.printed
    assert tried.ops != first.ops
    assert traced(edited).ops == tried.ops
    assert traced(module).ops == first.ops


def test_a_statement_of_several_lines_is_printed_on_one(tmp_path):
    source = NNX("self.a = nnx.Linear(\n8,  # wide\n8,\nrngs=rngs,\n)", "return self.a(x)")

    *_, tried = changed(source, [bfloat16], tmp_path)

    assert "+ self.a = nnx.Linear(8, 8, rngs=rngs, dtype=jnp.bfloat16)\n" in tried.printed


def test_a_line_whose_calls_need_different_edits_gets_words(tmp_path):
    source = NNX(
        TWO(""), "f = lambda layer, x: layer(x)\n        return f(self.a, x) + f(self.b, x[0])"
    )

    *_, tried = changed(source, [pin], tmp_path)

    assert "around the module's call, but only for Net/a." in tried.printed


def test_a_change_with_nothing_to_change_says_so(tmp_path):
    with pytest.raises(nnxprof.NnxprofError, match="no remat with another policy"):
        changed(NNX(TWO(""), "return self.a(x)"), [policy], tmp_path)


@pytest.mark.parametrize("length", [6, 7])
@pytest.mark.parametrize("tuned_with", ["no mask", "a causal mask"])
def test_an_attention_function_serves_the_models_other_callers(tuned_with, length):
    q, k, v = jax.random.normal(jax.random.key(0), (3, 2, length, 2, 8))
    causal, padding = nn.make_causal_mask(q[..., 0, 0]), jnp.arange(length)[None, None, None] < 4
    is_causal, narrow = tuned_with == "a causal mask", q.astype(jnp.bfloat16)
    steps, mask = ScoreSteps(["causal"] * is_causal, 1), causal if is_causal else None
    _, source = FusedAttention({}, True)._function_for(steps, narrow, narrow, mask)
    calls = [(q, None), (q, causal), (q[:, :1], padding), *[(q, padding)] * (not is_causal)]

    with cures.without_cudnn():
        for query, mask in calls:
            expected = nn.dot_product_attention(query, k, v, mask=mask)
            np.testing.assert_allclose(defined(source)(query, k, v, mask=mask), expected, atol=1e-5)


def test_a_donated_argument_that_shares_its_arrays_is_copied_first():
    params, step = {"w": jnp.ones(1024)}, jax.jit(lambda params, ema: (params, ema))
    tracing = Tracing([Donate({"params": (4096, 4096), "ema": (4096, 4096)})])

    tracing.on_step(as_target(step, (params, params), {}, None, None))

    words = [edit.words for edit in tracing.finish()[0].edits]
    assert sum("`ema = jax.tree.map(jnp.copy, ema)`" in x for x in words) == 1
    assert not any("copy, params" in x for x in words)
