"""Counts the calls that each expression of the user's makes while a step is traced.

In `for layer in self.layers: x = layer(x)`, a layer may be a plain function such as `jax.nn.relu`,
which no hook sees. Only a count shows that remat was added to every call that the line makes.
"""

import dis
import functools
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from nnxprof.capture.naming.callers import is_library

_PYTHONS_OWN = (sysconfig.get_path("stdlib"), "<frozen")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


class CallCounts:
    def __init__(self) -> None:
        # By the id of a code object, which is slow to hash: it, and the runs of each instruction.
        self._runs: dict[int, tuple[CodeType, Counter[int]]] = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        outer = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless this comes first.
        sys.settrace(self._enter)
        try:
            yield
        finally:
            sys.settrace(outer)

    def at(self, file: str, position: dis.Positions | None) -> int:
        return sum(
            runs[instruction.offset]
            for code, runs in self._runs.values()
            if code.co_filename == file
            for instruction in dis.get_instructions(code)
            if instruction.opname in _CALLS and instruction.positions == position
        )

    def identity_tests(self) -> int:
        """How often the user's code has asked whether something `is` a local variable."""
        seen = list(self._runs.values())
        return sum(runs[x] for code, runs in seen for x in _identity_tests(code))

    def _enter(self, frame: FrameType, event: str, value: Any) -> Any:
        code = frame.f_code
        if not _may_call_modules(code.co_filename):
            return None
        _, runs = self._runs.setdefault(id(code), (code, Counter()))

        def count(frame: FrameType, event: str, value: Any) -> None:
            if event == "opcode":
                runs[frame.f_lasti] += 1

        frame.f_trace, frame.f_trace_opcodes = count, True
        return count


@functools.lru_cache(maxsize=4096)
def _identity_tests(code: CodeType) -> list[int]:
    pairs = pairwise(dis.get_instructions(code))
    return [x.offset for last, x in pairs if x.opname == "IS_OP" and "LOAD_FAST" in last.opname]


@functools.cache
def _may_call_modules(file: str) -> bool:
    is_pythons = file.startswith(_PYTHONS_OWN) and "-packages" not in file
    return not is_pythons and not is_library(file)
