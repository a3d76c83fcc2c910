"""What `Profile.memory()` and `Inspection.memory()` return."""

from collections.abc import Mapping, Sequence

from nnxprof.processing.base.paths import ByPath
from nnxprof.processing.by_module.memory.arguments import Kind
from nnxprof.processing.by_module.memory.peak import Buffer, Moment
from nnxprof.processing.by_module.memory.summary import MemorySummary, ModuleMemory
from nnxprof.report.terminal.memory import memory_text


class MemoryReport:
    """Who holds one program's memory at its peak, on one device. Printed, it is a table.

    memory.total_bytes
    memory.modules["GPT/blocks.0"].kinds["activations"]
    memory.buffers[0].source
    """

    def __init__(self, summary: MemorySummary) -> None:
        self._summary = summary
        totals = summary.totals
        self.program = summary.program
        self.total_bytes = totals.total_bytes  # Arguments + outputs - aliases + temporaries.
        self.argument_bytes = totals.argument_bytes
        self.output_bytes = totals.output_bytes
        self.alias_bytes = totals.alias_bytes
        self.temp_bytes = totals.temp_bytes
        # No part of the total.
        self.constant_bytes = totals.constant_bytes
        self.host_bytes = totals.host_bytes
        self.kinds: Mapping[Kind, int] = summary.kinds
        self.modules: Mapping[str, ModuleMemory] = ByPath(summary.modules)
        self.buffers: Sequence[Buffer] = summary.buffers  # Largest first.
        self.host_buffers: Sequence[Buffer] = summary.host_buffers
        self.course: Sequence[Moment] = summary.course

    def __repr__(self) -> str:
        return memory_text(self._summary)
