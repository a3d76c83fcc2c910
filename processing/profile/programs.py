"""Which program is meant when the user names none, and what was compiled during the capture."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.paths import PHASES, is_special
from nnxprof.processing.base.tables import Floats, Ints, total
from nnxprof.processing.format.record import CompilationRecord
from nnxprof.processing.profile.model import NO_PROGRAM, Host, Profile, ProgramRow
from nnxprof.processing.profile.selected import Selected, once, selected_host
from nnxprof.processing.profile.tree import in_subtree

_MOST_APART = 4
_LEAST_APART = 0.01  # A fraction of the modules' time.


def heaviest(programs: Ints, ms: Floats) -> int:
    """Among `programs`, the one whose `ms` sum to most, or NO_PROGRAM."""
    named = programs != NO_PROGRAM
    # A program that took no measurable time still beats one that did not run.
    return int(total(programs[named], ms[named] + 1e-12, 0).argmax()) if named.any() else NO_PROGRAM


@once
def main_program(selected: Selected) -> int:
    """The selected program that took most time, or NO_PROGRAM."""
    return heaviest(selected.runs.program, selected.runs.busy_ms)


def namesakes(profile: Profile, program: int) -> list[int]:
    """The programs that were compiled from the same function, itself included."""
    if program == NO_PROGRAM:
        return [program]
    function = profile.programs[program].function
    return [number for number, row in enumerate(profile.programs) if row.function == function]


def programs_apart(selected: Selected) -> list[int]:
    """The programs, heaviest first, that each run the model's forward pass, if there are a few.

    Examples are prefill and decode, or training and evaluation. A mean step of both means nothing.
    """
    profile, selection = selected.profile, selected.selection
    if selection.program is not None or selection.step is not None or len(profile.programs) < 2:
        return []
    times = selected.where(phase=None).times
    is_module = np.array([not is_special(row.path) for row in profile.modules], bool)
    times = times.take(is_module[times.module] & (times.program != NO_PROGRAM))
    forward = times.take((times.phase == PHASES.index("forward")) & (times.flops > 0))
    ms = total(times.program, times.ms, len(profile.programs))
    modules = {
        number: set(forward.module[forward.program == number].tolist())
        for number in np.argsort(-ms)[: _MOST_APART + 1].tolist()
        if ms[number] > _LEAST_APART * ms.sum()
    }
    main = next(iter(modules.values()), set())
    alike = [number for number, own in modules.items() if len(own & main) > len(own | main) / 2]
    is_eager = any(host.is_eager for host in profile.hosts)
    return alike if 1 < len(alike) == len(modules) <= _MOST_APART and not is_eager else []


def model_program(selected: Selected, path: str | None = None) -> int:
    """The selected program in which a module, or else all modules, took most time.

    This differs from `main_program` where a slow optimizer is jitted on its own.
    """
    profile, times = selected.profile, selected.where(phase=None).times
    times = times.take(in_subtree(profile, path, times.module))
    is_module = np.array([not is_special(row.path) for row in profile.modules], bool)
    if (in_modules := is_module[times.module] & (times.program != NO_PROGRAM)).any():
        times = times.take(in_modules)
    return heaviest(times.program, times.ms)


@once
def program_runs(selected: Selected) -> list[tuple[str, int, float]]:
    """The name, runs and busy time of each program that ran, heaviest first.

    A run on several devices counts once for each.
    """
    profile, runs, times = selected.profile, selected.runs, selected.times
    runs = runs.take(runs.program != NO_PROGRAM)
    counts = np.bincount(runs.program, minlength=len(profile.programs)).tolist()
    busy = total(times.program + 1, times.ms, len(profile.programs) + 1)[1:].tolist()
    rows = zip((row.name for row in profile.programs), counts, busy, strict=True)
    return sorted((row for row in rows if row[1]), key=lambda row: -row[2])


def programs_that_ran(selected: Selected) -> dict[int, ProgramRow]:
    """Return the programs that ran, by their rows in `Profile.programs`, heaviest first."""
    by_name = {row.name: (number, row) for number, row in enumerate(selected.profile.programs)}
    return dict(by_name[name] for name, _, _ in program_runs(selected))


def function_key(name: str) -> str:
    """Return a key that is equal for `jit__lambda`, `<lambda>` and `jit(<lambda>)`."""
    return re.sub(r"^((p?jit|pmap)[_(])+|[^A-Za-z0-9]", "", name)


@dataclass(frozen=True)
class Compilation:
    """One function's way from Python to an executable."""

    function: str
    trace_ms: float
    lower_ms: float
    compile_ms: float  # In XLA, or in reading the persistent cache.
    cached: bool  # Whether that cache had it.
    cause: str | None  # What changed since the last compilation, or "unknown". None for the first.


class CompileTime(NamedTuple):
    compile_ms: float
    # The part of `compile_ms` in which the mean device ran. It cannot be split by program.
    compile_device_ms: float | None


def _compiling_host(selected: Selected) -> Host:
    """Return the selected host, or else the host that compiled for longest."""
    profile = selected.profile
    if (number := selected_host(profile, selected.selection)) is not None:
        return profile.hosts[number]
    return max(profile.hosts, key=lambda host: sum(x.total_ms for x in host.compilations))


@once
def compilation_records(selected: Selected) -> list[CompilationRecord]:
    """Return the compilations in the order they ended, only of the selected program if any."""
    records, program = _compiling_host(selected).compilations, selected.selection.program
    if program is None:
        return list(records)
    key = function_key(selected.profile.programs[program].function)
    return [record for record in records if function_key(record.function) == key]


def compilations(selected: Selected) -> list[Compilation]:
    return [
        Compilation(x.function, x.trace_ms, x.lower_ms, x.compile_ms, x.cached, x.cause)
        for x in compilation_records(selected)
    ]


def compile_time(selected: Selected) -> CompileTime:
    host, records = _compiling_host(selected), compilation_records(selected)
    is_known = len(records) == len(host.compilations) or not host.compile_device_ms
    total_ms = math.fsum(record.total_ms for record in records)
    return CompileTime(total_ms, host.compile_device_ms if is_known else None)
