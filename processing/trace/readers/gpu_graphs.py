"""Finds the instructions behind the kernels of a CUDA or HIP graph.

Such kernels are labelled only with their graph. A kernel that XLA generated is named after an
instruction, but equal instructions share one kernel, and a library's kernels are named after none.
So a run's kernels are aligned with the program's schedule, along the path ("way") that contradicts
their names least. The kernels outside graphs are labelled, and so anchor that path.
That is a guess, which `gpu_nodes` replaces wherever the trace has node ids.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.model import Op, Program
from nnxprof.processing.program.opcodes import (
    collective_kind,
    is_collective,
    is_collective_kernel,
    unwrapped,
)
from nnxprof.processing.trace.readers import gpu_kernels as kernels
from nnxprof.processing.trace.readers.gpu_nodes import GraphKernel, Node, launches_of, link
from nnxprof.processing.trace.readers.gpu_schedule import (
    MOST_SKIPPED,
    START,
    Schedule,
    may_launch_more,
)

# The penalties of an alignment. Skipping an instruction that should have launched a kernel costs 1.
_SHARED_KERNEL = 0.1  # The kernel is named after an equal instruction.
_HELPER = 0.3  # A library call launches one more kernel, which is no matmul.
_UNLIKELY = 0.6  # A library's kernel that does not look like the call's.
_SECOND_PRODUCT = 0.9  # A call's second matmul, or a fusion with a kernel not named after it.
_MISNAMED = 1.9
_LEFT_OUT = 2
_JUMP = MOST_SKIPPED + 0.5  # A jump to any slot, as when a trace begins in the middle of a run.
_MARGIN = 4  # Ways that cost this much more than the best are dropped.
_MOST_WAYS = 128  # Only this many of the cheapest ways are kept.
_LONGEST_WAIT = 100  # The most kernels of the main stream that a collective may lag behind.


class Launch(NamedTuple):
    kernel: str
    label: str | None  # Its instruction, if it ran outside graphs.
    prepared: bool = False  # It follows a kernel with which a library begins a call.


class Match(NamedTuple):
    op: Op
    begins: bool  # Whether it counts for an execution, as one kernel of each does.
    is_linked: bool = False  # Whether the node id gave the match, which is then no guess.


class _Step(NamedTuple):
    """The last step of a way through the schedule. Each step consumes one kernel."""

    cost: float
    before: "_Step | None" = None
    slot: int = START
    placed: bool = False  # False if the kernel was left out.
    begins: bool = False
    aside: tuple[Op, ...] = ()  # See `Way.aside`.


class GraphMatcher:
    """Matches the kernels of one program's graphs to its instructions."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._schedule = Schedule(program)
        self._moves: dict[tuple[int, Launch], list[_Step]] = {}
        self._ways: dict[tuple[Launch, ...], list[_Step]] = {}

    def match(self, launches: Sequence[Launch], nodes: Sequence[Node | None]) -> list[Match | None]:
        """The instruction of each of one run's kernels, which are given in order of time."""
        matches = self._aligned(launches)
        for rows in launches_of(nodes):
            ran = [
                GraphKernel(launches[row].kernel, node, guess.op if guess else None)
                for row in rows
                for node, guess in [(nodes[row], matches[row])]
                if node
            ]
            begun: set[Op] = set()
            for member, op in link(self._schedule, ran).items():
                matches[rows[member]] = Match(op, op not in begun, is_linked=True)
                begun.add(op)
        return matches

    def _aligned(self, launches: Sequence[Launch]) -> list[Match | None]:
        main = [row for row, launch in enumerate(launches) if self._is_main(launch)]
        prepared = [False, *(kernels.is_preparation(launch.kernel) for launch in launches)]
        steps = self._best_way(tuple(Launch(*launches[row][:2], prepared[row]) for row in main))
        matches: list[Match | None] = [None] * len(launches)
        for row, step in zip(main, steps, strict=False):
            op = self._schedule.slots[step.slot].op if step.placed else None
            matches[row] = Match(op, step.begins) if op else self._by_name(launches[row], step.slot)
        for row, op in self._match_aside(launches, main, steps):
            matches[row] = Match(op, begins=True)
        # What prepares a call, or copies the operand of an op that works in place, comes before it.
        following, on_main = None, set(main)
        for row, (kernel, label, _) in reversed(list(enumerate(launches))):
            if row in on_main:
                following = None if label else matches[row]
            elif following and not matches[row] and not self._schedule.is_collective(kernel):
                matches[row] = following._replace(begins=False)
        return matches

    def _is_main(self, launch: Launch) -> bool:
        kernel, label, _ = launch
        if kernels.plain_name(label or kernel) in self._schedule.named:
            return not (label and kernels.is_copy(kernel))
        others = (self._schedule.is_collective, kernels.is_copy, kernels.is_preparation)
        return not (label or kernels.steers_graph(kernel) or any(x(kernel) for x in others))

    def _best_way(self, launches: tuple[Launch, ...]) -> list[_Step]:
        """A step for each kernel, and one more to the schedule's end."""
        if launches not in self._ways:
            ways = [_Step(0)]
            for launch in launches:
                ways = self._extended(ways, launch)
            step: _Step | None = min(map(self._ended, ways), key=lambda last: last.cost)
            steps = []
            while step and step.before:
                steps.append(step._replace(before=None))
                step = step.before
            self._ways[launches] = steps[::-1]
        return self._ways[launches]

    def _extended(self, ways: list[_Step], launch: Launch) -> list[_Step]:
        """The cheapest ways, best first, that take one more kernel."""
        best: dict[int, _Step] = {}
        limit = ways[0].cost + _LEFT_OUT + _MARGIN
        for way in ways:
            if (way.slot, launch) not in self._moves:
                self._moves[way.slot, launch] = list(self._moves_from(way.slot, launch))
            for move in self._moves[way.slot, launch]:
                cost = way.cost + move.cost
                if cost < (best[move.slot].cost if move.slot in best else limit):
                    best[move.slot] = _Step(cost, way, *move[2:])
        least = min(step.cost for step in best.values())
        if least - ways[0].cost > 1:
            cost = ways[0].cost + _JUMP
            for slot in self._candidates(launch, ways[0].slot)[:_MOST_WAYS]:
                if slot not in best or cost < best[slot].cost:
                    best[slot] = _Step(cost, ways[0], slot, placed=True, begins=True)
        kept = [step for step in best.values() if step.cost < least + _MARGIN]
        return sorted(kept, key=lambda step: step.cost)[:_MOST_WAYS]

    def _moves_from(self, slot: int, launch: Launch) -> Iterator[_Step]:
        for way in self._schedule.ways_from(slot):
            if (cost := self._misfit(launch, way.slot)) is not None:
                yield _Step(cost + way.skipped, None, way.slot, True, True, way.aside)
        if (cost := self._cost_of_another(launch, slot)) is not None:
            yield _Step(cost, None, slot, placed=True)
        yield _Step(_LEFT_OUT, None, slot)

    def _misfit(self, launch: Launch, slot: int) -> float | None:
        """Return the cost of the kernel starting the slot's instruction, or None if it cannot."""
        op, name = self._schedule.slots[slot].op, kernels.plain_name(launch.kernel)
        if not op or launch.label:
            return 0 if op and op.name == launch.label else None
        if name in self._schedule.named:
            if slot in self._schedule.named[name]:
                return 0
            if slot in self._schedule.alike[name]:
                return _SHARED_KERNEL
            return _MISNAMED if op.opcode == "fusion" else None
        if op.opcode == "fusion":
            return _SECOND_PRODUCT
        fits = kernels.is_matmul_kernel(name) == is_matmul(op)
        return 0 if fits and (not op.target or kernels.may_serve(name, op.target)) else _UNLIKELY

    def _cost_of_another(self, launch: Launch, slot: int) -> float | None:
        """The cost of the slot's instruction launching this kernel as well. None if it cannot."""
        op, name = self._schedule.slots[slot].op, kernels.plain_name(launch.kernel)
        if not op or launch.label:
            return 0 if op and op.name == launch.label else None
        if name in self._schedule.named or not may_launch_more(op, name):
            return None
        cost = _UNLIKELY if launch.prepared else 0
        if op.opcode == "fusion" or kernels.is_matmul_kernel(name):
            return cost + _SECOND_PRODUCT + (self._misfit(launch, slot) or 0) / 2
        return cost + _HELPER

    def _ended(self, way: _Step) -> _Step:
        for end in self._schedule.ways_from(way.slot):
            if end.slot == self._schedule.end:
                return _Step(way.cost + end.skipped, way, aside=end.aside)
        return _Step(way.cost + _JUMP, way)

    def _candidates(self, launch: Launch, after: int) -> list[int]:
        """The slots that the kernel's name allows, those that come soonest first."""
        name, schedule = kernels.plain_name(launch.label or launch.kernel), self._schedule
        slots = {*schedule.named.get(name, ()), *schedule.alike.get(name, ())}
        fitting = [slot for slot in slots if self._misfit(launch, slot) is not None]
        return sorted(fitting, key=lambda slot: (slot - after - 1) % len(schedule.slots))

    def _by_name(self, launch: Launch, near: int) -> Match | None:
        """Match a kernel that ran out of order to the nearest slot that its name allows."""
        slots = self._candidates(launch, near)
        op = slots and self._schedule.slots[min(slots, key=lambda slot: abs(slot - near))].op
        return Match(op, begins=True) if op else None

    def _match_aside(
        self, launches: Sequence[Launch], main: list[int], steps: list[_Step]
    ) -> Iterator[tuple[int, Op]]:
        """Pairs the copies and collectives with those that the way passed, kind by kind."""
        labelled = {self._program.ops.get(launch.label or "") for launch in launches}
        labelled = {unwrapped(op) for op in labelled if op}
        expected: dict[str | None, list[tuple[int, Op]]] = defaultdict(list)
        for position, step in enumerate(steps):
            for op in step.aside:
                if unwrapped(op) not in labelled:
                    expected[_kind_of_op(op)].append((position, op))
        seen: dict[str | None, list[int]] = defaultdict(list)
        for row, (kernel, label, _) in enumerate(launches):
            if not label and (own := self._schedule.own_collective(kernel)):
                seen[_kind_of_op(own)].append(row)
            elif not label and is_collective_kernel(kernel):
                seen[kernels.collective_run_by(kernel)].append(row)
            elif not label and kernels.is_copy(kernel):
                seen["copy"].append(row)
        for kind, rows in seen.items():
            if len(rows) == len(expected[kind]):
                yield from zip(rows, (op for _, op in expected[kind]), strict=True)
                continue
            waiting: dict[int, list[Op]] = defaultdict(list)
            for position, op in expected[kind]:
                waiting[position].append(op)
            for row in rows:
                position = bisect(main, row)
                # A copy is where it was launched. A collective may have waited for other devices.
                earliest = position if kind == "copy" else max(position - _LONGEST_WAIT, 0)
                for earlier in range(position, earliest - 1, -1):
                    if waiting.get(earlier):
                        yield row, waiting[earlier].pop(0)
                        break


def _kind_of_op(op: Op) -> str | None:
    """Return the kind under which `_match_aside` files this op's kernels."""
    if not is_collective(op):
        return "copy"
    inner = unwrapped(op)
    if inner.opcode == "fusion":
        return "compiled"
    kind = collective_kind(inner.opcode)
    return kind if kind in ("all-gather", "all-reduce", "reduce-scatter") else None
