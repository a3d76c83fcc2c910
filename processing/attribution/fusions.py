"""How the time of a fusion or a loop divides among the instructions inside it."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cache
from typing import NamedTuple

from nnxprof.processing.attribution.evidence import Found, sum_by_owner
from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.hardware.targets import find_target
from nnxprof.processing.profile.model import Device
from nnxprof.processing.program.cost.roofline import Roofline, cpu_price
from nnxprof.processing.program.cost.traffic import fused_reads, fused_writes
from nnxprof.processing.program.dataflow import Dataflow, Value
from nnxprof.processing.program.model import Computation, Op
from nnxprof.processing.program.opcodes import CONTROL_FLOW, FREE, wraps

_SEARCHED = 32  # Arrays, from any one operand or result.


class Repeats(NamedTuple):
    least: int
    most: int


def repeats_inside(op: Op) -> dict[Op, Repeats]:
    """How often each of `parts_inside` runs in one execution. An unknown loop counts once."""
    return _repeats(op, {})


def _repeats(op: Op, known: dict[Computation, dict[Op, Repeats]]) -> dict[Op, Repeats]:
    """Each computation is counted once, however many ops call it."""
    trips = int(op.attributes.get("trip_count", 1)) if op.opcode == "while" else 1
    least = 0 if op.opcode == "conditional" else trips
    for body in (body for body in op.calls if body not in known):
        known[body] = {}  # In a damaged file, a computation may call itself.
        known[body] = _added(
            _repeats(part, known)
            if part.calls and (wraps(part) or part.opcode in CONTROL_FLOW)
            else {part: Repeats(1, 1)}
            for part in body.ops
            if part.opcode not in FREE
        )
    once = _added(known[body] for body in op.calls)
    return {part: Repeats(x.least * least, x.most * trips) for part, x in once.items()}


def _added(counts: Iterable[dict[Op, Repeats]]) -> dict[Op, Repeats]:
    sums: dict[Op, Repeats] = {}
    for part, count in (item for each in counts for item in each.items()):
        before = sums.get(part, Repeats(0, 0))
        sums[part] = Repeats(before.least + count.least, before.most + count.most)
    return sums


def bytes_by_part(fusion: Op, flow: Dataflow, parts: Container[Op]) -> dict[Op, float]:
    """An operand counts for the first of `parts` to read it, a result for the last to make it."""
    moved: dict[Op, float] = defaultdict(float)
    body = fusion.calls[0]
    for parameter, amount in fused_reads(body).items():
        readers = _first_readers(parameter, flow, parts)
        for reader in readers:
            moved[reader] += amount / len(readers)
    for position, amount in enumerate(fused_writes(body)):
        op = flow.origin(Value(body.root, (position,) if body.root.opcode == "tuple" else ())).op
        for _ in range(_SEARCHED):
            if op in parts:
                moved[op] += amount
            if op in parts or not op.operands:
                break
            op = flow.origin(Value(op.operands[0])).op
    return moved


def _first_readers(parameter: Op, flow: Dataflow, parts: Container[Op]) -> list[Op]:
    readers, values = [], [Value(parameter)]
    for value in values:
        for result in flow.uses(value).results:
            if result.op in parts:
                readers.append(result.op)
            elif len(values) < _SEARCHED:
                values.append(result)
    return readers


class Prices:
    def __init__(self, backend: str, device: Device | None) -> None:
        self._roofline = None
        if backend != "cpu":
            is_known = device and device.has_floors and device.vector_flops_per_s
            self._roofline = Roofline(device if device and is_known else _typical(backend))

    @property
    def counts_bytes(self) -> bool:
        """On CPU, the price of each instruction includes its bytes."""
        return self._roofline is not None

    def of_part(self, op: Op) -> float:
        if self._roofline is None:
            return cpu_price(op)
        arithmetic = self._roofline.arithmetic([op])
        return arithmetic.matmuls + arithmetic.vectors

    def by_owner(
        self, parts: Mapping[Op, Found], repeats: Mapping[Op, Repeats], moved: Mapping[Owner, float]
    ) -> dict[Owner, float]:
        """Each owner's part of the least time that the whole op needs.

        Its FLOPs at the matmuls' rate come first, so that no owner computes faster than the peak.
        The vector units and the memory work meanwhile. If either takes longer, the rest goes to
        the owners that wait for them.
        """

        def summed(price: Callable[[Op], float]) -> dict[Owner, float]:
            return sum_by_owner(parts, lambda x: price(x) * (repeats[x].most if repeats else 1))

        if (roofline := self._roofline) is None:
            return summed(cpu_price)
        work = {part: roofline.arithmetic([part]) for part in parts}
        vectors = summed(lambda x: work[x].vectors)
        prices = summed(lambda x: work[x].matmuls + work[x].vectors * roofline.vector_speed)
        moving = {owner: size * roofline.byte_s for owner, size in moved.items()}
        rest = max(sum(vectors.values()), sum(moving.values())) - sum(prices.values())
        waits = {x: max(vectors[x], moving.get(x, 0)) - prices[x] for x in {**vectors, **moving}}
        waiting = sum(wait for wait in waits.values() if wait > 0)
        for owner, wait in waits.items():
            if rest > 0 and wait > 0:
                prices[owner] += rest * wait / waiting
        return {owner: price for owner, price in prices.items() if price}


@cache
def _typical(backend: str) -> Device:
    """For a device whose rates are unknown. Generations have much the same proportions."""
    return Device.of("", find_target("H100" if backend == "gpu" else "v6e-1").chip)
