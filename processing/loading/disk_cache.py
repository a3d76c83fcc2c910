"""Keeps profiles in the user's cache folder. Any failure here only costs the time saved.

An entry holds no pickle, so reading the cache runs no code.
"""

import json
import os
import tempfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

import msgspec
import numpy as np
import platformdirs

from nnxprof import processing
from nnxprof.processing.base.tables import is_constant
from nnxprof.processing.base.version import VERSION
from nnxprof.processing.hardware.chips import Peaks
from nnxprof.processing.profile.model import Profile

LARGEST_BYTES = 1 << 30

_SUFFIX = ".profile.npz"
_TABLES = ("shares", "op_times", "module_times", "runs", "host_spans")


def folder() -> Path:
    return Path(os.environ.get("NNXPROF_CACHE_DIR") or platformdirs.user_cache_dir("nnxprof"))


def key(stamps: Mapping[str, str | None], peaks: Peaks) -> str | None:
    """The key of the files with these stamps. None if one has no stamp."""
    with suppress(OSError):
        # Installs from Git share a version number, so the code itself is part of the key.
        sources = Path(processing.__file__).parent.rglob("*.py")
        code = sorted((status.st_size, status.st_mtime_ns) for status in map(os.stat, sources))
        if None not in stamps.values():
            return ascii((VERSION, zlib.crc32(repr(code).encode()), stamps, peaks))
    return None


def _path(key: str) -> Path:
    """Return an entry's file. It holds the whole key, so a clash of names only evicts an entry."""
    return folder() / f"{zlib.crc32(key.encode()):08x}{_SUFFIX}"


def fetch(key: str) -> Profile | None:
    path = _path(key)
    # The zip format's checksums turn damage into errors, which are of many types.
    with suppress(Exception), open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
        head = json.loads(arrays["head"].tobytes())
        if head.pop("key") == key:
            profile = _profile(head, arrays)
            with suppress(OSError):
                path.touch()  # The least recently used entries are evicted first.
            return profile
    return None


def store(key: str, profile: Profile) -> None:
    head: dict[str, Any] = {"key": key}
    arrays: dict[str, Any] = {}
    for field in fields(profile):
        value = getattr(profile, field.name)
        if field.name in _TABLES:
            head[field.name] = len(value)
            for name, column in value.columns().items():
                arrays[f"{field.name}.{name}"] = column[:1] if is_constant(column) else column
        else:
            head[field.name] = value
    arrays["head"] = np.frombuffer(json.dumps(head, default=msgspec.to_builtins).encode(), np.uint8)
    with suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        handle, draft = tempfile.mkstemp(f"{_SUFFIX}.part", dir=folder())
        try:
            with os.fdopen(handle, "wb") as file:
                np.savez(file, **arrays)
            os.replace(draft, _path(key))
        finally:
            Path(draft).unlink(missing_ok=True)
        _trim()


def _trim() -> None:
    entries = [(path.stat(), path) for path in folder().glob(f"*{_SUFFIX}*")]
    room = LARGEST_BYTES
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if status.st_size > room:
            path.unlink(missing_ok=True)
        else:
            room -= status.st_size


def _profile(head: dict[str, Any], arrays: Any) -> Profile:
    for name, kind in get_type_hints(Profile).items():
        if name in _TABLES:
            columns = (arrays[f"{name}.{column}"] for column in kind.__struct_fields__)
            head[name] = kind(*(np.broadcast_to(column, head[name]) for column in columns))
        else:
            head[name] = msgspec.convert(head[name], kind)
    return Profile(**head)
