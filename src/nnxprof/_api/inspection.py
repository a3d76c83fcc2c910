"""`nnxprof.inspect`: what each module computes, without running anything."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from nnxprof._api.programs import Graph, MemoryReport, build_graph
from nnxprof.capture.inspection.counts import Counts
from nnxprof.capture.inspection.targets import Method, as_target
from nnxprof.capture.inspection.tracing import Traced, trace_target
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import ScopeResolver
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.paths import ByPath, known_path, parent_of
from nnxprof.processing.by_module.flops import WHOLE
from nnxprof.processing.by_module.listing import list_module
from nnxprof.processing.by_module.memory.peak import peak_memory
from nnxprof.processing.by_module.memory.summary import summarise_memory
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.hardware.chips import Chip
from nnxprof.processing.program.model import Program
from nnxprof.report.terminal.inspection import InspectedRow, inspection_text
from nnxprof.report.terminal.ir import FileNames, ir_text

Level = Literal["jaxpr", "stablehlo", "hlo"]
_LEVELS: tuple[Level, ...] = ("jaxpr", "stablehlo", "hlo")


def inspect(
    model: Any, /, *args: Any, method: Method = None, variables: Any = None, **kwargs: Any
) -> "Inspection":
    """Traces one call of a model, and counts what each of its modules computes.

        info = nnxprof.inspect(model, jax.ShapeDtypeStruct((8, 784), jnp.float32))
        print(info)
        info.modules["MLP/hidden"].flops

    `model` is an NNX module, a Linen module or any function, and the other arguments are its own.
    Arrays and weights may be abstract. Nothing runs, and no state changes.

    Args:
        method: The module's method to call, or its name, if that is not `__call__`.
        variables: A Linen module's variables. By default they are initialised, as shapes only.
    """
    return Inspection(trace_target(as_target(model, args, kwargs, method, variables)))


class ModuleInfo:
    """One module of an inspection, with its children. FLOPs cover all of its calls."""

    def __init__(self, path: str, counts: Counts) -> None:
        record = counts.rows[path]
        self._counts = counts
        self.path = path
        self.class_name = record.class_name
        self.params = record.params
        self.inputs = record.inputs
        self.outputs = record.outputs
        self.source = record.source
        self.calls = record.calls
        self.flops = counts.forward.flops[path]
        # If this is false, `flops` is only a lower bound, and `Inspection.warnings` says why.
        self.complete = path not in counts.forward.incomplete

    @property
    def vjp_flops(self) -> int | None:
        """The FLOPs of forward plus backward, for parameters and inputs, without recomputation."""
        return self._counts.vjp_flops(self.path)

    @property
    def recompute_flops(self) -> int | None:
        """The FLOPs that rematerialisation repeats in the backward pass."""
        return self._counts.recompute_flops(self.path)

    def __repr__(self) -> str:
        return f"<ModuleInfo {self.path!r}: params={self.params}, flops={self.flops}>"


class Inspection:
    """What `inspect` found. Printed, it is a table of the modules."""

    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        self._counts = Counts(traced)
        self._resolver = ScopeResolver(traced.modules)
        self._attributors: dict[Program, OpAttributor] = {}
        self.modules: Mapping[str, ModuleInfo] = ByPath(
            {path: ModuleInfo(path, self._counts) for path in self._counts.rows}
        )
        self.flops = self._counts.forward.flops[WHOLE]

    @property
    def vjp_flops(self) -> int | None:
        """The call's forward plus backward FLOPs. None if it has a backward pass or allows none."""
        return self._counts.vjp_flops(WHOLE)

    @property
    def warnings(self) -> tuple[Notice, ...]:
        """What could not be counted, each with a `code` and a `message`."""
        return self._counts.warnings()

    def ir(
        self, path: str | None = None, level: Level = "jaxpr", *, method: str | None = None
    ) -> str:
        """The IR of one module and its children, or of one of its methods.

        With no path it is the whole program, as JAX prints it. "hlo" compiles the program for the
        default backend. A module's part is for reading, and does not parse on its own.
        """
        _check_level(level)
        if path is None:
            if method is not None:
                raise NnxprofError(f"Give the path of the module whose method {method!r} is.")
            return self._traced.text(level)
        path = known_path(path, self.modules)
        if method is not None and method not in (called := self._methods.get(path, [])):
            raise NnxprofError(
                f"{path} made no op in a method {method!r}. "
                + (f"Choose from {', '.join(called)}." if called else "Leave method= out.")
            )
        program: Program = getattr(self._traced, level)
        lines = list_module(program, self._attributor(program), path, method=method)
        comment = "#" if level == "jaxpr" else "//"
        return ir_text(lines, comment) or f"{comment} {path} has no ops in the {level}."

    def dump(self, folder: str | os.PathLike[str], level: Level | None = None) -> None:
        """Writes the IR of every module and method into a tree of folders, at one level or all.

        A method other than `__call__` gets a file of its own, such as `embed.attend.jaxpr`. In a
        name, `_` replaces what a file system would refuse.
        """
        if level is not None:
            _check_level(level)
        names = FileNames()
        parts: list[tuple[str | None, str | None]] = [(None, None)]
        for path in self.modules:
            parts.append((path, None))
            if (called := self._methods.get(path, [])) != ["__call__"]:
                parts += [(path, method) for method in called]
        try:
            for each in [level] if level else _LEVELS:
                for module, method in parts:
                    file = Path(folder).expanduser() / names.file(module, method, each)
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_text(self.ir(module, each, method=method) + "\n", encoding="utf-8")
        except OSError as error:
            raise NnxprofError(
                f"Cannot write the IR to {folder}: {error.strerror}. Choose another folder."
            ) from error

    def graph(self, depth: int | None = None, *, ops: str | None = None) -> Graph:
        """The dataflow of the forward pass between modules, `depth` levels below the root.

        By default it goes to the innermost modules. With `ops`, the path of a module, it is the
        dataflow between that module's ops.
        """
        program = self._traced.jaxpr
        path = None if ops is None else known_path(ops, self.modules)
        return build_graph(program, self._attributor(program), depth, path)

    def memory(self) -> MemoryReport:
        """Which modules hold memory at the peak. It compiles the call, and allocates nothing."""
        traced = self._traced
        buffers = traced.compiled.hlo_proto
        attributor = self._attributor(traced.hlo)
        memory = summarise_memory(
            traced.name, peak_memory(buffers, traced.hlo, attributor, traced.arguments)
        )
        return MemoryReport(
            replace(memory, planned_for=traced.compiled.backend.upper(), is_default_backend=True)
        )

    def _attributor(self, program: Program) -> OpAttributor:
        if program not in self._attributors:
            traced = self._traced
            details = (
                (Chip(traced.compiled.backend), traced.described) if program.is_compiled else ()
            )
            self._attributors[program] = OpAttributor(program, self._resolver, *details)
        return self._attributors[program]

    @cached_property
    def _methods(self) -> dict[str, list[str]]:
        """For each module, the methods that made an op."""
        names = {op.op_name for op in self._traced.jaxpr.walk()}
        found: dict[str, list[str]] = {}
        for path, method in sorted({pair for x in names for pair in self._resolver.methods(x)}):
            found.setdefault(path, []).append(method)
        return found

    def __repr__(self) -> str:
        counts = self._counts
        incomplete = (counts.vjp or counts.forward).incomplete
        rows = [
            InspectedRow(
                path,
                counts.rows[path],
                module.flops,
                module.vjp_flops,
                module.recompute_flops,
                module.complete,
                path not in incomplete,
            )
            for path, module in self.modules.items()
        ]
        if sum(not parent_of(row.path) for row in rows) != 1:
            whole = (self.flops, self.vjp_flops, counts.recompute_flops(WHOLE))
            complete = (WHOLE not in counts.forward.incomplete, WHOLE not in incomplete)
            rows.append(InspectedRow("Total", ModuleRecord(), *whole, *complete))
        return inspection_text(rows, self.warnings)


def _check_level(level: str) -> None:
    if level not in _LEVELS:
        raise NnxprofError(f'There is no level {level!r}. Choose "jaxpr", "stablehlo" or "hlo".')
