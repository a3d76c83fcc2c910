import gc
import itertools
import os
import socket
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import fsspec
import pytest
from hypothesis import settings

import nnxprof
from nnxprof._cli import main

# Before JAX starts. Unsharded work still runs on the first device alone.
PLATFORM = os.environ.setdefault("JAX_PLATFORMS", "cpu").partition(",")[0]
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
if PLATFORM == "cpu":
    # Most of the tests' time is LLVM's. This leaves XLA's passes, and the programs, as they are.
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {flags}"
else:
    os.environ["JAX_PLATFORMS"] = f"{PLATFORM},cpu"  # Callbacks and some tests need the CPU too.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the device.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # Tests compare values.

SLOWEST = ("test_planning_tutorial", "test_cures", "test_added_remat", "test_advice", "test_tuning")

pytest_plugins = ["support.dashboard_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if "browser" in item.fixturenames:
        item.add_marker("browser")


def pytest_collection_modifyitems(items):
    """Start with the slowest files and then the largest, so that the workers end together."""
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.stem not in SLOWEST, -sizes[item.path], item.path))


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through every library that the tests import.


def pytest_runtest_setup(item):
    for mark in item.iter_markers("only_on_cpu"):
        if PLATFORM != "cpu":
            pytest.skip(mark.args[0])
    for mark in item.iter_markers("not_on_oldest"):
        if version("jax").startswith("0.8."):
            pytest.skip(mark.args[0])
    for mark in item.iter_markers("devices"):
        import jax

        if jax.device_count() != mark.args[0]:
            pytest.skip(f"it is written for {mark.args[0]} devices")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's own cache."""
    os.environ["NNXPROF_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_traces():
    """The folder of real GPU, TPU and old CPU traces, which are not ours to commit."""
    folder = os.environ.get("NNXPROF_TEST_TRACES")
    if not folder:
        pytest.skip("NNXPROF_TEST_TRACES does not name a folder of real traces")
    return Path(folder)


@pytest.fixture
def bucket(monkeypatch):
    """An S3 server on this machine. The explicit settings keep every request there."""
    from moto.server import ThreadedMotoServer

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    settings = {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://127.0.0.1:{port}"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    system = fsspec.filesystem("s3")
    system.call_s3("create_bucket", Bucket="traces")
    yield system
    system.rm("traces", recursive=True)
    server.stop()


@pytest.fixture
def nnxprof_command(capsys):
    """Runs the command line, and returns its exit status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def record(tmp_path):
    """`record(function, *arguments)` is the profile of one real call."""
    runs = itertools.count()

    def record(function, *arguments, **options):
        with nnxprof.trace(tmp_path / f"run{next(runs)}", **options) as recording:
            function(*arguments)
        assert [x.message for x in recording.profile.warnings if x.code == "naming-failed"] == []
        return recording.profile

    return record


@pytest.fixture
def compiles():
    """Grows by one for each program that JAX compiles."""
    import jax

    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    from nnxprof.capture.internals import releases

    releases.unregister("event_duration", listen)
