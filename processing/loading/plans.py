"""A plan simulates one device. This copies its figures to the others, and adds its memory."""

from collections import Counter
from dataclasses import replace
from typing import TypeVar

import numpy as np

from nnxprof.processing.by_module.memory.peak import Buffer
from nnxprof.processing.format.record import PlanRecord
from nnxprof.processing.hardware.targets import Target, find_target
from nnxprof.processing.profile.model import ModuleTimes, OpTimes, Plan, Profile, Runs
from nnxprof.processing.program.model import Shape
from nnxprof.processing.trace.programs import OpenedProgram
from nnxprof.processing.trace.read import HostTrace

_Table = TypeVar("_Table", OpTimes, ModuleTimes, Runs)

# Of the temporary space. On a device, XLA's autotuner picks other kernels, and so other fusions.
_DOUBT = 0.1
_BY_BATCH, _MAYBE_BY_BATCH = ("activations", "inputs", "kv_cache"), ("temporaries", "outputs")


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
        counts=trace.record.counts if trace.record else (),
        plan=_memory(record, target, opened),
    )


def _on_each(table: _Table, devices: int) -> _Table:
    device, row = np.divmod(np.arange(devices * len(table), dtype=np.int32), max(len(table), 1))
    return replace(table.take(row), device=device)


def _memory(record: PlanRecord, target: Target, opened: OpenedProgram) -> Plan:
    peak = opened.peak_memory()
    buffers = peak.buffers if peak else ()
    # Under `nnx.jit`, a weight's buffer goes by its module and not by its argument.
    whole_bytes = dict(record.argument_bytes) | {
        f"{x.module}.{x.name}": record.argument_bytes.get(name or "", 0)
        for name, x in opened.attributor.weight_by_argument.items()
    }
    kinds: Counter[str] = Counter()
    unsharded: Counter[str] = Counter()
    for buffer in buffers:
        kinds[buffer.kind] += buffer.bytes
        if whole := whole_bytes.get(buffer.op or ""):
            unsharded[buffer.kind] += max(buffer.bytes - whole // target.devices, 0)
    replicated = unsharded["parameters"] / (kinds["parameters"] or 1)
    unsharded["gradients"] = int(kinds["gradients"] * replicated)
    weights = [x for x in buffers if x.kind == "parameters"]
    matrices = {_matrix(x) for x in weights}
    return Plan(
        target.title,
        target.devices,
        kinds.total(),
        record.usable_bytes,
        target.memory_bytes,
        record.refused,
        doubt_bytes=int(_DOUBT * peak.totals.temp_bytes) if peak and target.gpu else 0,
        kinds=dict(kinds),
        unsharded={x: unsharded[x] for x in ("parameters", "gradients", "optimizer_state")},
        batch_bytes=sum(
            x.bytes
            for x in buffers
            if x.kind in _BY_BATCH or (x.kind in _MAYBE_BY_BATCH and _matrix(x) not in matrices)
        ),
        float32_bytes=sum(x.bytes for x in weights if (x.shape or "").startswith("f32")),
        added_remat=record.added_remat,
        remat_sites=record.remat_edits or tuple(x.in_words() for x in record.remat_sites),
    )


def _matrix(buffer: Buffer) -> tuple[int, ...]:
    """What its casts and transposes have in common with it."""
    shape = Shape.parse(buffer.shape or "")
    return tuple(sorted(shape.dims[-2:])) if shape else ()
