"""How long one op takes that stays on its device, or that copies to or from its host."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from nnxprof.processing.hardware import fits as efficiency
from nnxprof.processing.hardware.fits import GPU, TPU, Family
from nnxprof.processing.hardware.targets import Target
from nnxprof.processing.profile.model import Device
from nnxprof.processing.program.cost.contractions import fewest_channels
from nnxprof.processing.program.cost.library_calls import is_attention_call
from nnxprof.processing.program.cost.roofline import Arithmetic, Roofline, is_matmul, precision_of
from nnxprof.processing.program.cost.traffic import bytes_moved, crosses_to_host
from nnxprof.processing.program.model import Op
from nnxprof.processing.program.opcodes import parts_of


class Work(NamedTuple):
    seconds: float
    memory_s: float  # The part of it in which main memory serves nothing else.


class KernelTimes:
    def __init__(self, target: Target, device: Device, cycles: Mapping[str, int]) -> None:
        """See `PlanRecord.cycles`."""
        self._target, self._device, self._cycles = target, device, cycles
        self._roofline = Roofline(device)

    def work(self, op: Op) -> Work:
        """Of one execution. For the start of an asynchronous op, the work that it starts."""
        parts, moved = parts_of(op), bytes_moved(op)
        arithmetic, moving = self._roofline.arithmetic(parts), moved * self._roofline.byte_s
        computing = max(arithmetic.matmuls, arithmetic.vectors)
        if not computing and not moving and op.opcode != "fusion":
            return Work(0, 0)
        cycles = self._cycles.get(op.name)
        if crosses_to_host(op):
            seconds = moved / self._target.host_bytes_per_s + GPU["stream"].launch_s
        elif gpu := self._target.gpu:
            seconds = self._on_gpu(parts, arithmetic, moving, gpu.capability[0])
        # A TPU's figure for an op with no matmul is several times what its bandwidth suggests.
        elif arithmetic.matmuls and (cycles := cycles or estimated_cycles(op)):
            counted = cycles / (self._device.clock_hz or math.inf)
            seconds = max(counted, computing, moving) + TPU.launch_s
        else:
            seconds = TPU.seconds(computing, moving)
        return Work(seconds, moving)

    def _on_gpu(
        self, parts: Sequence[Op], arithmetic: Arithmetic, moving_s: float, generation: int
    ) -> float:
        family, main = family_of(parts)
        if main is None:
            return GPU[family].seconds(arithmetic.vectors, moving_s)
        if family == "scatter":
            return efficiency.scatter_s(self._roofline.arithmetic([main]).vectors, moving_s)
        if family == "sort":
            dims = main.operands[0].shapes[0].dims
            axis, *_ = main.attributes.get("dimensions") or [-1]
            return efficiency.sort_s(dims[axis] if dims else 1, moving_s)
        computing_s = arithmetic.matmuls / efficiency.matmul_speed(generation, precision_of(main))
        if family == "attention":
            name = f"{main.attributes['custom_call_target']} {main.op_name}".lower()
            is_backward = "backward" in name or ("transpose(" in name and "rematted" not in name)
            return efficiency.attention_s(computing_s, moving_s, is_backward=is_backward)
        if channels := fewest_channels(main):
            computing_s /= efficiency.tile_use(channels)
        return GPU[family].seconds(max(computing_s, arithmetic.vectors), moving_s)


def family_of(parts: Sequence[Op]) -> tuple[Family, Op | None]:
    """Which fit a GPU kernel follows, and the instruction in it that decides its time."""
    for part in parts:
        target = part.attributes["custom_call_target"] if part.opcode == "custom-call" else ""
        if is_matmul(part):
            if is_attention_call(part):
                return "attention", part
            return "convolution" if target.startswith("__cudnn$conv") else "matmul", part
        if part.opcode == "scatter":
            return "scatter", part
        if part.opcode == "sort" or target.startswith(("__cub$", "xla.gpu.ext.cub")):
            return "sort", part
    opcodes = {part.opcode for part in parts}
    if "reduce" in opcodes:
        return "softmax" if "exponential" in opcodes else "reduction", None
    return "stream", None


def estimated_cycles(op: Op) -> int | None:
    """What a TPU's compiler expects of the code that it made for `op`."""
    with suppress(LookupError, TypeError, ValueError):
        cycles = int(op.attributes["backend_config"]["window_config"]["estimated_cycles"])
        return cycles if 0 < cycles < 1 << 62 else None  # The largest integer stands for unknown.
    return None
