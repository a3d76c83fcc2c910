"""A comparison's answer in words."""

from collections.abc import Callable, Iterator

from nnxprof.processing.comparison.model import Change, ComparisonResult, ModuleChange
from nnxprof.report.wording.units import duration, plural

_NOTABLE_MACHINE = 1.1


def headline(comparison: ComparisonResult) -> str:
    """The answer in one line."""
    step, idle = comparison.step, comparison.idle
    if not comparison.has_enough_steps:
        return "Too few steps to tell a change from noise"
    if cause := comparison.culprit or comparison.improved:
        if cause.verdict in ("added", "removed"):
            return f"{cause.path} was {cause.verdict} ({_net(cause)})"
        mostly = f", mostly {cause.phase}" if cause.phase else ""
        return f"{cause.path} is {verdict_text(cause)} ({_net(cause)}){mostly}"
    if step.verdict != "same":
        is_idle = idle.verdict == step.verdict and abs(idle.net_ms or 0) > abs(step.net_ms or 0) / 2
        waits = "longer" if step.verdict == "slower" else "less"
        why = f"the device waits {waits} for the host" if is_idle else "no one module explains it"
        return f"The step is {verdict_text(step)} ({_net(step)}): {why}"
    if changed := sum(row.verdict != "same" for row in comparison.modules):
        return f"The step is the same within noise, but {plural(changed, 'row')} changed"
    machine = _machine(comparison)
    return f"No module changed beyond noise{f': {machine}' if machine else ''}"


def comparison_facts(comparison: ComparisonResult) -> Iterator[str]:
    def both(change: Change) -> str:
        verdict = f" ({verdict_text(change)})" if comparison.has_enough_steps else ""
        return f"{duration(change.before_ms)} → {duration(change.after_ms)}{verdict}"

    steps = f"{comparison.before_steps:,} → {plural(comparison.after_steps, 'step')}"
    yield f"step {both(comparison.step)} | idle {both(comparison.idle)} | {steps}"
    if machine := _machine(comparison):
        yield f"Judging by the modules whose work is the same, {machine}. Verdicts leave that out."


def _machine(comparison: ComparisonResult) -> str | None:
    ratio = comparison.machine
    if ratio is None or 1 / _NOTABLE_MACHINE < ratio < _NOTABLE_MACHINE:
        return None
    return f"the machine was {_times(ratio)} {'slower' if ratio > 1 else 'faster'} all over"


def _times(ratio: float) -> str:
    factor = max(ratio, 1 / ratio)
    return f"{factor:,.{2 if factor < 1.95 else 1 if factor < 9.95 else 0}f}×"


def verdict_text(change: Change) -> str:
    if change.verdict in ("slower", "faster") and change.ratio:
        return f"{_times(change.ratio)} {change.verdict}"
    return change.verdict


def _net(change: Change) -> str:
    return f"{signed_text(change.net_ms or 0, duration)} a step"


def signed_text(value: float, spell: Callable[[float], str]) -> str:
    size = spell(abs(value))
    return size if not value or size.startswith("<") else f"{'+' if value > 0 else '-'}{size}"


def sharding_text(row: ModuleChange) -> str:
    """The weights whose PartitionSpec changed: `kernel P() → P('fsdp')`."""
    before, after = row.before_specs, row.after_specs
    changed = [name for name in before if after.get(name, before[name]) != before[name]]
    return "; ".join(f"{name} {before[name]} → {after[name]}" for name in changed)
