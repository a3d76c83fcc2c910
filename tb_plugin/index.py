"""The captures in TensorBoard's logdirs, and the few of them that are open."""

import math
import os
import re
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.storage import is_url
from nnxprof.processing.format.record import has_a_plans_name
from nnxprof.processing.loading.capture import Capture, CaptureCache, capture_bytes, open_capture
from nnxprof.processing.loading.discovery import CaptureFiles, contents, find_captures
from nnxprof.processing.loading.memo import Memo
from nnxprof.report.dashboard.views.shared import Listing
from nnxprof.report.exports.search import Outcome
from nnxprof.tb_plugin.jobs import Jobs

_PROFILES_BYTES = 384 << 20
_XPROF_LAYOUT = re.compile(r"plugins[/\\]profile[/\\][^/\\]+[/\\][^/\\]+\.xplane\.pb$")
# A candidate's run is named by its settings, such as `batch=16,tp=2`.
_CANDIDATE = re.compile(r"(.*[/\\])\w+=[^/\\]*[/\\]plugins[/\\]profile[/\\][^/\\]+")

Contents = Literal["captures", "other", "nothing", "unknown"]

_PATIENCE_S = 1
_LEAST_REST_S, _REST_PER_SEARCH = 60, 20


class Lookout:
    """Finds out what a logdir holds. TensorBoard asks on every refresh, and waits for the answer.

    A bucket is searched in the background, at long intervals, until a capture is found in it.
    """

    def __init__(self, logdir: str) -> None:
        self._logdir, self._jobs = logdir, Jobs()
        self._known: Contents = "unknown"
        self._next_search = 0.0

    def contents(self) -> Contents:
        if not is_url(self._logdir):
            return self._search()
        if time.monotonic() >= self._next_search:
            # Each search has a new key, so that an old uncollected result is not returned.
            self._jobs.collect(self._next_search, self._search, _PATIENCE_S)
        return self._known

    def _search(self) -> Contents:
        start = time.monotonic()
        try:
            self._known = contents(self._logdir)
        except NnxprofError:  # The tab itself says why.
            self._known = "other"
        now = time.monotonic()
        rest = max(_LEAST_REST_S, _REST_PER_SEARCH * (now - start))
        self._next_search = math.inf if self._known == "captures" else now + rest
        return self._known


class Logdir(NamedTuple):
    prefix: str  # It goes before the names of this logdir's captures.
    path: str


def logdirs(logdir: str | None, logdir_spec: str | None) -> list[Logdir]:
    """The folders that `--logdir` or `--logdir_spec` names, read as TensorBoard reads them."""
    if logdir:
        return [Logdir("", logdir)]
    found = []
    for part in filter(None, (logdir_spec or "").split(",")):
        named = not is_url(part) and not os.path.splitdrive(part)[0] and re.match("[^/].*:", part)
        name, _, path = part.partition(":") if named else (part, "", part)
        found.append(Logdir(f"{name.rstrip('/')}/", path))
    return found


def _search_folder(capture: CaptureFiles) -> str | None:
    """The folder that `Search.save` was given, if this is one of the plans that it saved."""
    match = has_a_plans_name(capture.files[0]) and _CANDIDATE.fullmatch(capture.folder)
    return match[1] if match and capture.run != "." else None


class CaptureIndex:
    def __init__(self, folders: Sequence[Logdir]) -> None:
        self._folders = folders
        self._lookouts = [Lookout(folder.path) for folder in folders]
        self._captures: dict[str, CaptureFiles] = {}
        self._stamps: dict[CaptureFiles, str] = {}
        self._opened: Memo[Capture] = Memo(_PROFILES_BYTES, capture_bytes)
        self._cache = CaptureCache()
        self._progress: dict[str, tuple[int, int]] = {}

    def is_worth_a_tab(self) -> bool:
        """Whether to show our tab. It also shows for an empty logdir, to say how to record."""
        found = [lookout.contents() for lookout in self._lookouts]
        return "captures" in found or "unknown" in found or "other" not in found

    def listing(self) -> Listing:
        """Looks at the logdirs afresh. A capture's id is what XProf calls it."""
        captures: dict[str, CaptureFiles] = {}
        outside_xprof, problems = [], []
        for prefix, path in self._folders:
            try:
                found = find_captures(path)
            except NnxprofError as error:
                problems.append(str(error))
                continue
            for capture in found:
                run = "" if capture.run == "." else f"{capture.run}/"
                # A folder's name need not be valid text, but what goes in a URL must.
                name = unique = f"{prefix}{run}{capture.name}".encode(errors="replace").decode()
                copy = 1
                while captures.setdefault(unique, capture) is not capture:
                    copy += 1
                    unique = f"{name} ({copy})"
                # XProf reads only --logdir, and only the folders that JAX itself makes.
                if prefix or not _XPROF_LAYOUT.search(capture.files[0]):
                    outside_xprof.append(unique)
        self._captures, self._stamps = captures, {}
        plans = [name for name, x in captures.items() if has_a_plans_name(x.files[0])]
        searches = [name for name in plans if _search_folder(captures[name])]
        return Listing(list(captures), plans, searches, outside_xprof, problems)

    def search(self, name: str) -> dict[str, Outcome]:
        """Return the candidates of this plan's search, by name. Each run gives its newest plan."""
        chosen = self._files(name)
        folder, newest = _search_folder(chosen), dict[str, str]()
        for other, files in self._captures.items():
            if folder and _search_folder(files) == folder:
                newest.setdefault(files.run, other)
        outcomes = {}
        for other in (newest | {chosen.run: name}).values():
            try:
                outcomes[other] = Outcome({}, self.open(other).everything, None)
            except NnxprofError as error:
                outcomes[other] = Outcome({}, None, str(error))
        return outcomes

    def _files(self, name: str) -> CaptureFiles:
        if name not in self._captures:
            self.listing()
        if name not in self._captures:
            raise NnxprofError(f"There is no capture {name!r} in this logdir. Choose another.")
        return self._captures[name]

    def open(self, name: str) -> Capture:
        capture = self._files(name)
        # In a bucket, a stamp costs a request for each host, so it is kept until the next listing.
        stamp = self._stamps.get(capture) or self._stamps.setdefault(capture, str(capture.stamps()))
        return self._opened.get(stamp, lambda: self._load(name, capture))

    def progress(self, name: str) -> tuple[int, int]:
        """Return the bytes read so far and the total bytes, while a capture is being read."""
        return self._progress.get(name, (0, 0))

    def _load(self, name: str, capture: CaptureFiles) -> Capture:
        def report(done: int, total: int) -> None:
            self._progress[name] = (done, total)

        try:
            return open_capture(capture, cache=self._cache, progress=report)
        finally:
            self._progress.pop(name, None)
