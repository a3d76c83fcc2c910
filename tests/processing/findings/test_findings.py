"""The arithmetic of findings, on built traces whose true figures are known."""

import json

import pytest

from nnxprof.processing.format import record
from nnxprof.processing.format.record import HOST_STAT, NNX_CALL, ModuleRecord, Record
from support.traces import call, host_event, op, profile_of, save, tpu_trace

STEPS = 6


def loop(*, period, busy=10, host=lambda start: [], steps=STEPS):
    """Each step is launched as it starts. `host` adds events for the step that starts then."""
    starts = [100 + period * run for run in range(steps)]
    ops = [op("add.1", "Net", at=at, ms=busy, run=run) for run, at in enumerate(starts)]
    events = [each for at in starts for each in call("step", at - 0.001, 0.001) + host(at)]
    return tpu_trace(*ops, host=events)


def blocked(at, ms, thread="python"):
    return [host_event("np.asarray(jax.Array)", at, ms, thread=thread)]


def findings_of(profile):
    """A built op takes milliseconds to add 1,000 numbers, and that is beside the point here."""
    return [x for x in profile.findings if x.code != "slow-op"]


def stakes(*traces):
    return {x.code: round(x.at_stake_ms, 1) for x in findings_of(profile_of(*traces))}


def test_a_device_that_is_nearly_always_busy_has_no_finding():
    assert stakes(loop(period=11, host=lambda at: blocked(at, 10))) == {}


def test_python_between_calls_is_the_input_pipeline():
    assert stakes(loop(period=40)) == {"input-pipeline": 30}


def test_a_read_is_charged_only_with_work_that_it_could_mostly_have_hidden():
    def host(at):
        return blocked(at, 10)

    assert stakes(loop(period=16, host=host)) == {"blocking-read": 6}
    assert stakes(loop(period=40, host=host)) == {"input-pipeline": 30}
    (finding,) = findings_of(profile_of(loop(period=40, host=host)))
    assert "if the host did not wait" in finding.message


def test_another_threads_read_holds_up_nothing():
    assert stakes(loop(period=16, host=lambda at: blocked(at, 10, "logger"))) == {
        "input-pipeline": 6
    }


def test_nnx_is_charged_with_its_part_of_the_gap():
    def host(at):
        return [host_event(NNX_CALL, at - 12, 15, {HOST_STAT: 1})]

    assert stakes(loop(period=40, host=host)) == {"input-pipeline": 18, "nnx-traversal": 12}


def test_copying_the_batch_is_part_of_the_input_pipeline():
    trace = loop(period=40, host=lambda at: [host_event("DevicePut", at - 21, 20)])

    assert "(20.0 ms of it copying to the device)" in findings_of(profile_of(trace))[0].message


def test_a_gap_before_work_that_was_queued_in_time_is_not_the_hosts():
    ops = [op("add.1", "Net", at=100 + 40 * run, ms=10, run=run) for run in range(STEPS)]
    calls = [event for run in range(STEPS) for event in call("step", run)]

    assert stakes(tpu_trace(*ops, host=calls)) == {}


def test_one_long_pause_is_no_pattern():
    starts = [100, 110, 120, 900, 910, 920]
    ops = [op("add.1", "Net", at=at, ms=10, run=run) for run, at in enumerate(starts)]

    assert stakes(tpu_trace(*ops, host=[x for at in starts for x in call("step", at - 0.1)])) == {}


def test_two_steps_are_no_pattern():
    assert stakes(loop(period=40, steps=2)) == {}


def test_the_host_whose_devices_wait_is_named():
    (finding,) = findings_of(profile_of(loop(period=10), loop(period=40)))

    assert finding.message.startswith("The device of host1 is idle for 30.0 ms a step")


def test_time_spent_compiling_is_no_wait_for_input():
    def host(at):
        return [
            host_event("PjitFunction(step)", at - 30, 30),
            host_event("backend_compile", at - 20, 19.99),
        ]

    assert stakes(loop(period=40, host=host)) == {"recompilation": 25}


def layers(times, params=(5, 5, 5, 5)):
    """`times` has, for each step, the time of each block's `mlp`."""
    ops, now = [], 0
    for run, row in enumerate(times):
        for n, ms in enumerate(row):
            for name, length in (("attn", 1), ("mlp", ms)):
                ops.append(op(f"add.{name}{n}", f"Net/b{n}/{name}", at=now, ms=length, run=run))
                now += length
    modules = {
        f"Net/b{n}": ModuleRecord("Block", size, ("f32[8]",)) for n, size in enumerate(params)
    }
    return tpu_trace(*ops) + record.encode(Record({"Net": ModuleRecord("Net"), **modules}))


def test_a_slow_sibling_is_traced_to_its_child():
    (finding,) = findings_of(profile_of(layers([[2, 2, 9, 2]] * STEPS)))

    assert (finding.path, finding.at_stake_ms) == ("Net/b2", pytest.approx(7))
    assert "its 3 equal siblings take 3.00 ms (+7.00 ms), mostly in Net/b2/mlp" in finding.message


def test_a_larger_layer_is_no_slow_sibling():
    assert stakes(layers([[2, 2, 9, 2]] * STEPS, params=(5, 5, 20, 5))) == {}


def test_a_layer_that_was_held_up_in_most_steps_is_no_slow_sibling():
    assert stakes(layers([[2, 2, 90, 2]] * 9 + [[2, 2, 2, 2]])) == {}


def sharded(work):
    """Devices that do `work`, then wait for the slowest in an all-reduce."""
    end = max(work) + 1
    return tpu_trace(
        *(
            op(name, "Net/moe", at=end * run + at, ms=length, run=run, device=device)
            for run in range(STEPS)
            for device, ms in enumerate(work)
            for name, at, length in (("add.1", 0, ms), ("all-reduce.2", ms, end - ms))
        )
    )


def test_a_device_lags_although_all_are_equally_busy():
    findings = findings_of(profile_of(sharded([10, 10, 18, 10])))

    assert [(x.code, round(x.at_stake_ms)) for x in findings] == [("slow-device", 8)]
    assert findings[0].message.startswith("Device TPU:2 works for 18.0 ms")


def test_a_host_lags():
    assert stakes(sharded([10, 10]), sharded([15, 15]), sharded([10, 10])) == {"slow-host": 5}


def test_even_devices_have_no_finding():
    assert stakes(sharded([10, 10.5, 10, 11])) == {}


def test_transfers():
    ops = op("copy-done.1", at=0, ms=4), op("add.2", "Net", at=4, ms=6)

    assert stakes(tpu_trace(*ops)) == {"transfers": 4}


def test_findings_are_in_the_text_the_json_and_the_markdown(nnxprof_command, tmp_path):
    file = save(loop(period=40), tmp_path)
    text, data, page = (
        nnxprof_command("report", file, "--format", form)[1]
        for form in ("text", "json", "markdown")
    )
    finding = json.loads(data)["findings"][0]

    assert finding["code"] == "input-pipeline"
    assert f"Finding: {finding['message']}" in text
    assert "**Finding:** The device is idle for 30.0 ms" in page
    assert "`jax.device_put`" in page
