"""First drafts for `nnxprof.tune`, each with a rewrite of it, and a reader of the printed edits.

A draft is the source of a module, which has `step` and `arguments()`. Its `size(a, b)` gives `a`
for a plan and `b` for a CPU. Its step returns its loss first. Run as a script under
`compilers.run`, this tunes the drafts that it is given, and prints what came of each as JSON.
"""

# ruff: noqa: E501

import importlib.util
import inspect
import json
import operator
import re
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

import nnxprof
from support.cures import large, small, without_cudnn

HEAD = """\
from functools import partial
import equinox as eqx, jax, jax.numpy as jnp, optax
from flax import linen as nn, nnx
from flax.training.train_state import TrainState

KEY = jax.random.PRNGKey(0)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels
def ids(*shape): return jax.random.randint(KEY, shape, 0, 10)
"""


class Draft(NamedTuple):
    source: str
    rewrite: dict = {}  # Replacements that make the rewrite.  # noqa: RUF012
    on: str = "H100"
    fsdp: bool = False  # On several devices, the last argument is the batch.


NNX_STEP = """
@nnx.jit
def step(model, optimizer, batch):
    def loss(model):
        return cross_entropy(model(batch["x"]), batch["y"]).mean()
    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value
"""
NNX_DONATED = {"@nnx.jit": "@nnx.jit(donate_argnums=(0, 1))"}
LINEN_STEP = """
def train(state, batch):
    def loss(params):
        return cross_entropy(state.apply_fn(params, batch["x"]), batch["y"]).mean()
    value, grads = jax.value_and_grad(loss)(state.params)
    return value, state.apply_gradients(grads=grads)

step = jax.jit(train)
ADAM = optax.adam(1e-3)

def state_for(model, batch):
    return TrainState.create(apply_fn=model.apply, params=model.init(KEY, batch["x"]), tx=ADAM), batch
"""
LINEN_DONATED = {"jax.jit(train)": "jax.jit(train, donate_argnums=0)"}
CAUSAL = "lambda q, k, v, **_: jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation='cudnn')"

TRANSFORMER = """
D, T, V = size(1024, 32), size(1024, 8), size(8192, 16)

class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1 = nnx.LayerNorm(D, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(D // size(64, 8), D, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(D, rngs=rngs)
        self.mlp = nnx.Sequential(nnx.Linear(D, 4 * D, rngs=rngs), nnx.gelu, nnx.Linear(4 * D, D, rngs=rngs))

    def __call__(self, x, mask):
        x = x + self.attn(self.norm1(x), mask=mask)
        return x + self.mlp(self.norm2(x))

class GPT(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(V, D, rngs=rngs)
        self.positions = nnx.Embed(T, D, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(2)])
        self.head = nnx.Linear(D, V, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.positions(jnp.arange(T))
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(tokens))
        return self.head(x)

def arguments():
    model = GPT(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param), dict(x=ids(16, T), y=ids(16, T))
"""

FSDP = """
D, T, V = size(2048, 256), size(1024, 8), size(32768, 256)

class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.LayerNorm()(x)
        x = x + nn.MultiHeadDotProductAttention(16)(h, mask=nn.make_causal_mask(x[..., 0]))
        h = nn.Dense(4 * D)(nn.LayerNorm()(x))
        return x + nn.Dense(D)(nn.gelu(h))

class LM(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(V, D)(tokens)
        for _ in range(2):
            x = Block()(x)
        return nn.Dense(V)(x)

def arguments():
    return state_for(LM(), dict(x=ids(64, T), y=ids(64, T)))
"""

VIT = """
D, SIDE = size(768, 32), size(224, 32)

class Encoder(nn.Module):
    def setup(self):
        self.norms = [nn.LayerNorm() for _ in range(2)]
        self.attn = nn.SelfAttention(D // size(64, 8))
        self.up, self.down = nn.Dense(4 * D), nn.Dense(D)

    def __call__(self, x):
        x = x + self.attn(self.norms[0](x))
        return x + self.down(nn.gelu(self.up(self.norms[1](x))))

class ViT(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(D, (16, 16), strides=16)(images).reshape(len(images), -1, D)
        token = self.param("token", nn.initializers.zeros, (1, 1, D))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x = x + self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(3):
            x = Encoder()(x)
        return nn.Dense(1000)(nn.LayerNorm()(x[:, 0]))

def arguments():
    n = size(256, 4)
    return state_for(ViT(), dict(x=jax.random.normal(KEY, (n, SIDE, SIDE, 3)), y=ids(n)))
"""

RECURRENT = """
D, T = size(256, 16), size(512, 40)

class Net(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(8192, D, rngs=rngs)
        cell = nnx.OptimizedLSTMCell(D, D, rngs=rngs)
        self.rnn = nnx.RNN(cell)
        self.head = nnx.Linear(D, 10, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[:, -1])

def arguments():
    model = Net(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param), dict(x=ids(32, T), y=ids(32))
"""

DECODER = """
D, T, B = size(2048, 32), size(2048, 8), size(32, 2)
LOW = dict(dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)

class Layer(nnx.Module):
    def __init__(self, rngs):
        self.attn = nnx.MultiHeadAttention(D // size(128, 8), D, decode=True, rngs=rngs, **LOW)
        self.attn.init_cache((B, T, D), jnp.bfloat16)
        self.mlp = nnx.Linear(D, D, rngs=rngs, **LOW)

    def __call__(self, x):
        return self.mlp(x + self.attn(x))

class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(1024, D, rngs=rngs, **LOW)
        self.layers = nnx.Sequential(*(Layer(rngs) for _ in range(4)))

    def __call__(self, tokens):
        return self.embed.attend(self.layers(self.embed(tokens)))

GRAPH = nnx.graphdef(nnx.eval_shape(lambda: Decoder(nnx.Rngs(0))))

@jax.jit
def step(params, cache, tokens):
    model = nnx.merge(GRAPH, params, cache)
    return model(tokens), nnx.state(model, nnx.Cache)

def arguments():
    return *nnx.state(Decoder(nnx.Rngs(0)), nnx.Param, nnx.Cache), ids(B, 1)
"""

# Too large for its devices, with its layers in a scan.
TOO_LARGE = """
D, T, LAYERS = size(4096, 256), size(2048, 8), size(48, 2)

def linear(inputs, outputs, rngs):
    return nnx.Linear(inputs, outputs, rngs=rngs)

class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = linear(D, 4 * D, rngs), linear(4 * D, D, rngs)

    def __call__(self, x):
        return x + self.down(nnx.gelu(self.up(x)))

class LM(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(256, D, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(KEY, LAYERS))

    def __call__(self, tokens):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def layers(x, block):
            return block(x)
        return self.embed.attend(layers(self.embed(tokens), self.blocks))

def arguments():
    model = LM(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param), dict(x=ids(64, T), y=ids(64, T))
"""

EQUINOX = """
D, T = size(1024, 16), size(1024, 8)

class Block(eqx.Module):
    qkv: eqx.nn.Linear
    mlp: eqx.nn.MLP

    def __call__(self, x):
        q, k, v = jax.vmap(self.qkv)(x).reshape(T, 3, -1, size(64, 8)).swapaxes(0, 1)
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(T, D)
        return x + jax.vmap(self.mlp)(x)

class Net(eqx.Module):
    blocks: list

    def __call__(self, x):
        for block in self.blocks:
            x = eqx.filter_checkpoint(block)(x)
        return x

ADAM = optax.adam(1e-3)

@eqx.filter_jit
def step(model, state, x):
    value, grads = eqx.filter_value_and_grad(lambda model: jnp.square(jax.vmap(model)(x)).mean())(model)
    updates, state = ADAM.update(grads, state)
    return value, eqx.apply_updates(model, updates), state

def arguments():
    model = Net([Block(eqx.nn.Linear(D, 3 * D, key=KEY), eqx.nn.MLP(D, D, 8 * D, 1, key=KEY)) for _ in range(2)])
    return model, ADAM.init(eqx.filter(model, eqx.is_array)), jax.random.normal(KEY, (8, T, D))
"""

# The frozen weights come first, and have the shapes of those that are trained.
PLAIN = """
D, T = size(1024, 16), size(256, 40)

def last_state(w, xs):
    def cell(h, x):
        return jnp.tanh(h @ w["h"] + x @ w["x"]), None
    return jax.lax.scan(cell, jnp.zeros_like(xs[0]), xs)[0]

@partial(jax.jit, static_argnames="rate")
def step(target, online, xs, rate=0.1):
    value, grads = jax.value_and_grad(lambda w: jnp.square(last_state(w, xs) - xs[0] @ target["h"] @ target["x"]).mean())(online)
    return value, jax.tree.map(lambda w, g: w - rate * g, online, grads)

def arguments():
    weights = [dict(h=jnp.eye(D) / n, x=jnp.eye(D) / (n + 1)) for n in (2, 4)]
    return *weights, jax.random.normal(KEY, (T, 4, D))
"""

PINNED = "jax.lax.with_sharding_constraint({}, jax.P('data'))".format
IN_LINEN = {
    f"nn.{name}(": f"partial(nn.{name}, dtype=jnp.bfloat16)("
    for name in ("LayerNorm", "Dense", "Embed", "Conv", "SelfAttention")
}
FIVE = {
    "transformer": Draft(
        TRANSFORMER + NNX_STEP,
        NNX_DONATED
        | {"rngs=rngs": "dtype=jnp.bfloat16, rngs=rngs", "head(x)": "head(x).astype(jnp.float32)"}
        | {"decode=False": f"decode=False, attention_fn={CAUSAL}"},
    ),
    "fsdp": Draft(
        FSDP + LINEN_STEP,
        LINEN_DONATED
        | {"Attention(16)": f"Attention(16, dtype=jnp.bfloat16, attention_fn={CAUSAL})"}
        | {x: PINNED(x) for x in ("nn.Embed(V, D)(tokens)", "Block()(x)", "nn.LayerNorm()(x)")}
        | {"nn.gelu(h)": f"nn.gelu({PINNED('h')})"}
        | {"nn.Dense(V)(x)": PINNED("nn.Dense(V)(x)") + ".astype(jnp.float32)"}
        | IN_LINEN,
        on="8xH100",
        fsdp=True,
    ),
    "vit": Draft(
        VIT + LINEN_STEP,
        LINEN_DONATED
        | {
            "Encoder()(x)": "Encoder()(x.astype(jnp.bfloat16))",
            "0]))\n": "0])).astype(jnp.float32)\n",
        }
        | {
            "size(64, 8))": "size(64, 8), attention_fn=fused)",
            "class Encoder": """\
def fused(q, k, v):
    lengths = jnp.full(len(q), q.shape[1])
    padded = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (q, k, v))
    return jax.nn.dot_product_attention(*padded, key_value_seq_lengths=lengths, implementation="cudnn")[:, :-1]
class Encoder""",
        }
        | IN_LINEN,
    ),
    "recurrent": Draft(
        RECURRENT + NNX_STEP,
        NNX_DONATED
        | {"RNN(cell)": "RNN(cell, unroll=16)", "rngs=rngs": "dtype=jnp.bfloat16, rngs=rngs"}
        | {"-1])": "-1]).astype(jnp.float32)"},
    ),
    "decoder": Draft(DECODER, {"@jax.jit": "@partial(jax.jit, donate_argnums=1)"}),
}
DRAFTS = FIVE | {
    "too-large": Draft(TOO_LARGE + NNX_STEP, on="8xH100"),
    "equinox": Draft(EQUINOX),
    "plain": Draft(PLAIN),
}


def rewritten(draft):
    source = draft.source
    for old, new in draft.rewrite.items():
        source = source.replace(old, new)
    return source


def followed(source, text):
    """The source with the printed edits, and the lines that are to run before the first step."""
    lines, top, before = (HEAD + source).split("\n"), [], []
    printed = iter(line.removeprefix("   ") for line in text.split("\n"))
    for line in printed:
        if found := re.fullmatch(r"\S+\.py:(\d+)", line):
            number, old, new = int(found[1]) - 1, next(printed)[2:], next(printed)[2:]
            assert lines[number].strip() == old
            lines[number] = lines[number].replace(old, new)
        elif line.startswith("+"):
            top.append(line[2:])
        elif found := re.fullmatch(
            r"\S+\.py:\d+: before the step's first call, run `(.*)` on its argument\.", line
        ):
            before.append(found[1])
        elif found := re.fullmatch(r"\S+\.py:(\d+): begin `\w+` with `(.*)`\.", line):
            lines[int(found[1]) - 1] += f"\n        {found[2]}"
        else:
            assert not re.match(r"\S+\.py:\d+: |In your code", line), f"No code: {line}"
    return "\n".join([*top, *lines]).replace(HEAD, ""), before


def imported(source, folder, size):
    """A new file each time, since Python and JAX remember code by its file."""
    file = Path(folder, uuid.uuid4().hex, "draft.py")
    file.parent.mkdir(parents=True)
    file.write_text(HEAD + source)
    spec = importlib.util.spec_from_file_location(file.parent.name, file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    module.size = size
    spec.loader.exec_module(module)
    return module


@contextmanager
def placed(draft, module, before=(), *, abstract):
    """The step's arguments, with the mesh in force."""
    count = int(draft.on.partition("x")[0]) if "x" in draft.on else 1
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:count]), ("data",)) if count > 1 else None

    def put(x, sharding):
        if not abstract:
            return jax.device_put(x, sharding)
        x = jax.typeof(x)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type)

    def state_spec(x):
        return P(*[None] * (x.ndim - 1), "data") if draft.fsdp and np.ndim(x) > 1 else P()

    with jax.set_mesh(mesh):
        with without_cudnn():
            *state, batch = (eqx.filter_eval_shape if abstract else operator.call)(module.arguments)
        if mesh:
            state = jax.tree.map(lambda x: put(x, jax.NamedSharding(mesh, state_spec(x))), state)
            batch = jax.tree.map(lambda x: put(x, jax.NamedSharding(mesh, P("data"))), batch)
        names = dict(zip(inspect.signature(module.step).parameters, (*state, batch), strict=False))
        for line in before:
            exec(line, vars(module), names)
        yield tuple(names.values())


def planned(draft, source, folder, before=(), function=nnxprof.plan, **options):
    module = imported(source, folder, large)
    with placed(draft, module, before, abstract=True) as arguments:
        return function(module.step, *arguments, on=draft.on, **options)


def results(draft, source, folder, before=()):
    """Of one step on the CPU: the loss, and Adam's first moment or else the other results."""
    module = imported(source, folder, small)
    with placed(draft, module, before, abstract=False) as arguments, without_cudnn():
        returned = module.step(*arguments)
        state = [nnx.state(x) for x in arguments if isinstance(x, nnx.Optimizer)]
        (_, loss), *others = jax.tree.leaves_with_path((returned, state))
        others = {jax.tree_util.keystr(path): x for path, x in others if eqx.is_inexact_array(x)}
        # After one step, the moment is a tenth of the gradient.
        gradients = [x for name, x in others.items() if re.search(r"\bmu\b", name)]
        groups = [loss], gradients or others.values()
        return [np.concatenate([np.asarray(x, np.float32).ravel() for x in xs]) for xs in groups]


def figures(plan):
    return {"ms": plan.wall_ms, "bytes": plan.memory().total_bytes, "fits": plan.fits}


def scored(name, folder):
    draft, began = DRAFTS[name], time.monotonic()
    tuned = planned(draft, draft.source, folder, function=nnxprof.tune)
    seconds = time.monotonic() - began
    source, before = followed(draft.source, str(tuned))
    kept = [x for x in tuned.trials if x.kept]
    exact = [x.code for x in kept if x.exact]
    as_written = results(draft, draft.source, folder)

    def apart(text):
        """The relative error of the loss or of the gradients, whichever is larger."""
        source, before = followed(draft.source, text)
        pairs = zip(as_written, results(draft, source, folder, before), strict=True)
        return float(max(np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs))

    # Each edit is printed on top of the earlier ones, so the exact ones need a tuning of their own.
    only_exact = tuned
    if exact and not all(x.exact for x in kept[: len(exact)]):
        only_exact = planned(draft, draft.source, folder, function=nnxprof.tune, only=exact)
    return {
        "text": str(tuned),
        "seconds": seconds,
        "kept": [x.code for x in kept],
        "trials": len(tuned.trials),
        "before": figures(tuned.before),
        "best": figures(tuned.best),
        "followed": figures(planned(draft, source, folder, before)),
        "rewrite": figures(planned(draft, rewritten(draft), folder)) if draft.rewrite else None,
        "exact_apart": apart("\n".join(x.edit for x in only_exact.trials if x.kept and x.exact)),
        "all_apart": apart(str(tuned)),
    }


def faults(score):
    best, followed, rewrite = score["best"], score["followed"], score["rewrite"]
    checks = {
        "does not fit": best["fits"] and followed["fits"],
        "slower than the rewrite": not rewrite or best["ms"] < 1.1 * rewrite["ms"],
        "the edits give another time": abs(followed["ms"] / best["ms"] - 1) < 0.02,
        "the edits give other memory": abs(followed["bytes"] / best["bytes"] - 1) < 0.02,
        "an exact change is not": score["exact_apart"] < 1e-4,
        "more than the rounding changes": score["all_apart"] < 0.05,
    }
    return [fault for fault, holds in checks.items() if not holds]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print(json.dumps({name: scored(name, sys.argv[1]) for name in sys.argv[2:]}))
