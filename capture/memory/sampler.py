"""One device's memory, sampled for as long as any block is open on it."""

import contextlib
import mmap
import sys
import threading
import time
from typing import Any, Literal, NamedTuple

import psutil
from jax.profiler import TraceAnnotation

from nnxprof.capture.internals import private_jax
from nnxprof.capture.memory.live_arrays import LiveArrays
from nnxprof.processing.format.record import MEMORY_STAT

_SAMPLE_SECONDS = 0.002
_IDLE_SECONDS = 1.0  # Before the sampling thread ends.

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
    """A reading whose `used` may be None, as that figure is slow to find."""

    used: int | None
    footprint: int
    high_water: int


class AllocatorSource:
    """The statistics of the allocator on a GPU or TPU."""

    source: SourceName = "allocator"

    def __init__(self, device: Any) -> None:
        self._device = device

    def prepare(self) -> None:
        """The allocator's readings need no preparation."""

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
        """A reading that is cheap enough to take hundreds of times a second."""
        used = None
        if time.monotonic() >= self._next_count:
            start = time.thread_time()
            self._arrays.update(wait=False)
            used = self._arrays.bytes
            self._next_count = time.monotonic() + (time.thread_time() - start) / _COUNTING_SHARE
        return Sample(used, resident_bytes(), _most_resident_bytes())


def source_for(device: Any, arrays: LiveArrays) -> AllocatorSource | ProcessSource:
    """The allocator's statistics if the device has them, or else the process's memory."""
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


class PeakTracker:
    """The peak of the memory in use, since one reading."""

    def __init__(self, start: Reading) -> None:
        self._start = start
        self._floor = start.footprint
        self.peak = start.used

    def see(self, reading: Reading | Sample) -> int:
        """Takes in a reading, and returns the bytes in use that it implies."""
        start = self._start
        if reading.used is not None:
            # If the process shrinks and its arrays do not, that memory was left from earlier work.
            # Growth is measured from the lower level.
            self._floor = min(self._floor, reading.footprint + max(start.used - reading.used, 0))
        now = max(reading.used or 0, start.used + reading.footprint - self._floor)
        self.peak = max(self.peak, now)
        # If the high-water mark rose since the start, it gives even a very short peak exactly.
        if reading.high_water > start.high_water:
            self.peak = max(self.peak, start.used + reading.high_water - start.footprint)
        return now


class Sampler:
    def __init__(self, device: Any) -> None:
        self._device = device
        self.arrays = LiveArrays(device)
        self._source = source_for(device, self.arrays)
        self.source = self._source.source
        # Held around each reading, so that no tracker sees one from before its start.
        self._changed = threading.Condition()
        self._trackers: list[PeakTracker] = []
        self._thread: threading.Thread | None = None

    def settle(self, *, wait: bool = True) -> None:
        """Catches up with the work dispatched so far. Each reading must come after this."""
        # Inside a host callback the device is waiting for us, so waiting for it would deadlock.
        wait = wait and not private_jax.in_host_callback()
        if wait:
            # A failed program reports its own error, when its result is read.
            with contextlib.suppress(RuntimeError):
                private_jax.wait_for(self._device)
        self.arrays.update(wait=wait)

    def used_bytes(self) -> int:
        with self._changed:
            return self._read().used

    def start(self) -> tuple[PeakTracker, int]:
        """Starts tracking a peak, and returns the tracker and the bytes in use."""
        self._source.prepare()
        with self._changed:
            reading = self._read()
            self._trackers.append(tracker := PeakTracker(reading))
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._sample, name="nnxprof memory sampler", daemon=True
                )
                self._thread.start()
            self._changed.notify()
            return tracker, reading.used

    def stop(self, tracker: PeakTracker) -> int:
        """Ends the tracking, and returns the bytes in use."""
        with self._changed:
            try:
                return self._read().used
            finally:
                self._trackers.remove(tracker)

    def _read(self) -> Reading:
        reading = self._source.read()
        for tracker in self._trackers:
            tracker.see(reading)
        _annotate(reading.used)
        return reading

    def _sample(self) -> None:
        last = None
        while True:
            time.sleep(_SAMPLE_SECONDS)
            with self._changed:
                if self._trackers:
                    reading = self._source.sample()
                    *_, now = [tracker.see(reading) for tracker in self._trackers]
                    if now != last:
                        _annotate(last := now)
                elif not self._changed.wait(_IDLE_SECONDS) and not self._trackers:
                    self._thread = None
                    return


def _annotate(used: int) -> None:
    if TraceAnnotation.is_enabled():
        with TraceAnnotation("memory", **{MEMORY_STAT: max(used, 0)}):
            pass


_samplers: dict[Any, Sampler] = {}
_samplers_lock = threading.Lock()


def sampler_for(device: Any) -> Sampler:
    """The device's sampler, which all profilers share."""
    with _samplers_lock:
        if device not in _samplers:
            _samplers[device] = Sampler(device)
        return _samplers[device]
