"""Predicts the events of a plan's first device. The other devices are taken to do the same."""

from collections.abc import Iterator

import numpy as np

from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.tables import Floats, Ints, total
from nnxprof.processing.base.text import listed
from nnxprof.processing.format.record import PLAN_PROGRAM_ID, PlanRecord
from nnxprof.processing.hardware.targets import find_target
from nnxprof.processing.planning.schedule import Schedule
from nnxprof.processing.profile.model import Device
from nnxprof.processing.program.cost.flops import cost
from nnxprof.processing.program.dataflow import DAMAGED
from nnxprof.processing.program.model import Op
from nnxprof.processing.program.opcodes import is_compilers_remat
from nnxprof.processing.trace.programs import OpenedProgram, Programs
from nnxprof.processing.trace.readers.activity import (
    UNKNOWN,
    Activity,
    Flights,
    OpKey,
    RawRuns,
    Slices,
    Track,
)
from nnxprof.processing.trace.readers.planes import Thread

_PS_PER_S = 1e12
_LONGEST_S = 1e6
_NOTABLE = 0.01  # A fraction of the step.


class PlanReader:
    numbers = ()
    texts = ()

    def __init__(self, programs: Programs, plan: PlanRecord) -> None:
        self._programs, self._plan = programs, plan

    def add(self, thread: Thread) -> None:
        """A plan has no threads."""

    def finish(self) -> Activity:
        target, number = find_target(self._plan.target), self._programs.number(PLAN_PROGRAM_ID)
        opened = self._programs.open(number)
        device = Device(0, f"{target.backend.upper()}:0", target.chip)
        try:
            if not opened or not 0 < len(self._plan.places) <= target.devices:
                raise ValueError("it has no program, or no devices")
            schedule = Schedule(opened.program, opened.attributor, target, self._plan)
        except DAMAGED as error:
            raise NnxprofError("this plan is damaged. Plan and save it again.") from error
        if schedule.seconds > _LONGEST_S:
            raise NnxprofError("one step would take more than 10 days. Plan fewer iterations.")
        events, first = schedule.events, np.zeros(1, np.int64)
        starts, ends = _ps(events.start_s), _ps(events.start_s + events.length_s)
        zeros = np.zeros(len(events), np.int32)
        flights = Flights(events.op, zeros, starts, starts + _ps(events.flight_s))
        runs = RawRuns(first + number, first, first, first + UNKNOWN)
        return Activity(
            target.backend,
            [device],
            [Track(0, "(predicted)")],
            [OpKey(number, op.name) for op in schedule.ops],
            Slices(events.op, zeros, zeros, starts, ends, events.executions),
            runs.take(slice(None if len(events) else 0)),
            tuple(_warnings(schedule, opened)),
            flights.take(events.flight_s > 0),
        )


def _ps(seconds: Floats) -> Ints:
    return np.asarray(np.rint(seconds * _PS_PER_S), np.int64)


def _warnings(schedule: Schedule, opened: OpenedProgram) -> Iterator[Notice]:
    def where(ops: list[Op]) -> str:
        return listed(list(dict.fromkeys(opened.attributor.owner(op).path for op in ops)), 1)

    if schedule.endless:
        yield Notice(
            "unknown-length",
            f"A loop in {where(schedule.endless)} has no fixed length, so it counts as one "
            "iteration. Give `fori_loop` constant bounds, or use `scan`, to plan all of them.",
        )
    seconds = total(schedule.events.op, schedule.events.length_s, len(schedule.ops))
    is_again = np.array([is_compilers_remat(op.name) for op in schedule.ops], bool)
    if seconds[is_again].sum() > _NOTABLE * schedule.seconds:
        again = [schedule.ops[row] for row in np.argsort(-seconds).tolist() if is_again[row]]
        yield Notice(
            "compiler-remat",
            f"Being short of memory, XLA computes arrays of {where(again)} again by itself. "
            "That time is in their usual phases. Choosing what to recompute with remat is often "
            "faster.",
        )
    calls = [op for op in schedule.ops if op.opcode == "custom-call" and not cost(op).complete]
    if calls:
        name = calls[0].primitive or calls[0].target
        cure = "State them with `cost_estimate=`." if "pallas" in name else "Time it on a device."
        yield Notice(
            "opaque-kernels",
            f"The FLOPs of `{name}` in {where(calls)} are unknown. Its time is only that of its "
            f"memory traffic, so the step may take far longer. {cure}",
        )
