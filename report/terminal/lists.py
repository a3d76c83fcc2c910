"""The report's lists: of a step's ops, of what it communicated, and of what was compiled."""

from nnxprof.processing.base.text import printable, shortened
from nnxprof.processing.base.units import UNKNOWN, count, duration, figure, plural, size
from nnxprof.processing.profile.ops import WholeOp, what_it_computes, whole_ops
from nnxprof.processing.profile.programs import compilations
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import by_axes, collectives, selected_mesh, traffic
from nnxprof.report.terminal.lines import Text, table
from nnxprof.report.terminal.profile import time_title
from nnxprof.report.wording.plans import predicted_for

_OP_TITLES = (
    *("floor", "what", "module", "kind", "phase", "in flight", "FLOP/s", "B/s", "regs"),
    *("occupancy", "source", "op"),
)
_OP_TEXTS = ("what", "module", "kind", "phase", "source", "op")
_MODULE_WIDTH = 48


def ops_lines(selected: Selected, path: str | None, sort: str | None, most: int) -> list[Text]:
    """Those that a module or its children have a part in, or all."""
    selected = selected.in_steps
    ops = whole_ops(selected, path, sort or "total")
    rows = [_op_cells(op, selected) for op in ops[:most]]
    titles = [time_title(selected), *_OP_TITLES]
    said = [n for n in range(len(titles)) if {row[n] for row in rows} - {"", UNKNOWN}]
    lines = table(
        [titles[n] for n in said],
        [[row[n] for n in said] for row in rows],
        left={column for column, n in enumerate(said) if titles[n] in _OP_TEXTS},
    )
    if any(len(op.paths) > 1 for op in ops[:most]):
        lines.append(Text("+N: that many more modules share the op. Its figures are whole.", "dim"))
    if len(ops) > most:
        lines.append(Text(f"and {len(ops) - most:,} more. `--top N` lists N.", "dim"))
    return lines if ops else [Text("No op ran in this selection.")]


def _op_cells(op: WholeOp, selected: Selected) -> list[str]:
    def per_step(ms: float | None) -> str:
        return figure(None if ms is None else selected.per_step(ms))

    return [
        per_step(op.ms),
        per_step(op.floor_ms),
        what_it_computes(op, selected) or UNKNOWN,
        shortened(op.paths[0], _MODULE_WIDTH) + (f" +{len(op.paths) - 1}" if op.paths[1:] else ""),
        op.kind,
        op.phase,
        per_step(op.in_flight_ms),
        count(op.flops_per_s),
        count(op.bytes_per_s),
        count(op.registers),
        UNKNOWN if op.occupancy is None else f"{op.occupancy:.0%}",
        op.source or UNKNOWN,
        op.name,
    ]


def collective_lines(selected: Selected, most: int) -> list[Text]:
    """What each module communicates. Figures are for one step on one device."""
    profile, selected = selected.profile, selected.in_steps
    rows = collectives(selected)
    if not rows:
        return [Text("No collective ran in this selection, or the trace lacks its program.")]
    lines = [Text(predicted_for(profile.plan), "bold")] if profile.plan else []
    if mesh := selected_mesh(selected):
        axes = " × ".join(f"{name} {length}" for name, length in mesh.items())
        lines.append(Text(printable(f"mesh: {axes}"), "bold"))
    for name, along in by_axes(rows).items():
        moved, ms, exposed = map(selected.per_step, traffic(along))
        facts = f"{size(moved)} a step in {duration(ms)}, {duration(exposed)} of it exposed"
        lines.append(Text(printable(f"along {name or 'unknown axes'}: {facts}")))
    cells = [
        [
            row.path,
            row.phase,
            row.kind,
            ", ".join(row.axes or ()) or UNKNOWN,
            size(row.bytes),
            f"{selected.per_step(row.count):g}",
            figure(selected.per_step(row.ms)),
            figure(selected.per_step(row.exposed_ms)),
            count(row.bus_bytes_per_s),
            row.source or UNKNOWN,
        ]
        for row in rows[:most]
    ]
    titles = ["module", "phase", "kind", "axes", "bytes", "per step", "ms/step", "exposed"]
    titles += ["bus B/s", "source"]
    lines += [Text(), *table(titles, cells, left={0, 1, 2, 3, 9})]
    return lines + ([Text(f"and {len(rows) - most:,} more", "dim")] if len(rows) > most else [])


def compilation_lines(selected: Selected, most: int) -> list[Text]:
    """What was compiled, for how long and why. It has the longest, in their order."""
    found = compilations(selected)
    if not found:
        return [Text("Nothing was compiled while this capture recorded. `skip=` leaves it out.")]
    totals = [x.trace_ms + x.lower_ms + x.compile_ms for x in found]
    shown = sorted(sorted(range(len(found)), key=lambda row: -totals[row])[:most])
    cells = [
        [
            x.function or UNKNOWN,
            *map(figure, (x.trace_ms, x.lower_ms, x.compile_ms)),
            "hit" if x.cached else "",
            x.cause or "",
        ]
        for x in map(found.__getitem__, shown)
    ]
    titles = ["function", "trace ms", "lower ms", "compile ms", "cache", "compiled again for"]
    lines = [
        Text(f"{plural(len(found), 'compilation')} in {duration(sum(totals))}", "bold"),
        Text(),
    ]
    lines += table(titles, cells, left={0, 4, 5})
    return lines + (
        [Text(f"and {len(found) - most:,} shorter", "dim")] if len(found) > most else []
    )
