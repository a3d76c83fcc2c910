"""The report's lists of a step's ops, collectives and compilations."""

from nnxprof.processing.base.text import printable, shortened
from nnxprof.processing.base.units import UNKNOWN, count, duration, figure, plural, size
from nnxprof.processing.profile.ops import WholeOp, what_it_computes, whole_ops
from nnxprof.processing.profile.programs import compilations
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import by_axes, collectives, selected_mesh, traffic
from nnxprof.report.terminal.lines import Cells, Text, cells_of, table
from nnxprof.report.terminal.profile import time_title
from nnxprof.report.wording.plans import predicted_for

_MODULE_WIDTH = 48


def ops_lines(selected: Selected, path: str | None, sort: str | None, most: int) -> list[Text]:
    """List the ops that a module or its children have a part in. With no `path`, list all ops."""
    selected = selected.in_steps
    ops = whole_ops(selected, path, sort or "total")
    if not ops:
        return [Text("No op ran in this selection.")]
    lines = table(*_op_cells(ops[:most], selected))
    if any(len(op.paths) > 1 for op in ops[:most]):
        lines.append(Text("+N: that many more modules share the op. Its figures are whole.", "dim"))
    if len(ops) > most:
        lines.append(Text(f"and {len(ops) - most:,} more. `--top N` lists N.", "dim"))
    return lines


def _op_cells(ops: list[WholeOp], selected: Selected) -> Cells:
    def per_step(ms: float | None) -> str:
        return figure(None if ms is None else selected.per_step(ms))

    def modules(paths: list[str]) -> str:
        return shortened(paths[0], _MODULE_WIDTH) + (f" +{len(paths) - 1}" if paths[1:] else "")

    columns: dict[str, list[str]] = {
        time_title(selected): [per_step(op.ms) for op in ops],
        "floor": [per_step(op.floor_ms) for op in ops],
        "what": [what_it_computes(op, selected) or UNKNOWN for op in ops],
        "module": [modules(op.paths) for op in ops],
        "kind": [op.kind for op in ops],
        "phase": [op.phase for op in ops],
        "in flight": [per_step(op.in_flight_ms) for op in ops],
        "FLOP/s": [count(op.flops_per_s) for op in ops],
        "B/s": [count(op.bytes_per_s) for op in ops],
        "regs": [count(op.registers) for op in ops],
        "occupancy": [UNKNOWN if op.occupancy is None else f"{op.occupancy:.0%}" for op in ops],
        "source": [op.source or UNKNOWN for op in ops],
        "op": [op.name for op in ops],
    }
    return cells_of(columns, left=("what", "module", "kind", "phase", "source", "op"), always=1)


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
    shown = rows[:most]
    columns: dict[str, list[str]] = {
        "module": [row.path for row in shown],
        "phase": [row.phase for row in shown],
        "kind": [row.kind for row in shown],
        "axes": [", ".join(row.axes or ()) or UNKNOWN for row in shown],
        "bytes": [size(row.bytes) for row in shown],
        "per step": [f"{selected.per_step(row.count):g}" for row in shown],
        "ms/step": [figure(selected.per_step(row.ms)) for row in shown],
        "exposed": [figure(selected.per_step(row.exposed_ms)) for row in shown],
        "bus B/s": [count(row.bus_bytes_per_s) for row in shown],
        "source": [row.source or UNKNOWN for row in shown],
    }
    lines += [Text(), *table(*cells_of(columns, ("module", "phase", "kind", "axes", "source")))]
    return lines + ([Text(f"and {len(rows) - most:,} more", "dim")] if len(rows) > most else [])


def compilation_lines(selected: Selected, most: int) -> list[Text]:
    """List the `most` longest compilations in the order they happened, with times and causes."""
    found = compilations(selected)
    if not found:
        return [Text("Nothing was compiled while this capture recorded. `skip=` leaves it out.")]
    totals = [x.trace_ms + x.lower_ms + x.compile_ms for x in found]
    longest = sorted(range(len(found)), key=lambda row: -totals[row])[:most]
    shown = [found[row] for row in sorted(longest)]
    columns = {
        "function": [x.function or UNKNOWN for x in shown],
        "trace ms": [figure(x.trace_ms) for x in shown],
        "lower ms": [figure(x.lower_ms) for x in shown],
        "compile ms": [figure(x.compile_ms) for x in shown],
        "cache": ["hit" if x.cached else "" for x in shown],
        "compiled again for": [x.cause or "" for x in shown],
    }
    cells = cells_of(columns, left=("function", "cache", "compiled again for"))
    title = Text(f"{plural(len(found), 'compilation')} in {duration(sum(totals))}", "bold")
    more = [Text(f"and {len(found) - most:,} shorter", "dim")] if len(found) > most else []
    return [title, Text(), *table(*cells), *more]
