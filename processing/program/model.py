"""A program as ops, operands, shapes and scopes, whether it came from HLO or from a jaxpr.

The vocabulary is HLO's: an op with several results is a tuple, read by `get-tuple-element`.
"""

import math
import re
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from nnxprof.processing.base.tables import Numbering

_CONTAINERS = ("async-start", "call", "conditional", "fusion", "while")
_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


class Shape(NamedTuple):
    """One array's type. It prints as `f32[8,64]`."""

    dtype: str
    dims: tuple[int, ...]
    in_hbm: bool = True  # False in the host's memory, and in the small ones on a TPU's chip.

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        return (self.size * bits(self.dtype) + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("f", "bf", "c"))

    @staticmethod
    def parse(text: str) -> "Shape | None":
        """The shape that prints as `text`, if any does."""
        match = re.fullmatch(r"(\w+)\[([0-9,]{0,200})\]", text)
        return match and Shape(match[1], tuple(map(int, filter(None, match[2].split(",")))))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


class Frame(NamedTuple):
    """A line of the Python stack that made an op."""

    file: str
    line: int
    function: str = ""


class WindowAxis(NamedTuple):
    """How a convolution's or a pooling's window moves along one axis."""

    size: int
    stride: int = 1
    low: int = 0  # Padding.
    high: int = 0
    lhs_dilation: int = 1
    rhs_dilation: int = 1


class ConvolutionAxes(NamedTuple):
    """Axis numbers, in the order of `jax.lax.ConvDimensionNumbers`."""

    input: tuple[int, ...]  # Batch, feature, then the spatial axes.
    kernel: tuple[int, ...]  # Output feature, input feature, then the spatial axes.
    output: tuple[int, ...]  # As `input`.


@dataclass(eq=False, slots=True)
class Op:
    """One instruction. Ops compare and hash by identity.

    `attributes` has what applies of `parameter_number`, `tuple_index`, `trip_count`,
    `custom_call_target`, `deduplicated_name`, `backend_config` (parsed JSON), `window`,
    `convolution_axes`, `precision` (such as "HIGHEST" or "BF16_BF16_F32_X3"), and others under the
    names that HLO's text gives them.
    An op that did not come from HLO has its own `text`, and a jaxpr's has its `primitive`.
    A `while` calls its body, then its condition.
    """

    name: str
    opcode: str
    shapes: tuple[Shape, ...]  # The shapes of its results, with tuples flattened.
    operands: tuple["Op", ...] = ()
    op_name: str = ""  # JAX's name stack.
    stack: Sequence[Frame] = ()  # Innermost first.
    calls: tuple["Computation", ...] = ()  # A fusion's, call's or loop's body, or the branches.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_container(self) -> bool:
        """Whether `calls` are whole computations, rather than a scalar function to apply."""
        return self.opcode in _CONTAINERS or self.is_offload

    @property
    def is_offload(self) -> bool:
        """Whether it is the custom call in which a TPU wraps the work of its sparse cores."""
        return self.opcode == "custom-call" and any(
            shape.dims for body in self.calls for shape in body.root.shapes
        )

    @property
    def target(self) -> str:
        """What a custom call calls. Empty for any other op."""
        is_call = self.opcode == "custom-call"
        return str(self.attributes.get("custom_call_target", "")) if is_call else ""

    @property
    def primitive(self) -> str:
        """JAX's name for the op, such as `reduce_sum`. It is empty for an op that XLA added."""
        _, slash, name = self.op_name.partition(";")[0].rpartition("/")
        return name if slash and name.replace("-", "_").isidentifier() else ""

    def __repr__(self) -> str:
        return f"Op({self.name})"


@dataclass(eq=False)
class Computation:
    """Ops in an order that has operands before their users."""

    name: str
    ops: list[Op]
    root: Op


@dataclass(eq=False)
class Program:
    """One compiled or traced function."""

    name: str
    entry: Computation
    computations: list[Computation]  # These include the entry.
    tag: str | None = None  # Its key among the record's programs.
    # Every op of a compiled program, by the instruction id that its buffers refer to.
    ops_by_id: Mapping[int, Op] = field(default_factory=dict)

    @property
    def is_compiled(self) -> bool:
        return bool(self.ops_by_id)

    @cached_property
    def arguments(self) -> list[Op]:
        """The parameters in order. Arrays that the function closes over come first."""
        parameters = [op for op in self.entry.ops if op.opcode == "parameter"]
        return sorted(parameters, key=lambda op: op.attributes["parameter_number"])

    def walk(self) -> Iterator[Op]:
        """Every op once, those inside fusions and loops included."""
        return chain.from_iterable(computation.ops for computation in self.computations)

    @cached_property
    def ops(self) -> dict[str, Op]:
        """Every op, by name."""
        return {op.name: op for op in self.walk()}

    @cached_property
    def users(self) -> dict[Op, list[Op]]:
        """For each op that has any, the ops that read its result."""
        users: dict[Op, list[Op]] = {}
        for op in self.walk():
            for operand in op.operands:
                users.setdefault(operand, []).append(op)
        return users

    @cached_property
    def checksum(self) -> int:
        """A hash that is equal on every host that compiled the program, even if the ids differ."""
        checksum = zlib.crc32("\n".join(self.ops).encode(errors="replace"))
        for each in ("op_name", "shapes"):  # Both have few distinct values.
            values = Numbering[Any]()
            numbers = array("I", map(values.__getitem__, map(attrgetter(each), self.walk())))
            checksum = zlib.crc32(ascii(values.all).encode() + numbers.tobytes(), checksum)
        return checksum

    @cached_property
    def callers(self) -> dict[Computation, list[Op]]:
        """For each computation but the entry, the ops that run it."""
        callers: dict[Computation, list[Op]] = {}
        for op in self.walk():
            for body in op.calls:
                callers.setdefault(body, []).append(op)
        return callers

    @cached_property
    def computation_of(self) -> dict[Op, Computation]:
        return {op: computation for computation in self.computations for op in computation.ops}


@cache
def short_name(dtype: str) -> str:
    """Return a dtype's jaxpr name, from NumPy's (`int32`, `bool`) or HLO's (`s32`, `pred`)."""
    for long, short in _PREFIXES.items():
        if dtype.startswith(long):
            return short + dtype.removeprefix(long).replace("_", "")
    return "bool" if dtype == "pred" else re.sub(r"^s(?=\d)", "i", dtype)


@cache
def bits(dtype: str) -> int:
    """Return the bits in one element of a dtype, given its short name."""
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8 * (dtype in ("bool", "pred"))
