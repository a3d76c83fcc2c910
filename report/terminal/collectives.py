"""What each module communicates, as a table. Figures are for one step on one device."""

from dataclasses import replace

from nnxprof.processing.profile.communication import by_axes, collectives, traffic
from nnxprof.processing.profile.model import Profile
from nnxprof.processing.profile.selection import Selection
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.profile.weights import selected_mesh
from nnxprof.processing.text import printable
from nnxprof.report.terminal.lines import Text, table
from nnxprof.report.wording.plans import predicted_for
from nnxprof.report.wording.units import UNKNOWN, count, duration, figure, size


def collective_lines(profile: Profile, selection: Selection, most: int) -> list[Text]:
    rows, whole = collectives(profile, selection), summary(profile, replace(selection, step=None))
    if not rows:
        return [Text("No collective ran in this selection, or the trace lacks its program.")]
    lines = [Text(predicted_for(profile.plan), "bold")] if profile.plan else []
    if mesh := selected_mesh(profile, selection):
        axes = " × ".join(f"{name} {length}" for name, length in mesh.items())
        lines.append(Text(printable(f"mesh: {axes}"), "bold"))
    for name, along in by_axes(rows).items():
        moved, ms, exposed = map(whole.per_step, traffic(along))
        facts = f"{size(moved)} a step in {duration(ms)}, {duration(exposed)} of it exposed"
        lines.append(Text(printable(f"along {name or 'unknown axes'}: {facts}")))
    cells = [
        [
            row.path,
            row.phase,
            row.kind,
            ", ".join(row.axes or ()) or UNKNOWN,
            size(row.bytes),
            f"{whole.per_step(row.count):g}",
            figure(whole.per_step(row.ms)),
            figure(whole.per_step(row.exposed_ms)),
            count(row.bus_bytes_per_s),
            row.source or UNKNOWN,
        ]
        for row in rows[:most]
    ]
    titles = ["module", "phase", "kind", "axes", "bytes", "per step", "ms/step", "exposed"]
    titles += ["bus B/s", "source"]
    lines += [Text(), *table(titles, cells, left={0, 1, 2, 3, 9})]
    return lines + ([Text(f"and {len(rows) - most:,} more", "dim")] if len(rows) > most else [])
