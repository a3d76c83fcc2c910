"""What every reader gives: which op held which thread or stream when. Times are picoseconds."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.tables import Floats, Frozen, Ints, Table
from nnxprof.processing.profile.model import COMPUTE, Device, KernelUse
from nnxprof.processing.trace.readers.planes import Thread

UNKNOWN = -1


class OpKey(NamedTuple):
    """An op, as far as its events tell."""

    program: int  # Its number in `Programs`, or NO_PROGRAM.
    name: str
    event_name: str = ""  # The name stack on the event, if any.
    kind: int = COMPUTE
    guessed: bool = False  # The events do not say which instruction they ran.


class Slices(Table, frozen=True):
    """Stretches of self time. Those on one track do not nest."""

    op: Ints
    run: Ints
    track: Ints
    start: Ints
    end: Ints
    executions: Floats  # Sums, over an op's slices, to the number of times that it ran.


class RawRuns(Table, frozen=True):
    """Each run of a program on one device. Work outside every program has runs too."""

    program: Ints
    device: Ints
    call: Ints  # Equal for the runs of a program that one call started on several devices.
    enqueued: Ints  # When the host handed it to the device, or UNKNOWN.


class Flights(Table, frozen=True):
    """Work that an op only starts, and that goes on beside the ops after it."""

    op: Ints
    device: Ints
    start: Ints
    end: Ints


class Track(NamedTuple):
    device: int | None  # None for a CPU thread, which serves every device.
    name: str


class Activity(Frozen, frozen=True):
    backend: str
    devices: list[Device]
    tracks: list[Track]
    ops: list[OpKey]
    slices: Slices
    runs: RawRuns
    warnings: tuple[Notice, ...] = ()
    flights: Flights = Flights.concatenate([])
    compile_ps: int = 0  # What the mean device ran for the compiler. It is in no slice.
    uses: Mapping[int, KernelUse] = {}  # By row of `ops`.


class Reader(Protocol):
    """It is shown each of the host's threads, and then reads its devices' planes."""

    @property
    def numbers(self) -> tuple[str, ...]:
        """The stats that it needs of the threads' events, with `texts`."""

    @property
    def texts(self) -> tuple[str, ...]: ...

    def add(self, thread: Thread) -> None: ...

    def finish(self) -> Activity: ...
