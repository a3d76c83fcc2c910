"""Ways to call a module in each library, and the pasting of a plan's edits into their source."""

import importlib.util
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import jax

NNX = """
import functools
import jax
import jax.numpy as jnp
from flax import nnx

class Block(nnx.Module):
    def __init__(self, seed):
        self.w = nnx.Param(jnp.eye(8) * (1 + seed / 7) + 0.1)
        self.seen = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x, mask=1, mode="eval", rngs=None, train=False, log=None):
        self.seen[...] += 1
        x = jnp.sin(x @ self.w[...]) * mask * (2 if mode == "train" else 1) * (3 if train else 1)
        if log is not None:
            log.append(x.sum())
        return x * jax.random.uniform(rngs()) if rngs is not None else x

    def encode(self, x):
        return jnp.cos(x @ self.w[...])

    def sized(self, x):
        return self.encode(x), 8

    def moments(self, x):
        return {"mean": self.encode(x), "logvar": x[:1]}

class Net(nnx.Module):
    def __init__(self):
        self.a, self.b = Block(0), Block(1)
        self.blocks = nnx.List([Block(2), Block(3)])
        self.stack = nnx.Sequential(Block(4), Block(5))
        self.scanned = jax.tree.map(lambda *x: jnp.stack(x), Block(6), Block(7))

    def __call__(self, x, rngs):
BODY
        return x.sum()

@nnx.jit
def step(model, rngs, x):
    found = nnx.value_and_grad(lambda model, rngs: model(x, rngs))(model, rngs)
    return found, nnx.state(model, nnx.BatchStat), nnx.state(rngs, nnx.RngCount)

def arguments():
    return Net(), nnx.Rngs(0), jnp.linspace(-1, 1, 64).reshape(8, 8)
"""

LINEN = """
import functools
import jax
import jax.numpy as jnp
from flax import linen as nn

class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train=False, mode="eval", noise=0, scanned=False):
        w = self.param("w", lambda key: jnp.eye(8) + 0.1)
        seen = self.variable("stats", "seen", jnp.zeros, ())
        seen.value += 1
        x = jnp.sin(x @ w + noise) * (2 if mode == "train" else 1)
        x = x * jax.random.uniform(self.make_rng("dropout")) if train else x
        return (x, None) if scanned else x

    def halved(self, x):
        return x / 2

class Net(nn.Module):
    train: bool = True

    @nn.compact
    def __call__(self, x):
BODY
        return x.sum()

@jax.jit
def step(variables, key, x):
    def loss(params):
        given = {**variables, "params": params}
        return Net().apply(given, x, rngs={"dropout": key}, mutable="stats")

    return jax.value_and_grad(loss, has_aux=True)(variables["params"])

def arguments():
    key, x = jax.random.key(0), jnp.linspace(-1, 1, 64).reshape(8, 8)
    shapes = jax.eval_shape(Net().init, {"params": key, "dropout": key}, x)
    return jax.tree.map(lambda x: jnp.full(x.shape, 0.1), shapes), key, x
"""

EQUINOX = """
import dataclasses
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

class Block(eqx.Module):
    w: jax.Array

    def __call__(self, x, other=0, mode="eval", times=1):
        for _ in range(int(times)):
            x = jnp.sin(x @ self.w + other) * (2 if mode == "train" else 1)
        return x

    def named(self, x):
        return jnp.cos(x @ self.w), "cosine", 8

    def first(self, named):
        return self(next(iter(named.values())))

    def attend(self, q, kv):
        return self(q) * (2 if kv is q else 1)

    def advance(self, x, context):
        context.total = context.total + x.sum()
        return self(x)

    def counted(self, x, state):
        return self(x), state.set(COUNT, state.get(COUNT) + 1)

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Context:
    total: float

COUNT = eqx.nn.StateIndex(jnp.zeros(()))

class Net(eqx.Module):
    a: Block
    blocks: list
    stack: Block

    def __call__(self, x):
BODY
        return x.sum()

@jax.jit
def step(model, x):
    return jax.value_and_grad(lambda model: model(x))(model)

def arguments():
    w = [jnp.eye(8) * (1 + n / 7) + 0.1 for n in range(5)]
    model = Net(Block(w[0]), [Block(w[1]), Block(w[2])], Block(jnp.stack(w[3:])))
    return model, jnp.linspace(-1, 1, 64).reshape(8, 8)
"""


class Shape(NamedTuple):
    template: str
    body: str  # Of `Net.__call__`.
    remat: dict  # By path below the root.

    @property
    def source(self):
        return self.template.replace("BODY", textwrap.indent(self.body, " " * 8))

    @property
    def add_remat(self):
        return {f"Net/{path}".rstrip("/"): policy for path, policy in self.remat.items()}


A, BLOCKS, LAYERS = {"a": "full"}, {"blocks.*": "full"}, {"Block_*": "full"}
LOOP = "for block in self.blocks:\n    x = block(x)"
LEAK = "import collections\nlog = collections.deque()\nx = self.a(x, log=log) + log.pop()"
SCAN = 'nn.scan(Block, variable_axes={"params": 0, "stats": 0}, in_axes=nn.broadcast, length=2, '
SCAN += 'split_rngs={"params": True, "dropout": True})'

WITH_CODE = {
    "a string": Shape(NNX, 'x = self.a(x, mode="train")  # A comment.', A),
    "the lambda's names": Shape(NNX, "m, arg0 = x > 0, 'train'\nx = self.a(2 * x, m, arg0)", A),
    "unpacked state": Shape(NNX, "options = dict(rngs=rngs)\nx = self.a(x, **options)", A),
    "unpacked flags": Shape(NNX, "rest = 2, 'train'\nx = self.a(x, *rest, **{'train': True})", A),
    "unpacked iterator": Shape(NNX, "x = self.a(*map(jnp.tanh, [x, x]), rngs=rngs)", A),
    "draws in order": Shape(
        NNX, "x = self.a(x * rngs.uniform(), rngs=rngs, mask=rngs.uniform()) * rngs.uniform()", A
    ),
    "computing attribute": Shape(NNX, "x = self.a(x.T, train=x.ndim == 2)", A),
    "nested and beside": Shape(
        NNX,
        "é = x; x = self.a(self.b(é), self.blocks[0](x)) + self.blocks[1](x)",
        {"a": "dots", "b": "full", "blocks.1": "dots_saveable"},
    ),
    "several lines": Shape(
        NNX, "x = x + self.a(  # Why.\n    self.b(x),\n\n    train=True,\n)", A | {"b": "full"}
    ),
    "a heading": Shape(NNX, "if self.a(x).ndim == 2:\n    x = self.b(x)", A | {"b": "full"}),
    "a method": Shape(NNX, "x = self.a.encode(x)", A),
    "a loop": Shape(NNX, "for i in (0, 1):\n    x = self.blocks[i](x, train=i > 0)", BLOCKS),
    "a comprehension": Shape(NNX, "x = sum([block(x) for block in self.blocks])", BLOCKS),
    "a whole Sequential": Shape(NNX, "x = self.stack(x)", {"stack": "full"}),
    "the root and a child": Shape(NNX, "x = self.a(x, rngs=rngs)", A | {"": "dots"}),
    "nnx.scan": Shape(
        NNX,
        "x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.scanned)",
        {"scanned": "dots"},
    ),
    "closed over": Shape(NNX, "x = jax.vmap(lambda row: self.a.encode(row))(x)", A),
    "another name": Shape(
        NNX.replace("nnx", "fx").replace("import fx", "import nnx as fx"), LOOP, BLOCKS
    ),
    "linen: a flag": Shape(LINEN, 'x = Block()(x, self.train, mode="train")', LAYERS),
    "linen: an f-string": Shape(
        LINEN, 'for i in (0, 1):\n    x = Block(name=f"at_{i}")(x, i > 0)', {"at_*": "dots"}
    ),
    "linen: nested": Shape(
        LINEN,
        'x = Block()(Block()(x, True), noise=jax.random.uniform(self.make_rng("dropout")))',
        LAYERS,
    ),
    "linen: shared": Shape(LINEN, "block = Block()\nx = block(block(x, True), True)", LAYERS),
    "equinox: scalars": Shape(EQUINOX, 'x = self.a(x, x, "train", times=2)', {"a": "dots"}),
    "equinox: a method": Shape(EQUINOX, "x, _, size = self.a.named(x)\nx = x[:size]", A),
    "equinox: vmap": Shape(EQUINOX, LOOP.replace("block(x)", "jax.vmap(block)(2 * x)"), BLOCKS),
    "equinox: a scan": Shape(
        EQUINOX,
        "arrays, rest = eqx.partition(self.stack, eqx.is_array)\n"
        "x, _ = jax.lax.scan(lambda x, a: (eqx.combine(a, rest)(x), None), x, arrays)",
        {"stack": "full"},
    ),
    "equinox: a State": Shape(
        EQUINOX,
        "x, state = self.a.counted(x, eqx.nn.State(COUNT).set(COUNT, x.sum()))\n"
        "x = x * state.get(COUNT)",
        A,
    ),
    "equinox: no import": Shape(
        EQUINOX.replace("import equinox as eqx", "from equinox import Module, nn").replace(
            "eqx.", ""
        ),
        LOOP,
        BLOCKS,
    ),
}

WITH_WORDS = {
    "some of a loop": Shape(NNX, LOOP, {"blocks.0": "full"}),
    "two policies": Shape(NNX, LOOP, {"blocks.0": "full", "blocks.1": "dots"}),
    "a function in the loop": Shape(NNX, "for f in (jnp.tanh, self.a):\n    x = f(x)", A),
    "inside a Sequential": Shape(NNX, "x = self.stack(x)", {"stack/layers.*": "full"}),
    "a partial": Shape(NNX, "f = functools.partial(self.a, train=True)\nx = f(x, **{})", A),
    "jax.vmap": Shape(NNX, "x = jax.vmap(self.a.encode)(x)", A),
    "a map": Shape(NNX, "x = sum(map(self.a, [x]))", A),
    "an alias": Shape(NNX, "encode = self.a.encode\nx = encode(x)", A),
    "state beside a flag": Shape(NNX, "x = self.a(x, **dict(rngs=rngs, train=True))", A),
    "a flag with an effect": Shape(NNX, "flags = [True]\nx = self.a(x, train=flags.pop())", A),
    "an assignment": Shape(NNX, "x = self.a(x, (x := 2 * x))", A),
    "a static result": Shape(NNX, "x, size = self.a.sized(x)\nx = x[:size]", A),
    "a string of two lines": Shape(NNX, 'x = self.a(x, mode="""a\nb""")', A),
    "a hidden library": Shape(NNX, "nnx = None\nx = self.a(x)", A),
    "a later import": Shape(NNX, "x = self.a(x)\nimport jax.nn", {"a": "dots"}),
    "getattr": Shape(NNX, "x = getattr(self.a, 'encode')(x)", A),
    "a method from a call": Shape(NNX, "x = (lambda: self.a.encode)()(x)", A),
    "a dict's order": Shape(NNX, "x, row = self.a.moments(x).values()\nx = x @ x * row", A),
    "equinox: a dict's order": Shape(EQUINOX, "x = self.a.first({'b': x, 'a': x[0, :3]})", A),
    "a custom policy": Shape(
        NNX, "x = self.a(x)", {"a": jax.checkpoint_policies.save_only_these_names("a")}
    ),
    "linen: nn.scan": Shape(
        LINEN, f'x, _ = {SCAN}(name="stack")(x, True, "eval", 0, True)', {"stack": "full"}
    ),
    "linen: a Sequential": Shape(
        LINEN, "x = nn.Sequential([Block(), Block()])(x)", {"*/Block_*": "full"}
    ),
    "equinox: a concrete array": Shape(EQUINOX, "x = self.a(x, times=np.array(2))", A),
}

_EDIT = re.compile(r"^At \w+\.py:(\d+), (.*)in place of `(.*)`, write `(.*)`$", re.MULTILINE)


def pasted(source, printed):
    """The source after doing what each sentence with code says, as a reader would."""
    imports = ""
    for line, before, old, new in reversed(_EDIT.findall(printed)):
        lines = source.splitlines(keepends=True)
        head, tail = "".join(lines[: int(line) - 1]), "".join(lines[int(line) - 1 :])
        across_lines = r"(?:\s|#.*\n)*".join(map(re.escape, old.replace(" ", "")))
        found = re.match(rf"\s*({across_lines})", tail)
        assert found, f"Line {line} is not {old}"
        source = head + tail[: found.start(1)] + new + tail[found.end() :]
        imports += "".join(f"{x}\n" for x in re.findall("add `(.*?)`", before))
    return imports + source


def imported(source, folder, name):
    file = Path(folder, f"{name}.py")
    file.write_text(source)
    spec = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
