"""`nnxprof run` on scripts that loop, are ended by a signal, or take a trace of their own."""

import signal

import pytest

import nnxprof
from nnxprof.capture.internals import private_dispatch
from support.layers import leaves
from support.scripts import NET, SCRIPT, run

pytestmark = pytest.mark.long

LOOP = """
import jax, numpy as np
from support.layers import Net, X, forward_step, gradient_step

def numbered(number):  # Each pass leaves its number in the trace.
    with jax.profiler.TraceAnnotation(f"pass {number}."):
        pass

net, prepare = Net(), jax.jit(lambda x: x + 1)
"""


def passes(profile):
    with open(profile._data.hosts[0].file, "rb") as file:
        trace = file.read()
    return [number for number in range(10) if f"pass {number}.".encode() in trace]


@pytest.mark.parametrize(
    "step",
    [
        "train = jax.jit(lambda n, x: n(x)); step = train",
        "step = forward_step()",
        "step = jax.jit(lambda n, x: n(x)).lower(net, X).compile()",
        "step = jax.jit(lambda n, x: jax.debug.callback(lambda: None) or n(x))",
        "def f(n, x):\n    with jax.debug_nans(False): return n(x)\nstep = jax.jit(f)",
    ],
    ids=["jax.jit", "nnx.jit", "ahead of time", "with effects", "debug_nans"],
)
def test_skip_and_steps_count_the_calls_of_the_step(tmp_path, run_here, step):
    script = f"{LOOP}{step}\nfor n in range(10): numbered(n); step(net, X)"

    status, _, err = run_here(script, "--skip", "3", "--steps", "4", "train.py")

    profile = nnxprof.load(tmp_path / "logs")
    assert (status, profile.steps, profile.compile_ms) == (0, 4, 0)
    assert passes(profile) == [3, 4, 5, 6]
    assert "3 to 6, counting from 0" in err


@pytest.mark.parametrize("skip", [0, 1, 2])
def test_preparing_data_and_evaluating_first_are_not_the_step(tmp_path, run_here, skip):
    script = f"""{LOOP}
def tidy(x): return x + 1
def evaluate(net, x): return net(x)
def train(net, x): return jax.grad(lambda net: net(x).sum())(net)
tidy, evaluate, train = map(jax.jit, (tidy, evaluate, train))
for _ in range(5): tidy(X)
for _ in range(3): evaluate(net, X)
for n in range(8): train(net, tidy(X)); numbered(n)
"""

    _, out, err = run_here(script, "--skip", str(skip), "--steps", "3", "train.py")

    assert f"calls of train {skip} to {skip + 2}" in err
    assert "jit_train" in out
    assert nnxprof.load(tmp_path / "logs").select(program="train").steps == 3


@pytest.mark.parametrize("jit", ["jax.jit", "nnx.jit", "equinox.filter_jit"])
def test_two_functions_of_one_name_are_counted_apart(tmp_path, run_here, jit):
    script = f"""{LOOP}
import equinox
from flax import nnx
def make(trains):
    def step(x): return jax.grad(lambda x: net(x).sum())(x) if trains else x.max()
    return {jit}(step)
train, metric = make(True), make(False)
for n in range(10):
    numbered(n), train(X), metric(X), metric(X), metric(X)
"""

    run_here(script, "--skip", "4", "--steps", "4", "train.py")

    assert passes(nnxprof.load(tmp_path / "logs")) == [4, 5, 6, 7]


def test_a_step_that_is_jitted_anew_on_each_pass_is_still_counted(tmp_path, run_here):
    script = f"{LOOP}for n in range(6): numbered(n), jax.jit(lambda x: net(x))(X)"

    run_here(script, "--skip", "2", "--steps", "2", "train.py")

    assert passes(nnxprof.load(tmp_path / "logs")) == [2, 3]


def test_another_jobs_trace_in_the_scripts_logdir_is_left_alone(tmp_path, run_here):
    script = f"""{LOOP}
import pathlib, socket
with jax.profiler.trace("mine"):
    prepare(X)
    (other := pathlib.Path("mine/plugins/profile/other")).mkdir(parents=True)
    (other / f"{{socket.gethostname()}}.xplane.pb").write_bytes(b"another job's")
"""

    run_here(script, "train.py")

    (other,) = (tmp_path / "mine/plugins/profile/other").iterdir()
    assert other.read_bytes() == b"another job's"


def test_the_scripts_own_marks_are_its_steps(tmp_path, run_here):
    script = f"""{LOOP}
step = forward_step()
for n in range(8):
    with jax.profiler.StepTraceAnnotation("train", step_num=100 + n):
        numbered(n), step(net, X), step(net, X)
"""

    run_here(script, "--skip", "2", "--steps", "3", "train.py")

    profile = nnxprof.load(tmp_path / "logs")
    assert passes(profile) == [2, 3, 4]
    assert profile._data.step_numbers == (102, 103, 104)


def test_too_few_steps_are_told(run_here):
    _, out, err = run_here(f"{LOOP}prepare(X), prepare(X)", "--skip", "5", "train.py")

    assert out == ""
    assert "ended after 2 calls of <lambda>. Lower --skip" in err


def test_debug_nans_still_works_while_steps_are_counted(run_here):
    script = """
import jax, jax.numpy as jnp
f = jax.jit(lambda x: jnp.log(x))
with jax.debug_nans(True):
    f(1.0), f(1.0), f(-1.0)
"""

    status, _, err = run_here(script, "--skip", "9", "train.py")

    assert (status, "FloatingPointError" in err) == (1, True)


@pytest.mark.parametrize(
    "own",
    [
        "with jax.profiler.trace('mine'): np.asarray(step(net, X))",
        "jax.profiler.start_trace('mine'); np.asarray(step(net, X)); jax.profiler.stop_trace()",
        "import nnxprof\nwith nnxprof.trace('mine'): step(net, X)",
    ],
)
def test_a_script_keeps_its_own_trace_and_gets_names(tmp_path, run_here, own):
    script = f"{LOOP}step = forward_step(); step(net, X), step(net, X)\n{own}\nstep(net, X)"

    status, out, _ = run_here(script, "train.py")

    theirs = nnxprof.load(tmp_path / "mine")
    assert (status, theirs.steps, set(leaves(theirs))) == (0, 1, NET)
    assert theirs.modules["Net"].params > 0
    assert out == f"{theirs}\n"
    assert nnxprof.load(tmp_path / "logs").steps == 2


TERMINATE = "os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_saves_the_trace_and_still_ends_the_process(tmp_path, name):
    script = f"""{SCRIPT}
import signal
assert signal.getsignal(signal.{name}) is signal.SIG_DFL
{TERMINATE.replace("SIGTERM", name)}
"""

    done = run(tmp_path, script, "train.py")

    assert done.returncode == -getattr(signal, name)
    assert set(leaves(nnxprof.load(tmp_path / "logs"))) == NET


def test_signals_that_are_not_the_jobs_end_leave_it_running(tmp_path):
    script = """
import faulthandler, multiprocessing, os, signal, time
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # So the parent mostly runs first.
for _ in range(50):
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    worker.start(), worker.terminate(), worker.join()
    assert worker.exitcode == -signal.SIGTERM
signal.signal(signal.SIGHUP, lambda *_: print("reloaded"))
signal.signal(signal.SIGUSR2, signal.SIG_IGN)
faulthandler.register(signal.SIGUSR1)
def signal_myself():
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        os.kill(os.getpid(), number)
signal_myself()
worker = multiprocessing.get_context("fork").Process(target=signal_myself)
worker.start(), worker.join()
time.sleep(1)
print(worker.exitcode, signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""

    done = run(tmp_path, script, "train.py")

    assert (done.returncode, done.stdout.split()) == (0, ["reloaded", "reloaded", "0", "set()"])


def test_the_scripts_own_handler_and_status_still_apply(tmp_path):
    script = f"""{SCRIPT}
import signal
def checkpoint(number, frame):
    print("checkpointed", number, flush=True)
    os._exit(42)
assert signal.signal(signal.SIGTERM, checkpoint) is signal.SIG_DFL
assert signal.getsignal(signal.SIGTERM) is checkpoint
{TERMINATE}
"""

    done = run(tmp_path, script, "train.py")

    assert (done.returncode, done.stdout.splitlines()[-1]) == (42, "checkpointed 15")
    assert set(leaves(nnxprof.load(tmp_path / "logs"))) == NET


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os._exit(42)", 42), ("sys.exit(42)", 42), ("os.kill(os.getpid(), 15)", -15)],
)
def test_the_checkpoint_is_written_before_the_trace(tmp_path, ending, status):
    script = f"""{SCRIPT}
import glob, signal
def checkpoint(number, frame):
    signal.signal(number, signal.SIG_DFL)
    time.sleep(1)
    print("traces so far:", glob.glob("logs/*/*/*/*.pb"), flush=True)
    {ending}
signal.signal(signal.SIGTERM, checkpoint)
{TERMINATE}
"""

    done = run(tmp_path, script, "train.py")

    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, "traces so far: []")
    assert set(leaves(nnxprof.load(tmp_path / "logs"))) == NET


@pytest.mark.parametrize("options", [(), ("--steps", "1")], ids=["recording", "after recording"])
def test_sigterm_ends_a_job_that_hangs_in_a_step(tmp_path, options):
    script = f"""{SCRIPT}
import asyncio, signal, threading
loop = asyncio.new_event_loop()  # It takes the wakeup descriptor, and must still hear of signals.
loop.add_signal_handler(signal.SIGUSR1, loop.stop)
os.kill(os.getpid(), signal.SIGUSR1), loop.run_forever()
hang = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.sum() > 0, jax.numpy.abs, x @ x.T))
hang.lower(X).compile()
threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
while True: hang(X)
"""

    done = run(tmp_path, script, *options, "train.py")

    assert done.returncode == -signal.SIGTERM
    assert set(nnxprof.load(tmp_path / "logs").modules) >= NET


@pytest.mark.parametrize("block", ["if True", "with __import__('nnxprof').trace('mine')"])
def test_a_forked_child_saves_nothing(tmp_path, block):
    script = f"""{SCRIPT}
import atexit
{block}:
    step(net, X).block_until_ready()
    if not (child := os.fork()):
        atexit.register(os._exit, 0), sys.exit(0)
    os.waitpid(child, 0), step(net, X)
"""

    done = run(tmp_path, script, "train.py")

    saved = list(tmp_path.rglob("*.xplane.pb"))
    assert done.stderr.count("saved the trace") == len(saved) == (2 if "mine" in block else 1)
    assert done.stdout.count("ms/step") == 1


def test_without_jaxs_hook_the_script_still_runs_and_is_told_why(run_here, monkeypatch):
    monkeypatch.setitem(
        vars(private_dispatch.FEATURES), "missing", {"calls": "api._post_hook_state"}
    )

    status, _, err = run_here(f"{LOOP}prepare(X), prepare(X)", "--skip", "1", "train.py")

    assert status == 0
    assert "has no `_post_hook_state`" in err
