"""Makes a plan's profile of that of its first device."""

from collections import Counter
from dataclasses import replace
from typing import TypeVar

import numpy as np

from nnxprof.processing.by_module.memory.peak import peak_memory
from nnxprof.processing.format.record import PlanRecord
from nnxprof.processing.profile.model import ModuleTimes, OpTimes, Plan, Profile, Runs
from nnxprof.processing.targets import Target, find_target
from nnxprof.processing.trace.programs import OpenedProgram
from nnxprof.processing.trace.read import HostTrace

_Table = TypeVar("_Table", OpTimes, ModuleTimes, Runs)


def as_plan(first: Profile, trace: HostTrace) -> Profile:
    record, opened = trace.record and trace.record.plan, trace.programs.open(0)
    assert record, "the trace is a plan's"
    assert opened, "or its events could not have been predicted"
    target, count = find_target(record.target), len(record.places)
    hosts = -(-count // target.devices_per_host)
    prefix = target.backend.upper()
    return replace(
        first,
        hosts=tuple(replace(first.hosts[0], name=f"host {number}") for number in range(hosts)),
        devices=tuple(
            replace(first.devices[0], host=host, name=f"{prefix}:{number}")
            for host, number in (divmod(x, target.devices_per_host) for x in range(count))
        ),
        op_times=_on_each(first.op_times, count),
        module_times=_on_each(first.module_times, count),
        runs=_on_each(first.runs, count),
        plan=_memory(record, target, opened),
    )


def _on_each(table: _Table, devices: int) -> _Table:
    device, row = np.divmod(np.arange(devices * len(table), dtype=np.int32), max(len(table), 1))
    return replace(table.take(row), device=device)


def _memory(record: PlanRecord, target: Target, opened: OpenedProgram) -> Plan:
    peak = peak_memory(opened.hlo_proto, opened.program, opened.attributor, opened.labels)
    kinds: Counter[str] = Counter()
    unsharded = 0
    for buffer in peak.buffers if peak else ():
        kinds[buffer.kind] += buffer.bytes
        if buffer.kind == "optimizer_state" and (
            whole := record.argument_bytes.get(buffer.op or "")
        ):
            unsharded += max(buffer.bytes - whole // target.devices, 0)
    sizes = (kinds.total(), record.usable_bytes, target.memory_bytes)
    return Plan(
        target.title, *sizes, record.refused, dict(kinds), unsharded if target.devices > 1 else 0
    )
