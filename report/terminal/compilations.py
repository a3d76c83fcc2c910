"""What was compiled, for how long and why, as a table."""

from nnxprof.processing.base.units import UNKNOWN, duration, figure, plural
from nnxprof.processing.profile.programs import compilations
from nnxprof.processing.profile.selected import Selected
from nnxprof.report.terminal.lines import Text, table


def compilation_lines(selected: Selected, most: int) -> list[Text]:
    """The longest, in their order."""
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
