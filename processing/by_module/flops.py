"""The FLOPs of one run of a program, by module."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.base.paths import lineage
from nnxprof.processing.program.cost.flops import has_unknown_length, own_flops, through_bodies
from nnxprof.processing.program.model import Computation, Program
from nnxprof.processing.program.opcodes import CONTROL_FLOW, PLUMBING

WHOLE = ""  # The path of the whole program.


@dataclass
class Tally:
    """FLOPs by module path. A module's figures include its children's, except in `own`."""

    flops: Counter[str] = field(default_factory=Counter)  # Without recomputation.
    recomputed: Counter[str] = field(default_factory=Counter)
    own: Counter[tuple[str, str]] = field(default_factory=Counter)  # By path and phase.
    varying: set[str] = field(default_factory=set)  # In a branch or a loop of unknown length.
    incomplete: set[str] = field(default_factory=set)
    # Where something could not be counted, and what: ("Net/solver", "a loop of unknown length").
    gaps: dict[tuple[str, str], None] = field(default_factory=dict)
    paths: dict[str, None] = field(default_factory=dict)  # Every path with an op, in order.
    has_backward: bool = False

    # These change the tally in place, and return it.

    def plus(self, other: "Tally") -> "Tally":
        self.flops.update(other.flops)
        self.recomputed.update(other.recomputed)
        self.own.update(other.own)
        return self._with_notes_of(other)

    def times(self, repeats: int) -> "Tally":
        counters: tuple[Counter[Any], ...] = (self.flops, self.recomputed, self.own)
        for counts in counters:
            for key in counts:
                counts[key] *= repeats
        return self

    def larger(self, other: "Tally") -> "Tally":
        self.flops |= other.flops
        self.recomputed |= other.recomputed
        self.own |= other.own
        return self._with_notes_of(other)

    def _with_notes_of(self, other: "Tally") -> "Tally":
        self.paths |= other.paths
        self.has_backward |= other.has_backward
        self.incomplete |= other.incomplete
        self.gaps |= other.gaps
        self.varying |= other.varying
        return self


def tally(program: Program, attributor: OpAttributor) -> Tally:
    return _count(program.entry, attributor)


def _count(computation: Computation, attributor: OpAttributor) -> Tally:
    total = Tally()
    for op in computation.ops:
        if op.opcode in PLUMBING:
            continue
        path, phase, _ = attributor.owner(op)
        paths = [WHOLE, *lineage(path)]
        total.has_backward |= phase == "backward"
        if op.opcode in CONTROL_FLOW:
            inside = through_bodies(op, lambda body: _count(body, attributor), Tally())
            total.plus(inside)
            if op.opcode == "conditional" or has_unknown_length(op):
                total.varying.update(path for path, _ in inside.own)
            if has_unknown_length(op):
                total.paths |= dict.fromkeys(paths)
                total.incomplete.update(paths, inside.paths)
                total.gaps[path, "a loop of unknown length"] = None
            continue
        total.paths |= dict.fromkeys(paths)
        flops = own_flops(op)
        counts = total.recomputed if phase == "recompute" else total.flops
        if flops:
            counts.update(dict.fromkeys(paths, flops))
            total.own[path, phase] += flops
        elif flops is None:
            total.incomplete.update(paths)
            total.gaps[path, f"an opaque {op.attributes.get('primitive', op.opcode)}"] = None
    return total
