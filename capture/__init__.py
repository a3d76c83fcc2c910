"""Recording: module scopes, the profiler session, inspection and the memory profiler."""

import contextlib
import os
import sys
from types import FrameType

# Frames of files in here are ours, and never the source line of a module or an op.
FOLDER = os.path.dirname(__file__) + os.sep


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # Standard error may be on the full disk too.
        print(f"nnxprof: {message}", file=sys.stderr, flush=True)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def first_line(error: Exception) -> str:
    """The first line of an error's message, without its full stop."""
    return str(error).strip().partition("\n")[0].rstrip(".")
