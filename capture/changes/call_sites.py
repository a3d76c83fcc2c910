"""Records the calls that a plan puts under remat, for each expression in the user's code."""

import ast
import dis
import functools
import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, Literal

import jax
import numpy as np

from nnxprof.capture.changes.source import Site
from nnxprof.capture.naming import callers
from nnxprof.capture.naming.framework import Framework
from nnxprof.processing.format.record import RematDoubt

# The kinds of leaf in an argument or a result. They matter because a remat would make a concrete
# array traced, and an unsorted dict sorted.
Kind = Literal["state", "read-only", "traced", "concrete", "static", "unsorted"]

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


@dataclass(eq=False, kw_only=True)
class CallSite(Site):
    """An expression such as `self.attn(self.norm(x), rngs=rngs)`, and all the calls it makes."""

    framework: Framework
    policies: dict[str, str] = field(default_factory=dict)  # As code, by the module's path.
    calls: int = 0
    doubt: RematDoubt | None = None
    callee: ast.expr | None = None  # The expression for the module, or for its method.
    method: str = "__call__"
    arguments: dict[ast.AST, set[Kind]] = field(default_factory=lambda: defaultdict(set))
    modules: set[Kind] = field(default_factory=set)
    results: set[Kind] = field(default_factory=set)

    def note(
        self,
        frame: FrameType,
        position: Any,
        is_direct: bool,
        module: Any,
        method: str,
        arguments: Any,
    ) -> None:
        """Notes that `frame` calls a module's method, directly or else through a library."""
        self.calls += 1
        if self.calls == 1:
            self.node = self.file.call_at(frame.f_code, position)
        if self.node is None:
            return
        variables = frame.f_builtins | frame.f_globals | callers.variables_of(frame)
        values = functools.partial(_values, variables)
        callee, self.method = self.node.func, method
        while not self.framework.remat.takes_module and (mapped := _mapped(callee, values)):
            callee, is_direct = mapped, True
        self.callee, owner = callee, owner_of(callee, method)
        given = _given(self.node, *arguments)
        # In `getattr(self.codec, mode)(x)`, what is called is a method and not the module.
        is_method = owner is callee and method != "__call__" and self.framework.remat.takes_module
        is_module = not is_method and _gives(owner, module, values, self.node)
        if not is_direct or given is None or not is_module:
            self.doubt = "indirect"
        self.modules |= self.kinds(module)
        for node, value in (given or {}).items():
            is_unpacked = isinstance(node, ast.keyword) and not node.arg
            self.arguments[node] |= self.kinds(list(value.values()) if is_unpacked else value)

    def kinds(self, value: Any) -> set[Kind]:
        def is_state(leaf: Any) -> bool:
            return self.framework.remat.takes_module and self.framework.is_state(leaf)

        def kind(leaf: Any) -> Kind:
            if is_state(leaf):
                return "read-only" if self.framework.is_read_only(leaf) else "state"
            if isinstance(leaf, jax.core.Tracer):
                return "traced"
            return "concrete" if isinstance(leaf, jax.Array | np.ndarray | np.generic) else "static"

        def is_leaf(node: Any) -> bool:
            if type(node) is dict and list(node) != sorted(node):
                found.add("unsorted")
            return is_state(node)

        found: set[Kind] = set()
        found.update(map(kind, jax.tree.leaves(value, is_leaf=is_leaf)))
        return found


def owner_of(callee: ast.expr, method: str) -> ast.expr:
    """The `self.embed` of `self.embed.attend`."""
    return callee.value if isinstance(callee, ast.Attribute) and callee.attr == method else callee


def _given(call: ast.Call, args: Any, kwargs: Any) -> dict[ast.AST, Any] | None:
    """Each argument's value by its node, or None if a `partial` or the like changed them."""
    positional, named = list(args), dict(kwargs)
    stars = [n for n, x in enumerate(call.args) if isinstance(x, ast.Starred)]
    if len(stars) == 1:
        starred = slice(stars[0], stars[0] + len(args) - len(call.args) + 1)
        positional[starred] = [positional[starred]]
    keywords = [x for x in call.keywords if x.arg]
    unpacked = [x for x in call.keywords if not x.arg]
    given: dict[ast.AST, Any] = {x: named.pop(x.arg, None) for x in keywords}
    if len(stars) > 1 or len(positional) != len(call.args) or (named and not unpacked):
        return None
    return given | dict(zip(call.args, positional, strict=True)) | dict.fromkeys(unpacked, named)


_Values = Callable[[ast.expr], list[Any]]


def _mapped(callee: ast.expr, values: _Values) -> ast.expr | None:
    """The `layer` of `jax.vmap(layer)`."""
    maps = jax.vmap, getattr(sys.modules.get("equinox"), "filter_vmap", jax.vmap)
    if isinstance(callee, ast.Call) and callee.args:
        is_map = any(x is each for x in values(callee.func) for each in maps)
        return callee.args[0] if is_map else None
    return None


def _gives(owner: ast.expr, module: Any, values: _Values, call: ast.Call) -> bool:
    """Whether `owner` evaluates to the module. Frames cannot tell, as a `partial` has none."""
    if not isinstance(owner, ast.Call):
        return any(x is module for x in values(owner))
    makers = values(owner.func)
    if any(x is type(module) for x in makers):
        return True
    # Such as `nnx.merge(...)`. A `partial` that it returned would have added arguments.
    unpacks = any(isinstance(x, ast.Starred) for x in call.args)
    unpacks |= any(x.arg is None for x in call.keywords)
    is_other = any(x is functools.partial or x is getattr for x in makers)
    return owner is call.func and not unpacks and not is_other


def _values(variables: dict[str, Any], node: ast.expr) -> list[Any]:
    """The values that an expression may have, for any index. None of the user's code runs."""
    match node:
        case ast.Name(id=name):
            return [variables.get(name)]
        case ast.Attribute(value=owner, attr=name):
            return [inspect.getattr_static(x, name, None) for x in _values(variables, owner)]
        case ast.Subscript(value=owner):
            return [item for x in _values(variables, owner) for item in callers.items_in(x)]
    return []


class CallCounts:
    """Counts the calls that each expression of the user's makes while a step is traced.

    In `for layer in self.layers: x = layer(x)`, a layer may be a plain function like `jax.nn.relu`,
    which no hook sees. Only a count shows that remat was added to every call that the line makes.
    """

    def __init__(self) -> None:
        # Each code object and its instructions' runs. The key is its id, as it is slow to hash.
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
        if not callers.is_users(code.co_filename):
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
