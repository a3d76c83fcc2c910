"""What an op's work costs in time. It splits a fusion among modules, and predicts a plan's ops.

docs/time-model.md explains it.
"""

import math
from typing import NamedTuple

from nnxprof.processing.hardware import PRECISIONS
from nnxprof.processing.profile.model import Device
from nnxprof.processing.program.cost.flops import own_flops
from nnxprof.processing.program.cost.library_calls import is_product_call
from nnxprof.processing.program.dtypes import bits
from nnxprof.processing.program.model import Op
from nnxprof.processing.targets import find_target

_PRODUCTS = ("convolution", "dot", "ragged-dot", "scaled-dot")


class Prices(NamedTuple):
    """Seconds, at a device's peak rates."""

    product_flop: float  # In 16 bits.
    other_flop: float
    byte: float  # To or from main memory.

    @classmethod
    def of(cls, device: Device) -> "Prices":
        rates = device.peak_flops_per_s, device.vector_flops_per_s, device.peak_bytes_per_s
        return cls(*(1 / rate if rate else math.nan for rate in rates))

    def arithmetic(self, op: Op) -> float:
        return (own_flops(op) or 0) * (self.product_flop if is_product(op) else self.other_flop)


# For splitting fusions. Other generations have much the same proportions.
PRICES = {
    target.backend: Prices.of(Device.of("", target.chip))
    for target in map(find_target, ("H100", "v6e-1"))
}
# A CPU's caches hide what is read from memory, so there each element that an op touches has a
# price, in elementwise operations. These two were fitted on convolutional models.
_CPU_PRODUCT_FLOP = 1 / 24
_CPU_ELEMENT = 1 / 2


def is_product(op: Op) -> bool:
    return op.opcode in _PRODUCTS or (op.opcode == "custom-call" and is_product_call(op))


def precision_of(product: Op) -> int:
    """A product runs at the rate of its wider operand. Returns its row in PRECISIONS, or -1."""
    dtypes = [
        shape.dtype
        for operand in product.operands[:2]
        for shape in operand.shapes[:1]
        if shape.size
    ]
    if not dtypes:
        return -1
    widest = max(dtypes, key=bits)
    by_width = {64: "float64", 32: "float32", 16: "16-bit", 4: "4-bit"}
    name = by_width.get(bits(widest), "float8" if widest.startswith("f") else "int8")
    return PRECISIONS.index({"c64": "float32", "c128": "float64"}.get(widest, name))


def arithmetic_price(op: Op, backend: str) -> float:
    """Of an op inside a fusion. On an accelerator the fusion's bytes come on top."""
    if prices := PRICES.get(backend):
        return prices.arithmetic(op)
    flops = own_flops(op) or 0
    if op.opcode in ("dot", "convolution"):
        elements = sum(shape.size for each in (op, *op.operands) for shape in each.shapes)
        return flops * _CPU_PRODUCT_FLOP + elements * _CPU_ELEMENT
    # An update in place moves only its second operand.
    moved = op.operands[1] if op.opcode == "dynamic-update-slice" and op.operands[1:] else op
    return flops or _CPU_ELEMENT * sum(shape.size for shape in moved.shapes)
