"""The traces that a script takes for itself. They have names already, and get our record too."""

import contextlib
import posixpath
import secrets
from collections.abc import Iterator
from typing import Any

import jax

from nnxprof.capture import say
from nnxprof.capture.naming.registry import ModuleRegistry
from nnxprof.capture.recording.folders import Folder
from nnxprof.capture.recording.layout import is_this_hosts
from nnxprof.capture.recording.session import record_of
from nnxprof.processing.format import record


class OwnTraces:
    def __init__(self) -> None:
        self._logdirs: dict[str, set[str]] = {}  # With the files that each held before.
        self._last: Folder | None = None
        self._token = f"nnxprof {secrets.token_hex(8)}"

    def expect(self, logdir: Any) -> None:
        if logdir is not None and str(logdir) not in self._logdirs:
            with contextlib.suppress(Exception):  # JAX will say what is wrong with it.
                self._logdirs[str(logdir)] = set(_files(Folder.at(str(logdir))))

    def sign(self) -> None:
        """Tells the trace that has just started from that of another job in the same logdir."""
        with jax.profiler.TraceAnnotation(self._token):
            pass

    def complete(self, registry: ModuleRegistry) -> Folder | None:
        """Returns the last one's folder."""
        for location, before in self._logdirs.items():
            try:
                logdir = Folder.at(location)
                for file in sorted(set(_files(logdir)) - before):
                    before.add(file)
                    xplane = logdir.files.cat_file(file)
                    if self._token.encode() not in xplane:
                        continue
                    self._last = folder = Folder(logdir.files, posixpath.dirname(file))
                    if record.RECORD_PLANE.encode() not in xplane:
                        extra = record.encode(record_of(xplane, registry))
                        folder.write(posixpath.basename(file), [xplane, extra])
                    say(f"the script's own trace, in {folder}, has module names")
            except Exception as error:  # Each file system has its own kinds.
                say(f"The script's trace in {location} lacks parameters and shapes: {error}")
        return self._last


def _files(logdir: Folder) -> Iterator[str]:
    logdir.files.invalidate_cache()
    return filter(is_this_hosts, logdir.files.find((logdir / "plugins/profile").path))
