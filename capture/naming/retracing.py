"""Adds module names to a function, without changing the program that the job would run.

Tracing runs the user's Python, which may draw random numbers or read a global that has changed.
So the job's own jaxpr is always the one in JAX's cache under no context, and names go onto a copy:

- A function that is not in that cache is traced once, with names on. The cache keeps the result
  without its names, for the time after the capture.
- A cached function is traced a second time, without moving the job's random generators. Only the
  names are taken from that tracing. Its constants and callbacks are dropped.
- If that tracing is forbidden, fails or gives another program, the function has no names and runs
  the job's own executable.

JAX's own functions are treated alike, since some of them call the user's, as `checkify` does.
`assert_max_traces` does not count the second tracing. With names on, `jax.no_tracing` stops only a
tracing of the user's own functions, and not every miss of JAX's dispatch cache.
"""

import contextlib
import dis
import functools
import gc
import random
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from types import BuiltinMethodType, CodeType, FrameType, MethodType
from typing import Any, NamedTuple

import jax
import numpy as np

from nnxprof.capture import package_of
from nnxprof.capture.internals import private_jax, private_tracing
from nnxprof.capture.internals.hooks import Hook, around_user_code
from nnxprof.capture.internals.private_tracing import (
    Traced,
    is_jaxpr,
    name_stack_of,
    with_equations,
    with_name_stack,
)
from nnxprof.capture.naming.context import NAMING
from nnxprof.capture.naming.registry import ModuleRegistry, RootScope
from nnxprof.capture.naming.stack import (
    active_registry,
    new_cache_key,
    restore_cache_key,
    thread_state,
)
from nnxprof.processing.base.errors import Notice
from nnxprof.processing.format.scope_syntax import without_our_syntax

_NEVER_DRAW = {*sys.stdlib_module_names, "equinox", "flax", "jax", "nnxprof", "numpy"} - {"random"}
_MOST_VALUES = 256  # The most values that are searched for generators, for one line.


class _Named(NamedTuple):
    context: int  # The hash of the `NAMING` value that its names are for.
    jaxpr: Any  # None if the function calls no module, and so is the same under every value.


# By the job's own jaxpr.
_named: "weakref.WeakKeyDictionary[Any, _Named]" = weakref.WeakKeyDictionary()
_left_unnamed: "weakref.WeakSet[Any]" = weakref.WeakSet()


def retracing_hooks() -> list[Hook]:
    if not (private_tracing.FEATURES.has("retracing") and private_jax.FEATURES.has("staging")):
        return []
    return [
        *private_tracing.tracing_hooks(_trace),
        *private_tracing.wrapper_hooks(lambda: NAMING(None)),
        private_tracing.no_tracing_hook(NAMING),
        private_tracing.running_hook(_context_for),
    ]


def _context_for(jaxpr: Any) -> Any:
    is_own = jaxpr in _left_unnamed and not thread_state.stages
    return NAMING(None) if is_own else contextlib.nullcontext()


def _trace(as_jax_does: Callable[[bool], Traced], function: str | None) -> Traced:
    registry = active_registry()
    if registry is None or not registry.for_traces or thread_state.is_retracing:
        return as_jax_does(True)
    context, written = hash(NAMING.value), thread_state.names_written
    thread_state.suspended = NAMING.value  # `stack.staging` takes it, if the function is traced.
    try:
        with NAMING(None):
            own, results = as_jax_does(True)
        was_traced = thread_state.suspended is None
    finally:
        thread_state.suspended = None
        restore_cache_key()
    if was_traced:
        named = with_equations(own, list(own.eqns))
        plain = Unnamer().unnamed(own)
        has_names = plain is not own or written != thread_state.names_written
        own.eqns[:] = plain.eqns
        _named[own] = _Named(context, named if has_names else None)
    known = _named.get(own)
    if known and (known.jaxpr is None or known.context == context):
        return known.jaxpr or own, results
    if (reason := _trace_for_names(as_jax_does, own, context)) is None:
        return _named[own].jaxpr or own, results
    _left_unnamed.add(own)
    if function:
        _warn(registry, function, reason)
    return own, results


def _warn(registry: ModuleRegistry, function: str, reason: str) -> None:
    stages = thread_state.stages
    rows = (
        "Its time is in its caller's row" if stages else "Its rows come from Python's call stacks"
    )
    registry.unnamed[stages[0].function if stages else function] = Notice(
        "no-scopes",
        f"{function} ran as the job had traced it, without module names, because {reason}. {rows}. "
        "To get the names, make its first call inside `with nnxprof.scopes():`.",
    )


def _trace_for_names(as_jax_does: Callable[[bool], Traced], own: Any, context: int) -> str | None:
    """Returns why `own` cannot have names, or None once they are in `_named`."""
    if jax.no_tracing.value:
        return "`jax.no_tracing` forbids tracing it again"
    spares, written = SpareStates(), thread_state.names_written
    thread_state.is_retracing = True
    try:
        with private_tracing.without_counting_traces(), spares.in_this_thread():
            second, _ = as_jax_does(False)
    except Exception as error:
        return f"tracing it again raises {type(error).__name__}"
    finally:
        thread_state.is_retracing = False
        new_cache_key()  # Or JAX would serve the job this tracing's inner functions.
    try:
        named = with_names_of(second, own, has_drawn=spares.has_drawn)
    except AnotherProgram:
        return "tracing it again gives another program than the one that the job runs"
    has_names = written != thread_state.names_written or Unnamer().unnamed(second) is not second
    _named[own] = _Named(context, named if has_names else None)
    return None


class AnotherProgram(Exception):
    """Two tracings of one function gave different equations, or gave them different arrays."""


def with_names_of(named: Any, jaxpr: Any, *, has_drawn: bool) -> Any:
    """A copy of `jaxpr` in which each equation has the scopes of its twin in `named`.

    Equal layers have equal equations, so twins must also read the same arguments and constants.
    Scalars may differ, and so may NumPy's arrays if `named` has drawn random numbers.
    """
    if _outline(jaxpr) != _outline(named):
        raise AnotherProgram
    for own, twin in zip(getattr(jaxpr, "consts", ()), getattr(named, "consts", ()), strict=True):
        may_be_drawn = has_drawn and not isinstance(own, jax.Array)
        if not may_be_drawn and not _is_same_constant(own, twin):
            raise AnotherProgram
    rename = functools.partial(with_names_of, has_drawn=has_drawn)
    equations = []
    for own, twin in zip(jaxpr.eqns, named.eqns, strict=True):
        params = {key: _paired(x, twin.params.get(key), rename) for key, x in own.params.items()}
        equations.append(with_name_stack(own, name_stack_of(twin), params))
    return with_equations(jaxpr, equations)


def _outline(closed: Any) -> list[Any]:
    """Each equation's primitive, the numbers of the variables that it reads, and its shapes."""
    jaxpr = getattr(closed, "jaxpr", closed)
    made = (x for equation in jaxpr.eqns for x in equation.outvars)
    numbers = {id(x): n for n, x in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}
    return [
        (
            equation.primitive,
            [numbers.get(id(x)) for x in equation.invars],
            [getattr(x.aval, "shape", None) for x in equation.outvars],
        )
        for equation in jaxpr.eqns
    ]


def _is_same_constant(own: Any, twin: Any) -> bool:
    if own is twin:
        return True
    try:
        return np.asarray(own).tobytes() == np.asarray(twin).tobytes()
    except (RuntimeError, TypeError):  # It is a tracer or a key, or is not all on this host.
        return False


def _paired(value: Any, twin: Any, change: Callable[[Any, Any], Any]) -> Any:
    """An equation's parameter, with `change(twin, jaxpr)` in place of each jaxpr in it."""
    if is_jaxpr(value) and value is not twin:
        return change(twin, value)
    if type(value) is tuple and value and is_jaxpr(value[0]):  # The branches of a conditional.
        if len(value) != len(twin):
            raise AnotherProgram
        return tuple(_paired(*pair, change) for pair in zip(value, twin, strict=True))
    return value


class Unnamer:
    """Removes our scopes from jaxprs. A shared part is processed once, and stays shared."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, Any]] = {}  # With the original, to keep its id.

    def unnamed(self, jaxpr: Any) -> Any:
        """A copy of `jaxpr` without our scopes, or `jaxpr` itself if it has none."""
        if id(jaxpr) not in self._done:
            equations = [self._equation(each) for each in jaxpr.eqns]
            is_same = all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True))
            changed = jaxpr if is_same else with_equations(jaxpr, equations)
            self._done[id(jaxpr)] = jaxpr, changed
        return self._done[id(jaxpr)][1]

    def _equation(self, equation: Any) -> Any:
        names = name_stack_of(equation)
        if id(names) not in self._done:
            self._done[id(names)] = names, private_tracing.with_scopes(names, _as_it_would_be)
        plain = self._done[id(names)][1]
        changed = {
            key: new
            for key, value in equation.params.items()
            if (new := self._parameter(value)) is not value
        }
        if plain is names and not changed:
            return equation
        return with_name_stack(equation, plain, equation.params | changed)

    def _parameter(self, value: Any) -> Any:
        if type(value) is tuple and value and is_jaxpr(value[0]):
            branches = tuple(map(self.unnamed, value))
            return value if list(map(id, branches)) == list(map(id, value)) else branches
        return self.unnamed(value) if is_jaxpr(value) else value


def _as_it_would_be(scope: str) -> str:
    return scope.replaces if isinstance(scope, RootScope) else without_our_syntax(scope)


class SpareStates:
    """Keeps a tracing that is only for names from moving the job's random generators.

    NumPy's generators are compiled code, so their calls cannot be hooked. But Python reports each
    line that this thread is about to run, and a line that draws has to name its generator:

        noise = self.rng.normal(size=width(x))

    While this line runs, `self.rng` has a spare state, which starts as a copy of the job's. The
    job's state is put back when the line ends, and also while it calls `width`. So a data loader's
    thread that shares the generator gets the numbers that it would have got.
    """

    def __init__(self) -> None:
        self.has_drawn = False  # Whether any line had a generator at hand.
        self._spares: dict[Any, Any] = {}  # By the generator or bit generator that has the state.
        # Returned generators, by the name of the function or property, and by the calling line.
        self._returned: dict[Any, list[Any]] = {}
        self._in_use: list[Any] = []
        self._swapped = ExitStack()

    @around_user_code
    def in_this_thread(self) -> Iterator[None]:
        debugger = sys.gettrace()
        try:
            sys.settrace(self._follow)
            yield
        finally:
            sys.settrace(debugger)
            self._swapped.close()

    def _follow(self, frame: FrameType, event: str, result: Any) -> Any:
        if event == "call":
            may_draw = _may_draw(frame)
            if not may_draw and not self._in_use:
                return None
            frame.f_trace_lines = may_draw
            self._use([])
        elif event == "line":
            self._use(self._at_hand(frame))
        elif event == "return":
            self._use([])
            if (caller := frame.f_back) and _may_draw(caller):
                names = _names_by_line(caller.f_code)[caller.f_lineno]
                given = self._returned[frame.f_code.co_name] = list(_generators([result], names))
                if given:
                    self._returned[caller.f_code, caller.f_lineno] = given
                self._use(self._at_hand(caller))
        return self._follow

    def _at_hand(self, frame: FrameType) -> Iterator[Any]:
        """The generators that the frame's present line can draw from."""
        names = _names_by_line(frame.f_code)[frame.f_lineno]
        scopes = self._returned, frame.f_locals, frame.f_globals
        named = [x[name] for x in scopes for name in names if name in x]
        return _generators([*self._returned.get((frame.f_code, frame.f_lineno), ()), *named], names)

    def _use(self, generators: Iterable[Any]) -> None:
        """Gives these generators their spare states, and all other generators the job's states."""
        self._swapped.close()
        self._in_use = list(dict.fromkeys(generators))
        for generator in self._in_use:
            self.has_drawn = True
            self._swapped.enter_context(self._with_spare_state(generator))

    @around_user_code
    def _with_spare_state(self, generator: Any) -> Iterator[None]:
        get_state, set_state, lock = _access_to(generator)
        # Other threads wait for this lock. Before NumPy 2.4, this thread's own draw would too.
        with lock if isinstance(lock, type(threading.RLock())) else ExitStack():
            jobs_state = get_state()
            try:
                set_state(self._spares.get(generator, jobs_state))
                yield
                self._spares[generator] = get_state()
            finally:
                set_state(jobs_state)


def _access_to(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], None], Any]:
    """A generator's state getter, its state setter, and its lock."""
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate, None
    if isinstance(generator, np.random.SeedSequence):  # It counts the children that it spawns.
        return lambda: generator.__reduce__()[2], generator.__setstate__, None  # type: ignore[attr-defined]
    if isinstance(generator, np.random.RandomState):
        get_state = functools.partial(generator.get_state, legacy=False)
        return get_state, generator.set_state, generator._bit_generator.lock
    return lambda: generator.state, functools.partial(setattr, generator, "state"), generator.lock


def _may_draw(frame: FrameType) -> bool:
    return package_of(frame) not in _NEVER_DRAW


@functools.lru_cache(maxsize=1024)
def _names_by_line(code: CodeType) -> defaultdict[int | None, set[str]]:
    """The variables and attributes that each line reads, or its statement has read before it."""
    by_line: defaultdict[int | None, set[str]] = defaultdict(set)
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        if "LOAD" in instruction.opname and instruction.opname != "LOAD_CONST":
            read = instruction.argval
            names.update(read if isinstance(read, tuple) else [str(read)])
        by_line[instruction.positions and instruction.positions.lineno] |= names
        if instruction.opname in ("POP_TOP", "RETURN_VALUE", "STORE_ATTR", "STORE_FAST"):
            names = set()
    return by_line


def _generators(values: list[Any], names: set[str]) -> Iterator[Any]:
    """The generators in `values`, their items and their named attributes. No user's code runs.

    A generator is passed over while its constructor runs, as it has no state to read yet.
    """
    for value in islice(values, _MOST_VALUES):  # The list grows during the loop.
        kind = type(value)
        if issubclass(kind, np.random.Generator):
            values.append(value.bit_generator)
        elif issubclass(kind, np.random.BitGenerator | np.random.RandomState):
            bits = getattr(value, "_bit_generator", value)
            yield from [value] if getattr(bits, "lock", None) else []
            values.append(getattr(bits, "_seed_seq", None))
        elif issubclass(kind, np.random.SeedSequence):
            yield from [value] if "spawn" in names and value.pool is not None else []
        elif issubclass(kind, random.Random):
            has_state = "gauss_next" in vars(value) and kind.getstate is random.Random.getstate
            yield from [value] if has_state else []
        elif kind in (MethodType, BuiltinMethodType):
            values.append(value.__self__)
        elif kind is functools._lru_cache_wrapper:  # It returns what it holds with no Python call.
            values += gc.get_referents(value)[: _MOST_VALUES // 8]
        elif kind is functools.partial:
            values += [value.func, *value.args]
        elif kind in (dict, list, tuple):
            values += islice(value.values() if kind is dict else value, _MOST_VALUES // 8)
        else:
            for owner in (value, *(value if issubclass(kind, type) else kind).__mro__[:-1]):
                with suppress(AttributeError, TypeError):
                    attributes = object.__getattribute__(owner, "__dict__")
                    values += [attributes[name] for name in names if name in attributes]
