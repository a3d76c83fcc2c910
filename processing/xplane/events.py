"""A line's events as NumPy columns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from nnxprof.processing.base.speed import in_parallel
from nnxprof.processing.base.tables import Floats, Ints, Lookup, Numbering
from nnxprof.processing.xplane.layouts import Alike, by_layout
from nnxprof.processing.xplane.schema import RawEvent
from nnxprof.processing.xplane.wire import Damaged, signed

# What a number's column holds where the event lacks that stat. A text's column holds -1.
ABSENT = np.iinfo(np.int64).min

_BATCH = 1 << 16
_TEXT_KINDS = ("str_value", "bytes_value", "ref_value")

_Part = tuple[Ints, Ints]  # Some rows, and their values.
_Found = tuple[list[_Part], Ints, Ints | list[bytes]]  # The same, after the stat's other parts.


class Texts:
    """A plane's strings, numbered: its stat names, which stats refer to, then any others met."""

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
        """Each event's value for `stat`, an unsigned one as the signed number with its bits."""
        return self._column(self._numbers[stat], ABSENT, np.int64)

    def text(self, stat: str) -> Ints:
        """Each event's value for `stat`, as a number in the plane's `Texts`."""
        return self._column(self._texts[stat], -1, np.int32)

    def having(self, stat: str) -> Ints:
        """The rows that have the number `stat`, in order."""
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
