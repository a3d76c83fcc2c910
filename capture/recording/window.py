"""Recording a stretch of a program that knows nothing of us."""

import contextlib
import threading
import time
from collections.abc import Callable

import jax

from nnxprof.capture.recording.folders import Folder, say
from nnxprof.capture.recording.session import Options, Session, only_capture
from nnxprof.capture.scopes import naming_everywhere

_LOWERED = "/jax/core/compile/jaxpr_to_mlir_module_duration"


class Window:
    """Names modules from now on, and records from `start`, a time on the monotonic clock.

    It waits for the program's first compilation. Recording starts JAX's backend, after which
    `jax.distributed.initialize` and many settings are refused.
    """

    def __init__(self, logdir: Folder, start: float, duration: float | None) -> None:
        self._logdir, self._start_time, self._duration = logdir, start, duration
        self._undo = contextlib.ExitStack()
        self._registry = self._undo.enter_context(naming_everywhere())
        self._lock = threading.RLock()
        self._session: Session | None = None
        self._saved: Folder | None = None
        self._over = False
        self._scheduled = threading.Lock()
        jax.monitoring.register_event_duration_secs_listener(self._schedule)
        self._undo.callback(jax.monitoring.unregister_event_duration_listener, self._schedule)

    def _schedule(self, event: str, duration_secs: float, **kwargs: object) -> None:
        if event != _LOWERED or not self._scheduled.acquire(blocking=False):
            return
        if (wait := self._start_time - time.monotonic()) > 0:
            self._after(wait, self._start)
        else:
            self._start()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), action)
        timer.daemon = True
        timer.start()
        self._undo.callback(timer.cancel)

    def _start(self) -> None:
        with self._lock:
            if self._over:
                return
            try:
                self._undo.enter_context(only_capture())
                self._session = Session(self._logdir, self._registry, Options())
            except Exception as error:
                say(f"Recording could not start: {error}")
            if self._duration is not None:
                self._after(self._duration, self._stop)

    def _stop(self) -> None:
        with self._lock:
            session, self._session, self._over = self._session, None, True
            if session:
                self._saved = session.stop()

    def close(self) -> Folder | None:
        """The capture's folder, if there is one."""
        with self._undo:
            self._stop()
        return self._saved
