"""The findings on a model's own kernels in words: where, how much, and the change in the code."""

import math
from collections.abc import Iterator

from nnxprof.processing.base.units import duration, plural, size
from nnxprof.processing.findings.model import (
    ExtraFlops,
    NoDonation,
    Place,
    SlowOp,
    UnfusedAttention,
    UnusableDonation,
    WeightCasts,
)
from nnxprof.processing.profile.model import Cause, ScoresRow, ScoreStep
from nnxprof.processing.program.model import Shape

_CUDNN = '`jax.nn.dot_product_attention(..., implementation="cudnn")`'
_LARGEST_HEAD = 256  # That cuDNN takes, in multiples of 8.
_OTHER_STEPS = (
    "The layer does something else to its scores or their softmax, which the kernel may not do: "
    "keep every mask, bias, scale and dropout, and compare the results."
)
_NO_GRADIENT = "No gradient reaches its scores, so put `stop_gradient` on the queries and keys."
_CUDNN_STEPS: dict[ScoreStep, str] = {
    "mask": "Pass the layer's whole mask as `mask=`, true where a query sees a key.",
    "bias": "Pass the bias or mask that the layer adds to its scores as `bias=`.",
    "scaled-bias": "Pass the bias or mask that the layer adds to its scores as `bias=`, with the "
    "sign and the scale that it has at the softmax.",
    "soft-cap": "The kernel cannot cap the logits, as this layer does: that needs a Pallas kernel, "
    "such as Tokamax's with `logits_soft_cap=`.",
    "dropout": "The kernel has no dropout on the scores: drop that, or use Transformer Engine's.",
    "no-gradient": _NO_GRADIENT,
    "other": _OTHER_STEPS,
}
_NO_BIAS = (
    "The layer adds a bias or a mask to its scores. The kernel can be given that mask, but a bias "
    "needs another kernel, such as Pallas's `flash_attention` with `ab=`."
)
_SPLASH_STEPS: dict[ScoreStep, str] = {
    "mask": "Give it the layer's whole mask, with `segment_ids` for padding or packed sequences.",
    "bias": _NO_BIAS,
    "scaled-bias": _NO_BIAS,
    "soft-cap": "Pass the layer's cap on the logits as `attn_logits_soft_cap=`.",
    "dropout": "The kernel has no dropout on the scores, which this layer has.",
    "no-gradient": _NO_GRADIENT,
    "other": _OTHER_STEPS,
}
_SLOW_CAUSES: dict[Cause, str] = {
    "pooling": "XLA runs the gradient of `max_pool` as a second pooling, a fill and a scatter. "
    "Where the windows do not overlap, reshape each into an axis of its own, and take `max` "
    "over that.",
    "scatter": "A scatter updates one element at a time, and those that collide must wait. Pass "
    "`unique_indices=True` or `indices_are_sorted=True` where they hold, or use a one-hot matmul.",
    "sort": "A sort makes many passes over its array. Use `jax.lax.top_k` if only the largest "
    "matter, or sort a shorter axis.",
    "odd-size": "Its size {detail} is no multiple of 8, and so misses the tensor cores' fast "
    "kernels. Pad it up to one.",
    "few-channels": "Its {detail} channels leave the tensor cores nearly empty. Fold each 2 × 2 or "
    "4 × 4 block of pixels into the channels first.",
}


def _where(place: Place) -> str:
    facts = [plural(place.layers, "layer") if place.layers > 1 else None, place.source]
    details = ", ".join(filter(None, facts))
    return f"{place.name} ({details})" if details else place.name


def attention_message(found: UnfusedAttention) -> str:
    advice = _splash_advice if found.backend == "tpu" else _cudnn_advice
    return (
        f"{_where(found.place)} stores its attention scores, {found.scores.shape}, which takes "
        f"{duration(found.ms)} a step. A fused kernel would save about "
        f"{duration(found.at_stake_ms)}. {' '.join(dict.fromkeys(advice(found.scores)))}"
    )


def _cudnn_advice(scores: ScoresRow) -> Iterator[str]:
    steps, scale, early_scale = scores.steps
    arguments = ["`is_causal=True` in place of the causal mask"] * scores.steps.is_causal
    # The default is 1/sqrt(head size), which the layer may have rounded to 16 bits.
    is_default = math.isclose((scale or 0) * scores.head_size**0.5, 1, rel_tol=1e-3)
    if scale is not None and not is_default:
        arguments.append(f"`scale={_number(scale)}`")
    yield f"Use {_CUDNN}, with {' and '.join(arguments)}." if arguments else f"Use {_CUDNN}."
    if scale is None:
        yield "Put any scale that the layer has on the queries, and pass `scale=1.0`."
    elif early_scale != 1:
        yield (
            f"The call scales, so drop the factor of {_number(early_scale)}, in all, from the "
            "queries and keys that it is given, but keep that factor for any other use of them."
        )
    elif scale == 1:
        yield "Keep any scaling of the queries or keys."
    elif is_default:
        yield "Its default scale is the layer's."
    yield from (sentence for step, sentence in _CUDNN_STEPS.items() if step in steps)
    if scores.is_float32:
        yield "The kernel takes no float32, so give the layer `dtype=jnp.bfloat16` first."
    if scores.head_size > _LARGEST_HEAD or scores.head_size % 8:
        yield "The kernel needs a head size that is a multiple of 8, up to 256, unlike this one."


def _splash_advice(scores: ScoresRow) -> Iterator[str]:
    """This kernel takes any dtype and head size."""
    steps, scale, early_scale = scores.steps
    causal = ", with a `CausalMask` in place of the causal mask" * scores.steps.is_causal
    yield f"Use Pallas's splash attention{causal}."
    if scale is None or scale == early_scale == 1:
        yield "It does not scale the scores, so put any scale that the layer has on the queries."
    else:
        yield f"It does not scale the scores, so scale the queries, by {_number(scale)} in all."
    yield from (sentence for step, sentence in _SPLASH_STEPS.items() if step in steps)


def _number(value: float) -> float:
    return float(f"{value:.6g}")


def extra_flops_message(found: ExtraFlops) -> str:
    axes = [axis for axis, count in found.mesh.items() if abs(count / found.ratio - 1) < 0.1]
    if found.is_ragged:
        cause = (
            "XLA made its `ragged_dot` dense, so that every group multiplies every row. Give each "
            "group a fixed capacity and use a batched matmul, or use a grouped kernel, such as "
            "Tokamax's `ragged_dot`."
        )
    elif found.mesh:
        along = f"along {axes[0]}" if len(axes) == 1 else "of a mesh axis"
        cause = (
            f"Most likely the devices {along} each repeat the same work. Shard its weight or its "
            "input over that axis."
        )
    else:
        cause = (
            "XLA pads its arrays, or computes them more than once. Look for the shapes that "
            "differ from the code's in its ops."
        )
    return (
        f"{_where(found.place)} runs {found.ratio:.1f}× the FLOPs of its code, which costs "
        f"{duration(found.at_stake_ms)} a step. {cause}"
    )


def casts_message(found: WeightCasts) -> str:
    cure = "Cast them once when you load them, or build the model with that `param_dtype=`."
    if found.is_training:
        cure = "Keep them in the narrower dtype with `param_dtype=`, if training bears that."
    return (
        f"Converting the weights of {_where(found.place)} from {found.dtypes} on each use costs "
        f"{duration(found.at_stake_ms)} a step. {cure}"
    )


def slow_op_message(found: SlowOp) -> str:
    cure = f"Read {found.op.name} in its IR, for reads that jump about or work that is repeated."
    if found.waste:
        cure = _SLOW_CAUSES[found.waste.cause].format(detail=found.waste.detail)
    return (
        f"In {_where(found.place)}, `{found.op.what}` takes {duration(found.ms)} a step against a "
        f"floor of {duration(found.floor_ms)}, and about {duration(found.at_stake_ms)} more than "
        f"a good kernel. {cure}"
    )


def no_donation_message(found: NoDonation) -> str:
    copying = f", and copies it for {duration(found.at_stake_ms)} a step" * (found.at_stake_ms > 0)
    cure = (
        "Pass `donate_argnums` to jit for the arguments that it replaces, such as the model, the "
        "optimizer or the KV cache."
    )
    if found.is_unchanged:
        cure = (
            "It returns its weights unchanged, as `nnx.jit` does with every module that it is "
            "given. To serve, use `jax.jit` and return only what changes, or pass `donate_argnums`."
        )
    return (
        f"{found.program} holds {size(found.bytes)} of state twice, as an argument and as a result "
        f"({found.share:.0%} of its memory){copying}. {cure}"
    )


def unusable_message(found: UnusableDonation) -> str:
    array = found.array
    name = f"the {array.name} of {array.path}" if array.path else array.name
    others = f", nor {plural(found.others, 'other array')}" if found.others else ""
    given, result = Shape.parse(array.shape), Shape.parse(array.result)
    cure = "Return it in the shape and with the sharding that it came in, as by `out_shardings=`."
    if given and result and given.dims == result.dims:
        cure = "Cast the result back to the dtype that it came in."
    return (
        f"{found.program} cannot reuse {name}{others}, though donated: it comes in as "
        f"{array.shape} on each device, and goes out as {array.result}. So {size(found.bytes)} "
        f"is held twice. {cure}"
    )
