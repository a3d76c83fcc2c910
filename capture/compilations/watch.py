"""Follows each compilation through the events that JAX reports, and says why it happened again.

The cause is how its call differs from the most similar earlier one.
"""

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from heapq import nlargest
from operator import itemgetter
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import jax

from nnxprof.capture.compilations.signatures import Array, Entry, Signature, Static, signature_of
from nnxprof.capture.internals import private_compiling, private_flax, releases
from nnxprof.capture.internals.hooks import Hook, contained, listener
from nnxprof.capture.naming.context import NAMING
from nnxprof.capture.naming.registry import shape_text
from nnxprof.capture.naming.stack import active_registry, thread_state
from nnxprof.processing.format.record import CauseKind, CompilationRecord

TRACING = "/jax/core/compile/jaxpr_trace_duration"
LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"
COMPILING = "/jax/core/compile/backend_compile_duration"
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_MOST_UNFINISHED = 64  # Functions that were traced or lowered, and may never be compiled.
_MOST_MODULES = 3
_CONTROL_FLOW = ("cond", "scan", "while")  # Outside jit, each compiles the user's function.

_MOST_FUNCTIONS, _MOST_CALLS, _MOST_CHANGES = 512, 8, 3

_DEEPEST = 6  # How many levels of wrappers a recipe looks through.
_BY_VALUE = (bool, int, float, complex, str, bytes, type(None))


class Recipe(NamedTuple):
    """A function's parts, since two made by one `partial` or decorator share their source line.

    It holds hashes, so that keeping one keeps nothing of the user's alive.
    """

    code: int  # A hash of the code of the function, and of all the functions that it wraps.
    values: int  # A hash of the other values that those functions bind or close over.


def recipe_of(function: Any) -> Recipe:
    parts = list(_parts(private_flax.users_function(function), _DEEPEST))
    code = tuple(part for is_code, part in parts if is_code)
    return Recipe(hash(code), hash(tuple(part for is_code, part in parts if not is_code)))


def _parts(value: Any, depth: int) -> Iterator[tuple[bool, Hashable]]:
    kind = type(value)
    inner: list[Any] = []
    if kind is FunctionType:
        yield True, value.__code__
        inner += [*(value.__defaults__ or ()), value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not filled yet.
                inner.append(cell.cell_contents)
    elif issubclass(kind, functools.partial):
        inner += [value.func, *value.args, value.keywords]
    elif kind is MethodType:
        inner += [value.__func__, value.__self__]
    elif kind in (tuple, dict):
        inner += value.items() if kind is dict else value
    else:
        yield False, value if kind in _BY_VALUE else id(value)
    for each in inner if depth else ():
        yield from _parts(each, depth - 1)


class Cause(NamedTuple):
    kind: CauseKind
    text: str


UNKNOWN = Cause("unknown", "unknown")
_NEW_FUNCTION = Cause("function", "a new function object")
_PARAMETERS = Cause("static", "other parameters")
_SETTINGS = Cause("settings", "the same arguments, under another mesh or JAX setting")


class _Earlier(NamedTuple):
    function: "weakref.ref[Any]"
    signature: Signature
    block: int
    recipe: Recipe


class History:
    """The last calls that made each function compile, by the place of the function's definition."""

    def __init__(self) -> None:
        self._calls: OrderedDict[Hashable, deque[_Earlier]] = OrderedDict()
        self._block = 0

    def explain(
        self,
        key: Hashable,
        function: "weakref.ref[Any]",
        signature: Signature,
        recipe: Recipe,
        *,
        is_jaxs: bool,
        has_body: bool,
    ) -> Cause | None:
        """Adds a call, and returns why it compiles again, or None if it is the first.

        `is_jaxs` is for JAX's own ops, and `has_body` for those of them that take a function.
        """
        calls = self._calls.setdefault(key, deque(maxlen=_MOST_CALLS))
        self._calls.move_to_end(key)
        if len(self._calls) > _MOST_FUNCTIONS:
            self._calls.popitem(last=False)
        # JAX makes a function for each set of an op's parameters.
        own = [x for x in reversed(calls) if is_jaxs or x.function is function]
        recent = [x for x in calls if x.block == self._block]
        cause = _NEW_FUNCTION if _is_made_again(recipe, recent) else None
        if own:
            changes = min((list(_changes(x.signature, signature)) for x in own), key=len)
            unseen = _NEW_FUNCTION if has_body else _PARAMETERS if is_jaxs else _SETTINGS
            cause = _summary(changes) if changes else unseen
        calls.append(_Earlier(function, signature, self._block, recipe))
        return cause

    def start_block(self) -> None:
        """From now on, a new function does not count as a repeat of one that compiled earlier."""
        self._block += 1


def _is_made_again(recipe: Recipe, earlier: list[_Earlier]) -> bool:
    """Whether a function repeats an earlier one. A factory's training and evaluation steps do not.

    Functions with the same code and other values count as repeats once two have been dropped.
    """
    alike = [x for x in earlier if x.recipe.code == recipe.code]
    dropped = [x for x in alike if x.function() is None]
    return any(x.recipe == recipe for x in alike) or len(dropped) > 1


def _summary(changes: list[Cause]) -> Cause:
    text = "; ".join(change.text for change in changes[:_MOST_CHANGES])
    more = len(changes) - _MOST_CHANGES
    return Cause(changes[0].kind, f"{text}; and {more:,} more" if more > 0 else text)


def _changes(before: Signature, after: Signature) -> Iterator[Cause]:
    for key in after | before:
        old, new = before.get(key), after.get(key)
        # A static mapping's own entry says that its keys changed, without naming them.
        is_key = None in (old, new) and getattr(old or new, "is_keyed", False)
        if old != new and not is_key:
            kind, how = _change(old, new)
            yield Cause(kind, f"{key[0]}: {how}")


def _change(old: Entry | None, new: Entry | None) -> tuple[CauseKind, str]:
    how = f"{'absent' if old is None else old} → {'absent' if new is None else new}"
    if isinstance(old, Array) and isinstance(new, Array):
        if old.shape != new.shape:
            return "shape", how
        if old.dtype != new.dtype:
            return "dtype", how
        if old.is_weak != new.is_weak:
            return "weak-type", how
        return "sharding", f"{old.placement} → {new.placement}"
    if isinstance(old, Static) and isinstance(new, Static):
        kind: CauseKind = "attribute" if new.in_module else "static"
        return kind, f"another {new}" if old.text == new.text else how
    return "structure", how


@dataclass
class _Compilation:
    record: CompilationRecord
    inner_ms: float = 0  # The time in other compilations that the present stage set off.
    explain: Callable[[], Cause | None] | None = None


@dataclass
class _Thread(threading.local):
    unfinished: dict[str, _Compilation] = field(default_factory=dict)  # By function.
    in_stage: list[_Compilation] = field(default_factory=list)  # Innermost last.


class CompilationWatch:
    """While it is on, each of `listeners` is given every compilation as it ends."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[CompilationRecord], None]] = []
        self._history, self._lock = History(), threading.Lock()
        self._thread = _Thread()
        self._unexplained: set[str] = set()

    def start(self) -> None:
        self._thread, self._unexplained = _Thread(), set()
        self._history.start_block()
        jax.monitoring.register_scalar_listener(self._on_start)
        jax.monitoring.register_event_duration_secs_listener(self._on_end)
        jax.monitoring.register_event_listener(self._on_event)

    def stop(self) -> None:
        releases.unregister("scalar", self._on_start)
        releases.unregister("event_duration", self._on_end)
        releases.unregister("event", self._on_event)
        self._thread = _Thread()

    def constants_hook(self) -> Hook:
        return private_compiling.constants_hook(self._on_constants)

    @listener
    def _on_start(self, event: str, value: float, **details: str | int) -> None:
        if event not in (TRACING, LOWERING, COMPILING):
            return
        thread, name = self._thread, str(details.get("fun_name", ""))
        name = name if event == TRACING else private_compiling.function_in(name)
        found = thread.unfinished.pop(name, None)
        if not found or event == TRACING or (event == LOWERING and found.record.lower_ms):
            found = _Compilation(CompilationRecord(name))
        if event == TRACING and not thread.in_stage:
            thread_state.tracing_ms.clear()
        thread.in_stage.append(found)
        if event == LOWERING:
            return
        call = private_compiling.jit_call(name)
        if call and (event == COMPILING or call.is_ahead_of_time):
            call = private_flax.as_the_user_called(private_compiling.before_filtering(call))
            self._note_call(found, call)

    def _note_call(self, compilation: _Compilation, call: private_compiling.JitCall) -> None:
        signature, recipe = signature_of(call), recipe_of(call.function)
        # What JAX wraps around a model, as for `pmap`, is the user's function all the same.
        registry = active_registry()
        has_modules = registry is not None and compilation.record.function in registry.functions
        is_jaxs = call.is_jaxs and not has_modules
        function = weakref.ref(call.function)  # It may never be compiled.
        # `grad` of a jitted function is another program, and so is one with other module names.
        tracers = frozenset(getattr(x, "tracer", "") for x in signature.values()) - {""}
        key = call.source, hash(NAMING.value), tracers
        has_body = is_jaxs and compilation.record.function in _CONTROL_FLOW
        compilation.record = compilation.record.replace(is_jaxs=is_jaxs and not has_body)
        compilation.explain = lambda: self._history.explain(
            key, function, signature, recipe, is_jaxs=is_jaxs, has_body=has_body
        )

    @listener
    def _on_end(self, event: str, duration_secs: float, **details: str | int) -> None:
        thread = self._thread
        if event not in (TRACING, LOWERING, COMPILING) or not thread.in_stage:
            return
        found, whole_ms = thread.in_stage.pop(), duration_secs * 1e3
        ms, found.inner_ms = max(whole_ms - found.inner_ms, 0), 0
        if thread.in_stage:
            thread.in_stage[-1].inner_ms += whole_ms
        if event == COMPILING:
            self._finish(found, ms)
            return
        if event == LOWERING:
            found.record = found.record.replace(lower_ms=ms)
        else:
            slowest = {} if thread.in_stage else dict(_slowest_to_trace(ms))
            found.record = found.record.replace(trace_ms=ms, tracing_ms=slowest)
        thread.unfinished[found.record.function] = found
        if len(thread.unfinished) > _MOST_UNFINISHED:
            del thread.unfinished[next(iter(thread.unfinished))]

    def _finish(self, compilation: _Compilation, ms: float) -> None:
        record = compilation.record.replace(compile_ms=ms)
        cause = UNKNOWN if record.function in self._unexplained else None
        if compilation.explain:
            with self._lock, contained():
                cause = compilation.explain()
        else:  # Such as a backward pass outside jit, which no call of the user's starts.
            self._unexplained.add(record.function)
        if cause:
            record = record.replace(kind=cause.kind, cause=cause.text)
        for listen in list(self.listeners):
            listen(record)

    @listener
    def _on_event(self, event: str, **details: str | int) -> None:
        if event == _CACHE_HIT:
            self._amend(cached=True)

    def _on_constants(self, arrays: list[Any]) -> None:
        largest = max(arrays, key=lambda array: array.size * array.dtype.itemsize)
        self._amend(
            constant_bytes=sum(x.size * x.dtype.itemsize for x in arrays),
            largest_constant=shape_text(largest),
        )

    def _amend(self, **facts: Any) -> None:
        for compilation in self._thread.in_stage[-1:]:
            compilation.record = compilation.record.replace(**facts)


def _slowest_to_trace(trace_ms: float) -> Iterator[tuple[str, float]]:
    """The modules with the most tracing time of their own, if it is over a tenth of the whole."""
    for path, ms in nlargest(_MOST_MODULES, thread_state.tracing_ms.items(), itemgetter(1)):
        if ms > trace_ms / 10:
            yield path, ms


WATCH = CompilationWatch()
