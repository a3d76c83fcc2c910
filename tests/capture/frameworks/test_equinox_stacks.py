"""Equinox's modules have no tag, so a copy is named by where its weights came from."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import nnxprof
from nnxprof.capture.scopes import naming
from support.layers import BOTH, FORWARD, WIDTH, X, besides_recompute, leaves

LAYER = WIDTH**2


class Dense(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return x @ self.weight.astype(x.dtype)


class Block(eqx.Module):
    fc: Dense
    drop: eqx.nn.Dropout

    def __call__(self, x):
        return self.drop(jnp.tanh(self.fc(x)), inference=True)


def block(*stacked):
    return Block(Dense(jnp.ones((*stacked, WIDTH, WIDTH))), eqx.nn.Dropout(0.5))


class Net(eqx.Module):
    encoder: Block
    decoder: Block
    apply: object = eqx.field(static=True)

    def __call__(self, x):
        return self.apply(self.decoder, self.apply(self.encoder, x)[:10])


def map_arrays(function, *modules):
    return jax.tree.map(lambda *x: function(*x) if eqx.is_array(x[0]) else x[0], *modules)


def scan(stack, x, around=lambda body: body, change=lambda layer: layer):
    arrays, rest = eqx.partition(stack, eqx.is_array)

    def body(x, layer):
        return change(eqx.combine(layer, rest))(x), None

    return jax.lax.scan(around(body), x, arrays)[0]


def layer_of(stack, index):
    return map_arrays(lambda weight: weight[index], stack)


def python_loop(stack, x):
    for index in range(len(stack.fc.weight)):
        x = layer_of(stack, index)(x)
    return x


def flat(stack, x):
    def body(x, weight):
        return eqx.tree_at(lambda layer: layer.fc.weight, stack, weight)(x), None

    return jax.lax.scan(body, x, stack.fc.weight)[0]


def through(transform):
    return lambda layer: lambda x: transform(lambda layer, x: layer(x))(layer, x)


SPELLINGS = {
    "partition and combine": scan,
    "jax.checkpoint": lambda stack, x: scan(stack, x, around=jax.checkpoint),
    "filter_checkpoint": lambda stack, x: scan(stack, x, change=through(eqx.filter_checkpoint)),
    "filter_jit": lambda stack, x: scan(stack, x, change=through(eqx.filter_jit)),
    "cast": lambda stack, x: scan(map_arrays(lambda w: w.astype(jnp.bfloat16), stack), x),
    "inference_mode": lambda stack, x: scan(eqx.nn.inference_mode(stack), x),
    "tree_at": flat,
    "a Python loop": python_loop,
    "fori_loop": lambda stack, x: jax.lax.fori_loop(0, 3, lambda i, x: layer_of(stack, i)(x), x),
    "filter_vmap": lambda stack, x: eqx.filter_vmap(lambda member: member(x))(stack).sum(0),
}


def loss(model, x):
    return (model(x) ** 2).sum()


def rows(function, *arguments):
    """What a capture would record of each module. Nothing is compiled."""
    with naming() as registry:
        eqx.filter_eval_shape(function, *arguments)
    assert registry.take_warnings() == []
    return registry.modules()


def paths(*stacks):
    return {"Net"} | {f"Net/{x}{below}" for x in stacks for below in ("", "/fc", "/drop")}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_two_equal_stacks_each_get_their_own_row(spelling):
    model = Net(block(3), block(3), SPELLINGS[spelling])

    found = rows(eqx.filter_jit(eqx.filter_grad(loss)), model, X)

    assert set(found) == paths("encoder", "decoder")
    assert found["Net"].params == 6 * LAYER
    for name, batch in (("encoder", 40), ("decoder", 10)):
        stack = found[f"Net/{name}"]
        assert (stack.repeats, stack.params) == (3, 3 * LAYER)
        assert stack.inputs == (f"f32[{batch},{WIDTH}]",)
        assert found[f"Net/{name}/fc"].repeats is None


class Stacks(eqx.Module):
    short: Dense
    long: Dense

    def __call__(self, x):
        x, _ = jax.lax.scan(apply_layer, x, self.short)
        return jax.lax.scan(apply_layer, x, self.long)[0]


def apply_layer(x, layer):
    return layer(x), None


def test_stacks_that_are_scanned_as_they_are_by_one_function_are_told_apart(record):
    model = Stacks(block(2).fc, block(5).fc)

    profile = record(eqx.filter_jit(eqx.filter_grad(loss)), model, X)
    eager = record(model, X)

    assert besides_recompute(profile) == {"Stacks/short": BOTH, "Stacks/long": BOTH}
    assert [profile.modules[f"Stacks/{x}"].repeats for x in ("short", "long")] == [2, 5]
    assert profile.modules["Stacks"].params == 7 * LAYER
    assert leaves(eager) == {"Stacks/*": FORWARD}  # Outside jit, JAX traces that function once.


class Group(eqx.Module):
    blocks: Block

    def __call__(self, x):
        return scan(self.blocks, x)


def test_a_stack_in_a_stack():
    model = Net(Group(block(2, 3)), Group(block(2, 3)), scan)

    found = rows(model, X)

    assert {x.partition("/")[0] for x in found} == {"Net"}
    assert [found[f"Net/decoder{x}"].repeats for x in ("", "/blocks", "/blocks/fc")] == [2, 3, None]
    assert (found["Net/decoder/blocks"].calls, found["Net"].params) == (6, 12 * LAYER)
    assert nnxprof.inspect(model, X).modules["Net/encoder/blocks/fc"].flops == 12 * 40 * LAYER


@pytest.mark.parametrize("change", [lambda layer: layer, lambda layer: layer.fc])
def test_a_stack_that_the_loss_scans(change):
    step = eqx.filter_grad(lambda model, x: scan(model.decoder, x, change=change).sum())

    found = rows(step, Net(block(3), block(3), scan), X)

    assert {x.partition("/")[0] for x in found} == {"Net"}
    assert [x.repeats for path, x in found.items() if "decoder" in path and x.repeats] == [3]
    assert found["Net/decoder/fc"].params == 3 * LAYER
    assert [x for x, row in found.items() if "encoder" in x and row.calls] == []


@pytest.mark.parametrize("apply", [scan, python_loop])
def test_a_stack_that_is_the_whole_model(apply):
    found = rows(eqx.filter_grad(lambda stack, x: apply(stack, x).sum()), block(3), X)

    assert set(found) == {"Block", "Block/fc", "Block/drop"}
    assert (found["Block"].repeats, found["Block"].params) == (3, 3 * LAYER)


def test_a_stack_is_named_if_the_jit_closes_over_it_and_not_if_it_is_passed():
    model = Net(block(3), block(3), scan)

    assert rows(lambda x: scan(model.decoder, x), X)["Net/decoder"].repeats == 3
    assert "Net" not in rows(scan, model.decoder, X)  # The encoder would get the same executable.


def test_a_stack_of_another_model_does_not_take_the_name_of_an_equal_one():
    def step(model, teacher, x):
        return Net(model.encoder, model.decoder, lambda _, x: scan(teacher, x))(x)

    found = rows(step, Net(block(3), block(3), None), block(3), X)

    assert [x for x, row in found.items() if "coder" in x and row.calls] == []
    assert any(x.endswith("Block/fc") for x in found)


def test_layers_that_are_stacked_for_each_call_share_a_row():
    def apply(layers, x):
        return scan(map_arrays(lambda *weights: jnp.stack(weights), *layers), x)

    found = rows(Net([block(), block()], [block(), block()], apply), X)

    called = {path for path, row in found.items() if row.calls}
    assert called == paths("encoder.*", "decoder.*")
    assert found["Net"].params == 4 * LAYER


def test_outside_jit_a_layer_is_named_only_if_one_stack_has_its_shapes(record):
    alone = record(Net(block(2), None, lambda stack, x: python_loop(stack, x) if stack else x), X)
    both = record(Net(block(2), block(2), python_loop), X)

    assert (alone.modules["Net/encoder"].repeats, alone.modules["Net"].params) == (2, 2 * LAYER)
    assert "Net/encoder/fc" in leaves(alone)
    assert "Net/*/fc" in leaves(both)
    assert not any("coder" in path for path in leaves(both))


class TrainState(eqx.Module):
    model: Block


def test_a_train_state_does_not_rename_its_model():
    found = rows(lambda state, x: eqx.filter_grad(loss)(state.model, x), TrainState(block()), X)

    assert set(found) == {"Block", "Block/fc", "Block/drop"}
