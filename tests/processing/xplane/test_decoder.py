"""The NumPy decoder against protobuf's own."""

import contextlib
import struct
from unittest import mock

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings, strategies as st

from nnxprof.processing.base.intervals import Nesting
from nnxprof.processing.base.protos import declare
from nnxprof.processing.xplane import events as layouts, wire as framing
from nnxprof.processing.xplane.events import ABSENT, Events, Texts
from nnxprof.processing.xplane.schema import RawEvent, XSpace
from nnxprof.processing.xplane.space import read_space
from nnxprof.processing.xplane.wire import Damaged, signed

STAT_NAMES = {0: "zero", 1: "number", 2: "text", 3: "number", 300: "word", -5: "text"}


def varint(value, padding=0):
    """Protobuf's writers never pad a number with zero groups, but its readers accept that."""
    groups = [(value % 2**64 >> shift) & 0x7F for shift in range(0, 70, 7)]
    length = min(max(1, -(-(value % 2**64).bit_length() // 7)) + padding, 10)
    return bytes([*(group | 0x80 for group in groups[: length - 1]), groups[length - 1]])


def field(number, kind, payload):
    return varint(number << 3 | kind) + (varint(len(payload)) if kind == 2 else b"") + payload


integers = st.one_of(
    st.sampled_from(list(STAT_NAMES)),
    st.integers(0, 64).map(lambda bits: 2**bits - 1),
    st.integers(-(2**63), 2**64 - 1),
)
varints = st.builds(varint, integers, st.sampled_from([0, 0, 0, 1, 9]))
numbers = st.one_of(st.integers(1, 8), st.sampled_from([16, 2**29 - 1]))
scalars = st.one_of(
    st.builds(field, numbers, st.just(0), varints),
    st.builds(field, numbers, st.just(1), st.floats().map(lambda x: struct.pack("<d", x))),
    st.builds(field, numbers, st.just(5), st.binary(min_size=4, max_size=4)),
    st.builds(field, st.sampled_from([1, 5, 6, 9]), st.just(2), st.binary(max_size=200)),
)
groups = scalars.map(lambda inner: field(9, 3, inner) + field(9, 4, b""))
keys = st.sampled_from(list(STAT_NAMES)).map(lambda key: field(1, 0, varint(key)))
stats = st.lists(st.one_of(keys, scalars), max_size=4).map(lambda x: field(4, 2, b"".join(x)))


def messages(*fields):
    return st.lists(st.lists(st.one_of(*fields), max_size=8).map(b"".join), max_size=6)


def ours(data, fewest=layouts.FEWEST):
    """With `fewest=1`, even a lone event is read by its layout and not left to protobuf."""
    texts = Texts(STAT_NAMES)
    line = memoryview(b"".join(field(4, 2, event) for event in data) + field(2, 2, b"the name"))
    with mock.patch.object(layouts, "FEWEST", fewest):
        events = Events(line, *framing.frame(line)[:2], texts, ["number", "zero"], ["text"])
    words = [None if number < 0 else texts[number] for number in events.text("text")]
    heads = (events.metadata_id, events.offset_ps, events.duration_ps)
    return list(zip(*heads, events.number("number"), events.number("zero"), words, strict=True))


def protobufs(message):
    event, found = RawEvent.FromString(message), {}
    for stat in event.stats:
        if kind := stat.WhichOneof("value"):
            name, value = STAT_NAMES.get(stat.metadata_id), getattr(stat, kind)
            if kind == "ref_value":
                found[name, str] = STAT_NAMES.get(signed(value))
            elif isinstance(value, bytes):
                found[name, str] = value.decode(errors="replace")
            elif kind == "double_value":
                found[name, int] = int(np.clip(np.nan_to_num(value), -(2.0**62), 2.0**62))
            else:
                found[name, int] = signed(value)
    wanted = (found.get((name, int), ABSENT) for name in ("number", "zero"))
    return (
        event.metadata_id,
        event.offset_ps,
        event.duration_ps,
        *wanted,
        found.get(("text", str)),
    )


@settings(max_examples=300)
@given(st.one_of(messages(scalars, stats), messages(scalars, stats, groups)))
def test_it_equals_protobuf_on_any_valid_message_in_any_field_order(data):
    assert ours(data, fewest=1) == ours(data) == list(map(protobufs, data))


@settings(max_examples=200)
@given(messages(scalars, stats, groups), st.randoms(use_true_random=True))
def test_it_tells_apart_events_that_differ_in_one_bit(data, random):
    near = []
    for message in filter(None, data):
        for _ in range(8):
            changed = bytearray(message)
            changed[random.randrange(len(message))] ^= 1 << random.randrange(8)
            with contextlib.suppress(DecodeError):
                RawEvent.FromString(bytes(changed))
                near += [message, bytes(changed)]

    assert ours(near, fewest=1) == list(map(protobufs, near))


@settings(max_examples=300)
@given(messages(scalars, stats, st.binary(max_size=3)))
def test_it_refuses_just_what_protobuf_refuses(data):
    try:
        expected = list(map(protobufs, data))
    except DecodeError:
        with pytest.raises(Damaged):
            ours(data, fewest=1)
    else:
        assert ours(data, fewest=1) == expected


usual = st.builds(
    lambda name, rest: field(1, 0, varint(name)) + field(2, 0, b"\x05") + rest,
    st.integers(0, 2**22),
    st.one_of(st.binary(max_size=8), st.binary(min_size=120, max_size=140)),
)
# Events inside events, and inside other fields, look like the real ones.
lookalikes = st.recursive(
    usual.map(lambda event: field(4, 2, event)),
    lambda inner: st.builds(
        lambda number, head, parts: field(number, 2, head + b"".join(parts)),
        st.sampled_from([4, 4, 12]),
        usual,
        st.lists(inner, max_size=3),
    ),
    max_leaves=5,
)


@given(st.lists(st.one_of(lookalikes, scalars, groups), max_size=8), st.sampled_from([9, 1 << 20]))
def test_it_frames_a_line_as_protobuf_does(parts, chunk):
    line = b"".join(parts)
    framed = declare("framed", {"Line": "repeated bytes events 4"})["Line"]

    with mock.patch.object(framing, "_CHUNK", chunk):
        starts, ends, _ = framing.frame(memoryview(line))

    assert [line[a:b] for a, b in zip(starts, ends, strict=True)] == framed.FromString(line).events


def test_many_batches_and_an_event_with_very_many_fields_decode_alike():
    def stat(value):
        return field(4, 2, field(1, 0, varint(1)) + field(4, 0, varint(value)))

    data = [field(2, 0, varint(n)) + stat(-n) for n in range(140_000)]
    data[20_000] = b"".join(map(stat, range(5000)))

    assert ours(data) == list(map(protobufs, data))


def test_a_real_trace_decodes_as_protobuf_does(shared_traces):
    data = (shared_traces / "tpu-v6e-offload" / "host.xplane.pb").read_bytes()

    theirs = [
        (event.metadata_id, event.offset_ps, event.duration_ps)
        for plane in XSpace.FromString(data).planes
        for line in plane.lines
        for event in line.events
    ]
    lines = [line.events() for plane in read_space(data).planes for line in plane.lines()]

    assert len(theirs) > 10_000
    assert theirs == [
        row for x in lines for row in zip(x.metadata_id, x.offset_ps, x.duration_ps, strict=True)
    ]


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=12))
def test_the_innermost_interval_is_the_last_to_begin_however_they_overlap(spans):
    starts, lengths = np.array(spans, np.int64).reshape(-1, 2).T

    def innermost(time):
        holding = [(s, -n, row) for row, (s, n) in enumerate(spans) if s <= time < s + n]
        return max(holding)[2] if holding else -1

    assert Nesting(starts, starts + lengths).at(np.arange(42)).tolist() == list(
        map(innermost, range(42))
    )
