"""Recording a stretch of a program that knows nothing of us."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from nnxprof.capture import say
from nnxprof.capture.compilations.watch import LOWERING
from nnxprof.capture.internals import private_dispatch, private_jax, releases
from nnxprof.capture.internals.hooks import installed
from nnxprof.capture.internals.shielding import listener
from nnxprof.capture.recording.counting import StepCounter
from nnxprof.capture.recording.folders import Folder
from nnxprof.capture.recording.own_traces import OwnTraces
from nnxprof.capture.recording.session import Options, Session, giving_way, only_capture
from nnxprof.capture.scopes import naming_everywhere


@dataclass(frozen=True)
class Stretch:
    """By time, or else by steps. With neither, it is the whole program."""

    start: float | None = None  # On the monotonic clock.
    duration: float | None = None
    skip: int | None = None
    steps: int | None = None

    @property
    def is_counted(self) -> bool:
        return self.skip is not None or self.steps is not None


class Window:
    """Names modules from now on, and records a stretch. It gives way to the program's own trace.

    It waits for the program's first compilation. Recording starts JAX's backend, after which
    `jax.distributed.initialize` and many settings are refused.
    """

    def __init__(self, logdir: Folder, stretch: Stretch, hurry: threading.Event) -> None:
        self._logdir, self._stretch, self._options = logdir, stretch, Options(hurry=hurry)
        self._process = os.getpid()
        self._undo, self._claim = contextlib.ExitStack(), contextlib.ExitStack()
        self._registry = self._undo.enter_context(naming_everywhere())
        self._lock, self._working_thread = threading.Lock(), 0
        self._session: Session | None = None
        self._saved: Folder | None = None
        self._over = False
        self._own_traces = OwnTraces()
        hooks = private_dispatch.trace_start_hooks(self._give_way, self._own_traces.sign)
        self._undo.enter_context(installed(hooks))
        giving_way.append(self._give_way)
        self._undo.callback(giving_way.remove, self._give_way)

        self._counter = None
        if stretch.is_counted:
            skip, steps = stretch.skip or 0, stretch.steps
            self._counter = StepCounter(self._registry, skip, steps, self._start, self._stop)
            self._undo.enter_context(self._counter.counting())
            for notice in private_dispatch.FEATURES.notices(f"JAX {jax.__version__}"):
                say(notice.message)
        else:
            self._scheduled = threading.Lock()
            jax.monitoring.register_event_duration_secs_listener(self._schedule)
            self._undo.callback(releases.unregister, "event_duration", self._schedule)

    @listener
    def _schedule(self, event: str, duration_secs: float, **kwargs: object) -> None:
        if event != LOWERING or not self._scheduled.acquire(blocking=False):
            return
        if (wait := (self._stretch.start or 0) - time.monotonic()) > 0:
            self._after(wait, self._start)
        else:
            self._start()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), action)
        timer.daemon = True
        timer.start()
        self._undo.callback(timer.cancel)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            self._working_thread = threading.get_ident()
            try:
                yield
            finally:
                self._working_thread = 0

    @property
    def _is_working_here(self) -> bool:
        return self._working_thread == threading.get_ident()

    @property
    def _is_forked(self) -> bool:
        """A forked child has only a stale copy of the trace, and none of JAX's threads."""
        return self._process != os.getpid()

    def _start(self) -> None:
        """What is being recorded is dropped."""
        if self._is_forked:
            return
        with self._working():
            if self._session:
                self._session.discard()
                self._session = None
                self._claim.close()
            if self._over or private_jax.is_profiling():  # The program's own trace will do.
                return
            try:
                self._claim.enter_context(only_capture())
                self._session = Session(self._logdir, self._registry, self._options)
            except Exception as error:
                self._claim.close()
                say(f"Recording could not start: {error}")
            if self._stretch.duration is not None:
                self._after(self._stretch.duration, self._stop)

    def _stop(self) -> None:
        if self._is_forked:
            return
        with self._working(), self._claim:
            session, self._session = self._session, None
            if session:
                self._saved = session.stop() or self._saved

    def _give_way(self, logdir: Any = None) -> None:
        if not self._is_working_here:
            if self._session:
                say("the script starts a trace of its own, which ends this one")
            self._stop()
            self._own_traces.expect(logdir)

    def save_now(self) -> bool:
        """From any thread. False if a signal's handler interrupted our own work on this one."""
        if self._is_working_here:
            return False
        self._finish()
        return True

    def _finish(self) -> Folder | None:
        """Returns the folder of the script's own last trace."""
        self._over = True
        self._stop()
        with self._working():
            return self._own_traces.complete(self._registry)

    def close(self) -> Folder | None:
        """The folder of the capture to report on, if there is one."""
        with self._undo:
            own = self._finish()
        if self._counter and (self._saved or not own):
            say(self._counter.outcome())
        is_chosen = self._stretch != Stretch()
        return (self._saved or own) if is_chosen else (own or self._saved)
