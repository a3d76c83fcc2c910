"""The owners that one instruction's own name and Python stack tell."""

from nnxprof.processing.attribution.call_stacks import CallTree
from nnxprof.processing.attribution.evidence import NO_MODULE, Evidence, Found, equally
from nnxprof.processing.attribution.frames import is_update
from nnxprof.processing.attribution.scopes import Owner, ScopeResolver
from nnxprof.processing.base.paths import OPTIMIZER, OUTSIDE, parent_of
from nnxprof.processing.program.model import Op


class NameEvidence:
    def __init__(self, resolver: ScopeResolver, calls: CallTree | None) -> None:
        self._resolver = resolver
        self._calls = calls
        self._by_origin: dict[tuple[str, int], Found | None] = {}
        self._distinct: dict[tuple[tuple[Owner, ...], bool], Found | None] = {}

    def find(self, op: Op) -> Found | None:
        """Equal results are one object."""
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
        """The owners, and whether they are certain. Those from a part of a stack are not."""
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
