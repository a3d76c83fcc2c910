"""The live JAX arrays on one device: their bytes, and where they were made."""

import contextlib
import math
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

import jax

from nnxprof.capture.memory.leaks import Form, Inventory, line_that_made
from nnxprof.capture.naming.registry import shape_text


class _Counted(NamedTuple):
    watcher: weakref.ref[Any]
    buffer: int  # Arrays that share their memory have the same number here.
    bytes: int


class LiveArrays:
    """A running total. Asking JAX about an array is slow, so each is asked about once."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._counted: dict[int, _Counted] = {}  # By the array's id.
        self._holders: Counter[int] = Counter()  # By buffer.
        self._origins: dict[int, tuple[str | None, Form]] = {}  # By buffer.
        self._inventory: dict[str | None, Counter[Form]] = defaultdict(Counter)
        self._bytes = self._pending_bytes = 0
        self._counted_all = False
        # A collected array's id can be given to the next array, between two of our looks.
        self._collected: deque[int] = deque()

    def update(self, *, wait: bool) -> None:
        """Looks for changes. With `wait`, it waits for new arrays, on any device, to be ready."""
        # An array that we still held after the lock would look alive to another thread.
        with self._lock:
            pending = [weakref.ref(array) for array in self._count_ready()]
        if wait and pending:
            for reference in pending:
                with contextlib.suppress(RuntimeError, ValueError):
                    if (array := reference()) is not None:
                        array.block_until_ready()
            self.update(wait=False)

    @property
    def bytes(self) -> int:
        """At the last update, arrays that were still being computed included."""
        with self._lock:
            return self._bytes + self._pending_bytes

    def show_inventory(self, reader: Callable[[Inventory], None]) -> None:
        """It is as of the last update, and holds still while `reader` runs."""
        with self._lock:
            reader(self._inventory)

    def _count_ready(self) -> list[jax.Array]:
        """Returns the new arrays that are not ready."""
        unseen = self._unseen()
        self._pending_bytes, pending = 0, []
        for array in unseen:
            # A failed or donated array is for its owner to hear about.
            with contextlib.suppress(RuntimeError, ValueError):
                if array.is_ready():
                    self._count(array)
                else:
                    self._pending_bytes += self._size(array)
                    pending.append(array)
        self._counted_all = all(id(array) in self._counted for array in unseen)
        return pending

    def _unseen(self) -> list[Any]:
        """Forgets the arrays that are gone, and returns those that are not counted yet."""
        arrays = self._device.client.live_arrays()
        while self._collected:
            self._forget(self._collected.popleft())
        # JAX lists the newest first. If the counts agree, the others are all as they were.
        newest = list(takewhile(lambda array: id(array) not in self._counted, arrays))
        if self._counted_all and len(arrays) == len(newest) + len(self._counted):
            return newest
        live = dict(zip(map(id, arrays), arrays, strict=True))
        unseen = live.keys() - self._counted.keys()
        if len(live) - len(unseen) < len(self._counted):
            for deleted in self._counted.keys() - live.keys():
                self._forget(deleted)
        return [live[key] for key in unseen]

    def _count(self, array: jax.Array) -> None:
        key, size = id(array), self._size(array)
        buffer = self._buffer(array) if size else 0
        watcher = weakref.ref(array, lambda _: self._collected.append(key))
        self._counted[key] = _Counted(watcher, buffer, size)
        self._holders[buffer] += 1
        if self._holders[buffer] == 1:
            self._bytes += size
            if size:
                source, form = line_that_made(array), (shape_text(array), size)
                self._origins[buffer] = source, form
                self._inventory[source][form] += 1

    def _forget(self, key: int) -> None:
        counted = self._counted.pop(key, None)
        if counted is None:
            return
        self._holders[counted.buffer] -= 1
        if not self._holders[counted.buffer]:
            del self._holders[counted.buffer]
            self._bytes -= counted.bytes
            if origin := self._origins.pop(counted.buffer, None):
                self._uncount(*origin)

    def _uncount(self, source: str | None, form: Form) -> None:
        forms = self._inventory[source]
        forms[form] -= 1
        if not forms[form]:
            del forms[form]
        if not forms:
            del self._inventory[source]

    def _size(self, array: jax.Array) -> int:
        if self._device not in array.sharding.device_set:
            return 0
        return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize

    def _buffer(self, array: jax.Array) -> int:
        # Reading an address pins the buffer for an instant. If another thread donates it just
        # then, the CPU makes a copy, but an accelerator fails the call.
        if self._device.platform != "cpu":
            return id(array)
        if len(array.sharding.device_set) > 1:
            array = next(s.data for s in array.addressable_shards if s.device == self._device)
        return array.unsafe_buffer_pointer()
