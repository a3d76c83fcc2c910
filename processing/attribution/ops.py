"""Which modules an instruction's time and work belong to."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from nnxprof.processing.attribution.call_stacks import CallTree
from nnxprof.processing.attribution.collectives import CollectiveEvidence
from nnxprof.processing.attribution.evidence import (
    NO_MODULE,
    NOWHERE,
    Evidence,
    Found,
    Share,
    equally,
    fractions,
    in_one_phase,
    phase_of,
    sum_by_owner,
)
from nnxprof.processing.attribution.frames import is_update
from nnxprof.processing.attribution.fusions import Prices, bytes_by_part, repeats_inside
from nnxprof.processing.attribution.scopes import Owner, ScopeResolver
from nnxprof.processing.attribution.stacking import Stacking, is_stacking
from nnxprof.processing.attribution.weights import WeightEvidence
from nnxprof.processing.base.paths import OPTIMIZER, OUTSIDE, common_ancestor, parent_of
from nnxprof.processing.format.record import ModuleRecord, ProgramRecord
from nnxprof.processing.format.scope_syntax import OpName
from nnxprof.processing.hardware.chips import Chip
from nnxprof.processing.program.cost.attention import mask_of
from nnxprof.processing.program.cost.flops import Cost, cost, own_flops
from nnxprof.processing.program.cost.kernels import Kernels
from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.dataflow import DAMAGED, Dataflow, Value
from nnxprof.processing.program.model import Op, Program
from nnxprof.processing.program.opcodes import (
    COMPLETIONS,
    CONTROL_FLOW,
    FREE,
    MATMUL_HALVES,
    PRODUCTS,
    STARTED,
    is_collective,
    is_combined,
    parts_inside,
    unwrapped,
    wraps,
)


class NameEvidence:
    """Finds an instruction's owners from its own name and its Python stack."""

    def __init__(self, resolver: ScopeResolver, calls: CallTree | None) -> None:
        self._resolver = resolver
        self._calls = calls
        self._by_origin: dict[tuple[str, int], Found | None] = {}
        self._distinct: dict[tuple[tuple[Owner, ...], bool], Found | None] = {}

    def find(self, op: Op) -> Found | None:
        """Return the op's owners. Equal results are the same object, so callers may compare ids."""
        origin = op.op_name, id(op.stack)  # Ops share their stacks, which are slow to hash.
        if origin not in self._by_origin:
            key = owners, is_certain = self._read(op)
            if key not in self._distinct:
                found = equally(owners, Evidence.NAME)
                self._distinct[key] = found and found._replace(is_certain=is_certain)
            self._by_origin[origin] = self._distinct[key]
        return self._by_origin[origin]

    def owners(self, op: Op) -> tuple[Owner, ...]:
        found = self.find(op)
        return tuple(found.weights) if found else ()

    def _read(self, op: Op) -> tuple[tuple[Owner, ...], bool]:
        """Return the owners, and whether they are certain, which they are not from a cut stack."""
        owners = self._resolver.owners(op.op_name)
        if len(owners) != 1:
            return owners, True
        (path, phase, _), stack = owners[0], op.stack
        if phase == "forward" and path != OUTSIDE and not parent_of(path):
            is_optimizer = is_update(stack, in_scope=True)
        else:
            is_optimizer = owners == (NO_MODULE,) and is_update(stack)
        if is_optimizer:
            return (Owner(OPTIMIZER, "optimizer"),), True
        placed = self._calls and path == OUTSIDE and stack and self._calls.place(tuple(stack))
        if not placed:
            return owners, True
        return (Owner(placed.path, "forward" if phase == "other" else phase),), placed.is_certain


_CPU = Chip("cpu")
_NEIGHBOURS_SEARCHED = 64
_LEAST_PRICE = 1e-15  # So that ops with no arithmetic still divide a fusion that has none.
# An op with no name of its own gets that of the call that XLA inlines it from.
_CALL_NAMES = ("/closed_call", "/eval_jaxpr", "/shard_map", "/while")
_REWRITTEN = ("convolution", "dot", "reduce", "reduce-window")
_MAY_BE_MISNAMED = frozenset({*STARTED, *PRODUCTS, *MATMUL_HALVES, *_REWRITTEN, "concatenate"})
# A matmul that XLA folds one of these into may get its name, and so that of another module.
_MOVE_NAMES = ("/convert_element_type", "/reshape", "/squeeze", "/transpose")


class _Opened(NamedTuple):
    """The instructions inside an op."""

    op: Op
    named: dict[Op, Found]  # The instructions whose owners are known.
    nameless: list[Op]


class OpAttributor:
    """Finds the owners of one program's ops."""

    def __init__(
        self,
        program: Program,
        resolver: ScopeResolver,
        chip: Chip = _CPU,
        record: ProgramRecord | None = None,
        calls: CallTree | None = None,
    ) -> None:
        self._program = program
        self.resolver = resolver
        self.calls = calls
        self.flow = Dataflow(program)
        self.kernels = Kernels(program, self.flow, chip)
        self._prices = Prices(self.kernels)
        self._names = NameEvidence(resolver, calls)
        self.weights = WeightEvidence(
            self.flow, record.readers if record else {}, self._names.owners
        )
        self._collectives = CollectiveEvidence(
            self.flow, self.weights, self._names.owners, self._sure_owner
        )
        self._stacking = Stacking(self.flow, self.weights, self._own)
        self._pieces: dict[Op, list[Owner | None]] = {}
        self.weight_by_argument = {x.argument: x for x in (record.weights if record else ())}
        self._last_opened: _Opened | None = None
        self._owners: dict[Op, Owner] = {}
        self._named: dict[Op, Found | None] = {}
        self._by_weight: dict[Op, Found | None] = {}

    @cached_property
    def names(self) -> list[OpName]:
        """The distinct names in the program."""
        texts = dict.fromkeys(op.op_name for op in self._program.walk() if op.opcode not in FREE)
        return [name for text in texts for name in self.resolver.names(text)]

    @cached_property
    def rows(self) -> dict[str, ModuleRecord]:
        """What is known of each module that has an op in the program."""
        rows = self.resolver.rows(self.names)
        if self.calls:
            for op in self._program.walk():
                self._names.owners(op)
            return self.calls.rows | rows
        return rows

    def owner(self, op: Op) -> Owner:
        """The owner that has most of `op`."""
        if op not in self._owners:
            self._owners[op] = _heaviest(self._find(op))
        return self._owners[op]

    def owner_of(self, value: Value) -> Owner:
        """The owner of one array, which for a merged collective need not be that of the op."""
        if value.element and is_combined(value.op):
            owners = self.operand_owners(value.op)
            if owner := value.element[-1] < len(owners) and owners[value.element[-1]]:
                return owner
        return self.owner(value.op)

    def operand_owners(self, collective: Op) -> list[Owner | None]:
        """See `CollectiveEvidence.owners`."""
        if collective not in self._pieces:
            self._pieces[collective] = []
            with suppress(*DAMAGED):
                self._pieces[collective] = self._collectives.owners(collective)
        return self._pieces[collective]

    def shares(self, op: Op, event_name: str = "", *, nested: bool = False) -> tuple[Share, ...]:
        """Divide `op` among its owners. With `nested`, a loop or call includes its body's work."""
        is_loop = nested and op.opcode in CONTROL_FLOW
        whole = cost(op) if is_loop else self.kernels[op].cost
        found = (self._by_parts(op) if is_loop else None) or self._find(op, event_name)
        times = fractions(found.weights)
        guessed: Mapping[Owner, float] = {}
        if is_loop and found.evidence is Evidence.PARTS:
            whole, flops = self._loop_flops(op, whole)
            flops = flops or times
        else:
            flops, guessed = self._flop_fractions(op, found) if whole.flops else (times, times)
        unsure = {owner for owner, part in guessed.items() if whole.flops and part > 0.5}
        if not mask_of(op).is_known:
            guessed = flops
        is_estimate = found.is_estimate
        shares = tuple(
            Share(
                owner,
                found.evidence,
                fraction,
                whole.flops * flops.get(owner, 0.0),
                whole.bytes * fraction,  # Bytes are divided as the time is.
                is_estimate or owner in unsure,
                whole.complete,
                whole.flops * guessed.get(owner, 0.0),
                whole.flops * flops.get(owner, 0.0) * (owner.phase == "recompute"),
            )
            for owner, fraction in times.items()
        )
        return in_one_phase(shares, found)

    def parts_of(self, op: Op, path: str) -> dict[Op, float]:
        """Return the instructions in a module's share of `op`, each with its fraction of it."""
        prices = {
            part: self._prices.of_part(part, op) + _LEAST_PRICE * len(part.shapes)
            for part, found in self._parts(op).items()
            if any(each.path == path for each in found.weights)
        }
        whole = sum(prices.values())
        return {part: price / whole for part, price in prices.items()} if whole else {op: 1.0}

    def _loop_flops(self, loop: Op, whole: Cost) -> tuple[Cost, Mapping[Owner, float]]:
        """Count the FLOPs of a loop that ran as one kernel. Which branches ran is not known."""
        parts, counts = self._parts(loop), repeats_inside(loop)
        flops = sum_by_owner(parts, lambda part: (own_flops(part) or 0) * counts[part].least)
        if any(own_flops(part) and count.least < count.most for part, count in counts.items()):
            whole = whole._replace(flops=round(sum(flops.values())), complete=False)
        return whole, fractions(flops)

    def _find(self, op: Op, event_name: str = "") -> Found:
        return (
            self._by_names(op)
            or self._stacking.of_unnamed_fill(op)
            or self._by_event(event_name)
            or self._by_neighbour(op)
            or self._by_caller(op)
            or _without_evidence(op)
        )

    def _by_names(self, op: Op) -> Found | None:
        if op not in self._named:
            if op.opcode in COMPLETIONS and op.operands and is_collective(op):
                return self._by_names(op.operands[0])
            is_opened = wraps(op) or (op.opcode == "call" and not op.op_name)
            found = self._by_parts(op) if is_opened else None
            self._named[op] = found or self._own_as_a_whole(op)
        return self._named[op]

    def _own_as_a_whole(self, op: Op) -> Found | None:
        """A fusion that only fills an array has no instruction but the broadcast."""
        root = op.calls[0].root if op.opcode == "fusion" and op.calls else op
        named = self._own(op)
        if named and root is not op and root.opcode == "broadcast":
            return self._stacking.owner(root, named) or named
        return named

    def _by_parts(self, op: Op) -> Found | None:
        parts = self._parts(op)
        kinds = list({id(found): found for found in parts.values()}.values())
        if len(kinds) == 1 and kinds[0].evidence in (Evidence.NAME, Evidence.DATAFLOW):
            return Found(kinds[0].weights, Evidence.PARTS, kinds[0].is_certain)
        weights = self._prices.by_owner(op, parts, self._bytes_by_owner(op))
        is_certain = not any(found.is_estimate for found in kinds)
        is_backward = any(is_matmul(x) and parts[x].heaviest.phase == "backward" for x in parts)
        return Found(weights, Evidence.PARTS, is_certain, is_backward) if weights else None

    def _by_event(self, event_name: str) -> Found | None:
        # A GPU event's name is often a mere prefix, so it is believed only if it has a module.
        owners = self.resolver.owners(event_name)
        return equally([owner for owner in owners if owner.path != OUTSIDE], Evidence.EVENT)

    def _by_neighbour(self, op: Op) -> Found | None:
        users = self._program.users
        return (
            self._by_updated_array(op)
            or self._nearest(op, lambda x: users.get(x, ()))
            or self._nearest(op, lambda x: x.operands)
        )

    def _by_updated_array(self, op: Op) -> Found | None:
        """A copy of a cache goes to the line that updates it, whatever else is fused with that."""
        if self.kernels[op].kind == "copy" and len(op.operands) == len(op.shapes) == 1:
            with suppress(*DAMAGED):
                around = [
                    *self.flow.uses(Value(op)).results,
                    self.flow.origin(Value(op.operands[0])),
                ]
                for other, _ in around:
                    is_update = other.opcode == "dynamic-update-slice" and not is_stacking(other)
                    if is_update and other.shapes[0].size == op.shapes[0].size:
                        return equally(self._names.owners(other)[:1], Evidence.NEIGHBOUR)
        return None

    def _by_caller(self, op: Op) -> Found | None:
        while callers := self._program.callers.get(self._program.computation_of[op]):
            op = callers[-1]
            if found := self._by_neighbour(op):
                return found._replace(evidence=Evidence.CALLER)
        return None

    def _parts(self, op: Op) -> dict[Op, Found]:
        return self._opened(op).named

    def _opened(self, op: Op) -> _Opened:
        opened = self._last_opened  # It is asked for several times in a row.
        if not opened or opened.op is not op:
            opened = _Opened(op, {}, [])
            for part in parts_inside(op):
                if found := self._own(part):
                    opened.named[part] = found
                else:
                    opened.nameless.append(part)
            self._last_opened = opened
        return opened

    def _bytes_by_owner(self, op: Op) -> dict[Owner, float]:
        """Empty on CPU, where the price of each part includes its bytes."""
        fusion = unwrapped(op)
        if not self._prices.counts_bytes or fusion.opcode != "fusion" or not fusion.calls:
            return {}
        parts = self._parts(fusion)
        try:
            return sum_by_owner(parts, bytes_by_part(fusion, self.flow, parts).__getitem__)
        except DAMAGED:
            return {}

    def _flop_fractions(
        self, op: Op, found: Found
    ) -> tuple[Mapping[Owner, float], Mapping[Owner, float]]:
        """Return each owner's fraction of the op's FLOPs, and the fraction that is only guessed."""
        times = fractions(found.weights)
        if found.evidence is not Evidence.PARTS:
            return times, times if found.is_estimate else {}
        parts = self._parts(op)
        nameless = sum(own_flops(part) or 0 for part in self._opened(op).nameless)
        if not nameless and not found.is_estimate:
            return times, {}
        named = sum_by_owner(parts, lambda part: own_flops(part) or 0)
        certain = {part: each for part, each in parts.items() if not each.is_estimate}
        sure = sum_by_owner(certain, lambda part: own_flops(part) or 0)
        flops, whole = fractions(named) or times, sum(named.values()) + nameless or 1
        guessed = {owner: max(part - sure[owner] / whole, 0) for owner, part in flops.items()}
        return flops, guessed

    def _own(self, op: Op) -> Found | None:
        """Find one instruction's owners from its name, unless its arrays are better evidence."""
        named = self._names.find(op)
        if named and is_stacking(op):
            return self._stacking.owner(op, named) or named
        if op.opcode not in _MAY_BE_MISNAMED:
            return named
        if op.opcode in STARTED:
            return self._by_dataflow(op) or named
        if op.opcode == "concatenate":
            return self._by_joined_weights(op, named) or named
        has_own_name = bool(named) and not op.op_name.endswith(_CALL_NAMES)
        if op.opcode in PRODUCTS or (op.opcode in MATMUL_HALVES and not has_own_name):
            if op not in self._by_weight:
                self._by_weight[op] = None
                with suppress(*DAMAGED):
                    self._by_weight[op] = self._from_weights(op, self._names.owners(op))
            if found := self._by_weight[op]:
                return found
        # XLA leaves some ops nameless, such as attention's matmuls at batch 1. Neighbours decide.
        return None if op.opcode in _REWRITTEN and not has_own_name else named

    def _sure_owner(self, op: Op) -> Owner | None:
        found = self._own(op)
        return found.heaviest if found else None

    def _by_dataflow(self, collective: Op) -> Found | None:
        sizes: dict[Owner, float] = defaultdict(float)
        for owner, operand in zip(
            self.operand_owners(collective), collective.operands, strict=False
        ):
            if owner:
                sizes[owner] += sum(shape.bytes for shape in operand.shapes) or 1
        return Found(sizes, Evidence.DATAFLOW) if sizes else None

    def _by_joined_weights(self, concatenate: Op, named: Found | None) -> Found | None:
        """To merge matmuls, XLA joins their weights under the name of their shared input."""
        with suppress(*DAMAGED):
            if named and (sizes := self.weights.of_joined(concatenate)):
                phase = "forward" if named.heaviest.phase == "other" else named.heaviest.phase
                return Found({Owner(path, phase): x for path, x in sizes.items()}, Evidence.WEIGHT)
        return None

    def _from_weights(self, op: Op, named: tuple[Owner, ...]) -> Found | None:
        if not named or op.op_name.endswith(_CALL_NAMES):
            owner = self.weights.of_unnamed(op)
            return equally([owner], Evidence.WEIGHT) if owner else self._between_neighbours(op)
        if op.opcode in ("convolution", "dot") and op.op_name.endswith(_MOVE_NAMES):
            module = self.weights.module_read_by(op)
            if module and module != named[0].path:
                return equally([Owner(module, named[0].phase)], Evidence.WEIGHT)
        sizes = self.weights.of_merged(op) if is_matmul(op) else None
        if sizes is None:
            return None
        if not sizes:
            return Found(dict.fromkeys(named, 1.0), Evidence.NAME, is_certain=False)
        return Found({Owner(path, named[0].phase): x for path, x in sizes.items()}, Evidence.WEIGHT)

    def _between_neighbours(self, op: Op) -> Found | None:
        """Give a matmul with no name or weight, like attention's, to its neighbours' ancestor."""
        if op.opcode not in ("convolution", "dot"):
            return None
        users = self._program.users
        after = self._nearest(op, lambda x: users.get(x, ()))
        before = self._nearest(op, lambda x: x.operands)
        if not after or not before:
            return None
        path = common_ancestor([after.heaviest.path, before.heaviest.path])
        return equally([Owner(path, after.heaviest.phase)] if path else [], Evidence.NEIGHBOUR)

    def _nearest(self, start: Op, neighbours: Callable[[Op], Sequence[Op]]) -> Found | None:
        queue, seen = deque([start]), {start}
        while queue:
            op = queue.popleft()
            found = self._by_names(op)
            if found and not (
                found.heaviest == NO_MODULE
                and op.op_name.endswith(_CALL_NAMES)
                and op.opcode not in CONTROL_FLOW
            ):
                return equally([_heaviest(found)], Evidence.NEIGHBOUR)
            new = [x for x in neighbours(op)[: _NEIGHBOURS_SEARCHED - len(seen)] if x not in seen]
            # A tuple bundles unrelated values, so the search goes on only to a loop that takes it.
            if op.opcode == "tuple" and op is not start:
                new = [x for x in new if x.opcode in CONTROL_FLOW and op in x.operands]
            seen.update(new)
            queue.extend(new)
        return None


def _heaviest(found: Found) -> Owner:
    owner = found.heaviest
    return owner if len(found.weights) == 1 else owner._replace(phase=phase_of(found))


def _without_evidence(op: Op) -> Found:
    # XLA copies an argument that is returned unchanged, as `nnx.jit` returns weights.
    is_returned = op.opcode == "copy" and [x.opcode for x in op.operands] == ["parameter"]
    return Found({NO_MODULE if is_returned else NOWHERE: 1.0}, Evidence.NONE)
