"""Which modules an instruction's time and work belong to."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cached_property, lru_cache
from typing import NamedTuple

from nnxprof.processing.attribution.scopes import Owner, ScopeResolver
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.format.scope_syntax import OpName
from nnxprof.processing.paths import OPTIMIZER, OUTSIDE, UNATTRIBUTED
from nnxprof.processing.program.cost.flops import cost, own_flops
from nnxprof.processing.program.model import Frame, Op, Program
from nnxprof.processing.program.opcodes import CONTROL_FLOW

NOWHERE = Owner(UNATTRIBUTED, "other")

_NO_MODULE = Owner(OUTSIDE, "other")
_OPTIMIZER_FILE = re.compile(r"(^|[/\\])(optax[/\\]|training[/\\](train_state|optimizer)\.py$)")
_LOSS_FILE = re.compile(r"(^|[/\\])optax[/\\]losses[/\\]")
_FREE = frozenset(
    {"bitcast", "broadcast", "constant", "get-tuple-element", "parameter", "reshape", "tuple"}
)
# A rough price list for splitting a fusion, in elementwise operations.
_MATMUL_FLOP = 1 / 24
_MOVED_ELEMENT = 1 / 2
_NEIGHBOURS_SEARCHED = 64


class Evidence(Enum):
    """What tells an op's owner, best first."""

    PARTS = "the names of the instructions inside it"
    NAME = "its own name"
    LAUNCH = "the un-jitted module that launched it"
    EVENT = "the name on its event"
    NEIGHBOUR = "the nearest named op that it feeds, or else that feeds it"
    CALLER = "the loop or call around it"
    NONE = "nothing"


class Share(NamedTuple):
    """One owner's part of an op. `flops` and `bytes` are for one execution."""

    owner: Owner
    evidence: Evidence
    fraction: float = 1.0
    flops: float = 0
    bytes: float = 0
    estimated: bool = False  # Split by cost or inferred, rather than read from a name.
    complete: bool = True  # Whether `flops` is all of them.


class _Found(NamedTuple):
    weights: Mapping[Owner, float]
    evidence: Evidence

    @property
    def heaviest(self) -> Owner:
        return max(self.weights, key=self.weights.__getitem__)

    @property
    def is_estimate(self) -> bool:
        if self.evidence in (Evidence.PARTS, Evidence.NAME):
            return len(self.weights) > 1
        return len(self.weights) > 1 or self.heaviest not in (NOWHERE, _NO_MODULE)


class OpAttributor:
    """Finds the owners of one program's ops."""

    def __init__(self, program: Program, resolver: ScopeResolver) -> None:
        self._program = program
        self.resolver = resolver
        self._named: dict[Op, _Found | None] = {}

    @cached_property
    def names(self) -> list[OpName]:
        """The distinct names in the program."""
        texts = dict.fromkeys(op.op_name for op in self._program.walk() if op.opcode not in _FREE)
        return [name for text in texts for name in self.resolver.names(text)]

    @cached_property
    def rows(self) -> dict[str, ModuleRecord]:
        """What is known of each module that has an op in the program."""
        return self.resolver.rows(self.names)

    def owner(self, op: Op) -> Owner:
        """The owner that has most of `op`."""
        return self._find(op).heaviest

    def shares(self, op: Op, event_name: str = "", *, nested: bool = False) -> tuple[Share, ...]:
        """How `op` divides. With `nested`, a loop or call has the work of its body too."""
        whole = cost(op, nested=nested)
        found = self._by_parts(op) if nested and op.opcode in CONTROL_FLOW else None
        found = found or self._find(op, event_name)
        times = work = _fractions(found.weights)
        if len(times) > 1:
            work = _fractions(self._weigh_parts(op, _flops)) or times
        return tuple(
            Share(
                owner,
                found.evidence,
                fraction,
                whole.flops * work.get(owner, 0.0),
                whole.bytes * fraction,
                found.is_estimate,
                whole.complete,
            )
            for owner, fraction in times.items()
        )

    def _find(self, op: Op, event_name: str = "") -> _Found:
        return (
            self._by_names(op)
            or self._by_event(event_name)
            or self._by_neighbour(op)
            or self._by_caller(op)
            or _without_evidence(op)
        )

    def _by_names(self, op: Op) -> _Found | None:
        if op not in self._named:
            wraps = _wraps(op) or (op.opcode == "call" and not op.op_name)
            found = self._by_parts(op) if wraps else None
            self._named[op] = found or _equally(self._own(op), Evidence.NAME)
        return self._named[op]

    def _by_parts(self, op: Op) -> _Found | None:
        weights = self._weigh_parts(op, _price)
        return _Found(weights, Evidence.PARTS) if weights else None

    def _by_event(self, event_name: str) -> _Found | None:
        # A GPU event's name is often a mere prefix, so it is believed only if it has a module.
        owners = self.resolver.owners(event_name)
        return _equally([owner for owner in owners if owner.path != OUTSIDE], Evidence.EVENT)

    def _by_neighbour(self, op: Op) -> _Found | None:
        users = self._program.users
        return self._nearest(op, lambda x: users.get(x, ())) or self._nearest(
            op, lambda x: x.operands
        )

    def _by_caller(self, op: Op) -> _Found | None:
        while callers := self._program.callers.get(self._program.computation_of[op]):
            op = callers[-1]
            if found := self._by_neighbour(op):
                return found._replace(evidence=Evidence.CALLER)
        return None

    def _weigh_parts(self, op: Op, weigh: Callable[[Op], float]) -> dict[Owner, float]:
        """The weight of each owner among the instructions inside `op`."""
        own = self._own
        named = [(part, owners) for part in _inside(op) if part.op_name and (owners := own(part))]
        if len({owners for _, owners in named}) == 1:
            return dict.fromkeys(named[0][1], 1.0)
        weights: dict[Owner, float] = defaultdict(float)
        for part, owners in named:
            if weight := weigh(part):
                for owner in owners:
                    weights[owner] += weight / len(owners)
        return weights

    def _own(self, op: Op) -> tuple[Owner, ...]:
        owners = self.resolver.owners(op.op_name)
        if owners == (_NO_MODULE,) and _is_update(op.stack):
            return (Owner(OPTIMIZER, "optimizer"),)
        return owners

    def _nearest(self, start: Op, neighbours: Callable[[Op], Sequence[Op]]) -> _Found | None:
        queue, seen = deque([start]), {start}
        while queue:
            op = queue.popleft()
            if found := self._by_names(op):
                return _equally([found.heaviest], Evidence.NEIGHBOUR)
            new = [x for x in neighbours(op)[: _NEIGHBOURS_SEARCHED - len(seen)] if x not in seen]
            # A tuple bundles unrelated values, so the search goes on only to a loop that takes it.
            if op.opcode == "tuple" and op is not start:
                new = [x for x in new if x.opcode in CONTROL_FLOW and op in x.operands]
            seen.update(new)
            queue.extend(new)
        return None


def _equally(owners: Sequence[Owner], evidence: Evidence) -> _Found | None:
    return _Found(dict.fromkeys(owners, 1.0), evidence) if owners else None


def _without_evidence(op: Op) -> _Found:
    # XLA copies an argument that is returned unchanged, as `nnx.jit` returns weights.
    is_returned = op.opcode == "copy" and [x.opcode for x in op.operands] == ["parameter"]
    return _Found({_NO_MODULE if is_returned else NOWHERE: 1.0}, Evidence.NONE)


def _wraps(op: Op) -> bool:
    return op.opcode == "fusion" or op.opcode.startswith("async-")


def _inside(op: Op) -> Iterator[Op]:
    """The instructions that do the work of a fusion, loop or call."""
    bodies, seen = list(op.calls), set(op.calls)
    while bodies:
        for part in bodies.pop().ops:
            if part.opcode in _FREE:
                continue
            if part.calls and (_wraps(part) or part.opcode in CONTROL_FLOW):
                bodies.extend(body for body in part.calls if body not in seen)
                seen.update(part.calls)
            else:
                yield part


def _flops(op: Op) -> float:
    return own_flops(op) or 0


def _price(op: Op) -> float:
    flops = _flops(op)
    if op.opcode in ("dot", "convolution"):
        elements = sum(shape.size for each in (op, *op.operands) for shape in each.shapes)
        return flops * _MATMUL_FLOP + elements * _MOVED_ELEMENT
    # An update in place moves only its second operand.
    moved = op.operands[1] if op.opcode == "dynamic-update-slice" and op.operands[1:] else op
    return flops or _MOVED_ELEMENT * sum(shape.size for shape in moved.shapes)


@lru_cache(maxsize=1 << 12)
def _is_update(stack: tuple[Frame, ...]) -> bool:
    files = [frame.file for frame in stack]
    return any(map(_OPTIMIZER_FILE.search, files)) and not any(map(_LOSS_FILE.search, files))


def _fractions(weights: Mapping[Owner, float]) -> dict[Owner, float]:
    whole = sum(weights.values())
    return {owner: weight / whole for owner, weight in weights.items()}
