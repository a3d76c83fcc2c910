"""A profile with a part of it selected. Every figure is a function of a `Selected`, and cached."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import PHASES, Phase
from nnxprof.processing.base.tables import Bools, Frozen, Ints, distinct, group
from nnxprof.processing.base.text import listed
from nnxprof.processing.profile.model import (
    NO_STEP,
    ModuleTimes,
    OneStep,
    OpRow,
    OpTimes,
    Profile,
    Runs,
)

_MOST_LISTED = 12


class Selection(Frozen, frozen=True):
    """A part of a capture. Numbers are rows of the profile's tables, and None is all."""

    program: int | None = None
    step: int | None = None
    phase: Phase | None = None
    host: int | None = None
    device: int | None = None
    only_steps: bool = False  # See `Selected.in_steps`.


EVERYTHING = Selection()


def _find_step(profile: Profile, selection: Selection, given: int | None) -> int | None:
    step = selection.step if given is None else given
    if step is None:
        return None
    numbers, where = profile.runs.step, "this capture"
    if selection.program is not None:
        numbers = profile.runs.call[profile.runs.program == selection.program]
        where = profile.programs[selection.program].name
    steps = int(numbers.max(initial=-1)) + 1
    if not isinstance(step, int) or not -steps <= step < steps:
        advice = f"Steps go from 0 to {steps - 1}." if steps else "It has no steps."
        raise NnxprofError(f"No step {step!r} in {where}. {advice}")
    return step % steps


def selection_names(profile: Profile, selection: Selection) -> dict[str, str]:
    """What to give `select` for `selection`. Names, unlike rows, hold when hosts are added."""
    names = {
        "program": [row.name for row in profile.programs],
        "host": [host.name for host in profile.hosts],
        "device": device_names(profile),
    }
    given = {
        key: value for key, value in msgspec.structs.asdict(selection).items() if value is not None
    }
    del given["only_steps"]
    return {key: names[key][value] if key in names else str(value) for key, value in given.items()}


def device_names(profile: Profile) -> list[str]:
    """`GPU:0`, or among several hosts `node1 GPU:0`."""
    hosts = profile.hosts
    return [f"{hosts[x.host].name} {x.name}" if len(hosts) > 1 else x.name for x in profile.devices]


def selected_host(profile: Profile, selection: Selection) -> int | None:
    return selection.host if selection.device is None else profile.devices[selection.device].host


def host_of_devices(profile: Profile) -> Ints:
    return np.array([device.host for device in profile.devices], np.int64)


def _find_device(profile: Profile, device: int | str, host: int | None) -> int:
    if device in (full_names := device_names(profile)):
        return full_names.index(device)
    rows = [number for number, row in enumerate(profile.devices) if host in (None, row.host)]
    names = [profile.devices[row].name for row in rows]
    if names.count(str(device)) > 1:
        raise NnxprofError(f"Several hosts have a device {device!r}. Select a host as well.")
    return rows[_find("device", device, names)]


def _on_selected_host(profile: Profile, selection: Selection) -> int | None:
    """Where hosts compiled one function differently, `jit_step` means the selected host's."""
    host = selected_host(profile, selection)
    if host is None or selection.program is None:
        return selection.program
    chosen = profile.programs[selection.program]
    if host in chosen.hosts or chosen.name != chosen.function:
        return selection.program
    rows = enumerate(profile.programs)
    own = (number for number, x in rows if x.function == chosen.name and host in x.hosts)
    return next(own, selection.program)


def _find(noun: str, wanted: int | str, names: Sequence[str]) -> int:
    """The position of a name. A number stands for itself."""
    if wanted in names:
        return names.index(wanted)
    if str(wanted).isdecimal() and int(wanted) < len(names):
        return int(wanted)
    choices = f"Choose from {listed(names, _MOST_LISTED)}." if names else "It has none."
    raise NnxprofError(f"No {noun} {wanted!r} in this capture. {choices}")


_Figure = TypeVar("_Figure")
_MOST_KEPT = 8  # How many other selections are cached. Each holds a copy of its rows.


def once(figure: Callable[["Selected"], _Figure]) -> Callable[["Selected"], _Figure]:
    """Cache a figure on the `Selected` that it is computed from. Callers must not change it."""

    @functools.wraps(figure)
    def known(selected: "Selected") -> _Figure:
        if figure not in selected._figures:
            selected._figures[figure] = figure(selected)
        return selected._figures[figure]  # type: ignore[no-any-return]

    return known


class Files(Protocol):
    """What a profile's sums leave out, and so is read again from its capture when asked for."""

    def op_times(self, step: OneStep) -> OpTimes: ...

    def describe(self, op: OpRow, phase: Phase) -> str | None: ...


class Selected:
    """A selection's tables, totalled over its steps and devices and over what ran outside steps.

    For figures of one step on one device, take `per_step` of the totals of `in_steps`.
    """

    def __init__(
        self, profile: Profile, selection: Selection = EVERYTHING, files: Files | None = None
    ) -> None:
        self.profile, self.selection, self.files = profile, selection, files
        self._figures: dict[object, Any] = {}
        self._others: dict[Selection, Selected] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy works its figures out again."""
        return Selected, (self.profile, self.selection, self.files)

    def select(
        self,
        *,
        program: str | None = None,
        step: int | None = None,
        phase: str | None = None,
        host: int | str | None = None,
        device: int | str | None = None,
    ) -> "Selected":
        """Select a part by the names that a user gives. Each replaces the current filter."""
        profile, selection = self.profile, self.selection
        if phase is not None:
            selection = selection.replace(phase=PHASES[_find("phase", phase, PHASES)])
        if host is not None:
            selection = selection.replace(host=_find("host", host, [h.name for h in profile.hosts]))
        if device is not None:
            selection = selection.replace(device=_find_device(profile, device, selection.host))
        if program is not None:
            names = [row.name for row in profile.programs]
            full = program if program in names else f"jit_{program}"
            number = _find("program", full if full in names else program, names)
            selection = selection.replace(program=number)
        selection = selection.replace(program=_on_selected_host(profile, selection))
        return self._with(selection.replace(step=_find_step(profile, selection, step)))

    def where(self, **parts: Any) -> "Selected":
        """The same profile, with some fields of `Selection` replaced."""
        return self._with(self.selection.replace(**parts))

    def _with(self, selection: Selection) -> "Selected":
        if selection == self.selection:
            return self
        if (other := self._others.get(selection)) is None:
            other = Selected(self.profile, selection, self.files)
            kept = list(self._others.items())[1 - _MOST_KEPT :]
            self._others = dict([*kept, (selection, other)])
        return other

    @property
    def in_steps(self) -> "Selected":
        """This selection without what ran outside steps, such as set-up, unless it has no steps."""
        is_outside = self.step_of(self.runs) == NO_STEP
        return self.where(only_steps=True) if is_outside.any() and len(self.steps) else self

    @property
    @once
    def times(self) -> ModuleTimes:
        table = self.profile.module_times
        if self.selection == EVERYTHING:
            return table
        keep = self._keeps(table)
        if self.selection.phase is not None:
            keep &= table.phase == PHASES.index(self.selection.phase)
        return table.take(keep)

    @property
    @once
    def runs(self) -> Runs:
        """The selected runs. The phase filter does not apply, since a run has all phases."""
        table = self.profile.runs
        return table if self.selection == EVERYTHING else table.take(self._keeps(table))

    @property
    @once
    def op_times(self) -> OpTimes:
        """The selected ops' times, without the phase filter."""
        table, chosen = self.profile.op_times, self.selection
        if chosen.step is not None and len(self.runs) < len(self.where(step=None).runs):
            assert self.files, "only a capture's files have each op's time in one step"
            step = OneStep("step" if chosen.program is None else "call", chosen.step)
            table = self.files.op_times(step)
        keep = self._on_devices(table.device)
        if chosen.program is not None:
            keep &= np.array([x.program == chosen.program for x in self.profile.ops])[table.op]
        if (chosen.only_steps or chosen.step is not None) and (self.runs.step != NO_STEP).any():
            keep &= table.in_step
        return table.take(keep)

    def has_phase(self, *phases: Phase) -> bool:
        """Whether any op of one of these phases ran."""
        return any((self.times.phase == PHASES.index(phase)).any() for phase in phases)

    def step_of(self, table: ModuleTimes | Runs) -> Ints:
        """Each row's step. With a program selected, the steps are its calls."""
        return table.step if self.selection.program is None else table.call

    @property
    @once
    def steps(self) -> Ints:
        """The numbers of the selected steps, in order."""
        step = self.step_of(self.runs)
        return distinct(step[step != NO_STEP])

    @property
    @once
    def devices(self) -> Ints:
        """The rows of the selected devices that ran anything, in order."""
        return distinct(self.runs.device)

    def per_step(self, total: float) -> float:
        """Scale a total to one step on one device, or to one device if there are no steps."""
        return total / self._device_steps

    @property
    @once
    def _device_steps(self) -> int:
        step = self.step_of(self.runs)
        pairs, _ = group(step[step != NO_STEP], self.runs.device[step != NO_STEP])
        return len(pairs) or max(len(self.devices), 1)

    def _keeps(self, table: ModuleTimes | Runs) -> Bools:
        keep, chosen = self._on_devices(table.device), self.selection
        if chosen.program is not None:
            keep &= table.program == chosen.program
        if chosen.step is not None:
            keep &= self.step_of(table) == chosen.step
        if chosen.only_steps:
            keep &= self.step_of(table) != NO_STEP
        return keep

    def _on_devices(self, devices: Ints) -> Bools:
        host, device = self.selection.host, self.selection.device
        chosen = [
            host in (None, each.host) and device in (None, number)
            for number, each in enumerate(self.profile.devices)
        ]
        return np.asarray(np.array(chosen, bool)[devices])
