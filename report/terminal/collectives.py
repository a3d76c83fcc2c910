"""What each module communicates, as a table. Figures are for one step on one device."""

from nnxprof.processing.base.text import printable
from nnxprof.processing.base.units import UNKNOWN, count, duration, figure, size
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import by_axes, collectives, selected_mesh, traffic
from nnxprof.report.terminal.lines import Text, table
from nnxprof.report.wording.plans import predicted_for


def collective_lines(selected: Selected, most: int) -> list[Text]:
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
