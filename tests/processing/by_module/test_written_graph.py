"""A capture's graph is the dataflow as written, whatever XLA made of it."""

import jax
import jax.numpy as jnp
from flax import nnx

import nnxprof
from support.layers import WIDTH, X, call, linear, loss


class Masked(nnx.Module):
    def __init__(self):
        self.fc = linear()

    def __call__(self, x, tokens):
        return self.fc(jnp.where((tokens > 0)[:, None], x, 0).astype(jnp.bfloat16))


class Stack(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([Masked() for _ in range(4)])

    def __call__(self, x, tokens):
        for layer in self.layers:
            x = layer(x, tokens)
        return x


def test_a_mask_that_xla_computes_once_joins_no_layers(record):
    def predict(model, x, tokens):
        return model(x, tokens)

    model, tokens = Stack(), jnp.arange(len(X))

    graph = record(nnx.jit(predict), model, X, tokens).graph(depth=1)

    assert set(graph.edges) == set(nnxprof.inspect(model, X, tokens).graph(depth=1).edges)
    assert [x.target for x in graph.edges if x.source == "Stack/layers.0"] == ["Stack/layers.1"]


def normalised():
    return nnx.Sequential(linear(), nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0)), linear())


def test_running_statistics_are_no_outputs(record):
    graph = record(nnx.jit(call), normalised(), X).graph()

    assert [x.source for x in graph.edges if x.target.startswith("[")] == ["Sequential/layers.2"]


def test_an_update_by_hand_is_no_part_of_the_forward_pass(record):
    def train(model, x):
        value, gradients = nnx.value_and_grad(loss)(model, x)
        weights = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients))
        return value

    graph = record(nnx.jit(train), normalised(), X).graph()

    assert [x.kind for x in graph.nodes] == ["input", *["module"] * 3, "output"]
