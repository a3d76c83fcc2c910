"""Reads the user's source, to find the running expression, what made its callee, and edits.

Nothing is ever written to a file. An edit is a `Patch`, and is only printed.
"""

import ast
import dis
import inspect
import io
import linecache
import os
import re
import sys
import tokenize
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from types import CodeType
from typing import Any, NamedTuple

Span = tuple[int, int]  # In bytes of UTF-8, as Python counts columns.
Node = ast.expr | ast.keyword
Render = Callable[[Node], str]  # Gives a node's text, with the patches that lie inside it.

_IMPORTS = {
    "eqx": "import equinox as eqx",
    "functools": "import functools",
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "nnx": "from flax import nnx",
}
_MOST_STEPS = 4  # How many assignments are followed from a name to its value.


class Unsure(Exception):
    """An edit's code is not certain to give the planned program, so only words are printed."""


class Patch(NamedTuple):
    """New text for one expression."""

    node: ast.expr
    write: Callable[[Render], str]
    # Of several patches to one expression, the deepest is made first, and then the earliest.
    depth: int = 0


class SourceFile:
    """The text of a user's file, for a plan that prints an edit to it."""

    def __init__(self, path: str) -> None:
        linecache.checkcache(path)
        self.path, self._lines = path, linecache.getlines(path)
        self._starts = [0, *accumulate(len(line.encode()) for line in self._lines)]
        self.data = "".join(self._lines).encode()
        self._patches: list[Patch] = []  # Those of the edits so far.

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.data.decode())
        except SyntaxError:
            return ast.Module([], [])

    def place(self, line: int) -> str | None:
        return f"{os.path.basename(self.path)}:{line}" if line else None

    def has(self, running: CodeType) -> bool:
        """Whether the file still has this code. A notebook's cell is taken to be unchanged."""
        return not os.path.exists(self.path) or running in self._codes

    def call_at(self, running: CodeType, position: dis.Positions | None) -> ast.Call | None:
        is_known = position and self.has(running)
        end = (position.end_lineno, position.end_col_offset) if position and is_known else None
        return next((x for x in self._calls if (x.end_lineno, x.end_col_offset) == end), None)

    def definition_of(self, running: CodeType) -> ast.FunctionDef | None:
        for node in self._scopes if self.has(running) else ():
            start = node.name, min(x.lineno for x in (node, *node.decorator_list))
            is_running = start == (running.co_name, running.co_firstlineno)
            if is_running and isinstance(node, ast.FunctionDef):
                return node
        return None

    def calls_of(self, names: Container[str]) -> list[ast.Call]:
        """The calls of these functions or classes, and the partials that bind their arguments."""
        return [x for x in self._calls if _is_one_of(x, names)]

    def makers(self, callee: ast.expr, names: Container[str]) -> list[ast.expr]:
        """Finds the uses of one of `names` that made the value of `callee`.

        For `self.up` and `Linear`, that is the call in `self.up = nnx.Linear(...)`. If that line is
        `self.up = linear(...)`, it is the call that the function `linear` returns. For a function
        it may be a decorator. Each name is looked up in the nearest scope that binds it.
        """
        expressions = [callee]
        for _ in range(_MOST_STEPS):
            inside = [x for each in expressions for x in ast.walk(each)]
            found: list[ast.expr] = [x for x in inside if isinstance(x, ast.Call)]
            found += [x for x in expressions if x in self.decorators and x not in found]
            if found := [x for x in found if _is_one_of(x, names)]:
                return list(dict.fromkeys(found))
            used = (x for x in inside if isinstance(x, ast.Name | ast.Attribute))
            expressions = list(dict.fromkeys(x for each in used for x in self._bound_to(each)))
        return []

    def _bound_to(self, use: ast.Name | ast.Attribute) -> list[ast.expr]:
        scopes = (x for x in self._scopes if x.lineno <= use.lineno <= (x.end_lineno or 0))
        for scope in [*sorted(scopes, key=lambda x: -x.lineno), self.tree]:
            if values := [x for node in ast.walk(scope) for x in _values_for(use, node)]:
                return values
        return []

    def span_of(self, node: Node) -> Span:
        assert node.end_lineno
        assert node.end_col_offset
        start, end = self._starts[node.lineno - 1], self._starts[node.end_lineno - 1]
        return start + node.col_offset, end + node.end_col_offset

    def statement_at(self, line: int) -> tuple[int, Span]:
        """The first line and the span of a statement, or of the heading of a compound one."""
        first = None
        for token in _tokens(self.data.decode()):
            if token.type == tokenize.NEWLINE:
                if first and token.start[0] >= line:
                    return first, (self._starts[first - 1], self._starts[token.start[0]])
                first = None
            elif token.string.strip() and token.type != tokenize.COMMENT:
                first = first or token.start[0]
        raise LookupError(line)

    def edit(self, line: int, patches: Sequence[Patch]) -> tuple[str, str]:
        """Adds patches on top of the earlier edits, and returns the statement before and after."""
        old, new = (self._patched(line, x) for x in (self._patches, [*self._patches, *patches]))
        self._patches += patches
        return old, new

    def _patched(self, line: int, patches: Sequence[Patch]) -> str:
        """The statement at `line` on one line, with the patches that lie inside it applied."""

        def order(patch: Patch) -> tuple[int, ...]:
            start, end = self.span_of(patch.node)
            return start, -end, patch.depth, -patches.index(patch)

        _, span = self.statement_at(line)
        text = self._text(span, sorted(patches, key=order))
        joined, indent = _joined(text), text.removesuffix(text.lstrip())
        is_same = self._meaning(span, f"{indent}{joined}\n") == self._meaning(span, text)
        if not is_same or "`" in joined or not joined.isprintable():
            raise Unsure
        return joined

    def _text(self, span: Span, outermost_first: Sequence[Patch]) -> str:
        (position, end), pieces = span, []
        for number, patch in enumerate(outermost_first):
            start, stop = self.span_of(patch.node)
            if position <= start and stop <= end:
                render = partial(self._rendered, outermost_first[number + 1 :])
                pieces += [self.data[position:start].decode(), patch.write(render)]
                position = stop
        return "".join(pieces) + self.data[position:end].decode()

    def _rendered(self, outermost_first: Sequence[Patch], node: Node) -> str:
        return self._text(self.span_of(node), outermost_first)

    def _meaning(self, span: Span, text: str) -> str:
        before, after = self.data[: span[0]].decode(), self.data[span[1] :].decode()
        return ast.dump(ast.parse(before + text + after))

    @cached_property
    def _calls(self) -> list[ast.Call]:
        return [x for x in ast.walk(self.tree) if isinstance(x, ast.Call)]

    @cached_property
    def _scopes(self) -> list[ast.FunctionDef | ast.ClassDef]:
        return [x for x in ast.walk(self.tree) if isinstance(x, ast.FunctionDef | ast.ClassDef)]

    @cached_property
    def decorators(self) -> set[ast.expr]:
        return {x for scope in self._scopes for x in scope.decorator_list}

    @cached_property
    def _codes(self) -> list[CodeType]:
        codes = [compile(self.tree, self.path, "exec", dont_inherit=True)]
        for code in codes:  # The list grows during the loop.
            codes += [x for x in code.co_consts if isinstance(x, CodeType)]
        return codes


@dataclass(eq=False)
class Site:
    """An expression of the user's that is running, or one of the user's functions."""

    file: SourceFile
    line: int
    names: Mapping[str, Any]  # The globals there.
    node: ast.Call | None = None  # None if the file may differ from the code that runs.
    is_direct: bool = False  # Whether it makes the call itself, and not through a library.

    def makers(self, names: Container[str]) -> list[ast.expr]:
        """See `SourceFile.makers`. The expression may be its own maker, as `scan(f, ...)` is."""
        if self.node is None:
            return []
        is_own = name_of(self.node.func) in names
        return [self.node] if is_own else self.file.makers(self.node.func, names)

    def imports_for(self, code: str) -> list[str]:
        """The import statements that `code` needs and the file lacks."""
        used = (x for x in _IMPORTS if re.search(rf"(?<![\w.]){x}\.", code))
        return [_IMPORTS[x] for x in used if not inspect.ismodule(self.names.get(x))]

    def name_for(self, library: str, alias: str) -> str | None:
        """The name that `library` has here, or None if it can still be imported as `alias`."""
        nodes = list(ast.walk(self.file.tree))
        assigned = {x.id for x in nodes if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
        assigned |= {x.arg for x in nodes if isinstance(x, ast.arg)}
        for function in (x for x in nodes if isinstance(x, ast.FunctionDef)):
            if function.lineno <= self.line <= (function.end_lineno or 0):
                imported = (x for x in ast.walk(function) if isinstance(x, ast.alias))
                assigned |= {x.asname or x.name.partition(".")[0] for x in imported}
        for name, value in self.names.items():
            if value is sys.modules[library] and name not in assigned:
                return name
        if alias in assigned or alias in self.names:
            raise Unsure
        return None


def name_of(node: ast.AST) -> str:
    """The `scan` of `jax.lax.scan`."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _is_one_of(node: ast.expr, names: Container[str]) -> bool:
    """`Dense(...)`, `partial(Dense, ...)` and `nn.remat(Dense)(...)` are all uses of `Dense`."""
    if not isinstance(node, ast.Call):
        return name_of(node) in names
    if isinstance(node.func, ast.Call):
        return name_of(node.func.func) != "partial" and _first(node.func) in names
    return (_first(node) if name_of(node.func) == "partial" else name_of(node.func)) in names


def _first(call: ast.Call) -> str:
    return name_of(call.args[0]) if call.args else ""


def _values_for(use: ast.Name | ast.Attribute, node: ast.AST) -> list[ast.expr]:
    """What `node` binds to the variable or the attribute in `use`, or adds to it."""

    def is_it(target: ast.expr) -> bool:
        if isinstance(target, ast.Tuple | ast.List):
            return any(map(is_it, target.elts))
        if isinstance(target, ast.Subscript):
            return is_it(target.value)
        return type(target) is type(use) and name_of(target) == name_of(use)

    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return [value for x, value in zip(targets, values, strict=False) if is_it(x)]
        case ast.Assign(targets=targets, value=value) if any(map(is_it, targets)):
            return [value]
        case ast.AnnAssign() | ast.AugAssign() if node.value and is_it(node.target):
            return [node.value]
        case ast.For() | ast.comprehension() if is_it(node.target):
            return [node.iter]
        case ast.Call(func=ast.Attribute(attr="append" | "extend", value=owner)) if is_it(owner):
            return node.args
        case ast.FunctionDef(name=name) if name == name_of(use):
            return [*node.decorator_list, *results_of(node)]
        case ast.keyword(arg=name) if name == name_of(use) and isinstance(use, ast.Attribute):
            return [node.value]  # A field of a Linen module.
    return []


def results_of(function: ast.AST) -> list[ast.expr]:
    """The expressions in a function's `return` statements."""
    found = []
    for node in ast.iter_child_nodes(function):
        if isinstance(node, ast.Return) and node.value:
            found.append(node.value)
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
            found += results_of(node)
    return found


def with_keywords(node: ast.expr, **values: str) -> Patch:
    """Sets keywords of a call, or of a decorator that is only a name."""

    def write(render: Render) -> str:
        text = _joined(render(node))
        if not text.endswith(")"):  # JAX's remat is the one decorator that must have its function.
            is_bare = name_of(node) in ("checkpoint", "remat") and not text.startswith("nnx.")
            text = f"functools.partial({text})" if is_bare else f"{text}()"
        for name, value in values.items():
            text = _with_keyword(text.encode(), name, value)
        return text

    return Patch(node, write, depth=1)


def _with_keyword(text: bytes, name: str, value: str) -> str:
    call = ast.parse(text, mode="eval").body
    assert isinstance(call, ast.Call)
    given = {x.arg: x for x in call.keywords}
    if keyword := given.get(name) or given.get(None):
        old = text[keyword.value.col_offset : keyword.value.end_col_offset].decode()
        # Unpacked keywords may have this one among them.
        new = f"{name}={value}" if keyword.arg else f"**dict({old}, {name}={value})"
        return text[: keyword.col_offset].decode() + new + text[keyword.end_col_offset :].decode()
    opening = text.decode()[:-1].rstrip(", ")
    return f"{opening}{'' if opening.endswith('(') else ', '}{name}={value})"


def wrapped(node: ast.expr, template: str, depth: int = 0) -> Patch:
    """Puts an expression at the `{}` of a template such as "f({})" or "{}.astype(dtype)"."""

    def write(render: Render) -> str:
        text = render(node)
        is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
        is_bare_tuple = isinstance(node, ast.Tuple)
        has_to_group = is_bare_tuple or (template.startswith("{}") and not is_atom)
        return template.replace("{}", f"({text})" if has_to_group else text)

    return Patch(node, write, depth)


def _joined(text: str) -> str:
    """The text on one line, without its comments."""
    lines = text.strip().split("\n")
    for token in _tokens(text.strip()):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = token.line[: token.start[1]]
    joined = ""
    for line in filter(None, (x.removesuffix("\\").strip() for x in lines)):
        is_tight = not joined or joined.endswith(("(", "[", "{")) or line[0] in ")]}."
        joined += line if is_tight else f" {line}"
    return joined


def _tokens(text: str) -> Iterator[tokenize.TokenInfo]:
    return tokenize.generate_tokens(io.StringIO(text).readline)
