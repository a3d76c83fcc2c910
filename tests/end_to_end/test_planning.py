"""`nnxprof.plan` with the real compilers, in a process that has set nothing and started on CPU."""

import json
import re

import jax
import pytest

import nnxprof
from support import compilers, plans
from support.traces import warning_codes

GIB = 2**30
USABLE_GIB = 78.6 if jax.__version_info__ >= (0, 12, 1) else 59.3  # Of 80 GB.
NO_TPU = compilers.why_unusable("tpu")
on_tpu = pytest.mark.skipif(bool(NO_TPU), reason=NO_TPU or "")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    compilers.require("gpu")
    made = tmp_path_factory.mktemp("plans")
    done = compilers.run(plans.__file__, made, *([] if NO_TPU else ["--tpu"]), as_installed=True)
    (made / "stderr").write_text(done.stderr)
    return made


@pytest.fixture(scope="module")
def facts(folder):
    return json.loads((folder / "facts.json").read_text())


@pytest.mark.parametrize("name", ["data", pytest.param("tpu-data", marks=on_tpu)])
def test_memory_totals_are_those_of_memory_analysis(folder, facts, name):
    memory = nnxprof.load(folder / name).memory()

    assert {kind: getattr(memory, kind) for kind in facts[name]} == facts[name]
    assert memory.modules["Net/fc"].kinds["parameters"] == 4 * 1024**2
    assert memory.modules["Net/fc"].kinds["optimizer_state"] == 8 * 1024**2


def test_a_plan_is_one_predicted_step_on_every_device(folder):
    plan = nnxprof.load(folder / "data")
    (reduction,) = plan.collectives

    assert (plan.predicted, plan.fits, plan.steps, plan.hosts, plan.devices) == (
        True,
        True,
        1,
        2,
        16,
    )
    assert plan.headroom_bytes == plan.to_dict()["usable_bytes"] - plan.memory().total_bytes
    assert plan.to_dict()["usable_bytes"] / GIB == pytest.approx(USABLE_GIB, abs=0.05)
    assert 0 < plan.floor_ms < plan.wall_ms
    assert plan.modules["Net/fc"].model_flops == 4 * 256 * 1024**2
    assert (reduction.path, reduction.kind, reduction.axes) == ("Net/fc", "all-reduce", ["data"])
    assert plan.modules["Net/fc"].weights[0].spec == "P()"
    assert plan.warnings == []


def test_a_plan_that_does_not_fit_names_the_fewest_cures(folder):
    plan = nnxprof.load(folder / "too-large")
    first = plan.findings[0]

    assert (plan.fits, first.code) == (False, "does-not-fit")
    assert plan.headroom_bytes < (USABLE_GIB - 96) * GIB
    assert "optimizer state 32.0 GiB" in first.message
    assert "By module: Net/fc" in first.message
    cure = re.search(r"To fit, donate the state with \S+ \(about (.*) GiB less\).$", first.message)
    assert float(cure[1]) == pytest.approx(48, rel=0.2)  # Its plan falls from 104 GiB to 56.


@on_tpu
def test_a_program_that_the_tpu_compiler_refuses_is_still_planned(folder):
    plan = nnxprof.load(folder / "tpu-too-large")

    assert plan.fits is False
    assert plan.memory().argument_bytes == 2 * 100_000 * 51_200
    assert plan.headroom_bytes == int(15.75 * GIB) - plan.memory().total_bytes


def test_xla_is_quiet_apart_from_saying_that_it_has_no_driver(folder):
    stderr = (folder / "stderr").read_text()
    during = stderr.partition("started\n")[2].partition("planned\n")[0]

    assert "Traceback" not in stderr
    expected = ("nnxprof: ", "Could not find cuda drivers", "before absl::InitializeLog")
    assert [line for line in during.splitlines() if not any(x in line for x in expected)] == []


def test_the_process_is_left_as_it_was(facts):
    assert facts["after"] == facts["before"]


def test_code_that_asks_for_the_backend_gets_cudnn_attention_and_stores_no_scores(folder):
    plan = nnxprof.load(folder / "cudnn")
    scores = 8 * 8192**2
    ran = sum(module.flops for module in plan.modules.values() if "/" not in module.path)

    assert plan.memory().total_bytes < scores
    assert ran / 4 == pytest.approx(7 * scores * 128, rel=0.01)  # The causal half.
    assert plan.floor_ms == pytest.approx(7 * scores * 128 / 989e9, rel=0.02)
    assert "stand-in" in warning_codes(plan)


@pytest.mark.parametrize(
    ("name", "call"),
    [pytest.param("splash", "tpu_custom_call", marks=on_tpu), ("mosaic", "mosaic_gpu")],
)
def test_pallas_attention_is_compiled_and_counted(folder, name, call):
    plan = nnxprof.load(folder / name)
    ran = sum(module.flops for module in plan.modules.values() if "/" not in module.path)

    assert call in plan.ir()
    assert ran == pytest.approx(18 * 2 * 256**2 * 128, rel=0.01)  # Each gradient redoes the scores.
    assert "opaque-kernels" not in warning_codes(plan)


def test_a_kernel_of_unknown_cost_and_unused_devices_are_both_said(folder):
    plan = nnxprof.load(folder / "pallas")

    assert plan.devices == 1
    assert {"opaque-kernels", "unsharded"} <= set(warning_codes(plan))


def test_a_mesh_of_other_devices_inside_the_function_moves_to_the_target(folder):
    plan = nnxprof.load(folder / "cpu-mesh")
    (reduction,) = plan.collectives

    assert (plan.devices, reduction.axes, reduction.group_size) == (4, ["data"], 4)
    assert plan.memory().argument_bytes == 2 * 1024 * 256


def test_a_linen_module_is_planned_as_inspect_takes_it(folder):
    assert nnxprof.load(folder / "linen").modules["Dense"].params == 257 * 256


def test_bad_requests_say_what_to_do(facts):
    assert "{'data': 4} needs 4 devices, and 8 × H100 is 8" in facts["wrong-mesh"]
    assert "Pass its inputs as arguments" in facts["no-arrays"]


def test_a_rack_of_gpus_has_as_many_devices_as_jax_would_see(facts):
    assert facts["72xGB200"] == 72


@on_tpu
def test_each_tpu_slice_has_as_many_devices_as_jax_would_see(facts):
    assert [facts[on] for on in ("v5p-16", "tpu7x-16", "v6e-8")] == [8, 16, 8]
