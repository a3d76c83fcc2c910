"""The live JAX arrays on one device: their bytes, where they were made, and which pile up."""

import contextlib
import functools
import math
import os
import sysconfig
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import jax

from nnxprof import capture
from nnxprof.capture.internals import private_jax
from nnxprof.capture.naming.registry import shape_text

_JAX = (private_jax.FOLDER, capture.FOLDER, "<frozen")
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_LEAST_GROWTHS = 2  # After one, a loop may only be keeping its last result and the one before.
_LEAST_LATE_GROWTHS = 4  # For a line that has not grown in every pass since its warm-up.
_WARM_UP = 2  # Passes in which a line's arrays may exist and not yet grow in number.

# How many arrays are alive, by the line that made them, and then by their shape and size.
Form = tuple[str, int]
Inventory = Mapping[str | None, Counter[Form]]


@dataclass(frozen=True)
class Leak:
    """Arrays of one shape, made on one line, whose number keeps growing as a block is repeated."""

    shape: str  # "f32[8,64]"
    count: int  # Alive after the last pass.
    bytes: int  # Their total size on the profiler's device.
    source: str | None  # "train.py:41"


def line_that_made(array: Any) -> str | None:
    """The user's line that made `array`, or failing that a library's."""
    return _source(array.traceback) if array.traceback else None


@functools.lru_cache(maxsize=1024)
def _source(traceback: Any) -> str | None:
    frames = [x for x in private_jax.frames_of(traceback) if not x[0].co_filename.startswith(_JAX)]
    own = [x for x in frames if not x[0].co_filename.startswith(_INSTALLED)]
    for code, offset in (own or frames)[:1]:
        return f"{os.path.basename(code.co_filename)}:{private_jax.line_of(code, offset)}"
    return None


@dataclass
class _Line:
    """The arrays of one source line. A growth is a pass that ends with more than any before it."""

    most: int
    passes: int = 0  # Since the first pass that left one of the line's arrays alive.
    growths: int = 0
    pause: int = 0  # Passes since the last growth.
    longest_pause: int = 0  # Between two growths.
    at_first_growth: Counter[Form] = field(default_factory=Counter)
    now: Counter[Form] = field(default_factory=Counter)

    def add_pass(self, forms: Counter[Form]) -> None:
        count = forms.total()
        self.passes += 1
        if count > self.most:
            if self.growths:
                self.longest_pause = max(self.longest_pause, self.pause)
            else:
                self.at_first_growth = forms.copy()
            self.most, self.growths, self.pause = count, self.growths + 1, 0
        elif count < self.at_first_growth.total():  # They were let go.
            self.growths = self.longest_pause = 0
        else:
            self.pause += 1
        self.now = forms.copy() if self.growths else Counter()

    @property
    def is_leaking(self) -> bool:
        is_steady = self.growths >= self.passes - 1 - _WARM_UP
        goes_on = self.pause <= max(self.longest_pause, self.growths // 10)
        return goes_on and self.growths >= (_LEAST_GROWTHS if is_steady else _LEAST_LATE_GROWTHS)


class Growth:
    """Finds one block's leaks. It counts by source line, to find arrays of changing shapes too."""

    def __init__(self) -> None:
        self._lines: dict[str | None, _Line] = {}

    def add_pass(self, inventory: Inventory) -> None:
        for source in inventory.keys() - self._lines.keys():
            self._lines[source] = _Line(inventory[source].total())
        for source, line in self._lines.items():
            line.add_pass(inventory.get(source) or Counter())

    def leaks(self) -> Iterable[Leak]:
        for source, line in self._lines.items():
            for (shape, size), count in line.now.items() if line.is_leaking else ():
                if count > line.at_first_growth[shape, size]:
                    yield Leak(shape, count, count * size, source)


class _Counted(NamedTuple):
    watcher: weakref.ref[Any]
    buffer: int  # Arrays that share their memory have the same number here.
    bytes: int


class LiveArrays:
    """A running total of a device's arrays. Asking JAX is slow, so each is asked about once."""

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
        """The bytes at the last update, including arrays that were still being computed."""
        with self._lock:
            return self._bytes + self._pending_bytes

    def show_inventory(self, reader: Callable[[Inventory], None]) -> None:
        """Calls `reader` with the inventory of the last update, which cannot change meanwhile."""
        with self._lock:
            reader(self._inventory)

    def _count_ready(self) -> list[jax.Array]:
        """Counts the new arrays that are ready, and returns the other new arrays."""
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
