"""The one IR slicer: the lines of a program that belong to one module."""

import math
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from nnxprof.processing.attribution.frames import source_line
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.base.paths import is_within, lineage
from nnxprof.processing.profile.sharding import spec_text
from nnxprof.processing.program.arguments import argument_name
from nnxprof.processing.program.hlo.text import instruction_text
from nnxprof.processing.program.model import Computation, Op, Program
from nnxprof.processing.program.opcodes import CONTROL_FLOW, PLUMBING


class Line(NamedTuple):
    """An instruction, or the heading of a loop's body or of a branch."""

    depth: int
    text: str
    op: str | None = None  # Its name. None for a heading.
    path: str | None = None  # None for an op that does no work, such as a parameter.
    phase: str | None = None
    source: str | None = None
    ms: float | None = None  # Only on what ran as one kernel: a fusion, but not the ops inside.


def list_module(
    program: Program,
    attributor: OpAttributor,
    path: str | None = None,
    *,
    times: Mapping[str, float] | None = None,
    own_ops: Collection[str] = (),
    method: str | None = None,
    spelled_out: float = math.inf,
) -> list[Line]:
    """The instructions of the module at `path` and of its children, in the order they run.

    A fusion that the module has a part in is opened and shown whole. A loop, call or conditional
    shows only the module's lines. `times` is by op name, and `own_ops` names ops that a trace
    gave the module on other evidence. Lines after the first `spelled_out` may be placeholders.
    """
    slicer = _Slicer(attributor, path, times or {}, own_ops, method, spelled_out)
    return slicer.body(program.entry, 0)


class _Index:
    """Which ops may concern each module, so that listing every module takes linear time."""

    def __init__(self, attributor: OpAttributor) -> None:
        self._attributor = weakref.proxy(attributor)
        self._by_path: dict[Computation, dict[str, list[Op]]] = {}
        self._by_name: dict[Computation, dict[str, list[Op]]] = {}
        self._positions: dict[Op, int] = {}
        self._returned: dict[Op, set[Op]] = {}

    def candidates(self, body: Computation, path: str | None, names: Collection[str]) -> list[Op]:
        """Return the ops, in order, that are or hold a part of the module or one of `names`."""
        self._read(body)
        if path is None:
            return body.ops
        named = (op for name in names for op in self._by_name[body].get(name, ()))
        return sorted({*self._by_path[body].get(path, ()), *named}, key=self.position)

    def position(self, op: Op) -> int:
        return self._positions.get(op, -1)

    def returned(self, root: Op) -> set[Op]:
        if root not in self._returned:
            self._returned[root] = {
                x.operands[0] if x.opcode == "get-tuple-element" and x.operands else x
                for x in root.operands
            }
        return self._returned[root]

    def _read(self, body: Computation) -> None:
        if body in self._by_path:
            return
        by_path, by_name = defaultdict[str, list[Op]](list), defaultdict[str, list[Op]](list)
        for position, op in enumerate(body.ops):
            self._positions[op] = position
            owners = () if op.opcode in PLUMBING else _owners(self._attributor, op)
            paths, names = {path for x in owners for path in lineage(x.path)}, {op.name}
            for inner in op.calls if op.opcode in CONTROL_FLOW else ():
                self._read(inner)
                paths.update(self._by_path[inner])
                names.update(self._by_name[inner])
            for path in paths:
                by_path[path].append(op)
            for name in names:
                by_name[name].append(op)
        self._by_name[body], self._by_path[body] = by_name, by_path  # Last, for other threads.


_indexes: "weakref.WeakKeyDictionary[OpAttributor, _Index]" = weakref.WeakKeyDictionary()


def _owners(attributor: OpAttributor, op: Op) -> list[Owner]:
    if op.opcode == "fusion" or ";" in op.op_name:
        return [share.owner for share in attributor.shares(op)]
    return [attributor.owner(op)]


class _Slicer:
    def __init__(
        self,
        attributor: OpAttributor,
        path: str | None,
        times: Mapping[str, float],
        own_ops: Collection[str],
        method: str | None,
        spelled_out: float,
    ) -> None:
        self._left = spelled_out
        self._attributor = attributor
        self._index = _indexes.get(attributor) or _indexes.setdefault(
            attributor, _Index(attributor)
        )
        self._path = path
        self._times = times
        self._own_ops = own_ops
        self._method = method
        # A computation that several ops call is listed once, which bounds the listing's length.
        self._listed: set[Computation] = set()
        self._shown: dict[Computation, Collection[Op]] = {}

    def body(self, computation: Computation, depth: int) -> list[Line]:
        if computation in self._listed:
            return []
        self._listed.add(computation)
        chosen: dict[Op, list[Line]] = {}
        for op in self._index.candidates(computation, self._path, self._own_ops):
            if op.opcode in CONTROL_FLOW:
                inside = list(self._bodies(op, depth + 1))
                if inside or self._is_ours(op):
                    chosen[op] = [self._line(op, depth), *inside]
            elif op.name in self._own_ops or (op.opcode not in PLUMBING and self._is_ours(op)):
                chosen[op] = list(self._opened(op, depth))
        root = computation.root
        returns = (
            depth and root.opcode == "tuple" and not self._index.returned(root).isdisjoint(chosen)
        )
        # Parameters, constants and tuple elements that those lines read are shown for their shapes.
        pending = list(chosen)
        while pending:
            for operand in self._read_by(pending.pop()):
                if operand.opcode in PLUMBING and operand not in chosen:
                    chosen[operand] = [self._line(operand, depth)]
                    if operand.opcode == "bitcast":
                        pending.append(operand)
        if returns:
            chosen[root] = [self._line(root, depth)]
        self._shown[computation] = chosen.keys()
        in_order = sorted(chosen, key=self._index.position)
        return [line for op in in_order for line in chosen[op] if line.text]

    def _read_by(self, op: Op) -> Sequence[Op]:
        """A loop or call can take every weight of the model, so only what its lines use counts."""
        if op.opcode not in CONTROL_FLOW:
            return op.operands
        inside = self._shown.get(op.calls[0], ()) if op.opcode == "call" and op.calls else ()
        used = {x.attributes["parameter_number"] for x in inside if x.opcode == "parameter"}
        return [op.operands[number] for number in sorted(used) if 0 <= number < len(op.operands)]

    def _bodies(self, op: Op, depth: int) -> Iterator[Line]:
        if len(op.calls) == 1:
            yield from self.body(op.calls[0], depth)
            return
        for number, computation in enumerate(op.calls):
            if lines := self.body(computation, depth + 1):
                loop_part = "condition" if number else "body"
                yield Line(depth, f"{loop_part}:" if op.opcode == "while" else f"branch {number}:")
                yield from lines

    def _opened(self, op: Op, depth: int) -> Iterator[Line]:
        if self._left > 0:
            yield (line := self._line(op, depth))
            self._left -= bool(line.text)
        elif op.attributes.get("text") != "":
            yield Line(depth, "…")
        for computation in op.calls if op.is_container else ():
            if computation not in self._listed:
                self._listed.add(computation)
                for inner in computation.ops:
                    yield from self._opened(inner, depth + 1)

    def _is_ours(self, op: Op) -> bool:
        if not any(is_within(owner.path, self._path) for owner in _owners(self._attributor, op)):
            return False
        if self._method is None:
            return True
        parts = [op, *(op.calls[0].ops if op.opcode == "fusion" and op.calls else ())]
        wanted = (self._path, self._method)
        return any(wanted in self._attributor.resolver.methods(part.op_name) for part in parts)

    def _line(self, op: Op, depth: int) -> Line:
        text = op.attributes["text"] if "text" in op.attributes else instruction_text(op)
        if op.opcode == "parameter":
            # Compiled HLO has only one device's shard, and no longer says of what.
            weight = self._attributor.weight_by_argument.get(argument_name(op))
            if weight and weight.axes is not None:
                text += f" /* {weight.name}: {weight.shape}, {spec_text(weight.axes)} */"
        if op.opcode in PLUMBING:
            return Line(depth, str(text), op.name, ms=self._times.get(op.name))
        path, phase, _ = self._attributor.owner(op)
        return Line(
            depth, str(text), op.name, path, phase, source_line(op), self._times.get(op.name)
        )
