"""Plays a program's schedule through on one device, to find when each op would run.

Ops run one after another. An asynchronous op only queues its work, on the links or on the copy
engine, and its second half waits for whatever is left of that:

    all-gather-start   0 ms   its transfer takes from 0 to 5
    fusion             3 ms   from 0 to 3
    all-gather-done    2 ms   from 3 to 5: the exposed part

Copies within the device share main memory with the ops, so they advance only while those leave it
idle. Copies to and from the host are too slow to compete with the ops for it.
"""

import math
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.base.tables import Floats, Ints, Numbering, Table
from nnxprof.processing.by_module.communication import Exchange, bytes_by_owner, exchanges
from nnxprof.processing.format.record import PlanRecord
from nnxprof.processing.hardware.fits import FITS
from nnxprof.processing.hardware.links import LinkTimes
from nnxprof.processing.hardware.targets import Target
from nnxprof.processing.program.cost.timing import expected_s, throttling
from nnxprof.processing.program.cost.traffic import crosses_to_host
from nnxprof.processing.program.dataflow import trip_count
from nnxprof.processing.program.model import Computation, Op, Program
from nnxprof.processing.program.opcodes import COMPLETIONS, CONTROL_FLOW, PLUMBING, started_by

# A longer loop is drawn with fewer and longer iterations. Its totals stay the same.
_MOST_EVENTS_IN_A_LOOP = 100_000
_NCCL_CORES = 24  # NCCL keeps a core busy for each of its 16 to 32 channels.
# The host launches a GPU's loop anew for each iteration: a few kernels one by one, and more as one
# CUDA graph. The figure is a third of the step in QuantEcon/lecture-python-programming#440.
_HOST_LAUNCH_S, _MOST_LAUNCHES = 2.7e-6, 4
# The idle time on an H200: between two graphs, and while the host reads a predicate.
_BETWEEN_ITERATIONS_S, _ROUND_TRIP_S = 2e-6, 15e-6


class Events(Table, frozen=True):
    op: Ints
    start_s: Floats
    length_s: Floats
    flight_s: Floats  # The time of the asynchronous work that the op starts, in one execution.
    executions: Floats


class _Played(NamedTuple):
    events: Events
    seconds: float


class _Queue:
    """Work that goes on beside the ops, one piece at a time."""

    def __init__(self) -> None:
        self._clock = self._free = 0.0
        self._ends: dict[Op, float] = {}

    def add(self, start: Op, seconds: float) -> None:
        self._ends[start] = self._free = max(self._clock, self._free) + seconds

    def run(self, seconds: float) -> None:
        self._clock += seconds

    @property
    def backlog_s(self) -> float:
        return max(self._free - self._clock, 0)

    def wait_for(self, start: Op) -> float:
        return max(self._ends.get(start, 0) - self._clock, 0)


class Schedule:
    """The predicted events of one run of a program. `events.op` is an index into `ops`."""

    def __init__(
        self, program: Program, attributor: OpAttributor, target: Target, plan: PlanRecord
    ) -> None:
        self._attributor, self._target, self._cycles = attributor, target, plan.cycles
        self._kernels = attributor.kernels.on(target.chip)
        self._links = LinkTimes(target.links, plan.places)
        self._ops = Numbering[Op]()
        self._play = cache(self._play_anew)
        self.endless: list[Op] = []  # Loops of unknown length, which are played once.
        # The part of the device that a collective keeps from the ops beside it.
        self._taken = min(_NCCL_CORES / target.chip.cores, 0.25) if target.gpu else 0
        self._matmuls_s = cache(self._sum_matmuls)
        self._throttled = throttling(self._matmuls_s(program.entry), len(plan.places), target.chip)
        self.events, self.seconds = self._play(program.entry)
        self.ops = self._ops.all

    def _sum_matmuls(self, computation: Computation) -> float:
        """Return the time of the computation's matmuls at the peak rates."""
        seconds = 0.0
        for op in computation.ops:
            if op.opcode in CONTROL_FLOW:
                trips = trip_count(op, self._attributor.flow) if op.opcode == "while" else None
                seconds += max(map(self._matmuls_s, op.calls)) * (1 if trips is None else trips)
            elif op.opcode not in PLUMBING:
                seconds += self._kernels[op].matmul_s
        return seconds

    def _play_anew(self, computation: Computation) -> _Played:
        transfers, starts = self._transfers(computation)
        awaited = set(starts.values())
        links, copies, host = _Queue(), _Queue(), _Queue()
        rows, inner, now = [], [], 0.0
        for op in (op for op in computation.ops if op.opcode not in PLUMBING):
            seconds = flight = memory_s = 0.0
            if op.opcode in CONTROL_FLOW:
                events, seconds = self._control_flow(op)
                inner.append(events.replace(start_s=events.start_s + now))
            elif op in starts or op.opcode in COMPLETIONS:
                start = starts.get(op) or started_by(op)
                if op.opcode != "async-update":
                    seconds = max(queue.wait_for(start) for queue in (links, copies, host))
            elif op in awaited:
                links.add(op, flight := transfers[op])
            elif op in transfers:
                links.add(op, transfers[op])
                seconds = links.wait_for(op)
            elif op.opcode.endswith("-start"):
                queue = host if crosses_to_host(op) else copies
                queue.add(op, flight := self._kernel_s(op))
            else:
                seconds = self._kernel_s(op)
                seconds += self._taken * min(seconds / (1 - self._taken), links.backlog_s)
                memory_s = self._kernels[op].cost.bytes * self._target.chip.byte_s
            if op.opcode not in CONTROL_FLOW:
                rows.append((self._ops[op], now, seconds, flight, 1.0))
            now += seconds
            links.run(seconds)
            host.run(seconds)
            copies.run(seconds - memory_s)
        op_column, *columns = np.array(rows, np.float64).reshape(-1, 5).T
        own = Events(op_column.astype(np.int64), *columns)
        return _Played(Events.concatenate([own, *inner]), now)

    def _kernel_s(self, op: Op) -> float:
        """Return the time of one execution, or of the work that an asynchronous op starts."""
        kernel, chip = self._kernels[op], self._target.chip
        if math.isnan(kernel.floor_s):
            raise ValueError("its instruction is damaged")
        launch_s, seconds = FITS[chip.backend].launch_s, expected_s(kernel, chip)
        if seconds and crosses_to_host(op):
            return launch_s + kernel.cost.bytes / self._target.host_bytes_per_s
        # A TPU's figure for an op with no matmul is several times what its bandwidth suggests.
        has_cycles = chip.backend == "tpu" and kernel.precision
        if has_cycles and (cycles := self._cycles.get(op.name) or estimated_cycles(op)):
            return launch_s + max(cycles / (chip.clock_hz or math.inf), kernel.floor_s)
        return seconds + self._throttled * kernel.matmul_s

    def _transfers(self, computation: Computation) -> tuple[dict[Op, float], dict[Op, Op]]:
        """Return the time of each starting op's collectives, and each waiting op's starting op."""
        seconds: dict[Op, float] = {}
        starts: dict[Op, Op] = {}
        for exchange in exchanges(computation.ops):
            first, *others = exchange.ops
            seconds[first] = seconds.get(first, 0) + self._collective_s(exchange)
            starts |= dict.fromkeys(others, first)
        return seconds, starts

    def _collective_s(self, exchange: Exchange) -> float:
        attributes = exchange.core.attributes
        replicas = attributes.get("replica_groups") or [range(len(self._links.places))]
        groups = attributes.get("source_target_pairs") or replicas[:1]
        size = bytes_by_owner(exchange.core, self._attributor, len(groups[0])).total()
        return self._links.seconds(groups, exchange.kind, size)

    def _control_flow(self, op: Op) -> _Played:
        bodies = [self._play(body) for body in op.calls]
        is_gpu = self._target.chip.backend == "gpu"
        if op.opcode != "while":  # A conditional takes its costliest branch.
            costliest = max(bodies, key=lambda body: body.seconds)
            return _after(_ROUND_TRIP_S * (is_gpu and op.opcode == "conditional"), costliest)
        trips = trip_count(op, self._attributor.flow)
        if trips is None:
            self.endless.append(op)
        # With a known length, the condition is too short to matter, and a GPU leaves it out.
        body = bodies[0]
        launching_s = (
            min(int(np.count_nonzero(body.events.length_s)), _MOST_LAUNCHES) * _HOST_LAUNCH_S
        )
        wait_s = max(launching_s - body.seconds, _BETWEEN_ITERATIONS_S)
        if trips is None:
            return _after(is_gpu * (wait_s + _ROUND_TRIP_S), body)
        return _repeated(_after(is_gpu * wait_s, body), trips)


def _after(idle_s: float, body: _Played) -> _Played:
    return _Played(body.events.replace(start_s=body.events.start_s + idle_s), idle_s + body.seconds)


def _repeated(body: _Played, trips: int) -> _Played:
    events, seconds = body
    drawn = min(trips, max(_MOST_EVENTS_IN_A_LOOP // max(len(events), 1), 1))
    stretch = trips / max(drawn, 1)
    trip, row = np.divmod(np.arange(drawn * len(events)), max(len(events), 1))
    events = events.take(row)
    stretched = events.replace(
        start_s=(events.start_s + trip * seconds) * stretch,
        length_s=events.length_s * stretch,
        executions=events.executions * stretch,
    )
    return _Played(stretched, seconds * trips)


def estimated_cycles(op: Op) -> int | None:
    """Return the cycles that a TPU's compiler expects `op` to take, if it says.

    XLA's other estimates of time are not used, since they were further off than our own model.
    """
    with suppress(LookupError, TypeError, ValueError):
        cycles = int(op.attributes["backend_config"]["window_config"]["estimated_cycles"])
        return cycles if 0 < cycles < 1 << 62 else None  # The largest integer stands for unknown.
    return None
