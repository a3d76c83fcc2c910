"""Analyses a capture's files, in parallel where that is quicker."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.loading.summarise import analyse_host
from nnxprof.processing.profile.model import AS_RECORDED, Profile, Reading

if TYPE_CHECKING:  # `concurrent.futures` imports all of `logging`.
    from concurrent.futures import Executor, Future

_WORTH_A_POOL_BYTES = 32 << 20  # Less than this is read in the time that a pool takes to start.
_MEMORY_PER_BYTE = 5
_IN_FLIGHT = 256


def analyse_hosts(
    files: Sequence[str],
    sizes: Sequence[int],
    executor: "Executor | None",
    on_progress: Callable[[int], None],
    reading: Reading = AS_RECORDED,
) -> Iterator[Profile | NnxprofError]:
    """Yield each file's profile or error, in order. `on_progress` is given the bytes done."""
    with nullcontext(executor) if executor else _own_pool(files, sizes) as pool:
        waiting = deque(files)
        running: deque[Future[Profile | NnxprofError]] = deque()
        done = 0
        try:
            for file, size in zip(files, sizes, strict=True):
                while pool and waiting and len(running) < _IN_FLIGHT:
                    running.append(pool.submit(_attempt, waiting.popleft(), reading))
                if pool:
                    yield _result(file, running.popleft())
                else:
                    yield _attempt(file, reading, _counter(done, done + size, on_progress))
                done += size
                on_progress(done)
        finally:
            for future in running:
                future.cancel()


def _attempt(
    file: str, reading: Reading, on_read: Callable[[int], None] | None = None
) -> Profile | NnxprofError:
    try:
        return analyse_host(file, on_read, reading)
    except NnxprofError as error:
        return NnxprofError(str(error))  # Without the traceback, which holds the whole file.


def _result(file: str, future: "Future[Profile | NnxprofError]") -> Profile | NnxprofError:
    try:
        return future.result()
    except Exception as error:  # Whatever the executor raises for a worker that died.
        return NnxprofError(
            f"The worker that read {file} failed ({type(error).__name__}: {error}). Check that "
            "workers have enough memory, this version of nnxprof and access to the file."
        )


def _counter(done: int, most: int, on_progress: Callable[[int], None]) -> Callable[[int], None]:
    def count(size: int) -> None:
        nonlocal done
        done = min(done + size, most)
        on_progress(done)

    return count


def _own_pool(
    files: Sequence[str], sizes: Sequence[int]
) -> AbstractContextManager["Executor | None"]:
    # Another process cannot see this one's in-memory files.
    if len(files) == 1 or sum(sizes) < _WORTH_A_POOL_BYTES or files[0].startswith("memory://"):
        return nullcontext()
    # The standard pool either forks, which JAX's threads do not survive, or runs the user's
    # script again in each worker. Loky does neither.
    import loky
    import psutil

    fitting = psutil.virtual_memory().available // (_MEMORY_PER_BYTE * max(sizes))
    workers = min(len(files), loky.cpu_count(), fitting)
    pool: Executor | None = loky.ProcessPoolExecutor(workers) if workers > 1 else None
    return pool or nullcontext()
