"""Array work on several cores. NumPy lets go of the GIL inside its loops."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_WORTH_THREADS_BYTES = 20 << 20
_MOST_THREADS = 4  # Beyond that they wait for the GIL, and each holds its temporaries.


def in_parallel(
    work: Callable[[_Item], _Result], items: Sequence[_Item], nbytes: int
) -> Iterator[_Result]:
    """`map`, which stays only a little ahead of its reader. `nbytes` is the size of the data."""
    threads = min(len(items), os.cpu_count() or 1, _MOST_THREADS)
    if threads < 2 or nbytes < _WORTH_THREADS_BYTES:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads, "nnxprof") as pool:
        running: deque[Future[_Result]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
