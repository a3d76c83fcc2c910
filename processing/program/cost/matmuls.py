"""Matmuls, where nearly all of a model's FLOPs are: which ops they are, their precision and FLOPs.

Convolutions and fused attention count as matmuls, since they run on the same units.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nnxprof.processing.hardware.chips import Precision
from nnxprof.processing.program.cost.attention import (
    attention_kernel,
    is_attention_call,
    mask_of,
    pallas_attention,
)
from nnxprof.processing.program.model import ConvolutionAxes, Op, Shape, WindowAxis, bits
from nnxprof.processing.program.opcodes import MATMULS, PLUMBING, behind_bitcasts, parts_of

# Targets of custom calls. A free call moves no bytes.
SORT_CALLS, TOP_K_CALLS = ("__cub$", "xla.gpu.ext.cub_sort"), ("TopK", "__gpu$TopK")
FREE_CALLS = ("AllocateBuffer", "AssumeGatherIndicesInBound", "ConcatBitcast")
_NO_ARITHMETIC = (
    *SORT_CALLS,
    *TOP_K_CALLS,
    *FREE_CALLS,
    "annotate_device_placement",
    "AsyncCollective",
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
    "X64Combine",
    "X64Split",
    "xla.sdy.",
)
_MATMUL_CALLS = (
    "__cublas$gemm",
    "__cublas$lt$",
    "__cudnn$blockScaledDot",
    "__cudnn$conv",
    "__onednn$matmul",
)
_REARRANGE = {"copy", "dynamic-slice", "reshape", "slice", "transpose"}
# By the first word of an algorithm's name.
_ALGORITHMS: dict[str, Precision] = {
    "ANY": "float8",
    "F16": "16-bit",
    "BF16": "16-bit",
    "TF32": "float32",
    "F32": "highest",
    "F64": "float64",
}


def dot(op: Op) -> int:
    return product(op.operands[0].shapes[0], op.attributes["lhs_contracting_dims"], op.shapes[0])


def product(lhs: Shape, contracting: Iterable[int], result: Shape) -> int:
    """Count the FLOPs of a matmul that sums over the axes `contracting` of `lhs`."""
    return _per_multiply_add(result) * result.size * math.prod(lhs.dims[i] for i in contracting)


def ragged_dot(op: Op) -> int:
    kinds = ("rhs_contracting_dims", "rhs_batch_dims", "rhs_group_dims")
    return grouped_product(op, {axis for kind in kinds for axis in op.attributes.get(kind, ())})


def grouped_product(op: Op, bound: Container[int]) -> int:
    """Count a grouped matmul, in which each element of the left side meets one group's matrix.

    `bound` has the contracted, batch and group axes of the right side.
    """
    lhs, rhs = (operand.shapes[0] for operand in op.operands[:2])
    columns = math.prod(size for axis, size in enumerate(rhs.dims) if axis not in bound)
    return _per_multiply_add(op.shapes[0]) * lhs.size * columns


def convolution(op: Op) -> int:
    return convolve(op, op.operands[0].shapes[0], op.operands[1].shapes[0], op.shapes[0])


def convolve(op: Op, source: Shape, kernel: Shape, result: Shape) -> int:
    """Count the FLOPs of a convolution with the window and axes of `op`, on these shapes."""
    axes: ConvolutionAxes = op.attributes["convolution_axes"]
    window: Sequence[WindowAxis] = op.attributes.get("window", ())
    taps = math.prod(
        _taps(source.dims[source_axis], result.dims[result_axis], axis)
        for source_axis, result_axis, axis in zip(
            axes.input[2:], axes.output[2:], window, strict=True
        )
    )
    # The kernel's input features are those of one group. An axis outside `axes` packs features.
    features = kernel.size // max(math.prod(kernel.dims[axis] for axis in axes.kernel[2:]), 1)
    return _per_multiply_add(result) * result.dims[axes.output[0]] * features * taps


def fewest_channels(op: Op) -> int | None:
    """Return the smaller of a cuDNN convolution's input and output channels, or else None."""
    if not op.target.startswith("__cudnn$conv") or len(op.operands) < 2:
        return None
    kernel = (op if "BackwardFilter" in op.target else op.operands[1]).shapes[0]
    outputs, inputs = (kernel.dims[axis] for axis in op.attributes["convolution_axes"].kernel[:2])
    is_grouped = op.attributes.get("feature_group_count", 1) > 1  # These have kernels of their own.
    return None if is_grouped else min(inputs, outputs)


def is_depthwise(op: Op) -> bool:
    """With one input channel in each group, a cuDNN convolution has no work for tensor cores."""
    if not op.target.startswith("__cudnn$conv") or "feature_group_count" not in op.attributes:
        return False
    kernel = (op if "BackwardFilter" in op.target else op.operands[1]).shapes[0]
    return bool(kernel.dims[op.attributes["convolution_axes"].kernel[1]] == 1)


def taps_in_order(op: Op) -> int:
    """Return the window size of a forward cuDNN convolution, which visits each position in turn.

    XLA writes the weight's gradient of a transposed convolution as a forward convolution whose
    window is a whole image.
    """
    is_forward = op.target.startswith("__cudnn$conv") and "Backward" not in op.target
    return math.prod(axis.size for axis in op.attributes.get("window", ())) if is_forward else 0


def _taps(inputs: int, outputs: int, axis: WindowAxis) -> int:
    """Count the pairs of an image position and a kernel position that are multiplied on one axis.

    The count is the product of the two shortest of the input, the output and the kernel. A gradient
    or a transposed convolution has the same three lengths in other roles, plus padding and zeros
    that JAX adds only to write it as a convolution. So it gets the same count.
    """
    if inputs == outputs == axis.size and {axis.stride, axis.lhs_dilation} == {inputs, inputs - 1}:
        # This is how a TPU writes a matrix product's batch axis.
        return outputs
    return math.prod(sorted((inputs, outputs, axis.size))[:2])


def _per_multiply_add(result: Shape) -> int:
    return 8 if result.dtype in ("c64", "c128") else 2


def is_matmul(op: Op) -> bool:
    if op.opcode != "custom-call":
        return op.opcode in MATMULS
    return op.target.startswith(_MATMUL_CALLS) or is_attention_call(op)


def precision_of(matmul: Op) -> tuple[Precision, int]:
    """Return the precision that sets the matmul's rate, and its number of passes at that rate.

    An algorithm such as `BF16_BF16_F32_X3` has the rate of its operands, and takes three passes.
    """
    asked = str(matmul.attributes.get("precision"))
    if precision := _ALGORITHMS.get(asked.partition("_")[0]):
        passes = asked.partition("_X")[2]
        return precision, int(passes) if passes in ("3", "6", "9") else 1
    dtypes = [x.dtype for operand in matmul.operands[:2] for x in operand.shapes[:1] if x.size]
    widest = max(dtypes, key=bits, default="bf16")
    if widest in ("f64", "c128"):
        return "float64", 1
    if widest in ("f32", "c64"):  # A TPU needs only half the passes if one side is narrower.
        is_highest = asked == "HIGHEST" and min(map(bits, dtypes)) >= 32
        return "highest" if is_highest else "high" if asked.startswith("HIGH") else "float32", 1
    if bits(widest) >= 16:
        return "16-bit" if widest.startswith(("f", "bf")) else "int32", 1
    return "4-bit" if bits(widest) == 4 else "float8" if widest.startswith("f") else "int8", 1


class Copies(NamedTuple):
    """The bytes of the arrays that a fused matmul keeps to itself, and that cuBLAS would store."""

    casts: list[int]  # Operands that it casts, or computes in another way.
    others: list[int]  # Operands that it only rearranges, and a result that it works on further.


def library_copies(fusion: Op, matmul: Op) -> Copies:
    copies = Copies([], [])
    if fusion.opcode != "fusion" or matmul.opcode not in MATMULS:
        return copies
    for operand in matmul.operands[:2]:
        shape, behind = operand.shapes[0], _opcodes_behind(operand) - PLUMBING
        if bits(shape.dtype) > 16 and precision_of(matmul)[0] == "16-bit":  # By its algorithm.
            copies.casts.append(2 * shape.size)
        elif behind:
            (copies.others if behind <= _REARRANGE else copies.casts).append(shape.bytes)
    if behind_bitcasts(fusion.calls[0].root) is not matmul:
        copies.others.append(matmul.shapes[0].bytes)
    return copies


def _opcodes_behind(result: Op) -> set[str]:
    """Return the opcodes of all ops inside a fusion that `result` is computed from."""
    ops = [result]
    for op in ops:
        ops += [x for x in op.operands if x not in ops]
    return {part.opcode for op in ops for part in parts_of(op)}


def library_flops(op: Op) -> int | None:
    """Count a custom call's FLOPs, or None if opaque. ROCm uses cuBLAS's and cuDNN's names."""
    target, config = op.target, op.attributes.get("backend_config", {})
    if kernel := attention_kernel(op):  # Their own cost estimates include masked blocks.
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
    if target == "xla.gpu.ext.cub_scan":  # A cumulative sum.
        return op.shapes[0].size * op.shapes[0].is_float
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
    """Count only the matmuls of cuDNN's attention, at the positions that its mask leaves."""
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
