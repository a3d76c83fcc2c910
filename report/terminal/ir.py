"""A module's IR as text."""

from collections.abc import Sequence

from nnxprof.processing.base.text import printable
from nnxprof.processing.by_module.listing import Line
from nnxprof.processing.loading.details import Listing
from nnxprof.processing.profile.model import Plan
from nnxprof.report.wording.plans import predicted_for

_WIDEST_ALIGNED = 88  # Notes line up after instructions that are no longer than this.


def listings_text(listings: Sequence[Listing], plan: Plan | None = None) -> str:
    return (f"// {predicted_for(plan)}\n" if plan else "") + "\n\n".join(
        f"// {printable(program)}: {ms:.3f} ms per step and device\n{ir_text(lines)}"
        for program, ms, lines in listings
    )


def ir_text(lines: Sequence[Line], comment: str = "//") -> str:
    """Each line with its time before it, and its module, phase and source after it."""
    texts = [f"{'  ' * line.depth}{printable(line.text)}" for line in lines]
    width = max((len(text) for text in texts if len(text) <= _WIDEST_ALIGNED), default=0)
    timed = any(line.ms is not None for line in lines)
    rows = []
    for line, text in zip(lines, texts, strict=True):
        time = "" if line.ms is None else f"{line.ms:.3f} ms"
        phase = None if line.phase in ("forward", "other") else line.phase
        notes = printable("  ".join(filter(None, (line.path, phase, line.source))))
        row = f"{text:<{width}}  {comment} {notes}" if notes else text
        rows.append(f"{time:>11}  {row}" if timed else row)
    return "\n".join(rows)
