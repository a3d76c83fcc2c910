"""Stops a script where it stands, and ends the process without it. This file imports no JAX.

An exception, even `SystemExit`, would run the script's `finally` blocks and exit hooks, and those
may save its untrained weights over a checkpoint. So may a thread, a signal handler or a child
process, at any time while the step is being compiled.
"""

import contextlib
import ctypes
import functools
import gc
import io
import itertools
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any, NoReturn

import psutil

from nnxprof.capture import package_of, say
from nnxprof.capture.internals.hooks import Patches
from nnxprof.processing.attribution.frames import users_line
from nnxprof.processing.program.model import Frame

_PR_SET_CHILD_SUBREAPER = 36
# A thread may finish a call into these packages, since they hold locks that planning needs.
_HOLD_LOCKS = ("importlib", "jax", "jaxlib", "logging", "nnxprof")
_FUNCTIONS_WITH_LOCKS = ("Thread.start", "Thread._delete", "ThreadPoolExecutor.submit")
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_PATIENCE_S = 30
_NOT_THE_SCRIPTS = {"nnxprof", *sys.stdlib_module_names}
_set_handler = signal.signal


class Halt:
    """Stops a script and ends its process. Make it on the main thread, before the script starts."""

    def __init__(self) -> None:
        self._root = psutil.Process()
        self._spared = self._root.children(recursive=True)  # The shell's, as in `2> >(tee log)`.
        self._first = threading.Lock()
        self._planner: int | None = None
        self._scratch: str | None = None
        self._may_interrupt = False
        self._outputs = os.dup(1), os.dup(2)  # The script may redirect these, as to tee.
        self._free: set[threading.Thread] = set()
        self._their_handlers = {
            number: handler
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if (handler := signal.getsignal(number)) != signal.SIG_IGN
        }
        # A process that leaves its parent, as a daemon does, then stays among our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        threading.Thread(target=self._tell_of_waiting, name="nnxprof-set-up", daemon=True).start()
        threading.setprofile(self._park)
        _set_handler(signal.SIGRTMAX, self._on_main_thread)
        for number in self._their_handlers:
            _set_handler(number, self._on_ending)
        Patches().install(
            [(signal, "signal", lambda _: self._note), (threading.Thread, "start", self._freeing)]
        )
        # Python forgets a signal that reaches a child before the child has its own handler.
        mask = functools.partial(signal.pthread_sigmask, mask=[signal.SIGTERM])
        os.register_at_fork(after_in_child=self._give_termination_back)
        os.register_at_fork(
            before=lambda: mask(signal.SIG_BLOCK),
            after_in_parent=lambda: mask(signal.SIG_UNBLOCK),
            after_in_child=lambda: mask(signal.SIG_UNBLOCK),
        )

    def _tell_of_waiting(self) -> None:
        """Says where a slow script is, as it may be evaluating its model on the CPU."""
        for turn in itertools.count(1):
            time.sleep(_PATIENCE_S)
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            if self._planner is not None or frame is None:
                return
            theirs = (x for x in walk_stack(frame) if package_of(x[0]) not in _NOT_THE_SCRIPTS)
            stack = tuple(Frame(x.f_code.co_filename, line) for x, line in theirs)
            place = users_line(stack) if stack else "its set-up"
            say(
                f"after {turn * _PATIENCE_S} s the script has not reached its step, and is running "
                f"{place} on the CPU. If that evaluates the model, turn it off or skip it."
            )

    def stop_the_script(self) -> None:
        """After this, only the calling thread and the threads that it starts will run."""
        self._first.acquire()  # Of two threads that reach a step, the second stays here.
        self._planner = threading.get_ident()
        sys.setprofile(None)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGRTMAX)
        self._wind_up()
        tempfile.tempdir = self._scratch = tempfile.mkdtemp(prefix="nnxprof-")

    def let_one_interrupt_through(self) -> None:
        """The next Ctrl-C raises `KeyboardInterrupt` in the plan, if that is on the main thread."""
        self._may_interrupt = threading.current_thread() is threading.main_thread()

    def exit(self, status: int) -> NoReturn:
        self._kill_the_others()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                stream.flush()
        os._exit(status)

    def _wind_up(self) -> None:
        """Flushes the script's files, kills its processes and takes back the terminal."""
        _flush_files()
        gc.freeze()  # Or collecting the script's garbage would run its finalisers.
        logging.disable()  # Logging handlers are the script's code too.
        self._kill_the_others()
        self._their_streams = sys.stdout, sys.stderr  # Dropping one would close its descriptor.
        sys.stdout, sys.stderr = (
            open(os.dup2(saved, number), "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
            for number, saved in enumerate(self._outputs, start=1)
        )
        # Orbax may have deleted the old checkpoint already, and only this save replaces it.
        if self._is_saving():
            say("waiting for a checkpoint that the script has begun to save")
        while self._is_saving():
            time.sleep(0.05)

    def _is_saving(self) -> bool:
        frames = sys._current_frames()
        awaited = [x.ident for x in list(self._free) if x.is_alive() and not x.daemon]
        return any(_in_orbax(frames[x]) for x in awaited if x in frames)

    def _freeing(self, start: Callable[[threading.Thread], None]) -> Callable[..., None]:
        """Replaces `Thread.start`, so that the plan's and Orbax's threads are never blocked."""

        def start_thread(thread: threading.Thread) -> None:
            run, is_ours = thread.run, threading.get_ident() == self._planner

            def run_freely() -> None:
                sys.setprofile(None)
                run()

            if is_ours or threading.current_thread() in self._free or _in_orbax(sys._getframe()):
                self._free.add(thread)
                vars(thread)["run"] = run_freely
            start(thread)

        return start_thread

    def _park(self, frame: FrameType, event: str, argument: Any) -> None:
        """Blocks a script's thread once planning starts. It runs at each call and return."""
        is_running = frame.f_code.co_name != "_bootstrap_inner"  # It starts and ends each thread.
        if self._planner is not None and is_running and not _holds_our_locks(frame):
            threading.Event().wait()

    def _note(self, number: int, handler: Any) -> Any:
        """Replaces `signal.signal`, as the script's handler for SIGTERM may save its weights."""
        if number not in self._their_handlers:
            return _set_handler(number, handler)
        previous, self._their_handlers[number] = self._their_handlers[number], handler  # type: ignore[index]
        return previous

    def _give_termination_back(self) -> None:
        """Restores the SIGTERM handler in a forked worker, so that the signal ends only it."""
        if (handler := self._their_handlers.pop(signal.SIGTERM, None)) is not None:
            _set_handler(signal.SIGTERM, handler)

    def _on_main_thread(self, number: int, frame: FrameType | None) -> None:
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
            signal.setitimer(timer, 0)
        for each in signal.valid_signals() - self._their_handlers.keys():
            if callable(signal.getsignal(each)):
                _set_handler(each, signal.SIG_DFL)
        if self._planner != threading.get_ident():
            sys.setprofile(self._park)

    def _on_ending(self, number: int, frame: FrameType | None) -> None:
        """Handles a signal to end. Only the first such signal waits for a checkpoint."""
        if number == signal.SIGINT and self._may_interrupt:
            self._may_interrupt = False
            raise KeyboardInterrupt
        is_first, self._planner = self._planner is None, threading.get_ident()
        try:
            if is_first:
                self._wind_up()
        finally:
            self.exit(128 + number)

    def _kill_the_others(self) -> None:
        """Kills parents first, so that no process sees its child die and acts on that."""
        killed = {psutil.Process(), *self._spared}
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


def _flush_files() -> None:
    """Flushes only plain files, as a pipe or a compressor may wait for a blocked thread."""
    for file in gc.get_objects():
        if type(file) in _FILES:
            with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
                raw = getattr(file, "buffer", file).raw
                if file is sys.__stdout__ or (type(raw) is io.FileIO and raw.seekable()):
                    file.flush()


def _in_orbax(innermost: FrameType) -> bool:
    return any(package_of(frame) == "orbax" for frame, _ in walk_stack(innermost))


def _holds_our_locks(innermost: FrameType) -> bool:
    for frame, _ in walk_stack(innermost):
        if package_of(frame) in _HOLD_LOCKS or frame.f_code.co_qualname in _FUNCTIONS_WITH_LOCKS:
            return True
        if package_of(frame) not in sys.stdlib_module_names:
            break
    return False
