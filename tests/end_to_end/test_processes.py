"""Captures that involve another process: a distributed run, and a remote capture."""

import os
import shutil
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest

import nnxprof
from nnxprof.capture.naming import hosts
from support.dashboard import visit_every_view
from support.folders import TESTS
from support.layers import leaves
from support.sharded import sent

pytestmark = pytest.mark.long

NET = {"Net/layers.0/fc", "Net/layers.1/fc"}
ENVIRONMENT = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
ENVIRONMENT["PYTHONPATH"] = str(TESTS)

START = """
import sys, time, jax, nnxprof
address, rank, logdir = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would open sockets of its own.
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from support.layers import Net, X, forward_step
net, step = Net(), forward_step()
"""
WORKER = """
time.sleep(1.5 * rank)  # So that the clock alone would give them different folders.
with nnxprof.trace(logdir):
    step(net, X)
if rank == 0:
    with nnxprof.trace(logdir + "-alone"):
        step(net, X)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_job(script, logdir, before=""):
    address = f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-c", before + START + script, address]
    workers = [subprocess.Popen([*command, str(n), logdir], env=ENVIRONMENT) for n in range(2)]
    try:
        assert [worker.wait(timeout=120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def test_hosts_join_only_the_same_capture(tmp_path):
    script = """
from jax._src.distributed import global_state
from support.layers import gradient_step
train = gradient_step()
meet = lambda name: global_state.client.wait_at_barrier(name, 60_000)
def record(step, logdir, inside=lambda: None):
    with nnxprof.trace(logdir):
        step(net, X), inside()
# Process 0 evaluates while process 1 is already in its training capture.
for each in (step, train) if rank == 0 else (train,):
    record(each, logdir + "/overlapping", lambda: each is train and meet("training"))
# Process 0 records the same step alone, and later both do.
if rank == 0:
    record(train, logdir + "/again")
meet("again"), record(train, logdir + "/again")
with nnxprof.trace(logdir + "/shut down"):
    step(net, X), jax.distributed.shutdown()
"""

    run_job(script, tmp_path)

    def captures(name):
        profiles = map(nnxprof.load, (tmp_path / name / "plugins/profile").iterdir())
        return sorted((x.hosts, "backward" in x.modules["Net"].phases) for x in profiles)

    assert captures("overlapping") == [(1, False), (2, True)]
    assert captures("again") == [(1, True), (2, True)]
    assert captures("shut down") == [(2, False)]


def test_the_processes_of_a_distributed_run_land_in_one_capture(tmp_path, page):
    run_job(WORKER, tmp_path / "logs")

    (folder,) = (tmp_path / "logs/plugins/profile").iterdir()
    assert len(list(folder.iterdir())) == 2
    profile = nnxprof.load(folder)
    assert len(profile._data.hosts) == 2
    assert set(leaves(profile)) == NET
    assert len(nnxprof.load(tmp_path / "logs-alone")._data.hosts) == 1
    visit_every_view(page, profile, tmp_path)


ON_GPUS = """
from jax._src.distributed import global_state
from nnxprof.capture.naming import hosts
hosts._may_use_gpus = lambda: True
compiled = []
def listen(event, seconds, **details):
    if event.endswith("backend_compile_duration"):
        compiled.append(details["fun_name"])
jax.monitoring.register_event_duration_secs_listener(listen)
meet = lambda name: global_state.client.wait_at_barrier(name, 60_000)
"""


def test_on_gpus_a_host_compiles_for_names_only_together_with_the_others(tmp_path):
    script = f"""{ON_GPUS}
jax.config.update("jax_compilation_cache_dir", logdir + "/cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
step(net, X), compiled.clear()
hosts.PATIENCE_S = 0.2
if rank == 0:
    with nnxprof.trace(logdir + "/alone"):
        assert not jax.config.jax_compilation_cache_include_metadata_in_key
        step(net, X)
assert compiled == []
meet("alone")
hosts.PATIENCE_S = 60
with nnxprof.trace(logdir + "/together") if rank == 0 else nnxprof.scopes():
    step(net, X)
assert len(compiled) == 1
meet("together"), nnxprof.enable()
if rank == 0:
    with nnxprof.trace(logdir + "/enabled"):
        step(net, X)
assert len(compiled) == 1
meet("enabled")
"""

    run_job(script, tmp_path)

    alone, together, enabled = (
        nnxprof.load(tmp_path / x) for x in ("alone", "together", "enabled")
    )
    assert any(path.endswith("Linear") for path in alone.modules)
    assert ["`nnxprof.enable()` on every host" in x.message for x in alone.warnings] == [True]
    assert set(leaves(together)) == set(leaves(enabled)) == NET
    assert len(list((tmp_path / "cache").iterdir())) == 1  # The job's own, and no named one.


def test_names_that_were_on_before_the_hosts_joined_go_off_without_the_others(tmp_path):
    before = """
import sys, nnxprof
from nnxprof.capture.naming import hosts
hosts._may_use_gpus, hosts.PATIENCE_S = lambda: True, 0.2
if sys.argv[2] == "0":
    nnxprof.enable()
"""
    script = """
assert "layers.1" not in step.lower(net, X).as_text(debug_info=True).replace("['layers']", "")
from jax._src.distributed import global_state
global_state.client.wait_at_barrier("end", 60_000)
"""

    run_job(script, tmp_path, before)


@pytest.mark.parametrize(
    ("platforms", "files", "expected"),
    [
        ("", [__file__], True),
        ("cuda,cpu", [__file__], True),
        ("tpu", [__file__], False),
        ("", [], False),
    ],
)
def test_gpus_are_known_without_starting_jaxs_backend(monkeypatch, platforms, files, expected):
    monkeypatch.setattr(hosts, "GPU_FILES", files)
    monkeypatch.setattr(hosts, "jax", Mock(config=Mock(values={"jax_platforms": platforms})))

    assert hosts._may_use_gpus() == expected


LOOPBACK = """
import fcntl, socket, struct
with socket.socket() as control:  # A new namespace's loopback is down: SIOCSIFFLAGS, IFF_UP.
    fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))
socket.sethostname("127.0.0.1")
"""


@pytest.fixture
def python_alone():
    """Runs code with loopback as its only network, for servers that choose their own interface."""
    alone = ["unshare", "--map-root-user", "--net", "--uts"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("no network namespace here to keep JAX's servers on 127.0.0.1")

    def run(code, *arguments):
        command = [*alone, sys.executable, "-c", LOOPBACK + code, *arguments]
        subprocess.run(command, env=ENVIRONMENT, check=True, timeout=180)

    return run


SHARDED_WORKER = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 2)
address = "127.0.0.1:9011"
jax.distributed.initialize(
    address, 2, int(sys.argv[1]), coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)
from support.sharded import batch, mesh, network, train
with mesh():
    train(sys.argv[2], network("data"), batch("data"))
"""
BOTH_WORKERS = """
import subprocess, sys
workers = [subprocess.Popen([sys.executable, "-c", sys.argv[1], x, sys.argv[2]]) for x in "01"]
try:
    assert [worker.wait(timeout=150) for worker in workers] == [0, 0]
finally:
    for worker in workers:
        worker.kill()
"""


def test_collectives_between_processes_belong_to_their_layers(python_alone, tmp_path):
    python_alone(BOTH_WORKERS, SHARDED_WORKER, tmp_path)

    profile = nnxprof.load(tmp_path)
    assert (profile.hosts, profile.devices) == (2, 4)
    assert sent(profile) == {
        (f"layers.{n}/{name}", "backward", "all-reduce"): 64 * 128 * 4
        for n in range(3)
        for name in ("up", "down")
    }
    assert {(*row.axes, row.group_size) for row in profile.collectives} == {("x", 4)}


SERVED = """
import sys, threading, jax, nnxprof
from jax.collect_profile import collect_profile
from support.layers import Net, X, forward_step

nnxprof.enable()
net, step = Net(), forward_step()
step(net, X)
jax.profiler.start_server(9012)
arguments = (9012, 300, "127.0.0.1", sys.argv[1], True, {"python_tracer_level": 0})
client = threading.Thread(target=collect_profile, args=arguments)
client.start()
while client.is_alive():
    step(net, X).block_until_ready()
    client.join(0.01)
"""


def test_a_remote_capture_has_module_names_after_enable(python_alone, tmp_path):
    python_alone(SERVED, tmp_path)

    profile = nnxprof.load(tmp_path)
    assert set(leaves(profile)) == NET
    assert profile.modules["Net/layers.0"].class_name == "Layer"
