"""The types and helpers that all checks share. docs/architecture.md shows how to add a check."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, get_type_hints

import msgspec

from nnxprof.processing.base.paths import common_ancestor, is_special, pattern_of
from nnxprof.processing.base.tables import Floats
from nnxprof.processing.base.units import plural
from nnxprof.processing.format.scope_syntax import parse
from nnxprof.processing.profile.model import Profile, ProgramRow
from nnxprof.processing.profile.ops import WholeOp, ops_by_row
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.profile.tree import with_descendants
from nnxprof.processing.program.arguments import argument_name, whole_argument
from nnxprof.processing.program.model import Op

if TYPE_CHECKING:  # A cached profile has its evidence, and needs none of the readers.
    from nnxprof.processing.program.cost.kernels import Kernel
    from nnxprof.processing.trace.programs import OpenedProgram

_Item = TypeVar("_Item")
_Kept = TypeVar("_Kept", covariant=True)

LEAST_STEPS = 3  # Fewer steps show no pattern.
EVIDENCE: list["Evidence[object]"] = []  # Each `Evidence` adds itself when it is imported.
_MOST = 0.6  # The fraction of an amount that a module must have to be named as its holder.


@dataclass(frozen=True)
class Finding:
    """A problem that a capture shows. `code` is for programs, and never changes once released."""

    code: str
    message: str
    at_stake_ms: float  # What the cure would save, for one step on one device.
    path: str | None = None  # The module concerned, if there is one.
    source: str | None = None  # The line to change, if there is one: "model.py:41".


@dataclass
class Ran:
    """The kernels of one program that ran on one host, and the facts that several checks need."""

    opened: "OpenedProgram"
    kernels: list["Kernel"]
    slowest_ms: dict[Op, float]  # One execution of each op, on the device where it took longest.
    known: dict[object, Any]  # The results of `shared` functions.

    def __post_init__(self) -> None:
        self.program, self.attributor = self.opened.program, self.opened.attributor
        self.flow, self.chip = self.attributor.flow, self.attributor.kernels.chip

    @cached_property
    def loops(self) -> list[Op]:
        return [op for op in self.opened.executions if op.opcode == "while"]

    @cached_property
    def trains(self) -> bool:
        return any(self.attributor.owner(x.op).phase == "backward" for x in self.kernels)

    @cached_property
    def has_remat(self) -> bool:
        """This looks inside the kernels, as a policy may leave no kernel that only recomputes."""
        op_names = {part.op_name for kernel in self.kernels for part in kernel.parts}
        return any(name.rematerialised for op_name in op_names for name in parse(op_name))

    @cached_property
    def weights(self) -> set[Op]:
        """The arguments that are weights, by their names if those tell.

        Otherwise, in training, a weight is an argument with the shape of a result, its gradient. In
        serving, the weights are the largest tree of matrices that is not returned, as a cache is.
        """
        arguments = [x for x in self.program.arguments if x.shapes]
        returned = set(self.program.entry.root.shapes)
        if named := set(filter(self.opened.is_weight, arguments)):
            return named
        if self.trains:
            return {x for x in arguments if x.shapes[0] in returned}
        kept = (x for x in arguments if x.shapes[0].is_float and x.shapes[0] not in returned)
        trees = grouped(kept, lambda x: whole_argument(argument_name(x)))
        trees = [tree for tree in trees if sum(len(x.shapes[0].dims) > 1 for x in tree) > 1]
        return set(max(trees, key=lambda tree: sum(x.shapes[0].bytes for x in tree), default=()))

    @cached_property
    def donated(self) -> set[Op]:
        """The arguments that were donated, even if no result could take their place."""
        arguments, record, peak = self.program.arguments, self.opened.record, self.opened.peak
        found = set(peak.reused if peak else ())
        if record:  # Arrays that the function closes over come first, and are not in the record.
            by_position = enumerate(arguments, len(record.arguments) - len(arguments))
            found |= {op for position, op in by_position if position in record.donated}
        return found

    def micro_batch_around(self, op: Op) -> Op | None:
        """Return `op`, or its caller, in the body of a loop over micro-batches, or else None.

        Such a loop holds both the forward and the backward pass. A loop over layers holds only one.
        """
        program, kernels = self.program, self.attributor.kernels
        while (body := program.computation_of[op]) is not program.entry:
            work = (x for x in body.ops if x.opcode == "while" or kernels[x].has_matmuls)
            if {"forward", "backward"} <= {self.attributor.owner(x).phase for x in work}:
                return op
            op = program.callers[body][0]
        return None


def shared(read: Callable[[Ran], _Item]) -> Callable[[Ran], _Item]:
    """Decorates a function that several checks call, so that it runs once for each program."""

    @wraps(read)
    def known(ran: Ran) -> _Item:
        if read not in ran.known:
            ran.known[read] = read(ran)
        return ran.known[read]  # type: ignore[no-any-return]

    return known


class Evidence(Generic[_Kept]):
    """Decorates a function that reads what a check needs of one program's instructions.

    The function runs once, while the capture is read. Its result is kept in the profile as plain
    data, and rebuilt from its return annotation. A dict is by op name, and is merged over hosts.
    """

    def __init__(self, gather: Callable[[Ran], _Kept]) -> None:
        self.gather, self.name = gather, f"{gather.__module__}.{gather.__name__}"
        EVIDENCE.append(self)

    def of(self, program: ProgramRow) -> _Kept | None:
        """Return the stored evidence, or None if there was none or the program was unreadable."""
        if (kept := program.evidence.get(self.name)) is None:
            return None
        rebuilt: _Kept = msgspec.convert(kept, get_type_hints(self.gather)["return"])
        return rebuilt


class Unclaimed:
    """The time that no finding has claimed yet, so that stakes never overlap.

    A cure that halves an op claims half of it, and a later one claims a part of the other half.
    """

    def __init__(self, selected: Selected) -> None:
        self._selected = selected
        self.busy_ms = selected.per_step(summary(selected).busy_ms)  # Claimed or not, in one step.
        self._left: dict[int, float] = defaultdict(lambda: 1.0)
        self.claimed_idle_ms = 0.0  # The claimed idle time inside programs, in one step.

    @cached_property
    def ops(self) -> dict[int, WholeOp]:
        """The ops that still have unclaimed time, by their rows in `Profile.ops`."""
        return dict(ops_by_row(self._selected))

    def having(self, evidence: Evidence[dict[str, _Item]]) -> dict[int, _Item]:
        """Return the evidence of each unclaimed op that has any, by the op's row."""
        programs = enumerate(self._selected.profile.programs)
        kept = {(n, name): x for n, row in programs for name, x in (evidence.of(row) or {}).items()}
        ops = self.ops.items() if kept else ()
        return {row: kept[key] for row, op in ops if (key := (op.program, op.name)) in kept}

    def named(self, program: int, names: Iterable[str]) -> list[WholeOp]:
        wanted = set(names)
        return [op for op in self.ops.values() if op.program == program and op.name in wanted]

    def of_the_update(self) -> list[WholeOp]:
        return [x for x in self.ops.values() if x.phase == "optimizer" and x.kind != "collective"]

    def ms(self, ops: Iterable[WholeOp]) -> float:
        """Return the unclaimed time of these ops, for one step on one device."""
        return self._selected.per_step(sum(op.ms * self._left[op.row] for op in ops))

    def claim(self, ops: Iterable[WholeOp], part: float = 1) -> float:
        """Claim a fraction of each op's unclaimed time. Return it for one step on one device."""
        return self.claim_parts({op.row: part for op in ops})

    def claim_parts(self, parts: Mapping[int, float]) -> float:
        """Like `claim`, but `parts` gives each op its own fraction, by the op's row."""
        ms = 0.0
        for row, part in parts.items():
            if part > 0 and (op := self.ops.get(row)):
                ms += op.ms * self._left[row] * min(part, 1)
                self._left[row] *= max(1 - part, 0)
                if part >= 1:
                    del self.ops[row]
        return self._selected.per_step(ms)

    def claim_ms(self, ops: Sequence[WholeOp], ms: float) -> float:
        """Claim `ms` of these ops' time in proportion, or all that is left if that is less."""
        return self.claim(ops, ms / (self.ms(ops) or 1))


class Check(NamedTuple):
    codes: tuple[str, ...]  # The codes of the findings that it can give.
    find: Callable[[Selected, Unclaimed], Iterator[Finding]]
    # If true, a finding with little of the step's time at stake is dropped. It is false for checks
    # about memory, or about time that is not spent in every step.
    is_about_time: bool = True


class Place(NamedTuple):
    """The module, or the equal layers, that a finding is about."""

    path: str
    text: str  # "GPT/blocks.*/attn (2 layers, model.py:47)"
    source: str | None

    def finding(self, code: str, message: str, at_stake_ms: float) -> Finding:
        return Finding(code, message, at_stake_ms, self.path, self.source)


def place(paths: Sequence[str], source: str | None) -> Place:
    """Name equal layers by their pattern, and other modules by their common ancestor.

    `paths` has the heaviest module first.
    """
    distinct = list(dict.fromkeys([x for x in paths if not is_special(x)] or paths))
    patterns = list(dict.fromkeys(map(pattern_of, distinct)))
    path, name, layers = distinct[0], distinct[0], None
    if len(patterns) > 1:
        path = common_ancestor(distinct) or path
        name = (common_ancestor(patterns) if len(distinct) > len(patterns) else None) or path
    elif len(distinct) > 1:
        name, layers = patterns[0], plural(len(distinct), "layer")
    details = ", ".join(filter(None, (layers, source)))
    return Place(path, f"{name} ({details})" if details else name, source)


def place_of(ops: Sequence[WholeOp]) -> Place:
    ops = sorted(ops, key=lambda op: -op.ms)
    return place([op.paths[0] for op in ops], next((op.source for op in ops if op.source), None))


def is_older(profile: Profile, package: str, *release: int) -> bool:
    """Whether the capture is known to have run with an earlier release of JAX or Flax."""
    numbers = re.findall(r"\d{1,9}", profile.versions.get(package, ""))
    return bool(numbers) and tuple(map(int, numbers)) < release


def holder(profile: Profile, own: Floats) -> str | None:
    """Return the deepest module that, with its children, has most of `own`, an amount per row."""
    own = own.clip(0)
    rows = (with_descendants(profile.modules, own) > _MOST * own.sum()).nonzero()[0]
    return profile.modules[rows[-1]].path if len(rows) else None


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
