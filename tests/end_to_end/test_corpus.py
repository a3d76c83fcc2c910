"""Every program of the corpus, from the real GPU and TPU compilers, in a simulated trace."""

import functools
import re
from collections import Counter

import jax
import pytest
from flax import nnx

import nnxprof
from nnxprof.processing.base.paths import SPECIAL_ROWS
from nnxprof.processing.profile.ops import op_stats
from nnxprof.processing.program.hlo.read import read_hlo
from nnxprof.processing.program.opcodes import is_collective, parts_inside
from support import compilers, corpus, simulation, workloads
from support.heap import our_peak, totals_of, xlas_peak
from support.sharded import sent
from support.traces import moved, own, profile_of, warning_codes

every_program = pytest.mark.parametrize("name", corpus.NAMES)
every_gpu_program = pytest.mark.parametrize("name", [x for x in corpus.NAMES if "h100" in x])
SECOND_KERNELS = [None, "splitKreduce_kernel", "nvjet_sm90_tss_64x256_64x5_2x1_v_bz_NTN"]


@functools.cache
def labelled(name):
    return profile_of(simulation.trace_of(corpus.read(name)))


@functools.cache
def inspected(workload):
    """The FLOPs of each module in one step, by `inspect`. The loss's depend on the libraries."""
    step, arguments = workloads.WORKLOADS[workload][:2]
    rows = nnxprof.inspect(step, *nnx.eval_shape(lambda: arguments(workloads.Sizes()))).modules
    return {path: row.flops for path, row in rows.items() if path not in SPECIAL_ROWS}


def expansion(compiled, path):
    """How many times over the compiled program does a module's work."""
    if compiled.workload.startswith("tensor") and path.endswith("/head"):
        return compiled.devices  # Each has a copy of it.
    if compiled.workload == "experts" and path.endswith(("/up", "/down")):
        return workloads.EXPERTS  # XLA makes a ragged product dense.
    return 1


def check_executed_flops(compiled, profile):
    ran = own(profile, lambda row: row.flops - row.recompute_flops)
    written = own(profile, lambda row: row.model_flops)
    wrong = sum(abs(ran[path] - written[path] * expansion(compiled, path)) for path in ran)

    assert wrong < 0.01 * sum(ran.values())
    assert all(row.flops_complete for row in profile.modules.values())


def check_memory(compiled, counts_gaps_twice=False):
    totals = totals_of(compiled.hlo_proto)
    expected = dict(compiled.memory)
    if counts_gaps_twice:
        gaps = totals.temp_bytes - xlas_peak(compiled.hlo_proto)
        expected["temp_bytes"] = pytest.approx(expected["temp_bytes"] - gaps, abs=2**15)

    assert {key: getattr(totals, key) for key in expected} == expected
    assert our_peak(compiled.hlo_proto) == pytest.approx(xlas_peak(compiled.hlo_proto), abs=64)


def check_graphs(compiled, graphs, second_kernel=None):
    truth, guess = (
        profile_of(simulation.gpu_trace(compiled, each, second_kernel=second_kernel))
        for each in ("off", graphs)
    )

    assert moved(truth, guess) < 0.002
    assert own(guess, lambda row: row.flops) == pytest.approx(
        own(truth, lambda row: row.flops), abs=9
    )
    assert (guess.steps, warning_codes(guess)) == (2, ["gpu-graphs"])


@every_program
def test_the_flops_that_ran_are_in_the_modules_that_the_jaxpr_has_them_in(name):
    check_executed_flops(corpus.read(name), labelled(name))


@every_program
def test_model_flops_are_inspects(name):
    profile = labelled(name)
    expected = inspected(corpus.read(name).workload)
    calls = profile.steps / corpus.read(name).devices  # The trace has one of the devices.

    assert len(expected) > 7
    assert {path: profile.modules[path].model_flops / calls for path in expected} == pytest.approx(
        expected, rel=0.01
    )


@every_program
def test_the_time_of_an_op_stays_with_the_modules_that_xla_names_in_it(name):
    """The names are read here with a pattern of the test's own.

    A product that XLA merged or renamed belongs to a sibling or a child of the module named, and
    those are checked by their FLOPs. A collective's name says nothing. XLA joins the weights of a
    merged product under the name of the norm that makes its input.
    """
    profile, program = labelled(name), read_hlo(corpus.read(name).hlo_proto)
    ms = Counter()
    for row in op_stats(profile._selected):
        op = program.ops[row.name]
        parts = [op, *(parts_inside(op) if op.calls and op.opcode != "while" else ())]
        names = {"/".join(re.findall(r"([\w.]+)\[[A-Z]", part.op_name)) for part in parts}
        ours = "" if row.path.startswith("[") else row.path.partition("/")[2]
        if row.path == "[unattributed]":
            ms["wrong"] += row.ms
        elif any(names) and not is_collective(op):
            is_moved = row.estimated_flops and any(
                x.startswith(ours.rpartition("/")[0]) for x in names
            )
            is_moved |= "concatenate" in op.name and ours.endswith(("query", "key", "value"))
            ms["right" if ours in names or is_moved else "wrong"] += row.ms

    assert ms["right"] > 0.25 * profile.busy_ms
    assert ms["wrong"] < 0.01 * profile.busy_ms
    assert (profile.steps, warning_codes(profile)) == (2, [])


@every_gpu_program
@pytest.mark.parametrize("graphs", ["as compiled", "one"])
def test_kernels_in_graphs_find_their_modules(name, graphs):
    for second_kernel in SECOND_KERNELS if "cublas" in name else [None]:
        check_graphs(corpus.read(name), graphs, second_kernel)


@every_gpu_program
def test_tuning_changes_neither_the_steps_nor_any_modules_time(name):
    cold, warm = profile_of(simulation.gpu_trace(corpus.read(name), tuning=30)), labelled(name)

    assert cold.steps == warm.steps
    assert own(cold, lambda row: row.total_ms) == pytest.approx(
        own(warm, lambda row: row.total_ms), abs=1e-6
    )
    assert cold.compile_ms > cold.to_dict()["compile_device_ms"] > 30 * 0.31


@every_program
def test_memory_is_xlas(name):
    check_memory(corpus.read(name))


def test_a_sparse_cores_scratch_space_goes_to_the_module_whose_collective_needs_it(tmp_path):
    """It is set aside for the whole run, though this collective is not running at the peak."""
    compiled = corpus.read("tpu7x.fsdp")
    memory = profile_of(simulation.trace_of(compiled), folder=tmp_path).memory()
    outside_the_heap = memory.temp_bytes - xlas_peak(compiled.hlo_proto)
    scratch = next(buffer for buffer in memory.buffers if buffer.shape == "s32[3153920]")

    assert (scratch.path, scratch.kind) == ("Scanned/head", "temporaries")
    assert scratch.bytes == 4 * 3153920
    assert memory.kinds["unused"] < outside_the_heap - scratch.bytes


@pytest.mark.parametrize("name", [x for x in corpus.NAMES if x.endswith(".fsdp")])
def test_a_scanned_layer_has_its_weight_and_the_collectives_that_move_it(name, tmp_path):
    compiled = corpus.read(name)
    profile = profile_of(simulation.trace_of(compiled), folder=tmp_path)
    weights = Counter()
    for buffer in profile.memory().buffers:
        weights[buffer.path] += buffer.bytes * (buffer.kind == "parameters")

    for layer, size in {"attn/query": 1, "attn/key": 1, "attn/out": 1, "mlp/up": 4}.items():
        assert weights[f"Scanned/blocks/{layer}"] == 3 * size * 1024**2 * 4 // compiled.devices
        assert profile.modules[f"Scanned/blocks/{layer}"].collective_ms > 0


@pytest.mark.parametrize("name", [x for x in corpus.NAMES if x.endswith(".fsdp")])
def test_under_fsdp_a_kernel_is_gathered_twice_and_its_gradient_scattered_once(name):
    profile, sizes = labelled(name), Counter()
    for (path, phase, kind), size in sent(profile).items():
        sizes[path, phase == "forward", kind] += size

    layers = dict.fromkeys(("attn/query", "attn/key", "attn/value", "attn/out"), 1)
    for layer, width in (layers | {"mlp/up": 4, "mlp/down": 4}).items():
        path, size = f"blocks/{layer}", 3 * width * 1024**2 * 2
        assert sizes[path, True, "all-gather"] == sizes[path, False, "all-gather"] == size
        padding = 0.125 if name.startswith("v5e") else 0
        assert size <= sizes[path, False, "reduce-scatter"] <= size * (1 + padding)
    devices = corpus.read(name).devices
    assert {(*row.axes, row.group_size) for row in profile.collectives} == {("fsdp", devices)}
    assert [loop.iterations for loop in profile.loops] == [3 * profile.steps] * 2


@pytest.mark.parametrize("name", [x for x in corpus.NAMES if x.endswith(".tensor")])
def test_under_tensor_parallelism_each_half_of_a_block_reduces_once_a_pass(name):
    sizes = {
        (path.split("/")[1], *rest): size for (path, *rest), size in sent(labelled(name)).items()
    }

    assert sizes == {
        (half, phase, "all-reduce"): 8 * 512 * 1024 * 2
        for half in ("attn", "mlp")
        for phase in ("forward", "backward")
    }


@pytest.mark.parametrize("graphs", ["off", "as compiled"])
def test_xlas_own_all_reduce_kernels_are_collectives(graphs):
    compiled = corpus.read("h100-nvlink.tensor-decode")
    profile = profile_of(simulation.gpu_trace(compiled, graphs))
    halves = {row.path.split("/", 2)[2] for row in profile.collectives if row.kind == "all-reduce"}

    assert "kCollectiveKernel" in compiled.thunks
    assert halves == {"attn/out", "mlp/down"}
    assert all(row.ms > 0 for row in profile.collectives)
    assert profile.coverage == 1


@pytest.mark.parametrize(("backend", "name"), [("gpu", "h100-cublas.fsdp"), ("tpu", "v6e.decode")])
def test_todays_compiler_still_agrees(backend, name, tmp_path):
    compilers.require(backend)
    corpus.compile_into(tmp_path, [name])
    compiled = corpus.read(name, tmp_path)

    check_executed_flops(compiled, profile_of(simulation.trace_of(compiled)))
    # As the libtpu of JAX 0.10 does in `memory_analysis()`.
    check_memory(compiled, not compiled.is_gpu and jax.__version_info__ < (0, 11))
    if compiled.is_gpu:
        check_graphs(compiled, "as compiled")


INSPECT = """
import sys, jax, jax.numpy as jnp, nnxprof
from flax import nnx
from support import corpus, workloads

target = sys.argv[1]
one = jax.NamedSharding(jax.sharding.Mesh(corpus.devices_of(target)[:1], "one"), jax.P())
graph, state = nnx.split(nnx.eval_shape(lambda: workloads.MLP(512, nnx.Rngs(0))))
placed = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=one)
arguments = jax.tree.map(placed, (state, jnp.ones((4096, 512))))
step = jax.jit(lambda state, x: nnx.merge(graph, state)(x))
memory = nnxprof.inspect(step, *arguments).memory()
theirs = step.lower(*arguments).compile().memory_analysis()

assert memory.temp_bytes == theirs.temp_size_in_bytes
assert memory.argument_bytes == theirs.argument_size_in_bytes
assert memory.modules["MLP/down"].peak_bytes >= 2048 * 512 * 4
print(target)
"""


@pytest.mark.parametrize(("backend", "target"), [("gpu", "h100"), ("tpu", "v6e")])
def test_inspect_gives_memory_under_each_compiler(backend, target):
    compilers.require(backend)

    assert compilers.run_python("-c", INSPECT, target).split() == [target]
