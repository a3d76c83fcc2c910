"""Reads a compiled program from XLA's `HloProto`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.tables import Ints, Lookup
from nnxprof.processing.format.scope_syntax import TAG_WORD, untagged
from nnxprof.processing.program.hlo.attributes import Attributes, Undecoded
from nnxprof.processing.program.hlo.schema import (
    DTYPES,
    HOST_SPACE,
    TUPLE,
    ColumnsMessage,
    HloMessage,
    MetadataMessage,
    ShapeMessage,
    WrapperMessage,
)
from nnxprof.processing.program.model import Computation, Frame, Op, Program, Shape

_BATCH = 2000  # Instructions that are decoded at once. Each batch reuses the last one's memory.
# An instruction may have any count of numbers in a field, so `_END` is added after its last one.
_END = -1
_NUMBERS = ("id", "operand_ids", "called_ids", "parameter_number", "tuple_index")
_ENDS = ColumnsMessage(**{field: [_END] for field in _NUMBERS}).SerializeToString()


class Ragged(NamedTuple):
    """Any number of values for each instruction."""

    rows: Ints  # The instruction of each value, in order.
    values: Ints


class Columns:
    """Decodes many instructions at once. `decoded` has a list for each field that has a decoder.

    Protobuf reads messages that are laid end to end as one, and appends to each repeated field. So
    with every field declared as repeated, one call gives all names, all opcodes, and so on.
    """

    def __init__(
        self, instructions: Sequence[bytes], decoders: Mapping[str, Callable[[bytes], Any]]
    ) -> None:
        self._count = len(instructions)
        self._numbers = {field: [np.zeros(0, np.int64)] for field in _NUMBERS}
        self.decoded: dict[str, list[Any]] = {field: [] for field in decoders}
        for first in range(0, len(instructions), _BATCH):
            batch = instructions[first : first + _BATCH]
            message = ColumnsMessage.FromString(_ENDS.join([*batch, b""]))
            for field, parts in self._numbers.items():
                parts.append(np.array(getattr(message, field), np.int64))
            for field, decode in decoders.items():
                values = getattr(message, field)[:]
                if len(values) != len(batch):  # XLA writes every one, even if it is empty.
                    alone = map(ColumnsMessage.FromString, batch)
                    values = [[b"", *getattr(each, field)][-1] for each in alone]
                self.decoded[field] += map(decode, values)

    def lists(self, field: str) -> Ragged:
        values = np.concatenate(self._numbers[field])
        is_end = values == _END
        if is_end.sum() != self._count or not is_end[-1:].all():
            raise ValueError("an instruction runs into the next")
        at = np.flatnonzero(~is_end)
        return Ragged(at - np.arange(len(at)), values[at])

    def numbers(self, field: str) -> Ints:
        """Return one number for each instruction. It is 0 where protobuf left the field out."""
        rows, values = self.lists(field)
        numbers = np.zeros(self._count, np.int64)
        numbers[rows] = values
        return numbers


MAX_NESTING = 100  # Of computations that call each other.
_MAX_FRAMES = 64  # Kept of each stack, from its innermost end.
_MAX_RANK = 64
# Newer XLA puts the computation's id in the upper half of an instruction's.
_LOCAL_ID = 0xFFFFFFFF

_Value = TypeVar("_Value")


def read_hlo(hlo_proto: bytes) -> Program:
    """The program in a serialised `HloProto`, with each computation's ops in the order they run."""
    try:
        return _read_module(HloMessage.FromString(hlo_proto).module)
    except (DecodeError, LookupError, ValueError) as error:
        raise NnxprofError(
            "A program in this capture is damaged, so its ops cannot be named. Record it again."
        ) from error


def as_hlo_proto(module_proto: bytes) -> bytes:
    """The `HloProto` that holds this `HloModuleProto`."""
    return bytes(WrapperMessage(module=module_proto).SerializeToString())


class _Decoded(dict[bytes, _Value], Generic[_Value]):
    """Decodes each distinct message once. A hit costs no Python call."""

    def __init__(self, decode: Callable[[bytes], _Value]) -> None:
        self._decode = decode

    def __missing__(self, data: bytes) -> _Value:
        value = self[data] = self._decode(data)
        return value


def _read_module(module: Any) -> Program:
    bodies = list(module.computations)
    members = [body.instructions[:] for body in bodies]
    origins = _Origins(module.frame_index)
    ops, columns = _read_ops(list(chain.from_iterable(members)), origins, list(module.payloads))
    ids, sizes = columns.numbers("id"), np.array(list(map(len, members)), np.int64)
    index = _Index(ids, sizes)
    _link_operands(ops, index, columns.lists("operand_ids"))

    schedules = {entry.key: entry.value for entry in module.schedule.sequences}
    roots = index.rows(np.arange(len(bodies)), np.array([x.root_id for x in bodies], np.int64))
    computations = [
        Computation(body.name, _in_order(ops[own], ids[own], schedules.get(body.id)), ops[root])
        for body, own, root in zip(bodies, _stretches(sizes), roots.tolist(), strict=True)
    ]
    numbers = {body.id: number for number, body in enumerate(bodies)}
    rows, called_ids = columns.lists("called_ids")
    callees = [numbers[each] for each in called_ids.tolist()]
    if _nesting_depth(index.computation[rows].tolist(), callees) > MAX_NESTING:
        raise NnxprofError(
            f"The program {module.name!r} nests calls more than {MAX_NESTING} deep, which is "
            "more than nnxprof reads. Capture a program with fewer levels of loops and calls."
        )
    for op, calls in _dealt_out(ops, rows, map(computations.__getitem__, callees)):
        op.calls = calls
    entry, by_id = computations[numbers[module.entry_id]], dict(zip(ids.tolist(), ops, strict=True))
    return Program(untagged(module.name)[0], entry, computations, origins.tag, by_id)


def _read_ops(
    instructions: list[bytes], origins: "_Origins", payloads: list[bytes]
) -> tuple[list[Op], Columns]:
    """Return the ops without their operands and calls, and the columns with the ids of those."""
    decoders: dict[str, Callable[[bytes], Any]] = {
        "name": bytes.decode,
        "opcode": _Decoded(bytes.decode).__getitem__,
        "shape": _Decoded(lambda data: tuple(_flatten(ShapeMessage.FromString(data)))).__getitem__,
        "metadata": _Decoded(origins.read).__getitem__,
    }
    columns = Columns(instructions, decoders)
    names, opcodes, shapes, metadata = columns.decoded.values()
    names = [untagged(name)[0] if TAG_WORD in name else name for name in names]
    numbers = columns.numbers("parameter_number") + columns.numbers("tuple_index")
    source = Undecoded(instructions, opcodes, numbers.tolist(), payloads)
    rows = zip(count(), names, opcodes, shapes, metadata)
    ops = [
        Op(name, opcode, shape, (), op_name, stack, (), Attributes(source, row))
        for row, name, opcode, shape, (op_name, stack) in rows
    ]
    return ops, columns


class _Index:
    """Finds an instruction's row by its computation's number and its id within that."""

    def __init__(self, ids: Ints, sizes: Ints) -> None:
        self.computation = np.repeat(np.arange(len(sizes)), sizes)  # Of each row.
        every = np.arange(len(ids))
        self._row_of = Lookup((self.computation << 32 | ids & _LOCAL_ID, every))
        if (self.rows(self.computation, ids) != every).any():
            raise ValueError("two instructions have one id")

    def rows(self, computations: Ints, ids: Ints) -> Ints:
        rows = self._row_of(computations << 32 | ids & _LOCAL_ID)
        if (rows < 0).any():
            raise ValueError("no instruction has this id")
        return rows


def _link_operands(ops: list[Op], index: _Index, operand_ids: Ragged) -> None:
    users, ids = operand_ids
    rows = index.rows(index.computation[users], ids)
    if (rows >= users).any():  # This rules out cycles.
        raise ValueError("an operand comes after its user")
    for op, operands in _dealt_out(ops, users, map(ops.__getitem__, rows.tolist())):
        op.operands = operands


def _dealt_out(
    ops: list[Op], rows: Ints, values: Iterable[_Value]
) -> Iterator[tuple[Op, tuple[_Value, ...]]]:
    """Pair each op with its own `values`, if it has any. `rows` has each value's op, in order."""
    counts = np.bincount(rows)
    own = map(tuple(values).__getitem__, _stretches(counts[counts > 0]))
    return zip(compress(ops, counts.tolist()), own, strict=True)


def _stretches(sizes: Ints) -> Iterator[slice]:
    """Return the slices that cut a list into consecutive parts of these sizes."""
    ends = np.cumsum(sizes).tolist()
    return map(slice, [0, *ends], ends)


def _nesting_depth(callers: list[int], callees: list[int]) -> int:
    """Return the depth of nested calls. Each call is a pair of computations, sorted by caller."""
    depths: dict[int, int] = {}
    for caller, callee in zip(callers, callees, strict=True):
        if callee >= caller:  # This rules out cycles.
            raise ValueError("a computation comes after its caller")
        depths[caller] = max(depths.get(caller, 0), depths.get(callee, 0) + 1)
    return max(depths.values(), default=0)


def _in_order(ops: list[Op], ids: Ints, schedule: Any) -> list[Op]:
    if schedule is not None:
        order = [number & _LOCAL_ID for number in schedule.ids[:]]
        by_id = dict(zip((ids & _LOCAL_ID).tolist(), ops, strict=True))
        if len(order) == len(ops) and by_id.keys() == set(order):
            return [by_id[number] for number in order]
    return ops


def _flatten(message: Any) -> list[Shape]:
    if message.dtype == TUPLE or message.elements:
        return [shape for element in message.elements for shape in _flatten(element)]
    # An unbounded dynamic dimension is negative.
    dims, layout = tuple(max(d, 0) for d in message.dims), message.layout
    # Only a TPU tiles its arrays. A GPU's other spaces are parts of its one memory.
    elsewhere = layout.memory_space and (layout.tiles or layout.memory_space == HOST_SPACE)
    shape = Shape(DTYPES.get(message.dtype, "unknown"), dims, not elsewhere)
    if len(shape.dims) > _MAX_RANK or shape.size >= 1 << 63:
        raise ValueError("no array is this large")
    return [shape]


class _Origins:
    """Reads an op's name and Python stack from its metadata."""

    def __init__(self, index: Any) -> None:
        files, functions = ["", *index.files], ["", *index.functions]
        self._locations = [
            Frame(files[location.file], location.line, functions[location.function])
            for location in index.locations
        ]
        self._frames = [(frame.location, frame.parent) for frame in index.frames]
        self._stacks: dict[int, tuple[Frame, ...]] = {0: ()}
        self.tag: str | None = None

    def read(self, data: bytes) -> tuple[str, tuple[Frame, ...]]:
        metadata = MetadataMessage.FromString(data)
        stack = self._stack(metadata.frame)
        if not stack and metadata.file:
            stack = (Frame(metadata.file.decode(errors="replace"), metadata.line),)
        op_name, tag = untagged(metadata.op_name.decode(errors="replace"))
        self.tag = tag or self.tag
        return op_name, stack

    def _stack(self, innermost: int) -> tuple[Frame, ...]:
        if innermost not in self._stacks:
            stack: list[Frame] = []
            frame = innermost
            while 0 < frame <= len(self._frames) and len(stack) < _MAX_FRAMES:
                location, parent = self._frames[frame - 1]
                stack.append(self._locations[location - 1])
                # A parent comes before its child. Some releases point an outermost frame at itself.
                frame = parent if parent < frame else 0
            self._stacks[innermost] = tuple(stack)
        return self._stacks[innermost]
