"""The one record of a kernel: what it is, what it does, and how long that takes on a device.

Floors, rates, the split of a fusion and the findings all read it, and `timing` adds real times.
docs/how-it-works.md explains its figures.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

from nnxprof.processing.hardware.chips import Chip, Precision
from nnxprof.processing.profile.model import OpKind
from nnxprof.processing.program.cost.attention import is_attention_call, mask_of
from nnxprof.processing.program.cost.flops import Cost, cost, own_flops
from nnxprof.processing.program.cost.matmuls import SORT_CALLS, TOP_K_CALLS, is_matmul, precision_of
from nnxprof.processing.program.cost.traffic import Cache
from nnxprof.processing.program.dataflow import DAMAGED, Dataflow, Value
from nnxprof.processing.program.model import Op, Program, Shape
from nnxprof.processing.program.opcodes import (
    COMPLETIONS,
    CONTROL_FLOW,
    MATMUL_HALVES,
    MOVES,
    PRODUCTS,
    is_collective,
    parts_of,
)

# A special case within a kind of kernel. A "one-row" matmul is written as `MATMUL_HALVES`, and
# "pooling-gradient" is the scatter that XLA makes of the gradient of `max_pool`.
Pattern = Literal["one-row", "softmax", "pooling", "pooling-gradient", "top-k"]

_SCRATCH = ("s8", "u8")  # A library call returns its workspace as such a vector.
# The first of these that a kernel has decides its kind.
_KINDS: dict[str, tuple[OpKind, Pattern | None]] = {
    "sort": ("sort", None),
    "topk": ("sort", "top-k"),
    "scatter": ("scatter", None),
    "select-and-scatter": ("scatter", "pooling-gradient"),
    "gather": ("gather", None),
    "reduce-window": ("reduction", "pooling"),
    "reduce": ("reduction", None),
}


class Kernel(NamedTuple):
    """One execution of one op. Times are in seconds, and NaN where they need an unknown rate."""

    op: Op
    parts: Sequence[Op]  # The instructions that do its work.
    cost: Cost  # Its FLOPs, and all its bytes.
    kind: OpKind
    pattern: Pattern | None = None
    main: Op | None = None  # The part that decides its kind, such as its largest matmul.
    precision: Precision | None = None  # Of that matmul.
    wasted_flops: float = 0  # The FLOPs in `cost` that XLA is known to have added.
    uncached_bytes: float = 0  # The bytes in `cost` that no cache can have held.
    compute_s: float = math.nan  # The time of its FLOPs, at the peak rate for its precision.
    matmul_s: float = math.nan  # The same for its matmuls alone. An unknown rate counts as 16-bit.
    traffic_s: float = math.nan  # The time of its bytes, at the peak rates of memory and cache.
    floor_s: float = math.nan  # The least time in which it could run.

    @property
    def has_matmuls(self) -> bool:
        return self.kind in ("matmul", "convolution", "attention")

    @property
    def shapes(self) -> list[Shape]:
        """The arrays that tell its size: a matmul's operands, or else its largest array."""
        if self.main and self.precision:
            return [x for operand in self.main.operands for x in operand.shapes[:1] if x.size]
        if self.main and self.pattern == "one-row":
            return [_largest_array(self.main, _halves_of_matmul(self.parts))]
        return [_largest_array(self.op, self.parts)]


class Kernels(dict[Op, Kernel]):
    """The kernels of one program on one chip. Each is worked out when it is first looked up."""

    def __init__(self, program: Program, flow: Dataflow, chip: Chip) -> None:
        self.chip, self._program, self._flow = chip, program, flow
        self._cache = Cache(chip.cache_bytes or 0)

    def on(self, chip: Chip) -> "Kernels":
        return self if chip == self.chip else Kernels(self._program, self._flow, chip)

    def __missing__(self, op: Op) -> Kernel:
        parts, whole = parts_of(op), cost(op, nested=False)
        try:
            kernel = Kernel(op, parts, whole, *_classified(op, parts))
            if kernel.main and is_matmul(kernel.main):
                precision, wasted = precision_of(kernel.main)[0], self._wasted_flops(kernel.main)
                kernel = kernel._replace(precision=precision, wasted_flops=wasted)
            if self.chip.flops_per_s or self.chip.bytes_per_s:
                kernel = self._with_times(kernel)
        except DAMAGED:
            kernel = Kernel(op, parts, whole, "other")
        self[op] = kernel
        return kernel

    def _wasted_flops(self, matmul: Op) -> float:
        """XLA makes a `ragged_dot` dense by giving each group all the rows, most of them masked."""
        if matmul.opcode == "ragged-dot" or "ragged_dot" not in matmul.op_name:
            return 0
        for operand in matmul.operands[:2]:
            masked = self._flow.behind_moves(Value(operand)).op
            if masked.opcode == "select" and len(masked.operands) > 1:
                rows = self._flow.origin(Value(masked.operands[1])).op
                if rows.opcode == "broadcast" and (size := rows.operands[0].shapes[0].size) > 1:
                    groups = max(masked.shapes[0].size // size, 1)
                    return (own_flops(matmul) or 0) * (1 - 1 / groups)
        return 0

    def _with_times(self, kernel: Kernel) -> Kernel:
        chip, (flops, moved, _) = self.chip, kernel.cost
        matmul_flops, slowdown, is_rate_known = self._matmuls(kernel)
        matmul_s = matmul_flops * slowdown * chip.flop_s
        compute_s = flops * slowdown * chip.flop_s if is_rate_known else math.nan
        uncached = self._cache.missed_bytes(kernel.op, self._program) if moved else 0
        traffic_s = max(uncached * chip.byte_s, moved * chip.cached_byte_s)
        kernel = kernel._replace(
            uncached_bytes=uncached, compute_s=compute_s, matmul_s=matmul_s, traffic_s=traffic_s
        )
        if not chip.has_floors:
            return kernel
        # The vector units set no floor, as one instruction may do several of our FLOPs.
        is_sure = is_rate_known and mask_of(kernel.op).is_known
        return kernel._replace(floor_s=max(traffic_s, compute_s if is_sure else 0))

    def _matmuls(self, kernel: Kernel) -> tuple[int, float, bool]:
        """Return the matmuls' FLOPs, their slowdown against 16 bits, and if all rates are known."""
        flops, weighted, is_known, speedups = 0, 0.0, True, self.chip.speedups
        for matmul in filter(is_matmul, kernel.parts) if kernel.precision else ():
            count, (precision, passes) = own_flops(matmul) or 0, precision_of(matmul)
            # A rate that the user gives holds for every precision.
            speedup = passes if speedups is None else speedups.get(precision)
            flops += count
            weighted += count * passes / (speedup or 1)
            is_known &= speedup is not None
        return flops, weighted / flops if flops else 1, is_known


def _classified(op: Op, parts: Sequence[Op]) -> tuple[OpKind, Pattern | None, Op | None]:
    if op.opcode in CONTROL_FLOW:
        return "other", None, None
    first = {part.opcode: part for part in reversed(parts)}
    if is_collective(op):
        return "collective", None, None
    if op.opcode in COMPLETIONS:
        return "copy", None, None
    if not PRODUCTS.isdisjoint(first) and (matmuls := list(filter(is_matmul, parts))):
        main = max(matmuls, key=lambda x: _largest_array(x).size)
        # A TPU writes every matmul as a convolution, so there only the primitive tells.
        if main.target.startswith("__cudnn$conv") or main.primitive.startswith("conv_general"):
            return "convolution", None, main
        return "attention" if is_attention_call(main) else "matmul", None, main
    if halves := _halves_of_matmul(parts):
        return "matmul", "one-row", halves[0]
    if call := first.get("custom-call"):
        if call.target.startswith(TOP_K_CALLS):
            return "sort", "top-k", call
        return "sort" if call.target.startswith(SORT_CALLS) else "other", None, call
    opcode = next((opcode for opcode in _KINDS if opcode in first), None)
    if opcode is None:
        # Arithmetic on scalars only works out where a slice lies.
        moves = all(x.opcode in MOVES or not any(shape.dims for shape in x.shapes) for x in parts)
        if moves and not (parts and MOVES.isdisjoint(first)):
            return "copy", None, None
    kind, pattern = _KINDS[opcode] if opcode else ("elementwise", None)
    if kind == "scatter" and any(x.primitive.startswith("select_and_scatter") for x in parts):
        pattern = "pooling-gradient"
    elif opcode in (None, "reduce") and "exponential" in first:
        # A softmax subtracts each row's maximum first, which a sigmoid does not.
        pattern = "softmax" if any(x.primitive == "sub" for x in parts) else None
    return kind, pattern, first.get(opcode or "")


def _halves_of_matmul(parts: Sequence[Op]) -> list[Op]:
    return [x for x in parts if x.opcode in MATMUL_HALVES and x.op_name.endswith("/dot_general")]


def _largest_array(op: Op, parts: Sequence[Op] = ()) -> Shape:
    """Return the slice that the op writes, or else the largest array that it returns or reduces."""
    shapes = [x for x in op.shapes if x.dtype not in _SCRATCH or len(x.dims) != 1] or [*op.shapes]
    for part in reversed(parts):
        if part.opcode == "dynamic-update-slice" and part.operands[1:]:
            return part.operands[1].shapes[0]
        if part.opcode in ("reduce", "reduce-window") and part.operands:
            shapes += part.operands[0].shapes
    return max(shapes, key=attrgetter("size"), default=Shape("token", ()))
