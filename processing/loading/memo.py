"""Keeps the results of slow work for threads that ask for the same thing."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")

# Reading is where memory peaks, so few may be under way however many are asked for.
_AT_ONCE = 2


class Memo(Generic[T]):
    """The `size` results that were used last. Each is made once, and a failure is not kept."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(_AT_ONCE)
        self._kept: OrderedDict[Hashable, T] = OrderedDict()
        self._under_way: dict[Hashable, Future[T]] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """A pickled or copied memo starts empty."""
        return Memo, (self._size,)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        mine: Future[T] = Future()
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
            future = self._under_way.setdefault(key, mine)
        if future is not mine:
            return future.result()
        try:
            with self._turns:
                result = make()
        except BaseException as error:
            with self._lock:
                del self._under_way[key]
            mine.set_exception(error)
            raise
        with self._lock:
            del self._under_way[key]
            self._kept[key] = result
            while len(self._kept) > self._size:
                self._kept.popitem(last=False)
        mine.set_result(result)
        return result
