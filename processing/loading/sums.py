"""Sums a host's slices of time by op and by module, with the work that each op does."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from nnxprof.processing.base.intervals import overlap, share_equally
from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.base.speed import in_parallel
from nnxprof.processing.base.tables import Floats, Ints, Lookup, expand, group, split, total
from nnxprof.processing.profile.model import (
    COLLECTIVE,
    COMPUTE,
    NO_STEP,
    PS_PER_MS,
    Device,
    ModuleTimes,
    OneStep,
    OpTimes,
    Runs,
    Shares,
)
from nnxprof.processing.program.cost.roofline import Roofline
from nnxprof.processing.program.dataflow import DAMAGED
from nnxprof.processing.program.opcodes import CONTROL_FLOW
from nnxprof.processing.trace.ops import AttributedOp
from nnxprof.processing.trace.read import HostTrace
from nnxprof.processing.trace.readers.activity import Activity

# These go on beside the ops after them.
_ASYNCHRONOUS = ("-start", "-update", "-done")


def share_table(trace: HostTrace, module_rows: Mapping[str, int], device: Device | None) -> Shares:
    """`device` is None where the host's devices differ, and their rates are then not used."""
    rows = [
        (
            op,
            module_rows[share.owner.path],
            PHASES.index(share.owner.phase),
            attributed.kind,
            share.fraction,
            share.flops,
            share.bytes,
            share.estimated,
            share.estimated_flops,
            share.complete,
            share.recompute_flops,
        )
        for op, attributed in enumerate(trace.ops)
        for share in attributed.shares
    ]
    columns = np.array(rows, np.float64).reshape(-1, 11).T.copy()
    op, module, phase, kind = columns[:4].astype(np.int32)
    fraction, flops, moved, estimated, guessed, complete, repeated = columns[4:]
    needs = np.zeros((len(trace.ops), 3))
    if device and device.peak_flops_per_s:
        roofline = Roofline(device)
        needs = np.array([_needs(x, trace, roofline, device) for x in trace.ops]).reshape(-1, 3)
    floor_ms, memory_ms, ms_per_flop = needs[op].T * 1e3
    is_in_background = np.array([_is_in_background(x) for x in trace.ops], bool)[op]
    return Shares(
        *(op, module, phase, kind, fraction, flops, moved),
        *(estimated > 0, guessed, complete == 0, repeated),
        *(floor_ms * fraction * ~is_in_background, memory_ms * fraction, is_in_background),
        np.where(flops > 0, ms_per_flop * flops, 0),
    )


def _needs(
    attributed: AttributedOp, trace: HostTrace, roofline: Roofline, device: Device
) -> tuple[float, float, float]:
    """Seconds: the op's floor, its time in main memory, and the least for each of its FLOPs."""
    op, opened = attributed.op, trace.programs.open(attributed.row.program)
    if not op or not opened or op.opcode in CONTROL_FLOW:
        return 0, 0, 0
    try:
        demand = roofline.demand(op, opened.program)
    except DAMAGED:
        return 0, 0, 0
    arithmetic, per_flop = demand.arithmetic, 0.0
    if arithmetic.matmul_flops:
        per_flop = arithmetic.matmuls / arithmetic.matmul_flops
        per_flop = per_flop if arithmetic.is_rate_known else math.nan
    elif attributed.row.kind == "matmul":  # One of a single row, which the vector units work out.
        per_flop = 1 / (device.peak_flops_per_s or math.nan)
    if not device.has_floors or attributed.kind == COLLECTIVE:  # Collectives may be hidden.
        return 0, 0, per_flop
    return demand.floor, demand.memory, per_flop


def _is_in_background(attributed: AttributedOp) -> bool:
    return attributed.kind != COMPUTE or attributed.row.opcode.endswith(_ASYNCHRONOUS)


def device_shares(trace: HostTrace) -> Floats:
    """Each slice's share of its device's time."""
    activity, slices = trace.activity, trace.activity.slices
    is_compute = np.array([op.kind == COMPUTE for op in trace.ops], bool)

    def shares_of(rows: Ints | slice) -> Floats:
        op, start, end = slices.op[rows], slices.start[rows], slices.end[rows]
        if activity.backend == "cpu" or is_compute.all() or (computes := is_compute[op]).all():
            return share_equally(op, start, end)
        # An accelerator's collectives and copies have only the time in which nothing is computed.
        own, rest = np.zeros(len(op)), ~computes
        own[computes] = share_equally(op[computes], start[computes], end[computes])
        clock = partial(_uncovered_until, start[computes], end[computes])
        own[rest] = share_equally(op[rest], clock(start[rest]), clock(end[rest]))
        return own

    if len(activity.devices) == 1:
        return shares_of(slice(None))
    shares = np.zeros(len(slices))
    devices = split(activity.runs.device.astype(np.int32)[slices.run])
    for rows, own in zip(devices, in_parallel(shares_of, devices, slices.nbytes), strict=True):
        shares[rows] = own
    return shares


def _uncovered_until(starts: Ints, ends: Ints, times: Ints) -> Ints:
    """`times` on a clock that stands still during the intervals."""
    return times - overlap(starts, ends, np.zeros_like(times), times).astype(np.int64)


def sum_times(
    trace: HostTrace, shares: Shares, ms: Floats, runs: Runs, op_step: OneStep | None
) -> tuple[OpTimes, ModuleTimes]:
    """`runs` are in the order of the trace's own."""
    slices, step = trace.activity.slices, runs.step
    periods, period = group(runs.device, step, runs.call)
    op, run = slices.op, slices.run
    figures = [ms, (slices.end - slices.start) / PS_PER_MS, slices.executions, _exposed_ms(trace)]
    if len(slices) > 2 * len(trace.ops) * len(periods):
        # Ops ran many times a step. Adding those up leaves far fewer rows to divide among modules.
        representatives, group_ids = group(op, period.astype(np.int32)[run])
        op, run = op[representatives], run[representatives]
        figures = [total(group_ids, values, len(representatives)) for values in figures]
        del group_ids
    ms, op_ms, executions, _ = figures
    kept = getattr(runs, op_step.column)[run] == op_step.number if op_step else slice(None)
    device, in_step = runs.device.astype(np.int32), (step != NO_STEP).astype(np.int8)
    keys = op[kept], device[run[kept]], in_step[run[kept]]
    op_times = _op_times(trace.activity, *keys, *(x[kept] for x in figures))

    row, share = _each_share(op, np.bincount(shares.op, minlength=len(trace.ops)))
    program = np.array([attributed.row.program for attributed in trace.ops], np.int32)[shares.op]
    _, owner = group(shares.module, shares.phase, shares.kind, program)
    run = run[row]
    representatives, group_ids = group(period.astype(np.int32)[run], owner.astype(np.int32)[share])
    first, run = share[representatives], run[representatives]
    has_matmuls = total(shares.op, shares.matmul_peak_ms != 0, 1)[shares.op] > 0
    del op

    def summed(values: Floats, weights: Floats) -> Floats:
        if not weights.any():
            return np.broadcast_to(0.0, len(representatives))
        parts = weights.take(share)
        parts *= values[row]
        return total(group_ids, parts, len(representatives))

    return op_times, ModuleTimes(
        shares.module[first],
        shares.phase.astype(np.int8)[first],
        shares.kind.astype(np.int8)[first],
        program[first],
        device[run],
        step.astype(np.int32)[run],
        runs.call[run],
        summed(ms, shares.fraction),
        summed(op_ms, shares.fraction),
        summed(ms, shares.fraction * shares.estimated),
        summed(ms, shares.fraction * shares.uncounted),
        summed(executions, shares.flops),
        summed(executions, shares.bytes),
        summed(executions, shares.estimated_flops),
        summed(executions, shares.bytes * shares.estimated),
        summed(executions, shares.bytes * shares.is_in_background),
        summed(executions, shares.recompute_flops),
        summed(executions, shares.floor_ms),
        summed(executions, shares.memory_ms),
        summed(ms, shares.fraction * has_matmuls),
        summed(executions, shares.flops * has_matmuls),
        summed(executions, shares.matmul_peak_ms),
    )


def _each_share(op: Ints, counts: Ints) -> tuple[Ints | slice, Ints]:
    """A row for each share of each of `op`: its row in `op`, and its own. `counts` is by op."""
    firsts = np.cumsum(counts) - counts
    if (counts == 1).all():
        return slice(None), firsts[op]
    row, nth = expand(counts[op])
    nth += firsts[op][row]
    return row, nth


def _op_times(
    activity: Activity, op: Ints, device: Ints, in_step: Ints, *figures: Floats
) -> OpTimes:
    representatives, group_ids = group(op, device, in_step)
    ms, op_ms, count, exposed = (total(group_ids, x, len(representatives)) for x in figures)
    # An op's kernels each count a fraction of an execution, and thirds do not add up exactly.
    count = np.where(np.isclose(count, count.round(), rtol=1e-9), count.round(), count)
    ran = op[representatives], device[representatives]
    return OpTimes(
        *ran, in_step[representatives] > 0, ms, op_ms, count, exposed, *_flights(activity, *ran)
    )


def _exposed_ms(trace: HostTrace) -> Floats:
    """For each slice of a collective, how long in it its device computed nothing."""
    slices = trace.activity.slices
    kinds = np.array([op.kind for op in trace.ops], np.int8)[slices.op]
    rows = np.flatnonzero(kinds == COLLECTIVE)
    exposed = np.zeros(len(slices))
    if len(rows):
        device = trace.activity.runs.device[slices.run]
        for own in (rows[each] for each in split(device[rows])):
            beside = (kinds == COMPUTE) & (device == device[own[0]])
            starts, ends = slices.start[own], slices.end[own]
            hidden = overlap(slices.start[beside], slices.end[beside], starts, ends)
            exposed[own] = (ends - starts - hidden).clip(0) / PS_PER_MS
    return exposed


def _flights(activity: Activity, op: Ints, device: Ints) -> tuple[Floats, Floats]:
    """The time and the number of the flights of each pair of `op` and `device`."""
    flights, count = activity.flights.take(activity.flights.op >= 0), len(activity.devices)
    rows = Lookup((op.astype(np.int64) * count + device, np.arange(len(op))))(
        flights.op * count + flights.device
    )
    flights, rows = flights.take(rows >= 0), rows[rows >= 0]
    ms = (flights.end - flights.start) / PS_PER_MS
    return total(rows, ms, len(op)), total(rows, np.ones(len(rows)), len(op))
