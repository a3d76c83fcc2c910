"""Each kind of bad input gets one message that names its cause."""

import gzip
import json

import pytest

import nnxprof
from nnxprof.processing.base import storage
from nnxprof.processing.format import record
from nnxprof.processing.xplane.schema import XSpace
from support.traces import Plane, cpu_trace, host_event, op, profile_of, save, warning_codes

GOOD = cpu_trace(op("add.1", "A", at=0, ms=3))
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"

UNREADABLE = {
    "empty": (lambda real: b"", "is empty"),
    "text": (lambda real: b"hello, world\n", "is not an xplane"),
    "image": (lambda real: b"\x89PNG\r\n\x1a\n" + bytes(100), "is not an xplane"),
    "zeros": (lambda real: bytes(1000), "is not an xplane"),
    "lfs": (lambda real: LFS, "git lfs pull"),
    "json": (lambda real: gzip.compress(b'{"traceEvents": []}'), "is a JSON trace"),
    "cut": (lambda real: real[:1000], "still being written"),
    "cut gzip": (lambda real: gzip.compress(real)[:200], "still being written"),
    "bad gzip": (lambda real: b"\x1f\x8b" + real, "gzip stream is corrupt"),
    "crlf": (lambda real: real.replace(b"\n", b"\r\n"), "text conversion"),
    "utf-8": (lambda real: real.decode(errors="replace").encode(), "text conversion"),
    "latin-1": (lambda real: real.decode("latin-1").encode(), "text conversion"),
    "utf-16": (lambda real: real.decode("latin-1").encode("utf-16"), "text conversion"),
    "bomb": (lambda real: gzip.compress(bytes(1 << 20)) * 1000, "decompresses to more than"),
    "tensorflow": (lambda real: cpu_trace(host=[host_event("EagerExecute", 0, 1)]), "TensorFlow"),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_an_unreadable_file(tmp_path, real_xplane, kind):
    make, message = UNREADABLE[kind]
    file = save(make(real_xplane), tmp_path)

    with pytest.raises(nnxprof.NnxprofError, match=message) as error:
        nnxprof.load(tmp_path)
    assert str(file) in str(error.value)


def test_a_folder_with_nothing_to_read(tmp_path):
    with pytest.raises(nnxprof.NnxprofError, match="does not exist"):
        nnxprof.load(tmp_path / "missing")
    with pytest.raises(nnxprof.NnxprofError, match=r"No capture in .* nnxprof\.trace"):
        nnxprof.load(tmp_path)
    (tmp_path / "host.trace.json.gz").touch()
    with pytest.raises(nnxprof.NnxprofError, match=r"only a trace\.json\.gz"):
        nnxprof.load(tmp_path)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with save(b"", tmp_path).open("wb") as sparse:
        sparse.truncate(storage.LARGEST_BYTES + 1)

    with pytest.raises(nnxprof.NnxprofError, match="is over 4 GiB"):
        nnxprof.load(tmp_path)


def test_nesting_past_the_limits_is_refused():
    nested = [op("add.1", "A", at=n, ms=10_000 - 2 * n) for n in range(3000)]
    with pytest.raises(nnxprof.NnxprofError, match="events nest more than 2,000 deep"):
        profile_of(cpu_trace(*nested))
    with pytest.raises(nnxprof.NnxprofError, match="scopes nest more than 200 deep"):
        profile_of(cpu_trace(op("add.1", "/".join("a" * 300), at=0)))


def test_what_is_whole_in_a_truncated_file_is_shown_as_partial(real_xplane):
    profile = profile_of(real_xplane[:-10])

    assert profile.busy_ms == profile_of(real_xplane).busy_ms
    assert warning_codes(profile) == ["partial"]


def test_a_damaged_line_costs_only_itself():
    trace = cpu_trace(op("add.1", "A", at=0, ms=3), op("add.1", "A", at=5, ms=1, lane=1))
    event = XSpace.FromString(trace).planes[1].lines[1].events[0].SerializeToString()

    profile = profile_of(trace.replace(event, b"\xff" * len(event)))

    assert (profile.busy_ms, warning_codes(profile)) == (3, ["partial"])


def test_one_bad_host_hides_no_other():
    profile = profile_of(GOOD, LFS, GOOD)

    assert (profile.hosts, profile.busy_ms, warning_codes(profile)) == (2, 6, ["missing-host"])
    assert "host1.xplane.pb is a Git LFS pointer" in profile.warnings[0].message


def test_a_bad_newest_capture_points_to_the_one_before(tmp_path):
    older = save(GOOD, tmp_path).parent
    newer = older.with_name("2026_02_02_02_02_02")
    newer.mkdir()
    (newer / "host.xplane.pb").touch()

    with pytest.raises(nnxprof.NnxprofError, match=f"is empty.*before it is {older}"):
        nnxprof.load(tmp_path)


def test_a_trace_with_no_hlo_keeps_its_time():
    profile = profile_of(cpu_trace(op("add.1", "A", at=0, ms=3), hlo=False))

    assert (profile.modules["[unattributed]"].self_ms, warning_codes(profile)) == (3, ["no-hlo"])


def test_a_trace_with_no_scopes_names_the_cure():
    [warning] = profile_of(cpu_trace(op("add.1", "", at=0))).warnings

    assert (warning.code, "nnxprof.trace" in warning.message) == ("no-scopes", True)


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({"format": 99}), "newer nnxprof"), ("{", "is damaged")]
)
def test_an_unreadable_record_costs_only_what_it_holds(text, message):
    Plane(extra := XSpace(), record.RECORD_PLANE, **{record.RECORD_STAT: text})

    profile = profile_of(GOOD + extra.SerializeToString())

    assert (profile.modules["A"].self_ms, warning_codes(profile)) == (3, ["unreadable-record"])
    assert message in profile.warnings[0].message


def test_the_profilers_own_warnings_are_passed_on():
    extra = XSpace(warnings=["1200 events were dropped"]).SerializeToString()

    [warning] = profile_of(GOOD + extra).warnings

    assert (warning.code, "1200 events were dropped" in warning.message) == ("profiler", True)
