"""`nnxprof.inspect` beside Flax's `tabulate`, and its memory on a model of 7 billion parameters."""

import gc
import sys

import jax
import jax.numpy as jnp
from flax import nnx
from harness import print_ratio, run_python, side_by_side

import nnxprof


class Block(nnx.Module):
    def __init__(self, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.norm1 = nnx.RMSNorm(width, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(width // 64, width, decode=False, rngs=rngs)
        self.norm2 = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, hidden, rngs=rngs)
        self.down = nnx.Linear(hidden, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.norm1(x))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, layers: int, width: int, hidden: int, vocabulary: int) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(vocabulary, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, hidden, rngs) for _ in range(layers)])
        self.head = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def inspect_large_model() -> None:
    model = nnx.eval_shape(lambda: Transformer(32, 4096, 17_408, 32_000))
    info = nnxprof.inspect(model, jax.ShapeDtypeStruct((8, 2048), jnp.int32))
    assert info.modules["Transformer"].params > 6.95e9
    print(info)


def trace_gradient(model: nnx.Module, x: jax.Array) -> None:
    """The least that counting the backward pass takes. It uses no nnxprof."""
    graph, state = nnx.split(model)
    jax.make_jaxpr(jax.grad(lambda state, x: nnx.merge(graph, state)(x).sum()))(state, x)


def main() -> None:
    model, tokens = Transformer(12, 128, 512, 1000), jnp.zeros((2, 64), jnp.int32)

    def start_cold() -> None:
        """Untimed, or each would pay for clearing up after the one before it."""
        jax.clear_caches()
        gc.collect()

    def flops() -> list[int]:
        return [module.flops for module in nnxprof.inspect(model, tokens).modules.values()]

    counted, printed, tabulated, traced = side_by_side(
        flops,
        lambda: str(nnxprof.inspect(model, tokens)),
        lambda: nnx.tabulate(model, tokens, compute_flops=True),
        lambda: trace_gradient(model, tokens),
        before=start_cold,
    )
    print_ratio("inspect with FLOPs / tabulate, 12 layers", counted, tabulated, "s", 0.1)
    print_ratio("the same, printed, with the backward pass", printed, tabulated, "s", 0.1)
    print(f"  JAX's own tracing of both passes alone: {traced / tabulated:.3f}×")
    attention = nnx.MultiHeadAttention(8, 512, decode=False, rngs=nnx.Rngs(0))
    x = jnp.zeros((4, 128, 512))
    printed, tabulated, traced = side_by_side(
        lambda: str(nnxprof.inspect(attention, x)),
        lambda: nnx.tabulate(attention, x, compute_flops=True),
        lambda: trace_gradient(attention, x),
        before=start_cold,
    )
    print_ratio("the README's example, printed", printed, tabulated, "s", 0.1)
    print(f"  JAX's own tracing of both passes alone: {traced / tabulated:.3f}×")
    peak_mb = run_python([__file__, "large"]).peak_mb
    print_ratio("peak memory for 7 billion parameters / 1 GB", peak_mb, 1000, "MB", 1)


if __name__ == "__main__":
    inspect_large_model() if sys.argv[1:] == ["large"] else main()
