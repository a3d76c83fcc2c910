"""Finds the instructions behind the kernels of a CUDA or HIP graph.

Such kernels are labelled only with their graph. A kernel that XLA generated is named after its
instruction, but equal instructions share one kernel, and a library's kernels are named after
none. So the kernels of a run are laid beside the program's schedule.
"""

import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from itertools import groupby

from nnxprof.processing.program.collectives import is_collective
from nnxprof.processing.program.model import Computation, Op
from nnxprof.processing.program.opcodes import COMPLETIONS, CONTROL_FLOW
from nnxprof.processing.trace.programs import OpenedProgram

_LONGEST_SCHEDULE = 1_000_000
_LIBRARY = ("convolution", "copy", "copy-start", "custom-call", "dot")


def is_graph(label: str) -> bool:
    return label.startswith("command_buffer")


class GraphMatcher:
    """Matches within one program. `labelled` names the instructions that ran outside graphs."""

    def __init__(self, opened: OpenedProgram | None, labelled: Set[str]) -> None:
        steps = (
            zip(range(_LONGEST_SCHEDULE), _unrolled(opened.program.entry), strict=False)
            if opened
            else ()
        )
        self._schedule = [op for _, op in steps if op and op.name not in labelled]
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, op in enumerate(self._schedule):
            names = {op.name, op.attributes.get("deduplicated_name") or op.name}
            for name in names:
                self._positions[_as_kernel(name)].append(position)
        self._positions = dict(self._positions)

    def match(self, kernels: Sequence[str]) -> list[str | None]:
        """The instruction of each of a run's kernels, given in order of time, or None."""
        names = [_as_kernel(kernel.removesuffix(".kd")) for kernel in kernels]
        positions: list[int | None] = []
        seen: Counter[str] = Counter()
        for name in names:
            candidates = self._positions.get(name)
            positions.append(candidates[seen[name] % len(candidates)] if candidates else None)
            seen[name] += 1
        self._fill_gaps(positions)
        return [None if at is None else self._schedule[at].name for at in positions]

    def _fill_gaps(self, positions: list[int | None]) -> None:
        """Deals each stretch of unnamed kernels to the library calls between its neighbours."""
        rows = range(len(positions))
        gaps = [list(gap) for empty, gap in groupby(rows, lambda i: positions[i] is None) if empty]
        taken = set(positions)
        free = [
            at for at, op in enumerate(self._schedule) if at not in taken and _calls_library(op)
        ]
        for gap in gaps:
            before = positions[gap[0] - 1] if gap[0] else None
            after = positions[gap[-1] + 1] if gap[-1] + 1 < len(positions) else None
            first = 0 if before is None else bisect(free, before)
            # A loop of unknown length goes back to its start.
            wraps = before is not None and after is not None and after <= before
            last = len(free) if after is None or wraps else bisect(free, after)
            calls = free[first : min(last, first + len(gap))]
            for number, row in enumerate(gap if calls else ()):
                positions[row] = calls[number * len(calls) // len(gap)]


def _unrolled(computation: Computation) -> Iterator[Op | None]:
    """The ops in the order that they run. None marks a trip, so that an empty loop is finite."""
    for op in computation.ops:
        if op.opcode in CONTROL_FLOW:
            for _ in range(op.attributes.get("trip_count") or 1):
                yield None
                for body in op.calls:
                    yield from _unrolled(body)
        else:
            yield op


def _as_kernel(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _calls_library(op: Op) -> bool:
    return op.opcode in _LIBRARY or (is_collective(op) and op.opcode not in COMPLETIONS)
