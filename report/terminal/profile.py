"""A profile as a table for the terminal. Figures are for one step on one device."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from nnxprof.processing.base.paths import Phase, child_of, is_special, name_of, parent_of
from nnxprof.processing.base.text import printable, shortened
from nnxprof.processing.base.units import ESTIMATED, UNKNOWN, count, figure, percent, size
from nnxprof.processing.findings.find import findings
from nnxprof.processing.profile.layout import TREE, Layout, Line, arranged, heavier_layers
from nnxprof.processing.profile.modules import Module, module_stats, per_step
from nnxprof.processing.profile.programs import programs_apart
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.profile.work import is_estimate
from nnxprof.report.terminal.heading import heading, part_cells
from nnxprof.report.terminal.lines import Cells, Text, cells_of, indented, table, warning_lines
from nnxprof.report.wording.plans import added_remat
from nnxprof.report.wording.steps import unfiltered

if TYPE_CHECKING:  # A report from the cache needs none of the attribution.
    from nnxprof.processing.loading.details import Part

_BAR_WIDTH = 10
_WIDTH = 110
_NAME_WIDTH = 42  # A longer name is shortened before a column goes.
_WHOLE = 0.9  # An only child scope with this fraction of its module's time or FLOPs is hidden.
# The default columns, besides the time. If a table is too wide, the last ones are dropped first.
_FIRST_LOOK = (
    "self",
    "FLOPs",
    "floor",
    "of peak",
    "memory",
    "collective",
    "",
    "fwd",
    "bwd",
    "params",
)
_SORTED_BY = {"flops": "FLOPs", "flops/s": "FLOP/s", "bytes/s": "B/s", "mfu": "MFU"}


def report_lines(selected: Selected, depth: int | None = None, layout: Layout = TREE) -> list[Text]:
    lines: list[Text] = []
    notes: list[str] = []
    profile, apart = selected.profile, programs_apart(selected)
    if apart:
        lines += heading(selected, per_step=False)
    for part in [selected.where(program=number) for number in apart] or [selected]:
        if apart and (number := part.selection.program) is not None:
            lines += [Text(), Text(printable(profile.programs[number].name), "bold")]
        if rows := shown_rows(part.in_steps, depth):
            found = arranged(rows, part.in_steps, layout)
            if layout.is_tree and not layout.wide:
                found = _without_whole_scopes(_without_namesakes(_without_zeros(found)))
            titles, *_ = cells = line_cells(found, part.in_steps, layout)
            lines += heading(part)
            if of_step := part_cells(part):
                lines += [Text(), *table(*of_step)]
            lines += [Text(), *table(*cells)]
            if layout.by == "path" and any(line.members > 1 for line in found):
                notes.append("*: equal layers, added up. `--no-fold` lists them.")
            notes += legend([line.figures for line in found], titles)
            notes += [] if layout.wide else ["`--wide` shows all columns."]
            lines += [
                Text(printable(f"{path} runs {ratio:.1f}× the FLOPs of its siblings."), "cyan")
                for path, ratio in heavier_layers(rows)
            ]
    lines += [Text(line, "dim") for line in _filled(list(dict.fromkeys(notes)))]
    if profile.modules and not shown_rows(selected.in_steps, depth):
        lines.append(Text("No op ran in this selection."))
    if remat := profile.plan and added_remat(profile.plan):
        lines += [Text(), Text(printable(remat[0]), "green", "Remat: ")]
        lines += [Text(printable(sentence)) for sentence in remat[1:]]
    if profile.plan and profile.plan.changes:
        from nnxprof.report.terminal.tuning import change_lines

        lines += [Text(), Text("This plan has these changes:", "bold"), *change_lines(profile.plan)]
    label = f"Finding{unfiltered(selected, 'step', 'phase')}: "
    for finding in findings(selected):
        lines += [Text(), Text(printable(finding.message), "cyan", label)]
    lines += warning_lines(profile.warnings)
    return lines if profile.modules else lines[1:]


def _filled(notes: Sequence[str]) -> list[str]:
    """Join the notes into lines, with as many whole notes on each line as fit."""
    lines: list[str] = []
    for note in notes:
        if lines and len(lines[-1]) + len(note) < _WIDTH:
            lines[-1] += f" {note}"
        else:
            lines.append(note)
    return lines


def _without_zeros(lines: Sequence[Line]) -> list[Line]:
    """Leave out each module that takes no time and holds no memory, unless all are like that."""
    return [x for x in lines if x.figures.total_ms or x.figures.peak_bytes] or list(lines)


def _without_namesakes(lines: Sequence[Line]) -> list[Line]:
    """Merge a module and a scope of the same name, such as `mlp/mlp`, into one row."""
    children = Counter(parent_of(line.name) for line in lines)
    kept: list[Line] = []
    shown_as = {"": ""}
    for number, line in enumerate(lines):
        parent, name, row = parent_of(line.name), name_of(line.name), line.figures
        outer = lines[number - 1].figures
        is_namesake = name_of(parent) == name and children[parent] == 1
        if is_namesake and None in (row.class_name, outer.class_name):
            self_ms = kept[-1].figures.self_ms + row.self_ms
            module = outer if outer.class_name else row
            described = {key: getattr(module, key) for key in ("class_name", "params", "repeats")}
            merged = replace(kept[-1].figures, self_ms=self_ms, **described)
            kept[-1], shown_as[line.name] = kept[-1]._replace(figures=merged), shown_as[parent]
        else:
            shown_as[line.name] = child_of(shown_as.get(parent, parent), name)
            kept.append(line._replace(name=shown_as[line.name]))
    return kept


def _without_whole_scopes(lines: Sequence[Line]) -> list[Line]:
    """Count a scope that is nearly all of its module, such as `q_proj/einsum`, as self time."""
    children = Counter(parent_of(line.name) for line in lines)
    kept: list[Line] = []
    for line in lines:
        row, parent = line.figures, kept[-1].figures if kept else None
        is_only = children[parent_of(line.name)] == 1 and not children[line.name]
        is_scope = row.class_name is None and not is_special(row.path)
        if parent and is_only and is_scope and kept[-1].name == parent_of(line.name):
            has_all_flops = bool(row.flops) and (row.flops or 0) >= _WHOLE * (parent.flops or 0)
            if has_all_flops or row.total_ms >= _WHOLE * parent.total_ms:
                kept[-1] = kept[-1]._replace(figures=replace(parent, self_ms=parent.total_ms))
                continue
        kept.append(line)
    return kept


def line_cells(lines: Sequence[Line], selected: Selected, layout: Layout) -> Cells:
    labels = [_label(line, layout) for line in lines]
    cells = module_cells([line.figures for line in lines], labels, selected)
    sorted_by = _SORTED_BY.get(layout.sort or "", layout.sort)
    return cells if layout.wide else _first_look(cells, sorted_by)


def _first_look(cells: Cells, sorted_by: str | None) -> Cells:
    """Keep the most important columns, as many as fit the width."""
    titles, rows, left = cells
    widths = [max(map(len, column)) + 2 for column in zip(titles, *rows, strict=True)]
    widths[0] = min(widths[0], _NAME_WIDTH + 2)
    wanted = [titles.index(x) for x in dict.fromkeys((sorted_by, *_FIRST_LOOK)) if x in titles[3:]]
    kept = [0, 1, 2, *wanted]
    while sum(widths[n] for n in kept) - 2 > _WIDTH:
        kept.pop()
    kept.sort()
    room = _WIDTH - sum(widths[n] for n in kept[1:])
    return (
        [titles[n] for n in kept],
        [(shortened(row[0], room), *(row[n] for n in kept[1:])) for row in rows],
        {column for column, n in enumerate(kept) if n in left},
    )


def part_table(parts: Sequence["Part"], selected: Selected, origin: str) -> list[Text]:
    rows = [
        [x.path, x.name, figure(selected.per_step(x.ms)), percent(x.ms / summary(selected).busy_ms)]
        for x in parts
    ]
    return table(["module", origin, f"self {time_title(selected)}", "share"], rows, left={0, 1})


def shown_rows(selected: Selected, depth: int | None) -> list[Module]:
    """Return the rows down to `depth`, without the bracketed rows that took no time."""
    rows = module_stats(selected, depth)
    return [row for row in rows if row.total_ms or not is_special(row.path)]


def time_title(selected: Selected) -> str:
    if selected.profile.plan:
        return "predicted ms"
    return "ms/step" if len(selected.steps) else "ms"


def module_cells(rows: list[Module], labels: Sequence[str], selected: Selected) -> Cells:
    """Return the table of modules, without the columns that are empty."""
    rows = [per_step(row, selected) for row in rows]
    busy_ms = selected.per_step(summary(selected).busy_ms)
    shares = [row.total_ms / busy_ms if busy_ms else 0 for row in rows]
    has_backward = any("backward" in row.phases for row in rows)
    has_spread = len(selected.devices) > 1 and not selected.profile.plan
    time = time_title(selected)
    columns = {
        "module": labels,
        time: [_mark(x.estimated_ms, x.total_ms) + figure(x.total_ms) for x in rows],
        "share": [percent(share) for share in shares],
        "": [_bar(share) for share in shares],
        "self": [figure(x.self_ms) for x in rows],
        "fwd": [_phase(x, "forward") if has_backward else "" for x in rows],
        "bwd": [_phase(x, "backward") for x in rows],
        "remat": [_phase(x, "recompute") for x in rows],
        "floor": [figure(x.floor_ms) if x.floor_ms else "" for x in rows],
        "collective": [figure(x.collective_ms) if x.collective_ms else "" for x in rows],
        "by device": [_on_devices(x) if has_spread else "" for x in rows],
        "est.": [f"{x.estimated_ms / x.total_ms:.0%}" if x.estimated_ms else "" for x in rows],
        "params": [count(x.params) for x in rows],
        "FLOPs": [_flops(x) for x in rows],
        "FLOP/s": [count(x.flops_per_s) for x in rows],
        "B/s": [count(x.bytes_per_s) if x.bound == "memory" else "" for x in rows],
        "of peak": [percent(_of_peak(x)) for x in rows],
        "bound": [x.bound or UNKNOWN for x in rows],
        "model": [count(x.model_flops) for x in rows],
        "MFU": [percent(x.model_utilization) for x in rows],
        "memory": [size(x.peak_bytes) for x in rows],
    }
    return cells_of(columns, left=("module", "", "bound"), always=5)


def _phase(row: Module, phase: Phase) -> str:
    return figure(row.phases[phase]) if phase in row.phases else ""


def _on_devices(row: Module) -> str:
    return f"{figure(row.device_min_ms)}–{figure(row.device_max_ms)}"


def _flops(row: Module) -> str:
    bound = "" if row.flops_complete or row.flops is None else "≥"
    return _mark(row.estimated_flops, row.flops) + bound + count(row.flops)


def _of_peak(row: Module) -> float | None:
    """Return the floor divided by the time. A CPU has no floors, so use the limiting rate there."""
    if row.floor_ms and row.total_ms:
        return row.floor_ms / row.total_ms
    return row.bandwidth_utilization if row.bound == "memory" else row.utilization


def _mark(estimated: float | None, whole: float | None) -> str:
    return ESTIMATED if is_estimate(estimated, whole) else ""


def _label(line: Line, layout: Layout) -> str:
    label, row = indented(line.name) if layout.is_tree else line.name, line.figures
    if row.class_name and not name_of(line.name).startswith(row.class_name):
        label += f" ({row.class_name})"
    layers = max(line.members, row.repeats or 1)
    return f"{label} ×{layers}" if layers > 1 else label


def _bar(fraction: float) -> str:
    full, eighths = divmod(round(fraction * _BAR_WIDTH * 8), 8)
    return "█" * full + " ▏▎▍▌▋▊▉"[eighths].strip()


def legend(rows: list[Module], titles: Container[str]) -> Iterator[str]:
    """Explain the columns and marks that the table has."""
    if "est." in titles:
        yield "est.: the part of a time that is estimated, as in a fusion across modules (~: most)."
    elif any(is_estimate(row.estimated_ms, row.total_ms) for row in rows):
        yield "~: mostly an estimate."
    if "floor" in titles:
        yield "floor: the least time at the peak rates."
    if "of peak" in titles:
        yield "of peak: of the FLOP/s or the bandwidth, whichever bounds each op."
    if "FLOP/s" in titles:
        yield "FLOPs: of the compiled program, with recomputation and what the compiler added."
    if "model" in titles:
        share = ", and MFU their rate of peak" if "MFU" in titles else ""
        yield f"model: the FLOPs of the code as written{share}."
    if "FLOPs" in titles and any(x.flops is not None and not x.flops_complete for x in rows):
        yield "≥: some ops' FLOPs cannot be counted, such as those of custom calls."
