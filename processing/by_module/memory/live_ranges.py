"""When each buffer is made and last read, worked out from the schedule.

A trace's programs come with XLA's own account of this, but only for the temporary space, and
`compiled.memory_analysis()` has none. The tests compare the two.
"""

from collections.abc import Iterator

from nnxprof.processing.program.dataflow import FORWARDING, Dataflow, Value
from nnxprof.processing.program.model import Computation, Op, Program
from nnxprof.processing.program.opcodes import COMPLETIONS, CONTROL_FLOW


class RunOrder:
    """The order in which ops run, with each loop run once and each branch after the other."""

    def __init__(self, program: Program, flow: Dataflow) -> None:
        self._users = program.users
        self._flow = flow
        self.ops: list[Op] = []
        self._index: dict[Op, int] = {}
        self._last_index: dict[Op, int] = {}  # Of the ops that run others.
        self._loops: dict[Op, tuple[Op, ...]] = {}  # Around an op, outermost first.
        self._asynchronous: dict[Op, Op] = {}  # The `async-start` around an op.
        self._roots: set[Op] = set()
        self._run(program.entry, ())

    def live_range(self, value: Value) -> tuple[int, int] | None:
        """The first and last index. None if the value is only a name for another's buffer."""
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
