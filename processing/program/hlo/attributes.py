"""The details of an HLO instruction. They are decoded on first use, as most are never needed."""

import json
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from nnxprof.processing.base.tables import Ints
from nnxprof.processing.program.hlo.schema import (
    ALGORITHMS,
    DTYPES,
    PRECISIONS,
    TUPLE,
    ConstantMessage,
    DetailsMessage,
    LiteralMessage,
    OutlineMessage,
)
from nnxprof.processing.program.model import ConvolutionAxes, WindowAxis

_NUMBERS = {"parameter": "parameter_number", "get-tuple-element": "tuple_index"}
_FFT_TYPES = {0: "FFT", 1: "IFFT", 2: "RFFT", 3: "IRFFT"}
_SHORT_LITERAL = 64  # Bytes. Longer ones are arrays, which no listing shows.
# The devices of a collective, by their places in the mesh. XLA writes them in four ways.
Groups = tuple[tuple[int, ...], ...]

_MOST_DEVICES = 1 << 20


class Undecoded(NamedTuple):
    """The source of a program's attributes. Each field but `payloads` has an entry for each op."""

    instructions: Sequence[bytes]
    opcodes: Sequence[str]
    numbers: Sequence[int]  # A parameter's number, or the position of a tuple's element.
    payloads: Sequence[bytes]


class Attributes(Mapping[str, Any]):
    """See `Op.attributes`. Damaged details read as absent."""

    __slots__ = ("_decoded", "_row", "_source")

    def __init__(self, source: Undecoded, row: int) -> None:
        self._source = source
        self._row = row
        self._decoded: dict[str, Any] | None = None

    def __getitem__(self, key: str) -> Any:
        source, row = self._source, self._row
        # These are needed for every op, or are slow to make, so they are not among `_details`.
        if _NUMBERS.get(source.opcodes[row]) == key:
            return source.numbers[row]
        if key == "type":
            return _type_text(self._outline().shape)
        if key == "nesting":
            return _nesting(self._outline().shape, count())
        if key == "layout":
            return tuple(self._outline().shape.layout.minor_to_major)
        if key == "literal":
            return _array(ConstantMessage.FromString(source.instructions[row]).literal)
        if key == "deduplicated_name":
            if name := self._outline().metadata.deduplicated_name:
                return name
            raise KeyError(key)
        return self._details()[key]

    def __iter__(self) -> Iterator[str]:
        yield from ("type", "nesting")
        if "deduplicated_name" in self:
            yield "deduplicated_name"
        if number := _NUMBERS.get(self._source.opcodes[self._row]):
            yield number
        yield from self._details()

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _outline(self) -> Any:
        return OutlineMessage.FromString(self._source.instructions[self._row])

    def _details(self) -> dict[str, Any]:
        if self._decoded is None:
            source, row = self._source, self._row
            try:
                details = DetailsMessage.FromString(source.instructions[row])
                self._decoded = dict(_read(source.opcodes[row], details, source.payloads))
            except (DecodeError, ValueError, ZeroDivisionError):
                self._decoded = {}
        return self._decoded


def _read(opcode: str, details: Any, payloads: Sequence[bytes]) -> Iterator[tuple[str, Any]]:
    if opcode == "fft":
        yield "fft_type", _FFT_TYPES.get(details.fft_type, "FFT")
    for field, value in details.ListFields():
        match field.name:
            case "fusion_kind" | "custom_call_target" | "direction" | "k" | "is_host_transfer":
                yield field.name, value
            case "channel_id" | "unique_indices":
                yield field.name, value
            case "dimensions" | "dynamic_slice_sizes" | "slice_sizes" | "fft_length":
                yield field.name, tuple(value)
            case "feature_group_count" | "batch_group_count" if value > 1:
                yield field.name, value
            case "precision" if value.algorithm or any(value.operands):
                highest = PRECISIONS.get(max(value.operands, default=0))
                yield "precision", ALGORITHMS.get(value.algorithm) if value.algorithm else highest
            case "replica_groups":
                yield "replica_groups", listed_groups(value)
            case "listed_groups":
                yield "replica_groups", listed_groups(value.groups)
            case "iota_groups":
                yield "replica_groups", iota_groups(value)
            case "mesh_groups":
                yield "replica_groups", mesh_groups(value)
            case "pairs":
                yield "source_target_pairs", tuple((x.source, x.target) for x in value)
            case "dot":
                yield from _dot(value)
            case "ragged_dot":
                yield from _dot(value.dot)
                yield "rhs_group_dims", tuple(value.rhs_group_dims)
            case "window":
                yield "window", tuple(map(_window_axis, value.dimensions))
            case "convolution":
                yield "convolution_axes", _convolution_axes(value)
            case "slices":
                yield "slice", tuple((axis.start, axis.limit, axis.stride) for axis in value)
            case "padding":
                yield "padding", tuple((d.low, d.high, d.interior) for d in value.dimensions)
            case "literal" if len(value) <= _SHORT_LITERAL:
                yield from _scalar(LiteralMessage.FromString(value))
            case "backend_config":
                yield from _backend_config(value)
            case "backend_payload" if value.HasField("inline"):
                yield from _backend_config(value.inline)
            case "backend_payload" if 0 <= value.id < len(payloads):
                yield from _backend_config(payloads[value.id])


def _dot(message: Any) -> Iterator[tuple[str, Any]]:
    if message.lhs_batch_dims:
        yield "lhs_batch_dims", tuple(message.lhs_batch_dims)
        yield "rhs_batch_dims", tuple(message.rhs_batch_dims)
    yield "lhs_contracting_dims", tuple(message.lhs_contracting_dims)
    yield "rhs_contracting_dims", tuple(message.rhs_contracting_dims)


def _window_axis(axis: Any) -> WindowAxis:
    return WindowAxis(
        axis.size, axis.stride, axis.low, axis.high, axis.lhs_dilation, axis.rhs_dilation
    )


def _convolution_axes(message: Any) -> ConvolutionAxes:
    return ConvolutionAxes(
        (message.input_batch, message.input_feature, *message.input_spatial),
        (message.kernel_output, message.kernel_input, *message.kernel_spatial),
        (message.output_batch, message.output_feature, *message.output_spatial),
    )


def _scalar(literal: Any) -> Iterator[tuple[str, Any]]:
    for field, values in literal.ListFields():
        if field.name == "bf16s":
            values = b"\0\0" + values  # The upper half of a float32.
        if isinstance(values, bytes):
            code = "<e" if field.name == "f16s" else "<f"
            values = struct.unpack(code, values) if len(values) == struct.calcsize(code) else ()
        if len(values) == 1:
            yield "value", values[0]


def _array(literal: Any) -> NDArray[Any] | None:
    """Return a constant's values, or None unless it is bool, f32, f16 or bf16 and XLA kept them."""
    dtype = DTYPES.get(literal.shape.dtype, "")
    code = {"pred": "?", "f32": "<f4", "f16": "<f2", "bf16": "<u2"}.get(dtype)
    if not code or not (data := getattr(literal, dtype)):
        return None
    values = np.frombuffer(data, code)
    if dtype == "bf16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    order = literal.shape.layout.minor_to_major[::-1]
    return values.reshape([literal.shape.dims[axis] for axis in order]).transpose(np.argsort(order))


def _backend_config(text: bytes) -> Iterator[tuple[str, Any]]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError):
        # An FFI call's attributes are in MLIR's syntax. Only their whole numbers are needed.
        if numbers := re.findall(rb"[{ ](\w{1,64}) = (-?\d{1,18}) : [su]?i\d", text[:4096]):
            yield "backend_config", {name.decode(): int(number) for name, number in numbers}
        return
    if not isinstance(config, dict):
        return
    yield "backend_config", config
    gemm = config.get("gemm_backend_config", config)
    if isinstance(gemm, dict) and isinstance(asked := gemm.get("precision_config"), dict):
        algorithm = str(asked.get("algorithm")).partition("ALG_DOT_")[2]
        operands = str(asked.get("operand_precision"))
        if precision := algorithm or next((x for x in ("HIGHEST", "HIGH") if x in operands), None):
            yield "precision", precision
    known = config.get("known_trip_count")
    # JSON from protobuf leaves a zero out.
    trips = str(known.get("n", 0)) if isinstance(known, dict) else ""
    if trips.isascii() and trips.isdigit() and len(trips) < 20:
        yield "trip_count", int(trips)


def _nesting(shape: Any, numbers: Iterator[int]) -> Any:
    """Return nested tuples of each array's position in `Op.shapes`, such as `((0, 1), 2)`."""
    if shape.dtype == TUPLE:
        return tuple(_nesting(element, numbers) for element in shape.elements)
    return next(numbers)


def _type_text(shape: Any) -> str:
    """Write a type as XLA prints it, with the layout: `f32[8,64]{1,0}`."""
    if shape.dtype == TUPLE:
        return f"({', '.join(map(_type_text, shape.elements))})"
    layout = shape.layout
    tiles = "".join(f"({_commas(tile.dims)})" for tile in layout.tiles)
    extras = (tiles and f"T{tiles}") + (f"S({layout.memory_space})" if layout.memory_space else "")
    text = _commas(layout.minor_to_major) + (extras and f":{extras}")
    return f"{DTYPES.get(shape.dtype, 'unknown')}[{_commas(shape.dims)}]" + (text and f"{{{text}}}")


def _commas(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


def listed_groups(groups: Sequence[Any]) -> Groups:
    return tuple(tuple(group.ids) for group in groups)


def iota_groups(message: Any) -> Groups:
    return _rows(_iota(message.dims, message.order).reshape(-1, message.size))


def mesh_groups(message: Any) -> Groups:
    """Each group spans some axes of a mesh, or a part of each."""
    mesh = message.mesh
    sizes = [axis.size for axis in mesh.axes]
    ids = np.array(mesh.ids) if mesh.ids else _iota(mesh.iota.dims or sizes, mesh.iota.order)
    dims: list[int] = []
    spanned = []
    for number, size in enumerate(sizes):
        parts = [ref.part for ref in message.axes if ref.axis == number]
        bounds = [(x.before, x.before * x.size) if x.size else (1, size) for x in parts]
        cuts = sorted({1, size, *(bound for pair in bounds for bound in pair)})
        for low, high in pairwise(cuts):
            if any(first <= low < last for first, last in bounds):
                spanned.append(len(dims))
            dims.append(high // low)
    others = [axis for axis in range(len(dims)) if axis not in spanned]
    ordered = ids.reshape(dims).transpose(others + spanned)
    return _rows(ordered.reshape(-1, math.prod(dims[axis] for axis in spanned)))


def _iota(dims: Sequence[int], order: Sequence[int]) -> Ints:
    if not 0 < math.prod(dims) <= _MOST_DEVICES:
        raise ValueError("no mesh has this size")
    return np.arange(math.prod(dims)).reshape(dims).transpose(order or range(len(dims))).ravel()


def _rows(ids: Ints) -> Groups:
    return tuple(map(tuple, ids.tolist()))
