"""XLA's buffer assignment: what a program allocates, and which buffers fill that at the peak.

A program holds its arguments, its outputs and a block of temporary space from start to end. Until
an output is written, XLA reuses its space for temporaries. Temporaries take turns in a heap, which
is all of that block except on a TPU. There, room on either side of the heap is set aside for the
whole run, mostly as the sparse cores' scratch space. Field numbers are those of `hlo.proto` in
openxla/xla.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from nnxprof.processing.base.protos import declare
from nnxprof.processing.base.tables import Bools, Ints
from nnxprof.processing.program.dataflow import FORWARDING, Dataflow, Value
from nnxprof.processing.program.hlo.schema import HOST_SPACE
from nnxprof.processing.program.model import Computation, Op, Program
from nnxprof.processing.program.opcodes import COMPLETIONS, CONTROL_FLOW


class RunOrder:
    """The order in which ops run, with each loop run once and each branch after the other.

    It tells when each buffer is made and last read. A trace has XLA's own account of that only for
    the temporary space, and `compiled.memory_analysis()` has none. The tests compare the two.
    """

    def __init__(self, program: Program, flow: Dataflow) -> None:
        self._users = program.users
        self._flow = flow
        self.ops: list[Op] = []
        self._index: dict[Op, int] = {}
        self._last_index: dict[Op, int] = {}  # For control flow, the index of the last op inside.
        self._loops: dict[Op, tuple[Op, ...]] = {}  # The loops around an op, outermost first.
        self._asynchronous: dict[Op, Op] = {}  # The `async-start` around an op.
        self._roots: set[Op] = set()
        self._run(program.entry, ())

    def live_range(self, value: Value) -> tuple[int, int] | None:
        """Return the value's first and last index in `ops`, or None if it has no own buffer."""
        op = value.op
        if op not in self._index or op.opcode == "parameter":
            return None
        if start := self._asynchronous.get(op):
            following = max(self._users.get(start, [start]), key=self._index.__getitem__)
            # A sparse core gets its result's space only at the update.
            maker = following if following.opcode == "async-update" else start
            return self._index[maker], max(self._index[following], self._last_use(value))
        if op.opcode == "while":
            # A loop's input lives until the body has read it. The new value is the body's buffer.
            given = (Value(x, value.element) for x in self._flow.inside(op.operands[0], op))
            return self._index[op], max(map(self._last_use, given))
        first = last = self._end(op)  # A conditional's result is written by its branch.
        if op in self._roots:
            return first, self._last_use(value)
        for user in self._users.get(op, ()):
            if user.opcode in FORWARDING or user.opcode.endswith(("-start", "-done", "-update")):
                return first, self._last_use(value)
            last = max(last, self._index[user])
        return first, last

    def _last_use(self, start: Value) -> int:
        last = self._end(start.op)
        maker = self._asynchronous.get(start.op, start.op)
        # An asynchronous op's result is its start's buffer under another name, and so lives on.
        # What it only reads is free once it is done.
        names = [(start, True)]
        seen = set(names)
        for value, is_same_buffer in names:
            for result in self._flow.uses(value, inside_fusions=False).results:
                reader = result.op
                last = max(last, self._needed_until(start.op, reader))
                if reader.opcode.endswith(("-start", "-update")):
                    name = Value(reader), is_same_buffer and _continues(reader, maker)
                elif is_same_buffer and reader.opcode in COMPLETIONS:
                    name = Value(reader), True
                else:
                    continue
                if name not in seen:
                    seen.add(name)
                    names.append(name)
        return last

    def _needed_until(self, maker: Op, reader: Op) -> int:
        """What a loop reads from outside, or from its last iteration, lives to the loop's end."""
        around = self._loops.get(maker, ())
        if around and self._index.get(reader, 0) <= self._index[maker]:
            return self._end(around[-1])
        outer = next((loop for loop in self._loops.get(reader, ()) if loop not in around), reader)
        return self._end(outer) if outer in self._index else 0

    def _end(self, op: Op) -> int:
        return self._last_index.get(op) or self._index[op]

    def _run(self, computation: Computation, loops: tuple[Op, ...]) -> None:
        if computation.root in self._roots:
            return
        self._roots.add(computation.root)
        if loops:
            self._loops.update(dict.fromkeys(computation.ops, loops))
        for op in computation.ops:
            self._index[op] = len(self.ops)
            self.ops.append(op)
            if op.opcode in CONTROL_FLOW:
                is_loop = op.opcode == "while"
                for body in reversed(op.calls) if is_loop else op.calls:
                    self._run(body, (*loops, op) if is_loop else loops)
                self._last_index[op] = len(self.ops) - 1
            elif op.opcode == "async-start":
                for part in _all_inside(op):  # A collective's result is defined there.
                    self._asynchronous[part], self._index[part] = op, self._index[op]
                    self._loops[part] = loops


def _all_inside(op: Op) -> Iterator[Op]:
    for body in op.calls:
        for part in body.ops:
            yield part
            if part.is_container and part.opcode != "fusion":
                yield from _all_inside(part)


def _continues(op: Op, start: Op) -> bool:
    while op.opcode == "async-update":
        op = op.operands[0]
    return op is start


AssignedHlo = declare(
    "buffers",
    {
        "Hlo": "Assignment assignment 3",
        "Assignment": """repeated Buffer buffers 1, repeated Allocation allocations 3,
            repeated HeapTrace heap_traces 4""",
        "Buffer": "int64 id 1, Location defined_at 3",
        "Location": "string instruction_name 2, repeated int64 index 3, int64 instruction_id 4",
        "Allocation": """int64 size 2, bool thread_local 3, bool argument 5, bool output 7,
            int64 space 8, repeated Slot slots 9, bool constant 12""",
        "Slot": "int64 buffer 1, int64 offset 2, int64 size 3",
        "HeapTrace": "repeated HeapEvent events 1",
        "HeapEvent": "int64 buffer 2",
    },
)["Hlo"]

_LARGEST = 1 << 46  # Bytes. It also keeps our sums within 64 bits.
_TPU_PAGE = 1 << 14  # A TPU's temporary space is a whole number of these.
# Moments at which the temporary space is this close to its fullest differ by a few scalars.
_NEARLY_FULLEST = 0.99
_NOTABLE = 1e-4  # A temporary is followed through the run if it is this part of the total.


class Held(NamedTuple):
    """Bytes that are held at the peak. Without a `value`, they are gaps in the temporary space."""

    role: Literal["argument", "output", "temporary"]
    bytes: int
    value: Value | None


class Totals(NamedTuple):
    """Bytes on one device, as in `compiled.memory_analysis()`."""

    argument_bytes: int
    output_bytes: int
    alias_bytes: int  # Donated arguments, which are in both of the above.
    temp_bytes: int
    # These two are no part of the total.
    constant_bytes: int
    host_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes - self.alias_bytes + self.temp_bytes


class LiveRange(NamedTuple):
    """A buffer's place in an allocation, and the indices of the first and last op that need it."""

    allocation: int
    offset: int
    first: int
    last: int
    bytes: int


class Assignment:
    """One program's buffers. The sizes in `held` sum to `totals.total_bytes`."""

    def __init__(self, message: Any, program: Program, flow: Dataflow) -> None:
        self._program = program
        self._flow = flow
        self._locations = {buffer.id: buffer.defined_at for buffer in message.buffers}
        is_tpu = _is_tpu(program)
        groups = _grouped(message.allocations, is_tpu)
        slots = (slot for allocation in groups["temporary"] for slot in allocation.slots)
        if is_tpu and not any(self._value(slot).shape for slot in slots):
            groups["temporary"] = []  # It has only tuples' pointers, and libtpu reports none.
        sizes = {name: sum(_checked(a.size) for a in group) for name, group in groups.items()}
        self._in_heap: set[int] = set()  # Empty where the heap is all of the temporary space.
        if is_tpu:
            sizes["temporary"] += -sizes["temporary"] % _TPU_PAGE
            self._in_heap = {x.buffer for trace in message.heap_traces for x in trace.events}
        self.totals = Totals(
            argument_bytes=sizes["argument"] + sizes["donated"],
            output_bytes=sizes["output"] + sizes["donated"],
            alias_bytes=sizes["donated"],
            temp_bytes=sizes["temporary"],
            constant_bytes=sizes["constant"],
            host_bytes=sizes["host"],
        )
        schedule = RunOrder(program, flow)
        self.ops: Sequence[Op] = schedule.ops
        self.temporary_bytes: Ints  # In the heap, while each of `ops` runs.
        self.peak: int  # The index in `ops` of the peak.
        self.spans: list[tuple[int, int, Held]] = []  # Each array's first and end index in `ops`.
        self.reused = list(self._arguments(groups["donated"]))  # Donated, and reused by a result.
        self.held = [
            *self._arguments(groups["argument"]),
            *self.reused,
            *self._at_peak(groups["output"], groups["temporary"], schedule),
        ]
        self.on_host = [x for allocation in groups["host"] for x in self._on_host(allocation)]

    def _on_host(self, allocation: Any) -> Iterator[Held]:
        if allocation.argument:
            yield from self._arguments([allocation])
        else:
            for size, value in self._largest_tenants(allocation.slots):
                yield Held("output" if allocation.output else "temporary", size, value)

    def _value(self, slot: Any) -> Value:
        location = self._locations[slot.buffer]
        if location.instruction_name:
            op = self._program.ops[location.instruction_name]
        else:
            op = self._program.ops_by_id[location.instruction_id]
        return Value(op, tuple(location.index[:]))

    def _arguments(self, allocations: Sequence[Any]) -> Iterator[Held]:
        parameters = {op for op in self._program.entry.ops if op.opcode == "parameter"}
        for allocation in allocations:
            values = map(self._value, allocation.slots)
            argument = next((value for value in values if value.op in parameters), None)
            yield Held("argument", allocation.size, argument)

    def _at_peak(
        self, outputs: Sequence[Any], temporary: Sequence[Any], schedule: RunOrder
    ) -> Iterator[Held]:
        ranges, values = [], []
        results: dict[int, Value] = {}
        written: dict[int, tuple[int, int, Held]] = {}
        held: list[tuple[int, int, Value]] = []  # The allocation, the bytes and what they hold.
        for number, allocation in enumerate([*outputs, *temporary]):
            slots = allocation.slots
            if number >= len(outputs) and any(slot.buffer in self._in_heap for slot in slots):
                aside = [slot for slot in slots if slot.buffer not in self._in_heap]
                held += [(number, size, value) for size, value in self._largest_tenants(aside)]
                slots = [slot for slot in slots if slot.buffer in self._in_heap]
            for slot in slots:
                value, size = self._value(slot), _checked(slot.size)
                if number < len(outputs) and (len(slots) == 1 or self._is_returned(value)):
                    # An output's space can hold temporaries until the output is written. A range
                    # of no size marks that moment.
                    results[number], size = value, 0
                    first, _ = schedule.live_range(value) or (0, 0)
                    written[number] = first, len(self.ops), Held("output", slot.size, value)
                # An empty array, such as a call's unused workspace, is put on top of others.
                # A tuple's table of pointers is too small to count.
                if slot.size and value.shape and (live_range := schedule.live_range(value)):
                    ranges.append(LiveRange(number, slot.offset, *live_range, size))
                    values.append(value)

        ends = _ends(ranges)
        self.spans += written.values()
        for live, end, value in zip(ranges, ends.tolist(), values, strict=True):
            if live.bytes > _NOTABLE * self.totals.total_bytes:
                # An array in an output's space and shape is that output before its last update.
                own = Held("temporary", live.bytes, value)
                if (result := results.get(live.allocation)) and result.shape == value.shape:
                    _, _, own = written[live.allocation]
                self.spans.append((live.first, end, own))
        for row in np.flatnonzero(self._find_peak(ranges, ends, len(outputs))).tolist():
            held.append((ranges[row].allocation, ranges[row].bytes, values[row]))

        room = [allocation.size for allocation in (*outputs, *temporary)]
        for number, size, value in held:
            size = min(size, room[number])
            room[number] -= size
            yield Held("temporary", size, value)
        for number in range(len(outputs)):
            yield Held("output", room[number], results.get(number))
        rounding = self.totals.temp_bytes - sum(allocation.size for allocation in temporary)
        yield Held("temporary", sum(room[len(outputs) :]) + rounding, None)

    def _largest_tenants(self, slots: Sequence[Any]) -> Iterator[tuple[int, Value]]:
        """For each stretch of these slots' addresses, the largest array that is ever there."""
        end = 0
        for slot in sorted(slots, key=lambda slot: (slot.offset, -slot.size)):
            value, reach = self._value(slot), slot.offset + _checked(slot.size)
            if value.shape and reach > end:
                yield reach - max(slot.offset, end), value
                end = reach

    def _is_returned(self, value: Value) -> bool:
        uses = self._flow.uses(value, inside_fusions=False)
        # An asynchronous op's buffer is returned under the name of its second half.
        halves = (result for result in uses.results if result.op.opcode in COMPLETIONS)
        return uses.returned or any(self._is_returned(Value(half.op)) for half in halves)

    def _find_peak(self, ranges: Sequence[LiveRange], end: Ints, outputs: int) -> Bools:
        """Sets `temporary_bytes` and `peak`, and returns which ranges include the peak."""
        allocation, _, start, _, size = np.array(ranges, np.int64).reshape(-1, 5).T

        def live(rows: Bools) -> Ints:
            return live_bytes(start[rows], end[rows], size[rows], len(self.ops))

        inside = np.minimum(live(allocation >= outputs), self.totals.temp_bytes)
        working = inside + live(allocation < outputs)
        self.temporary_bytes = inside
        self.peak = int(np.where(inside >= _NEARLY_FULLEST * inside.max(), working, -1).argmax())
        includes: Bools = (start <= self.peak) & (self.peak < end)
        return includes


def live_bytes(start: Ints, end: Ints, size: Ints, ops: int) -> Ints:
    """Return the bytes that are live while each op runs."""
    changes = np.zeros(ops + 1, np.int64)
    np.add.at(changes, start, size)
    np.subtract.at(changes, end, size)
    return np.cumsum(changes[:-1])


def _ends(ranges: Sequence[LiveRange]) -> Ints:
    """Return one past each range's last op. An in-place op ends the range of its operand."""
    allocation, offset, start, last, _ = np.array(ranges, np.int64).reshape(-1, 5).T
    end: Ints = last + 1
    order = np.lexsort((start, offset, allocation))
    before, after = order[:-1], order[1:]
    same = (allocation[before] == allocation[after]) & (offset[before] == offset[after])
    end[before[same]] = np.minimum(end[before[same]], start[after[same]])
    return end


def as_assigned_hlo(assignment_proto: bytes) -> bytes:
    """The `HloProto` that holds only this `BufferAssignmentProto`."""
    message = AssignedHlo()
    message.assignment.ParseFromString(assignment_proto)
    return bytes(message.SerializeToString())


def _grouped(allocations: Sequence[Any], is_tpu: bool) -> dict[str, list[Any]]:
    names = ("host", "constant", "donated", "argument", "output", "temporary")
    groups: dict[str, list[Any]] = {name: [] for name in names}
    # A TPU's other spaces are small memories on the chip. A GPU's are parts of its one memory.
    for allocation in allocations:
        if allocation.space == HOST_SPACE:
            name = "host"
        elif allocation.thread_local or (is_tpu and allocation.space):
            continue
        elif allocation.constant:
            name = "constant"
        elif allocation.argument:
            name = "donated" if allocation.output else "argument"
        else:
            name = "output" if allocation.output else "temporary"
        groups[name].append(allocation)
    return groups


def _is_tpu(program: Program) -> bool:
    """Only a TPU's layouts have tiles."""
    return any(":T(" in op.attributes["type"] for op in program.entry.ops[-2:])


def _checked(size: int) -> int:
    if not 0 <= size < _LARGEST:
        raise ValueError("no buffer has this size")
    return size
