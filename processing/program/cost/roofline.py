"""The one cost of an op in time: what it needs of each of a device's units, at their peak rates.

Floors, the split of a fusion and a plan's times all follow from it; see docs/how-it-works.md.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from nnxprof.processing.profile.model import Device
from nnxprof.processing.program.cost.attention import mask_of
from nnxprof.processing.program.cost.flops import own_flops
from nnxprof.processing.program.cost.library_calls import is_matmul_call
from nnxprof.processing.program.cost.traffic import Cache, bytes_moved
from nnxprof.processing.program.model import Op, Program, bits
from nnxprof.processing.program.opcodes import parts_of

_MATMULS = ("convolution", "dot", "ragged-dot", "scaled-dot")
# A CPU's caches hide what is read from memory, so there each element that an op touches has a
# price, in elementwise operations. These two were fitted on convolutional models.
_CPU_MATMUL_FLOP = 1 / 24
_CPU_ELEMENT = 1 / 2


class Arithmetic(NamedTuple):
    """Seconds of the matrix units and of the vector units, which work side by side."""

    matmuls: float
    vectors: float
    matmul_flops: int
    is_rate_known: bool  # If not, `matmuls` is at the rate for 16 bits.


class Demand(NamedTuple):
    """Of one execution, in seconds. What needs an unknown rate is NaN."""

    arithmetic: Arithmetic
    memory: float  # For the bytes that no cache can have held.
    cache: float  # For all its bytes, at the cache's rate.
    has_known_work: bool  # False for attention whose mask is only guessed.

    @property
    def floor(self) -> float:
        """The vector units are left out, as one instruction may do several of our FLOPs."""
        is_sure = self.has_known_work and self.arithmetic.is_rate_known
        return max(self.memory, self.cache, self.arithmetic.matmuls * is_sure)


class Roofline:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._cache = Cache(device.cache_bytes or 0)
        self._matmul_flop_s = 1 / (device.peak_flops_per_s or math.nan)
        self._vector_flop_s = 1 / (device.vector_flops_per_s or math.inf)
        self.vector_speed = self._matmul_flop_s / (
            self._vector_flop_s or math.inf
        )  # Matmuls have 1.
        self.byte_s = 1 / (device.peak_bytes_per_s or math.nan)
        self._cached_byte_s = 1 / (device.cache_bytes_per_s or math.inf)

    def demand(self, op: Op, program: Program) -> Demand:
        return Demand(
            self.arithmetic(parts_of(op)),
            self._cache.missed_bytes(op, program) * self.byte_s,
            bytes_moved(op) * self._cached_byte_s,
            mask_of(op).is_known,
        )

    def arithmetic(self, ops: Iterable[Op]) -> Arithmetic:
        matmuls, vectors, matmul_flops, is_known = 0.0, 0.0, 0, True
        for op in ops:
            if not (flops := own_flops(op)):
                continue
            if is_matmul(op):
                speedups = self._device.speedups
                speedup = 1 if speedups is None else speedups.get(precision_of(op))
                matmuls += flops * self._matmul_flop_s / (speedup or 1)
                matmul_flops += flops
                is_known &= speedup is not None
            else:
                vectors += flops * self._vector_flop_s
        return Arithmetic(matmuls, vectors, matmul_flops, is_known)


def is_matmul(op: Op) -> bool:
    """Convolutions and fused attention are matmuls too: they run on the same units."""
    return op.opcode in _MATMULS or (op.opcode == "custom-call" and is_matmul_call(op))


def precision_of(matmul: Op) -> str:
    """A matmul runs at the rate of its wider operand. Returns one of `hardware.PRECISIONS`."""
    dtypes = [x.dtype for operand in matmul.operands[:2] for x in operand.shapes[:1] if x.size]
    widest = max(dtypes, key=bits, default="bf16")
    by_width = {64: "float64", 32: "float32", 16: "16-bit", 4: "4-bit"}
    name = by_width.get(bits(widest), "float8" if widest.startswith("f") else "int8")
    return {"c64": "float32", "c128": "float64"}.get(widest, name)


def cpu_price(op: Op) -> float:
    """Of an instruction inside a fusion on CPU, whose peak rates are unknown."""
    flops = own_flops(op) or 0
    if op.opcode in ("dot", "convolution"):
        elements = sum(shape.size for each in (op, *op.operands) for shape in each.shapes)
        return flops * _CPU_MATMUL_FLOP + elements * _CPU_ELEMENT
    # An update in place moves only its second operand.
    moved = op.operands[1] if op.opcode == "dynamic-update-slice" and op.operands[1:] else op
    return flops or _CPU_ELEMENT * sum(shape.size for shape in moved.shapes)
