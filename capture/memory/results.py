"""What a profiler hands back."""

from dataclasses import dataclass
from typing import TypedDict

from nnxprof.capture.memory.sources import SourceName
from nnxprof.processing.base.text import aligned

_MB = 1 << 20
_PRINTED_BLOCKS = 20


@dataclass(frozen=True, slots=True)
class MemorySnapshot:
    """The memory in use at one moment."""

    timestamp: float  # As from `time.time()`.
    name: str
    device_memory_bytes: int
    cpu_memory_bytes: int  # The whole process's resident memory.
    device_id: int
    memory_source: SourceName
    operation_name: str | None = None

    @property
    def device_memory_mb(self) -> float:
        return self.device_memory_bytes / _MB

    @property
    def cpu_memory_mb(self) -> float:
        return self.cpu_memory_bytes / _MB


class FunctionProfile(TypedDict):
    """All the calls of one function or block. Memory is in bytes, and time in seconds."""

    calls: int
    total_duration: float
    peak_memory_bytes: int
    total_memory_delta: int
    last_memory_delta: int
    memory_source: SourceName


@dataclass(frozen=True, repr=False)
class ProfileResult:
    """Everything that a profiler measured. It prints as a table.

    A figure is None when nothing was measured. `_mb` is in units of 2**20 bytes.
    """

    start_time: float
    end_time: float
    peak_memory_bytes: int | None
    average_memory_bytes: int | None
    min_memory_bytes: int | None
    memory_growth_rate: float | None  # MB per second, from the first snapshot to the last.
    memory_source: SourceName
    snapshots: list[MemorySnapshot]
    function_profiles: dict[str, FunctionProfile]

    @property
    def duration(self) -> float:
        """Seconds from the first snapshot to the last."""
        return self.end_time - self.start_time

    @property
    def peak_memory_mb(self) -> float | None:
        return _mb(self.peak_memory_bytes)

    @property
    def average_memory_mb(self) -> float | None:
        return _mb(self.average_memory_bytes)

    @property
    def min_memory_mb(self) -> float | None:
        return _mb(self.min_memory_bytes)

    def __repr__(self) -> str:
        if self.peak_memory_bytes is None:
            return "Nothing measured yet: run code inside `profile_context`, or take a snapshot."
        growth = "-" if self.memory_growth_rate is None else f"{self.memory_growth_rate:+,.1f}"
        lines = [
            f"{self.duration:,.3f} s | peak {self.peak_memory_mb:,.1f} MB | "
            f"average {self.average_memory_mb:,.1f} MB | min {self.min_memory_mb:,.1f} MB | "
            f"growth {growth} MB/s",
            f"Memory from: {self.memory_source}",
        ]
        if self.function_profiles:
            lines += ["", *_table(self.function_profiles)]
        return "\n".join(lines)


def highest_peak_first(profiles: dict[str, FunctionProfile]) -> list[tuple[str, FunctionProfile]]:
    return sorted(profiles.items(), key=lambda item: -item[1]["peak_memory_bytes"])


def _table(profiles: dict[str, FunctionProfile]) -> list[str]:
    rows = [("block", "calls", "total ms", "ms/call", "peak MB", "change MB")]
    for name, block in highest_peak_first(profiles)[:_PRINTED_BLOCKS]:
        ms = block["total_duration"] * 1e3
        rows.append(
            (
                name if name.isprintable() else ascii(name),
                f"{block['calls']:,}",
                f"{ms:,.2f}",
                f"{ms / block['calls']:,.2f}",
                f"{block['peak_memory_bytes'] / _MB:,.1f}",
                f"{block['total_memory_delta'] / _MB:+,.1f}",
            )
        )
    lines = aligned(rows, left={0})
    if len(profiles) > _PRINTED_BLOCKS:
        lines.append(f"and {len(profiles) - _PRINTED_BLOCKS:,} more in .function_profiles")
    return lines


def _mb(size: int | None) -> float | None:
    return None if size is None else size / _MB
