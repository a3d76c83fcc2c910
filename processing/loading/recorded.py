"""A capture in xplane files. Once it is open, only this file goes back to them."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from nnxprof.processing import storage
from nnxprof.processing.errors import NnxprofError, Notice
from nnxprof.processing.format.record import Record
from nnxprof.processing.loading import disk_cache
from nnxprof.processing.loading.discovery import CaptureFiles, resolve
from nnxprof.processing.loading.memo import Memo
from nnxprof.processing.profile.model import Profile, ProgramRow

if TYPE_CHECKING:
    from nnxprof.processing.trace.programs import OpenedProgram
    from nnxprof.processing.trace.timeline import Timeline
    from nnxprof.processing.xplane.space import Space

Progress = Callable[[int, int], None]  # Bytes done, and in all.

_MISSING_HOST = "missing-host"


class _StoredPrograms(NamedTuple):
    hlo_protos: dict[int, bytes]  # By id.
    record: Record


@dataclass(frozen=True)
class CaptureCache:
    """The large parts of captures. Captures that share one have a common bound on their memory."""

    files: Memo[_StoredPrograms] = field(default_factory=lambda: Memo(2))
    programs: Memo["OpenedProgram"] = field(default_factory=lambda: Memo(3))
    timelines: Memo["Timeline"] = field(default_factory=lambda: Memo(2))


@dataclass(frozen=True)
class RecordedCapture:
    """Implements `Capture`. The readers are imported late, as a cached profile needs none."""

    profile: Profile
    stamps: Mapping[str, str | None]  # Of each file, from before it was read.
    cache: CaptureCache

    def program(self, index: int, host: int | None = None) -> "OpenedProgram":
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
        from nnxprof.processing.trace.read import without_cycle_collection

        stored = self.cache.files.get((file, self.stamps[file]), lambda: self._read_stored(file))
        if stored_id is None or not stored.hlo_protos.get(stored_id):
            raise NnxprofError(
                f"This capture does not hold the HLO of {row.name}. Record it with "
                "`nnxprof.trace`, and leave `enable_hlo_proto` on."
            )
        with without_cycle_collection():
            resolver, backend = ScopeResolver(stored.record.modules), self.profile.backend
            return OpenedProgram.read(
                stored.hlo_protos[stored_id],
                resolver,
                backend,
                stored.record,
                "all" if row.from_stacks else "none",
            )

    def _read_stored(self, file: str) -> _StoredPrograms:
        from nnxprof.processing.trace.read import read_record
        from nnxprof.processing.trace.stored import stored_programs

        ran = {stored_id for row in self.profile.programs for stored_id in row.ids}
        with self._reopen(file) as space:
            stored, record = stored_programs(space), read_record(space) or Record()
            protos = {key: each.hlo_proto for key, each in stored.items() if key in ran}
            return _StoredPrograms(protos, record)

    def _read_events(self, file: str) -> "Timeline":
        from nnxprof.processing.trace.read import read_host, without_cycle_collection
        from nnxprof.processing.trace.timeline import build_timeline

        with without_cycle_collection(), self._reopen(file) as space:
            return build_timeline(read_host(space))

    def _reopen(self, file: str) -> "Space":
        from nnxprof.processing.xplane.files import open_space

        try:
            return open_space(file)
        finally:  # After the read, which a change during it would have spoilt too.
            if storage.stamp(file) != self.stamps[file]:
                raise NnxprofError(
                    f"{file} has changed since this capture was opened, so its details would not "
                    "match the figures. Load it again."
                )


def open_capture(
    path: str | os.PathLike[str] | CaptureFiles,
    *,
    executor: Executor | None = None,
    use_disk_cache: bool = True,
    cache: CaptureCache | None = None,
    progress: Progress = lambda done, total: None,
) -> RecordedCapture:
    """A capture, a file, or the newest capture in a folder."""
    capture, *older = [path] if isinstance(path, CaptureFiles) else resolve(path)
    stamps = capture.stamps()
    key = disk_cache.key(stamps) if use_disk_cache else None
    if not key or not (profile := disk_cache.fetch(key)):
        try:
            profile = _analyse(capture, executor, progress)
        except NnxprofError as error:
            if older:  # Falling back on it unasked would pass off old numbers as new.
                raise NnxprofError(f"{error} The capture before it is {older[0].folder}.") from None
            raise
        is_whole = all(notice.code != _MISSING_HOST for notice in profile.warnings)
        if key and is_whole and stamps == capture.stamps():
            disk_cache.store(key, profile)
    return RecordedCapture(profile, stamps, cache or CaptureCache())


def _size(file: str) -> int:
    with suppress(NnxprofError):  # Reading it will say why.
        return storage.size(file)
    return 0


def _analyse(capture: CaptureFiles, executor: Executor | None, progress: Progress) -> Profile:
    # The readers take longer to import than a cached profile takes to open.
    from nnxprof.processing.loading.pool import analyse_hosts
    from nnxprof.processing.profile.merge import Merger

    sizes = list(map(_size, capture.files))
    whole = sum(sizes)
    merger, failures = Merger(), []
    for result in analyse_hosts(capture.files, sizes, executor, lambda done: progress(done, whole)):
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
