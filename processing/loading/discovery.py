"""Finds captures. A capture is a folder with one xplane file for each host."""

import atexit
import os
import posixpath
import re
import shutil
import stat
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import datetime
from pathlib import PurePath
from typing import Literal

from nnxprof.processing.base import storage
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.tables import Frozen

_SUFFIXES = (".xplane.pb", ".xplane.pb.gz")
_RENAMED_SUFFIXES = (".pb", ".pb.gz", ".xplane", ".xplane.gz")
_TIMESTAMP = re.compile(r"(\d{4})_(\d\d)_(\d\d)_(\d\d)_(\d\d)_(\d\d)(?:_(\d{3})_)?")
_HOW_TO_RECORD = 'Record one with `with nnxprof.trace("logs"):`, or try `nnxprof demo`.'


class CaptureFiles(Frozen, frozen=True):
    run: str  # The path from the logdir to the folder that holds `plugins/profile`, or ".".
    name: str  # Its own folder's name: by default, when it was recorded.
    files: tuple[str, ...]  # Absolute paths or URLs, in the order of their hosts' names.

    @property
    def folder(self) -> str:
        return os.path.dirname(self.files[0])

    def stamps(self) -> dict[str, str | None]:
        """For each file, text that changes whenever it does. None if it cannot be reached."""
        stamps: dict[str, str | None] = dict.fromkeys(self.files)
        for file in self.files:
            with suppress(NnxprofError):  # Reading it will say why.
                stamps[file] = storage.stamp(file)
        return stamps


def find_captures(logdir: str | os.PathLike[str]) -> list[CaptureFiles]:
    """Every capture at any depth below `logdir`, newest first."""
    root = storage.normalise(logdir)
    captures = [
        _capture(root, folder, xplanes)
        for folder, names in _walk(root)
        if (xplanes := _xplanes(names))
    ]
    return sorted(captures, key=lambda c: (_recorded_at(c), c.name, c.run), reverse=True)


def contents(logdir: str | os.PathLike[str]) -> Literal["captures", "other", "nothing"]:
    """Say what `logdir` holds. A logdir that does not exist yet holds nothing."""
    root, has_files = storage.normalise(logdir), False
    if storage.is_url(root) and any(_xplanes(x) for _, x in _walk(f"{root}/plugins/profile")):
        return "captures"  # This avoids listing the checkpoints beside them.
    for _, names in _walk(root):
        if _xplanes(names):
            return "captures"
        has_files |= bool(names)
    return "other" if has_files else "nothing"


def resolve(path: str | os.PathLike[str]) -> list[CaptureFiles]:
    """The captures that a user means by `path`, newest first. There is at least one."""
    given, root = os.fspath(path), storage.normalise(path)
    is_folder = _is_folder(root)
    if is_folder is None:
        raise NnxprofError(
            f"{given} does not exist. Give the logdir that you passed to nnxprof.trace, a "
            "capture's folder or an .xplane.pb file."
        )
    if not is_folder:
        return [CaptureFiles(".", os.path.basename(os.path.dirname(root)), (root,))]
    if captures := find_captures(root):
        return captures
    listing = list(_walk(root))
    for folder, names in listing:
        renamed = [name for name in names if name.endswith(_RENAMED_SUFFIXES)]
        if renamed and (folder == root or "/plugins/profile/" in folder.replace(os.sep, "/")):
            return [_capture(root, folder, renamed)]
    if any(name.endswith("trace.json.gz") for _, names in listing for name in names):
        raise NnxprofError(
            f"{given} has only a trace.json.gz, which holds no programs and so no module names. "
            "Copy the .xplane.pb that JAX wrote beside it."
        )
    if not storage.is_url(root) and not os.access(root, os.R_OK | os.X_OK):
        raise NnxprofError(f"You may not read {given}. Check the folder's permissions.")
    raise NnxprofError(f"No capture in {given}: it holds no .xplane.pb file. {_HOW_TO_RECORD}")


def host_name(file: str) -> str:
    return re.sub(r"(\.xplane)?(\.pb)?(\.gz)?$", "", os.path.basename(file), count=1)


def _xplanes(names: list[str]) -> list[str]:
    # Skip the "._" files that macOS leaves on other file systems, and gzipped copies of a file.
    found = {name for name in names if name.endswith(_SUFFIXES) and not name.startswith("._")}
    return [name for name in found if not (name.endswith(".gz") and name[:-3] in found)]


def _capture(root: str, folder: str, names: list[str]) -> CaptureFiles:
    parts = folder[len(root) :].strip("/" + os.sep).split(os.sep if os.sep in folder else "/")
    run = parts[:-3] if parts[-3:-1] == ["plugins", "profile"] else parts[:-1]
    if len(names) > 1:
        names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))
    files = tuple([f"{folder}/{name}" for name in names])
    return CaptureFiles("/".join(run) or ".", parts[-1] or os.path.basename(folder), files)


def _recorded_at(capture: CaptureFiles) -> float:
    """Return the time in the folder's name, or else the file's time, which copying may reset."""
    file = capture.files[0]
    try:
        if match := _TIMESTAMP.match(capture.name):
            text = "{}-{}-{}T{}:{}:{}.{}".format(*match.groups("000"))
            return datetime.fromisoformat(text).timestamp()
        if not storage.is_url(file):
            return os.stat(file).st_mtime
        system, inner = storage.filesystem(file)
        return float(system.modified(inner).timestamp())
    except Exception:  # Each cloud has errors of its own, and opening the capture will report it.
        return 0.0


def _is_folder(path: str) -> bool | None:
    """Whether `path` is a folder, or None if it does not exist."""
    with storage.reporting(path), suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if storage.is_url(path):
            system, inner = storage.filesystem(path)
            return bool(system.info(inner)["type"] == "directory")
        os.stat(path)
        return os.path.isdir(path)
    return None


def _walk(root: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files' names."""
    return _walk_bucket(root) if storage.is_url(root) else _walk_disk(root)


def _walk_bucket(root: str) -> Iterator[tuple[str, list[str]]]:
    folders = defaultdict(list)
    with storage.reporting(root):
        system, inner = storage.filesystem(root)
        for file in system.find(inner):  # One request for the whole tree.
            folder, name = posixpath.split(file[len(inner.rstrip("/")) :])
            folders[root + folder.rstrip("/")].append(name)
    yield from folders.items()


def _walk_disk(root: str) -> Iterator[tuple[str, list[str]]]:
    """Follows links, but not into the tree itself, its parents or a place already walked."""
    roots, walked, above_walked = [root], set[str](), set[str]()
    for top in roots:
        real = os.path.realpath(top)
        lineage = [real, *map(str, PurePath(real).parents)]
        if real in above_walked or not walked.isdisjoint(lineage):
            continue
        walked.add(real)
        above_walked.update(lineage)
        folders = [top]
        while folders:
            folder, names = folders.pop(), []
            with suppress(OSError, ValueError), os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif entry.is_symlink() and os.path.isdir(entry.path):
                        roots.append(entry.path)
                    else:
                        names.append(entry.name)
            yield folder, names


def is_pipe(path: str) -> bool:
    try:
        return path == "-" or stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
    except (OSError, ValueError):
        return False


def keep_pipe(pipe: str) -> str:
    """Copy a pipe to a file that lasts as long as this process, as details are read again later."""
    folder = tempfile.mkdtemp(prefix="nnxprof-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    file = os.path.join(folder, "piped.xplane.pb")
    with (
        storage.reporting(pipe),
        nullcontext(sys.stdin.buffer)
        if pipe in ("-", "/dev/stdin")
        else open(pipe, "rb") as source,
        open(file, "wb") as copy,
    ):
        while copy.tell() <= storage.LARGEST_BYTES and copy.write(source.read(1 << 20)):
            pass
        if not copy.tell():
            raise NnxprofError(f"Nothing came through {pipe}. Check the command that writes to it.")
    return file
