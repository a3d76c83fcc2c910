"""The compiled programs in a trace. Many never ran, so each is decoded only when asked for."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from nnxprof.processing.attribution.call_stacks import StackUse, call_tree
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import ScopeResolver
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import Phase
from nnxprof.processing.base.tables import Numbering
from nnxprof.processing.by_module.meaning import Meanings
from nnxprof.processing.by_module.memory.peak import PeakMemory, beside_the_program, peak_memory
from nnxprof.processing.format.record import EAGER_STAT, Record
from nnxprof.processing.format.scope_syntax import untagged
from nnxprof.processing.hardware.chips import Chip
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.programs import function_key
from nnxprof.processing.program.arguments import Role, restore_names, roles
from nnxprof.processing.program.dataflow import DAMAGED, Value
from nnxprof.processing.program.hlo.read import read_hlo
from nnxprof.processing.program.model import Computation, Op
from nnxprof.processing.program.opcodes import CONTROL_FLOW
from nnxprof.processing.xplane.events import ABSENT
from nnxprof.processing.xplane.space import Plane, Space
from nnxprof.processing.xplane.wire import signed

_NAME_AND_ID = re.compile(r"(.*)\((-?\d{1,20})\)", re.DOTALL)
_OUR_ROOT_SCOPE = re.compile(rb"[/(](\^[^/\[]{1,200})?\[[A-Za-z_%]")


@dataclass(frozen=True, eq=False)
class Stored:
    name: str
    id: int
    _plane: Plane
    _entry: Any

    @cached_property
    def hlo_proto(self) -> bytes:
        stats = self._plane.values(self._entry.stats)
        value = stats.get("Hlo Proto", stats.get("HLO Proto"))
        return value if isinstance(value, bytes) else b""

    @cached_property
    def has_our_scopes(self) -> bool:
        return bool(_OUR_ROOT_SCOPE.search(self.hlo_proto))


def stored_programs(space: Space) -> dict[int, Stored]:
    """Return the stored programs by the id in their names, which is the id that events use."""
    return {
        name_and_id[1]: Stored(*name_and_id, plane, entry)
        for plane in space.named("/host:metadata")
        for name, entry in zip(plane.names, plane.metadata, strict=False)
        if (name_and_id := split_name(name))
    }


def choose(
    namesakes: list[Stored], event_id: int, ops: Collection[str], taken: Set[int], stale_ids: bool
) -> Stored | None:
    """Choose which of the programs with the events' name ran. `taken` has the ids of all events.

    A program from the persistent compilation cache is stored under a new id, while its events keep
    the one it had in the process that compiled it, which may now be another program's.
    `stale_ids` says that our capture ran with that cache on.
    """
    if len(namesakes) == 1 and namesakes[0].id == event_id:
        return namesakes[0]
    names = [op.encode() for op in ops]

    def fit(each: Stored) -> tuple[int, bool, bool, bool, int]:
        return (
            sum(name in each.hlo_proto for name in names),
            each.id == event_id or each.id not in taken,
            # A function that was warm before our capture is also stored without scopes, unused.
            stale_ids and each.has_our_scopes,
            each.id == event_id,
            each.id,
        )

    best = max(namesakes, key=fit, default=None)
    return best if best and (best.id == event_id or fit(best)[:2] == (len(names), True)) else None


def split_name(text: str) -> tuple[str, int] | None:
    """Split a text such as `jit_f(12)` into the name and the id."""
    match = _NAME_AND_ID.fullmatch(text)
    return (match[1], signed(int(match[2]))) if match else None


_OPS_TO_COMPARE = 24


class OpenedProgram:
    def __init__(
        self, hlo_proto: bytes, resolver: ScopeResolver, chip: Chip, record: Record, use: StackUse
    ) -> None:
        self.hlo_proto, self.plan = hlo_proto, record.plan
        self.program = read_hlo(hlo_proto)
        self.record = record.programs.get(self.program.tag or "")
        if self.record:
            restore_names(self.program, self.record.arguments, every=bool(self.record.roles))
            if self.record.modules:
                resolver = ScopeResolver({**record.modules, **self.record.modules})
        calls = None if self.record else call_tree(self.program, use)
        self.attributor = OpAttributor(self.program, resolver, chip, self.record, calls)
        self.written = self.record or record.plain_programs.get(function_key(self.program.name))
        self._meanings = Meanings()

    @cached_property
    def peak(self) -> PeakMemory | None:
        pairs = zip(self.record.arguments, self.record.roles, strict=False) if self.record else ()
        labels = [(name, cast(Role, role)) for name, role in pairs]
        peak = peak_memory(self.hlo_proto, self.program, self.attributor, labels)
        if peak and self.plan:
            peak.add(beside_the_program(self.plan, peak))
        return peak

    def describe(self, op: Op, phase: Phase | None = None) -> str:
        """Say in words what `op` computes."""
        phase = phase or self.attributor.owner(op).phase
        with suppress(*DAMAGED):
            return self._meanings.of(self.attributor.kernels[op], phase)
        return op.opcode

    def is_weight(self, op: Op) -> bool:
        """Whether its result is a weight, or a cast, slice or copy of one."""
        return self._roles.get(self.attributor.flow.behind_moves(Value(op)).op) == "weight"

    @cached_property
    def _roles(self) -> dict[Op, Role]:
        return roles(self.program.arguments)

    @cached_property
    def executions(self) -> dict[Op, float]:
        """How often, at most, each op outside fusions runs in one run. Unknown is infinite."""
        bodies: dict[Computation, float] = {self.program.entry: 1}
        counts: dict[Op, float] = {}
        for computation in reversed(self.program.computations):  # Callers come first this way.
            if not (count := bodies.get(computation)):
                continue
            counts |= dict.fromkeys(computation.ops, count)
            for op in computation.ops:
                if op.opcode in CONTROL_FLOW or op.opcode == "async-start":
                    trips = op.attributes.get("trip_count", math.inf) if op.opcode == "while" else 1
                    for body in op.calls:
                        bodies[body] = bodies.get(body, 0) + count * float(max(trips, 1))
        return counts


class Programs:
    """Numbers the programs that events refer to, in order of first mention."""

    def __init__(self, space: Space, record: Record | None, chip: Chip) -> None:
        self._record, self.chip = record or Record(), chip
        self.resolver = ScopeResolver(record.modules if record else None)
        self.names: list[str] = []
        self.damage: dict[int, str] = {}
        self._stale_ids = record is not None and record.persistent_cache
        self._stored = stored_programs(space)
        self._marks_modules = any(plane.has_stat(EAGER_STAT) for plane in space.planes)
        self._namesakes: dict[str, list[Stored]] = defaultdict(list)
        for each in self._stored.values():
            self._namesakes[each.name].append(each)
        self._numbers = Numbering[tuple[int, str]]()
        self._event_ids: set[int] = set()
        self._some_ops: dict[int, set[str]] = defaultdict(set)
        self._found: dict[int, Stored | None] = {}
        self._opened: dict[int, OpenedProgram | None] = {}

    @property
    def any_stored(self) -> bool:
        return bool(self._stored)

    @cached_property
    def stack_use(self) -> StackUse:
        """Which stack frames get rows. If any module has a name, plain functions get none."""
        ran = filter(None, map(self._find, range(len(self.names))))
        return "classes" if self._marks_modules or any(x.has_our_scopes for x in ran) else "all"

    def is_users(self, program_id: int, name: str) -> bool:
        """False for the programs that XLA makes of single ops in order to time them."""
        return program_id in self._stored or name.startswith(("jit_", "pjit_", "pmap_"))

    def number(self, program_id: int, name: str = "", op: str = "") -> int:
        """Return the number of an event's program. Number all events before opening any program."""
        if program_id == ABSENT:
            return NO_PROGRAM
        if not name:
            known = self._stored.get(program_id)
            name = known.name if known else f"program {program_id}"
        number = self._numbers[program_id, name]
        if number == len(self.names):
            self.names.append(untagged(name)[0])
            self._event_ids.add(program_id)
        if op and len(self._some_ops[number]) < _OPS_TO_COMPARE:
            self._some_ops[number].add(op)
        return number

    def stored_id(self, number: int) -> int | None:
        stored = self._find(number)
        return stored.id if stored else None

    def open(self, number: int) -> OpenedProgram | None:
        """The program, or None if the trace does not hold it or it is damaged."""
        if number not in self._opened:
            self._opened[number] = None
            try:
                stored = None if number == NO_PROGRAM else self._find(number)
                if stored and stored.hlo_proto:
                    self._opened[number] = OpenedProgram(
                        stored.hlo_proto, self.resolver, self.chip, self._record, self.stack_use
                    )
            except NnxprofError as error:
                self.damage[number] = str(error)
        return self._opened[number]

    def _find(self, number: int) -> Stored | None:
        if number not in self._found:
            event_id, name = self._numbers.all[number]
            ops = self._some_ops[number]
            by_id = [self._stored[event_id]] if event_id in self._stored else []
            self._found[number] = choose(
                self._namesakes[name] or by_id, event_id, ops, self._event_ids, self._stale_ids
            )
        return self._found[number]
