"""The host's threads. Each is decoded once, for the backend's reader and for `HostReader`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnxprof.processing.tables import Ints
from nnxprof.processing.xplane.events import Events
from nnxprof.processing.xplane.space import Plane, Space
from nnxprof.processing.xplane.wire import Damaged


@dataclass(frozen=True, eq=False)
class Thread:
    """The events of one line, be it a host's thread or a device's stream."""

    plane: Plane
    name: str
    events: Events
    names: Ints  # Into `plane.names`.
    starts: Ints
    ends: Ints

    def named(self, pattern: str) -> Ints:
        """The rows whose whole name matches."""
        matches = self.plane.matching(pattern)
        if not matches.any():
            return np.zeros(0, np.intp)
        return np.flatnonzero(matches.take(self.names))


def threads(
    plane: Plane,
    numbers: Sequence[str] = (),
    texts: Sequence[str] = (),
    named: tuple[str, ...] = ("",),
) -> Iterator[Thread]:
    """The lines whose names start with one of `named`. A damaged one is noted and passed over."""
    for line in plane.lines():
        if line.name.startswith(named):
            try:
                events = line.events(numbers, texts)
            except Damaged as error:
                plane.space.damage = error
                continue
            yield Thread(plane, line.name, events, plane.name_numbers(events), *line.times(events))
            del events  # Before the next is decoded.


def host_threads(space: Space, numbers: Sequence[str], texts: Sequence[str]) -> Iterator[Thread]:
    for plane in space.named("/host:CPU"):
        yield from threads(plane, numbers, texts)
