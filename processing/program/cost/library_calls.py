"""The FLOPs of the custom calls that are understood. ROCm's use cuBLAS's and cuDNN's names."""

import math
from collections.abc import Mapping
from typing import Any

from nnxprof.processing.program.cost.attention import attention_kernel, mask_of, pallas_attention
from nnxprof.processing.program.cost.contractions import convolve, grouped_product, product
from nnxprof.processing.program.model import Op

_NO_ARITHMETIC = (
    "__cub$",  # Sorts.
    "AllocateBuffer",
    "annotate_device_placement",
    "AssumeGatherIndicesInBound",
    "AsyncCollective",
    "ConcatBitcast",
    "cu_threefry2x32",
    "GatherScatterIndicesBitpacked",
    "hip_threefry2x32",
    "LayoutConstraint",
    "MoveToDevice",
    "MoveToHost",
    "PadToStatic",
    "Sharding",
    "SliceToDynamic",
    "SPMDFullToShardShape",
    "SPMDShardToFullShape",
    "TopK",
    "__gpu$TopK",
    "X64Combine",
    "X64Split",
    "xla.sdy.",
)


_MATMULS = (
    "__cublas$gemm",
    "__cublas$lt$",
    "__cudnn$blockScaledDot",
    "__cudnn$conv",
    "__cudnn$fmha",
    "__onednn$matmul",
    "te_fused_attn_",
)


def is_matmul_call(op: Op) -> bool:
    target: str = op.attributes.get("custom_call_target", "")
    return target.startswith(_MATMULS) or attention_kernel(op) is not None


def is_attention_call(op: Op) -> bool:
    target: str = op.attributes.get("custom_call_target", "")
    return target.startswith(("__cudnn$fmha", "te_fused_attn_")) or attention_kernel(op) is not None


def library_flops(op: Op) -> int | None:
    """None for an opaque call."""
    target: str = op.attributes.get("custom_call_target", "")
    config = op.attributes.get("backend_config", {})
    if kernel := attention_kernel(op):  # What these state of themselves includes masked blocks.
        return pallas_attention(op, kernel, mask_of(op).computed)
    if estimate := cost_estimate(op):
        return int(estimate.get("flops", 0)) + int(estimate.get("transcendentals", 0))
    if target.startswith(("__cublas$gemm", "__cublas$lt$matmul")):
        return _gemm(op, config.get("gemm_backend_config", config))
    if target.startswith("__cublas$lt$groupedMatmul"):
        return _grouped_gemm(op, config["grouped_gemm_backend_config"])
    if target in ("__cudnn$blockScaledDot", "__op$block_scaled_dot"):
        return product(op.operands[0].shapes[0], [-1], op.shapes[0])
    if target.startswith("te_fused_attn_"):
        return _transformer_engine_attention(op, target)
    if target.startswith("__cudnn$conv"):
        return _cudnn_convolution(op, target, config.get("cudnn_conv_backend_config", config))
    if target.startswith("__cudnn$fmha"):
        return _attention(op, target, config.get("cudnn_fmha_backend_config", config))
    if target == "__onednn$matmul":
        return _onednn_matmul(op, config["onednn_matmul_config"])
    return 0 if target.startswith(_NO_ARITHMETIC) else None


def cost_estimate(op: Op) -> Mapping[str, Any] | None:
    """What the author of a Pallas kernel says that it costs."""
    kernel = op.attributes.get("backend_config", {}).get("custom_call_config")
    estimate = kernel.get("cost_estimate") if isinstance(kernel, dict) else None
    return estimate if isinstance(estimate, dict) else None


def _gemm(op: Op, config: Mapping[str, Any]) -> int:
    result = op.shapes[0]
    contracting = config["dot_dimension_numbers"].get("lhs_contracting_dimensions", ())
    epilogue = config.get("epilogue", "")
    # Each of these was an op of its own before XLA folded it into the call.
    folded = (
        config.get("alpha_real", 1) != 1,
        bool(config.get("beta")),
        "BIAS" in epilogue,
        any(activation in epilogue for activation in ("RELU", "GELU", "SILU")),
    )
    lhs = op.operands[0].shapes[0]
    return product(lhs, map(int, contracting), result) + sum(folded) * result.size


def _cudnn_convolution(op: Op, target: str, config: Mapping[str, Any]) -> int:
    first, second = (operand.shapes[0] for operand in op.operands[:2])
    result = op.shapes[0]
    # A backward call carries the window and axes of its forward convolution.
    if "BackwardInput" in target:
        return convolve(op, result, second, first)
    if "BackwardFilter" in target:
        return convolve(op, first, result, second)
    folded = 0
    if "BiasActivation" in target:
        folded = len(op.operands) - 2 + (config.get("activation_mode", "kNone") != "kNone")
    return convolve(op, first, second, result) + folded * result.size


def _attention(op: Op, target: str, config: Mapping[str, Any]) -> int:
    """Only the matmuls, at the positions that its mask leaves."""
    *heads, queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    scores = round(math.prod(heads) * queries * keys * mask_of(op).computed(queries, keys))
    query, _, value = (operand.shapes[0].dims[-1] for operand in op.operands[:3])
    return _attention_products(scores, query, value, backward="Backward" in target)


def _attention_products(scores: int, query: int, value: int, *, backward: bool) -> int:
    """`query` and `value` are the sizes of one head."""
    if backward:  # Two gradients for each product, and the scores once more.
        return 2 * scores * (3 * query + 2 * value)
    return 2 * scores * (query + value)


def _transformer_engine_attention(op: Op, target: str) -> int:
    """Its operands are q, k and v; or q and a packed kv; or a packed qkv. The rest are empty."""
    query, key, value = (operand.shapes[0] for operand in op.operands[:3])
    if not key.size:
        *batch, length, _, heads, width = query.dims
        keys = length
    else:
        *batch, length, heads, width = query.dims
        keys = key.dims[len(batch)]
    scores = round(math.prod(batch) * heads * length * keys * mask_of(op).computed(length, keys))
    value_width = value.dims[-1] if value.size else width
    return _attention_products(scores, width, value_width, backward="backward" in target)


def _grouped_gemm(op: Op, config: Mapping[str, Any]) -> int:
    ragged = config["ragged_dot_dimension_numbers"]
    numbers = ragged["dot_dimension_numbers"]
    bound = (
        *numbers.get("rhs_contracting_dimensions", ()),
        *numbers.get("rhs_batch_dimensions", ()),
        *ragged.get("rhs_group_dimensions", ()),
    )
    return grouped_product(op, set(map(int, bound)))


def _onednn_matmul(op: Op, config: Mapping[str, Any]) -> int:
    result = op.shapes[0]
    folded = config.get("fused_ops") or config.get("fusions", {}).get("ops", ())
    contracting = -2 if config.get("transpose_a") else -1
    return product(op.operands[0].shapes[0], [contracting], result) + len(folded) * result.size
