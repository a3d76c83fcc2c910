"""Which module holds a program's memory at its peak, and as what.

The peak is the moment when the temporary space is fullest. Arguments and outputs are held from
the program's start to its end, so the modules' bytes sum to all that the program allocates.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, get_args

import numpy as np

from nnxprof.processing.attribution.frames import source_line
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import OUTSIDE, UNATTRIBUTED, Phase
from nnxprof.processing.by_module.memory.arguments import (
    ArgumentLabel,
    Arguments,
    Kind,
    argument_labels,
    kind_by_name,
)
from nnxprof.processing.by_module.memory.assignment import AssignedHlo, Assignment, Held, live_bytes
from nnxprof.processing.format.record import PlanRecord
from nnxprof.processing.program.dataflow import DAMAGED, Value
from nnxprof.processing.program.model import Op, Program, Shape
from nnxprof.processing.program.opcodes import (
    MOVES,
    PLUMBING,
    PRODUCTS,
    REDUCTIONS,
    collective_kind,
)

KINDS: tuple[Kind, ...] = get_args(Kind)

_BACKWARD = ("backward", "recompute")
_CONTRACTIONS = PRODUCTS | {"scatter"}
_STACKING = ("concatenate", "dynamic-update-slice", "pad")
_STATE = ("parameters", "optimizer_state", "kv_cache")
_SEARCHED = 32  # Arrays, from any one buffer.
_NOTABLE_CONSTANTS = 1 << 20
_CONVOLUTION_WORKSPACE = 32 << 20  # On an H200, cuDNN asked for up to 19 MB.


class Buffer(NamedTuple):
    """Memory that is held at the peak. Gaps between buffers have no shape and no op."""

    bytes: int
    kind: Kind
    path: str
    shape: str | None  # "f32[8,64]"
    op: str | None  # The instruction that it is assigned to, or the argument's name.
    source: str | None  # The line that computes its values: "model.py:41".


class Life(NamedTuple):
    """An array that is live from one op to just before another, by their numbers in the run."""

    first: int
    end: int
    bytes: int
    shape: Shape
    held: Held


class Moment(NamedTuple):
    """The bytes that are live while one op runs, with all the arguments and outputs."""

    position: float  # From 0 to 1, in the order of the program's ops.
    bytes: int
    op: str
    path: str
    phase: Phase
    is_peak: bool


def peak_memory(
    hlo_proto: bytes,
    program: Program,
    attributor: OpAttributor,
    labels: Sequence[ArgumentLabel] = (),
) -> "PeakMemory | None":
    """Return the memory of `program`, read from `hlo_proto`, or None if that has no buffers.

    `labels` has each argument's name and role, if the program's own names do not tell.
    """
    with _reading(program):
        message = AssignedHlo.FromString(hlo_proto).assignment
        if not message.allocations:
            return None
        assignment = Assignment(message, program, attributor.flow)
        return PeakMemory(assignment, program, attributor, labels)


class PeakMemory:
    """One program on one device. `own_bytes` and `buffers` each sum to `totals.total_bytes`."""

    def __init__(
        self,
        assignment: Assignment,
        program: Program,
        attributor: OpAttributor,
        labels: Sequence[ArgumentLabel],
    ) -> None:
        self.program = program
        self.totals = assignment.totals
        # The donated arguments that a result takes over.
        self.reused = {held.value.op for held in assignment.reused if held.value}
        self._assignment = assignment
        self._attributor = attributor
        self._flow = attributor.flow
        self._held = [held for held in assignment.held if held.bytes]
        given = [x.value for x in self._held + assignment.on_host if x.role == "argument"]
        labelled = argument_labels(program, labels)
        self.arguments = Arguments([x for x in given if x], attributor, labelled)
        self._has_caches = any(x.kind == "kv_cache" for x in self.arguments.owners.values())
        self._paths = [self._path(held) for held in self._held]
        self.own_bytes = Counter[str]()  # By module path, without the children's.
        for held, path in zip(self._held, self._paths, strict=True):
            self.own_bytes[path] += held.bytes
        self._added: list[Buffer] = []

    def add(self, buffers: Iterable[Buffer]) -> None:
        """Counts memory that XLA did not assign."""
        for buffer in list(buffers):
            self._added.append(buffer)
            self.own_bytes[buffer.path] += buffer.bytes
            name = "temp_bytes" if buffer.kind == "temporaries" else "argument_bytes"
            self.totals = self.totals._replace(**{name: getattr(self.totals, name) + buffer.bytes})
        vars(self).pop("buffers", None)  # It is cached.

    def growth_with(self, extra_bytes: Callable[[Op], int]) -> int:
        """How much higher the peak would be, if each op needed so much more while it ran."""
        live = self._assignment.temporary_bytes
        with _reading(self.program):
            more = np.array([extra_bytes(op) for op in self._assignment.ops], np.int64)
        return int((live + more).max(initial=0) - live.max(initial=0))

    @cached_property
    def lives(self) -> list[Life]:
        """The arguments, the outputs from when they are written, and the larger temporaries."""
        ops = len(self._assignment.ops)
        spans = [(0, ops, x) for x in self._held if x.role == "argument"] + self._assignment.spans
        return [
            Life(first, end, held.bytes, held.value.shape, held)
            for first, end, held in spans
            if held.value and held.value.shape
        ]

    def freed_with(self, lives: Sequence[Life]) -> int:
        """Return how far the peak falls if `lives` replace `self.lives`. The peak may move."""
        # The outputs' space is held throughout, and temporaries fill only a part of it early on.
        totals, heap = self.totals, int(self._assignment.temporary_bytes.max(initial=0))
        fixed = sum(x.bytes for x in self._held if x.role == "argument") + totals.output_bytes
        unused = max(fixed - totals.alias_bytes + heap - self._highest_now, 0)
        before, after = (_output_bytes(x) for x in (self.lives, lives))
        return self._highest_now - self.highest(lives) + unused * (before - after) // (before or 1)

    @cached_property
    def _highest_now(self) -> int:
        return self.highest(self.lives)

    def highest(self, lives: Sequence[Life]) -> int:
        """Return the most bytes of `lives` that are live at once."""
        first, end, size = np.array([x[:3] for x in lives], np.int64).reshape(-1, 3).T
        return int(live_bytes(first, end, size, len(self._assignment.ops)).max(initial=0))

    def buffer_of(self, held: Held) -> Buffer:
        with _reading(self.program):
            return self._buffer(held, self._path(held))

    @cached_property
    def host_buffers(self) -> tuple[Buffer, ...]:
        """The buffers that the program keeps in the host's memory, largest first."""
        buffers = [self.buffer_of(x) for x in self._assignment.on_host if x.bytes]
        return tuple(sorted(buffers, key=lambda buffer: -buffer.bytes))

    def renews_state(self, output: Value) -> bool:
        """Whether `output` is a weight, optimizer state or KV cache, unchanged or updated."""
        source = self._source(output)
        if source in self.arguments.owners:
            return self.arguments.owners[source].kind in _STATE
        return source in self.arguments.updates or self._cache_behind(output) is not None

    def _cache_behind(self, value: Value) -> Value | None:
        """The KV cache that `value` is a copy of, with or without new entries."""
        passed: set[Op] = set()
        while self._has_caches and len(passed) < _SEARCHED:
            value = self._flow.origin(value, but=passed)
            if value.op.opcode not in ("copy", "dynamic-update-slice") or value.op in passed:
                owner = self.arguments.owners.get(value)
                return value if owner and owner.kind == "kv_cache" else None
            passed.add(value.op)
            value = Value(value.op.operands[0])
        return None

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """The buffers that are held at the peak, largest first."""
        with _reading(self.program):
            buffers = [*map(self._buffer, self._held, self._paths), *self._added]
        return tuple(sorted(buffers, key=lambda buffer: -buffer.bytes))

    def course(self, points: int) -> list[Moment]:
        """The live bytes as the program runs: the highest moment in each of `points` stretches.

        A loop appears once. The space that a TPU sets aside for the whole run is left out.
        """
        ops, peak = self._assignment.ops, self._assignment.peak
        always = self.totals.total_bytes - self.totals.temp_bytes
        live = self._assignment.temporary_bytes + always
        # Arguments and tuples take no time.
        indices = np.flatnonzero([op.opcode not in PLUMBING or op is ops[peak] for op in ops])
        moments = []
        with _reading(self.program):
            for ranks in np.array_split(np.arange(len(indices)), min(points, len(indices))):
                stretch = indices[ranks]
                index = peak if peak in stretch else int(stretch[live[stretch].argmax()])
                position = int(np.searchsorted(indices, index)) / max(len(indices) - 1, 1)
                path, phase, _ = self._attributor.owner(ops[index])
                moments.append(
                    Moment(position, int(live[index]), ops[index].name, path, phase, index == peak)
                )
        return moments

    def _path(self, held: Held) -> str:
        if held.value is None:
            return UNATTRIBUTED
        if held.role == "argument":
            return self.arguments.owners[held.value].path
        source = self._cache_behind(held.value) or self._source(held.value)
        if source in self.arguments.owners:
            return self.arguments.owners[source].path
        if source.op.opcode == "tuple":  # A tuple's own buffer holds only pointers.
            return OUTSIDE
        return self.arguments.updates.get(source) or self._attributor.owner_of(source).path

    def _source(self, value: Value) -> Value:
        """Trace `value` back past copies and stacks, to the op or argument with its contents."""
        source = self._flow.origin(value)
        for _ in range(_SEARCHED):
            op = source.op
            if op.opcode == "dynamic-update-slice":  # A scan stacks what its body made.
                source = self._flow.origin(Value(op.operands[1]))
            elif op.opcode == "broadcast" and (filled := self._filled(value)):
                source = value = filled
            elif _only_moves(op):
                source = self._flow.origin(Value(op.operands[0]))
            elif op.opcode == "add" and (gradient := self._accumulated(op)):
                source = gradient
            else:
                break
        return source

    def _filled(self, zeros: Value) -> Value | None:
        """What a loop makes of `zeros`, if they are where it stacks or sums its results."""
        for result in self._flow.uses(zeros).results:
            op = result.op
            if op.opcode == "dynamic-update-slice" or (
                op.opcode == "add" and self._accumulated(op)
            ):
                return result
        return None

    def _accumulated(self, add: Op) -> Value | None:
        """The gradient that `add` sums over microbatches, if it does that."""
        if self._attributor.owner(add)[:2] != (OUTSIDE, "other"):
            return None
        terms = (self._flow.origin(Value(operand)) for operand in add.operands)
        made = (term for term in terms if term.op.opcode != "parameter")
        return next((x for x in made if self._attributor.owner(x.op).phase == "backward"), None)

    def _buffer(self, held: Held, path: str) -> Buffer:
        value = held.value
        if value is None:
            return Buffer(held.bytes, "unused", path, None, None, None)
        shape = None if value.shape is None else str(value.shape)
        if held.role == "argument":
            name, _ = self.arguments.labels[value]
            if ".states[" in name and (weight := self._attributor.weight_by_argument.get(name)):
                name = f"{weight.module}.{weight.name}"
            return Buffer(held.bytes, self.arguments.owners[value].kind, path, shape, name, None)
        source = self._source(value)
        is_made = source not in self.arguments.owners and value.shape is not None
        phase = self._attributor.owner_of(source).phase if is_made else None
        is_update = source in self.arguments.updates
        kind: Kind
        if self._cache_behind(value):
            kind = "kv_cache"
        elif phase == "backward" and not is_update and self.feeds_update(value):
            kind = "gradients"
        elif held.role == "output":
            kind = "outputs"
        elif phase in ("forward", "other") and self._is_read_backward(value):
            kind = "activations"
        else:
            kind = "temporaries"
        return Buffer(held.bytes, kind, path, shape, value.op.name, source_line(source.op))

    def _is_read_backward(self, start: Value) -> bool:
        """Whether the backward pass reads `start`, also through a copy, an async op or a stack."""
        values = [start]
        for value in values:
            for result in self._flow.uses(value, inside_fusions=False).results:
                op = result.op
                if self._attributor.owner(op).phase in _BACKWARD:
                    return True
                is_same = op.opcode.startswith(("async-", "copy")) or _writes_a_slice(op)
                if is_same and Value(op) not in values and len(values) < _SEARCHED:
                    values.append(Value(op))
        return False

    def feeds_update(self, start: Value) -> bool:
        """Whether `start` is applied or returned, rather than carried on down the backward pass."""
        if start.shape is None:
            return False
        values, seen = [start], {start}
        for value in values:
            uses = self._flow.uses(value)
            if uses.returned:
                return True
            for result in uses.results:
                if result in seen or len(seen) > _SEARCHED or not _keeps_size(value, result):
                    continue
                if self._attributor.owner(result.op).phase == "optimizer":
                    return True
                if result.op.opcode not in _CONTRACTIONS:
                    seen.add(result)
                    values.append(result)
        return False


def _output_bytes(lives: Sequence[Life]) -> int:
    return sum({x.held: x.bytes for x in lives if x.held.role == "output"}.values())


def _writes_a_slice(op: Op) -> bool:
    root = op.calls[0].root if op.opcode == "fusion" and op.calls else op
    return root.opcode == "dynamic-update-slice"


def _only_moves(op: Op) -> bool:
    """Whether XLA added `op`, or a scan did, merely to hand on its operand."""
    if op.opcode not in MOVES or op.opcode in ("broadcast", "concatenate", "pad"):
        return False
    is_stacking = "dynamic_update_index_in_dim" in op.op_name
    return op.opcode == "copy" or is_stacking or "/" not in op.op_name


def _keeps_size(value: Value, result: Value) -> bool:
    opcode = result.op.opcode
    if opcode in _STACKING or collective_kind(opcode) in REDUCTIONS:
        return True
    before, after = value.shape, result.shape
    return before is None or after is None or before.size == after.size


@contextmanager
def _reading(program: Program) -> Iterator[None]:
    try:
        yield
    except DAMAGED as error:
        raise NnxprofError(
            f"The buffers of the program {program.name!r} are damaged, so its memory is unknown. "
            "Record it again."
        ) from error


def beside_the_program(plan: PlanRecord, peak: PeakMemory) -> Iterator[Buffer]:
    """What a real run of a planned program needs on its device, beside XLA's assignment."""
    weights = {x.shape for x in peak.buffers if x.kind == "parameters"} if plan.unread else set()
    for array in plan.unread:
        kind = kind_by_name(array.name)
        if kind == "inputs" and array.shape in weights:  # Such as an average of the weights.
            kind = "parameters"
        yield Buffer(array.bytes, kind, OUTSIDE, array.shape, array.name, None)
    if (constants := peak.totals.constant_bytes) >= _NOTABLE_CONSTANTS:
        yield Buffer(constants, "parameters", OUTSIDE, None, "arrays that it closes over", None)
    if workspace := peak.growth_with(_workspace_bytes):
        yield Buffer(workspace, "temporaries", OUTSIDE, None, "cuDNN's workspace", None)


def _workspace_bytes(op: Op) -> int:
    """Estimate a cuDNN call's workspace, whose size the compiler knows only with a device."""
    if op.target.startswith("__cudnn$fmha") and "Backward" in op.target:
        return 4 * op.operands[0].shapes[0].size
    if op.target.startswith("__cudnn$conv"):
        return min(_CONVOLUTION_WORKSPACE, sum(x.shapes[0].bytes for x in (op, *op.operands)))
    return 0
