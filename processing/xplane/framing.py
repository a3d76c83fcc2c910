"""Finds where each event of a line begins and ends.

Each event's length leads to the next, which no array operation can follow. But events begin alike,
so NumPy can guess where they do, and check that each guess leads to the next. Python then steps
only from one unbroken chain of guesses to another. A wrong guess is never reached, so the result
is exact for any bytes.
"""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnxprof.processing.base.speed import in_parallel
from nnxprof.processing.base.tables import Ints
from nnxprof.processing.xplane.wire import DELIMITED, UNLIMITED, Allowance, fields

_EVENT = 4
_CHUNK = 1 << 20
_OFFSET_TAG = 0x10


class _Opening(NamedTuple):
    """The bytes before an event's offset, as the end of a word: tag, length, tag, metadata id."""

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


def words_of(data: memoryview) -> Ints:
    """The eight bytes from each position of `data` on, as one number."""
    return np.ndarray((max(len(data) - 7, 0),), "<u8", data, strides=(1,))


def frame(line: memoryview, allowance: Allowance = UNLIMITED) -> tuple[Ints, Ints, bytes]:
    """The starts and ends of the line's events, and the rest of the line as a message."""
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
    before = words_of(line)[offsets - 8]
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
