"""How long one op takes that stays on its device: by XLA's own figure, or else by a roofline."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from nnxprof.processing.attribution.fusions import parts_inside, wraps
from nnxprof.processing.hardware import PRECISIONS
from nnxprof.processing.profile.model import Device
from nnxprof.processing.program.cost.flops import cost
from nnxprof.processing.program.cost.library_calls import unskipped
from nnxprof.processing.program.cost.time import Prices, is_product, precision_of
from nnxprof.processing.program.hlo.schema import HOST_SPACE
from nnxprof.processing.program.model import Op


class _Efficiency(NamedTuple):
    """The parts of the peak rates that a good kernel reaches."""

    product: float
    memory: float
    launch_s: float  # What any kernel takes on top.


_EFFICIENCY = {"gpu": _Efficiency(0.65, 0.85, 2e-6), "tpu": _Efficiency(0.85, 0.85, 1e-7)}
_HOST_BYTES_PER_S = 25e9  # Over PCIe.
_ON_HOST = f"S({HOST_SPACE})"


class Work(NamedTuple):
    seconds: float
    memory_s: float  # The part of it in which main memory serves nothing else.


class KernelTimes:
    def __init__(self, backend: str, device: Device, cycles: Mapping[str, int]) -> None:
        """See `PlanRecord.cycles`."""
        self._device, self._prices, self._cycles = device, Prices.of(device), cycles
        self._efficiency = _EFFICIENCY[backend]

    def work(self, op: Op) -> Work:
        """Of one execution. For the start of an asynchronous op, the work that it starts."""
        product, memory, launch_s = self._efficiency
        computing, moving = self._arithmetic(op), cost(op).bytes * self._prices.byte
        if not computing and not moving and op.opcode != "fusion":
            return Work(0, 0)
        if _crosses_to_host(op):
            return Work(moving / self._prices.byte / _HOST_BYTES_PER_S + launch_s, moving)
        cycles = self._cycles.get(op.name) or estimated_cycles(op)
        # A TPU's figure for an op with no product is several times what its bandwidth suggests.
        if cycles and self._device.clock_hz and any(map(is_product, _parts(op))):
            seconds = max(cycles / self._device.clock_hz, computing, moving)
        else:
            seconds = max(computing / product, max(moving, _gpu_estimate(op)) / memory)
        return Work(seconds + launch_s, moving)

    def _arithmetic(self, op: Op) -> float:
        """At peak rates. Matrix and vector units work side by side."""
        products = others = 0.0
        for part in _parts(op):
            seconds = self._prices.arithmetic(part)
            if is_product(part):
                products += seconds * unskipped(part).likely / self._speedup(part)
            else:
                others += seconds
        return max(products, others)

    def _speedup(self, product: Op) -> float:
        row = precision_of(product)
        return (self._device.speedups or {}).get(PRECISIONS[row], 1) if row >= 0 else 1


def _parts(op: Op) -> Iterable[Op]:
    return parts_inside(op) if wraps(op) else [op]


def estimated_cycles(op: Op) -> int | None:
    """What a TPU's compiler expects of the code that it made for `op`."""
    with suppress(LookupError, TypeError, ValueError):
        cycles = int(op.attributes["backend_config"]["window_config"]["estimated_cycles"])
        return cycles if 0 < cycles < 1 << 62 else None  # The largest integer stands for unknown.
    return None


def _gpu_estimate(op: Op) -> float:
    """XLA's, at peak rates, for a kernel that it writes itself. It knows of uncoalesced reads.

    Those for Triton's kernels are off by orders of magnitude, and autotuning would replace them.
    """
    with suppress(LookupError, TypeError, ValueError):
        if op.attributes["fusion_kind"] in ("kLoop", "kInput"):
            estimates = op.attributes["backend_config"]["reification_cost"]
            seconds = min(float(each["exec_time_us"]) for each in estimates) / 1e6
            return seconds if 0 < seconds < math.inf else 0
    return 0


def _crosses_to_host(op: Op) -> bool:
    is_copy = op.opcode.endswith("-start") or op.opcode == "copy"
    return is_copy and any(_ON_HOST in each.attributes["type"] for each in (op, *op.operands))
