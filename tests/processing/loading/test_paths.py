"""Captures as people really have them give the same result as a clean path."""

import gzip
import os

import fsspec
import pytest

import nnxprof
from nnxprof.processing.loading.discovery import find_captures
from nnxprof.processing.xplane.schema import XSpace
from support.traces import cpu_trace, op, profile_of, save


def numbers(profile):
    report = profile.to_dict()
    del report["device_times"]  # These name the host after the file.
    return report


@pytest.fixture(scope="module")
def clean(real_xplane):
    return numbers(profile_of(real_xplane))


def test_a_logdir_a_run_a_capture_and_a_file(tmp_path, real_xplane, clean):
    file = save(real_xplane, tmp_path / "logs" / "run")

    assert "LinenCNN/Conv_0" in [row["path"] for row in clean["modules"]]
    for path in (file, *file.parents[:5], f"{file.parent}/", f"file://{file}"):
        assert numbers(nnxprof.load(path)) == clean


@pytest.mark.parametrize("name", ["a b", "données 日本", "run[0]*?{a,b}", "a::b", "50%25", "-x"])
def test_an_awkward_folder(tmp_path, monkeypatch, real_xplane, clean, name):
    save(real_xplane, tmp_path / name, host=name)
    monkeypatch.chdir(tmp_path)

    assert numbers(nnxprof.load(name)) == clean


@pytest.mark.parametrize("name", ["h.xplane.pb.gz", "trace.pb", "trace.pb.gz", "download (1)"])
def test_a_renamed_or_gzipped_file(tmp_path, real_xplane, clean, name):
    (tmp_path / name).write_bytes(gzip.compress(real_xplane) if "gz" in name else real_xplane)

    assert numbers(nnxprof.load(tmp_path / name)) == clean
    if "." in name:
        assert numbers(nnxprof.load(tmp_path)) == clean


def test_a_home_folder(tmp_path, monkeypatch, real_xplane, clean):
    save(real_xplane, tmp_path / "logs")
    monkeypatch.setenv("HOME", str(tmp_path))

    assert numbers(nnxprof.load("~/logs")) == clean


def test_links_are_followed_but_not_in_circles(tmp_path, real_xplane, clean):
    save(real_xplane, tmp_path / "elsewhere")
    logs = tmp_path / "logs"
    logs.mkdir()
    for name, target in {"run": "../elsewhere", "self": ".", "up": "..", "gone": "nil"}.items():
        (logs / name).symlink_to(target)

    assert [capture.run for capture in find_captures(logs)] == ["run"]
    assert numbers(nnxprof.load(logs)) == numbers(nnxprof.load(logs / "run")) == clean


def test_other_files_alongside_are_left_alone_and_nothing_is_written(tmp_path, real_xplane, clean):
    file = save(real_xplane, tmp_path)
    for name in ("ALL_HOSTS.op_stats.pb", "host.SSTABLE", ".cached_tools.json", "._host.xplane.pb"):
        file.with_name(name).write_text("not a trace")
    file.with_name("host.xplane.pb.gz").write_bytes(gzip.compress(real_xplane))
    (file.parent.parent / "2030_01_01_00_00_00").mkdir()
    for path in (before := sorted(tmp_path.rglob("*"))):
        path.chmod(0o555)

    assert numbers(nnxprof.load(tmp_path)) == clean
    assert sorted(tmp_path.rglob("*")) == before


def test_fields_from_a_newer_jax(real_xplane, clean):
    space = XSpace.FromString(real_xplane)
    unknown = bytes.fromhex("f801 07  f201 03 616263  fd01 00000000")
    lines = [line for plane in space.planes for line in plane.lines]
    events = [event for line in lines for event in line.events]
    for message in (space, *space.planes, *lines, *events, *(s for e in events for s in e.stats)):
        message.MergeFromString(unknown)

    assert numbers(profile_of(space.SerializeToString())) == clean


def test_the_newest_capture_goes_by_its_name_and_else_by_its_file(tmp_path):
    def add(name, ms):
        file = tmp_path / "plugins" / "profile" / name / "host.xplane.pb"
        file.parent.mkdir(parents=True)
        file.write_bytes(cpu_trace(op("add.1", "A", at=0, ms=ms)))
        return file

    add("2021_01_01_00_00_00", ms=2)
    add("2020_01_01_00_00_00", ms=1)
    os.utime(add("old", ms=3), (0, 0))
    assert nnxprof.load(tmp_path).busy_ms == 2
    add("a-session-id", ms=4)
    assert nnxprof.load(tmp_path).busy_ms == 4


def test_a_logdir_in_memory(real_xplane, clean):
    with fsspec.open("memory://logs1/run/plugins/profile/a/host.xplane.pb", "wb") as file:
        file.write(real_xplane)

    assert numbers(nnxprof.load("memory://logs1")) == clean
    assert [(c.run, c.name) for c in find_captures("memory://logs1/")] == [("run", "a")]
    with pytest.raises(nnxprof.NnxprofError, match="does not exist"):
        nnxprof.load("memory://logs2")


def test_a_logdir_in_a_bucket(bucket, real_xplane, clean):
    file = "traces/logs [1]/plugins/profile/2026_01_01_00_00_00/host.xplane.pb"
    bucket.pipe_file(file, real_xplane)
    assert numbers(nnxprof.load("s3://traces/logs [1]")) == clean

    bucket.pipe_file(file, cpu_trace(op("add.1", "A", at=0, ms=3)))
    assert nnxprof.load("s3://traces").busy_ms == 3


def test_an_unknown_kind_of_url_is_explained():
    with pytest.raises(nnxprof.NnxprofError, match="Cannot open nosuch://logs"):
        nnxprof.load("nosuch://logs")
