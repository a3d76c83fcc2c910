"""`nnxprof run` and `nnxprof demo`, as processes."""

import re
import signal
import subprocess
import time
import urllib.request

import psutil
import pytest

import nnxprof
from nnxprof._cli import main
from support.layers import leaves
from support.scripts import NET, NNXPROF, SCRIPT, run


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
        (["--skip", "1", "--delay", "1", "train.py"], "", 2, "Choose a stretch"),
        (["--steps", "0", "train.py"], "", 2, "would record nothing"),
        (["--skip", "-1", "train.py"], "", 2, "--skip"),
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
