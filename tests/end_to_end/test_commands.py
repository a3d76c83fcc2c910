"""`nnxprof run` and `nnxprof demo`, as processes."""

import os
import re
import signal
import subprocess
import sys
import time
import traceback
import urllib.request

import psutil
import pytest

import nnxprof
from nnxprof._cli import main
from support.folders import TESTS
from support.layers import leaves

NNXPROF = [sys.executable, "-c", "import sys; from nnxprof._cli import main; sys.exit(main())"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(TESTS)}
NET = {"Net/layers.0/fc", "Net/layers.1/fc"}
SCRIPT = """
import os, sys, time
os.environ["JAX_NUM_CPU_DEVICES"] = "3"
import jax
jax.config.update("jax_platforms", "cpu")
from support.layers import Net, X, forward_step
net, step = Net(), forward_step()
step(net, X)
print(__name__, jax.device_count(), sys.argv[1:], flush=True)
"""


def run(folder, script, *arguments):
    (folder / "train.py").write_text(script)
    command = [*NNXPROF, "run", *arguments]
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=120
    )


def test_a_script_keeps_its_arguments_settings_output_and_status(tmp_path):
    done = run(tmp_path, SCRIPT + "sys.exit(7)", "train.py", "--logdir", "x", "--", "-m")

    assert done.returncode == 7
    assert done.stdout.startswith("__main__ 3 ['--logdir', 'x', '--', '-m']\n")
    assert "layers.1 (Layer)" in done.stdout
    assert set(leaves(nnxprof.load(tmp_path / "logs"))) == NET


def test_ctrl_c_saves_the_trace_of_a_module(tmp_path):
    interrupt = (
        "import signal; signal.signal(2, signal.default_int_handler); os.kill(os.getpid(), 2)"
    )

    done = run(tmp_path, f"{SCRIPT}{interrupt}; time.sleep(60)", "--logdir", "out", "-m", "train")

    assert done.returncode == 130
    assert set(leaves(nnxprof.load(tmp_path / "out"))) == NET


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """`nnxprof run` in this process, where JAX is already loaded: its status, output and errors."""

    def run_here(script, *arguments):
        (tmp_path / "train.py").write_text(script)
        try:
            return main(["run", *arguments]), *capsys.readouterr()
        except SystemExit as refusal:
            return refusal.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", traceback.print_exception)
    return run_here


def test_delay_and_duration_choose_a_stretch_and_an_exception_keeps_it(tmp_path, run_here):
    script = """
import glob, time, jax, numpy as np
from nnxprof.capture.internals.private_jax import is_profiling

x = np.ones((64, 64))
middle, late = (jax.jit(jax.named_scope(name)(lambda x: x @ x)) for name in ("middle", "late"))
middle(x)
give_up = time.monotonic() + 60
while not is_profiling() and time.monotonic() < give_up:
    time.sleep(0.01)
print(time.monotonic())
while is_profiling() and time.monotonic() < give_up:
    middle(x).block_until_ready()
    time.sleep(0.01)
while not glob.glob("logs/**/*.pb", recursive=True) and time.monotonic() < give_up:
    time.sleep(0.01)
late(x)
raise KeyError("mine")
"""
    start = time.monotonic()

    status, out, err = run_here(script, "--delay", "1", "--duration", "1", "train.py")

    assert status == 1
    assert float(out.split()[0]) >= start + 1
    assert re.search(r'last\):\n  File ".*train.py".*\n.*\nKeyError', err)
    assert set(leaves(nnxprof.load(tmp_path / "logs"))) == {"middle"}


@pytest.mark.parametrize(
    ("arguments", "script", "status", "message"),
    [
        (["train.py"], "import json", 0, "has to run JAX"),
        (["train.py"], "raise SystemExit('bad flag')", 1, "bad flag"),
        (["--delay", "99", "train.py"], "", 0, "before --delay had passed"),
        (["--delay", "nan", "train.py"], "", 2, "not a number of seconds"),
        (["missing.py"], "", 2, "does not exist"),
        (["-m", "missing"], "", 2, "No module named missing"),
        (["--logdir", "train.py/logs", "train.py"], "print('ran')", 2, "Cannot write a trace"),
        ([], "", 2, "Nothing to run"),
    ],
)
def test_run_says_why_there_is_no_table(run_here, arguments, script, status, message):
    result, out, err = run_here(script, *arguments)

    assert (result, out) == (status, "")
    assert message in err
    assert "Traceback" not in err


def test_the_demo_prints_its_table_and_serves_it_on_localhost(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*NNXPROF, "demo", "--port", "0"], cwd=tmp_path, **pipes) as demo:
        try:
            url = next(m[0] for line in demo.stderr if (m := re.search(r"http://[^#]+", line)))
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            plugins = direct.open(f"{url}data/plugins_listing", timeout=60).read()
            sockets = psutil.Process(demo.pid).net_connections()
            demo.send_signal(signal.SIGTERM)
            table = demo.stdout.read()
        finally:
            demo.kill()

    assert b'"nnxprof"' in plugins
    assert {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert "blocks.* (Block) ×3" in table
    assert nnxprof.load(tmp_path / "logs/demo").steps == 5


def test_the_demo_refuses_a_port_that_cannot_be(capsys):
    assert main(["demo", "--port", "70000"]) == 2
    assert "no port 70000" in capsys.readouterr().err
