"""What a host compiled during the capture."""

from dataclasses import dataclass

from nnxprof.processing.profile.model import Host, Profile
from nnxprof.processing.profile.selection import EVERYTHING, Selection, selected_host


@dataclass(frozen=True)
class Compilation:
    """One function's way from Python to an executable."""

    function: str
    trace_ms: float
    lower_ms: float
    compile_ms: float  # In XLA, or in reading the persistent cache.
    cached: bool  # Whether that cache had it.
    cause: str | None  # None for a function's first. Else what changed, or "unknown".


def compiling_host(profile: Profile, selection: Selection) -> Host:
    """The selected one, or else the one that compiled for longest."""
    if (number := selected_host(profile, selection)) is not None:
        return profile.hosts[number]
    return max(profile.hosts, key=lambda host: host.compile_ms)


def compilations(profile: Profile, selection: Selection = EVERYTHING) -> list[Compilation]:
    """In the order in which they ended."""
    return [
        Compilation(x.function, x.trace_ms, x.lower_ms, x.compile_ms, x.cached, x.cause)
        for x in compiling_host(profile, selection).compilations
    ]
