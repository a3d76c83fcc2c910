"""The order in which a GPU program launches its work, with the ways through loops and branches."""

import heapq
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.model import Computation, Op, Program
from nnxprof.processing.program.opcodes import (
    COMPLETIONS,
    PLUMBING,
    is_collective,
    is_collective_kernel,
    unwrapped,
)
from nnxprof.processing.trace.readers.gpu_kernels import (
    is_copy,
    is_preparation,
    may_serve,
    plain_name,
)

START = 0
MOST_SKIPPED = 3

_MOST_SLOTS = 1_000_000
_SLICING = PLUMBING | {"copy", "dynamic-slice", "dynamic-update-slice", "fusion", "slice"}
_IN_PLACE = ("scatter", "sort")
_COPIES = ("copy", "copy-start", "partition-id", "replica-id")


@dataclass(slots=True)
class Slot:
    op: Op | None = None  # None where paths through the schedule fork or join.
    # Copies and collectives may run on streams of their own, so their order says little.
    aside: bool = False
    optional: bool = False  # It may launch no kernel.
    next: list[int] = field(default_factory=list)


class Way(NamedTuple):
    """A path from a slot to a later one that launches a main-stream kernel, or to the end."""

    slot: int
    skipped: int  # How many slots on the path should have launched a kernel too.
    aside: tuple[Op, ...]  # The ops between that may have launched a copy or a collective.


class Schedule:
    def __init__(self, program: Program) -> None:
        self.slots = [Slot(next=[1])]
        self._add_all(program.entry)
        self.end = self._add(Slot())
        self.slots[self.end].next = []
        self._ways: dict[int, list[Way]] = {}
        # XLA compiles equal fusions to one kernel, which it names after any one of them.
        self.named: dict[str, set[int]] = defaultdict(set)
        alike: dict[Hashable, set[int]] = defaultdict(set)
        self.alike: dict[str, set[int]] = {}
        for number, slot in enumerate(self.slots):
            if (op := slot.op) and not slot.aside:
                same = alike[_fingerprint(op)]
                same.add(number)
                for name in {op.name, op.attributes.get("deduplicated_name") or op.name}:
                    self.named[plain_name(name)].add(number)
                    self.alike[plain_name(name)] = same
        self.named = dict(self.named)
        self.slot_of = {x.op: n for n, x in reversed(list(enumerate(self.slots))) if x.op}
        # XLA compiles a small collective over NVLink to a kernel of its own, as it does a fusion.
        self._own_collectives = {
            plain_name(fusion.name): op
            for op in self.slot_of
            if (fusion := unwrapped(op)).opcode == "fusion" and is_collective(op)
        }

    def own_collective(self, kernel: str) -> Op | None:
        """The collective that a kernel is named after. Equal ones may share that kernel."""
        return self._own_collectives.get(plain_name(kernel))

    def is_collective(self, kernel: str) -> bool:
        return is_collective_kernel(kernel) or self.own_collective(kernel) is not None

    def may_copy(self, slot: int) -> bool:
        """Whether XLA may run the slot's instruction as a plain copy."""
        op, aside, optional = self.slots[slot].op, self.slots[slot].aside, self.slots[slot].optional
        return bool(
            op and (aside or (optional and op.opcode == "fusion")) and not is_collective(op)
        )

    def may_launch(self, slot: int, kernel: str) -> bool:
        """Whether a kernel's name fits the slot's instruction."""
        op, name = self.slots[slot].op, plain_name(kernel)
        if not op:
            return False
        if name in self.named:
            return slot in self.named[name] or slot in self.alike[name]
        if is_collective(op) or self.is_collective(kernel):
            return is_collective(op) and self.is_collective(kernel)
        if is_copy(kernel):  # An op that works in place may copy its operand first.
            parts = [op, *(part for body in op.calls for part in body.ops)]
            return self.may_copy(slot) or any(part.opcode in _IN_PLACE for part in parts)
        is_possible = is_preparation(kernel) or may_launch_more(op, name)
        return is_possible and (not op.target or may_serve(name, op.target))

    def ways_from(self, start: int) -> list[Way]:
        if start not in self._ways:
            ways, seen = [], set()
            queue: list[tuple[int, int, int, tuple[Op, ...]]]
            queue = [(0, 0, number, ()) for number in self.slots[start].next]
            while queue:
                skipped, _, number, aside = heapq.heappop(queue)
                if number in seen:
                    continue
                seen.add(number)
                slot = self.slots[number]
                if number == self.end or (slot.op and not slot.aside):
                    ways.append(Way(number, skipped, aside))
                    skipped += not slot.optional
                if slot.op and (slot.aside or (slot.optional and slot.op.opcode == "fusion")):
                    aside += (slot.op,)
                if skipped <= MOST_SKIPPED:
                    for following in slot.next:
                        heapq.heappush(queue, (skipped, len(seen), following, aside))
            self._ways[start] = ways
        return self._ways[start]

    def _add(self, slot: Slot) -> int:
        self.slots.append(slot)
        slot.next = [len(self.slots)]
        return len(self.slots) - 1

    def _add_all(self, computation: Computation) -> None:
        for op in computation.ops:
            if len(self.slots) > _MOST_SLOTS or op.opcode in PLUMBING or op.opcode in COMPLETIONS:
                continue
            inner = unwrapped(op)
            if is_collective(op):
                self._add(Slot(op, aside=True))
            elif inner.opcode == "while" and inner.calls:
                self._add_loop(inner)
            elif inner.opcode in ("call", "conditional") and inner.calls:
                self._add_branches(inner)
            elif inner.opcode in _COPIES or (inner is not op and _only_slices(inner)):
                self._add(Slot(inner, aside=True))
            else:
                is_marker = inner.target == "AllocateBuffer"
                self._add(Slot(inner, optional=is_marker or _only_slices(inner)))

    def _add_loop(self, loop: Op) -> None:
        body, *conditions = loop.calls
        head = self._add(Slot())
        for condition in conditions:
            self._add_all(condition)
        fork = self._add(Slot())
        if "trip_count" in loop.attributes:  # Then the host counts, unless a graph has the loop.
            self.slots[head].next.append(fork)
        self._add_all(body)
        self.slots[self._add(Slot())].next = [head]
        self.slots[fork].next.append(len(self.slots))

    def _add_branches(self, op: Op) -> None:
        fork, starts, ends = self._add(Slot()), [], []
        for branch in op.calls:
            starts.append(len(self.slots))
            self._add_all(branch)
            ends.append(self._add(Slot()))
        self.slots[fork].next = starts
        for end in ends:
            self.slots[end].next = [len(self.slots)]


def may_launch_more(op: Op, kernel: str) -> bool:
    """Whether `op` may launch this extra kernel: a library's, or one such as XLA's `sort_14_1`."""
    parts = [op, *(part for body in op.calls for part in body.ops)]
    return any(
        part.opcode in ("custom-call", "fft") or is_matmul(part) or kernel.startswith(part.opcode)
        for part in parts
    )


def _only_slices(op: Op) -> bool:
    """Whether it is a fusion that XLA may run as a plain copy. Scalars are its indices."""
    return op.opcode == "fusion" and all(
        part.opcode in _SLICING or not any(shape.dims for shape in part.shapes)
        for body in op.calls
        for part in body.ops
    )


def _fingerprint(op: Op) -> Hashable:
    parts = tuple((part.opcode, part.shapes) for body in op.calls for part in body.ops)
    return op.opcode, op.shapes, parts or op.name
