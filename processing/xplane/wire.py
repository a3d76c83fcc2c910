"""Walks the fields of a protobuf message without copying them.

Protobuf's own parser would copy a trace whole, and would give nothing for one that is cut short.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from nnxprof.processing.base.errors import NnxprofError

VARINT, FIXED64, DELIMITED, START_GROUP, END_GROUP, FIXED32 = range(6)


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
    """An id as columns hold it: writers differ on whether ids are signed."""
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
