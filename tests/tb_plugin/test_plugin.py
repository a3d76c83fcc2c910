import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fsspec
import pytest

from nnxprof.processing.loading import discovery
from nnxprof.processing.loading.capture import capture_bytes, open_capture
from nnxprof.tb_plugin import index
from support import outputs
from support.dashboard import SAVED, stack_trace
from support.traces import save

TRACE = stack_trace(steps=1, devices=1)


class Served(outputs.Served):
    def busy_ms(self, capture):
        return self.get("/view", name="modules", capture=capture)["busy_ms"]


@pytest.fixture
def loads(monkeypatch):
    """Watches the real loader. Runs named "slow" wait for `gate`."""
    seen = SimpleNamespace(runs=[], profiles=[], gate=threading.Event())
    real = index.open_capture

    def load(capture, cache, progress):
        seen.runs.append(capture.run)
        if capture.run == "slow":
            progress(1, 4)
            seen.gate.wait()
        opened = real(capture, cache=cache)
        seen.profiles.append(weakref.ref(opened.profile))
        return opened

    monkeypatch.setattr(index, "open_capture", load)
    yield seen
    seen.gate.set()


def test_the_tab_is_active_with_captures_and_for_its_hint_in_an_empty_logdir(tmp_path):
    served = Served(tmp_path / "not made yet")
    assert served.plugin.is_active()

    (tmp_path / "not made yet").mkdir()
    (tmp_path / "not made yet" / "events.out.tfevents.1").touch()

    assert not served.plugin.is_active()
    assert served.get("/captures")["captures"] == []

    save(TRACE, tmp_path / "not made yet")

    assert served.plugin.is_active()
    assert served.get("/captures")["captures"] == [SAVED]


def test_logdir_spec_names_its_runs_and_one_bad_folder_hides_no_other(tmp_path):
    save(TRACE, tmp_path / "a" / "train")
    save(TRACE, tmp_path / "b:c")
    served = Served(spec=f"x:nosuchscheme://logs,one:{tmp_path}/a,{tmp_path}/b:c")

    listing = served.get("/captures")

    assert served.plugin.is_active()
    assert listing["captures"] == [f"one/train/{SAVED}", f"{tmp_path}/b:c/{SAVED}"]
    assert listing["outside_xprof"] == listing["captures"]
    assert ["nosuchscheme" in problem for problem in listing["problems"]] == [True]


def test_two_captures_of_one_name_are_both_listed(tmp_path):
    save(TRACE, tmp_path)
    (tmp_path / SAVED).mkdir()
    (tmp_path / SAVED / "host.xplane.pb").write_bytes(stack_trace(slow_ms=10))
    served = Served(tmp_path)

    assert sorted(map(served.busy_ms, served.get("/captures")["captures"])) == [19, 27]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_run_whose_name_is_not_utf_8_opens(tmp_path):
    save(TRACE, tmp_path / os.fsdecode(b"caf\xe9"))

    assert Served(tmp_path).busy_ms(f"caf?/{SAVED}") == 19


def test_a_logdir_may_be_any_fsspec_url():
    system = fsspec.filesystem("memory")
    system.pipe(f"/plugin-logs/train/plugins/profile/{SAVED}/host.xplane.pb", TRACE)
    try:
        served = Served("memory://plugin-logs")

        assert served.plugin.is_active()
        assert served.busy_ms(f"train/{SAVED}") == 19
        assert served.get("/view", name="timeline", capture=f"train/{SAVED}")["extent_ms"] == [
            0,
            19,
        ]
    finally:
        system.rm("/plugin-logs", recursive=True)


def test_a_logdir_may_be_a_bucket(bucket):
    bucket.pipe_file(f"traces/logs/train/plugins/profile/{SAVED}/host.xplane.pb", TRACE)

    served = Served("s3://traces/logs")

    assert served.plugin.is_active()
    assert served.busy_ms(f"train/{SAVED}") == 19


@pytest.mark.parametrize("run", ["", "train/", None])
def test_a_bucket_with_checkpoints_is_not_listed_at_every_refresh(bucket, monkeypatch, run):
    bucket.pipe_file("traces/logs/checkpoints/1/weights", b"0")
    if run is not None:
        bucket.pipe_file(f"traces/logs/{run}plugins/profile/{SAVED}/host.xplane.pb", TRACE)
    listed, walk = [], discovery._walk_bucket
    monkeypatch.setattr(discovery, "_walk_bucket", lambda root: listed.append(root) or walk(root))
    monkeypatch.setattr(index, "_PATIENCE_S", 60)
    plugin = Served("s3://traces/logs").plugin

    assert [plugin.is_active() for _ in range(5)] == [run is not None] * 5
    assert listed.count("s3://traces/logs") == (run != "")


def test_a_bad_capture_hides_no_other_and_is_read_again_once_whole(tmp_path):
    save(TRACE, tmp_path / "good")
    save(b"", tmp_path / "late")
    served = Served(tmp_path)

    assert "empty" in served.get("/view", name="overview", capture=f"late/{SAVED}")["error"]
    assert served.busy_ms(f"good/{SAVED}") == 19

    save(TRACE, tmp_path / "late")
    assert served.busy_ms(f"late/{SAVED}") == 19
    save(stack_trace(slow_ms=10), tmp_path / "late")
    served.get("/captures")  # As the reload button does.
    assert served.busy_ms(f"late/{SAVED}") == 27


def test_nothing_outside_the_logdir_is_served(tmp_path):
    save(TRACE, tmp_path / "logs")
    outside = save(TRACE, tmp_path / "other")
    served = Served(tmp_path / "logs")

    assert sorted(served.apps) == ["/captures", "/index.js", "/view"]
    for name in (f"../other/{SAVED}", "../other", str(outside), outside.as_uri(), "", ".", "*"):
        for query in ({"capture": name}, {"capture": SAVED, "baseline": name}):
            assert "no capture" in served.get("/view", name="modules", **query)["error"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"name": "nothing"}, "no view"),
        ({"name": "compare"}, "no view"),
        ({"name": "modules", "phase": "sideways"}, "No phase"),
        ({"name": "modules", "device": "TPU:9"}, "No device"),
        ({"name": "modules", "step": "1.5"}, "no value for step"),
        ({"name": "modules", "step": "9" * 30}, "no value for step"),
        ({"name": "details", "path": "Net/haed"}, "Net/head"),
        ({"name": "timeline", "start_ms": "nan"}, "no value for start_ms"),
        ({"name": "timeline", "start_ms": "5", "end_ms": "5"}, "must end after"),
    ],
)
def test_a_bad_request_is_told_why(tmp_path, query, message):
    save(TRACE, tmp_path)

    assert message in Served(tmp_path).get("/view", capture=SAVED, **query)["error"]


def test_twenty_requests_at_once_read_a_capture_once_and_hold_up_no_other(tmp_path, loads):
    save(stack_trace(steps=20, devices=1), tmp_path / "slow")
    save(TRACE, tmp_path / "quick")
    served = Served(tmp_path)
    queries = [{"name": "modules", "capture": f"slow/{SAVED}", "step": step} for step in range(20)]

    with ThreadPoolExecutor(20) as pool:
        waiting = list(pool.map(lambda query: served.once("/view", **query), queries))
        assert {response.status_code for response in waiting} == {202}
        assert served.busy_ms(f"quick/{SAVED}") == 19
        assert served.once("/view", **queries[0]).json == {"done": 1, "total": 4}

        loads.gate.set()
        answers = list(pool.map(lambda query: served.get("/view", **query), queries))

    assert [answer["busy_ms"] for answer in answers] == [19] * 20
    assert loads.runs == ["slow", "quick"]


def test_few_captures_stay_in_memory_however_many_are_opened(tmp_path, loads, monkeypatch):
    for number in range(20):
        save(TRACE, tmp_path / str(number))
    monkeypatch.setattr(index, "_PROFILES_BYTES", 6.5 * capture_bytes(open_capture(tmp_path)))
    served = Served(tmp_path)

    for capture in served.get("/captures")["captures"]:
        for name in ("timeline", "graph"):
            assert "error" not in served.get("/view", name=name, capture=capture)

    gc.collect()
    assert [profile() is not None for profile in loads.profiles] == [False] * 14 + [True] * 6


def test_the_plugin_never_imports_jax_and_tensorboard_starts_without_our_dependencies(logdir):
    script = """
import sys
from nnxprof.tb_plugin import ModulesPlugin
assert not {"nnxprof.report", "rich", "platformdirs"} & set(sys.modules)

from tensorboard.plugins.base_plugin import TBContext
from werkzeug.test import Client
view = Client(ModulesPlugin(TBContext(logdir=sys.argv[1])).get_plugin_apps()["/view"])
for name in ("overview", "modules", "details", "ir", "timeline", "graph", "memory", "compare"):
    query = {"name": name, "capture": "deep/gpt/first", "baseline": "deep/gpt/first"}
    while (status := view.get(query_string=query).status_code) == 202:
        pass
    assert status == 200, name
assert not {"jax", "jaxlib", "flax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, logdir], check=True)
