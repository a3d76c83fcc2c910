"""Opens an xplane file as planes and lines, or says what it is instead.

Events are decoded only for the lines that a reader asks for.
"""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from google.protobuf.message import DecodeError

from nnxprof.processing.base import storage
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.storage import LARGEST_BYTES
from nnxprof.processing.base.tables import Bools, Ints, Lookup
from nnxprof.processing.xplane.events import Events, Texts
from nnxprof.processing.xplane.schema import RawLine, RawPlane
from nnxprof.processing.xplane.wire import (
    DELIMITED,
    UNLIMITED,
    Allowance,
    Damaged,
    Truncated,
    fields,
    frame,
    signed,
)

StatValue = int | float | str | bytes

# About 13 days. Times are clipped to it, so that no sum of a few of them can overflow.
_LONGEST_PS = 1 << 60
_PLANES, _ERRORS, _WARNINGS, _LINES, _EVENTS = 1, 2, 3, 3, 4
_COST = 100  # What a plane or a line spends of an `Allowance`. An event spends 1.
LARGEST_RATIO = 100  # Real traces compress about fivefold.
_AT_ANY_RATIO_BYTES = 8 << 20

_GZIP = b"\x1f\x8b"
_PLANE_NAMES = (b"/host:", b"/device:", b"Task Environment")


class Line:
    """A thread, a stream or a row of a TPU."""

    def __init__(self, plane: "Plane", data: memoryview) -> None:
        self._plane = plane
        self._data = data
        self._starts, self._ends, rest = frame(data, plane.space.allowance)
        self._message = _parse(RawLine, rest)
        self.name = _text(self._message.name or self._message.display_name)

    def __len__(self) -> int:
        return len(self._starts)

    def events(self, numbers: Iterable[str] = (), texts: Iterable[str] = ()) -> Events:
        return Events(self._data, self._starts, self._ends, self._plane.texts, numbers, texts)

    def times(self, events: Events) -> tuple[Ints, Ints]:
        """The events' starts and ends, in picoseconds from the start of the trace."""
        zero = self._plane.space.since_start_ps(self._message.timestamp_ns)
        return bounded(events.offset_ps, events.duration_ps, zero)


class Plane:
    """A host, a device or a store of metadata."""

    def __init__(self, space: "Space", data: memoryview) -> None:
        self.space = space
        self._lines: list[memoryview] = []
        others, after_line = [], 0
        for number, kind, tag_start, start, end in fields(data, 0, space.allowance):
            if (number, kind) == (_LINES, DELIMITED):
                space.allowance.spend(_COST)
                self._lines.append(data[start:end])
                others.append(data[after_line:tag_start])
                after_line = end
        self._message = _parse(RawPlane, b"".join([*others, data[after_line:]]))
        self.name = _text(self._message.name)
        self._matches: dict[str, Bools] = {}

    def has_events(self) -> bool:
        with suppress(Damaged):
            found = (x for data in self._lines for x in fields(data, 0, self.space.allowance))
            return any(field.number == _EVENTS for field in found)
        return True  # Reading it will tell of the damage.

    def lines(self) -> Iterator[Line]:
        """The lines that have events. A damaged one is noted on the space and passed over."""
        for data in self._lines:
            try:
                if line := Line(self, data):
                    yield line
            except Damaged as error:
                self.space.damage = Damaged(*error.args)  # Even if it looks cut short.
            self.space.on_read(len(data))

    @cached_property
    def texts(self) -> Texts:
        return Texts(self._stat_names)

    @cached_property
    def stats(self) -> dict[str, StatValue]:
        return self.values(self._message.stats)

    @cached_property
    def metadata(self) -> list[Any]:
        """The metadata of each event name. `name_numbers` gives an event's row in this list."""
        return [entry.value for entry in self._message.event_metadata]

    @cached_property
    def names(self) -> list[str]:
        """The name of each row of `metadata`, and then an empty name for the row -1."""
        return [_text(entry.name) for entry in self.metadata] + [""]

    def has_stat(self, name: str) -> bool:
        return name in self._stat_names.values()

    def matching(self, pattern: str) -> Bools:
        """For each of `names`, whether the whole of it matches."""
        if pattern not in self._matches:
            match = re.compile(pattern, re.DOTALL).fullmatch
            self._matches[pattern] = np.fromiter(map(bool, map(match, self.names)), bool)
        return self._matches[pattern]

    def values(self, stats: Iterable[Any]) -> dict[str, StatValue]:
        """The plane's own stats, or those of one of `metadata`, by name."""
        values: dict[str, StatValue] = {}
        for stat in stats:
            if kind := stat.WhichOneof("value"):
                value = getattr(stat, kind)
                if kind == "ref_value":
                    value = self._stat_names.get(signed(value), "")
                name = self._stat_names.get(stat.metadata_id, "")
                values[name] = _text(value) if kind == "str_value" else value
        return values

    @cached_property
    def _stat_names(self) -> dict[int, str]:
        return {entry.key: _text(entry.value.name) for entry in self._message.stat_metadata}

    @cached_property
    def name_numbers(self) -> Lookup:
        """From events' metadata ids to their rows in `metadata` and `names`."""
        return Lookup({entry.key: i for i, entry in enumerate(self._message.event_metadata)})


@dataclass
class Space:
    """Whatever could be read of one host's trace."""

    planes: list[Plane] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)  # The profiler's own errors and warnings.
    damage: Damaged | None = None  # Why something is missing.
    on_read: Callable[[int], None] = lambda size: None  # Called after each line, with its bytes.
    allowance: Allowance = UNLIMITED
    origin_ns: int | None = None  # The trace's start, if its lines count from 1970.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Planes refer back to their space, so only a collection of cycles would free the file."""
        self.planes.clear()

    def named(self, prefix: str) -> list[Plane]:
        return [plane for plane in self.planes if plane.name.startswith(prefix)]

    def recorded(self) -> tuple[float, float] | None:
        """When the profiler started and stopped, in seconds from 1970."""
        for plane in self.named("Task Environment"):
            start, stop = (plane.stats.get(f"profile_{end}_time") for end in ("start", "stop"))
            if isinstance(start, int) and isinstance(stop, int) and 0 < start <= stop:
                return start / 1e9, stop / 1e9
        return None

    def drop_lines(self) -> None:
        """Lets go of the file's bytes, which nothing but the lines refers to."""
        for plane in self.planes:
            plane._lines.clear()

    def since_start_ps(self, timestamp_ns: int) -> int:
        """JAX counts from the start of the trace, but some of XLA's other users from 1970."""
        if timestamp_ns < _LONGEST_PS // 1000:
            return max(timestamp_ns, 0) * 1000
        if self.origin_ns is None:
            stamps = (x._message.timestamp_ns for plane in self.planes for x in plane.lines())
            self.origin_ns = min(stamp for stamp in stamps if stamp >= _LONGEST_PS // 1000)
        return min((timestamp_ns - self.origin_ns) * 1000, _LONGEST_PS)


def read_space(data: bytes, allowance: Allowance = UNLIMITED) -> Space:
    """The planes in `data`, as far as they are whole.

    A file that is cut inside its one large plane shows no events, since their names come last.
    """
    space = Space(allowance=allowance)
    try:
        for number, kind, _, start, end in fields(whole := memoryview(data), 0, allowance):
            if (number, kind) == (_PLANES, DELIMITED):
                allowance.spend(_COST)
                try:
                    space.planes.append(Plane(space, whole[start:end]))
                except Damaged as error:
                    # The plane itself is whole, so the file was not merely cut short.
                    space.damage = Damaged(*error.args)
            elif number in (_ERRORS, _WARNINGS) and kind == DELIMITED:
                space.messages.append(_text(data[start:end]))
    except Truncated as error:
        space.damage = space.damage or error
    except Damaged as error:
        space.damage = error
    return space


def bounded(offsets: Ints, durations: Ints, zero: int = 0) -> tuple[Ints, Ints]:
    """Starts and ends that are in order and in range, whatever the file held."""
    starts, ends = np.clip(offsets, -_LONGEST_PS, _LONGEST_PS), np.clip(durations, 0, _LONGEST_PS)
    starts += zero
    ends += np.clip(starts, 0, _LONGEST_PS, out=starts)
    return starts, ends


def _parse(message_class: Any, data: bytes | memoryview) -> Any:
    try:
        return message_class.FromString(data)
    except DecodeError as error:
        raise Damaged("a part of it cannot be decoded") from error


def _text(data: bytes | memoryview) -> str:
    return str(data, "utf-8", "replace")


def open_space(file: str) -> Space:
    """Open the parts of `file` that are intact. Errors name the file."""
    if storage.size(file) > LARGEST_BYTES:
        raise NnxprofError(
            f"{file} is over {LARGEST_BYTES >> 30} GiB, which is more than JAX writes and than "
            "nnxprof reads. Check that it is an .xplane.pb file."
        )
    data = storage.read(file)
    damage, allowance = None, Allowance(len(data))
    if data.startswith(_GZIP):
        data, damage = _decompress(file, data)
    if problem := _other_thing(data) if data or not damage else None:
        raise NnxprofError(f"{file} {problem}")
    try:
        space = read_space(data, allowance)
    except NnxprofError as error:
        raise NnxprofError(f"Cannot read {file}: {error}") from error
    space.damage = damage or space.damage
    if not any(plane.name for plane in space.planes):
        if space.damage and (damage or any(name in data[:256] for name in _PLANE_NAMES)):
            raise NnxprofError(f"{file} {explain(space.damage)}")
        raise NnxprofError(
            f"{file} is not an xplane. Give the .xplane.pb file that JAX wrote, or the logdir."
        )
    return space


def whole_xplane(file: str) -> bytes:
    """The bytes of a file that `open_space` has accepted, decompressed."""
    data = storage.read(file)
    return _decompress(file, data)[0] if data.startswith(_GZIP) else data


def explain(damage: Damaged) -> str:
    """Explain the damage, as the rest of a sentence that starts with the file's name."""
    if isinstance(damage, Truncated):
        return (
            "is cut short: it is still being written, or a copy was interrupted. Wait for the "
            "capture to end, or copy the file again."
        )
    return f"is damaged: {damage}. Copy it again in binary mode, or record it again."


def _decompress(file: str, data: bytes) -> tuple[bytes, Damaged | None]:
    stored, whole = io.BytesIO(data), io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=stored) as stream:
            while whole.write(stream.read1(1 << 20)):
                # The limit follows the bytes read, so a file of zeros is refused at its start.
                limit = min(LARGEST_BYTES, _AT_ANY_RATIO_BYTES + LARGEST_RATIO * stored.tell())
                if whole.tell() > limit:
                    raise NnxprofError(
                        f"{file} decompresses to more than {LARGEST_RATIO} times its size or "
                        f"{LARGEST_BYTES >> 30} GiB, which no trace does. If it is one, decompress "
                        "it yourself and open the result."
                    )
    except EOFError:
        return whole.getvalue(), Truncated("its gzip stream ends early")
    except (OSError, zlib.error):
        return b"", Damaged("its gzip stream is corrupt")
    return whole.getvalue(), None


def _other_thing(data: bytes) -> str | None:
    head = data[:512]
    if not data:
        return "is empty. If the capture is still running, wait for it to end; else record again."
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the trace itself. Run `git lfs pull`."
    if head.lstrip()[:1] in (b"{", b"[") and (b"traceEvents" in head or b'"ph"' in head):
        return (
            "is a JSON trace, which holds no programs and so no module names. Give the "
            ".xplane.pb that JAX wrote beside it."
        )
    if b"brain.Event:" in head[:64]:
        return "is a TensorBoard event file, not a trace. Give the logdir instead."
    # An xplane begins with a line feed, and its lengths are never valid UTF-8 for long.
    converted = head.startswith((b"\r\n", b"\xff\xfe", b"\xfe\xff")) or _is_text(data[:4096])
    if converted and any(name in head.replace(b"\0", b"") for name in _PLANE_NAMES):
        return (
            "was mangled by a text conversion of its line ends or encoding. Copy the original "
            "again in binary mode; in Git, mark *.pb as binary."
        )
    return None


def _is_text(start: bytes) -> bool:
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    except UnicodeDecodeError:
        return False
