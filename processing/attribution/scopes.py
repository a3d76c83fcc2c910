"""From the scopes in an op's name to its owner: the row and the phase that it counts towards."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import (
    OPTIMIZER,
    OUTSIDE,
    Phase,
    child_of,
    name_of,
    parent_of,
    parts_of,
    path_part,
)
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.format.scope_syntax import ANY, OpName, Scope, parse, root_key

_NUMBERED = re.compile(r"\w+ \(\d+\)")


class Owner(NamedTuple):
    """The row and phase that an op belongs to."""

    path: str
    phase: Phase
    method: str | None = None  # Of the innermost module. None is `__call__`.


class _Level(NamedTuple):
    """One scope on the way from the root to an op."""

    scope: Scope
    path: str  # Of its row.
    key: str  # The innermost module's key in the record: its path without named scopes.


class ScopeResolver:
    """Reads op names, given what the capture recorded about the modules."""

    def __init__(self, modules: Mapping[str, ModuleRecord] | None = None) -> None:
        self._recorded = modules or {}
        self._owners: dict[str | tuple[OpName, ...], tuple[Owner, ...]] = {}
        self._known_levels: dict[tuple[Scope, ...], list[_Level]] = {}

    def owners(self, op_name: str) -> tuple[Owner, ...]:
        """The op's owner: several if XLA merged ops, none if the name tells nothing."""
        if op_name not in self._owners:
            if (names := parse(op_name)) not in self._owners:
                self._owners[names] = tuple(dict.fromkeys(map(self.owner, self.names(op_name))))
            self._owners[op_name] = self._owners[names]
        return self._owners[op_name]

    def names(self, op_name: str) -> list[OpName]:
        """The names in `op_name` that can be followed from a root."""
        return [name for name in parse(op_name) if not self._lacks_root(name)]

    def owner(self, name: OpName) -> Owner:
        if name.optimizer:
            return Owner(OPTIMIZER, "optimizer")
        if not (levels := self._levels(name.scopes)):
            return Owner(OUTSIDE, _phase(name, "forward" if name.differentiated else "other"))
        return Owner(levels[-1].path, _phase(name, "forward"), levels[-1].scope.method)

    def methods(self, op_name: str) -> set[tuple[str, str]]:
        """The path and method of each module that was running when the op was made."""
        owners = [
            self.owner(name._replace(scopes=name.scopes[:end]))
            for name in self.names(op_name)[:1]
            for end in range(len(name.scopes) + 1)
        ]
        return {(owner.path, owner.method or "__call__") for owner in owners}

    def rows(self, names: Iterable[OpName]) -> dict[str, ModuleRecord]:
        """What is known of each row that `names` pass through, parents first."""
        rows: dict[str, ModuleRecord] = {}
        seen: set[tuple[str, str]] = set()
        stacks = list(map(self._levels, dict.fromkeys(x.scopes for x in names if not x.optimizer)))
        # A named scope has its parent's key, or that of a module with its name, as Linen's would.
        with_class = {x.key for levels in stacks for x in levels if x.scope.class_name}
        for levels in stacks:
            parent_key = ""
            for level in levels:
                if (level.path, level.key) not in seen:
                    seen.add((level.path, level.key))
                    record = ModuleRecord(class_name=level.scope.class_name)
                    if level.scope.class_name or (
                        level.key != parent_key and level.key not in with_class
                    ):
                        record = self._recorded.get(level.key, record)
                    rows[level.path] = _merged(rows.get(level.path, record), record)
                parent_key = level.key
        return rows

    def record_at(self, path: str) -> ModuleRecord | None:
        """Find the record of a row that no op names. Paths have named scopes, and keys do not."""
        key, record = "", None
        for part in parts_of(path):
            if record := self._recorded.get(child_of(key, part)):
                key = child_of(key, part)
        return record

    def _lacks_root(self, name: OpName) -> bool:
        """JAX drops the scopes around a scan from the ops that it hoists out of the loop."""
        if name.optimizer or not name.scopes:
            return False
        if ours := [scope for scope in name.scopes if scope.class_name]:
            return not ours[0].root
        return not name.differentiated and name.scopes[0].name in self._linen_children

    @cached_property
    def _linen_children(self) -> set[str]:
        """The names in the record that only a module with a parent has."""
        roots = {path for path in self._recorded if not parent_of(path)}
        return {name_of(path) for path in self._recorded} - roots

    def _levels(self, scopes: tuple[Scope, ...]) -> list[_Level]:
        if scopes not in self._known_levels:
            known = self._known_levels.get(scopes[:-1])  # Siblings have all but the last in common.
            levels = self._known_levels[scopes] = list(known or ())
            for scope in scopes if known is None else scopes[-1:]:
                self._enter(levels, scope)
        return self._known_levels[scopes]

    def _enter(self, levels: list[_Level], scope: Scope) -> None:
        if scope.root:
            # A call to a module outside the caller's subtree starts again from the root.
            names = [level.scope.name if level.scope.root else None for level in levels]
            if scope.name in names:
                del levels[names.index(scope.name) :]
        parent = levels[-1] if levels else None
        if scope.class_name is None and "." in scope.name:
            # Linen writes a method as `name.method`, for a child or for the module itself.
            name, _, method = scope.name.rpartition(".")
            if parent and parent.scope.name == name:
                levels[-1] = parent._replace(scope=parent.scope._replace(method=method))
                return
            if self._key(parent, Scope(name)) and not self._key(parent, scope):
                scope = Scope(name, method=method)
        # A function lifted over a Linen module has its scope, and a call inside it has it again.
        lifted = parent and parent.scope.method and parent.scope.name == scope.name
        if parent and lifted and not self._key(parent, scope):
            levels[-1] = parent._replace(scope=parent.scope._replace(method=scope.method))
            return
        path = child_of(parent.path if parent else "", path_part(scope.name))
        key = self._key(parent, scope) or (parent.key if parent else "")
        if scope.class_name and key not in self._recorded:
            # A named scope above may have been taken for the module whose name it has.
            owner = next((x for x in reversed(levels) if x.scope.class_name), None)
            if (own := self._key(owner, scope)) and own in self._recorded:
                key = own
        levels.append(_Level(scope, path, key))

    def _key(self, parent: _Level | None, scope: Scope) -> str | None:
        """The record's key for `scope`, or None if it is not known to be a module."""
        if scope.root:
            return root_key(scope.name, scope.variant)
        key = child_of(parent.key if parent else "", path_part(scope.name))
        return key if scope.class_name or key in self._recorded else None


def merged_rows(each: Iterable[Mapping[str, ModuleRecord]]) -> dict[str, ModuleRecord]:
    """Merge the rows of several programs. Where their records differ, the earlier one wins."""
    rows: dict[str, ModuleRecord] = {}
    for path, record in (item for records in each for item in records.items()):
        rows[path] = _merged(rows.get(path, record), record)
    return rows


def _merged(first: ModuleRecord, second: ModuleRecord) -> ModuleRecord:
    """One row's record from those of two programs, such as a train and an eval step."""
    record = second if first.calls is None and first.inputs is None else first
    if None not in (first.params, second.params) and first.params != second.params:
        return record.replace(params=None)
    return record


def unknown_name_notices(paths: Iterable[str]) -> list[Notice]:
    """Return a warning, with its cure, for each kind of row that lacks its proper name."""
    parts = {path: name_of(path) for path in paths}
    notices = []
    if vague := [path for path, part in parts.items() if ANY in part.split(".")]:
        message = (
            f"{vague[0]} stands for several equal modules. They are passed to one function that is "
            "compiled on its own, so they share its executable. Put the whole step under jit to "
            "see them apart."
        )
        notices.append(Notice("ambiguous-module", message))
    if later := [path for path, part in parts.items() if _NUMBERED.fullmatch(part)]:
        message = (
            f"{later[0]} is a further model of the same class. They are numbered in the order of "
            "their first calls. To name them in a capture, give `trace` or `scopes` "
            'models={"teacher": a, "student": b}.'
        )
        notices.append(Notice("unnamed-instances", message))
    return notices


def _phase(name: OpName, otherwise: Phase) -> Phase:
    if name.rematerialised:
        return "recompute"
    return "backward" if name.transposed else otherwise
