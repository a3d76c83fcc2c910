"""A program's live memory by XLA's own heap trace, and by our reckoning."""

from collections import Counter

from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import ScopeResolver
from nnxprof.processing.base.protos import declare
from nnxprof.processing.by_module.memory.peak import peak_memory
from nnxprof.processing.program.hlo.read import read_hlo

ALLOCATE, FREE, SHARE = range(3)
TracedHlo = declare(
    "heap",
    {
        "Hlo": "bytes module 1, Assignment assignment 3",
        "Assignment": "repeated Buffer buffers 1, repeated Trace traces 4",
        "Buffer": "int64 id 1, int64 size 2, int64 space 4",
        "Trace": "repeated Event events 1",
        "Event": "int32 kind 1, int64 buffer 2, int64 shares_with 5",
    },
)["Hlo"]


def xlas_peak(hlo_proto):
    """The most bytes of temporary space that XLA's heap trace has in use."""
    assignment = TracedHlo.FromString(hlo_proto).assignment
    sizes = {buffer.id: 0 if buffer.space else buffer.size for buffer in assignment.buffers}
    chunks, tenants, used, most = {}, Counter(), 0, 0
    for event in (event for trace in assignment.traces for event in trace.events):
        if event.kind != FREE:
            chunks[event.buffer] = event.shares_with if event.kind == SHARE else event.buffer
        chunk = chunks[event.buffer]
        was_used = tenants[chunk] > 0
        tenants[chunk] += -1 if event.kind == FREE else 1
        used += sizes[chunk] * ((tenants[chunk] > 0) - was_used)
        most = max(most, used)
    return most


def our_peak(hlo_proto):
    program = read_hlo(hlo_proto)
    peak = peak_memory(hlo_proto, program, OpAttributor(program, ScopeResolver()))
    assert sum(peak.own_bytes.values()) == peak.totals.total_bytes
    always = peak.totals.total_bytes - peak.totals.temp_bytes
    return max(moment.bytes for moment in peak.course(len(program.ops))) - always


def totals_of(hlo_proto):
    program = read_hlo(hlo_proto)
    return peak_memory(hlo_proto, program, OpAttributor(program, ScopeResolver())).totals
