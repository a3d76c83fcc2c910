"""What every reader gives: which op held which thread or stream when. Times are picoseconds."""

from dataclasses import dataclass
from typing import NamedTuple

from nnxprof.processing.errors import Notice
from nnxprof.processing.profile.model import COMPUTE, Device
from nnxprof.processing.tables import Floats, Ints, Table

UNKNOWN = -1


class OpKey(NamedTuple):
    """An op, as far as its events tell."""

    program: int  # Its number in `Programs`, or NO_PROGRAM.
    name: str
    event_name: str = ""  # The name stack on the event, if any.
    kind: int = COMPUTE
    guessed: bool = False  # The events do not say which instruction they ran.


@dataclass(frozen=True, eq=False)
class Slices(Table):
    """Stretches of self time. Those on one track do not nest."""

    op: Ints
    run: Ints
    track: Ints
    start: Ints
    end: Ints
    executions: Floats  # Sums, over an op's slices, to the number of times that it ran.


@dataclass(frozen=True, eq=False)
class RawRuns(Table):
    """Each run of a program on one device. Work outside every program has runs too."""

    program: Ints
    device: Ints
    call: Ints  # Equal for the runs of a program that one call started on several devices.
    enqueued: Ints  # When the host handed it to the device, or UNKNOWN.


class Track(NamedTuple):
    device: int | None  # None for a CPU thread, which serves every device.
    name: str


@dataclass(frozen=True)
class Activity:
    backend: str
    devices: list[Device]
    tracks: list[Track]
    ops: list[OpKey]
    slices: Slices
    runs: RawRuns
    warnings: tuple[Notice, ...] = ()
