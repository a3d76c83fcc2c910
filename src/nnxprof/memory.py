"""The time and memory of any block of JAX code.

    with nnxprof.memory.profile_context("load") as profiler:
        batch = load()
    print(profiler.get_results())

The names and arguments are those of stormlog's JAX context profiler.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

from nnxprof.capture.internals.hooks import around_user_code
from nnxprof.capture.memory.arguments import (
    ArgumentError,
    check_count,
    inference_batches,
    training_epochs,
)
from nnxprof.capture.memory.live_arrays import Leak
from nnxprof.capture.memory.profiler import JAXMemoryProfiler, block_name, measured
from nnxprof.capture.memory.results import (
    FunctionProfile,
    MemorySnapshot,
    ProfileResult,
    highest_peak_first,
)

__all__ = [
    "FunctionProfile",
    "JAXMemoryProfiler",
    "JAXProfiler",
    "Leak",
    "MemorySnapshot",
    "ProfileResult",
    "ProfiledFunction",
    "clear_global_profiler",
    "clear_profiles",
    "get_global_profiler",
    "get_profile_summaries",
    "profile_context",
    "profile_function",
    "set_global_profiler",
]

_F = TypeVar("_F", bound=Callable[..., Any])

_global: JAXMemoryProfiler | None = None
_global_lock = threading.Lock()


def get_global_profiler() -> JAXMemoryProfiler:
    """The profiler used where none is given. The first call makes one, for the first device."""
    global _global
    with _global_lock:
        if _global is None:
            _global = JAXMemoryProfiler()
        return _global


def set_global_profiler(profiler: JAXMemoryProfiler) -> None:
    """Makes `profiler` the global one. The previous one stops its continuous profiling."""
    _replace_global(_checked(profiler))


def clear_global_profiler() -> None:
    """Resets the global profiler and lets go of it."""
    if previous := _replace_global(None):
        previous.reset()


def clear_profiles() -> None:
    """Resets the global profiler and keeps it."""
    if profiler := _global:
        profiler.reset()


def get_profile_summaries(limit: int | None = None) -> list[dict[str, Any]]:
    """The global profiler's blocks, highest peak first.

    Each has `name`, `calls`, `total_duration` (seconds), `peak_memory_bytes`,
    `total_memory_delta`, `last_memory_delta` and `memory_source`.
    """
    if limit is not None:
        check_count("limit", limit, least=0)
    profiles = profiler.get_results().function_profiles if (profiler := _global) else {}
    return [{"name": name, **block} for name, block in highest_peak_first(profiles)[:limit]]


@around_user_code
def profile_context(
    name: str = "context", profiler: JAXMemoryProfiler | None = None
) -> Iterator[JAXMemoryProfiler]:
    """Measures the `with` block, its asynchronous work included, and yields the profiler."""
    profiler = get_global_profiler() if profiler is None else _checked(profiler)
    with profiler.profile_context(name):
        yield profiler


@overload
def profile_function(
    func: _F, *, name: str | None = None, profiler: JAXMemoryProfiler | None = None
) -> _F: ...


@overload
def profile_function(
    func: None = None, *, name: str | None = None, profiler: JAXMemoryProfiler | None = None
) -> Callable[[_F], _F]: ...


def profile_function(
    func: _F | None = None, *, name: str | None = None, profiler: JAXMemoryProfiler | None = None
) -> _F | Callable[[_F], _F]:
    """A decorator, bare or with arguments, that measures each call. Put it above `jit`.

    @profile_function
    @jax.jit
    def step(batch): ...
    """
    block = functools.partial(profile_context, profiler=profiler)
    if func is None:
        return lambda func: measured(func, name, block)
    return measured(func, name, block)


class ProfiledFunction:
    """Any callable, such as a model, with each call measured.

    forward = ProfiledFunction(model, name="forward")
    """

    def __init__(
        self,
        func: Callable[..., Any],
        profiler: JAXMemoryProfiler | None = None,
        name: str | None = None,
    ) -> None:
        self.name = block_name(func, name)
        self.func = func
        self.profiler = get_global_profiler() if profiler is None else _checked(profiler)
        functools.update_wrapper(self, func, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.profiler.profile_context(self.name):
            return self.func(*args, **kwargs)

    def __repr__(self) -> str:
        return f"ProfiledFunction({self.name!r})"


class JAXProfiler:
    """Runs and measures a training or inference loop. Its `profiler` becomes the global one.

    profiler = JAXProfiler()
    profiler.profile_training(train_step, batches, epochs=3, steps_per_epoch=100)
    print(profiler.get_results())
    """

    def __init__(self, device_index: int = 0) -> None:
        self.profiler = JAXMemoryProfiler(device_index)
        set_global_profiler(self.profiler)

    def profile_training(
        self,
        train_step_fn: Callable[[Any], Any],
        dataset: Any,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
    ) -> None:
        """Calls `train_step_fn(batch)` in the blocks `training`, `epoch_N` and `step_N`.

        `dataset` is an iterable of batches, or a function that returns one for each epoch. With
        `steps_per_epoch`, a generator goes on in each epoch from where it was, and it is an error
        if it has no batch left. An array, or a dict of arrays, gives one batch for each index of
        its first axis.
        """
        check_count("epochs", epochs, least=0)
        if steps_per_epoch is not None:
            check_count("steps_per_epoch", steps_per_epoch, least=0)
        block = self.profiler.profile_context
        steps_before = 0
        with block("training"):
            for epoch, batches in enumerate(training_epochs(dataset, epochs, steps_per_epoch)):
                with block(f"epoch_{epoch}"):
                    steps = self._run(train_step_fn, batches, "step")
                if steps_before and not steps:
                    raise ArgumentError(
                        f"The dataset ran out of batches before epoch {epoch}. Pass a list, or a "
                        "function that returns a new generator for each epoch."
                    )
                steps_before = steps

    def profile_inference(
        self, inference_fn: Callable[[Any], Any], data: Any, batch_size: int = 32
    ) -> None:
        """Calls `inference_fn(batch)` in the blocks `inference` and `inference_batch_N`.

        An array or a dict of arrays is sliced into batches, of which the last may be short.
        Any other iterable is taken to hold ready batches.
        """
        batches = inference_batches(data, check_count("batch_size", batch_size, least=1))
        with self.profiler.profile_context("inference"):
            self._run(inference_fn, batches, "inference_batch")

    def get_results(self) -> ProfileResult:
        return self.profiler.get_results()

    def reset(self) -> None:
        self.profiler.reset()

    def _run(self, function: Callable[[Any], Any], batches: Iterator[Any], prefix: str) -> int:
        count = 0
        for batch in batches:
            with self.profiler.profile_context(f"{prefix}_{count}"):
                function(batch)
            count += 1
        return count


def _replace_global(profiler: JAXMemoryProfiler | None) -> JAXMemoryProfiler | None:
    global _global
    with _global_lock:
        previous, _global = _global, profiler
    if previous is not None and previous is not profiler:
        previous.stop_continuous_profiling()
    return previous


def _checked(profiler: object) -> JAXMemoryProfiler:
    if isinstance(profiler, JAXProfiler):
        return profiler.profiler
    if not isinstance(profiler, JAXMemoryProfiler):
        raise ArgumentError(f"profiler must be a JAXMemoryProfiler, not {profiler!r}.")
    return profiler
