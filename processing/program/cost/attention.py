"""Fused attention kernels: which calls they are, and the scores that their masks leave."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from nnxprof.processing.program.model import Op

# Of Transformer Engine's `NVTE_Mask_Type`.
_TE_CAUSAL, _TE_UNPADDED = (2, 3, 4, 5), (0, 2, 4)
_TPU = re.compile(r"(?:splash_m[hq]a|flash_mha_bwd)_(fwd|dq|dkv)[\w=]*\)*/pallas_call$")
_TRITON = re.compile(r"mha_(forward|backward)\)*/pallas_call$")
_MOSAIC_GPU_FILE = "attention_mgpu.py"


class Mask(NamedTuple):
    is_causal: bool = False
    window: int = 0  # The keys that a query sees at most, or 0 for all.
    is_known: bool = True  # If not, the kernel may skip more or less than this says.

    def computed(self, queries: int, keys: int) -> float:
        """Return the fraction of the scores that is computed: a half for a square causal mask."""
        if not self.is_causal or not queries * keys:
            return 1
        hidden = _triangle(max(queries - self.window, 0), keys) if self.window else 0
        return (_triangle(queries, keys) - hidden) / (queries * keys)


_NO_MASK = Mask()
# A Pallas kernel's mask is inside its code. Splash attention's is nearly always causal, while the
# kernels for GPUs have none by default.
_GUESSED = Mask(is_causal=True, is_known=False)


def _triangle(queries: int, keys: int) -> float:
    side = min(queries, keys)
    return side * side / 2 + (queries - side) * keys


def mask_of(op: Op) -> Mask:
    if op.opcode != "custom-call":
        return _NO_MASK
    if op.target.startswith("__cudnn$fmha"):
        config = op.attributes.get("backend_config", {})
        return _cudnn(config.get("cudnn_fmha_backend_config", config))
    if op.target.startswith("te_fused_attn_"):
        return _transformer_engine(op.attributes.get("backend_config", {}))
    if kernel := attention_kernel(op):
        return _GUESSED if kernel.is_for_tpu else Mask(is_known=False)
    return _NO_MASK


def _cudnn(config: Any) -> Mask:
    if not isinstance(config, Mapping):
        return Mask(is_known=False)
    kind, window = str(config.get("mask_type", "")), str(config.get("sliding_window_length", 0))
    length = int(window) if window.isdecimal() and len(window) < 20 else 0
    # How much of a sequence is padding is known only when it runs.
    return Mask("CAUSAL" in kind or length > 0, length, "PADDING" not in kind)


def _transformer_engine(config: Mapping[str, Any]) -> Mask:
    kind, left = config.get("mask_type"), config.get("window_size_left", -1)
    if not isinstance(kind, int) or not isinstance(left, int):
        return Mask(is_known=False)
    is_causal = kind in _TE_CAUSAL
    return Mask(is_causal, max(left + 1, 0), kind in _TE_UNPADDED and (is_causal or left < 0))


class AttentionKernel(NamedTuple):
    gives: Literal["output", "dq", "dkv"]  # With "dkv", a fused kernel gives the query's too.
    keys_axis: int  # The sequence axis. The heads come before it on a TPU, and after it on a GPU.

    @property
    def is_for_tpu(self) -> bool:
        return self.keys_axis == -2


def is_attention_call(op: Op) -> bool:
    is_library = op.target.startswith(("__cudnn$fmha", "te_fused_attn_"))
    return is_library or (op.opcode == "custom-call" and attention_kernel(op) is not None)


def attention_kernel(op: Op) -> AttentionKernel | None:
    if match := _TPU.search(op.op_name):
        return AttentionKernel(
            "output" if match[1] == "fwd" else "dq" if match[1] == "dq" else "dkv", -2
        )
    if match := _TRITON.search(op.op_name):
        return AttentionKernel("output" if match[1] == "forward" else "dkv", -3)
    if op.target.startswith("mosaic_gpu"):
        return _mosaic_gpu(op)
    return None


def _mosaic_gpu(op: Op) -> AttentionKernel | None:
    """Identify a Mosaic GPU kernel by its operands. None has a name, and no backward one a line."""
    shapes = [shape for operand in op.operands for shape in operand.shapes]
    ranks = [len(shape.dims) for shape in shapes]
    if ranks == [4, 4, 4] and any(frame.file.endswith(_MOSAIC_GPU_FILE) for frame in op.stack):
        return AttentionKernel("output", -3)
    if ranks == [4, 4, 4, 4, 3, 3]:
        batch, length, heads, _ = shapes[0].dims
        if shapes[4].dims == shapes[5].dims == (batch, heads, length):  # The softmax's statistics.
            return AttentionKernel("dq" if len(op.shapes) == 1 else "dkv", -3)
    return None


def pallas_attention(op: Op, kernel: AttentionKernel, computed: Callable[[int, int], float]) -> int:
    """Count a kernel's FLOPs. `computed(queries, keys)` is the fraction that the mask leaves."""
    floats = [x.shapes[0] for x in op.operands if x.shapes and x.shapes[0].is_float]
    query, key, value = floats[:3]
    queries, keys = query.dims[kernel.keys_axis], key.dims[kernel.keys_axis]
    scores = round(math.prod(query.dims[:-1]) * keys * computed(queries, keys))
    of_query, of_value = 2 * scores * query.dims[-1], 2 * scores * value.dims[-1]
    if kernel.gives == "output":
        return of_query + of_value
    if kernel.gives == "dq":  # The scores, their gradient, and that of the query.
        return 2 * of_query + of_value
    # The scores, their gradient, and the gradients of the keys and values, and maybe of the query.
    gradients = sum(x.dtype == query.dtype and len(x.dims) >= len(key.dims) for x in op.shapes)
    return (3 if gradients > 2 else 2) * of_query + 2 * of_value
