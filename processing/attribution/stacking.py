"""Gives a scan's own ops to the layer whose arrays they stack.

A scan fills a stack with zeros, writes each iteration's result into it, and slices it out again
in the backward pass. JAX names those ops after the scan's caller:

    Net/broadcast_in_dim                                       goes to what is written there
    Net/while/body/jit(dynamic_update_index_in_dim)/...        goes to what made the value
    Net/while/body/jit(dynamic_index_in_dim)/dynamic_slice     goes to what reads the slice
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

from nnxprof.processing.attribution.evidence import Evidence, Found, equally
from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.attribution.weights import WeightEvidence
from nnxprof.processing.base.paths import OUTSIDE, is_within
from nnxprof.processing.program.dataflow import DAMAGED, Dataflow, Value
from nnxprof.processing.program.model import Op
from nnxprof.processing.program.opcodes import MOVES

_IN_A_SCAN = re.compile(
    r"/while(/body(/closed_call|/(jit\(dynamic_\w*index_in_dim\)/)?"
    r"(dynamic_update_slice|dynamic_slice|broadcast_in_dim|squeeze))?)?$"
)
_FILLING = frozenset({"constant", "broadcast", "copy", "tuple"})
_SEARCHED = 24  # Arrays, from any one op.


def is_stacking(op: Op) -> bool:
    if op.opcode == "broadcast":
        return op.op_name.endswith(("/broadcast_in_dim", "/empty")) and len(op.shapes[0].dims) > 1
    return op.opcode in MOVES and _is_a_scans(op.op_name)


def writes_a_stack(op: Op) -> bool:
    """Whether the op writes one iteration's result into a scan's stack."""
    if op.opcode != "dynamic-update-slice" or not is_stacking(op):
        return False
    return op.operands[1].shapes[0].size * op.shapes[0].dims[0] == op.shapes[0].size


@lru_cache(maxsize=1 << 12)
def _is_a_scans(name: str) -> bool:
    return "/while" in name and bool(_IN_A_SCAN.search(name))


class Stacking:
    def __init__(
        self, flow: Dataflow, weights: WeightEvidence, owners: Callable[[Op], Found | None]
    ) -> None:
        """`owners` finds the owners of one instruction, by any evidence."""
        self._flow, self._weights, self._owners = flow, weights, owners
        self._found: dict[Op, Found | None] = {}

    def owner(self, op: Op, named: Found) -> Found | None:
        """Return the owner of the stacked array, if it is below the module in the op's name."""
        if op not in self._found:
            self._found[op] = None
            with suppress(*DAMAGED):
                self._found[op] = self._find(op, named.heaviest)
        return self._found[op]

    def of_unnamed_fill(self, op: Op) -> Found | None:
        """XLA may merge the fills of equal stacks into one kernel, which then has no name."""
        opcodes = {x.opcode for x in op.calls[0].ops} if op.opcode == "fusion" and op.calls else ()
        if "broadcast" in opcodes and _FILLING.issuperset(opcodes):
            with suppress(*DAMAGED):
                writers = filter(None, map(self._owners, self._writer(op)))
                if owners := [found.heaviest for found in writers]:
                    return equally(owners, Evidence.DATAFLOW)
        return None

    def _find(self, op: Op, caller: Owner) -> Found | None:
        if op.opcode == "broadcast":
            searches = [self._writer]
        elif "update" in op.op_name.rpartition("/while")[2]:
            searches = [self._maker, self._reader]  # It may stack the loop's own carry.
        else:
            searches = [self._reader]
        for search in searches:
            for other in search(op):
                path = found.heaviest.path if (found := self._owners(other)) else caller.path
                if found and len(found.weights) > 1:  # XLA merged the matmuls of several modules.
                    path = self._weights.module_of_weight(Value(op)) or path
                is_below = caller.path == OUTSIDE or is_within(path, caller.path)
                if found and is_below and path != caller.path and not path.startswith("["):
                    phase = found.heaviest.phase if caller.phase == "other" else caller.phase
                    return equally([Owner(path, phase)], Evidence.DATAFLOW)
        return None

    def _maker(self, op: Op) -> Iterator[Op]:
        for _ in range(_SEARCHED):
            if op.opcode not in MOVES:
                return
            op = self._flow.origin(Value(op.operands[op.opcode == "dynamic-update-slice"])).op
            if not is_stacking(op):
                yield op

    def _reader(self, op: Op) -> Iterator[Op]:
        values = [Value(op)]
        for value in values:
            for result in self._flow.uses(value).results:
                if not is_stacking(result.op):
                    yield result.op
                if result.op.opcode in MOVES and len(values) < _SEARCHED and result not in values:
                    values.append(result)

    def _writer(self, op: Op) -> Iterator[Op]:
        outputs = range(len(op.shapes))
        for value in [Value(op, (n,)) for n in outputs] if len(outputs) > 1 else [Value(op)]:
            for result in self._flow.uses(value).results:
                if result.op.opcode == "dynamic-update-slice" and is_stacking(result.op):
                    yield result.op
