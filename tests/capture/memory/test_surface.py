"""The names that stormlog's users know, and the records behind them."""

import functools
import time
import tracemalloc

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from nnxprof import NnxprofError, memory
from nnxprof.capture.memory import results as history


def calls():
    return {summary["name"]: summary["calls"] for summary in memory.get_profile_summaries()}


def test_profile_function_works_bare_and_with_arguments():
    own = memory.JAXMemoryProfiler()

    @memory.profile_function
    def bare(x, *, by):
        """Scales."""
        return x * by

    named = memory.profile_function(name="named")(bare)
    elsewhere = memory.profile_function(abs, profiler=own)

    assert (bare(2, by=3), named(2, by=4), elsewhere(-1)) == (6, 8, 1)
    assert own.profile_function(name="method")(abs)(-2) == own.profile_function(abs)(-2) == 2
    assert (bare.__name__, bare.__doc__) == ("bare", "Scales.")
    assert calls() == {"bare": 2, "named": 1}
    assert {k: v["calls"] for k, v in own.get_results().function_profiles.items()} == {
        "abs": 2,
        "method": 1,
    }


def test_any_callable_can_be_a_profiled_function():
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))

    assert memory.ProfiledFunction(model)(jnp.ones(2)).shape == (3,)
    assert memory.ProfiledFunction(functools.partial(max, 1))(0) == 1
    memory.ProfiledFunction(memory.ProfiledFunction(abs, name="inner"), None, "outer")(1)

    assert calls() == {"Linear": 1, "max": 1, "inner": 1, "outer": 1}


def test_summaries_come_highest_peak_first():
    with memory.profile_context():
        pass
    with memory.profile_context("large"):
        kept = jnp.ones(1 << 22)

    large, small = memory.get_profile_summaries()
    assert (large["name"], small["name"]) == ("large", "context")
    assert large["total_memory_delta"] >= kept.nbytes
    assert memory.get_profile_summaries(limit=1) == [large]


def test_the_global_profiler_can_be_set_reset_and_dropped():
    own = memory.JAXMemoryProfiler()
    memory.set_global_profiler(own)

    with memory.profile_context() as yielded:
        assert yielded is own is memory.get_global_profiler()
    memory.clear_profiles()
    assert calls() == {}
    assert memory.get_global_profiler() is own
    memory.clear_global_profiler()
    assert memory.get_global_profiler() is not own
    assert memory.JAXProfiler().profiler is memory.get_global_profiler()


def test_continuous_profiling_takes_snapshots_until_it_is_stopped():
    with memory.JAXMemoryProfiler() as profiler:
        profiler.start_continuous_profiling(interval=0.001)
        profiler.start_continuous_profiling(interval=0.001)
        while len(profiler.get_results().snapshots) < 4:
            time.sleep(0.001)

    time.sleep(0.01)
    names = [snapshot.name for snapshot in profiler.get_results().snapshots]
    assert names[1:-1] == [f"continuous_{number}" for number in range(len(names) - 2)]
    assert names[-1] == "session_end"


def test_a_result_with_no_measurements_has_no_figures():
    result = memory.JAXMemoryProfiler().get_results()

    assert result.peak_memory_mb is result.average_memory_bytes is None
    assert result.min_memory_bytes is result.memory_growth_rate is None
    assert str(result).startswith("Nothing measured yet")


def snapshot(second, megabytes, name="snapshot"):
    return memory.MemorySnapshot(second, name, megabytes << 20, 0, 0, "allocator")


def test_a_result_prints_as_a_table():
    records = history.History("allocator")
    records.add_snapshot(snapshot(10, 8), requested=True)
    records.add_snapshot(snapshot(12, 2), requested=False)
    records.add_call(records.row_for("load\x1b"), 0.5, 4 << 20, 0)
    for _ in range(2):
        records.add_call(records.row_for("step"), 0.25, 20 << 20, -3 << 20)

    assert str(records.result()).splitlines() == [
        "2.000 s | peak 20.0 MB | average 5.0 MB | min 2.0 MB | growth -3.0 MB/s",
        "Memory from: allocator",
        "",
        "block       calls  total ms  ms/call  peak MB  change MB",
        "step            2    500.00   250.00     20.0       -6.0",
        "'load\\x1b'      1    500.00   500.00      4.0       +0.0",
    ]


def test_100_000_steps_take_no_more_memory_than_20_000_and_the_totals_stay_exact():
    records = history.History("allocator")
    records.add_snapshot(snapshot(0.5, 1, "mine"), requested=True)

    def run(steps):
        for step in steps:
            records.add_snapshot(snapshot(step, 9 if step == 77_777 else 1), requested=False)
            records.add_call(records.row_for(f"step_{step}"), 1.0, 0, 1)

    run(range(80_000))
    tracemalloc.start()
    run(range(80_000, 100_000))
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    records.add_call(records.row_for("epoch_1"), 1.0, 0, 0)

    result = records.result()
    assert grown < 200_000
    assert len(result.snapshots) <= history.MAX_SNAPSHOTS + 2
    assert "mine" in {snapshot.name for snapshot in result.snapshots}
    assert (result.duration, result.peak_memory_mb) == (99_999, 9)
    assert len(result.function_profiles) == 1_002
    assert result.function_profiles["step_*"]["calls"] == 99_000
    assert result.function_profiles["epoch_1"]["calls"] == 1


def test_endless_distinct_names_share_one_row(monkeypatch):
    monkeypatch.setattr(history, "MAX_NAMES", 2)

    for name in "abcde":
        with memory.profile_context(name):
            pass

    assert calls() == {"a": 1, "b": 1, "[other blocks]": 3}


@pytest.mark.parametrize("index", [-1, len(jax.local_devices()), 1.5, "0", None, True])
def test_a_bad_device_index_is_a_clear_error(index):
    with pytest.raises(NnxprofError, match="device_index"):
        memory.JAXProfiler(device_index=index)


@pytest.mark.parametrize("interval", [0, -1, float("nan"), float("inf"), "1"])
def test_a_bad_interval_is_a_clear_error(interval):
    with pytest.raises(NnxprofError, match="interval must be a positive number"):
        memory.JAXMemoryProfiler().start_continuous_profiling(interval)


def test_a_name_in_place_of_the_function_is_a_clear_error():
    with pytest.raises(NnxprofError, match="name="):
        memory.profile_function("step")


def test_something_other_than_a_profiler_is_a_clear_error():
    with pytest.raises(NnxprofError, match="must be a JAXMemoryProfiler"):
        memory.set_global_profiler("gpu")


def test_real_blocks_keep_nothing_once_the_records_are_full(monkeypatch):
    monkeypatch.setattr(history, "MAX_SNAPSHOTS", 10)
    monkeypatch.setattr(history, "MAX_NUMBERED_NAMES", 10)
    profiler = memory.JAXProfiler()
    profiler.profile_training(abs, range(50))

    tracemalloc.start()
    profiler.profile_training(abs, range(500))
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert grown < 30_000
