"""Reads one host's xplane as far as single events: what ran when, for which module and call."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.paths import SPECIAL_ROWS
from nnxprof.processing.base.tables import Lookup, group
from nnxprof.processing.format import record as records
from nnxprof.processing.format.scope_syntax import OpName, parse_scopes
from nnxprof.processing.hardware.chips import Chip, Peaks
from nnxprof.processing.profile.model import AS_RECORDED
from nnxprof.processing.trace.ops import AttributedOp, attribute_eagerly, attribute_ops, by_function
from nnxprof.processing.trace.programs import Programs
from nnxprof.processing.trace.readers import host as hosts
from nnxprof.processing.trace.readers.activity import Activity, Reader
from nnxprof.processing.trace.readers.planes import (
    accelerator_planes,
    gpu_device,
    host_threads,
    tpu_device,
)
from nnxprof.processing.trace.steps import Launches, find_launches
from nnxprof.processing.xplane.space import Plane, Space


@dataclass(frozen=True)
class HostTrace:
    activity: Activity  # Its slices' ops are rows of `ops`.
    ops: list[AttributedOp]
    launches: Launches
    host: hosts.HostActivity
    programs: Programs
    record: records.Record | None
    has_whole_steps: bool = True  # False if the profiler dropped events from every step.

    @property
    def is_eager(self) -> bool:
        """Whether modules ran outside jit."""
        return bool((self.launches.eager >= 0).any())

    @cached_property
    def paths_by_program(self) -> Mapping[int, set[str]]:
        """The rows that have ops in each program."""
        paths: dict[int, set[str]] = defaultdict(set)
        for op in self.ops:
            paths[op.row.program].update(share.owner.path for share in op.shares)
        return paths

    def with_functions(self) -> "HostTrace":
        return replace(self, ops=by_function(self.ops, self.programs))

    def names(self) -> Iterator[OpName]:
        """Yield the names found outside stored programs: on events, and of un-jitted modules."""
        known = {x for x in range(len(self.programs.names)) if self.programs.open(x)}
        keys = (key for key in self.activity.ops if key.program not in known)
        for event_name in dict.fromkeys(key.event_name for key in keys):
            yield from self.programs.resolver.names(event_name)
        for label in dict.fromkeys(self.launches.eager[self.launches.eager >= 0].tolist()):
            yield parse_scopes(self.host.labels[label])


def read_host(space: Space, peaks: Peaks = AS_RECORDED.peaks) -> HostTrace:
    record = read_record(space)
    planes = accelerator_planes(space)
    chip = Chip("cpu")
    if record and record.plan:
        from nnxprof.processing.hardware.targets import find_target

        chip = find_target(record.plan.target).chip
    elif planes:
        chip = (gpu_device if "GPU" in planes[0].name else tpu_device)(planes[0]).chip
    programs = Programs(space, record, peaks.of(chip))
    reader = _reader(programs, planes, record.plan if record else None)
    host_reader = hosts.HostReader()
    for thread in host_threads(space, hosts.NUMBERS + reader.numbers, reader.texts):
        reader.add(thread)
        host_reader.add(thread)
        del thread  # Free it before the next thread is decoded.
    if not planes:
        space.drop_lines()
    activity, host = reader.finish(), host_reader.finish()
    space.drop_lines()
    launches = find_launches(activity, host, programs.names)
    trace = HostTrace(activity, attribute_ops(activity, programs), launches, host, programs, record)
    return _with_eager_modules(trace) if trace.is_eager else trace


def _reader(programs: Programs, planes: list[Plane], plan: records.PlanRecord | None) -> Reader:
    """Return the backend's reader. Only that one is imported, to keep start-up short."""
    if plan:
        from nnxprof.processing.trace.readers.plan import PlanReader

        return PlanReader(programs, plan)
    if programs.chip.backend == "gpu":
        from nnxprof.processing.trace.readers.gpu import GpuReader

        return GpuReader(programs, planes)
    if programs.chip.backend == "tpu":
        from nnxprof.processing.trace.readers.tpu import TpuReader

        return TpuReader(programs, planes)
    from nnxprof.processing.trace.readers.cpu import CpuReader

    return CpuReader(programs)


def read_record(space: Space) -> records.Record | None:
    """Return our record, if the trace has one. An unreadable record gives only a warning."""
    for plane in space.named(records.RECORD_PLANE):
        try:
            return records.decode(str(plane.stats.get(records.RECORD_STAT)))
        except NnxprofError as error:
            return records.Record(warnings=(Notice("unreadable-record", str(error)),))
    return None


def _with_eager_modules(trace: HostTrace) -> HostTrace:
    """Makes one op of each pair of an op and an un-jitted module that launched it."""
    slices = trace.activity.slices
    eager = trace.launches.eager[slices.run]
    is_unsure = trace.launches.is_unsure[slices.run]
    representatives, op = group(slices.op, eager, is_unsure.astype(np.int8))
    named = {x for x, paths in trace.paths_by_program.items() if not paths.issubset(SPECIAL_ROWS)}
    ops = []
    columns = (column[representatives].tolist() for column in (slices.op, eager, is_unsure))
    for number, label, is_guess in zip(*columns, strict=True):
        attributed = trace.ops[number]
        if label >= 0:
            module = trace.programs.resolver.owner(parse_scopes(trace.host.labels[label]))
            attributed = attribute_eagerly(attributed, module, is_guess=is_guess)
        elif attributed.row.program not in named:
            attributed = attribute_eagerly(attributed, None)
        ops.append(attributed)
    flights = trace.activity.flights
    flights = flights.replace(
        op=Lookup((slices.op[representatives], np.arange(len(ops))))(flights.op)
    )
    activity = trace.activity.replace(slices=slices.replace(op=op), flights=flights)
    return replace(trace, activity=activity, ops=ops)
