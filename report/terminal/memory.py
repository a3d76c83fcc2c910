"""A program's peak memory as text."""

from nnxprof.processing.base.text import aligned, printable
from nnxprof.processing.base.units import UNKNOWN, percent, size
from nnxprof.processing.by_module.memory.peak import KINDS
from nnxprof.processing.by_module.memory.summary import MemorySummary
from nnxprof.report.terminal.lines import indented

_BUFFERS_IN_TEXT = 10
_HOST_ROWS = 30
_HEADINGS = {"parameters": "params", "optimizer_state": "optimizer", "kv_cache": "KV cache"}
_BARS = "▁▂▃▄▅▆▇█"
_COURSE_WIDTH = 60


def memory_text(memory: MemorySummary, depth: int | None = None) -> str:
    sections = [_headline(memory), _modules(memory, depth), _buffers(memory), _course(memory)]
    sections.insert(2, _host(memory))
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _headline(memory: MemorySummary) -> list[str]:
    totals = memory.totals
    donated = f" - donated {size(totals.alias_bytes)}" if totals.alias_bytes else ""
    lines = [
        f"{printable(memory.program)} holds {size(totals.total_bytes)} on each device",
        f"arguments {size(totals.argument_bytes)} + outputs {size(totals.output_bytes)}{donated}"
        f" + temporary space {size(totals.temp_bytes)}",
    ]
    is_plan = memory.planned_for and not memory.is_default_backend  # A plan counts the constants.
    if totals.constant_bytes > totals.total_bytes / 100 and not is_plan:
        lines.append(
            f"and {size(totals.constant_bytes)} of constants, such as weights that the function "
            "closes over. Pass them as arguments to see whose they are."
        )
    if totals.host_bytes:
        lines.append(f"and {size(totals.host_bytes)} in the host's memory")
    if memory.is_default_backend:
        lines.append(
            f"as compiled for this machine's {memory.planned_for}. For other hardware, use "
            '`nnxprof.plan(..., on="8xH100").memory()`.'
        )
    elif memory.planned_for:
        lines.insert(0, f"Predicted for {memory.planned_for}")
    return lines


def _modules(memory: MemorySummary, depth: int | None) -> list[str]:
    total = memory.totals.total_bytes
    if not total:
        return []
    kinds = [kind for kind in KINDS if memory.kinds[kind]]
    rows = [["module", "at peak", "%", *(_HEADINGS.get(kind, kind) for kind in kinds)]]
    for path, peak_bytes, _, held in memory.to_depth(depth):
        split = [size(held[kind]) if held[kind] else "0" for kind in kinds]
        rows.append([indented(path), size(peak_bytes), percent(peak_bytes / total), *split])
    rows.append(["total", size(total), percent(1), *(size(memory.kinds[kind]) for kind in kinds)])
    return aligned(rows, left={0})


def _host(memory: MemorySummary) -> list[str]:
    rows = [[path, kind, size(held)] for path, kind, held in memory.on_host()[:_HOST_ROWS]]
    return aligned([["on the host", "kind", "bytes"], *rows], left={0, 1}) if rows else []


def _buffers(memory: MemorySummary) -> list[str]:
    rows = [
        [size(b.bytes), b.kind, b.path, b.shape or UNKNOWN, b.op or UNKNOWN, b.source or UNKNOWN]
        for b in memory.largest(_BUFFERS_IN_TEXT)
    ]
    heading = ["largest", "kind", "module", "shape", "op", "source"]
    return aligned([heading, *rows], left=range(1, len(heading))) if rows else []


def _course(memory: MemorySummary) -> list[str]:
    peak = next((moment for moment in memory.course if moment.is_peak), None)
    if peak is None or not memory.totals.temp_bytes or not peak.bytes:
        return []
    width = min(len(memory.course), _COURSE_WIDTH)
    heights = [0] * width
    for number, moment in enumerate(memory.course):
        column = number * width // len(memory.course)
        heights[column] = max(heights[column], min(moment.bytes, peak.bytes))
    bars = "".join(_BARS[height * (len(_BARS) - 1) // peak.bytes] for height in heights)
    return [
        f"live bytes, start to end  {bars}",
        printable(f"peak {size(peak.bytes)} at {peak.op}, in {peak.path} ({peak.phase})"),
    ]
