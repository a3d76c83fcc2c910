"""A line's events as NumPy columns. Many are decoded at once, by their layout.

A line's millions of events come in a few dozen layouts: the same fields and stats, with numbers of
the same widths. One event is parsed to learn a layout. NumPy then finds all that share it, and
reads each value from the same offset in every one.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from nnxprof.processing.base.speed import in_parallel
from nnxprof.processing.base.tables import Floats, Ints, Lookup, Numbering
from nnxprof.processing.xplane.schema import RawEvent
from nnxprof.processing.xplane.wire import (
    DELIMITED,
    FIXED64,
    VARINT,
    Damaged,
    fields,
    signed,
    varint,
)

# What a number's column holds where the event lacks that stat. A text's column holds -1.
ABSENT = np.iinfo(np.int64).min

_BATCH = 1 << 16
_TEXT_KINDS = ("str_value", "bytes_value", "ref_value")

_Part = tuple[Ints, Ints]  # Some rows, and their values.
_Found = tuple[list[_Part], Ints, Ints | list[bytes]]  # A stat's parts, and one more to add.

# Learning a layout takes as long as protobuf takes for this many events.
FEWEST = 24
_LONGEST_BYTES = 512
_MOST_MISSES = 12

_HEADS = {1: "metadata_id", 2: "offset_ps", 3: "duration_ps", 5: "num_occurrences"}
_STATS = 4
_VALUES = {
    (2, FIXED64): "double_value",
    (3, VARINT): "uint64_value",
    (4, VARINT): "int64_value",
    (5, DELIMITED): "str_value",
    (6, DELIMITED): "bytes_value",
    (7, VARINT): "ref_value",
}
_U = np.uint64


class Slot(NamedTuple):
    """Where a value lies in each event of a layout."""

    name: str  # The name of the value's protobuf field.
    offset: int
    size: int


@dataclass
class Layout:
    mask: bytearray  # The bits that all its events have in common.
    heads: dict[str, Slot]
    stats: list[tuple[int, Slot]]  # Each stat's metadata id, and its slot.


class Alike:
    """Events of one layout, copied side by side: a row of bytes for each."""

    def __init__(self, layout: Layout, block: NDArray[np.void]) -> None:
        self.layout = layout
        self._block = block

    def _column(self, offset: int, dtype: str) -> Ints:
        block = self._block
        return np.ndarray(block.shape, dtype, block, offset, block.strides)

    def numbers(self, slot: Slot) -> Ints:
        """The 64 bits of a varint or a double."""
        at, size = slot.offset, slot.size
        if slot.name == "double_value":
            return self._column(at, "<i8").copy()
        if size == 1:
            return self._column(at, "u1").astype(np.int64)
        word = self._column(at, "<u8").copy()
        word &= _U(0x7F7F7F7F7F7F7F7F >> 8 * max(8 - size, 0))
        # Close the gaps between the 7-bit groups: in pairs, in fours, then all eight.
        for step, upper in enumerate((0x7F007F007F007F00, 0x3FFF00003FFF0000, 0x0FFFFFFF00000000)):
            if size > 1 << step:
                moved = word & _U(upper)
                word ^= moved
                moved >>= _U(1 << step)
                word |= moved
        for byte in range(8, size):
            word |= (self._column(at + byte, "u1") & 0x7F).astype(np.uint64) << _U(7 * byte)
        return word.view(np.int64)

    def strings(self, slot: Slot) -> list[bytes]:
        if not slot.size:
            return [b""] * len(self._block)
        strings: list[bytes] = self._column(slot.offset, f"V{slot.size}").tolist()
        return strings


def by_layout(data: memoryview, starts: Ints, ends: Ints) -> Iterator[tuple[Ints, Alike | None]]:
    """Yield the rows and events of each layout in `data`. Rows of rare layouts come with None."""
    # Events are copied in whole words and one more, so one at the very end is left to protobuf.
    sizes = np.where(ends + 16 <= len(data), np.minimum(ends - starts, _LONGEST_BYTES), 0)
    counts = np.bincount(sizes)
    order = np.argsort(sizes.astype(np.uint16), kind="stable")
    by_size: list[Ints] = np.split(order, np.cumsum(counts[counts > 0])[:-1])
    for rows in by_size:
        size = int(sizes[rows[0]])
        if len(rows) >= FEWEST and 0 < size < _LONGEST_BYTES:
            width = (size + 15) // 8 * 8
            events = np.ndarray((len(data) - width + 1,), f"V{width}", data, strides=(1,))
            rows = yield from _of_one_size(rows, events[starts[rows]], size)
        yield rows, None


def _of_one_size(
    rows: Ints, block: NDArray[np.void], size: int
) -> Generator[tuple[Ints, Alike], None, Ints]:
    """Yield the layouts among events of one size, and return the rows that are left over."""
    misses = 0
    while len(rows) >= FEWEST and misses < _MOST_MISSES:
        layout = _learn(memoryview(block[0].tobytes()[:size]))
        words = block.view("<u8").reshape(len(rows), -1)
        differ = np.zeros(len(rows), np.uint64)
        for column, mask in enumerate(np.frombuffer(layout.mask, "<u8")):
            differ |= (words[:, column] ^ words[0, column]) & mask
        if not differ.any():
            yield rows, Alike(layout, block)
            return rows[:0]
        same, others = np.flatnonzero(differ == 0), np.flatnonzero(differ)
        yield rows[same], Alike(layout, block.take(same))
        misses += len(same) < max(FEWEST, len(rows) // 1000)
        rows, block = rows[others], block.take(others)
    return rows


def _learn(data: memoryview) -> Layout:
    RawEvent.FromString(bytes(data))  # If it is valid, so is every other of its layout.
    layout = Layout(bytearray(b"\xff" * len(data) + bytes(-len(data) % 8)), {}, [])

    def vary(name: str, kind: int, start: int, end: int) -> Slot:
        layout.mask[start:end] = (b"\x80" if kind == VARINT else b"\0") * (end - start)
        return Slot(name, start, end - start)

    for number, kind, _, start, end in fields(data):
        if (number, kind) != (_STATS, DELIMITED):
            slot = vary(_HEADS.get(number, "") if kind == VARINT else "", kind, start, end)
            if slot.name == "num_occurrences":  # It and the offset replace each other.
                layout.heads.pop("offset_ps", None)
            elif slot.name:
                layout.heads[slot.name] = slot
            continue
        key, value = 0, None
        for inner in fields(data[:end], start):
            if (inner.number, inner.kind) == (1, VARINT):
                key, _ = varint(data, inner.start)
            else:
                name = _VALUES.get((inner.number, inner.kind), "")
                slot = vary(name, inner.kind, inner.start, inner.end)
                value = slot if name else value
        if value:
            layout.stats.append((key, value))
    return layout


class Texts:
    """Numbers a plane's strings: first its stat names, which stats refer to, then all others."""

    def __init__(self, stat_names: Mapping[int, str]) -> None:
        self._texts = Numbering[str]()
        self.stat_names = stat_names
        self.of_id = Lookup({key: self._texts[name] for key, name in stat_names.items()})

    def of_bytes(self, strings: Iterable[bytes]) -> Ints:
        return np.array([self._texts[each.decode(errors="replace")] for each in strings], np.int32)

    def __getitem__(self, number: int) -> str:
        return self._texts.all[number] if number >= 0 else ""


class Events:
    """The events of `data` between `starts` and `ends`, with only the stats named."""

    def __init__(
        self,
        data: memoryview,
        starts: Ints,
        ends: Ints,
        table: Texts,
        numbers: Iterable[str],
        texts: Iterable[str],
    ) -> None:
        self._table = table
        self._numbers: dict[str, list[_Part]] = {name: [] for name in numbers}
        self._texts: dict[str, list[_Part]] = {name: [] for name in texts}
        self.metadata_id: Ints = np.zeros(len(starts), np.int64)
        self.offset_ps: Ints = np.zeros(len(starts), np.int64)
        self.duration_ps: Ints = np.zeros(len(starts), np.int64)

        def read_batch(first: int) -> tuple[list[_Found], list[int]]:
            found: list[_Found] = []
            rare: list[int] = []
            batch = slice(first, first + _BATCH)
            for rows, alike in by_layout(data, starts[batch], ends[batch]):
                if alike:
                    found += self._read_alike(alike, rows + first)
                else:
                    rare += (rows + first).tolist()
            return found, rare

        rare: list[int] = []
        firsts = range(0, len(starts), _BATCH)
        try:
            for found, left_over in in_parallel(read_batch, firsts, len(data)):
                rare += left_over
                for parts, rows, values in found:
                    # Strings are numbered here, in one thread and always in one order.
                    parts.append(
                        (rows, table.of_bytes(values) if isinstance(values, list) else values)
                    )
            spans = zip(starts[rare].tolist(), ends[rare].tolist(), strict=True)
            self._read_singly(rare, (bytes(data[start:end]) for start, end in spans))
        except DecodeError as error:
            raise Damaged("an event cannot be decoded") from error

    def __len__(self) -> int:
        return len(self.metadata_id)

    def number(self, stat: str) -> Ints:
        """Return each event's value for `stat`. An unsigned value's bits are read as signed."""
        return self._column(self._numbers[stat], ABSENT, np.int64)

    def text(self, stat: str) -> Ints:
        """Each event's value for `stat`, as a number in the plane's `Texts`."""
        return self._column(self._texts[stat], -1, np.int32)

    def having(self, stat: str) -> Ints:
        """Return the rows of the events that have the numeric stat `stat`, in order."""
        if not self._numbers[stat]:
            return np.zeros(0, np.intp)
        has = np.zeros(len(self), bool)
        for rows, _ in self._numbers[stat]:
            has[rows] = True
        return np.flatnonzero(has)

    def _column(self, parts: list[_Part], absent: int, dtype: type[np.integer[Any]]) -> Ints:
        if not parts:
            return np.broadcast_to(dtype(absent), len(self))
        column = np.full(len(self), absent, dtype)
        for rows, values in parts:
            column[rows] = values
        return column

    def _wanted(self, key: int, kind: str) -> list[_Part] | None:
        wanted = self._texts if kind in _TEXT_KINDS else self._numbers
        name = self._table.stat_names.get(signed(key))
        return None if name is None else wanted.get(name)

    def _read_alike(self, alike: Alike, rows: Ints) -> Iterator[_Found]:
        for name, slot in alike.layout.heads.items():
            getattr(self, name)[rows] = alike.numbers(slot)
        narrow = rows.astype(np.int32)  # A line of 4 GiB has fewer than 2**31 events.
        for key, slot in alike.layout.stats:
            if (parts := self._wanted(key, slot.name)) is None:
                continue
            if slot.name in ("str_value", "bytes_value"):
                yield parts, narrow, alike.strings(slot)
            else:
                yield parts, narrow, self._interpret(slot.name, alike.numbers(slot))

    def _read_singly(self, rows: list[int], messages: Iterable[bytes]) -> None:
        heads = []
        found: dict[tuple[int, str], list[tuple[int, Any]]] = defaultdict(list)
        for row, message in zip(rows, messages, strict=True):
            event = RawEvent.FromString(message)
            heads.append((event.metadata_id, event.offset_ps, event.duration_ps))
            last = {}  # Of a stat that comes twice, the last counts.
            for stat in event.stats:
                kind = stat.WhichOneof("value")
                if kind and (parts := self._wanted(stat.metadata_id, kind)) is not None:
                    last[id(parts)] = (stat.metadata_id, kind), getattr(stat, kind)
            for sort, value in last.values():
                found[sort].append((row, value))
        columns = np.array(heads, np.int64).reshape(-1, 3).T
        self.metadata_id[rows], self.offset_ps[rows], self.duration_ps[rows] = columns
        for (key, kind), pairs in found.items():
            at, raw = zip(*pairs, strict=True)
            if kind in ("str_value", "bytes_value"):
                values = self._table.of_bytes(raw)
            else:
                dtype = {"double_value": np.float64, "int64_value": np.int64}.get(kind, np.uint64)
                values = self._interpret(kind, np.array(raw, dtype).view(np.int64))
            parts = self._wanted(key, kind)
            assert parts is not None
            parts.append((np.array(at), values))

    def _interpret(self, kind: str, bits: Ints) -> Ints:
        if kind == "double_value":
            doubles: Floats = np.nan_to_num(bits.view(np.float64))
            return doubles.clip(-(2.0**62), 2.0**62).astype(np.int64)
        return self._table.of_id(bits).astype(np.int32) if kind == "ref_value" else bits
