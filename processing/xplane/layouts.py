"""Decodes many events at once by their layout.

A line's millions of events come in a few dozen layouts: the same fields and stats, with numbers of
the same widths. One event is parsed to learn a layout. NumPy then finds all that share it, and
reads each value from the same offset in every one.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnxprof.processing.base.tables import Ints
from nnxprof.processing.xplane.schema import RawEvent
from nnxprof.processing.xplane.wire import DELIMITED, FIXED64, VARINT, fields, varint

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

    name: str  # Its field's.
    offset: int
    size: int


@dataclass
class Layout:
    mask: bytearray  # The bits that all its events have in common.
    heads: dict[str, Slot]
    stats: list[tuple[int, Slot]]  # With each one's metadata id.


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
    """The rows of each layout among the events of `data`. None stands for the rare layouts."""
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
    """Returns the rows that are left over."""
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
