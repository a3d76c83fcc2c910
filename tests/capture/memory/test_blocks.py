"""What a block of `nnxprof.memory` measures."""

import asyncio
import gc
import threading
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from nnxprof import memory
from nnxprof.capture.internals import private_jax
from nnxprof.capture.memory import sampler
from nnxprof.capture.memory.sampler import PeakTracker, source_for

MB = 1 << 20


def block(name):
    return memory.get_global_profiler().get_results().function_profiles[name]


def array_of(megabytes):
    return jax.device_put(np.ones(megabytes * MB, np.uint8))


def used_bytes():
    return memory.get_global_profiler().capture_snapshot().device_memory_bytes


@pytest.fixture(autouse=True)
def no_collection():
    """Arrays in other tests' garbage must not go while we count."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="module")
def slow_program():
    """A program that is dispatched at once and ends 50 ms later, and the list of its runs."""
    runs = []

    def finish():
        time.sleep(0.05)
        runs.append(1)
        return np.float32(0)

    @jax.jit
    def program(x):
        return x @ x + jax.pure_callback(finish, jax.ShapeDtypeStruct((), jnp.float32))

    x = jnp.ones((256, 256))
    program(x).block_until_ready()
    return lambda: program(x), runs


@pytest.fixture(scope="module")
def matmuls():
    program = jax.jit(lambda x: x @ x @ x)
    x = jnp.ones((1024, 1024))
    program(x).block_until_ready()
    return lambda: program(x)


@pytest.fixture(scope="module")
def with_temporary():
    """Programs that fill a temporary of so many megabytes, and return a scalar."""

    def compiled(megabytes):
        x = jnp.ones((512 * int(megabytes**0.5), 8))
        program = jax.jit(lambda x: (x @ x.T)[jnp.int32(x[0, 0]), 0]).lower(x).compile()
        assert program.memory_analysis().temp_size_in_bytes >= megabytes * MB
        return lambda: program(x)

    return {megabytes: compiled(megabytes) for megabytes in (64, 256)}


def test_a_block_waits_for_its_asynchronous_work(matmuls):
    with memory.profile_context("matmul"):
        result = matmuls()
        dispatched = not result.is_ready()

    assert dispatched
    assert result.is_ready()


def test_a_block_waits_for_work_whose_result_it_throws_away(slow_program):
    program, runs = slow_program
    runs.clear()

    with memory.profile_context("discarded"):
        program()

    assert runs == [1]
    assert block("discarded")["total_duration"] >= 0.05


def test_earlier_work_ends_before_a_block_starts(matmuls):
    earlier = matmuls()

    with memory.profile_context():
        assert earlier.is_ready()


@pytest.mark.devices(4)
def test_a_block_waits_for_its_results_on_other_devices():
    x = jax.device_put(np.ones((1024, 1024), np.float32), jax.devices()[1])

    with memory.profile_context():
        result = x @ x

    assert result.is_ready()


def test_the_peak_has_a_programs_temporary_and_is_the_blocks_own(with_temporary):
    base = used_bytes()

    for name, megabytes in (("large", 256), ("smaller", 64)):
        with memory.profile_context(name):
            with_temporary[megabytes]()
    with memory.profile_context("idle"):
        pass

    assert block("large")["peak_memory_bytes"] - base == pytest.approx(256 * MB, rel=0.15)
    assert 0.4 * 64 * MB < block("smaller")["peak_memory_bytes"] - base < 1.5 * 64 * MB
    assert block("idle")["peak_memory_bytes"] - base < 8 * MB
    assert block("large")["last_memory_delta"] == 0


def test_the_peak_has_an_array_that_was_freed_inside_the_block():
    base = used_bytes()

    with memory.profile_context("outer"):
        with memory.profile_context("inner"):
            array = array_of(2)
        del array

    assert block("outer")["peak_memory_bytes"] >= base + 2 * MB
    assert block("outer")["last_memory_delta"] == 0
    assert block("inner")["last_memory_delta"] == 2 * MB


def test_the_peak_of_a_profilers_own_with_block_has_temporaries(with_temporary):
    with memory.JAXMemoryProfiler() as profiler:
        with_temporary[256]()

    result = profiler.get_results()
    assert [snapshot.name for snapshot in result.snapshots] == ["session_start", "session_end"]
    assert result.peak_memory_mb - result.min_memory_mb > 200


@pytest.mark.only_on_cpu("an accelerator is measured by its allocator")
def test_on_cpu_the_figures_are_live_arrays_and_say_so():
    with memory.profile_context("load") as profiler:
        kept = array_of(3)
    with memory.profile_context("load"):
        kept.delete()

    (summary,) = memory.get_profile_summaries()
    assert summary["calls"] == 2
    assert summary["last_memory_delta"] == -3 * MB
    assert summary["total_memory_delta"] == 0
    assert summary["memory_source"] == "live arrays and process memory"
    assert "live arrays and process memory" in str(profiler.get_results())


@pytest.mark.devices(4)
def test_an_array_counts_once_and_only_for_its_part_on_the_device():
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
    base = used_bytes()

    sharded = jax.device_put(np.ones(4 * MB, np.uint8), sharding)
    shards = [shard.data for shard in sharded.addressable_shards]
    whole = array_of(2)
    alias = jax.device_put(whole, jax.devices()[0], may_alias=True)

    assert used_bytes() - base == 3 * MB
    del sharded, whole
    assert used_bytes() - base == 3 * MB
    del shards, alias
    assert used_bytes() == base


def test_an_array_that_takes_a_collected_arrays_id_is_counted_anew():
    base = used_bytes()
    for size in range(1, 30):
        array = jax.device_put(np.ones(size, np.uint8))
        assert used_bytes() - base == size
        del array


def test_a_deleted_array_and_a_new_one_do_not_cancel_out():
    old = array_of(1)
    base = used_bytes()

    old.delete()
    new = array_of(3)

    assert used_bytes() - base == new.nbytes - MB


def test_profiling_leaves_donation_alone():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = step(jnp.zeros(MB))

    with memory.profile_context("step"):
        y = step(x)

    assert x.is_deleted()
    assert y[0] == 2
    assert block("step")["last_memory_delta"] == 0


class Accelerator:
    """A device with an allocator that keeps statistics, which no CPU has."""

    def __init__(self):
        self.stats = {"bytes_in_use": 100, "peak_bytes_in_use": 1000}

    def memory_stats(self):
        return self.stats


def test_an_allocators_lifetime_peak_counts_only_if_the_block_set_it():
    device = Accelerator()
    gauge = source_for(device, arrays=None)
    tracker = PeakTracker(gauge.read())

    device.stats = {"bytes_in_use": 300, "peak_bytes_in_use": 1000}
    tracker.see(gauge.sample())
    sampled = tracker.peak
    device.stats = {"bytes_in_use": 100, "peak_bytes_in_use": 5000}
    tracker.see(gauge.read())

    assert gauge.source == "allocator"
    assert (sampled, tracker.peak) == (300, 5000)


def test_shrinking_memory_has_a_negative_growth_rate():
    array = array_of(4)

    with memory.JAXMemoryProfiler() as profiler:
        del array

    result = profiler.get_results()
    assert result.memory_growth_rate == pytest.approx(-4 / result.duration)


def test_an_exception_passes_through_and_the_block_is_recorded():
    def fail():
        with memory.profile_context("outer"), memory.profile_context("inner"):
            kept.append(array_of(1))
            raise KeyError("mine")

    kept = []
    with pytest.raises(KeyError, match="mine"):
        fail()

    assert block("inner")["last_memory_delta"] == block("outer")["last_memory_delta"] == MB
    assert block("outer")["total_duration"] >= block("inner")["total_duration"]


def test_a_failing_program_is_not_the_profilers_error():
    def fail(_):
        raise ZeroDivisionError

    program = jax.jit(lambda x: jax.pure_callback(fail, x, x @ x))
    with pytest.raises(Exception, match="ZeroDivisionError"), memory.profile_context("failed"):
        program(jnp.ones((64, 64))).block_until_ready()
    with memory.profile_context("next"):
        pass

    assert block("failed")["calls"] == block("next")["calls"] == 1


def test_threads_lose_no_call():
    def work(number):
        for _ in range(25):
            with memory.profile_context("shared"), memory.profile_context(f"own_{number}"):
                jax.device_put(np.ones(8))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    calls = {summary["name"]: summary["calls"] for summary in memory.get_profile_summaries()}
    assert calls == {"shared": 100, "own_0": 25, "own_1": 25, "own_2": 25, "own_3": 25}


def test_a_coroutine_is_measured_while_it_runs():
    @memory.profile_function
    async def load():
        await asyncio.sleep(0)
        return array_of(1)

    kept = asyncio.run(load())

    assert block("load")["last_memory_delta"] == kept.nbytes


def test_a_block_that_is_open_at_a_reset_leaves_no_record():
    with memory.profile_context("outer"):
        memory.clear_profiles()
        with memory.profile_context("inner"):
            pass

    assert [summary["name"] for summary in memory.get_profile_summaries()] == ["inner"]


@pytest.mark.parametrize("staged", [jax.jit, lambda f: jax.jit(jax.grad(f)), jax.checkpoint])
def test_use_inside_jit_warns_at_the_users_line_and_records_nothing(staged):
    def square(x):
        with memory.profile_context("inside"):
            return x * x

    with pytest.warns(UserWarning, match="tracing only") as caught:
        staged(square)(2.0)

    assert caught[0].filename == __file__
    assert memory.get_profile_summaries() == []


def test_use_under_grad_alone_is_real_work_and_is_measured():
    square = memory.profile_function(lambda x: x * x, name="square")

    with warnings.catch_warnings(action="error"):
        assert jax.grad(square)(3.0) == 6

    assert block("square")["calls"] == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: io_callback(f, None, x),
        lambda f, x: jax.debug.callback(f, x),
    ],
)
def test_a_block_in_a_callback_does_not_wait_for_the_program_that_called_it(call):
    def callback(_):
        # Without this, the block would hang the test rather than fail it.
        assert private_jax.in_host_callback()
        with memory.profile_context("callback"):
            pass

    jax.jit(lambda x: (call(callback, x @ x), x)[1])(jnp.ones((64, 64))).block_until_ready()
    jax.effects_barrier()

    assert not private_jax.in_host_callback()
    assert block("callback")["calls"] == 1


@pytest.mark.devices(4)
def test_a_block_works_under_a_mesh_and_jaxs_debugging_switches():
    mesh = jax.make_mesh((4,), ("x",))
    with jax.set_mesh(mesh), jax.disable_jit(), jax.transfer_guard("disallow"):
        profiler = memory.JAXMemoryProfiler(3)
        with profiler.profile_context("guarded") as before:
            pass

    assert before.device_id == 3
    assert profiler.get_results().function_profiles["guarded"]["calls"] == 1


def test_a_backend_with_an_allocator_is_measured_by_it(monkeypatch):
    device = Accelerator()
    monkeypatch.setattr(sampler, "_samplers", {})
    monkeypatch.setattr(sampler, "source_for", lambda _, arrays: source_for(device, arrays))

    with memory.profile_context("step"):
        device.stats = {"bytes_in_use": 140, "peak_bytes_in_use": 2000}

    assert block("step")["memory_source"] == "allocator"
    assert (block("step")["peak_memory_bytes"], block("step")["last_memory_delta"]) == (2000, 40)
