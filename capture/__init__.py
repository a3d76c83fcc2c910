"""Recording: module scopes, the profiler session, inspection and the memory profiler."""

import contextlib
import os
import sys

# Frames of files in here are ours, and never the source line of a module or an op.
FOLDER = os.path.dirname(__file__) + os.sep


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # Standard error may be on the full disk too.
        print(f"nnxprof: {message}", file=sys.stderr, flush=True)
