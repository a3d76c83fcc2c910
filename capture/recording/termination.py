"""Saving a capture when a job is ended early: by a signal, as from Slurm, or by `os._exit`.

The job comes first. Its own handler, which may write a checkpoint, starts at once, and the trace
is saved afterwards. A job without one ends within `_DEADLINE_S`.

Python runs a handler on the main thread, and so never while that hangs in a step. A thread of ours
therefore hears of the signal too, through the wakeup file descriptor. This file imports no JAX.
Native code that never releases the GIL delays all this until it returns. A handler that native code
installs later replaces ours, and the trace is then saved when the script ends.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from nnxprof.capture.internals.hooks import Hook, contained, installed

_exit = os._exit  # The real one, whatever is hooked later.

_DEADLINE_S = 15
_MAIN_THREAD_S = 0.5  # The main thread may hold locks that saving needs, so it has the first try.
_CHECKPOINT_S = 10  # The job's time to write a checkpoint, before saving competes with it.

# Each signal ends a job that has no handler for it. With a handler, only SIGTERM means the end.
_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
# When a handler changes, one of these plus the signal's number goes into the wakeup pipe. So our
# thread knows which handler each signal met, even if the default is back before the thread wakes.
_NOW_DEFAULT, _NOW_HANDLED = 128, 192


class _Guard:
    """Intercepts the program's handlers and wakeup descriptor, which `signal` still reports."""

    def __init__(self, save: Callable[[], bool], ending: threading.Event) -> None:
        self._save, self._ending = save, ending
        self._set, self._get = _signal.signal, _signal.getsignal
        self._set_wakeup = signal.set_wakeup_fd
        numbers = [getattr(signal, name) for name in _SIGNALS]
        self._theirs: dict[int, Any] = {number: self._get(number) for number in numbers}
        self._their_wakeup = self._wakeup = -1
        self._is_in_their_handler = self._is_on = False
        self._pythons: int | None = None  # The C function that stands for any handler in Python.
        self._forking = threading.local()
        self.dying_of: int | None = None

    def hooks(self) -> list[Hook]:
        return [
            (_signal, "signal", lambda _: self._set_their_handler),
            (_signal, "getsignal", lambda _: lambda number: self._shown(number, self._get(number))),
            (signal, "set_wakeup_fd", lambda _: self._set_their_wakeup),
            (os, "_exit", lambda _: self._save_and_exit),
        ]

    def start(self) -> None:
        self._is_on = True
        reading, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        self._their_wakeup = self._set_wakeup(self._wakeup, warn_on_full_buffer=False)
        threading.Thread(target=self._listen, args=[reading], name="nnxprof", daemon=True).start()
        for number in self._theirs:
            self._take(number)
        os.register_at_fork(
            before=self._hold_signals,
            after_in_parent=self._let_signals_pass,
            after_in_child=self._leave_the_child,
        )

    def stop(self) -> None:
        if not self._is_on:
            return
        self._is_on = False
        for number, handler in self._theirs.items():
            # Native code, such as `faulthandler.register`, replaces a handler unseen by Python.
            if self._get(number) == self._handle and _native_handler(number) == self._pythons:
                self._set(number, handler)
        try:
            self._set_wakeup(self._their_wakeup)
        except (OSError, ValueError):  # The program has closed it.
            self._set_wakeup(-1)
        os.close(self._wakeup)

    def _hold_signals(self) -> None:
        """Blocks signals during a fork, or the child's would reach our pipe as the job's."""
        held = signal.valid_signals() if self._is_on else ()
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)

    def _let_signals_pass(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _leave_the_child(self) -> None:
        """Removes the guard in a forked child, as a data loader's workers must end at once."""
        try:
            self.stop()
        finally:
            self._let_signals_pass()

    def _take(self, number: int) -> None:
        theirs = self._theirs[number]
        state = _NOW_DEFAULT if theirs == signal.SIG_DFL else _NOW_HANDLED
        with contextlib.suppress(BlockingIOError):
            os.write(self._wakeup, bytes([state + number]))
        if theirs == signal.SIG_DFL or (callable(theirs) and number == signal.SIGTERM):
            self._set(number, self._handle)
            self._pythons = _native_handler(number)

    def _shown(self, number: int, handler: Any) -> Any:
        return self._theirs[number] if handler == self._handle else handler

    def _set_their_handler(self, number: int, handler: Any) -> Any:
        previous = self._set(number, handler)  # It checks the handler and the thread.
        if number in self._theirs and self._is_on:
            previous, self._theirs[number] = self._shown(number, previous), handler
            self._take(number)
        return previous

    def _set_their_wakeup(self, descriptor: int, /, **options: Any) -> int:
        previous = self._set_wakeup(descriptor, **options)  # It checks the descriptor.
        if self._is_on:
            previous, self._their_wakeup = self._their_wakeup, descriptor
            self._set_wakeup(self._wakeup, warn_on_full_buffer=False)
        return previous

    def _save_and_exit(self, status: int) -> None:
        if self._is_on:
            self._save_in_time(lambda: _exit(status))
        _exit(status)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._ending.set()
        if callable(theirs := self._theirs[number]):
            self._is_in_their_handler = True
            try:
                theirs(number, frame)
            finally:
                self._is_in_their_handler = False
        else:
            self.dying_of = number
            if self._save_in_time(lambda: _die(number)):
                _die(number)

    def _listen(self, descriptor: int) -> None:
        """Passes each signal's number on to the program's own descriptor, as asyncio needs."""
        ends_the_job: dict[int, bool] = {}
        with open(descriptor, "rb", buffering=0) as pipe:
            while byte := pipe.read(1):
                number = byte[0]
                if number >= _NOW_DEFAULT:
                    state = _NOW_HANDLED if number >= _NOW_HANDLED else _NOW_DEFAULT
                    ends_the_job[number - state] = state == _NOW_DEFAULT
                    continue
                with contextlib.suppress(OSError):
                    os.write(self._their_wakeup, byte)
                if ends_the_job.get(number):
                    self._ending.set()
                    threading.Thread(target=self._end_the_job, args=[number], daemon=True).start()
                elif number == signal.SIGTERM:
                    self._ending.set()
                    threading.Thread(target=self._save_later, daemon=True).start()

    def _end_the_job(self, number: int) -> None:
        time.sleep(_MAIN_THREAD_S)
        self._save_in_time(lambda: _die(number))
        _die(number)

    def _save_later(self) -> None:
        """Saves after a delay, for a job that runs on after SIGTERM until it is killed."""
        time.sleep(_CHECKPOINT_S)
        while self._is_in_their_handler:
            time.sleep(_CHECKPOINT_S)
        if self._is_on:
            self._save()

    def _save_in_time(self, end: Callable[[], None]) -> bool:
        """Saves, and calls `end` if that is too slow. False if an interrupted save will resume."""
        self._ending.set()
        timer = threading.Timer(_DEADLINE_S, end)
        timer.daemon = True
        timer.start()
        # This timer works even if the profiler hangs while it holds the interpreter's lock.
        with contextlib.suppress(OSError):
            silent = os.open(os.devnull, os.O_WRONLY)
            faulthandler.dump_traceback_later(_DEADLINE_S + 2, file=silent, exit=True)
        with contained():
            return self._save()
        return True


def _native_handler(number: int) -> int | None:
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return get(number)  # type: ignore[no-any-return]


def _die(number: int) -> None:
    """Ends the process as an unhandled signal would. Unlike `signal.signal`, any thread may."""
    ctypes.pythonapi.PyOS_setsig(int(number), None)
    os.kill(os.getpid(), number)
    _exit(128 + number)  # A container's first process ignores its own signals.


@contextlib.contextmanager
def saving_on_termination(save: Callable[[], bool], ending: threading.Event) -> Iterator[None]:
    """Sets `ending` when the job is told to end. `save` returns False if it cannot save yet."""
    if threading.current_thread() is not threading.main_thread() or os.name != "posix":
        yield
        return
    guard = _Guard(save, ending)
    guard.start()
    try:
        with installed(guard.hooks()):
            yield
    finally:
        guard.stop()
        if guard.dying_of:  # The signal came while we were saving.
            _die(guard.dying_of)
