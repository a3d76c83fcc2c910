"""Files that would cost far more than their size, pipes, and folders that mix runs."""

import gzip
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc

import jax
import numpy as np
import pytest

import nnxprof
from nnxprof.processing.loading.memo import Memo
from support.folders import ROOT

DEMOS = ROOT / "demo_logs"


def demo(name):
    (file,) = (DEMOS / name).rglob("*.xplane.pb")
    return file


def nested(tag, body):
    size, length = len(body), b""
    while size >= 0x80:
        size, length = size >> 7, length + bytes([size & 0x7F | 0x80])
    return bytes([tag]) + length + bytes([size]) + body


def host_plane(body):
    return nested(0x0A, nested(0x12, b"/host:CPU") + body)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gzip.compress(bytes(16 << 20)) * 600, "more than 100 times"),
        (lambda: gzip.compress(b"\n\0" * 1_000_000), "far more planes"),
        (lambda: b"\n\0" * 1_000_000, "far more planes"),
        (lambda: gzip.compress(host_plane(b"\x1a\0" * 1_000_000)), "far more planes"),
        (
            lambda: gzip.compress(host_plane(nested(0x1A, b'"\4\x08\1\x10\1' * 1_000_000))),
            "far more planes",
        ),
    ],
    ids=["zeros", "planes", "plain planes", "lines", "events"],
)
def test_a_small_file_that_would_grow_is_refused_in_little_memory(tmp_path, make, message):
    (file := tmp_path / "x.xplane.pb").write_bytes(make())

    tracemalloc.start()
    try:
        with pytest.raises(nnxprof.NnxprofError, match=message) as error:
            nnxprof.load(file)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert str(error.value).count(str(file)) == 1
    assert peak < 100 << 20


def test_a_trace_reads_from_a_pipe_with_its_details(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[demo("cnn_nnx").read_bytes()]).start()

    piped, stored = nnxprof.load(pipe), nnxprof.load(demo("cnn_nnx"))

    assert piped.busy_ms == stored.busy_ms
    assert piped.memory().total_bytes == stored.memory().total_bytes


def test_the_command_reads_standard_input():
    def report(data):
        command = [sys.executable, "-m", "nnxprof", "report", "-"]
        return subprocess.run(command, input=data, capture_output=True)

    assert b"GPT" in report(gzip.compress(demo("transformer").read_bytes(), 1)).stdout
    assert b"the input from - is not an xplane" in report(b"hello").stderr


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_files_of_different_runs_are_not_averaged(tmp_path, names):
    older, newer = (tmp_path / f"{name}.xplane.pb" for name in names)
    shutil.copy(demo("cnn_nnx"), older)
    shutil.copy(demo("transformer"), newer)

    profile = nnxprof.load(tmp_path)

    assert (profile.hosts, profile.busy_ms) == (1, nnxprof.load(newer).busy_ms)
    assert profile.warnings[0].code == "mixed-runs"
    assert older.name in profile.warnings[0].message


def test_two_runs_of_one_program_a_moment_apart_get_a_warning(tmp_path):
    (both := tmp_path / "both").mkdir()
    step = jax.jit(lambda x: x @ x)
    for name in ("before", "after"):
        with nnxprof.trace(tmp_path / name):
            step(np.ones((8, 8), np.float32))
        shutil.copy(next((tmp_path / name).rglob("*.pb")), both / f"{name}.xplane.pb")

    assert "seem to be of different runs" in nnxprof.load(both).warnings[0].message


def test_what_is_kept_in_memory_is_bounded_in_bytes():
    memo, made = Memo(10, len), []

    for text in ["aaaa", "bbbb", "aaaa", "cccc", "aaaa", "bbbb", "d" * 50, "d" * 50, "aaaa"]:
        memo.get(text, lambda text=text: made.append(text[0]) or text)

    assert "".join(made) == "abcbda"
