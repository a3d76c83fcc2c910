"""Keeps the results of slow work for threads that ask for the same thing."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

# Reading is where memory peaks, so only this many results are made at once.
_AT_ONCE = 2


class Memo(Generic[T]):
    """A cache of the most recently used results, up to `most_bytes`. The newest is always kept.

    Each is made once, and a failure is not kept.
    """

    def __init__(self, most_bytes: int, weigh: Callable[[T], int]) -> None:
        self._most_bytes, self._weigh = most_bytes, weigh
        self._bytes = 0
        self._lock = threading.Condition()
        self._turns = threading.Semaphore(_AT_ONCE)
        self._kept: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._under_way: set[Hashable] = set()

    def __reduce__(self) -> tuple[type, tuple[int, Callable[[T], int]]]:
        """A pickled or copied memo starts empty."""
        return Memo, (self._most_bytes, self._weigh)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            self._lock.wait_for(lambda: key not in self._under_way)
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key][0]
            self._under_way.add(key)
        try:
            with self._turns:
                result = make()
            size = self._weigh(result)
            with self._lock:
                self._kept[key] = result, size
                self._bytes += size
                while self._bytes > self._most_bytes and len(self._kept) > 1:
                    self._bytes -= self._kept.popitem(last=False)[1][1]
            return result
        finally:
            with self._lock:
                self._under_way.remove(key)
                self._lock.notify_all()
