"""A trace from a pipe is kept in a temporary file, since its details are read again later."""

import atexit
import os
import shutil
import stat
import sys
import tempfile
from contextlib import nullcontext

from nnxprof.processing import storage
from nnxprof.processing.errors import NnxprofError


def is_pipe(path: str) -> bool:
    try:
        return path == "-" or stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
    except (OSError, ValueError):
        return False


def keep(pipe: str) -> str:
    """Returns the file, which lasts as long as this process."""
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
