"""A module's IR as text, and the files that it is written to."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from nnxprof.processing.base.paths import name_of, parent_of
from nnxprof.processing.base.text import printable
from nnxprof.processing.by_module.listing import Line
from nnxprof.processing.loading.details import Listing
from nnxprof.processing.profile.model import Plan
from nnxprof.report.wording.plans import predicted_for

_WIDEST_ALIGNED = 88  # Notes line up after instructions that are no longer than this.
_SUFFIXES = {"jaxpr": "jaxpr", "stablehlo": "mlir", "hlo": "hlo"}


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


class FileNames:
    """`GPT/blocks.0.jaxpr` for a module, and `GPT/embed.attend.jaxpr` for one of its methods.

    Users choose these names, so each is made safe, and unique on a file system that ignores case.
    """

    def __init__(self) -> None:
        self._stems: dict[tuple[str, str | None], PurePath] = {}
        self._taken = {"program"}

    def file(self, path: str | None, method: str | None, level: str) -> PurePath:
        stem = "program" if path is None else self._stem(path, method)
        return PurePath(f"{stem}.{_SUFFIXES[level]}")

    def _stem(self, path: str, method: str | None) -> PurePath:
        if (path, method) not in self._stems:
            parent, name = parent_of(path), name_of(path)
            folder = self._stem(parent, None) if parent else PurePath()
            name = f"{name}.{method}" if method else name
            # Without its suffix, the folder of a module `a.hlo` cannot clash with `a`'s file.
            name = re.sub(r"[^\w.\[\] -]|^\.|\.(?=(jaxpr|mlir|hlo)?$)", "_", name)[:60]
            stem, number = folder / name, 1
            while str(stem).casefold() in self._taken:
                number += 1
                stem = folder / f"{name}~{number}"
            self._taken.add(str(stem).casefold())
            self._stems[path, method] = stem
        return self._stems[path, method]
