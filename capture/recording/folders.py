"""Writing files so that a failure costs nothing already saved. This file imports no JAX."""

import contextlib
import itertools
import os
import sys
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from nnxprof.processing.errors import NnxprofError
from nnxprof.processing.storage import is_url, normalise, open_file, reporting


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # Standard error may be on the full disk too.
        print(f"nnxprof: {message}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Folder:
    """A logdir or a capture's folder, on any file system."""

    files: Any
    path: str

    @classmethod
    def at(cls, location: str) -> "Folder":
        if not is_url(location):  # fsspec would take a "::" in a local name for its own syntax.
            return cls(LocalFileSystem(), normalise(location))
        return cls(*fsspec.core.url_to_fs(location))

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.files, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path if self._is_local else str(self.files.unstrip_protocol(self.path))

    @property
    def _is_local(self) -> bool:
        return isinstance(self.files, LocalFileSystem)

    def write(self, name: str, parts: Iterable[bytes]) -> None:
        """Afterwards the file is whole, or as it was before, even if the process is killed."""
        target = (self / name).path
        if not self._is_local:  # An object appears only when its upload is complete.
            self.files.makedirs(self.path, exist_ok=True)
            self.files.pipe_file(target, b"".join(parts))
            return
        os.makedirs(self.path, exist_ok=True)
        partial = (self / f".{uuid.uuid4().hex}.partial").path
        try:
            with open(partial, "wb") as file:
                file.writelines(parts)
            os.replace(partial, target)
        finally:
            with contextlib.suppress(OSError):
                os.remove(partial)


def writable_logdir(location: str) -> Folder:
    """The logdir, once a file has been written where its captures go."""
    try:
        logdir = Folder.at(location)
        captures, probe = logdir / "plugins/profile", f".{uuid.uuid4().hex}.probe"
        captures.write(probe, [b"nnxprof"])
    except Exception as error:  # Each file system has its own kinds.
        raise NnxprofError(
            f"Cannot write a trace to {location}: {str(error).rstrip('.')}. "
            "Fix that, or give another logdir."
        ) from error
    with contextlib.suppress(Exception):  # A bucket may allow writing but not deleting.
        captures.files.rm_file((captures / probe).path)
    return logdir


def unused_name(captures: Folder) -> str:
    """For a capture that starts now."""
    stamp = time.strftime("%Y_%m_%d_%H_%M_%S")
    names = (stamp if n == 1 else f"{stamp}_{n}" for n in itertools.count(1))
    return next(x for x in names if not captures.files.exists((captures / x).path))


def copy_capture(files: Iterable[str], location: str) -> str:
    """Returns the new capture's folder."""
    captures = writable_logdir(location) / "plugins/profile"
    folder = captures / unused_name(captures)
    for file in files:
        with reporting(file), open_file(file) as stream:
            data = stream.read()
        try:
            folder.write(os.path.basename(file), [data])
        except Exception as error:  # Each file system has its own kinds.
            raise NnxprofError(
                f"Cannot write to {folder}: {error}. Give another logdir."
            ) from error
    return str(folder)
