"""What a profiler has measured: the records that it keeps, and the results that it hands back."""

import re
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import TypedDict

from nnxprof.capture.memory.live_arrays import Growth, Inventory, Leak
from nnxprof.capture.memory.sampler import SourceName
from nnxprof.processing.base.text import aligned

_MB = 1 << 20
_PRINTED_BLOCKS = 20
MAX_SNAPSHOTS = 2_000  # The limit for the user's snapshots, and again for automatic ones.
MAX_NUMBERED_NAMES = 1_000  # For names that differ only in their numbers, such as `step_N`.
MAX_NAMES = 10_000
OTHER_BLOCKS = "[other blocks]"

_NUMBER = re.compile(r"\d+")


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


class _Thinned:
    """An evenly spaced sample of a series of snapshots, with its first and its last."""

    def __init__(self) -> None:
        self._kept: list[MemorySnapshot] = []
        self._latest: list[MemorySnapshot] = []
        self._seen = 0
        self._stride = 1

    def add(self, snapshot: MemorySnapshot) -> None:
        if len(self._kept) == MAX_SNAPSHOTS:
            del self._kept[1::2]
            self._stride *= 2
        if self._seen % self._stride:
            self._latest = [snapshot]
        else:
            self._latest = []
            self._kept.append(snapshot)
        self._seen += 1

    def kept(self) -> list[MemorySnapshot]:
        return self._kept + self._latest


class History:
    """A profiler's records, in a bounded amount of memory however long it runs.

    The totals cover every snapshot and block, kept or not.
    """

    def __init__(self, source: SourceName) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._requested, self._automatic = _Thinned(), _Thinned()
        self._count = self._sum = self._peak = self._least = 0
        self._blocks: dict[str, FunctionProfile | None] = {}  # None until one call has ended.
        self._families: Counter[str] = Counter()
        self._growths: dict[str, Growth] = defaultdict(Growth)  # By family of names.

    def add_snapshot(self, snapshot: MemorySnapshot, *, requested: bool) -> None:
        used = snapshot.device_memory_bytes
        with self._lock:
            (self._requested if requested else self._automatic).add(snapshot)
            self._least = min(self._least, used) if self._count else used
            self._peak = max(self._peak, used)
            self._count += 1
            self._sum += used

    def row_for(self, name: str) -> str:
        """Reserves a block's row at its start, so that inner blocks cannot use up the rows.

        Past `MAX_NUMBERED_NAMES`, names that differ only in their numbers share a row such as
        `step_*`. Past `MAX_NAMES` in all, the rest share `OTHER_BLOCKS`.
        """
        with self._lock:
            if name not in self._blocks:
                family = _NUMBER.sub("*", name)
                if self._families[family] >= MAX_NUMBERED_NAMES:
                    name = family
                elif len(self._blocks) >= MAX_NAMES:
                    name = OTHER_BLOCKS
                else:
                    self._families[family] += 1
                self._blocks.setdefault(name)
            return name

    def add_call(self, row: str, seconds: float, peak: int, delta: int) -> None:
        with self._lock:
            self._peak = max(self._peak, peak)
            block = self._blocks[row] = self._blocks[row] or FunctionProfile(
                calls=0,
                total_duration=0.0,
                peak_memory_bytes=0,
                total_memory_delta=0,
                last_memory_delta=0,
                memory_source=self._source,
            )
            block["calls"] += 1
            block["total_duration"] += seconds
            block["peak_memory_bytes"] = max(block["peak_memory_bytes"], peak)
            block["total_memory_delta"] += delta
            block["last_memory_delta"] = delta

    def add_inventory(self, row: str, inventory: Inventory) -> None:
        """Notes the live arrays after a pass. `step_1` and `step_2` are passes of one block."""
        with self._lock:
            self._growths[_NUMBER.sub("*", row)].add_pass(inventory)

    def leaks(self) -> list[Leak]:
        with self._lock:
            found = [leak for growth in self._growths.values() for leak in growth.leaks()]
        # Blocks in one loop all see the same arrays, and the latest saw most.
        latest = {(x.shape, x.source): x for x in sorted(found, key=lambda x: x.count)}
        return sorted(latest.values(), key=lambda leak: -leak.bytes)

    def add_peak(self, peak: int) -> None:
        with self._lock:
            self._peak = max(self._peak, peak)

    def result(self) -> ProfileResult:
        with self._lock:
            kept = self._requested.kept() + self._automatic.kept()
            snapshots = sorted(kept, key=lambda snapshot: snapshot.timestamp)
            now = time.time()
            return ProfileResult(
                start_time=snapshots[0].timestamp if snapshots else now,
                end_time=snapshots[-1].timestamp if snapshots else now,
                peak_memory_bytes=self._peak if snapshots else None,
                average_memory_bytes=self._sum // self._count if snapshots else None,
                min_memory_bytes=self._least if snapshots else None,
                memory_growth_rate=_growth(snapshots[0], snapshots[-1]) if snapshots else None,
                memory_source=self._source,
                snapshots=snapshots,
                function_profiles={
                    name: block.copy() for name, block in self._blocks.items() if block
                },
            )


def _growth(first: MemorySnapshot, last: MemorySnapshot) -> float | None:
    seconds = last.timestamp - first.timestamp
    return (last.device_memory_mb - first.device_memory_mb) / seconds if seconds else None
