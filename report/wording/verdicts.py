"""A comparison's answer in words."""

from collections.abc import Callable, Iterator

from nnxprof.processing.base.units import UNKNOWN, count, duration, plural, size
from nnxprof.processing.comparison.model import Change, ComparisonResult, ModuleChange, recomputes
from nnxprof.report.wording.plans import fit, predicted_for

_NOTABLE_MACHINE = 1.1
_EXACT: tuple[tuple[str, str, Callable[[int | None], str]], ...] = (
    ("FLOPs", "flops", count),
    ("memory", "peak_bytes", size),
    ("parameters", "params", count),
    ("collectives", "collective_bytes", size),
)


def headline(comparison: ComparisonResult) -> str:
    """The answer in one line."""
    if not comparison.shares_modules:
        return (
            "The captures share no module, so nothing is judged. If they are of one model, give "
            "it one name with `models=`"
        )
    counted = comparison.counted
    if counted and counted.scale != 1 and comparison.has_enough_steps:
        amounts = f"{count(counted.before)} → {count(counted.after)} a step"
        return f"{_answer(comparison)}, judged per {counted.unit[:-1]} ({amounts})"
    return _answer(comparison)


def _answer(comparison: ComparisonResult) -> str:
    step, idle = comparison.step, comparison.idle
    if not comparison.has_enough_steps:
        exact = ", ".join(exact_changes(comparison))
        return "Too few steps to tell a change in time from noise" + (exact and f"; {exact}")
    if any(comparison.plans):
        return _between_plans(comparison) if all(comparison.plans) else _against_plan(comparison)
    if traded := _remat(comparison):
        other = comparison.beside_remat
        return f"{_cause(other, comparison)}. {traded}" if other else traded
    if cause := comparison.culprit or comparison.improved:
        return _cause(cause, comparison)
    if step.verdict != "same":
        is_idle = idle.verdict == step.verdict and abs(idle.net_ms or 0) > abs(step.net_ms or 0) / 2
        waits = "longer" if step.verdict == "slower" else "less"
        why = f"the device waits {waits} for the host" if is_idle else "no one module explains it"
        return f"The step is {verdict_text(step)} ({_net(step)}): {why}"
    if changed := sum(row.verdict != "same" for row in comparison.modules):
        return f"The step is the same within noise, but {plural(changed, 'row')} changed"
    if exact := ", ".join(exact_changes(comparison)):
        return f"{exact[0].upper()}{exact[1:]}; no time changed beyond noise"
    machine = _machine(comparison)
    return f"No module changed beyond noise{f': {machine}' if machine else ''}"


def _cause(cause: ModuleChange, comparison: ComparisonResult) -> str:
    net = _net(cause, drifted=_machine(comparison) is not None)
    if cause.verdict in ("added", "removed"):
        return f"{cause.path} was {cause.verdict} ({net})"
    mostly = f", mostly {cause.phase}" if cause.phase else ""
    return f"{cause.path} is {verdict_text(cause)} ({net}){mostly}"


def exact_changes(comparison: ComparisonResult) -> Iterator[str]:
    """Describe the changes in the totals that have no noise, such as FLOPs and memory."""
    for title, key, spell in _EXACT:
        before, after = (spell(comparison.total(f"{x}_{key}")) for x in ("before", "after"))
        if before != after and UNKNOWN not in (before, after):
            yield f"{title} {before} → {after}"
    if resharded := sum(bool(sharding_text(row)) for row in comparison.modules):
        yield f"{plural(resharded, 'module')} sharded differently"


def _remat(comparison: ComparisonResult) -> str | None:
    """Describe the trade of time for memory, if only one side recomputes and it holds less."""
    had, has = recomputes(comparison.modules)
    before, after = (comparison.total(f"{side}_peak_bytes") for side in ("before", "after"))
    if before and after and (other := comparison.beside_remat):  # Its memory is not remat's doing.
        after -= (other.after_peak_bytes or 0) - (other.before_peak_bytes or 0)
    if had == has or not before or not after or before == after or (after < before) != has:
        return None
    change = f"{size(abs(after - before))} of memory ({abs(after / before - 1):.0%})"
    trade = f"Remat saves {change}" if has else f"Dropping remat costs {change}"
    step = comparison.step
    time = "the same within noise" if step.verdict == "same" else verdict_text(step)
    return f"{trade}, and the step is {time} ({_net(step)})"


def _between_plans(comparison: ComparisonResult) -> str:
    step, (before, after) = comparison.step, comparison.plans
    assert before
    assert after
    grown = after.needed_bytes - before.needed_bytes
    memory = f"{size(abs(grown))} {'more' if grown > 0 else 'less'}" if grown else "the same"
    if before.fits != after.fits:
        memory += " memory, and now fits" if after.fits else " memory, and no longer fits"
    else:
        memory += " memory"
    if step.verdict == "same":
        return f"Predicted: it needs {memory}. The step takes as long"
    cause = comparison.culprit or comparison.improved
    where = f", mostly in {cause.path}" if cause else ""
    if other := comparison.beside_remat:
        where = f". Remat is not the only change: {_cause(other, comparison)}"
    return f"Predicted: it needs {memory}. The step is {verdict_text(step)} ({_net(step)}){where}"


def _against_plan(comparison: ComparisonResult) -> str:
    """Describe how the measured run differs from the plan, whichever side the plan is on."""
    step, idle = comparison.step, comparison.idle
    sign = 1 if comparison.plans[0] else -1
    excess = sign * (step.net_ms or 0)
    if step.verdict == "same" or not step.ratio:
        return f"The run's step is within 10% of the plan's ({signed_text(excess, duration)})"
    factor = f"{_times(step.ratio)} {'slower' if excess > 0 else 'faster'}"
    said = f"The run is {factor} than the plan ({signed_text(excess, duration)} a step)"
    if sign * (idle.net_ms or 0) > excess / 2 > 0:
        return f"{said}: the device waits for the host, which a plan leaves out"
    cause = comparison.culprit or comparison.improved
    return f"{said}, mostly in {cause.path}" if cause else f"{said}, across its modules"


def sides(comparison: ComparisonResult) -> str | None:
    """Say which sides are predicted. Return None if both are measured."""
    if not any(comparison.plans):
        return None
    return " → ".join(
        f"{predicted_for(plan)} ({fit(plan)})" if plan else "Measured" for plan in comparison.plans
    )


def comparison_facts(comparison: ComparisonResult) -> Iterator[str]:
    def both(change: Change) -> str:
        verdict = f" ({verdict_text(change)})" if comparison.is_judged else ""
        after_ms = change.after_ms and change.scaled_after_ms
        return f"{duration(change.before_ms)} → {duration(after_ms)}{verdict}"

    idle, step = comparison.idle, step_title(comparison)
    if exact := " | ".join(exact_changes(comparison)):
        yield exact
    yield from counted_rates(comparison)
    if described := sides(comparison):
        yield described
        # A plan's idle time is only rounding, so a ratio to it would mean nothing.
        times = idle.before_ms, idle.after_ms and idle.scaled_after_ms
        before, after = (duration(x and round(x, 6)) for x in times)
        waits = "" if all(comparison.plans) else f" | idle {before} → {after}"
        yield f"{step} {both(comparison.step)}{waits}"
        return
    steps = f"{comparison.before_steps:,} → {plural(comparison.after_steps, 'step')}"
    yield f"{step} {both(comparison.step)} | idle {both(idle)} | {steps}"
    if note := drift_note(comparison):
        yield note


def counted_rates(comparison: ComparisonResult) -> Iterator[str]:
    step, counted = comparison.step, comparison.counted
    if counted and step.before_ms and step.after_ms:
        rates = counted.before / step.before_ms * 1e3, counted.after / step.after_ms * 1e3
        said = f"{counted.unit}/s {count(rates[0])} → {count(rates[1])}"
        if counted.scale != 1:
            said += (
                f". The later step has {count(counted.after)} {counted.unit} and takes "
                f"{duration(step.after_ms)}, so its times below are scaled to "
                f"{count(counted.before)}."
            )
        yield said


def step_title(comparison: ComparisonResult) -> str:
    """Name what the compared times cover: a step, or as many tokens as the earlier step had."""
    counted = comparison.counted
    is_scaled = counted and counted.scale != 1
    return f"{count(counted.before)} {counted.unit} take" if counted and is_scaled else "step"


def drift_note(comparison: ComparisonResult) -> str | None:
    if not (machine := _machine(comparison)):
        return None
    said = f"Judging by the modules whose work is the same, {machine}."
    if comparison.same_programs:
        return f"{said} Verdicts leave that out."
    return f"{said} The modules' verdicts leave that out. The step's does not: the programs differ."


def shows_net(comparison: ComparisonResult) -> bool:
    """Whether tables need the net change, because the means alone do not explain a verdict."""
    return _machine(comparison) is not None or any(map(_is_hidden, comparison.modules))


def _machine(comparison: ComparisonResult) -> str | None:
    ratio = comparison.machine
    if ratio is None or 1 / _NOTABLE_MACHINE < ratio < _NOTABLE_MACHINE:
        return None
    return f"the machine was {_times(ratio)} {'slower' if ratio > 1 else 'faster'} all over"


def _times(ratio: float) -> str:
    factor = max(ratio, 1 / ratio)
    return f"{factor:,.{2 if factor < 1.95 else 1 if factor < 9.95 else 0}f}×"


def verdict_text(change: Change) -> str:
    """Word a verdict. Its factor is the ratio of the means, for equally many tokens or examples."""
    if not change.judged:
        return "not judged"
    if _is_hidden(change):
        return f"net {change.verdict}"
    if change.verdict in ("slower", "faster") and change.before_ms and change.after_ms:
        return f"{_times(change.scaled_after_ms / change.before_ms)} {change.verdict}"
    return change.verdict


def _is_hidden(change: Change) -> bool:
    """Whether drift or a few slow steps keep the means from showing a verdict's change."""
    before, after = change.before_ms or 0, change.scaled_after_ms
    sign = {"slower": 1, "faster": -1}.get(change.verdict)
    least = max(0.005 * max(before, after), abs(change.net_ms or 0) / 4)
    return sign is not None and sign * (after - before) < least


def _net(change: Change, *, drifted: bool = False) -> str:
    span = "a step" if change.scale == 1 else "for a step of the earlier size"
    mean = f"{signed_text(change.scaled_after_ms - (change.before_ms or 0), duration)} {span}"
    if drifted or _is_hidden(change):
        return f"{mean}, {signed_text(change.net_ms or 0, duration)} net of drift and outliers"
    return mean


def signed_text(value: float, spell: Callable[[float], str]) -> str:
    size = spell(abs(value))
    return size if not value or size.startswith("<") else f"{'+' if value > 0 else '-'}{size}"


def sharding_text(row: ModuleChange) -> str:
    """The weights whose PartitionSpec changed: `kernel P() → P('fsdp')`."""
    before, after = row.before_specs, row.after_specs
    changed = [name for name in before if after.get(name, before[name]) != before[name]]
    return "; ".join(f"{name} {before[name]} → {after[name]}" for name in changed)
