"""Writing files so that a failure costs nothing already saved. This file imports no JAX."""

import contextlib
import itertools
import os
import re
import secrets
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.storage import is_url, normalise
from nnxprof.processing.trace.xprof_rows import module_rows
from nnxprof.processing.xplane.space import whole_xplane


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
            data = b"".join(parts)
            self._in_made_folder(lambda: self.files.pipe_file(target, data))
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

    def create(self, name: str) -> bool:
        """Makes an empty file, unless it exists. Of several processes, only one gets True."""
        file = (self / name).path
        try:
            if self._is_local:
                self._in_made_folder(lambda: Path(file).touch(exist_ok=False))
            else:
                self._in_made_folder(lambda: self.files.pipe_file(file, b"", mode="create"))
        except FileExistsError:
            return False
        return True

    def remove(self, name: str) -> None:
        with contextlib.suppress(Exception):  # A bucket may allow writing but not deleting.
            self.files.rm_file((self / name).path)

    def _in_made_folder(self, write: Callable[[], object]) -> None:
        """Writes, and makes the folder only if needed: `makedirs` would make a mistyped bucket."""
        try:
            write()
        except FileNotFoundError:
            top = re.match(r"/*[^/]*", self.path)
            if not self._is_local and top and not self.files.exists(top[0]):
                raise FileNotFoundError(f"{top[0]} does not exist") from None
            self.files.makedirs(self.path, exist_ok=True)
            write()


class ScratchFolder:
    """A temporary folder that lasts as long as this object. A forked child leaves it alone."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="nnxprof-")
        weakref.finalize(self, _remove_own, self.path, os.getpid())


def _remove_own(folder: str, process: int) -> None:
    if process == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)


def writable_logdir(location: str) -> Folder:
    """Returns the logdir, after writing a test file where its captures will go."""
    try:
        logdir = Folder.at(location)
        captures, probe = logdir / "plugins/profile", f".{uuid.uuid4().hex}.probe"
        captures.write(probe, [b"nnxprof"])
    except Exception as error:  # Each file system has its own kinds.
        raise NnxprofError(
            f"Cannot write a trace to {location}: {str(error).rstrip('.')}. "
            "Fix that, or give another logdir."
        ) from error
    captures.remove(probe)
    return logdir


def new_name() -> str:
    """A name for a capture that starts now: the time, to the millisecond, and a random part.

    So no other job can choose it, on any file system. Nor can JAX, which names its captures by
    the second and writes over whatever it finds.
    """
    time.sleep(0.001)  # So that of two captures that are saved in a row, the second is the newer.
    return f"{datetime.now():%Y_%m_%d_%H_%M_%S_%f}"[:-3] + f"_{secrets.token_hex(4)}"


@contextlib.contextmanager
def reserved(captures: Folder, name: str, file: str) -> Iterator[Folder]:
    """The first of the folders `name`, `name_2`, ... in which nobody else writes or has `file`."""
    marker = f".{file}.reserved"
    for number in itertools.count(1):
        folder = captures / (name if number == 1 else f"{name}_{number}")
        if folder.create(marker):
            try:
                folder.files.invalidate_cache()
                if not folder.files.exists((folder / file).path):
                    yield folder
                    return
            finally:
                folder.remove(marker)


def copy_capture(files: Iterable[str], location: str) -> str:
    """Copies files to a new capture in XProf's form, with module rows, and returns its folder."""
    captures = writable_logdir(location) / "plugins/profile"
    folder = captures / new_name()
    for file in files:
        data, name = whole_xplane(file), os.path.basename(file).removesuffix(".gz")
        parts = [data, module_rows(data)]
        try:
            folder.write(name, parts)
        except Exception as error:  # Each file system has its own kinds.
            raise NnxprofError(
                f"Cannot write to {folder}: {error}. Give another logdir."
            ) from error
    return str(folder)
