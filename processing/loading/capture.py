"""An opened capture, which every output works on. Only this file goes back to its xplanes."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from nnxprof.processing.base import storage
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.paths import Phase
from nnxprof.processing.base.speed import without_cycle_collection
from nnxprof.processing.base.tables import Table
from nnxprof.processing.format.record import Record
from nnxprof.processing.hardware.chips import Chip, Peaks
from nnxprof.processing.loading import disk_cache
from nnxprof.processing.loading.discovery import CaptureFiles, is_pipe, keep_pipe, resolve
from nnxprof.processing.loading.memo import Memo
from nnxprof.processing.profile.model import (
    AS_RECORDED,
    OneStep,
    OpRow,
    OpTimes,
    Profile,
    ProgramRow,
    Reading,
)
from nnxprof.processing.profile.selected import Selected

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from nnxprof.processing.trace.programs import OpenedProgram
    from nnxprof.processing.trace.timeline import Timeline
    from nnxprof.processing.xplane.space import Space

Progress = Callable[[int, int], None]  # Bytes done, and in all.

_MISSING_HOST = "missing-host"
_ROW_BYTES, _INSTRUCTION_BYTES = 600, 2000  # Rough sizes of the Python objects for each.


class _StoredPrograms(NamedTuple):
    hlo_protos: dict[int, bytes]  # By id.
    record: Record


@dataclass(frozen=True)
class CaptureCache:
    """The large parts of captures. Captures that share one have a common bound on their memory."""

    files: Memo[_StoredPrograms] = field(default_factory=lambda: Memo(128 << 20, _file_bytes))
    programs: Memo["OpenedProgram"] = field(default_factory=lambda: Memo(256 << 20, _program_bytes))
    timelines: Memo["Timeline"] = field(default_factory=lambda: Memo(256 << 20, _timeline_bytes))
    op_times: Memo[OpTimes] = field(default_factory=lambda: Memo(64 << 20, attrgetter("nbytes")))


def _file_bytes(stored: _StoredPrograms) -> int:
    rows = len(stored.record.modules) + sum(len(x.flops) for x in stored.record.programs.values())
    return sum(map(len, stored.hlo_protos.values())) + _ROW_BYTES * (rows + 1)


def _program_bytes(opened: "OpenedProgram") -> int:
    ops = sum(len(computation.ops) for computation in opened.program.computations)
    return len(opened.hlo_proto) + _INSTRUCTION_BYTES * ops


def _timeline_bytes(timeline: "Timeline") -> int:
    """Count the timeline's tables twice, as the dashboard also keeps them arranged in tracks."""
    tables = timeline.events, timeline.spans, timeline.runs, timeline.memory
    return 2 * sum(table.nbytes for table in tables) + _ROW_BYTES * len(timeline.ops)


def capture_bytes(capture: "Capture") -> int:
    """Estimate the memory that a capture's profile takes."""
    profile = capture.profile
    tables = (x for x in vars(profile).values() if isinstance(x, Table))
    rows = (
        len(profile.ops)
        + len(profile.modules)
        + sum(len(x.records) + len(x.weights) + 1 for x in profile.programs)
    )
    return sum(table.nbytes for table in tables) + _ROW_BYTES * rows


@dataclass(frozen=True)
class Capture:
    """A profile, and the details that its sums leave out.

    The readers are imported late, as a cached profile needs none.
    """

    profile: Profile
    stamps: Mapping[str, str | None]  # Each file's stamp, from before it was read.
    cache: CaptureCache
    peaks: Peaks

    @cached_property
    def everything(self) -> Selected:
        # Passing a copy avoids a reference cycle, so dropping this capture frees its tables.
        return Selected(self.profile, files=replace(self))

    def op_times(self, step: OneStep) -> OpTimes:
        """Read the files again for one step's op times, as all steps' are too large to keep."""
        files = CaptureFiles("", "", tuple(host.file for host in self.profile.hosts))

        def read() -> OpTimes:
            with _unchanged(self.stamps, *files.files):
                return _analyse(files, None, lambda *_: None, Reading(self.peaks, step)).op_times

        return self.cache.op_times.get((tuple(self.stamps.items()), self.peaks, step), read)

    def describe(self, op: OpRow, phase: Phase) -> str | None:
        if not op.opcode:
            return None
        opened = self.program(op.program)
        return opened.describe(opened.program.ops[op.name], phase)

    def program(self, index: int, host: int | None = None) -> "OpenedProgram":
        """`profile.programs[index]`, as `host` compiled it, or else as the first host did."""
        row = self.profile.programs[index]
        copy = row.hosts.index(host) if host in row.hosts else 0
        file, stored_id = self.profile.hosts[row.hosts[copy]].file, row.ids[copy]
        key = (file, self.stamps[file], stored_id)
        return self.cache.programs.get(key, lambda: self._read_program(row, file, stored_id))

    def timeline(self, host: int) -> "Timeline":
        file = self.profile.hosts[host].file
        return self.cache.timelines.get((file, self.stamps[file]), lambda: self._read_events(file))

    def _read_program(self, row: ProgramRow, file: str, stored_id: int | None) -> "OpenedProgram":
        from nnxprof.processing.attribution.scopes import ScopeResolver
        from nnxprof.processing.trace.programs import OpenedProgram

        stored = self.cache.files.get((file, self.stamps[file]), lambda: self._read_stored(file))
        if stored_id is None or not stored.hlo_protos.get(stored_id):
            raise NnxprofError(
                f"This capture does not hold the HLO of {row.name}. Record it with "
                "`nnxprof.trace`, and leave `enable_hlo_proto` on."
            )
        with without_cycle_collection():
            return OpenedProgram(
                stored.hlo_protos[stored_id],
                ScopeResolver(stored.record.modules),
                next((x.chip for x in self.profile.devices), Chip(self.profile.backend)),
                stored.record,
                "all" if row.from_stacks else "none",
            )

    def _read_stored(self, file: str) -> _StoredPrograms:
        from nnxprof.processing.trace.programs import stored_programs
        from nnxprof.processing.trace.read import read_record

        ran = {stored_id for row in self.profile.programs for stored_id in row.ids}
        with self._reopen(file) as space:
            stored, record = stored_programs(space), read_record(space) or Record()
            protos = {key: each.hlo_proto for key, each in stored.items() if key in ran}
            return _StoredPrograms(protos, record)

    def _read_events(self, file: str) -> "Timeline":
        from nnxprof.processing.trace.read import read_host
        from nnxprof.processing.trace.timeline import build_timeline

        with without_cycle_collection(), self._reopen(file) as space:
            return build_timeline(read_host(space, self.peaks).with_functions(), in_words=True)

    def _reopen(self, file: str) -> "Space":
        from nnxprof.processing.xplane.space import open_space

        with _unchanged(self.stamps, file):
            return open_space(file)


@contextmanager
def _unchanged(stamps: Mapping[str, str | None], *files: str) -> Iterator[None]:
    try:
        yield
    finally:  # Checking afterwards also catches a change during the read.
        for file in files:
            if storage.stamp(file) != stamps[file]:
                raise NnxprofError(
                    f"{file} has changed since this capture was opened, so its details would "
                    "not match the figures. Load it again."
                )


def open_capture(
    path: str | os.PathLike[str] | CaptureFiles,
    *,
    executor: "Executor | None" = None,
    use_disk_cache: bool = True,
    cache: CaptureCache | None = None,
    progress: Progress = lambda done, total: None,
    peaks: Peaks = AS_RECORDED.peaks,
) -> Capture:
    """Open a capture, a file, or the newest capture in a folder."""
    if not isinstance(path, CaptureFiles) and is_pipe(pipe := os.fspath(path)):
        file = keep_pipe(pipe)
        try:
            return open_capture(
                file, use_disk_cache=False, cache=cache, progress=progress, peaks=peaks
            )
        except NnxprofError as error:
            raise NnxprofError(str(error).replace(file, f"the input from {pipe}")) from None
    capture, *older = [path] if isinstance(path, CaptureFiles) else resolve(path)
    stamps = capture.stamps()
    key = disk_cache.key(stamps, peaks) if use_disk_cache else None
    if not key or not (profile := disk_cache.fetch(key)):
        try:
            profile = _analyse(capture, executor, progress, Reading(peaks))
        except NnxprofError as error:
            if older:  # Silently opening an older capture would pass off old numbers as new.
                raise NnxprofError(f"{error} The capture before it is {older[0].folder}.") from None
            raise
        is_whole = all(notice.code != _MISSING_HOST for notice in profile.warnings)
        if key and is_whole and stamps == capture.stamps():
            disk_cache.store(key, profile)
    return Capture(profile, stamps, cache or CaptureCache(), peaks)


def _size(file: str) -> int:
    with suppress(NnxprofError):  # Reading it will say why.
        return storage.size(file)
    return 0


def _analyse(
    capture: CaptureFiles, executor: "Executor | None", progress: Progress, reading: Reading
) -> Profile:
    # The readers take longer to import than a cached profile takes to open.
    from nnxprof.processing.loading.merge import NewestRun
    from nnxprof.processing.loading.pool import analyse_hosts

    sizes = list(map(_size, capture.files))
    whole = sum(sizes)
    merger, failures = NewestRun(), []
    results = analyse_hosts(
        capture.files, sizes, executor, lambda done: progress(done, whole), reading
    )
    for result in results:
        if isinstance(result, NnxprofError):
            failures.append(result)
        elif len(sizes) == 1:
            only = result
        else:
            merger.add(result)
    if len(failures) == len(sizes):
        raise failures[0]
    profile = only if len(sizes) == 1 else merger.finish()
    missing = [
        Notice(_MISSING_HOST, f"These results are partial, as one host is left out. {error}")
        for error in failures
    ]
    return replace(profile, warnings=(*missing, *profile.warnings))
