"""`nnxprof plan` leaves a script's files alone, and plans what the script would run."""

import json

import psutil
import pytest

import nnxprof
from support import compilers

MIB = 1 << 20

# Whatever runs once the step is being traced for its plan leaves its name in the folder "ran".
SAVING = """
import atexit, multiprocessing, os, pathlib, signal, subprocess, sys, threading, time
here = pathlib.Path(__file__).parent
(here / "ran").mkdir()
def save(who):
    if (here / "planning").exists():
        (here / "ran" / who).touch()
def keep_saving(who):
    for _ in range(6000):
        save(who), time.sleep(0.01)
def mark_the_second_tracing(tracings=[]):
    tracings.append(1)
    (here / "reached").touch()
    if len(tracings) == 2:
        (here / "planning").touch(), time.sleep(0.1)
atexit.register(save, "atexit")
signal.signal(signal.SIGALRM, lambda *_: save("alarm")), signal.setitimer(0, 0.01, 0.01)
"""

BUSY = f"""{SAVING}
def work():
    signal.signal(signal.SIGTERM, lambda *_: (here / "ran/terminated").touch())
    keep_saving("worker")
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
daemon = subprocess.run("sleep 60 >/dev/null 2>&1 & echo $!", shell=True, capture_output=True)
threading.Thread(target=keep_saving, args=["thread"]).start()

short_lived = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
short_lived.start(), short_lived.terminate(), short_lived.join()

os.environ["JAX_PLATFORMS"] = "cuda"
from settings import DTYPE, KERNEL
import json, logging, jax, jax.numpy as jnp, optax
from flax import linen as nn
jax.config.update("jax_platforms", "cuda,cpu")
class Saving(logging.Handler):
    def emit(self, record): save("logging")
logging.getLogger("jax").addHandler(Saving()), logging.getLogger("jax").setLevel("DEBUG")
jax.distributed.initialize("127.0.0.1:1", 2, 1)
gpu, (cpu,) = jax.devices("gpu")[0], jax.devices("cpu")
heard = [jax.device_count(), gpu.platform, gpu.device_kind, gpu.compute_capability, cpu.platform]
try:
    heard.append(len(jax.devices("tpu")))
except RuntimeError:
    heard.append("no tpu")
limit = gpu.memory_stats()["bytes_limit"]
(here / "facts").write_text(json.dumps([heard, limit, worker.pid, int(daemon.stdout)]))

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        q = nn.Dense(1024, dtype=DTYPE, use_bias=False)(x).reshape(-1, 128, 8, 128)
        return jax.nn.dot_product_attention(q, q, q, implementation=KERNEL)

mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
put = lambda x, *spec: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
x = put(jnp.ones((2, 128, 1024)), "data")
params = put(Net().init(jax.random.key(0), jnp.ones((1, 128, 1024))))
nn.Dense(2).tabulate(jax.random.key(0), jnp.ones(2), compute_vjp_flops=True)
moments = lambda: optax.adam(1e-3).init(params)[0]
opt_state = put(moments().mu), put(moments().nu, "data")
with jax.default_device(cpu):
    corpus = jnp.ones((4096, 4096))

@jax.jit
def gradient(params, x):
    mark_the_second_tracing()
    return jax.grad(lambda params: Net().apply(params, x).astype(jnp.float32).sum())(params)

os.chdir(here / "ran")
sys.stdout = open(here / "log", "w")
print("step,loss")
os.dup2(subprocess.Popen("cat", stdin=subprocess.PIPE).stdin.fileno(), 1)

# Orbax deletes the old checkpoint at once, and this one is not done before the step is reached.
import orbax.checkpoint as ocp
def slowly(handler, directory, finalize=ocp.StandardCheckpointHandler.finalize):
    while not (here / "reached").exists():
        time.sleep(0.01)
    time.sleep(1), finalize(handler, directory)
ocp.StandardCheckpointHandler.finalize = slowly
(here / "checkpoint").mkdir()
saver = ocp.StandardCheckpointer()
saver.save(here / "checkpoint", {{"step": 7}}, force=True)
signal.signal(signal.SIGCHLD, lambda *_: (here / "ran/child ended").touch())
try:
    gradient.trace(params, x).lower()
except BaseException:
    save("except")
finally:
    save("finally")
"""
SETTINGS = """
import jax.numpy as jnp
from jax import default_backend
DTYPE, KERNEL = (jnp.bfloat16, "cudnn") if default_backend() == "gpu" else (jnp.float32, "xla")
"""


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    compilers.require("gpu")
    folder = tmp_path_factory.mktemp("busy")
    (folder / "train.py").write_text(BUSY), (folder / "settings.py").write_text(SETTINGS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        output = compilers.run("-m", "nnxprof", "plan", "--on=2xH100", "--logdir=logs", "train.py")
    return folder, output.stdout, nnxprof.load(folder / "logs")


def test_none_of_the_scripts_code_runs_after_its_step_and_no_process_is_left(busy):
    folder, printed, _ = busy
    *_, worker, daemon = json.loads((folder / "facts").read_text())

    assert (folder / "planning").exists()
    assert list((folder / "ran").iterdir()) == []
    assert printed.startswith("Predicted for 2 × H100")
    left = [psutil.Process(x) for x in (worker, daemon) if psutil.pid_exists(x)]
    assert [x for x in left if x.status() != psutil.STATUS_ZOMBIE] == []


def test_what_the_script_began_to_write_before_its_step_is_whole(busy):
    import orbax.checkpoint as ocp

    assert (busy[0] / "log").read_text() == "step,loss\n"
    assert ocp.StandardCheckpointer().restore(busy[0] / "checkpoint") == {"step": 7}


def test_the_script_hears_of_the_target_while_it_sets_up(busy):
    folder, _, plan = busy
    heard, limit, *_ = json.loads((folder / "facts").read_text())

    assert heard == [2, "gpu", "NVIDIA H100 80GB HBM3", "9.0", "cpu", "no tpu"]
    # A pool that may grow to the whole device has a limit above what CUDA leaves it.
    assert limit - plan.memory().total_bytes - plan.headroom_bytes in (0, 512 * MIB)
    assert "bf16" in str(plan.modules["Net/Dense_0"].outputs)
    assert "stand-in" in [x.code for x in plan.warnings]


def test_what_the_script_holds_on_its_devices_counts_and_what_is_on_the_host_does_not(busy):
    memory, warnings = busy[2].memory(), busy[2].warnings

    assert memory.kinds["optimizer_state"] == (4 + 2) * MIB  # One moment is split in two.
    assert memory.total_bytes < 40 * MIB
    assert ["`opt_state`" in x.message for x in warnings if x.code == "script"] == [True]


def test_a_pmap_step_on_another_thread_is_planned_while_the_main_one_stands_still(tmp_path):
    compilers.require("gpu")
    script = f"""{SAVING}
import jax, numpy as np
from flax import linen as nn, jax_utils
model, x = nn.Dense(64), np.ones((jax.local_device_count(), 8, 64), np.float32)
params = jax_utils.replicate(model.init(jax.random.key(0), x[0]))
def step(params, x):
    mark_the_second_tracing()
    return jax.lax.pmean(jax.grad(lambda params: model.apply(params, x).sum())(params), "i")
threading.Thread(target=jax.pmap(step, "i", backend="gpu"), args=[params, x]).start()
keep_saving("main")
"""
    (tmp_path / "train.py").write_text(script)

    compilers.run(
        "-m", "nnxprof", "plan", "--on=2xH100", "--logdir", tmp_path, tmp_path / "train.py"
    )

    plan = nnxprof.load(tmp_path)
    assert list((tmp_path / "ran").iterdir()) == []
    assert (plan.devices, plan.modules["Dense"].params) == (2, 65 * 64)
    assert {row.kind for row in plan.collectives} == {"all-reduce"}


TRYING = """
import os, pathlib, signal, time, jax, jax.numpy as jnp
from jax.experimental import pallas
gradient, w = jax.grad(lambda w: (w @ w).sum()), jnp.ones((8, 8))
mesh, P = jax.sharding.Mesh(jax.devices(), "data"), jax.P
try:
    {}
finally:
    pathlib.Path(__file__).with_name("checkpoint").touch()
"""
SIGNALLED = (
    "signal.signal(signal.{0}, lambda *_: exit()), os.write(2, b'signalled'), "
    "signal.raise_signal(signal.{0}), time.sleep(60)"
)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gradient(w)", "Jit the whole step"),
        ("jax.lax.scan(lambda w, _: (jax.jit(gradient)(w), 0), w, length=2)", "Jit the whole step"),
        ("pallas.pallas_call(lambda x, y: None, out_shape=w)(w)", "cannot be compiled for the CPU"),
        ("jax.jit(lambda w: gradient(w) @ w[:3])(w)", "TypeError: dot_general"),
        (SIGNALLED.format("SIGINT"), "signalled$"),
        (SIGNALLED.format("SIGTERM"), "signalled$"),
        ("jax.shard_map(jax.jit(gradient), mesh=mesh, in_specs=P(), out_specs=P())(w)", "Jit the"),
    ],
    ids=["no jit", "eager loop", "kernel", "step raises", "Ctrl-C", "SIGTERM", "eager shard_map"],
)
def test_a_script_that_is_not_planned_is_stopped_before_it_saves(tmp_path, line, message):
    compilers.require("gpu")
    (tmp_path / "train.py").write_text(TRYING.format(line))

    with pytest.raises(RuntimeError, match=message):
        compilers.run("-m", "nnxprof", "plan", "--on=H100", tmp_path / "train.py")

    assert not (tmp_path / "checkpoint").exists()
