"""What a host compiled during the capture. That belongs to no step and no phase."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nnxprof.processing.format.record import CompilationRecord
from nnxprof.processing.profile.model import Host
from nnxprof.processing.profile.programs import function_key
from nnxprof.processing.profile.selected import Selected, once, selected_host


@dataclass(frozen=True)
class Compilation:
    """One function's way from Python to an executable."""

    function: str
    trace_ms: float
    lower_ms: float
    compile_ms: float  # In XLA, or in reading the persistent cache.
    cached: bool  # Whether that cache had it.
    cause: str | None  # None for a function's first. Else what changed, or "unknown".


class CompileTime(NamedTuple):
    compile_ms: float
    # The part of it in which the mean device ran. It cannot be told by program.
    compile_device_ms: float | None


def _compiling_host(selected: Selected) -> Host:
    """The selected one, or else the one that compiled for longest."""
    profile = selected.profile
    if (number := selected_host(profile, selected.selection)) is not None:
        return profile.hosts[number]
    return max(profile.hosts, key=lambda host: sum(x.total_ms for x in host.compilations))


@once
def compilation_records(selected: Selected) -> list[CompilationRecord]:
    """In the order in which they ended. With a program selected, those of its function."""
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
