"""Reads a compiled program from XLA's `HloProto`."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError

from nnxprof.processing.errors import NnxprofError
from nnxprof.processing.format.scope_syntax import untagged
from nnxprof.processing.program.hlo.attributes import Attributes
from nnxprof.processing.program.hlo.schema import (
    DTYPES,
    HOST_SPACE,
    TUPLE,
    HloMessage,
    MetadataMessage,
    ShapeMessage,
    WrapperMessage,
)
from nnxprof.processing.program.model import Computation, Frame, Op, Program, Shape
from nnxprof.processing.program.opcodes import ARITHMETIC, PLUMBING

MAX_NESTING = 100  # Of computations that call each other.
_MAX_FRAMES = 64  # Kept of each stack, from its innermost end.
_MAX_RANK = 64
# Newer XLA puts the computation's id in the upper half of an instruction's.
_LOCAL_ID = 0xFFFFFFFF
_SOURCES = frozenset({"constant", "parameter"})
_CALL_NOTHING = PLUMBING | ARITHMETIC | {"broadcast", "convert", "copy", "transpose"}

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
    shapes = _Decoded(lambda data: tuple(_flatten(ShapeMessage.FromString(data))))
    metadata = _Origins(module.frame_index)
    origins = _Decoded(metadata.read)
    schedules = {entry.key: entry.value for entry in module.schedule.sequences}
    payloads = module.payloads
    # Callees come before their callers, so a lookup here also rules out cycles.
    computations: dict[int, Computation] = {}
    depths: dict[Computation, int] = {}
    for message in module.computations:
        ops: dict[int, Op] = {}
        depth = 0
        for instruction in message.instructions:
            op_name, stack = origins[instruction.metadata]
            opcode = instruction.opcode
            operands: tuple[Op, ...] = ()
            calls: tuple[Computation, ...] = ()
            # Even an empty repeated field is dear to ask for.
            if opcode not in _SOURCES:
                operands = tuple([ops[each & _LOCAL_ID] for each in instruction.operand_ids[:]])
            if opcode not in _CALL_NOTHING and (called_ids := instruction.called_ids):
                calls = tuple([computations[called] for called in called_ids[:]])
                depth = max(depth, *[depths[called] + 1 for called in calls])
            ops[instruction.id & _LOCAL_ID] = Op(
                untagged(instruction.name)[0] if opcode == "parameter" else instruction.name,
                opcode,
                shapes[instruction.shape],
                operands,
                op_name,
                stack,
                calls,
                Attributes(instruction, payloads),
            )
        if len(ops) != len(message.instructions):
            raise ValueError("two instructions have one id")
        if depth > MAX_NESTING:
            raise NnxprofError(
                f"The program {module.name!r} nests calls more than {MAX_NESTING} deep, which is "
                "more than nnxprof reads. Capture a program with fewer levels of loops and calls."
            )
        computation = Computation(
            message.name,
            _in_order(ops, schedules.get(message.id)),
            ops[message.root_id & _LOCAL_ID],
        )
        computations[message.id] = computation
        depths[computation] = depth
    return Program(
        untagged(module.name)[0], computations[module.entry_id], list(depths), metadata.tag
    )


def _in_order(ops: dict[int, Op], schedule: Any) -> list[Op]:
    if schedule is not None:
        ids = [number & _LOCAL_ID for number in schedule.ids[:]]
        if len(ids) == len(ops) and ops.keys() == set(ids):
            return [ops[number] for number in ids]
    return list(ops.values())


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
