"""A program's peak as plain data, summed over the module tree."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import SPECIAL_ROWS, is_within_depth, lineage
from nnxprof.processing.by_module.memory.arguments import Kind
from nnxprof.processing.by_module.memory.assignment import Totals
from nnxprof.processing.by_module.memory.peak import KINDS, Buffer, Moment, PeakMemory

COURSE_POINTS = 500


class ModuleMemory(NamedTuple):
    """What one module holds at the peak. All but `self_bytes` include its children's."""

    path: str
    peak_bytes: int
    self_bytes: int
    kinds: Mapping[Kind, int]


@dataclass(frozen=True)
class MemorySummary:
    program: str
    totals: Totals
    kinds: Mapping[Kind, int]
    modules: Mapping[str, ModuleMemory]  # Depth first, the largest sibling first.
    buffers: tuple[Buffer, ...]  # Largest first.
    course: tuple[Moment, ...]
    host_buffers: tuple[Buffer, ...]  # They are no part of the total.
    planned_for: str | None = None  # The hardware, if the program has not run.
    is_default_backend: bool = False  # Whether that was merely what the machine has.

    def to_depth(self, depth: int | None) -> list[ModuleMemory]:
        return [module for path, module in self.modules.items() if is_within_depth(path, depth)]

    def on_host(self) -> list[tuple[str, Kind, int]]:
        """The host's bytes by module and kind, largest first."""
        held = Counter[tuple[str, Kind]]()
        for buffer in self.host_buffers:
            held[buffer.path, buffer.kind] += buffer.bytes
        return [(path, kind, size) for (path, kind), size in held.most_common()]

    def largest(self, count: int) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.kind != "unused"][:count]


def summarise_memory(name: str, peak: PeakMemory | None) -> MemorySummary:
    if peak is None:
        raise NnxprofError(
            f"The backend gave no buffer assignment for {name}, so its memory is unknown. "
            "`nnxprof.memory` can measure it as a whole while it runs."
        )
    kinds: dict[str, dict[Kind, int]] = defaultdict(lambda: dict.fromkeys(KINDS, 0))
    for buffer in peak.buffers:
        for path in ("", *lineage(buffer.path)):
            kinds[path][buffer.kind] += buffer.bytes
    whole = kinds.pop("", dict.fromkeys(KINDS, 0))
    sizes = {path: sum(split.values()) for path, split in kinds.items()}

    def order(path: str) -> tuple[bool, list[tuple[int, str]]]:
        return path in SPECIAL_ROWS, [(-sizes[above], above) for above in lineage(path)]

    modules = {
        path: ModuleMemory(path, sizes[path], peak.own_bytes[path], kinds[path])
        for path in sorted(kinds, key=order)
    }
    course = tuple(peak.course(COURSE_POINTS))
    return MemorySummary(name, peak.totals, whole, modules, peak.buffers, course, peak.host_buffers)
