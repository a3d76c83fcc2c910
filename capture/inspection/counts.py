"""The rows of an inspection, and their FLOPs. The backward pass is traced only when asked for."""

from functools import cached_property

from nnxprof.capture import first_line
from nnxprof.capture.inspection.tracing import Traced
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import ScopeResolver
from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import SPECIAL_ROWS, child_of, lineage, name_of, parent_of
from nnxprof.processing.base.speed import without_cycle_collection
from nnxprof.processing.base.text import listed
from nnxprof.processing.by_module.flops import Tally, tally
from nnxprof.processing.format.record import ModuleRecord


class Counts:
    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        attributor = OpAttributor(traced.jaxpr, ScopeResolver(traced.modules))
        self.forward = tally(traced.jaxpr, attributor)
        self.rows = self._rows(attributor.rows)
        # A model may take a gradient of its own, as a force field does, and still be trained.
        self._is_train_step = self.forward.has_backward and not traced.is_model
        self._problems: list[Notice] = []

    def _rows(self, named: dict[str, ModuleRecord]) -> dict[str, ModuleRecord]:
        """The rows, parents first and by first op. A module with no op follows its siblings."""
        rows = {path: named.get(path, ModuleRecord()) for path in self.forward.paths if path}
        # Under a named scope a module's row has a longer path than its record.
        placed = set(map(id, rows.values()))
        moved = {id(record): path for path, record in rows.items()}
        for key, record in sorted(self._traced.modules.items()):
            if id(record) not in placed:
                parent = parent_of(key)
                parent_row = moved.get(id(self._traced.modules.get(parent)), parent)
                path = child_of(parent_row, name_of(key))
                rows.setdefault(path, record)
                moved[id(record)] = path
        position = {path: number for number, path in enumerate(rows)}

        def tree_order(path: str) -> tuple[bool, list[int]]:
            return path in SPECIAL_ROWS, [position.get(each, -1) for each in lineage(path)]

        return {path: rows[path] for path in sorted(rows, key=tree_order)}

    @cached_property
    @without_cycle_collection()
    def vjp(self) -> Tally | None:
        """The VJP's FLOPs. None if the function has its own backward pass, or JAX makes none."""
        if self._is_train_step:
            return None
        try:
            program = self._traced.vjp()
        except Exception as error:  # A custom rule is the user's code, and may raise anything.
            reason = first_line(error)
            message = f"VJP FLOPs are unknown, as JAX cannot differentiate this: {reason}."
            self._problems.append(Notice("not-differentiable", message))
            return None
        return tally(program, OpAttributor(program, ScopeResolver(self._traced.modules)))

    def vjp_flops(self, path: str) -> int | None:
        return None if self.vjp is None else self.vjp.flops[path]

    def recompute_flops(self, path: str) -> int | None:
        counted = self.forward if self._is_train_step else self.vjp
        return None if counted is None else counted.recomputed[path]

    def warnings(self) -> tuple[Notice, ...]:
        gaps = self.forward.gaps | (self.vjp.gaps if self.vjp else {})
        places: dict[str, list[str]] = {}
        for path, reason in gaps:
            places.setdefault(reason, []).append(path)
        notices = [
            Notice(
                "incomplete-flops",
                f"FLOPs are only a lower bound, because of {reason} in {listed(paths, 1)}.",
            )
            for reason, paths in places.items()
        ]
        return (*self._traced.warnings, *notices, *self._problems)
