"""A tuning as a to-do list: each change with its gain and its edits, and what did not pay."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnxprof.processing.base.text import printable
from nnxprof.processing.base.units import count, duration, size
from nnxprof.processing.findings.find import findings
from nnxprof.processing.format.record import ChangeRecord, Cost
from nnxprof.processing.profile.model import Plan
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.summary import summary, throughput
from nnxprof.report.terminal.lines import Text, warning_lines
from nnxprof.report.wording.plans import (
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
    answers: Sequence[str]  # The findings whose advice it has tested.

    def brief(self) -> str:
        if self.change and self.change.gain:
            policy = f" ({self.change.summary})" * (
                self.code == "remat" and bool(self.change.edits)
            )
            return f"{self.code}: tried: {_gain(*self.change.gain)}{policy}"
        return f"{self.code}: {self.error}"


def tuning_lines(
    before: Selected, best: Selected, dropped: Sequence[Tried], *, is_whole: bool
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
    lines = [Text(" | ".join(facts), "bold"), *change_lines(plan)]
    if not plan.changes:
        lines += [
            Text(),
            Text(
                "No change paid."
                if any(x.change for x in dropped)
                else "There was no change to try."
            ),
        ]
    if not is_whole:
        lines += [Text(), Text("It was stopped early, so more changes may pay.", "yellow")]
    if dropped:
        lines += [Text(), Text("Not kept:", "bold")]
    lines += [Text(x) for x in dict.fromkeys(printable(_INDENT + x.brief()) for x in dropped)]
    # A trial has disproved these, unless another trial of that change was kept.
    kept = {change.code for change in plan.changes}
    disproved = {x for tried in dropped if tried.code not in kept for x in tried.answers}
    for finding in (x for x in findings(best) if x.code not in disproved):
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
    """As a diff. What a file lacks comes before its first edit."""
    edits = edits_of(change, plan)
    for file in dict.fromkeys(_file(edit.source) for edit in edits):
        own = [edit for edit in edits if _file(edit.source) == file]
        needs = sorted(
            dict.fromkeys(x for edit in own for x in edit.needs), key=lambda x: "\n" in x
        )
        if needs:
            yield Text(printable(f"{file or 'Your file'}, after its imports:"), "bold")
            yield from (
                Text(printable(f"+ {x}".rstrip()), "green")
                for each in needs
                for x in each.split("\n")
            )
        for edit in own:
            where = edit.source or "In your code"
            yield Text(
                printable(where if edit.new else f"{where}: {edit.words}."), "bold" * bool(edit.new)
            )
            if edit.new:
                yield Text(printable(f"- {edit.old}"), "red")
                yield Text(printable(f"+ {edit.new}"), "green")
    yield from map(Text, how_to_wrap(plan) if adds_remat(change) else ())


def _file(source: str | None) -> str:
    return (source or "").rpartition(":")[0]


def _gain(old: Cost, new: Cost) -> str:
    time, memory = (
        (_from_to(duration(old.ms), duration(new.ms))),
        _from_to(size(old.bytes), size(new.bytes)),
    )
    fit = ", which fits" if new.fits else ", which does not fit"
    return f"{time}, {memory}{fit * (not old.fits or not new.fits)}"


def _from_to(old: str, new: str) -> str:
    """Such as "101 → 113 GiB"."""
    (figure, _, unit), is_same = old.partition(" "), old == new
    return new if is_same else f"{figure if unit and new.endswith(f' {unit}') else old} → {new}"
