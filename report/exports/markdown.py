"""A report or a comparison for a pull request: the gist, with the whole table folded away."""

from nnxprof.processing.base.paths import depth_of
from nnxprof.processing.comparison.model import ComparisonResult, has_changed
from nnxprof.processing.findings.find import findings
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.modules import Module
from nnxprof.processing.profile.selected import Selected
from nnxprof.report.terminal.comparison import comparison_cells, comparison_legend, timed_rows
from nnxprof.report.terminal.heading import heading, part_cells
from nnxprof.report.terminal.profile import legend, module_cells, shown_rows
from nnxprof.report.wording import markdown
from nnxprof.report.wording.plans import added_remat
from nnxprof.report.wording.steps import unfiltered
from nnxprof.report.wording.verdicts import comparison_facts, headline, shows_net

_SHORT = 25  # Rows that a reader takes in at once.


def export(capture: Capture, selected: Selected, depth: int | None) -> str:
    profile = capture.profile
    in_steps = selected.in_steps
    rows = shown_rows(in_steps, depth)
    blocks = []
    if rows:
        first, *facts = (markdown.text(x.plain) for x in heading(selected))
        top = rows if depth is not None else _top(rows)
        every = module_cells(rows, [row.path for row in rows], in_steps)
        blocks += [f"**{first}**", *facts, *_parts(in_steps), _table(top, in_steps)]
        if len(top) < len(rows):
            blocks.append(markdown.folded("All modules", markdown.table(*every)))
        notes = ["Figures are for one step on one device.", *legend(rows, every[0])]
        blocks.append(markdown.text(" ".join(notes)))
    elif profile.modules:
        blocks.append("No op ran in this selection.")
    if remat := profile.plan and added_remat(profile.plan):
        blocks += [f"**Remat:** {markdown.prose(remat[0])}", *map(markdown.prose, remat[1:])]
    label = f"Finding{unfiltered(selected, 'step', 'phase')}"
    blocks += [f"**{label}:** {markdown.prose(x.message)}" for x in findings(selected)]
    blocks += [f"**Warning:** {markdown.prose(x.message)}" for x in profile.warnings]
    return "\n\n".join(blocks)


def _parts(selected: Selected) -> list[str]:
    return [markdown.table(*cells)] if (cells := part_cells(selected)) else []


def _top(rows: list[Module]) -> list[Module]:
    """As many whole levels as make a short table, and at least the roots' children."""
    depths = sorted(depth_of(row.path) for row in rows)
    deepest = max(depths[_SHORT] - 1, 1) if len(rows) > _SHORT else depths[-1]
    return [row for row in rows if depth_of(row.path) <= deepest]


def _table(rows: list[Module], selected: Selected) -> str:
    return markdown.table(*module_cells(rows, [row.path for row in rows], selected))


def comparison_markdown(comparison: ComparisonResult, depth: int | None = None) -> str:
    """What changed comes first, and the whole table is folded away."""
    blocks = [
        f"**{markdown.text(headline(comparison))}**",
        *map(markdown.text, comparison_facts(comparison)),
    ]
    rows = timed_rows(comparison, depth)
    if changed := [row for row in rows if has_changed(row)]:
        blocks.append(
            markdown.table(*comparison_cells(changed, str, net=shows_net(comparison)), left={0, 4})
        )
    if rows:
        whole = markdown.table(*comparison_cells(rows, str, net=shows_net(comparison)), left={0, 4})
        blocks += [
            markdown.folded("All modules", whole),
            markdown.text(comparison_legend(comparison)),
        ]
    blocks += [f"**Warning:** {markdown.prose(notice.message)}" for notice in comparison.warnings]
    return "\n\n".join(blocks)
