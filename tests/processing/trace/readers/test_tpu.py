"""Work that a TPU's ops only start, and what wraps it."""

import pytest

from nnxprof.processing.profile.ops import op_stats
from nnxprof.processing.program.hlo.read import read_hlo
from nnxprof.processing.program.opcodes import is_collective
from nnxprof.processing.xplane.schema import XSpace
from support import corpus, simulation
from support.traces import Plane, op, profile_of, tpu_trace, warning_codes


def ops_of(profile):
    return {row.name: row for row in op_stats(profile._selected)}


def test_a_copy_has_its_time_in_flight_and_its_bandwidth():
    ops = ops_of(profile_of(simulation.tpu_trace(corpus.read("v6e.conv"))))
    copies = [row for row in ops.values() if row.name.startswith("copy-start")]

    assert len(copies) > 10
    assert all(row.in_flight_ms > row.ms for row in copies)
    assert 0 < max(row.whole.bytes_per_s or 0 for row in copies) < 2.5e12 / 0.9  # As simulated.
    assert all(row.in_flight_ms is None for row in ops.values() if row.name.startswith("fusion"))


def test_a_sparse_cores_work_goes_to_the_op_that_started_it_with_a_warning():
    space = XSpace()
    core = Plane(space, "/device:TPU:0")
    for name, at, ticket in [("start.1", 0, 5), ("fusion.2", 1, None), ("start.3", 10, 5)]:
        core.event("XLA Ops", f"%{name} = f32[] op()", at, 1, tc_offload_start_id=ticket)
    sparse = Plane(space, "/device:TPU:0 SparseCore 0")
    sparse.event("Sparse Core Modules", "offload", 0.5, 3, tc_offload_start_id=5)
    sparse.event("Sparse Core Modules", "offload", 10.5, 7, tc_offload_start_id=5)

    profile = profile_of(space.SerializeToString())

    flights = {name: row.in_flight_ms for name, row in ops_of(profile).items()}
    assert flights == {"start.1": 3, "fusion.2": None, "start.3": 7}
    assert (profile.devices, profile.busy_ms) == (1, 3)
    assert "sparse-cores" in warning_codes(profile)


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [
        ("tpu7x.fsdp", "all-gather"),
        ("tpu7x.fsdp", "reduce-scatter"),
        ("v5e.fsdp", "async-collective"),
    ],
)
def test_a_wrapped_collective_is_a_collective_in_all_its_parts(name, wrapper):
    compiled = corpus.read(name)
    program = read_hlo(compiled.hlo_proto)
    ran = ops_of(profile_of(simulation.tpu_trace(compiled)))
    parts = [row for row in ran.values() if row.name.startswith(wrapper)]

    assert {program.ops[row.name].opcode for row in parts} & {"async-start", "fusion"}
    assert all(row.whole.kind == "collective" and row.flops == 0 for row in parts)
    assert not any(is_collective(program.ops[row.name]) for row in ran.values() if row.flops > 1e8)


@pytest.mark.parametrize(("lost_ms", "kept"), [((55, 200), [0, 1, 2, 3, 4]), ((5, 25), [4, 5, 6])])
def test_steps_next_to_dropped_buffers_are_left_out(lost_ms, kept):
    runs = [op("dot.1", "Net/up", at=10 * n + 1, ms=1 + n, run=n) for n in range(7)]
    space = XSpace.FromString(tpu_trace(*runs))
    (plane,) = (each for each in space.planes if each.name == "/device:TPU:0")
    plane.event_metadata.add(key=900, value={"id": 900, "name": "Trace Buffers Dropped"})
    start, end = (ms * 10**9 for ms in lost_ms)
    plane.lines.add(id=99, name="XLA TraceMe").events.add(
        metadata_id=900, offset_ps=start, duration_ps=end - start
    )
    profile = profile_of(space.SerializeToString())

    assert [profile.select(step=n).busy_ms - 1 for n in range(profile.steps)] == pytest.approx(kept)
    assert [warning.code for warning in profile.warnings] == ["lost-events"]
