"""JAX's primitives in the program model's vocabulary. One that is not here is opaque."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from nnxprof.processing.program.model import ConvolutionAxes, Shape, WindowAxis, short_name

_BY_OPCODE = {
    # One FLOP for each element of the result.
    "map": """abs acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
        bessel_i1e cbrt ceil clamp cos cosh cospi cumlogsumexp cummax cummin cumprod cumsum digamma
        div erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd igamma igamma_grad_a igammac
        integer_pow lgamma log log1p log2 log2p1 logistic max min mul neg nextafter
        one_minus_square polygamma pow regularized_incomplete_beta rem round rsqrt sign sin sinh
        sinpi sqrt square sub tan tanh tanpi zeta add add_any""",
    # No arithmetic on floats.
    "move": """after_all all_gather all_gather_invariant all_gather_reduced all_to_all and
        approx_top_k argmax argmin axis_index bitcast_convert_type broadcast_in_dim broadcast_to
        check clz complex conj convert_element_type copy create_token dce_sink debug_callback
        debug_print device_put dynamic_slice dynamic_update_slice empty empty2 eq eq_to freeze
        from_edtype gather ge get gt imag inspect_sharding iota iota_2x32_shape is_finite
        layout_constraint le le_to lt lt_to mulhi name ne new_ref not or pad pbroadcast philox2x32
        philox4x32 platform_index pmax pmin population_count ppermute preduced psum psum_invariant
        pvary ragged_all_to_all random_bits random_clone random_fold_in random_seed random_split
        random_unwrap random_wrap real reduce_and reduce_or reduce_precision reduce_scatter
        reduce_xor reduced_vary_cast relayout reshape reshard rev rng_bit_generator rng_uniform
        scatter select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical
        slice sort split squeeze stage stop_gradient swap threefry2x32 threefry4x32 tile to_edtype
        top_k transpose unreduced_psum unreduced_reduce_scatter unstack vary_unreduced_cast
        with_memory_space_constraint xor""",
    "cholesky": "cholesky",
    "concatenate": "concatenate stack",
    "convolution": "conv_general_dilated",
    "dot": "dot_general",
    "fft": "fft",
    "opt-barrier": "optimization_barrier",
    "ragged-dot": "ragged_dot_general",
    "reduce": "reduce reduce_max reduce_min reduce_prod reduce_sum",
    "reduce-window": """reduce_window reduce_window_max reduce_window_min reduce_window_sum
        select_and_gather_add""",
    "scaled-dot": "scaled_dot scaled_matmul scaled_matmul_wrapper",
    "scatter": "scatter-add scatter-max scatter-min scatter-mul scatter-sub",
    "select-and-scatter": "select_and_scatter select_and_scatter_add",
    "triangular-solve": "triangular_solve",
}
OPCODES = {name: opcode for opcode, names in _BY_OPCODE.items() for name in names.split()}

_ESTIMATED = ("flops", "transcendentals", "bytes_accessed")


def shape_of(aval: Any) -> Shape:
    return Shape(_dtype_name(getattr(aval, "dtype", "token")), tuple(getattr(aval, "shape", ())))


@cache  # Printing a NumPy dtype is slow.
def _dtype_name(dtype: Any) -> str:
    return short_name(str(dtype))


def attributes_of(eqn: Any, opcode: str) -> dict[str, Any]:
    """What the FLOP counter needs of an equation's parameters."""
    params = eqn.params
    if opcode == "dot":
        return {"lhs_contracting_dims": params["dimension_numbers"][0][0]}
    if opcode == "scaled-dot":  # `scaled_matmul` always contracts the last axes.
        numbers = params.get("dimension_numbers")
        return {"lhs_contracting_dims": numbers[0][0] if numbers else (-1,)}
    if opcode == "ragged-dot":
        numbers = params["ragged_dot_dimension_numbers"]
        (_, contracting), (_, batch) = numbers.dot_dimension_numbers
        return {
            "rhs_contracting_dims": contracting,
            "rhs_batch_dims": batch,
            "rhs_group_dims": numbers.rhs_group_dimensions,
        }
    if opcode == "convolution":
        return _convolution(params, eqn.invars[1].aval.shape)
    if opcode == "reduce-window":
        return {"window": tuple(map(WindowAxis, params["window_dimensions"]))}
    if opcode == "fft":
        return {"fft_length": params["fft_lengths"], "fft_type": params["fft_type"].name}
    if eqn.primitive.name.startswith("dot_product_attention"):
        return _cudnn_attention(eqn)
    if eqn.primitive.name.startswith("te_fused_attn_"):
        return {"custom_call_target": eqn.primitive.name}
    if estimate := params.get("cost_estimate"):
        stated = {name: getattr(estimate, name) for name in _ESTIMATED}
        return {"backend_config": {"custom_call_config": {"cost_estimate": stated}}}
    return {}


def _cudnn_attention(eqn: Any) -> dict[str, Any]:
    """The attributes of the custom call that cuDNN's attention is lowered to."""
    query, key = (operand.aval.shape for operand in eqn.invars[:2])
    if query[:-3] != key[:-3]:
        return {}  # A paged cache, whose length is not in its shape.
    heads_first = eqn.params.get("layout") == 1
    *batch, queries, heads = query[:-1]
    queries, heads = (heads, queries) if heads_first else (queries, heads)
    config = {
        "intermediate_tensor_shape": {
            "dimensions": (*batch, heads, queries, key[-2 if heads_first else -3])
        },
        "mask_type": getattr(eqn.params.get("mask_type"), "name", ""),
        "sliding_window_length": eqn.params.get("sliding_window_length") or 0,
    }
    return {
        "custom_call_target": "__cudnn$fmha" + ("Backward" if "bwd" in eqn.primitive.name else ""),
        "backend_config": config,
    }


def _convolution(params: Mapping[str, Any], kernel: tuple[int, ...]) -> dict[str, Any]:
    axes = ConvolutionAxes(*params["dimension_numbers"])
    window = (
        WindowAxis(kernel[axis], stride, low, high, lhs_dilation, rhs_dilation)
        for axis, stride, (low, high), lhs_dilation, rhs_dilation in zip(
            axes.kernel[2:],
            params["window_strides"],
            params["padding"],
            params["lhs_dilation"],
            params["rhs_dilation"],
            strict=True,
        )
    )
    return {"convolution_axes": axes, "window": tuple(window)}
