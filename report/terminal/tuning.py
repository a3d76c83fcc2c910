"""A tuning as a to-do list: each change with its gain and its edits, and what did not pay."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnxprof.processing.base.text import printable
from nnxprof.processing.base.units import count, duration, size
from nnxprof.processing.findings.check import Finding
from nnxprof.processing.format.record import ChangeRecord, Cost
from nnxprof.processing.profile.model import Plan
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.summary import summary, throughput
from nnxprof.report.terminal.lines import Text, warning_lines
from nnxprof.report.wording.plans import (
    added_remat,
    adds_remat,
    edits_of,
    how_to_wrap,
    predicted_for,
    summary_of,
    verdict,
)

_INDENT = "   "


class Tried(NamedTuple):
    code: str
    change: ChangeRecord | None
    error: str | None

    def brief(self) -> str:
        if not self.change or not self.change.gain:
            return f"{self.code}: {self.error}"
        is_a_policy = self.code == "remat" and not adds_remat(self.change)
        which = f" ({self.change.summary})" * is_a_policy
        return f"{self.code}: tried: {_gain(*self.change.gain)}{which}"


def tuning_lines(
    before: Selected,
    best: Selected,
    dropped: Sequence[Tried],
    estimates: Sequence[Finding],
    *,
    is_whole: bool,
) -> list[Text]:
    first, plan = before.profile.plan, best.profile.plan
    assert first
    assert plan
    old, new = summary(before).wall_ms, summary(best).wall_ms
    memory = _from_to(size(first.needed_bytes), size(plan.needed_bytes))
    now = "now " * (plan.fits and not first.fits)
    facts = [
        predicted_for(plan),
        f"step ≈ {_from_to(duration(old), duration(new))}",
        f"{now}{verdict(plan)}: {memory} of {size(plan.usable_bytes)}",
    ]
    for unit in ("tokens", "examples"):
        rates = [getattr(throughput(x), f"{unit}_per_s") for x in (before, best)]
        facts += [f"≈ {_from_to(*map(count, rates))} {unit}/s"] if all(rates) else []
    lines = [Text(" | ".join(facts), "bold")]
    if given := added_remat(first):
        lines += [Text(), Text(printable(given[0]), "green", "Before all, from add_remat=: ")]
        lines += [Text(printable(_INDENT + sentence)) for sentence in given[1:]]
    lines += change_lines(plan)
    if not plan.changes and is_whole:
        has_tried = any(x.change for x in dropped)
        lines += [Text(), Text("No change paid." if has_tried else "There was no change to try.")]
    if not is_whole:
        lines += [Text(), Text("It was stopped early, so more changes may pay.", "yellow")]
    if dropped:
        lines += [Text(), Text("Not kept:", "bold")]
    lines += [Text(x) for x in dict.fromkeys(printable(_INDENT + x.brief()) for x in dropped)]
    for finding in estimates:
        lines += [Text(), Text(printable(finding.message), "cyan", "Estimate, not tried: ")]
    return [*lines, *warning_lines(best.profile.warnings)]


def change_lines(plan: Plan) -> Iterator[Text]:
    for number, change in enumerate(plan.changes, start=1):
        yield Text()
        yield Text(printable(title_of(change, plan)), "green", f"{number}. {change.code}: ")
        yield from (x._replace(text=_INDENT + x.text) for x in edit_lines(change, plan))


def title_of(change: ChangeRecord, plan: Plan) -> str:
    gain = f"{_gain(*change.gain)}. " if change.gain else ""
    numbers = "The numbers stay the same." if change.exact else "That changes the rounding."
    return f"{gain}{summary_of(change, plan)}. {numbers}"


def edit_lines(change: ChangeRecord, plan: Plan) -> Iterator[Text]:
    """Show the edits as a diff. A file's new imports and helpers come before its first edit."""
    edits = edits_of(change, plan)
    for file in dict.fromkeys(_file(edit.source) for edit in edits):
        own = [edit for edit in edits if _file(edit.source) == file]
        needs = dict.fromkeys(x for edit in own for x in edit.needs)
        if imports_first := sorted(needs, key=lambda code: code.startswith("def ")):
            yield Text(printable(f"{file or 'Your file'}, after its imports:"), "bold")
            for line in "\n".join(imports_first).split("\n"):
                yield Text(printable(f"+ {line}".rstrip()), "green")
        for edit in own:
            where = edit.source or "In your code"
            if edit.new:
                yield Text(printable(where), "bold")
                yield Text(printable(f"- {edit.old}"), "red")
                yield Text(printable(f"+ {edit.new}"), "green")
            else:
                yield Text(printable(f"{where}: {edit.words}."))
    yield from map(Text, how_to_wrap(plan) if adds_remat(change) else ())


def _file(source: str | None) -> str:
    return (source or "").rpartition(":")[0]


def _gain(old: Cost, new: Cost) -> str:
    time = _from_to(duration(old.ms), duration(new.ms))
    memory = _from_to(size(old.bytes), size(new.bytes))
    fit = ", which fits" if new.fits else ", which does not fit"
    return f"{time}, {memory}{fit * (not old.fits or not new.fits)}"


def _from_to(old: str, new: str) -> str:
    """Format a change, such as "101 → 113 GiB"."""
    (figure, _, unit), is_same = old.partition(" "), old == new
    return new if is_same else f"{figure if unit and new.endswith(f' {unit}') else old} → {new}"
