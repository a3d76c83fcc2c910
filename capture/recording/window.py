"""Records a stretch of a program that does not call nnxprof, for `nnxprof run`."""

import contextlib
import enum
import os
import posixpath
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from nnxprof.capture import say
from nnxprof.capture.compilations.watch import LOWERING, WATCH
from nnxprof.capture.internals import private_dispatch, private_jax, releases
from nnxprof.capture.internals.hooks import StandIn, installed, listener
from nnxprof.capture.internals.private_dispatch import Called, after_each_call, being_called
from nnxprof.capture.jaxprs.describe import trains
from nnxprof.capture.naming.registry import ModuleRegistry
from nnxprof.capture.recording.folders import Folder
from nnxprof.capture.recording.layout import is_this_hosts
from nnxprof.capture.recording.session import Options, Session, giving_way, only_capture, record_of
from nnxprof.capture.scopes import naming_everywhere
from nnxprof.processing.format import record
from nnxprof.processing.format.record import CompilationRecord


@dataclass(frozen=True)
class Stretch:
    """The part of a program to record, by time or by steps. With neither, it is the whole."""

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
    `jax.distributed.initialize` and many settings are refused. What the script's threads do after
    its last line is not recorded.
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
        """Whether this is a forked child, which has a stale trace and none of JAX's threads."""
        return self._process != os.getpid()

    def _start(self) -> None:
        """Starts recording, and discards any recording that is under way."""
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
        """Saves from any thread. False if a signal handler interrupted our work on this thread."""
        if self._is_working_here:
            return False
        self._finish()
        return True

    def _finish(self) -> Folder | None:
        """Stops recording for good, and returns the folder of the script's own last trace."""
        self._over = True
        self._stop()
        with self._working():
            return self._own_traces.complete(self._registry)

    def close(self) -> Folder | None:
        """Stops recording, and returns the folder of the capture to report on, if there is one."""
        with self._undo:
            own = self._finish()
        if self._counter and (self._saved or not own):
            say(self._counter.outcome())
        is_chosen = self._stretch != Stretch()
        return (self._saved or own) if is_chosen else (own or self._saved)


class _Rank(enum.IntEnum):
    PLAIN = enum.auto()
    HAS_MODULES = enum.auto()
    TRAINS = enum.auto()
    MARKED = enum.auto()


@dataclass(eq=False)
class _Candidate:
    """A function whose calls may be the steps, or the script's own step annotations."""

    name: str
    rank: _Rank
    function: "weakref.ref[Any] | None" = None
    done: int = 0


class _AheadOfTime:
    """Holds an executable's place until its first call. It is dropped at once."""


class StepCounter:
    """Calls `start` after `skip` steps, perhaps more than once, and `stop` `steps` later.

    A script's own `StepTraceAnnotation`s are its steps. Without them, a step is a call of a jitted
    function, and which one is not known in advance. So recording starts when any function has made
    the calls to skip, and starts over when one that is more like a training step has.
    """

    def __init__(
        self,
        registry: ModuleRegistry,
        skip: int,
        steps: int | None,
        start: Callable[[], None],
        stop: Callable[[], None],
    ) -> None:
        self._registry, self._skip, self._steps = registry, skip, steps
        self._start, self._stop = start, stop
        self._lock = threading.RLock()
        # A mark is counted as it begins.
        self._marks = _Candidate("StepTraceAnnotation", _Rank.MARKED, done=-1)
        self._candidates: dict[int, _Candidate] = {}  # The user's functions by id, and not JAX's.
        self._ranks: dict[str, _Rank] = {}  # By name, the rank of the last function to compile.
        self._leader: _Candidate | None = None

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        def on_mark(proceed: Any, mark: Any, args: Any, kwargs: Any) -> None:
            self._count(self._marks)
            proceed(*args, **kwargs)

        hook = jax.profiler.StepTraceAnnotation, "__init__", lambda x: StandIn(x, on_mark)
        WATCH.listeners.append(self._on_compilation)
        try:
            with installed([hook]), after_each_call(self._on_call):
                yield
        finally:
            WATCH.listeners.remove(self._on_compilation)

    def _on_compilation(self, compilation: CompilationRecord) -> None:
        if compilation.is_jaxs:
            return
        name, rank = compilation.function, _Rank.PLAIN
        if program := self._registry.functions.get(name):
            rank = _Rank.TRAINS if trains(program) else _Rank.HAS_MODULES
        self._ranks[name] = rank
        if called := being_called(name):
            candidate = self._candidate(called)
            candidate.rank = max(candidate.rank, rank)
            if not candidate.done:
                self._count(candidate, 0)
        elif not self._skip:  # It is compiled ahead of time, and its first call is a step.
            self._count(self._candidate(Called(_AheadOfTime(), name)), 0)

    def _on_call(self, called: Called) -> None:
        if called.name in self._ranks:
            self._count(self._candidate(called))

    def _candidate(self, called: Called) -> _Candidate:
        """A function's candidate. It continues the count of a dropped function of its name."""
        with self._lock:
            known = self._candidates.get(id(called.function))
            if known and known.function and known.function() is called.function:
                return known
            candidate = _Candidate(called.name, self._ranks[called.name])
            for key, each in self._candidates.items():
                is_dropped = each.function is not None and each.function() is None
                if is_dropped and (each.name, each.rank) == (candidate.name, candidate.rank):
                    candidate = self._candidates.pop(key)
                    break
            candidate.function = weakref.ref(called.function)
            self._candidates[id(called.function)] = candidate
            return candidate

    def _count(self, candidate: _Candidate, calls: int = 1) -> None:
        with self._lock:
            candidate.done += calls
            recorded = candidate.done - self._skip
            if recorded == 0 and self._takes_over(candidate):
                self._leader = candidate
                self._start()
            elif candidate is self._leader and recorded == self._steps:
                self._stop()

    def _takes_over(self, candidate: _Candidate) -> bool:
        if (leader := self._leader) is None:
            return True
        # One that ran only once, such as a jitted `init`, was no step.
        return candidate.rank > leader.rank or (candidate.rank == leader.rank and leader.done <= 1)

    def outcome(self) -> str:
        """A message that says which steps were recorded, or what to do if there were too few."""
        busiest = max([self._marks, *self._candidates.values()], key=lambda each: each.done)
        counted = self._leader or busiest
        done = max(counted.done + (counted is self._marks), 0)
        unit = f"{counted.name} blocks" if counted is self._marks else f"calls of {counted.name}"
        if not done:
            return "The script called no jitted function, so it has no steps. Leave out --skip."
        if done < self._skip + (self._steps or 1):
            return f"The script ended after {done:,} {unit}. Lower --skip or --steps."
        last = min(done, self._skip + (self._steps or done)) - 1
        return f"recorded {unit} {self._skip:,} to {last:,}, counting from 0"


class OwnTraces:
    """The traces that a script takes for itself. They have names, and get our record too."""

    def __init__(self) -> None:
        self._logdirs: dict[str, set[str]] = {}  # Each logdir, and the files that it held before.
        self._last: Folder | None = None
        self._token = f"nnxprof {secrets.token_hex(8)}"

    def expect(self, logdir: Any) -> None:
        if logdir is not None and str(logdir) not in self._logdirs:
            with contextlib.suppress(Exception):  # JAX will say what is wrong with it.
                self._logdirs[str(logdir)] = set(_files(Folder.at(str(logdir))))

    def sign(self) -> None:
        """Marks the trace that has just started, to tell it from another job's in the logdir."""
        with jax.profiler.TraceAnnotation(self._token):
            pass

    def complete(self, registry: ModuleRegistry) -> Folder | None:
        """Appends our record to each new trace, and returns the last trace's folder."""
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
