"""What planning does to the process. No compiler is loaded here."""

import os
import threading
from types import SimpleNamespace

import jax
import pytest

from nnxprof.capture.planning import devices, environment
from nnxprof.capture.planning.logs import without_xla_logs
from nnxprof.capture.planning.pretence import as_if_on
from nnxprof.processing.targets import find_target
from nnxprof.report.terminal import progress


@pytest.fixture
def installed(monkeypatch):
    """As if both extras were, on a machine with no accelerator and nothing set."""
    monkeypatch.setattr(environment, "os", SimpleNamespace(environ={}))
    monkeypatch.setattr(environment, "find_spec", lambda name: True)
    monkeypatch.setattr(environment, "_DEVICE_FILES", {"gpu": (), "tpu": ()})


def test_libtpu_is_told_not_to_look_for_a_cloud_before_it_is_loaded(installed, monkeypatch):
    monkeypatch.setattr(
        devices, "_tpus", lambda target: [environment.os.environ["TPU_SKIP_MDS_QUERY"]]
    )

    assert devices._devices.__wrapped__("v6e-4") == ("1",)
    assert environment.os.environ == {}


def test_jax_is_prepared_only_where_it_would_load_a_compiler_with_no_device(installed, monkeypatch):
    monkeypatch.setitem(environment._DEVICE_FILES, "tpu", (__file__,))
    environment.prepare_for_jax()
    assert list(environment.os.environ) == ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"]

    environment.os.environ = {"JAX_PLATFORMS": "cpu"}
    environment.prepare_for_jax()
    assert list(environment.os.environ) == ["JAX_PLATFORMS"]


def test_only_xlas_logs_are_kept_from_standard_error(capfd):
    with without_xla_logs():
        os.write(2, b"E1225 16:20:01.542873   15479 hlo_remat.cc:904] Can't reduce\n  memory\n")
        os.write(2, b"the user's\n")
        os.write(2, b"F1225 16:20:01.542873   15479 x.cc:1] Check failed\n")
    os.write(2, b"after\n")

    assert [line[:5] for line in capfd.readouterr().err.splitlines()] == ["the u", "F1225", "after"]


def test_other_threads_still_hear_the_real_backend():
    heard = []
    with as_if_on(find_target("v6e-4")):
        thread = threading.Thread(target=lambda: heard.append(jax.default_backend()))
        thread.start()
        thread.join()
        heard.append(jax.default_backend())

    assert heard == [jax.default_backend(), "tpu"]


def test_long_work_shows_its_stage(monkeypatch):
    class Log(list):
        written = threading.Event()
        write, isatty = list.append, lambda self: False

        def flush(self):
            if "Compiling" in self[-1]:
                self.written.set()

    monkeypatch.setattr("sys.stderr", log := Log())
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_LATER_LINE_SECONDS", 0.01)
    with progress.elapsed_time("for 8 × H100") as on_stage:
        on_stage("Compiling step")
        assert log.written.wait(30)

    assert any(line.startswith("nnxprof: Compiling step for 8 × H100, ") for line in log)
