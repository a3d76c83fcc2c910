"""Merges the profiles of one run's hosts, one at a time, into that of their capture."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import PHASES, SPECIAL_ROWS
from nnxprof.processing.base.tables import Ints, Numbering, split
from nnxprof.processing.base.text import listed
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.format.scope_syntax import numbered
from nnxprof.processing.profile.model import (
    NO_PROGRAM,
    Device,
    Host,
    HostSpans,
    ModuleTimes,
    OpRow,
    OpTimes,
    Profile,
    ProgramRow,
    Runs,
    Shares,
)
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.tree import build_tree

CLOCK_SKEW_S = 120


class Work(NamedTuple):
    """The facts about what a host ran that tell one capture from another."""

    main: str | None  # The heaviest function.
    functions: Sequence[str]
    models: Sequence[str]
    trains: bool  # Whether it ran a backward pass.

    @classmethod
    def of(cls, part: Profile) -> Self:
        main, functions = main_program(Selected(part)), [row.function for row in part.programs]
        roots = [x.path for x in part.modules if x.parent < 0 and x.path not in SPECIAL_ROWS]
        ran = set(part.shares.module.tolist())
        models = [path for path in roots if not ran.isdisjoint(part.subtrees[path])]
        trains = bool((part.shares.phase == PHASES.index("backward")).any())
        heaviest = None if main == NO_PROGRAM else functions[main]
        return cls(heaviest, sorted(set(functions)), models, trains)

    def differs_from(self, other: Self) -> bool:
        is_other_model = set(self.models).isdisjoint(other.models) or self.trains != other.trains
        if self.models and other.models and is_other_model:
            return True
        is_known = bool(self.main and other.main)
        return is_known and self.main not in other.functions and other.main not in self.functions


def _seconds_after(host: Host, other: Host) -> float:
    """Return the gap from `other` to `host`: negative if `host` came first, 0 if none is known."""
    if not host.recorded or not other.recorded:
        return 0
    (start, stop), (other_start, other_stop) = host.recorded, other.recorded
    return max(start - other_stop, 0) or min(stop - other_start, 0)


class NewestRun:
    """Merges the hosts of the newest run among the files, and leaves out the others.

    Hosts that recorded at the same time are of one run, even with different programs. So are hosts
    that ran the same work within `CLOCK_SKEW_S` of each other.
    """

    def __init__(self) -> None:
        self._merger = Merger()
        self._first: tuple[Host, Work] | None = None
        self._kept: list[str] = []
        self._left_out: list[str] = []
        self._doubtful: list[str] = []

    def add(self, part: Profile) -> None:
        host, work, name = part.hosts[0], Work.of(part), os.path.basename(part.hosts[0].file)
        self._first = self._first or (host, work)
        first_host, first_work = self._first
        if later_s := _seconds_after(host, first_host):
            if abs(later_s) <= CLOCK_SKEW_S and not work.differs_from(first_work):
                self._doubtful += [name] if host.processes == 1 else []
            elif later_s < 0:
                self._left_out.append(name)
                return
            else:
                self._left_out += self._kept
                self._merger, self._first = Merger(), (host, work)
                self._kept, self._doubtful = [], []
        self._kept.append(name)
        self._merger.add(part)

    def finish(self) -> Profile:
        profile, problem = self._merger.finish(), None
        if self._left_out:
            problem = (
                "This folder holds files of different runs. These figures are the newest run's, "
                f"without {listed(self._left_out, 3)}."
            )
        elif self._doubtful:
            problem = (
                f"These figures average files that seem to be of different runs: {self._kept[0]} "
                f"was recorded at another time than {listed(self._doubtful, 3)}, by a lone process."
            )
        advice = "Give one file's path, or put each run in a folder of its own."
        notices = [Notice("mixed-runs", f"{problem} {advice}")] if problem else []
        return replace(profile, warnings=(*notices, *profile.warnings))


class Merger:
    """Merges hosts, matching their steps by order. Shared programs and ops are kept once."""

    def __init__(self) -> None:
        self._first: Profile | None = None
        self._hosts: list[Host] = []
        self._devices: list[Device] = []
        self._paths = Numbering[str]()
        self._records: dict[str, ModuleRecord] = {}
        self._programs: list[ProgramRow] = []
        self._program_numbers: dict[Hashable, int] = {}
        self._namesakes: Counter[str] = Counter()
        self._ops = Numbering[tuple[OpRow, bytes]]()
        self._labels = Numbering[str]()
        self._shares: list[Shares] = []
        self._op_times: list[OpTimes] = []
        self._module_times: list[ModuleTimes] = []
        self._runs: list[Runs] = []
        self._spans: list[HostSpans] = []
        self._warned: dict[Notice, list[str]] = defaultdict(list)
        self._steps_marked = False

    def add(self, part: Profile) -> None:
        """Takes in the profile of one host."""
        host, devices = len(self._hosts), len(self._devices)
        if self._first is None or not self._devices:
            self._first = part
        self._hosts += part.hosts
        self._devices += [device._replace(host=host) for device in part.devices]
        self._steps_marked |= part.steps_marked
        for notice in part.warnings:
            self._warned[notice].append(part.hosts[0].name)
        for row in part.modules:
            if self._records.get(row.path, ModuleRecord()).params is None:
                self._records[row.path] = row.record
        module = np.array([self._paths[row.path] for row in part.modules], np.int32)
        program = self._add_programs(part, host)
        op = self._add_ops(part, module, program)
        label = np.array([self._labels[text] for text in part.labels], np.int32)

        times, module_times = part.op_times, part.module_times
        runs, spans = part.runs, part.host_spans
        self._op_times.append(times.replace(op=op[times.op], device=times.device + devices))
        self._module_times.append(
            module_times.replace(
                module=module[module_times.module],
                program=program[module_times.program],
                device=module_times.device + devices,
            )
        )
        self._runs.append(runs.replace(program=program[runs.program], device=runs.device + devices))
        self._spans.append(spans.replace(host=spans.host + host, label=label[spans.label]))

    def finish(self) -> Profile:
        assert self._first is not None, "no host was added"
        modules = build_tree(self._paths.all, self._records)
        row = np.argsort([self._paths[module.path] for module in modules]).astype(np.int32)
        shares, module_times = Shares.drain(self._shares), ModuleTimes.drain(self._module_times)
        return replace(
            self._first,
            hosts=tuple(self._hosts),
            devices=tuple(self._devices),
            modules=modules,
            programs=tuple(self._programs),
            ops=tuple(op for op, _ in self._ops.all),
            shares=shares.replace(module=row[shares.module]),
            op_times=OpTimes.drain(self._op_times),
            module_times=module_times.replace(module=row[module_times.module]),
            runs=Runs.drain(self._runs),
            host_spans=HostSpans.drain(self._spans),
            labels=tuple(self._labels.all),
            steps_marked=self._steps_marked,
            warnings=tuple(self._with_hosts(*item) for item in self._warned.items()),
        )

    def _add_programs(self, part: Profile, host: int) -> Ints:
        """Each program's new number. The last entry keeps NO_PROGRAM as it is."""
        numbers, seen = [], Counter[Hashable]()
        for row in part.programs:
            # One host can compile the same program twice. Its second matches another's second.
            seen[row.function, row.checksum] += 1
            key = (row.function, row.checksum, seen[row.function, row.checksum])
            number = self._program_numbers.setdefault(key, len(self._programs))
            if number == len(self._programs):
                self._namesakes[row.function] += 1
                name = numbered(row.function, self._namesakes[row.function])
                self._programs.append(row.replace(name=name, hosts=[], ids=[]))
            known = self._programs[number]
            hosts, ids = [*known.hosts, host], [*known.ids, *row.ids]
            evidence = {**row.evidence, **known.evidence}
            for name, kept in row.evidence.items():
                if isinstance(kept, dict):  # An op may be slow on this host alone.
                    evidence[name] = kept | evidence[name]
            self._programs[number] = known.replace(hosts=hosts, ids=ids, evidence=evidence)
            numbers.append(number)
        return np.array([*numbers, NO_PROGRAM], np.int32)

    def _add_ops(self, part: Profile, module: Ints, program: Ints) -> Ints:
        """Return each op's new number. Two ops are merged only if their shares are equal too."""
        shares = part.shares.replace(module=module[part.shares.module])
        division = np.stack([x for name, x in shares.columns().items() if name != "op"], axis=1)
        known, programs = len(self._ops), program.tolist()
        numbers = [
            self._ops[op._replace(program=programs[op.program]), division[rows].tobytes()]
            for op, rows in zip(part.ops, split(shares.op), strict=True)
        ]
        op = np.array(numbers, np.int32)
        new, firsts = np.unique(op, return_index=True)
        shares = shares.take(np.isin(shares.op, firsts[new >= known]))
        self._shares.append(shares.replace(op=op[shares.op]))
        return op

    def _with_hosts(self, notice: Notice, hosts: list[str]) -> Notice:
        if len(hosts) == len(self._hosts):
            return notice
        return Notice(notice.code, f"On {listed(hosts, 3)}: {notice.message}")
