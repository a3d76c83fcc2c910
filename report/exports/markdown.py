"""A report or a comparison for a pull request: the gist, with the whole table folded away.

It is in GitHub's Markdown, and users' text stays text in every piece of it.
"""

import re
from collections.abc import Sequence

from nnxprof.processing.base.paths import depth_of
from nnxprof.processing.base.text import printable
from nnxprof.processing.comparison.model import ComparisonResult, has_changed
from nnxprof.processing.findings.find import findings
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.modules import Module
from nnxprof.processing.profile.selected import Selected
from nnxprof.report.terminal.comparison import comparison_cells, comparison_legend, timed_rows
from nnxprof.report.terminal.heading import heading, part_cells
from nnxprof.report.terminal.profile import legend, module_cells, shown_rows
from nnxprof.report.terminal.tuning import edit_lines, title_of
from nnxprof.report.wording.plans import added_remat
from nnxprof.report.wording.steps import unfiltered
from nnxprof.report.wording.verdicts import comparison_facts, headline, shows_net

_SHORT = 25  # A table with more rows than this is folded away.
# GitHub makes links, mentions, emoji and formulas of plain text even when it is escaped, and
# leaves only code alone.
_LINKED = re.compile(r"(?<!\S)(\S*(?:[@$]|#\d|://|www\.|:\w+:|\bGH-\d)\S*)", re.IGNORECASE)
_PUNCTUATION = re.compile(r"[\\`*\[\]<>&~|#!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= |$)")


def export(capture: Capture, selected: Selected, depth: int | None) -> str:
    profile = capture.profile
    in_steps = selected.in_steps
    rows = shown_rows(in_steps, depth)
    blocks = []
    if rows:
        first, *facts = (text(x.plain) for x in heading(selected))
        top = rows if depth is not None else _top(rows)
        every = module_cells(rows, [row.path for row in rows], in_steps)
        parts = [table(*cells)] if (cells := part_cells(in_steps)) else []
        short = module_cells(top, [row.path for row in top], in_steps)
        blocks += [f"**{first}**", *facts, *parts, table(*short)]
        if len(top) < len(rows):
            blocks.append(folded("All modules", table(*every)))
        notes = ["Figures are for one step on one device.", *legend(rows, every[0])]
        blocks.append(text(" ".join(notes)))
    elif profile.modules:
        blocks.append("No op ran in this selection.")
    if remat := profile.plan and added_remat(profile.plan):
        blocks += [f"**Remat:** {prose(remat[0])}", *map(prose, remat[1:])]
    if plan := profile.plan:
        for change in plan.changes:
            code = "\n".join(f"    {line.text}" for line in edit_lines(change, plan))
            blocks += [f"**{text(change.code)}:** {prose(title_of(change, plan))}", code]
    label = f"Finding{unfiltered(selected, 'step', 'phase')}"
    blocks += [f"**{label}:** {prose(x.message)}" for x in findings(selected)]
    blocks += [f"**Warning:** {prose(x.message)}" for x in profile.warnings]
    return "\n\n".join(blocks)


def _top(rows: list[Module]) -> list[Module]:
    """Keep as many whole levels as make a short table, and at least the roots' children."""
    depths = sorted(depth_of(row.path) for row in rows)
    deepest = max(depths[_SHORT] - 1, 1) if len(rows) > _SHORT else depths[-1]
    return [row for row in rows if depth_of(row.path) <= deepest]


def comparison_markdown(comparison: ComparisonResult, depth: int | None = None) -> str:
    """What changed comes first, and the whole table is folded away."""
    blocks = [f"**{text(headline(comparison))}**", *map(text, comparison_facts(comparison))]
    rows = timed_rows(comparison, depth)
    if changed := [row for row in rows if has_changed(row)]:
        blocks.append(table(*comparison_cells(changed, str, net=shows_net(comparison))))
    if rows:
        whole = table(*comparison_cells(rows, str, net=shows_net(comparison)))
        blocks += [folded("All modules", whole), text(comparison_legend(comparison))]
    blocks += [f"**Warning:** {prose(notice.message)}" for notice in comparison.warnings]
    return "\n\n".join(blocks)


def text(words: str) -> str:
    """`words` on one line, with nothing in them read as markup."""
    return _escaped(words.strip())


def prose(message: str) -> str:
    """Escape one of our messages, whose backticks mark code. A backtick in a name is harmless."""
    pieces = re.split("`([^`]+)`", message.strip())
    return "".join(code(x) if number % 2 else _escaped(x) for number, x in enumerate(pieces))


def code(words: str) -> str:
    words = printable(words)
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    pad = " " if words.strip() and {words[0], words[-1]} & {"`", " "} else ""
    return f"{fence}{pad}{words}{pad}{fence}"


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], left: set[int]) -> str:
    """Return a Markdown table. The first column holds names, which are set as code."""
    lines = [
        map(_cell, titles),
        (":--" if number in left else "--:" for number in range(len(titles))),
        *([code(name).replace("|", r"\|"), *map(_cell, cells)] for name, *cells in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _escaped(words: str) -> str:
    pieces = _LINKED.split(printable(words))
    return "".join(
        code(piece) if number % 2 else _PUNCTUATION.sub(r"\\\g<0>", piece)
        for number, piece in enumerate(pieces)
    )


def _cell(figure: str) -> str:
    """Escape one of our own figures or words, in which only `~` and `<` could be markup."""
    return re.sub("[~<]", r"\\\g<0>", figure)
