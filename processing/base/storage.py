"""Files on this machine or, through fsspec, in a bucket."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nnxprof.processing.base.errors import NnxprofError

LARGEST_BYTES = 4 << 30  # Protobuf, and so JAX, cannot write a message above 2 GiB.


def is_url(path: str) -> bool:
    return "://" in path and bool(re.match(r"[\w+.-]{2,}(::[\w+.-]+)*://", path))


def normalise(path: str | os.PathLike[str]) -> str:
    """Return a URL or an absolute path. Glob characters are taken literally."""
    text = os.fspath(path)
    if is_url(text) and not text.startswith("file://"):
        return text.rstrip("/") if text.count("/") > 2 else text
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path inside it."""
    from fsspec.core import url_to_fs  # It is slow to import, and local files do not need it.

    try:
        system, path = url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise NnxprofError(f"Cannot open {url}: {error}. Check the address.") from error
    system.invalidate_cache()  # A listing kept from earlier would hide new captures.
    return system, path


def size(path: str) -> int:
    with reporting(path):
        if not is_url(path):
            return os.path.getsize(path)
        system, inner = filesystem(path)
        return int(system.size(inner))


def stamp(path: str) -> str:
    """Text that changes whenever the file does."""
    with reporting(path):
        if is_url(path):
            system, inner = filesystem(path)
            return str(system.ukey(inner))
        status = os.stat(path)
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def read(path: str) -> bytes:
    with reporting(path):
        if not is_url(path):
            with open(path, "rb") as file:
                return file.read(size(path))
        system, inner = filesystem(path)
        with system.open(inner, "rb") as file:
            return bytes(file.read(LARGEST_BYTES))


@contextmanager
def reporting(path: str) -> Iterator[None]:
    """Turns a failure to reach `path` into our own error."""
    try:
        yield
    except NnxprofError:
        raise
    # Each cloud's library has error types of its own.
    except Exception if is_url(path) else OSError as error:  # noqa: B030
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise NnxprofError(
            f"Cannot read {path} ({reason}). Check the path and your access to it."
        ) from error
