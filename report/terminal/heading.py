"""The lines above a table of modules: the step, throughput, programs and devices."""

from collections.abc import Iterator

from nnxprof.processing.profile.floor import floor_ms
from nnxprof.processing.profile.loops import loops
from nnxprof.processing.profile.model import Plan, Profile
from nnxprof.processing.profile.programs import program_runs
from nnxprof.processing.profile.selection import Selection, device_names
from nnxprof.processing.profile.series import device_times, host_times
from nnxprof.processing.profile.summary import Summary, pace, program_share
from nnxprof.processing.profile.throughput import Throughput, throughput
from nnxprof.processing.text import listed, printable
from nnxprof.report.terminal.lines import Text
from nnxprof.report.wording import units
from nnxprof.report.wording.plans import fit, limit, predicted_for
from nnxprof.report.wording.units import duration, percent, plural

_LONG_LOOP = 0.75  # Of the busy time.


def heading(
    profile: Profile, selection: Selection, whole: Summary, *, per_step: bool = True
) -> Iterator[Text]:
    """Without `per_step`, it is for programs that make no step together."""
    if profile.plan:
        yield from _plan_heading(profile, profile.plan, selection, whole)
        return
    facts = [plural(whole.devices, f"{whole.device_model or profile.backend.upper()} device")]
    if whole.hosts > 1:
        facts.append(plural(whole.hosts, "host"))
    step_ms, busy_fraction = pace(profile, selection, whole)
    if per_step:
        facts.append(plural(whole.steps, "step"))
        facts.append(f"step {duration(whole.wall_ms if step_ms is None else step_ms)}")
    if busy_fraction is not None:
        facts.append(f"busy {percent(busy_fraction)}")
    if len(profile.programs) > 1 and (share := program_share(profile, selection, whole)):
        facts.append(f"{percent(share)} of all programs' time")
    facts.append(f"coverage {percent(whole.coverage)}")
    if whole.compile_ms:
        tuning = (
            f", {duration(whole.compile_device_ms)} on device" if whole.compile_device_ms else ""
        )
        facts.append(f"compiling {duration(whole.compile_ms)} in all{tuning}")
    yield Text(printable(" | ".join(facts)), "bold")
    if rates := _rates(throughput(profile, selection, whole)):
        yield Text(" | ".join(rates), "bold")

    programs = program_runs(profile, selection)
    if len(programs) > 1 and whole.busy_ms:
        busy = sum(ms for _, _, ms in programs) or 1
        shown = [f"{name} {percent(ms / busy)}" for name, _, ms in programs]
        yield Text(printable(f"programs: {listed(shown, 4)}"))
    if not per_step:
        return
    yield from _long_loops(profile, selection, whole)
    devices = device_times(profile, selection)
    names = device_names(profile) if whole.hosts > 1 else [each.name for each in profile.devices]
    yield from _spread("device", names, devices.tolist(), whole)
    hosts = host_times(profile, selection)
    yield from _spread("host", [host.name for host in profile.hosts], hosts.tolist(), whole)


def _plan_heading(
    profile: Profile, plan: Plan, selection: Selection, whole: Summary
) -> Iterator[Text]:
    floor, mfu = floor_ms(profile, selection, whole), throughput(profile, selection, whole).mfu
    step = f"step ≈ {duration(whole.wall_ms)}" + (f", at least {duration(floor)}" if floor else "")
    facts = [predicted_for(plan), fit(plan), step, *([] if mfu is None else [f"MFU ≈ {mfu:.0%}"])]
    yield Text(" | ".join(facts), "bold")
    yield Text(limit(plan, profile.backend))
    yield from _long_loops(profile, selection, whole)


def _rates(found: Throughput) -> list[str]:
    counted = {"tokens/s": found.tokens_per_s, "examples/s": found.examples_per_s}
    shares = {"MFU": found.mfu, "HFU": found.hfu}
    return [
        *(f"{units.count(rate)} {unit}" for unit, rate in counted.items() if rate is not None),
        *(f"{name} {percent(share)}" for name, share in shares.items() if share is not None),
    ]


def _long_loops(profile: Profile, selection: Selection, whole: Summary) -> Iterator[Text]:
    """One that is most of the time, as a sampler's is."""
    if selection.step is None and selection.phase is None:
        for loop in loops(profile, selection)[:1]:
            count, ms = loop.iterations or 0, loop.ms_per_iteration or 0
            if count * ms > _LONG_LOOP * whole.busy_ms:
                each = f"{whole.per_step(count):,.4g} iterations a step, {duration(ms)} each"
                yield Text(printable(f"loop in {loop.path}: {each}"))


def _spread(noun: str, names: list[str], times: list[float], whole: Summary) -> Iterator[Text]:
    busy = [(ms / max(whole.steps, 1), name) for ms, name in zip(times, names, strict=True) if ms]
    if len(busy) > 1:
        (least, _), (most, name) = min(busy), max(busy)
        span = f"{duration(least)} to {duration(most)}"
        yield Text(printable(f"{noun}s: busy {span} a step, longest on {name}"))
