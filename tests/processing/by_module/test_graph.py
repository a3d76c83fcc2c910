"""The graph is the real dataflow, from a jaxpr and from compiled HLO alike."""

import json
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import nnxprof
from nnxprof._api.programs import build_graph

X = jax.ShapeDtypeStruct((2, 4, 8), jnp.float32)


class Net(nnx.Module):
    """Layers `a`, `b` and `c`, wired by a function."""

    def __init__(self, wiring):
        self.a, self.b, self.c = (nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0)) for _ in "abc")
        self.wiring = wiring

    def __call__(self, x, y=None):
        return self.wiring(self, x) if y is None else self.wiring(self, x, y)


@pytest.fixture(params=["jaxpr", "hlo"])
def graph_of(request):
    def build(model, *args, depth=None):
        info = nnxprof.inspect(model, *args)
        if request.param == "jaxpr":
            return info.graph(depth)
        program = info._traced.hlo
        for op, argument in zip(hlo_parameters(program), info._traced.arguments, strict=True):
            op.op_name = f"{argument.name}.value" if argument.role != "input" else argument.name
        return build_graph(program, info._attributor(program), depth, None)

    return build


def hlo_parameters(program):
    parameters = [op for op in program.entry.ops if op.opcode == "parameter"]
    return sorted(parameters, key=lambda op: op.attributes["parameter_number"])


def arrows(graph):
    labels = {node.id: node.label for node in graph.nodes}
    return {f"{labels[edge.source]} > {labels[edge.target]}" for edge in graph.edges}


def test_a_chain_has_shapes_and_neither_weights_nor_activations(graph_of):
    graph = graph_of(Net(lambda net, x: net.b(nnx.relu(net.a(x))).astype(jnp.bfloat16)), X)

    assert [tuple(edge) for edge in graph.edges] == [
        ("[input x]", "Net/a", (2, 4, 8), "f32"),
        ("Net/a", "Net/b", (2, 4, 8), "f32"),
        ("Net/b", "[output]", (2, 4, 8), "f32"),
    ]


def test_a_residual_connection_goes_around_its_branch(graph_of):
    def wiring(net, x):
        h = net.a(x)
        h = h + net.b(h)
        return net.c(h * h.sum(-1, keepdims=True) + jnp.tanh(h).max(-1, keepdims=True))

    graph = graph_of(Net(wiring), X)

    (join,) = (node for node in graph.nodes if node.kind == "ops")
    assert join.label.startswith("add")
    expected = {"x > a", "a > b", "a > add", "b > add", "add > c", "c > output"}
    assert {arrow.replace(join.label, "add") for arrow in arrows(graph)} == expected


def test_modules_that_only_run_one_after_another_are_not_connected(graph_of):
    graph = graph_of(Net(lambda net, x, y: (net.a(x), net.b(y), net.c(x))), X, X)

    assert arrows(graph) == {
        *("x > a", "y > b", "x > c"),
        *("a > output 0", "b > output 1", "c > output 2"),
    }


def test_a_shared_module_is_one_node_with_the_edges_of_both_calls(graph_of):
    graph = graph_of(Net(lambda net, x: net.a(net.b(net.a(x)))), X)

    assert arrows(graph) == {"x > a", "a > b", "b > a", "a > output"}


def test_data_is_followed_through_a_loop_and_around_it(graph_of):
    def wiring(net, x, y):
        def step(carry, _):
            return (net.b(net.a(carry[0])), net.c(carry[1])), None

        return lax.scan(step, (x, y), length=3)[0]

    graph = graph_of(Net(wiring), X, X)

    assert arrows(graph) == {"x > a", "a > b", "b > a", "b > output 0", "y > c", "c > output 1"}


def test_data_is_followed_through_calls_and_branches(graph_of):
    def wiring(net, x, y):
        first, second = jax.jit(lambda x, y: (y, net.a(x)))(x, y)
        return lax.cond(x[0, 0, 0] > 0, lambda: net.b(first), lambda: net.c(second))

    graph = graph_of(Net(wiring), X, X)

    assert arrows(graph) == {"x > a", "y > b", "a > c", "b > output", "c > output"}


def test_a_table_that_reads_no_input_is_still_a_node(graph_of):
    graph = graph_of(Net(lambda net, x: net.b(x + net.a(jnp.eye(4, 8)))), X)

    assert arrows(graph) == {"x > add", "a > add", "add > b", "b > output"}


def test_a_collapsed_module_has_the_shape_that_it_returns(graph_of):
    def pooled():
        return Net(lambda net, x: net.b(net.a(x))[:, ::2])

    model = nnx.Sequential(pooled(), pooled())

    graphs = [graph_of(model, X, depth=depth) for depth in (0, 1, 2)]

    assert [[node.id for node in graph.nodes if node.kind == "module"] for graph in graphs] == [
        ["Sequential"],
        ["Sequential/layers.0", "Sequential/layers.1"],
        [f"Sequential/layers.{number}/{name}" for number in "01" for name in "ab"],
    ]
    assert [edge.shape for edge in graphs[1].edges] == [(2, 4, 8), (2, 2, 8), (2, 1, 8)]


def test_the_graph_of_a_gradient_is_that_of_its_forward_pass():
    model = Net(lambda net, x: net.b(net.a(x)))

    info = nnxprof.inspect(lambda net, x: nnx.value_and_grad(lambda n: n(x).sum())(net), model, X)

    assert arrows(info.graph()) == {"x > a", "a > b", "b > output"}


def test_the_ops_inside_a_module_sit_between_its_neighbours():
    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=nnx.Rngs(0)) for _ in range(3)))

    graph = nnxprof.inspect(model, X).graph(ops="Sequential/layers.1")

    assert arrows(graph) == {
        "layers.0 > dot_general",
        "model.layers.1.kernel > dot_general",
        "model.layers.1.bias > reshape",
        "dot_general > add",
        "reshape > add",
        "add > layers.2",
    }


AWKWARD = ['say "hi"', "back\\", "a -> b; }", "<b>&amp;", "end", "naïve 名", "%%|`#1;", "\\N\n"]


@pytest.fixture(scope="module")
def awkward_graph():
    class Awkward(nnx.Module):
        def __init__(self):
            self.parts = nnx.Dict({name: Net(lambda net, x: net.a(x)) for name in AWKWARD})

        def __call__(self, x):
            for name in AWKWARD:
                x = self.parts[name](x)
            return x

    return nnxprof.inspect(Awkward(), X).graph


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
@pytest.mark.parametrize("depth", [1, 2])
def test_graphviz_draws_awkward_names_as_they_are(awkward_graph, depth):
    graph = awkward_graph(depth)

    done = subprocess.run(["dot", "-Tjson"], input=graph.to_dot().encode(), capture_output=True)

    assert (done.returncode, done.stderr) == (0, b"")
    drawn = json.loads(done.stdout)
    texts = {op.get("text") for part in drawn["objects"] for op in part["_ldraw_"]}
    assert texts >= {"parts." + name.replace("\n", "\\n") for name in AWKWARD}
    assert len(drawn["edges"]) == len(graph.edges) == len(AWKWARD) + 1


def test_mermaid_gets_no_character_that_it_would_act_on(awkward_graph):
    text = awkward_graph(1).to_mermaid()

    labels = re.findall(r'^ *n\d+\["(.*)"\]$', text, re.MULTILINE)

    assert not re.search(r'["#&<>`|%\\]', re.sub(r"#\d+;", "", "".join(labels)))
    decoded = [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) for label in labels]
    assert decoded == ["parts." + name.replace("\n", "\\n") for name in AWKWARD]
    assert text.count("-->|") == len(AWKWARD) + 1


def test_json_has_the_same_nodes_and_edges(awkward_graph):
    graph = awkward_graph(1)

    data = json.loads(graph.to_json())

    assert [tuple(node.values()) for node in data["nodes"]] == list(graph.nodes)
    assert data["edges"][0] == {
        "source": "[input x]",
        "target": 'Awkward/parts.say "hi"',
        "shape": [2, 4, 8],
        "dtype": "f32",
    }
