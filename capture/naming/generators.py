"""Keeps a tracing that is only for names from moving the job's random generators.

NumPy's generators are compiled code, so their calls cannot be hooked. But Python reports each line
that this thread is about to run, and a line that draws has to name its generator:

    noise = self.rng.normal(size=width(x))

While this line runs, `self.rng` has a spare state, which starts as a copy of the job's. The job's
state is put back when the line ends, and also while it calls `width`. So a data loader's thread
that shares the generator gets the numbers that it would have got.
"""

import dis
import functools
import gc
import random
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from types import BuiltinMethodType, CodeType, FrameType, MethodType
from typing import Any

import numpy as np

from nnxprof.capture.internals.hooks import around_user_code

_NEVER_DRAW = {*sys.stdlib_module_names, "equinox", "flax", "jax", "nnxprof", "numpy"} - {"random"}
_MOST_VALUES = 256  # That are looked at for one line.


class SpareStates:
    def __init__(self) -> None:
        self.has_drawn = False  # Whether any line had a generator at hand.
        self._spares: dict[Any, Any] = {}  # By the generator or bit generator that has the state.
        # By the name of the function or property that gave them, and by the line that took them.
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
        """Gives these generators their spare states, and all others the job's."""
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
    """What reads its state, what writes it, and its lock."""
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate, None
    if isinstance(generator, np.random.SeedSequence):  # It counts the children that it spawns.
        return lambda: generator.__reduce__()[2], generator.__setstate__, None  # type: ignore[attr-defined]
    if isinstance(generator, np.random.RandomState):
        get_state = functools.partial(generator.get_state, legacy=False)
        return get_state, generator.set_state, generator._bit_generator.lock
    return lambda: generator.state, functools.partial(setattr, generator, "state"), generator.lock


def _may_draw(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NEVER_DRAW


@functools.lru_cache(maxsize=1024)
def _names_by_line(code: CodeType) -> defaultdict[int | None, set[str]]:
    """The variables and attributes that each line reads, with those of its statement so far."""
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
    """Those among `values`, their items and their attributes of these names. No user's code runs.

    A generator is passed over while its constructor runs, as it has no state to read yet.
    """
    for value in islice(values, _MOST_VALUES):  # The list grows meanwhile.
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
