"""What makes reading a large trace quicker: several cores, and no cycle collection."""

import gc
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_WORTH_THREADS_BYTES = 20 << 20
_MOST_THREADS = 4  # Beyond that they wait for the GIL, and each holds its temporaries.


def in_parallel(
    work: Callable[[_Item], _Result], items: Sequence[_Item], nbytes: int
) -> Iterator[_Result]:
    """Like `map`, but in threads if `nbytes` is large. NumPy releases the GIL inside its loops."""
    threads = min(len(items), os.cpu_count() or 1, _MOST_THREADS)
    if threads < 2 or nbytes < _WORTH_THREADS_BYTES:
        yield from map(work, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor  # It imports all of logging.

    with ThreadPoolExecutor(threads, "nnxprof") as pool:
        running: deque[Future[_Result]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextmanager
def without_cycle_collection() -> Iterator[None]:
    """Pause the garbage collector, which would keep walking a program's many small objects."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
