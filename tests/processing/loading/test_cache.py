import numpy as np
import pytest

import nnxprof
from nnxprof.processing.base.tables import Table
from nnxprof.processing.loading import disk_cache, pool
from nnxprof.processing.loading.capture import open_capture
from support.traces import cpu_trace, op, save


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NNXPROF_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def analysed(monkeypatch):
    """The files that were analysed rather than taken from the cache."""
    files, analyse = [], pool.analyse_host
    monkeypatch.setattr(pool, "analyse_host", lambda f, *rest: files.append(f) or analyse(f, *rest))
    return files


def trace(ms):
    return cpu_trace(op("add.1", "A", at=0, ms=ms))


def test_a_cached_profile_equals_a_fresh_one(tmp_path, folder, analysed, real_xplane):
    file = save(real_xplane, tmp_path)

    fresh, cached = open_capture(file).profile, open_capture(file).profile

    assert len(analysed) == 1
    for name, value in vars(fresh).items():
        if isinstance(value, Table):
            np.testing.assert_equal(getattr(cached, name).columns(), value.columns())
        else:
            assert getattr(cached, name) == value


def test_a_changed_file_a_new_host_and_a_new_version_are_read_afresh(
    tmp_path, folder, analysed, monkeypatch
):
    logs = save(trace(2), tmp_path).parent
    assert nnxprof.load(logs).busy_ms == 2
    save(trace(3), tmp_path)
    assert nnxprof.load(logs).busy_ms == 3
    save(trace(4), tmp_path, "second")
    assert nnxprof.load(logs).busy_ms == 7
    monkeypatch.setattr(disk_cache, "VERSION", "99")
    nnxprof.load(logs)
    assert len(analysed) == 1 + 1 + 2 + 2


def test_it_can_be_skipped(tmp_path, folder):
    nnxprof.load(save(trace(2), tmp_path), cache=False)

    assert not folder.exists()


def test_damage_anywhere_in_an_entry_changes_no_result(tmp_path, folder):
    file = save(trace(2), tmp_path)
    expected = nnxprof.load(file).to_dict()
    [entry] = folder.iterdir()
    whole = entry.read_bytes()

    for at in range(0, len(whole), len(whole) // 40):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]):
            entry.write_bytes(damaged)
            assert nnxprof.load(file).to_dict() == expected


def test_a_cache_that_cannot_be_written_changes_no_result(tmp_path, folder):
    folder.write_text("a file is in the way")

    assert nnxprof.load(save(trace(2), tmp_path)).busy_ms == 2


def test_the_least_recently_used_go_when_it_is_full(tmp_path, folder, analysed, monkeypatch):
    first, second, third = (save(trace(1), tmp_path / name) for name in "abc")
    open_capture(first)
    monkeypatch.setattr(disk_cache, "LARGEST_BYTES", 2.5 * next(folder.iterdir()).stat().st_size)

    for file in (second, first, third, first, second):
        open_capture(file)

    assert analysed == list(map(str, [first, second, third, second]))
    assert len(list(folder.iterdir())) == 2
