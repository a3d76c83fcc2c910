"""The lines above a table of modules: the step, throughput, programs and devices."""

from collections.abc import Iterator

from nnxprof.processing.base import units
from nnxprof.processing.base.paths import is_special
from nnxprof.processing.base.text import listed, printable, shortened
from nnxprof.processing.base.units import duration, figure, percent, plural
from nnxprof.processing.profile.model import Plan
from nnxprof.processing.profile.ops import long_loop
from nnxprof.processing.profile.programs import compile_time, program_runs
from nnxprof.processing.profile.selected import Selected, device_names
from nnxprof.processing.profile.steps import Step, device_times, holders, host_times, mean_step
from nnxprof.processing.profile.summary import (
    device_model,
    program_share,
    summary,
    throughput,
    total_floor_ms,
)
from nnxprof.report.terminal.lines import Cells, Text
from nnxprof.report.wording.plans import fit, limit, predicted_for
from nnxprof.report.wording.steps import PART_WORDS, unfiltered

_LONG_LOOP = 0.75  # A fraction of the busy time.
_LEAST_PART = 0.005  # A fraction of the step.
_HOLDERS_WIDTH = 78


def heading(selected: Selected, *, per_step: bool = True) -> Iterator[Text]:
    """Yield the heading. Turn `per_step` off for programs that do not form one step together."""
    profile, in_steps = selected.profile, selected.in_steps
    step = mean_step(in_steps)
    if profile.plan and step:
        yield from _plan_heading(in_steps, profile.plan, step)
        return
    yield Text(printable(" | ".join(_facts(in_steps, step, per_step))), "bold")
    if rates := _rates(in_steps):
        yield Text(" | ".join(rates), "bold")
    programs = [(name, ms) for name, _, ms in program_runs(selected) if ms]
    if len(programs) > 1:
        busy = sum(ms for _, ms in programs)
        shown = [f"{name} {percent(ms / busy)}" for name, ms in programs]
        yield Text(printable(f"programs: {listed(shown, 4)}"))
    if per_step:
        yield from _long_loop(in_steps)
        steps, hosts = max(len(in_steps.steps), 1), [host.name for host in profile.hosts]
        is_one_host = summary(in_steps).hosts == 1
        names = [x.name for x in profile.devices] if is_one_host else device_names(profile)
        yield from _spread("device", names, (device_times(in_steps) / steps).tolist())
        yield from _spread("host", hosts, (host_times(in_steps) / steps).tolist())


def part_cells(selected: Selected) -> Cells | None:
    """Return the table of where the step's time goes, without the parts too small to matter."""
    step = mean_step(selected.in_steps)
    if not step or not step.parts or not step.wall_ms:
        return None
    held, rows = holders(selected), []
    for part, ms in step.parts.items():
        if ms is not None and (ms > _LEAST_PART * step.wall_ms or part == "ideal"):
            names = [f"{x.name} {figure(x.ms)}" for x in held.get(part, [])]
            while len(", ".join(names)) > _HOLDERS_WIDTH and names[1:]:
                names.pop()
            most = shortened(", ".join(names), _HOLDERS_WIDTH)
            rows.append((PART_WORDS[part][0], figure(ms), percent(ms / step.wall_ms), most))
    return ["the step", "ms", "share", "most of it in"], list(rows), {0, 3}


def _facts(selected: Selected, step: Step | None, per_step: bool) -> Iterator[str]:
    profile, totals = selected.profile, summary(selected)
    yield plural(totals.devices, f"{device_model(selected) or profile.backend.upper()} device")
    if totals.hosts > 1:
        yield plural(totals.hosts, "host")
    if per_step:
        yield plural(totals.steps, "step")
    if per_step and step:
        yield f"step {duration(step.wall_ms)}{_of_phase(selected)}"
    if step and step.wall_ms and not selected.selection.phase:
        if per_step:
            yield f"idle {duration(step.idle_ms)}"
        yield f"busy {percent(step.busy_ms / step.wall_ms)}"
    if len(profile.programs) > 1 and (share := program_share(selected)):
        time = " ".join(filter(None, (selected.selection.phase, "time")))
        yield f"{percent(share)} of all programs' {time}{unfiltered(selected, 'step')}"
    yield f"coverage {percent(totals.coverage)}"
    compile_ms, device_ms = compile_time(selected)
    if compile_ms:
        tuning = f", {duration(device_ms)} on device" if device_ms else ""
        ignored = unfiltered(selected, "step", "phase")
        yield f"compiling {duration(compile_ms)} in all{tuning}{ignored}"


def _of_phase(selected: Selected) -> str:
    return f" ({phase} only)" if (phase := selected.selection.phase) else ""


def _plan_heading(selected: Selected, plan: Plan, step: Step) -> Iterator[Text]:
    floor, (name, share) = total_floor_ms(selected), throughput(selected).utilization
    least = f", at least {duration(selected.per_step(floor))}" if floor else ""
    facts = [
        predicted_for(plan),
        fit(plan) + unfiltered(selected, "phase"),
        f"step ≈ {duration(step.wall_ms)}{_of_phase(selected)}{least}",
        *(f"≈ {rate}" for rate in _counted(selected)),
        *([] if share is None else [f"{name} ≈ {share:.0%}"]),
    ]
    yield Text(" | ".join(facts), "bold")
    yield Text(limit(plan, selected.profile.backend))
    yield from _long_loop(selected)


def _counted(selected: Selected) -> list[str]:
    found, ignored = throughput(selected), unfiltered(selected, "phase")
    counted = {"tokens/s": found.tokens_per_s, "examples/s": found.examples_per_s}
    return [f"{units.count(x)} {unit}{ignored}" for unit, x in counted.items() if x is not None]


def _rates(selected: Selected) -> list[str]:
    found = throughput(selected)
    shares = dict([found.utilization, ("HFU", found.hfu)])
    return [
        *_counted(selected),
        *(f"{name} {percent(share)}" for name, share in shares.items() if share is not None),
    ]


def _long_loop(selected: Selected) -> Iterator[Text]:
    if selected.selection.phase is None and (loop := long_loop(selected, _LONG_LOOP)):
        count, ms = selected.per_step(loop.iterations or 0), duration(loop.ms_per_iteration)
        names = [None if is_special(loop.path) else loop.path, loop.function]
        where = (next(filter(None, names), loop.path)) + (
            f" ({loop.source})" if loop.source else ""
        )
        yield Text(
            printable(f"loop in {where}: {round(count, 1):,.10g} iterations a step, {ms} each")
        )


def _spread(noun: str, names: list[str], times: list[float]) -> Iterator[Text]:
    busy = [(ms, name) for ms, name in zip(times, names, strict=True) if ms]
    if len(busy) > 1:
        (least, _), (most, name) = min(busy), max(busy)
        span = f"{duration(least)} to {duration(most)}"
        yield Text(printable(f"{noun}s: busy {span} a step, longest on {name}"))
