"""Saving a capture on SIGTERM, with which Slurm and Kubernetes end a job. This imports no JAX."""

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from nnxprof.capture.internals.hooks import Hook, installed

_RETRY_S = 0.05


class _Guard:
    """Stands before the program's handler, which `signal.signal` and `getsignal` still show."""

    def __init__(self, save: Callable[[], bool]) -> None:
        self._save = save
        self._set, self._get = _signal.signal, _signal.getsignal
        self._theirs: Any = self._get(signal.SIGTERM)
        self._is_on = False

    def hooks(self) -> list[Hook]:
        def set_handler(number: int, handler: Any) -> Any:
            previous = self._set(number, handler)  # It checks the handler and the thread.
            if number != signal.SIGTERM or not self._is_on:
                return previous
            previous, self._theirs = self._shown(previous), handler
            self.start()
            return previous

        return [
            (_signal, "signal", lambda _: set_handler),
            (_signal, "getsignal", lambda _: lambda number: self._shown(self._get(number))),
        ]

    def _shown(self, handler: Any) -> Any:
        return self._theirs if handler == self._handle else handler

    def start(self) -> None:
        self._is_on = True
        # None is a handler that is not Python's, which could not be called from ours.
        if self._theirs not in (None, signal.SIG_IGN):
            self._set(signal.SIGTERM, self._handle)

    def stop(self) -> None:
        self._is_on = False
        if self._get(signal.SIGTERM) == self._handle:
            self._set(signal.SIGTERM, self._theirs)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._save():
            threading.Timer(_RETRY_S, os.kill, (os.getpid(), number)).start()
        elif callable(self._theirs):
            self._theirs(number, frame)
        else:
            self.stop()
            signal.raise_signal(number)


@contextlib.contextmanager
def saving_on_termination(save: Callable[[], bool]) -> Iterator[None]:
    """Runs `save` until it returns True, and then what the signal would have done without us."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    guard = _Guard(save)
    if hasattr(os, "register_at_fork"):  # A data loader's workers must end at once.
        os.register_at_fork(after_in_child=guard.stop)
    with installed(guard.hooks()):
        guard.start()
        try:
            yield
        finally:
            guard.stop()
