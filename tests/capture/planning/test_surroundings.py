"""What planning does to the process. No compiler is loaded here."""

import sys
import threading
from types import SimpleNamespace

import jax
import pytest

from nnxprof.capture.planning import devices, environment
from nnxprof.capture.planning.target_answers import as_if_on
from nnxprof.processing.hardware.targets import find_target
from nnxprof.report.terminal import progress
from support import compilers


@pytest.fixture
def installed(monkeypatch):
    """As if both extras were, on a machine with no accelerator and nothing set."""
    monkeypatch.setattr(environment, "os", SimpleNamespace(environ={}))
    monkeypatch.setattr(environment, "find_spec", lambda name: True)
    monkeypatch.setattr(environment, "_DEVICE_FILES", {"gpu": (), "tpu": ()})


@pytest.mark.not_on_oldest("it cannot plan")
def test_libtpu_is_told_not_to_look_for_a_cloud_before_it_is_loaded(installed, monkeypatch):
    monkeypatch.setattr(
        devices, "_tpus", lambda target: [environment.os.environ["TPU_SKIP_MDS_QUERY"]]
    )

    assert devices._devices.__wrapped__("v6e-4") == ("1",)
    assert environment.os.environ == {}


def test_a_machine_that_has_the_device_is_given_no_variable(installed, monkeypatch):
    monkeypatch.setitem(environment._DEVICE_FILES, "gpu", (__file__,))

    with environment.compiler_variables("gpu"):
        assert environment.os.environ == {}


@pytest.mark.parametrize("imports", ["nnxprof, jax", "jax, nnxprof"])
def test_jax_starts_quietly_beside_the_compiler_and_a_child_inherits_nothing(imports):
    compilers.require("gpu")
    script = f"import os, {imports}; jax.devices(); print(*[x for x in os.environ if 'JAX_S' in x])"

    done = compilers.run("-c", script, as_installed=True)

    assert done.stdout.split() == []
    assert "Traceback" not in done.stderr


def test_the_programs_output_arrives_untouched_while_it_is_planned():
    compilers.require("gpu")
    script = """if True:
        import os, subprocess, sys, jax, nnxprof
        from absl import logging
        children = []
        def step(x):
            logging.use_absl_handler(), logging.error("MINE")
            print("", file=sys.stderr)
            os.write(2, b"x" * 2_000_000 + b"\\n")
            late = "read go; echo LATE $JAX_SKIP_CUDA_CONSTRAINTS_CHECK. >&2"
            children.append(subprocess.Popen(late, shell=True, stdin=subprocess.PIPE))
            return x @ x
        nnxprof.plan(jax.jit(step), jax.ShapeDtypeStruct((64, 64), "float32"), on="H100")
        children[0].communicate(b"go")
    """

    stderr = compilers.run("-u", "-c", script).stderr

    assert ("] MINE\n\n" + "x" * 2_000_000 in stderr, "LATE .\n" in stderr) == (True, True)


def test_other_threads_still_hear_the_real_backend(monkeypatch):
    monkeypatch.setattr("nnxprof.capture.planning.target_answers.target_devices", lambda target: [])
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


@pytest.mark.not_on_oldest("it cannot plan")
def test_nothing_keeps_the_targets_answers_after_a_plan(tmp_path, monkeypatch):
    devices = [SimpleNamespace(process_index=0)] * 64
    monkeypatch.setattr("nnxprof.capture.planning.target_answers.target_devices", lambda _: devices)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "imported_in_a_step.py").write_text(
        "import functools\n"
        "from jax import device_count\n"
        "AT_IMPORT = device_count()\n"
        "def by_default(count=device_count): return count()\n"
        "@functools.cache\n"
        "def cached(): return device_count()\n"
    )
    real = jax.device_count
    jitted = jax.jit(lambda: jax.device_count())

    def heard():
        import imported_in_a_step as module

        return [module.device_count(), module.by_default(), module.cached(), int(jitted())]

    for _ in range(2):
        with as_if_on(find_target("v6e-64")):
            during = heard()
        module = sys.modules["imported_in_a_step"]

        assert during == [64] * 4
        assert [*heard(), module.AT_IMPORT] == [real()] * 5
        assert module.device_count is jax.device_count is real
        module.cached.cache_clear()


LAZY = """
import functools, jax
COUNT = None
def lazy_global():
    global COUNT
    if COUNT is None:
        COUNT = jax.device_count()
    return COUNT
cached_lambda = functools.cache(lambda: jax.device_count())
class Settings:
    shared = None
    def __init__(self): self._own = None
    @functools.cached_property
    def cached_property(self): return jax.device_count()
    @property
    @functools.lru_cache
    def cached_method(self): return jax.device_count()
    def lazy_attribute(self):
        self._own = self._own or jax.device_count()
        return self._own
    @classmethod
    def lazy_in_the_class(cls):
        cls.shared = cls.shared or jax.device_count()
        return cls.shared
x = Settings()
def heard():
    lazy = lazy_global(), x.lazy_attribute(), x.lazy_in_the_class()
    return [*lazy, cached_lambda(), x.cached_property, x.cached_method]
"""


@pytest.fixture
def on_64_tpus(monkeypatch):
    devices = [SimpleNamespace(process_index=0)] * 64
    monkeypatch.setattr("nnxprof.capture.planning.target_answers.target_devices", lambda _: devices)
    return as_if_on(find_target("v6e-64"))


def test_an_answer_that_was_kept_on_first_use_is_forgotten(on_64_tpus):
    exec(LAZY, module := {"__name__": "settings"})

    with on_64_tpus:
        during = module["heard"]()

    assert (during, module["heard"]()) == ([64] * 6, [jax.device_count()] * 6)


def test_a_backend_that_the_target_lacks_is_unknown(on_64_tpus):
    with on_64_tpus:
        assert len(jax.devices("tpu")) == 64
        with pytest.raises(RuntimeError, match="Unknown backend gpu"):
            jax.local_devices(backend="gpu")
