"""Stops a script where it stands, and ends the process without it. This file imports no JAX.

An exception, even `SystemExit`, would run the script's `finally` blocks and exit hooks, and those
may save its untrained weights over a checkpoint. So may a thread, a signal handler or a child
process, at any time while the step is being compiled.
"""

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import sys
import tempfile
import threading
from types import FrameType
from typing import Any, NoReturn

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# A thread goes on to the end of a call into these, since they hold locks that planning needs.
_HOLD_LOCKS = ("importlib", "jax", "jaxlib", "logging", "nnxprof")


class Halt:
    """Make it on the main thread, before the script starts."""

    def __init__(self) -> None:
        self._root = psutil.Process()
        self._first = threading.Lock()
        self._planner: int | None = None
        self._scratch: str | None = None
        self._streams = sys.stdout, sys.stderr
        # A process that leaves its parent, as a daemon does, then stays among our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        threading.setprofile(self._park)
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(signal.SIGRTMAX, self._on_main_thread)

    def stop_the_script(self) -> None:
        """After this, only the calling thread runs, and those that it starts."""
        self._first.acquire()  # Of two threads that reach a step, the second stays here.
        self._planner = threading.get_ident()
        threading.setprofile(None)
        sys.setprofile(None)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGRTMAX)
        gc.freeze()  # Or collecting the script's garbage would run its finalisers.
        self._kill_the_others()
        sys.stdout, sys.stderr = self._streams
        tempfile.tempdir = self._scratch = tempfile.mkdtemp(prefix="nnxprof-")

    def exit(self, status: int) -> NoReturn:
        self._kill_the_others()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        for stream in self._streams:
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                stream.flush()
        os._exit(status)

    def _park(self, frame: FrameType, event: str, argument: Any) -> None:
        """Python calls this at every call and return in the script's threads."""
        if self._planner is not None and not _holds_our_locks(frame):
            threading.Event().wait()

    def _on_main_thread(self, number: int, frame: FrameType | None) -> None:
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
            signal.setitimer(timer, 0)
        for each in signal.valid_signals():
            if callable(signal.getsignal(each)):
                signal.signal(each, signal.SIG_DFL)
        signal.signal(signal.SIGINT, self._on_interrupt)
        if self._planner != threading.get_ident():
            sys.setprofile(self._park)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        self._planner = threading.get_ident()
        self.exit(128 + number)

    def _kill_the_others(self) -> None:
        """Parents come first, so that none sees its child die and acts on that."""
        killed = {psutil.Process()}
        with contextlib.suppress(psutil.NoSuchProcess):  # The step may be in a forked child.
            while others := [x for x in self._processes() if x not in killed]:
                killed.update(others)
                for process in others:
                    with contextlib.suppress(psutil.Error):
                        # Python's tracker frees the others' shared memory once they are gone.
                        if "resource_tracker import main" not in " ".join(process.cmdline()):
                            process.kill()

    def _processes(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]


def _holds_our_locks(frame: FrameType | None) -> bool:
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _HOLD_LOCKS or package not in sys.stdlib_module_names:
            return package in _HOLD_LOCKS
        frame = frame.f_back
    return False
