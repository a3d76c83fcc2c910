"""A plan simulates one device. This copies its figures to the others, and adds its memory."""

from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from nnxprof.processing.format.record import PlanRecord
from nnxprof.processing.hardware.targets import Target, find_target
from nnxprof.processing.profile.model import ModuleTimes, OpTimes, Plan, Profile, Runs
from nnxprof.processing.program.cost.matmuls import library_copies
from nnxprof.processing.program.model import Op
from nnxprof.processing.trace.programs import OpenedProgram
from nnxprof.processing.trace.read import HostTrace

_Table = TypeVar("_Table", OpTimes, ModuleTimes, Runs)

_CUBLAS_WORKSPACE = 32 << 20


def as_plan(first: Profile, trace: HostTrace) -> Profile:
    record, opened = trace.record and trace.record.plan, trace.programs.open(0)
    assert record, "the trace is a plan's"
    assert opened, "or its events could not have been predicted"
    target, count = find_target(record.target), len(record.places)
    hosts = -(-count // target.devices_per_host)
    prefix = target.backend.upper()
    return replace(
        first,
        hosts=tuple(first.hosts[0].replace(name=f"host {number}") for number in range(hosts)),
        devices=tuple(
            first.devices[0]._replace(host=host, name=f"{prefix}:{number}")
            for host, number in (divmod(x, target.devices_per_host) for x in range(count))
        ),
        op_times=_on_each(first.op_times, count),
        module_times=_on_each(first.module_times, count),
        runs=_on_each(first.runs, count),
        counts=trace.record.counts if trace.record else (),
        plan=_memory(record, target, opened),
    )


def _on_each(table: _Table, devices: int) -> _Table:
    device, row = np.divmod(np.arange(devices * len(table), dtype=np.int32), max(len(table), 1))
    return table.take(row).replace(device=device)


def _memory(record: PlanRecord, target: Target, opened: OpenedProgram) -> Plan:
    peak = opened.peak
    return Plan(
        target.title,
        target.devices,
        sum(peak.own_bytes.values()) if peak else 0,
        record.usable_bytes,
        record.usable_set_by,
        target.memory_bytes,
        record.refused,
        doubt_bytes=peak.growth_with(partial(_autotuners_bytes, opened))
        if peak and target.gpu
        else 0,
        added_remat=record.added_remat,
        remat_sites=record.remat_edits or tuple(x.in_words() for x in record.remat_sites),
        changes=record.changes,
    )


def _autotuners_bytes(opened: OpenedProgram, op: Op) -> int:
    """What `op` needs more if the device's autotuner takes cuBLAS in place of a fused matmul."""
    if op.opcode != "fusion" or not (kernel := opened.attributor.kernels[op]).precision:
        return 0
    assert kernel.main
    return _CUBLAS_WORKSPACE + sum(map(sum, library_copies(op, kernel.main)))
