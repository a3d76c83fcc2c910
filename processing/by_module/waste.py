"""Why a kernel may take longer than the code needs, as far as its instructions tell."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.by_module.meaning import primitive_of
from nnxprof.processing.profile.model import OpKind, Waste
from nnxprof.processing.program.arguments import roles
from nnxprof.processing.program.cost.contractions import fewest_channels
from nnxprof.processing.program.cost.roofline import is_matmul
from nnxprof.processing.program.cost.traffic import bytes_moved
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op, Program, bits
from nnxprof.processing.program.opcodes import parts_of

_TENSOR_CORE = 8  # Elements. Other sizes get slower kernels, or are padded first.


class WasteFinder:
    def __init__(self, program: Program, attributor: OpAttributor) -> None:
        self._program, self._attributor = program, attributor

    def of(self, op: Op, kind: OpKind) -> Waste | None:
        parts = parts_of(op)
        if kind == "copy" and (waste := self._state_copy(op, parts)):
            return waste
        if kind == "scatter":
            is_pool = any(primitive_of(x).startswith("select_and_scatter") for x in parts)
            return Waste("pooling" if is_pool else "scatter")
        if kind == "sort":
            return Waste("sort")
        matmuls = list(filter(is_matmul, parts)) if kind in ("matmul", "convolution") else []
        for matmul in matmuls:
            if groups := self._dense_groups(matmul):
                return Waste("ragged", 1 - 1 / groups, str(groups))
        return self._weight_cast(op, kind, parts) or next(_odd_sizes(matmuls), None)

    def is_weight(self, op: Op) -> bool:
        """Whether its result is a weight, or a cast, slice or copy of one."""
        return self._source(op) in self._weights

    def _source(self, op: Op) -> Op:
        return self._attributor.weights.behind_moves(Value(op))[0].op

    @cached_property
    def _weights(self) -> set[Op]:
        arguments = [op for op in self._program.entry.ops if op.opcode == "parameter"]
        return {op for op, role in roles(arguments).items() if role == "weight"}

    def _state_copy(self, op: Op, parts: Sequence[Op]) -> Waste | None:
        """A program may not write to an argument that was not donated, nor return it as it is."""
        operands = {self._attributor.flow.origin(Value(x)).op for x in op.operands}
        is_copy = bool(parts) and all(x.opcode in ("copy", "copy-start") for x in parts)
        if not is_copy or not operands or any(x.opcode != "parameter" for x in operands):
            return None
        return Waste("returned-weight" if operands <= self._weights else "state-copy", 1)

    def _weight_cast(self, op: Op, kind: OpKind, parts: Sequence[Op]) -> Waste | None:
        """A kernel that only casts would go, and one that casts as it reads would read less."""
        saved, dtypes = 0, ""
        for part in parts:
            if part.opcode == "convert" and part.operands:
                before, after = part.operands[0].shapes[0], part.shapes[0]
                is_cast = before.is_float and after.is_float and len(before.dims) > 1
                if is_cast and bits(before.dtype) > bits(after.dtype) and self.is_weight(part):
                    saved += before.bytes - after.bytes
                    dtypes = f"{before.dtype} to {after.dtype}"
        if not saved:
            return None
        is_all = kind == "copy" and all(x.opcode == "convert" for x in parts)
        return Waste("weight-cast", 1 if is_all else saved / max(bytes_moved(op), saved), dtypes)

    def _dense_groups(self, matmul: Op) -> int | None:
        """XLA makes a `ragged_dot` dense by giving each group all the rows, most of them masked."""
        if matmul.opcode == "ragged-dot" or "ragged_dot" not in matmul.op_name:
            return None
        flow = self._attributor.flow
        for masked in (self._source(x) for x in matmul.operands[:2]):
            if masked.opcode == "select" and len(masked.operands) > 1:
                rows = flow.origin(Value(masked.operands[1])).op
                if rows.opcode == "broadcast" and (size := rows.operands[0].shapes[0].size) > 1:
                    return masked.shapes[0].size // size
        return None


def _odd_sizes(matmuls: Sequence[Op]) -> Iterator[Waste]:
    for matmul in matmuls:
        if channels := fewest_channels(matmul):
            if channels < _TENSOR_CORE:
                yield Waste("few-channels", detail=str(channels))
            continue
        sizes = [n for x in matmul.operands[:2] for shape in x.shapes for n in shape.dims[-2:]]
        if odd := [size for size in sizes if size % _TENSOR_CORE and size > _TENSOR_CORE]:
            yield Waste("odd-size", detail=f"{odd[0]:,}")
