"""Sums a host's slices of time by op, and by module."""

import numpy as np

from nnxprof.processing.intervals import overlap, share_equally
from nnxprof.processing.parallel import in_parallel
from nnxprof.processing.profile.model import (
    COLLECTIVE,
    COMPUTE,
    PS_PER_MS,
    ModuleTimes,
    OpTimes,
    Shares,
)
from nnxprof.processing.tables import Floats, Ints, Lookup, expand, group, split, total
from nnxprof.processing.trace.read import HostTrace
from nnxprof.processing.trace.readers.activity import Activity


def device_shares(activity: Activity) -> Floats:
    """Each slice's share of its device's time."""
    slices = activity.slices
    if len(activity.devices) == 1:
        return share_equally(slices.op, slices.start, slices.end)
    shares = np.zeros(len(slices))
    devices = split(activity.runs.device[slices.run])
    found = in_parallel(
        lambda rows: share_equally(slices.op[rows], slices.start[rows], slices.end[rows]),
        devices,
        slices.nbytes,
    )
    for rows, own in zip(devices, found, strict=True):
        shares[rows] = own
    return shares


def sum_times(
    trace: HostTrace, shares: Shares, ms: Floats, step: Ints, op_step: int | None
) -> tuple[OpTimes, ModuleTimes]:
    slices, runs = trace.activity.slices, trace.activity.runs
    # First by op, device and step, which leaves far fewer rows to divide among modules.
    _, period = group(runs.device, step)
    representatives, group_ids = group(slices.op, period.astype(np.int32)[slices.run])
    op, run = slices.op[representatives], slices.run[representatives]
    ms, op_ms, executions = (
        total(group_ids, values, len(representatives))
        for values in (ms, (slices.end - slices.start) / PS_PER_MS, slices.executions)
    )
    rows, exposed_ps = _exposed(trace)
    exposed = total(group_ids[rows], exposed_ps / PS_PER_MS, len(representatives))
    del group_ids
    kept = slice(None) if op_step is None else step[run] == op_step
    figures = (column[kept] for column in (ms, op_ms, executions, exposed))
    op_times = _op_times(trace.activity, op[kept], runs.device[run[kept]], *figures)

    counts = np.bincount(shares.op, minlength=len(trace.ops))
    row, nth = expand(counts[op])
    share = (np.cumsum(counts) - counts)[op[row]] + nth
    program = np.array([attributed.row.program for attributed in trace.ops], np.int32)[shares.op]
    _, owner = group(shares.module, shares.phase, shares.kind, program)
    representatives, group_ids = group(period[run[row]], owner[share])
    first, run = share[representatives], run[row[representatives]]
    del nth, op, period

    def summed(values: Floats, weights: Floats) -> Floats:
        if not weights.any():
            return np.zeros(len(representatives))
        parts = weights.take(share)
        parts *= values if len(row) == len(values) else values.take(row)
        return total(group_ids, parts, len(representatives))

    return op_times, ModuleTimes(
        shares.module[first],
        shares.phase.astype(np.int8)[first],
        shares.kind.astype(np.int8)[first],
        program[first],
        runs.device.astype(np.int32)[run],
        step.astype(np.int32)[run],
        summed(ms, shares.fraction),
        summed(op_ms, shares.fraction),
        summed(ms, shares.fraction * shares.estimated),
        summed(ms, shares.fraction * shares.uncounted),
        summed(executions, shares.flops),
        summed(executions, shares.bytes),
        summed(executions, shares.estimated_flops),
        summed(executions, shares.bytes * shares.estimated),
    )


def _op_times(activity: Activity, op: Ints, device: Ints, *figures: Floats) -> OpTimes:
    representatives, group_ids = group(op, device)
    ms, op_ms, count, exposed = (total(group_ids, x, len(representatives)) for x in figures)
    ran = op[representatives], device[representatives]
    return OpTimes(*ran, ms, op_ms, count, exposed, *_flights(activity, *ran))


def _exposed(trace: HostTrace) -> tuple[Ints, Floats]:
    """The collectives' slices, and how long in each its device computed nothing."""
    slices = trace.activity.slices
    kinds = np.array([op.kind for op in trace.ops], np.int8)[slices.op]
    rows = np.flatnonzero(kinds == COLLECTIVE)
    exposed = (slices.end[rows] - slices.start[rows]).astype(np.float64)
    if len(rows):
        device = trace.activity.runs.device[slices.run]
        for own in split(device[rows]):
            beside = (kinds == COMPUTE) & (device == device[rows[own[0]]])
            spans = slices.start[beside], slices.end[beside]
            exposed[own] -= overlap(*spans, slices.start[rows[own]], slices.end[rows[own]])
    return rows, exposed.clip(0)


def _flights(activity: Activity, op: Ints, device: Ints) -> tuple[Floats, Floats]:
    """The time and the number of the flights of each pair of `op` and `device`."""
    flights, count = activity.flights.take(activity.flights.op >= 0), len(activity.devices)
    rows = Lookup((op.astype(np.int64) * count + device, np.arange(len(op))))(
        flights.op * count + flights.device
    )
    flights, rows = flights.take(rows >= 0), rows[rows >= 0]
    ms = (flights.end - flights.start) / PS_PER_MS
    return total(rows, ms, len(op)), total(rows, np.ones(len(rows)), len(op))
