"""The two ways to learn how much of a device's memory is in use."""

import contextlib
import mmap
import sys
import time
from typing import Any, Literal, NamedTuple, Protocol

import psutil

from nnxprof.capture.memory.live_arrays import LiveArrays

SourceName = Literal["allocator", "live arrays and process memory"]

# The sampler holds the GIL while it counts arrays, so it does that for this part of the time.
_COUNTING_SHARE = 0.05
_LEFTOVER_BYTES = 16 << 20
_LEFTOVER_SECONDS = 0.03


class Reading(NamedTuple):
    """`used` is what is in use. `footprint` also has temporaries that `used` cannot see."""

    used: int
    footprint: int
    high_water: int  # The largest `footprint` so far, as kept by the allocator or the system.


class Sample(NamedTuple):
    """A reading that may leave out what is slow to find."""

    used: int | None
    footprint: int
    high_water: int


class MemorySource(Protocol):
    source: SourceName

    def prepare(self) -> None:
        """Makes the next reading a fair one to measure growth from."""

    def read(self) -> Reading: ...

    def sample(self) -> Sample:
        """Cheap enough to take hundreds of times a second."""


class AllocatorSource:
    """The statistics of the allocator on a GPU or TPU."""

    source: SourceName = "allocator"

    def __init__(self, device: Any) -> None:
        self._device = device

    def prepare(self) -> None:
        pass

    def read(self) -> Reading:
        stats = self._device.memory_stats()
        return Reading(
            stats["bytes_in_use"], stats["bytes_in_use"], stats.get("peak_bytes_in_use", 0)
        )

    def sample(self) -> Sample:
        return Sample(*self.read())


class ProcessSource:
    """Live arrays, and the process's resident memory for what XLA allocates inside a program."""

    source: SourceName = "live arrays and process memory"

    def __init__(self, arrays: LiveArrays) -> None:
        self._arrays = arrays
        self._next_count = 0.0
        self._overhead = 0  # The resident bytes beyond the arrays, when the last block began.

    def prepare(self) -> None:
        # XLA frees a program's temporaries after its results are ready. If that happened in the
        # next block it would hide the block's growth, so wait a moment for the process to shrink.
        deadline = time.monotonic() + _LEFTOVER_SECONDS
        while True:
            overhead = resident_bytes() - self._arrays.bytes
            if overhead < self._overhead + _LEFTOVER_BYTES or time.monotonic() > deadline:
                break
            time.sleep(0.001)
            # Linux holds up a new mapping until XLA's unmapping is done, so this waits for that.
            with contextlib.suppress(OSError):
                mmap.mmap(-1, mmap.PAGESIZE).close()
        self._overhead = overhead

    def read(self) -> Reading:
        return Reading(self._arrays.bytes, resident_bytes(), _most_resident_bytes())

    def sample(self) -> Sample:
        used = None
        if time.monotonic() >= self._next_count:
            start = time.thread_time()
            self._arrays.update(wait=False)
            used = self._arrays.bytes
            self._next_count = time.monotonic() + (time.thread_time() - start) / _COUNTING_SHARE
        return Sample(used, resident_bytes(), _most_resident_bytes())


def source_for(device: Any, arrays: LiveArrays) -> MemorySource:
    try:
        stats = device.memory_stats()
    except RuntimeError:  # Some plug-ins raise where others return None.
        stats = None
    return AllocatorSource(device) if stats and "bytes_in_use" in stats else ProcessSource(arrays)


_PROCESS = psutil.Process()


def resident_bytes() -> int:
    return _PROCESS.memory_info().rss


if sys.platform == "win32":

    def _most_resident_bytes() -> int:
        return _PROCESS.memory_info().peak_wset

else:
    import resource

    def _most_resident_bytes() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
