"""The profiler: snapshots and timed blocks on one device."""

import atexit
import functools
import inspect
import itertools
import numbers
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar, cast, overload

import jax

from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.hooks import around_user_code
from nnxprof.capture.memory.arguments import ArgumentError, check_count
from nnxprof.capture.memory.live_arrays import Leak
from nnxprof.capture.memory.results import History, MemorySnapshot, ProfileResult
from nnxprof.capture.memory.sampler import PeakTracker, resident_bytes, sampler_for
from nnxprof.processing.format.record import BLOCK_STAT

F = TypeVar("F", bound=Callable[..., Any])


class JAXMemoryProfiler:
    """Measures the time and memory of blocks of code, on `jax.local_devices()[device_index]`.

    with JAXMemoryProfiler() as profiler:
        with profiler.profile_context("load"):
            batch = load()
    print(profiler.get_results())
    """

    def __init__(self, device_index: int = 0) -> None:
        devices = jax.local_devices()
        index = check_count("device_index", device_index, least=0)
        if index >= len(devices):
            raise ArgumentError(
                f"device_index is {index}, but this process has {len(devices)} "
                f"{devices[0].platform} device(s). Pass an index from 0 to {len(devices) - 1}."
            )
        self._device_index = index
        self._sampler = sampler_for(devices[index])
        self._history = History(self._sampler.source)
        self._sessions: list[tuple[History, PeakTracker]] = []
        self._continuous_lock = threading.Lock()
        self._continuous: tuple[threading.Thread, threading.Event] | None = None

    def __enter__(self) -> Self:
        self._sampler.settle()
        tracker, used = self._sampler.start()
        self._sessions.append((self._history, tracker))
        self._history.add_snapshot(self._snapshot("session_start", used), requested=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_continuous_profiling()
        history, tracker = self._sessions.pop()
        try:
            self._sampler.settle()
        finally:
            used = self._sampler.stop(tracker)
        history.add_peak(tracker.peak)
        self._history.add_snapshot(self._snapshot("session_end", used), requested=True)

    def capture_snapshot(
        self, name: str = "snapshot", *, operation_name: str | None = None
    ) -> MemorySnapshot:
        """Waits for the work dispatched so far, then records the memory in use."""
        self._sampler.settle()
        snapshot = self._snapshot(name, self._sampler.used_bytes(), operation_name)
        if not _warned_of_jit(name):
            self._history.add_snapshot(snapshot, requested=True)
        return snapshot

    @around_user_code
    def profile_context(self, name: str = "context") -> Iterator[MemorySnapshot]:
        """Measures the `with` block, and yields the snapshot taken at its start."""
        if not isinstance(name, str):
            raise ArgumentError(f"A block's name must be a string, not {name!r}.")
        if _warned_of_jit(name):
            self._sampler.settle(wait=False)
            yield self._snapshot(f"{name}_before", self._sampler.used_bytes(), name)
            return
        # A `reset` during the block replaces the history, and this block then stays in the old one.
        history = self._history
        row = history.row_for(name)
        self._sampler.settle()  # Earlier work is not this block's.
        tracker, before = self._sampler.start()
        snapshot = self._snapshot(f"{name}_before", before, name)
        history.add_snapshot(snapshot, requested=False)
        start = time.perf_counter()
        try:
            with _annotation(name):
                try:
                    yield snapshot
                finally:
                    self._sampler.settle()
        finally:
            seconds = time.perf_counter() - start
            after = self._sampler.stop(tracker)
            history.add_snapshot(self._snapshot(f"{name}_after", after, name), requested=False)
            history.add_call(row, seconds, tracker.peak, after - before)
            self._sampler.arrays.show_inventory(functools.partial(history.add_inventory, row))

    @overload
    def profile_function(self, func: F, *, name: str | None = None) -> F: ...

    @overload
    def profile_function(
        self, func: None = None, *, name: str | None = None
    ) -> Callable[[F], F]: ...

    def profile_function(
        self, func: F | None = None, *, name: str | None = None
    ) -> F | Callable[[F], F]:
        """A decorator, bare or with arguments, that measures each call."""
        if func is None:
            return lambda func: measured(func, name, self.profile_context)
        return measured(func, name, self.profile_context)

    def start_continuous_profiling(self, interval: float = 1.0) -> None:
        """Takes a snapshot every `interval` seconds, in the background, until stopped."""
        if not isinstance(interval, numbers.Real) or not 0 < interval <= threading.TIMEOUT_MAX:
            raise ArgumentError(f"interval must be a positive number of seconds, not {interval!r}.")
        with self._continuous_lock:
            if self._continuous is not None:
                return
            stop = threading.Event()
            thread = threading.Thread(
                target=self._snapshot_until,
                args=(stop, float(interval)),
                name="nnxprof memory snapshots",
                daemon=True,
            )
            self._continuous = thread, stop
            thread.start()
            # A thread that is inside JAX when Python exits can crash the process.
            atexit.register(self.stop_continuous_profiling)

    def stop_continuous_profiling(self) -> None:
        with self._continuous_lock:
            if self._continuous is not None:
                (thread, stop), self._continuous = self._continuous, None
                stop.set()
                thread.join()
                atexit.unregister(self.stop_continuous_profiling)

    def get_results(self) -> ProfileResult:
        """A copy of everything measured so far. Blocks that are still open are left out."""
        for history, tracker in list(self._sessions):
            history.add_peak(tracker.peak)
        return self._history.result()

    def leaks(self) -> list[Leak]:
        """The arrays whose number keeps growing as a block is repeated, most bytes first.

        It takes three passes. A loop that keeps only its latest results has none.
        """
        return self._history.leaks()

    def reset(self) -> None:
        """Forgets everything measured so far, and the blocks that are open now."""
        self._history = History(self._sampler.source)

    def _snapshot(self, name: str, used: int, operation: str | None = None) -> MemorySnapshot:
        source = self._sampler.source
        return MemorySnapshot(
            time.time(), name, used, resident_bytes(), self._device_index, source, operation
        )

    def _snapshot_until(self, stop: threading.Event, interval: float) -> None:
        for number in itertools.count():
            self._sampler.settle(wait=False)
            snapshot = self._snapshot(f"continuous_{number}", self._sampler.used_bytes())
            self._history.add_snapshot(snapshot, requested=False)
            if stop.wait(interval):
                return


def measured(func: F, name: str | None, block: Callable[[str], AbstractContextManager[Any]]) -> F:
    """`func`, with each call inside `block(name)`."""
    label = block_name(func, name)

    if inspect.iscoroutinefunction(func):

        @functools.wraps(func)
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with block(label):
                return await func(*args, **kwargs)

        return cast(F, awaiting)

    # A callable object's attributes, such as a model's weights, stay with it.
    @functools.wraps(func, updated=("__dict__",) if inspect.isfunction(func) else ())
    def calling(*args: Any, **kwargs: Any) -> Any:
        with block(label):
            return func(*args, **kwargs)

    return cast(F, calling)


def block_name(func: Callable[..., Any], name: str | None) -> str:
    if not callable(func):
        raise ArgumentError(
            f"Expected a function to profile, but got {func!r}. Give a name as `name=...`."
        )
    while isinstance(func, functools.partial) and not hasattr(func, "__name__"):
        func = func.func
    return name or getattr(func, "__name__", type(func).__name__)


def _annotation(name: str) -> AbstractContextManager[Any]:
    # A trace cuts a name off at "#", and holds only valid UTF-8.
    text = name.replace("#", "_").encode(errors="replace").decode()
    annotation: AbstractContextManager[Any] = jax.profiler.TraceAnnotation(text, **{BLOCK_STAT: 1})
    return annotation


def _warned_of_jit(name: str) -> bool:
    if not private_jax.is_staging():
        return False
    warnings.warn(
        f"{name!r} is not measured: it is inside jit, scan or the like, where it would measure "
        "tracing only. Move it outside the jitted function, or use nnxprof.trace to see inside.",
        stacklevel=_levels_to_user(),
    )
    return True


def _levels_to_user() -> int:
    """The `stacklevel` of the user's line, for a warning from this function's caller."""
    frame, levels = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith(("nnxprof.", "contextlib")):
        frame, levels = frame.f_back, levels + 1
    return levels
