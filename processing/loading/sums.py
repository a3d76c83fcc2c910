"""Sums a host's slices of time by op and by module, with the work that each op does."""

from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from typing import Any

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
    ModuleTimes,
    OneStep,
    OpTimes,
    Runs,
    Shares,
    Work,
)
from nnxprof.processing.program.opcodes import CONTROL_FLOW
from nnxprof.processing.trace.ops import AttributedOp
from nnxprof.processing.trace.read import HostTrace
from nnxprof.processing.trace.readers.activity import Activity

# The endings of the opcodes whose work goes on beside later ops.
_ASYNCHRONOUS = ("-start", "-update", "-done")


def share_table(trace: HostTrace, module_rows: Mapping[str, int], *, has_rates: bool) -> Shares:
    """Build the `Shares`. `has_rates` is false if the host's devices differ in their chips."""
    shares = [share for attributed in trace.ops for share in attributed.shares]
    op = np.repeat(np.arange(len(trace.ops), dtype=np.int32), [len(x.shares) for x in trace.ops])

    def column(name: str, dtype: type = float) -> Any:
        return np.array(list(map(attrgetter(name), shares)), dtype)

    def of_kernels(name: str) -> Floats:
        """Give each share its whole op's figure. A collective gets 0, since it may be hidden."""
        figure = attrgetter(name)
        figures = [figure(x.kernel) if x.kernel and x.kind != COLLECTIVE else 0 for x in trace.ops]
        return np.array(figures, float)[op]

    chip, fraction, flops = trace.programs.chip, column("fraction"), column("flops")
    is_in_background = np.array([_is_in_background(x) for x in trace.ops], bool)[op]
    is_loop = np.array([x.row.opcode in CONTROL_FLOW for x in trace.ops], bool)[op]
    recomputed, whole_flops = column("recompute_flops"), of_kernels("cost.flops").clip(1)
    floor_ms = traffic_ms = memory_ms = peak_ms = beyond_ms = np.zeros(len(op))
    if has_rates and chip.bytes_per_s:
        # A loop that ran as one kernel has the bytes of its body, which its record leaves out.
        own_s = np.nan_to_num(of_kernels("traffic_s")) * fraction
        traffic_s = np.where(is_loop, column("bytes") * chip.byte_s, own_s)
        traffic_ms = 1e3 * traffic_s * ~is_in_background
    if has_rates and chip.flops_per_s:
        compute_ms = np.where(of_kernels("has_matmuls") > 0, 1e3 * of_kernels("compute_s"), 0)
        peak_ms = np.where(flops > 0, compute_ms * flops / whole_flops, 0)
        if chip.has_floors:
            floor_ms = 1e3 * np.nan_to_num(of_kernels("floor_s")) * fraction * ~is_in_background
            memory_ms = 1e3 * of_kernels("uncached_bytes") * chip.byte_s * fraction
            beyond_ms = np.where(compute_ms == 0, 0, (traffic_ms - compute_ms * fraction).clip(0))
    return Shares(
        op=op,
        module=np.array([module_rows[x.owner.path] for x in shares], np.int32),
        phase=np.array([PHASES.index(x.owner.phase) for x in shares], np.int32),
        kind=np.array([x.kind for x in trace.ops], np.int32)[op],
        fraction=fraction,
        flops=flops,
        bytes=column("bytes"),
        estimated=column("estimated", bool),
        estimated_flops=column("estimated_flops"),
        uncounted=~column("complete", bool),
        recompute_flops=recomputed,
        wasted_flops=of_kernels("wasted_flops") * (flops - recomputed) / whole_flops,
        is_in_background=is_in_background,
        floor_ms=floor_ms,
        traffic_ms=traffic_ms,
        memory_ms=memory_ms,
        matmul_peak_ms=peak_ms,
        matmul_traffic_ms=beyond_ms,
    )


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
    """Sum the slices by op and by module. `runs` must be in the same order as the trace's runs."""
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
    ms, op_ms, executions = (x[row] for x in figures[:3])
    del op, figures, row

    def summed(values: Floats, weights: Floats) -> Floats:
        if not weights.any():
            return np.broadcast_to(0.0, len(representatives))
        parts = weights.take(share)
        parts *= values
        if len(parts) == len(representatives):  # No two rows add up.
            return parts.take(representatives)
        return total(group_ids, parts, len(representatives))

    return op_times, ModuleTimes(
        module=shares.module[first],
        phase=shares.phase.astype(np.int8)[first],
        kind=shares.kind.astype(np.int8)[first],
        program=program[first],
        device=device[run],
        step=step.astype(np.int32)[run],
        call=runs.call[run],
        ms=summed(ms, shares.fraction),
        op_ms=summed(op_ms, shares.fraction),
        estimated_ms=summed(ms, shares.fraction * shares.estimated),
        uncounted_ms=summed(ms, shares.fraction * shares.uncounted),
        estimated_bytes=summed(executions, shares.bytes * shares.estimated),
        background_bytes=summed(executions, shares.bytes * shares.is_in_background),
        matmul_ms=summed(ms, shares.fraction * has_matmuls),
        matmul_flops=summed(executions, shares.flops * has_matmuls),
        **{name: summed(executions, getattr(shares, name)) for name in Work.__struct_fields__},
    )


def _each_share(op: Ints, counts: Ints) -> tuple[Ints | slice, Ints]:
    """For each share of each of `op`, return its row in `op` and in `Shares`. `counts` is by op."""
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
    """For each slice of a collective, return the time in which its device computed nothing."""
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
