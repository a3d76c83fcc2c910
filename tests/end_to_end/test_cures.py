"""Following a finding's words works, is safe and pays. `benchmarks/cures.py` has all the pairs."""

import re
from collections import Counter

import pytest

import nnxprof
from nnxprof.processing.findings.find import CHECKS
from nnxprof.processing.profile.steps import holders
from support import compilers, cures
from support.folders import ROOT

QUICK = """table_promotes_a_scan prefill cache_has_time_before_heads
    fsdp_scan gradients_are_summed_for_each_micro_batch
    discounted_returns environment_resets linen_layers_without_remat tied_table_and_one_hot
    scan_recomputes_with_room nnx_odd_and_padded contended_scatter well_written_loss_in_chunks
    well_written_transposed_convolution well_written_tensor_parallel
    mapped_in_training weights_have_no_telling_name well_written_rollout
    fsdp_gathers_for_each_micro_batch fsdp_leaves_out_the_head
    well_written_sharded_table scan_stacks_its_activations""".split()  # noqa: SIM905
# These are about the host, the compiler or the machine.
OTHERS = """nnx-traversal input-pipeline blocking-read dispatch recompilation slow-compile slow-host
    slow-device transfers"""
CODES = {code for check in CHECKS for code in check.codes} - set(OTHERS.split())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    compilers.require("gpu")
    made = tmp_path_factory.mktemp("cures")
    compilers.run(cures.__file__, made, *QUICK)
    return made


def finding(folder, name):
    return cures.finding_of(nnxprof.load(folder / name / "before"), cures.PAIRS[name].code)


def line_of(source):
    return (ROOT / "tests/support/cures.py").read_text().splitlines()[int(source.split(":")[1]) - 1]


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.long
def test_the_cure_removes_its_finding_keeps_the_loss_and_saves_what_it_promised(folder, name):
    assert cures.outcome(name, folder).faults == []


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("table_promotes_a_scan", "x = x + jnp.sin("),
        ("cache_has_time_before_heads", "dynamic_update_slice_in_dim"),
        ("discounted_returns", "jax.lax.scan("),
        ("environment_resets", "jax.lax.cond("),
        ("scan_stacks_its_activations", "jax.lax.scan("),
        ("prefill", 'params["head"]'),
    ],
)
@pytest.mark.long
def test_a_finding_has_the_line_to_change(folder, name, code):
    assert code in line_of(finding(folder, name).source)


@pytest.mark.long
def test_the_copies_of_a_cache_are_not_charged_to_a_projection(folder):
    plan = nnxprof.load(folder / "cache_has_time_before_heads/before")

    assert plan.modules["Decoder"].self_ms > 0.9 * plan.wall_ms


@pytest.mark.long
def test_plain_functions_hold_no_more_of_a_part_of_the_step_than_there_is(folder):
    plan = nnxprof.load(folder / "scan_recomputes_with_room/before")
    held = {part: sum(x.ms for x in rows) for part, rows in holders(plan._selected).items()}

    assert held["ideal"] > 0
    assert held == pytest.approx({part: plan.step.parts[part] for part in held}, abs=0.05)


@pytest.mark.long
def test_a_parents_own_bytes_are_marked(folder):
    message = finding(folder, "linen_layers_without_remat").message

    assert "By module: Sequential/layers_* itself" in message


def test_each_finding_about_a_program_has_two_pairs_and_code_in_the_manual():
    pairs = Counter(pair.code for pair in cures.PAIRS.values())
    blocks = re.findall(
        r"```python\n(.*?)^```", (ROOT / "docs/findings.md").read_text(), re.S | re.M
    )

    assert {code for code in CODES if pairs[code] < 2} == set()
    assert {code for code in CODES if not re.search(f"# .*{code}", "".join(blocks))} == set()
