"""Finds and counts the steps of a script that does not tell us of them.

Its own `StepTraceAnnotation`s are its steps. Without them, a step is a call of a jitted function,
and which one is not known in advance. So recording starts when any function has made the calls to
skip, and starts over when one that is more like a training step has.
"""

import contextlib
import enum
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import jax

from nnxprof.capture.compilations.watch import WATCH
from nnxprof.capture.internals.hooks import installed
from nnxprof.capture.internals.private_dispatch import after_each_call
from nnxprof.capture.internals.stand_ins import StandIn
from nnxprof.capture.naming.registry import ModuleRegistry
from nnxprof.processing.format.record import CompilationRecord

_MARKED = "StepTraceAnnotation"


class _Rank(enum.IntEnum):
    PLAIN = enum.auto()
    HAS_MODULES = enum.auto()
    TRAINS = enum.auto()
    MARKED = enum.auto()


class StepCounter:
    """Calls `start` after `skip` steps, perhaps more than once, and `stop` `steps` later."""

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
        self._ranks = {_MARKED: _Rank.MARKED}  # The user's functions, and none of JAX's.
        self._done = Counter({_MARKED: -1})  # A mark is counted as it begins.
        self._leader: str | None = None

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        def on_mark(proceed: Any, mark: Any, args: Any, kwargs: Any) -> None:
            self._count(_MARKED)
            proceed(*args, **kwargs)

        hook = jax.profiler.StepTraceAnnotation, "__init__", lambda x: StandIn(x, on_mark)
        WATCH.listeners.append(self._on_compilation)
        try:
            with installed([hook]), after_each_call(self._count):
                yield
        finally:
            WATCH.listeners.remove(self._on_compilation)

    def _on_compilation(self, compilation: CompilationRecord) -> None:
        if compilation.is_jaxs:
            return
        name, rank = compilation.function, _Rank.PLAIN
        if program := self._registry.functions.get(name):
            trains = any("backward" in phases for phases in program.flops.values())
            rank = _Rank.TRAINS if trains else _Rank.HAS_MODULES
        self._ranks[name] = rank
        if not self._done[name]:
            self._count(name, 0)

    def _count(self, name: str, calls: int = 1) -> None:
        if name not in self._ranks:
            return
        with self._lock:
            self._done[name] += calls
            recorded = self._done[name] - self._skip
            if recorded == 0 and self._takes_over(name):
                self._leader = name
                self._start()
            elif name == self._leader and recorded == self._steps:
                self._stop()

    def _takes_over(self, name: str) -> bool:
        if self._leader is None:
            return True
        rank, leading = self._ranks[name], self._ranks[self._leader]
        # One that ran only once, such as a jitted `init`, was no step.
        return rank > leading or (rank == leading and self._done[self._leader] <= 1)

    def outcome(self) -> str:
        """What was counted, and what to do if it was too little."""
        name = self._leader or max(self._ranks, key=self._done.__getitem__)
        done = max(self._done[name] + (name == _MARKED), 0)
        unit = f"{_MARKED} blocks" if name == _MARKED else f"calls of {name}"
        if not done:
            return "The script called no jitted function, so it has no steps. Leave out --skip."
        if done < self._skip + (self._steps or 1):
            return f"The script ended after {done:,} {unit}. Lower --skip or --steps."
        last = min(done, self._skip + (self._steps or done)) - 1
        return f"recorded {unit} {self._skip:,} to {last:,}, counting from 0"
