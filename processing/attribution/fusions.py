"""How the time of a fusion or a loop divides among the instructions inside it."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

from nnxprof.processing.attribution.evidence import Found, sum_by_owner
from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.hardware.chips import typical
from nnxprof.processing.hardware.fits import CPU_ELEMENT, CPU_MATMUL_FLOP
from nnxprof.processing.program.cost.flops import own_flops
from nnxprof.processing.program.cost.kernels import Kernels
from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.cost.traffic import fused_reads, fused_writes
from nnxprof.processing.program.dataflow import Dataflow, Value
from nnxprof.processing.program.model import Computation, Op
from nnxprof.processing.program.opcodes import CONTROL_FLOW, FREE, MATMULS, wraps

_SEARCHED = 32  # Arrays, from any one operand or result.


class Repeats(NamedTuple):
    least: int
    most: int


def repeats_inside(op: Op) -> dict[Op, Repeats]:
    """Count how often each inner op runs in one execution. A loop of unknown length counts once."""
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
    """Divide the bytes: an operand goes to its first readers, and a result to its last maker."""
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
    """What the instructions inside an op cost, which decides each owner's share of its time."""

    def __init__(self, kernels: Kernels) -> None:
        chip = kernels.chip
        self.counts_bytes = chip.backend != "cpu"  # A CPU's prices already include the bytes.
        is_known = not self.counts_bytes or (chip.has_floors and chip.vector_flops_per_s)
        self._kernels = kernels if is_known else kernels.on(typical(chip.backend))

    def of_part(self, part: Op, op: Op) -> float:
        if not self.counts_bytes:
            return _cpu_price(part)
        seconds = self._flop_s(op) if is_matmul(part) else self._kernels.chip.vector_flop_s
        return (own_flops(part) or 0) * seconds

    def by_owner(
        self, op: Op, parts: Mapping[Op, Found], moved: Mapping[Owner, float]
    ) -> dict[Owner, float]:
        """Each owner's part of the least time that `op` needs.

        Each owner first gets the time of its FLOPs at the peak rate, so that none seems faster than
        the peak. The vector units and the memory work meanwhile. If either takes longer, the extra
        time goes to the owners that wait for them.
        """
        repeats = repeats_inside(op) if op.opcode in CONTROL_FLOW else {}

        def summed(price: Callable[[Op], float]) -> dict[Owner, float]:
            return sum_by_owner(parts, lambda x: price(x) * (repeats[x].most if repeats else 1))

        if not self.counts_bytes:
            return summed(_cpu_price)
        chip, flop_s = self._kernels.chip, self._flop_s(op)
        flops = {part: own_flops(part) or 0 for part in parts}
        prices = summed(lambda x: flops[x] * flop_s)
        vectors = summed(lambda x: 0 if is_matmul(x) else flops[x] * chip.vector_flop_s)
        moving = {owner: size * chip.byte_s for owner, size in moved.items()}
        rest = max(sum(vectors.values()), sum(moving.values())) - sum(prices.values())
        waits = {x: max(vectors[x], moving.get(x, 0)) - prices[x] for x in {**vectors, **moving}}
        waiting = sum(wait for wait in waits.values() if wait > 0)
        for owner, wait in waits.items():
            if rest > 0 and wait > 0:
                prices[owner] += rest * wait / waiting
        return {owner: price for owner, price in prices.items() if price}

    def _flop_s(self, op: Op) -> float:
        """Return the time of one FLOP at the op's precision, or at 16 bits if that is unknown."""
        kernel = self._kernels[op]
        is_known = kernel.compute_s > 0
        return kernel.compute_s / kernel.cost.flops if is_known else self._kernels.chip.flop_s


def _cpu_price(op: Op) -> float:
    flops = own_flops(op) or 0
    if op.opcode in MATMULS:
        elements = sum(shape.size for each in (op, *op.operands) for shape in each.shapes)
        return flops * CPU_MATMUL_FLOP + elements * CPU_ELEMENT
    # An update in place moves only its second operand.
    moved = op.operands[1] if op.opcode == "dynamic-update-slice" and op.operands[1:] else op
    return flops or CPU_ELEMENT * sum(shape.size for shape in moved.shapes)
