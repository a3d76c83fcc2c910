"""Finds the fields of a protobuf message, and so a line's events, without copying them.

Protobuf's own parser would copy a trace whole, and would give nothing for one that is cut short.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.speed import in_parallel
from nnxprof.processing.base.tables import Ints

VARINT, FIXED64, DELIMITED, START_GROUP, END_GROUP, FIXED32 = range(6)
_EVENT = 4
_CHUNK = 1 << 20
_OFFSET_TAG = 0x10


class Damaged(NnxprofError):
    """The bytes are not a protobuf message."""


class Truncated(Damaged):
    """The bytes end inside a field."""


class Allowance:
    """How many parts a file may have for its stored size, which bounds the time and memory."""

    def __init__(self, stored_bytes: float = math.inf) -> None:
        # A real event takes about 50 bytes, and 8 when gzipped.
        self._left = 500_000 + stored_bytes / 2

    def spend(self, parts: int) -> None:
        self._left -= parts
        if self._left < 0:
            raise NnxprofError(
                "it has far more planes, lines or events than any trace of its size. Check that "
                "it is the .xplane.pb that JAX wrote."
            )


UNLIMITED = Allowance()


class Field(NamedTuple):
    number: int
    kind: int
    tag_start: int
    start: int  # Of its value, after any length.
    end: int


def fields(
    message: memoryview, position: int = 0, allowance: Allowance = UNLIMITED
) -> Iterator[Field]:
    """Each field from `position` on. Groups, which xplanes never had, are passed over."""
    groups = 0
    while position < len(message):
        allowance.spend(1)
        tag_start = position
        tag, start = message[position], position + 1
        if tag > 0x7F:
            tag, start = varint(message, position)
        kind = tag & 7
        if tag >> 3 == 0 or tag >> 32 or kind > FIXED32 or (kind == END_GROUP and not groups):
            raise Damaged("a field has no valid tag")
        if kind == VARINT:
            _, position = varint(message, start)
        elif kind == DELIMITED:
            size, start = varint(message, start)
            position = start + size
        elif kind in (FIXED64, FIXED32):
            position = start + (8 if kind == FIXED64 else 4)
        else:
            groups += 1 if kind == START_GROUP else -1
            position = start
            continue
        if position > len(message):
            raise Truncated("it ends inside a field")
        if not groups:
            yield Field(tag >> 3, kind, tag_start, start, position)
    if groups:
        raise Truncated("it ends inside a group")


def signed(number: int) -> int:
    """Return an id as a signed number, as columns hold it. Some writers' ids are unsigned."""
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    value = 0
    for shift in range(0, 70, 7):
        if position >= len(data):
            raise Truncated("it ends inside a number")
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise Damaged("a number is too long")


class _Opening(NamedTuple):
    """A pattern for the bytes before an event's offset: tag, length, tag and metadata id."""

    length_size: int
    size: int
    mask: np.uint64
    bits: np.uint64


def _opening(length_size: int, id_size: int) -> _Opening:
    def varint(size: int) -> list[tuple[int, int]]:
        return [(0x80, 0x80)] * (size - 1) + [(0x80, 0)]

    pairs = [(0xFF, 0x22), *varint(length_size), (0xFF, 0x08), *varint(id_size)]
    mask, bits = (
        int.from_bytes(bytes(x).rjust(8, b"\0"), "little") for x in zip(*pairs, strict=True)
    )
    return _Opening(length_size, len(pairs), np.uint64(mask), np.uint64(bits))


_OPENINGS = [_opening(length_size, id_size) for length_size in (1, 2) for id_size in (1, 2, 3)]


def frame(line: memoryview, allowance: Allowance = UNLIMITED) -> tuple[Ints, Ints, bytes]:
    """The starts and ends of the line's events, and the rest of the line as a message.

    Each event's length leads to the next, which no array operation can follow. But events begin
    alike, so NumPy can guess where they do, and check that each guess leads to the next. Python
    then steps only from one unbroken chain of guesses to another. A wrong guess is never reached,
    so the result is exact for any bytes.
    """
    starts: list[Ints] = [np.zeros(0, np.int64)]
    ends: list[Ints] = [np.zeros(0, np.int64)]
    others = []
    position = 0
    limits = [*range(_CHUNK, len(line), _CHUNK), len(line)]
    chunks = list(pairwise([0, *limits]))
    guesses = in_parallel(lambda chunk: _guess(line, *chunk), chunks, len(line))
    for limit, (tags, begin, end) in zip(limits, guesses, strict=True):
        allowance.spend(len(tags))
        last_of_chains = np.flatnonzero(end != np.append(tags[1:], -1)).tolist()
        while position < limit:
            first = int(tags.searchsorted(position))
            if first < len(tags) and tags[first] == position:
                chain = slice(first, last_of_chains[bisect_left(last_of_chains, first)] + 1)
                starts.append(begin[chain])
                ends.append(end[chain])
                position = int(end[chain.stop - 1])
                continue
            # Up to the next guess, field by field.
            until = int(tags[first]) if first < len(tags) else limit
            spans = []
            for field in fields(line, position, allowance):
                if (field.number, field.kind) == (_EVENT, DELIMITED):
                    spans.append((field.start, field.end))
                else:
                    others.append(line[field.tag_start : field.end])
                if (position := field.end) >= until:
                    break
            else:
                position = len(line)
            found = np.array(spans, np.int64).reshape(-1, 2)
            starts.append(found[:, 0])
            ends.append(found[:, 1])
    return np.concatenate(starts), np.concatenate(ends), b"".join(others)


def _guess(line: memoryview, first: int, limit: int) -> tuple[Ints, Ints, Ints]:
    """Where events may be between `first` and `limit`: their tags, starts and ends."""
    data, first = np.frombuffer(line, np.uint8), max(first, 8)
    offsets = np.flatnonzero(data[first:limit] == _OFFSET_TAG) + first
    # The eight bytes from each position on, as one number.
    words: Ints = np.ndarray((max(len(line) - 7, 0),), "<u8", line, strides=(1,))
    before = words[offsets - 8]
    size, length_size = np.zeros((2, len(offsets)), np.int8)
    for opening in reversed(_OPENINGS):
        fits = (before & opening.mask) == opening.bits
        np.copyto(size, opening.size, where=fits)
        np.copyto(length_size, opening.length_size, where=fits)
    rows = np.flatnonzero(size)
    tags, length_size = offsets[rows] - size[rows], length_size[rows]
    length = data.take(tags + 1).astype(np.int64)
    long = np.flatnonzero(length_size == 2)
    length[long] += (data[tags[long] + 2].astype(np.int64) - 1) << 7
    starts = tags + 1 + length_size
    ends = starts + length
    keep = ends <= len(line)
    return (tags, starts, ends) if keep.all() else (tags[keep], starts[keep], ends[keep])
