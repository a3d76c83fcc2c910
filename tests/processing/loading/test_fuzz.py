import pytest
from hypothesis import given, settings, strategies as st

import nnxprof
from nnxprof.processing.attribution.scopes import ScopeResolver
from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.xplane.schema import XSpace
from support.fuzzing import read_anything, seeds

pytestmark = pytest.mark.filterwarnings("error")

SEEDS = seeds()
UNKNOWN_FIELD = b"\xa2\x06\x03new"  # Number 100.
EXTREMES = [0, 1, -1, 2, 7, 2**31, 2**62, 2**63 - 1, -(2**63)]


@settings(max_examples=300)
@given(st.sampled_from(SEEDS), st.randoms(use_true_random=True), st.integers(1, 4))
def test_changed_bytes_give_a_profile_or_our_own_error(seed, random, changes):
    data = bytearray(seed)
    for _ in range(changes):
        data[random.randrange(len(data))] = random.choice([0, 1, 0x7F, 0xFF, random.randrange(256)])

    read_anything(bytes(data[: random.choice([None, None, random.randrange(len(data))])]))


@settings(max_examples=300)
@given(st.sampled_from(SEEDS), st.randoms(use_true_random=True), st.integers(1, 12))
def test_absurd_numbers_in_a_valid_file_give_a_profile(seed, random, changes):
    space = XSpace.FromString(seed)
    lines = [line for plane in space.planes for line in plane.lines]
    events = [event for line in lines for event in line.events]
    fields = [(line, "timestamp_ns") for line in lines]
    fields += [(e, name) for e in events for name in ("metadata_id", "offset_ps", "duration_ps")]
    fields += [
        (s, name) for e in events for s in e.stats for name in ("metadata_id", "int64_value")
    ]
    for message, name in random.sample(fields, changes):
        setattr(message, name, random.choice(EXTREMES))

    assert read_anything(space.SerializeToString()) is not None


@settings(max_examples=60)
@given(st.sampled_from(SEEDS), st.randoms(use_true_random=True))
def test_the_order_of_planes_and_events_and_any_unknown_field_change_nothing(seed, random):
    space = XSpace.FromString(seed)
    for plane in space.planes:
        for line in plane.lines:
            line.events.sort(key=lambda _: random.random())
            random.choice([plane, line, *line.events]).MergeFromString(UNKNOWN_FIELD)
    space.planes.sort(key=lambda _: random.random())

    profile, original = read_anything(space.SerializeToString()), read_anything(seed)

    assert profile.busy_ms == original.busy_ms > 0
    assert {path: row.self_ms for path, row in profile.modules.items()} == pytest.approx(
        {path: row.self_ms for path, row in original.modules.items()}
    )


def test_the_check_fails_for_a_reader_that_refuses_valid_input(monkeypatch):
    def refuse(*args, **kwargs):
        raise nnxprof.NnxprofError("It is damaged.")

    monkeypatch.setattr(nnxprof, "load", refuse, raising=False)

    with pytest.raises(AssertionError, match="It is damaged"):
        read_anything(SEEDS[0])


PIECES = [*"/;()[]^.%~@ a", "jvp(", "transpose(", "jit(f)", "[Net]", "b.1[B.m]", "while", "%FF"]


@settings(max_examples=500)
@given(st.one_of(st.text(), st.lists(st.sampled_from(PIECES), max_size=30).map("".join)))
def test_any_op_name_has_owners_that_are_rows(op_name):
    resolver = ScopeResolver()

    rows = resolver.rows(resolver.names(op_name))
    for owner in resolver.owners(op_name):
        assert owner.phase in PHASES
        assert owner.path in rows or owner.path in ("[optimizer]", "[outside modules]")


@pytest.mark.parametrize("piece", ["jvp(", "[Net]/", "a;", "a,"])
def test_an_endless_op_name_is_not_read_to_its_end(piece):
    name = f"jit(f)/{piece * 1_000_000}"

    assert ScopeResolver().owners(f"jit(f)/A/add;{name}")[0].path == "A"
    assert len(ScopeResolver().owners(name)) <= 1
