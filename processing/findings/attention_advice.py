"""The advice of `unfused-attention`: the fused call that equals the layer, or why none does.

What cuDNN refuses is from JAX's `check_layout` and `check_is_flash_attention`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnxprof.processing.hardware.chips import Chip
from nnxprof.processing.program.model import Shape
from nnxprof.processing.program.score_steps import ScoreStep, ScoreSteps

_CUDNN = '`jax.nn.dot_product_attention(..., implementation="cudnn")`'
_AMPERE, _HOPPER = 8, 9
# The code that fits the operands and the mask to cuDNN. The finding prints it in a lambda, and
# `nnxprof.tune` prints and runs it in a function.
PADDED_OPERANDS = "jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for x in (q, k, v)"
BROADCAST_MASK = "jnp.broadcast_to(mask > 0, (*mask.shape[:-2], q.shape[-3], k.shape[-3]))"
MASK_PADDING = "[(0, 0)] * (mask.ndim - 2) + [(0, x.shape[1] % 2) for x in (q, k)]"
TRUE_LENGTHS = "jnp.full(len(k), k.shape[1], jnp.int32)"
_OTHER_STEPS = (
    "The layer does something else to its scores or their softmax, which the kernel may not do: "
    "keep every mask, bias, scale and dropout, and compare the results."
)
_NO_GRADIENT = "No gradient reaches its scores, so put `stop_gradient` on the queries and keys."
_CUDNN_STEPS: dict[ScoreStep, str] = {
    "mask": "Pass the layer's whole mask as `mask=`, true where a query sees a key. cuDNN needs it "
    "broadcast along both sequences, and takes a window that looks ahead only as such a mask. "
    "Padding at the end is faster as `key_value_seq_lengths=`, and a causal window of n keys as "
    "`local_window_size=(n - 1, 0)` with `is_causal` on.",
    "bias": "Pass the bias or mask that the layer adds to its scores as `bias=`, broadcast along "
    "both sequences.",
    "scaled-bias": "Pass the bias or mask that the layer adds to its scores as `bias=`, with the "
    "sign and the scale that it has at the softmax, broadcast along both sequences.",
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


class Layer(NamedTuple):
    """Attention that stores its scores."""

    path: str
    source: str | None
    scores: Shape
    ops: Sequence[str]  # The names of all ops that a fused kernel would replace.
    query: Shape  # The shape of the queries, or of the keys if they are larger.
    head_size: int
    value_size: int
    is_float32: bool
    is_flaxs: bool  # Whether it is Flax's own layer with its default function, on one batch axis.
    is_equinoxs: bool
    gathers_keys: bool  # Whether its keys or queries are gathered from other devices.
    steps: ScoreSteps

    def fits_cudnn(self, chip: Chip) -> bool:
        largest = 256 if chip.generation >= _HOPPER else 128
        return chip.generation >= _AMPERE and max(self.head_size, self.value_size) <= largest

    def advice(self, chip: Chip, *, trains: bool) -> str:
        if chip.backend == "tpu":
            sentences = [*_splash_advice(self.steps)]
            if any(x % 128 for x in self.scores.dims[-2:]):
                sentences.append("Pad both lengths to multiples of 128, and mask the padding.")
        elif self.fits_cudnn(chip):
            sentences = [*_cudnn_advice(self, trains)]
        else:
            obstacle = "cuDNN does not run on this GPU. Use Transformer Engine's attention for ROCm"
            if chip.generation:
                obstacle = (
                    f"On this GPU cuDNN takes no head as large as {self.head_size}. Use a Triton "
                    "kernel, such as Tokamax's `dot_product_attention`"
                )
            sentences = [f"{obstacle}, with the layer's scale and every mask, bias and dropout."]
        return " ".join([*dict.fromkeys(sentences), "That changes the rounding."])


def _cudnn_advice(layer: Layer, trains: bool) -> Iterator[str]:
    steps = layer.steps.steps
    is_odd = trains and any(x % 2 for x in layer.scores.dims[1:] if x > 32)
    is_uneven = layer.head_size % 8 or layer.head_size != layer.value_size
    if layer.is_flaxs and not is_uneven:
        yield f"Give the layer `attention_fn={_attention_fn(layer.steps, is_odd)}`."
        if "mask" not in steps:
            yield "It reads no mask, so keep the default for a caller with another, as in decoding."
        yield from ["It has no dropout, should the layer have any in training."] * (not trains)
        yield from ["It pads, as cuDNN trains only on even lengths."] * is_odd
        steps = [x for x in steps if x in ("dropout", "no-gradient")]
    elif layer.is_equinoxs:
        causal = ", with `is_causal=True` in place of the causal mask" * layer.steps.is_causal
        yield f"Equinox's layer takes no kernel. Call its four projections around {_CUDNN}{causal}."
    else:
        yield from _own_call(layer.steps, layer.head_size, says_its_scale=bool(is_uneven))
        if layer.is_flaxs:
            yield "Flax's layer takes that in a function, as `attention_fn=`."
    if is_odd and (is_uneven or not layer.is_flaxs):
        yield (
            "cuDNN trains only on even lengths, so pad an odd one by a position, pass the true one "
            "as `key_value_seq_lengths=`, and drop the result's extra position."
        )
    yield from (sentence for step, sentence in _CUDNN_STEPS.items() if step in steps)
    if layer.is_float32 and layer.is_flaxs:
        yield "The kernel takes no float32, so give the layer `dtype=jnp.bfloat16` first."
    elif layer.is_float32:
        yield "The kernel takes no float32, so cast the queries, keys and values to bfloat16."
    if is_uneven:
        size = -(-max(layer.head_size, layer.value_size) // 8) * 8
        yield (
            "cuDNN needs heads of one size, a multiple of 8. Pad the queries', keys' and values' "
            f"with zeros to {size}, and slice the result."
        )
    if layer.gathers_keys:
        yield "cuDNN takes no sharded sequence, so shard this call by batch or by head."


def _attention_fn(steps: ScoreSteps, is_odd: bool) -> str:
    """Write a lambda. It drops Flax's extra keywords, and names those that Linen must pass."""
    parameters, arguments = "q, k, v", [f"*({PADDED_OPERANDS})" if is_odd else "q, k, v"]
    if steps.is_causal:
        arguments.append("is_causal=True")
    elif "mask" in steps.steps:
        mask = f"jnp.pad({BROADCAST_MASK}, {MASK_PADDING})" if is_odd else BROADCAST_MASK
        parameters += ", mask=None, is_causal=False"
        arguments.append(f"mask=None if mask is None else {mask}, is_causal=is_causal")
    if is_odd:
        arguments.append(f"key_value_seq_lengths={TRUE_LENGTHS}")
    call = f'jax.nn.dot_product_attention({", ".join(arguments)}, implementation="cudnn")'
    return f"lambda {parameters}, **_: {call}{'[:, :q.shape[1]]' * is_odd}"


def _own_call(layer: ScoreSteps, head_size: int, *, says_its_scale: bool) -> Iterator[str]:
    _, scale, early_scale = layer
    arguments = ["`is_causal=True` in place of the causal mask"] * layer.is_causal
    # The default is 1/sqrt(head size), which the layer may have rounded to 16 bits.
    is_default = math.isclose((scale or 0) * head_size**0.5, 1, rel_tol=4e-3) and not says_its_scale
    if scale is not None and not is_default:
        arguments.append(f"`scale={_number(scale)}`")
    yield f"Use {_CUDNN}, with {' and '.join(arguments)}." if arguments else f"Use {_CUDNN}."
    if scale is None:
        yield "Put any scale that the layer has on the queries, and pass `scale=1.0`."
    elif early_scale != 1:
        yield (
            f"The call scales, so drop the factor of {_number(early_scale)}, in all, from the "
            "queries and keys that it is given, but keep that factor for any other use of them. "
            "If it is inside a function that the call replaces, there is nothing to drop."
        )
    elif scale == 1:
        yield "Keep any scaling of the queries or keys."
    elif is_default:
        yield "Its default scale is the layer's."


def _splash_advice(layer: ScoreSteps) -> Iterator[str]:
    """Splash attention takes any dtype and head size, so neither needs advice."""
    steps, scale, early_scale = layer
    causal = ", with a `CausalMask` in place of the causal mask" * layer.is_causal
    yield f"Use Pallas's splash attention{causal}."
    if scale is None or scale == early_scale == 1:
        yield "It does not scale the scores, so put any scale that the layer has on the queries."
    else:
        yield f"It does not scale the scores, so scale the queries, by {_number(scale)} in all."
    yield from (sentence for step, sentence in _SPLASH_STEPS.items() if step in steps)


def _number(value: float) -> float:
    return float(f"{value:.6g}")
