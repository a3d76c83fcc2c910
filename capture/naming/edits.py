"""Rewrites the user's lines so that they give the program to which a plan added remat.

For NNX and Linen, a call becomes a lambda of the module. With remat on both of its modules,

    x = self.mlp(self.norm(x), rngs, mode="train")

becomes

    x = nnx.remat(lambda m, arg0, rngs: m(arg0, rngs, mode="train"))(self.mlp, NORM, rngs)

where NORM is `nnx.remat(lambda m: m(x))(self.norm)`. State is passed, so that its changes come
back, and so is a computed array, so that it is not computed again. The rest stays in the lambda,
where a flag is still a flag. A line gets no code unless all its calls are known to come out right.
"""

import ast
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from nnxprof.capture.naming.call_sites import CallSite, Kind, owner_of
from nnxprof.capture.naming.source_files import SourceFile, Span
from nnxprof.processing.format.record import RematSite

_INERT = (ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.keyword, ast.Load)
_EFFECTS = (ast.Call, ast.Await, ast.Yield, ast.YieldFrom)


class _Unsure(Exception):
    """The code would not be known to give the planned program."""


def edits_of(sites: Iterable[CallSite]) -> Iterator[RematSite]:
    """One for each statement, in the order of their lines."""
    by_line: dict[tuple[str, int], list[CallSite]] = defaultdict(list)
    for site in sites:
        line = site.file.statement_at(site.line)[0] if site.node else site.line
        by_line[site.file.path, line].append(site)
    for (path, line), here in sorted(by_line.items()):
        wrapped = {
            module: (site.framework.remat.usual_name, policy)
            for site in here
            for module, policy in site.policies.items()
        }
        doubt = next((site.doubt for site in here if site.doubt), None)
        words = RematSite(f"{os.path.basename(path)}:{line}" if line else None, wrapped, doubt)
        try:
            yield words if doubt else _Rewriter(here[0].file).with_code(words, line, here)
        except Exception:  # Whatever went wrong, the words hold.
            yield words


class _Rewriter:
    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._imports: dict[str, None] = {}

    def with_code(self, words: RematSite, line: int, sites: Sequence[CallSite]) -> RematSite:
        _, span = self._file.statement_at(line)
        outermost_first = sorted(sites, key=self._order)
        old = self._file.on_one_line(span, self._text(span, []))
        new = self._file.on_one_line(span, self._text(span, outermost_first))
        if not old or not new or "`" in old or not old.isprintable():
            raise _Unsure
        return replace(words, old=old, new=new, imports=tuple(self._imports))

    def _order(self, site: CallSite) -> tuple[int, int]:
        start, end = self._replaced(site)
        return start, -end

    def _replaced(self, site: CallSite) -> Span:
        node = site.node if site.framework.remat.takes_module else site.callee
        if node is None or site.node is None:
            raise _Unsure
        return self._file.span_of(node)

    def _text(self, span: Span, sites: Sequence[CallSite]) -> str:
        """The source in `span`, with remat on those of `sites` that are in it."""
        (position, end), pieces = span, []
        for number, site in enumerate(sites):
            start, stop = self._replaced(site)
            if position <= start and stop <= end:
                pieces.append(self._file.data[position:start].decode())
                pieces.append(self._wrapped(site, sites[number + 1 :]))
                position = stop
        return "".join(pieces) + self._file.data[position:end].decode()

    def _wrapped(self, site: CallSite, inner: Sequence[CallSite]) -> str:
        remat, (policy,) = site.framework.remat, set(site.policies.values())
        function = f"{self._name(site, remat.library, remat.alias)}.{remat.function}"
        if policy:
            policy = f", policy={self._name(site, 'jax', 'jax')}{policy.removeprefix('jax')}"
        if not remat.takes_module:  # It traces every array, and leaves the rest as it is.
            if {"concrete", "unsorted"} & site.results.union(*site.arguments.values()):
                raise _Unsure
            return f"{function}({self._text(self._replaced(site), inner)}{policy})"
        if not site.results <= {"traced", "state"}:
            raise _Unsure
        as_lambda, given = self._lambda(site, inner)
        return f"{function}({as_lambda}{policy})({given})"

    def _lambda(self, site: CallSite, inner: Sequence[CallSite]) -> tuple[str, str]:
        """A function that makes the call, and the arguments to give it."""
        assert site.node
        assert site.callee
        taken = {x.id for x in ast.walk(site.node) if isinstance(x, ast.Name)}
        module = next(x for x in ("m" + "_" * n for n in count()) if x not in taken)
        unused = (x for x in map("arg{}".format, count()) if x not in taken)
        owner = owner_of(site.callee, site.method)
        passed, inside = {module: self._text(self._file.span_of(owner), inner)}, []
        if site.modules == {"read-only"}:
            library = self._name(site, site.framework.remat.library, site.framework.remat.alias)
            passed[module] = f"{library}.clone({passed[module]})"
        elif "read-only" in site.modules:
            raise _Unsure
        nodes: list[ast.expr | ast.keyword] = [*site.node.args, *site.node.keywords]
        has_read = False
        for node in sorted(nodes, key=self._file.span_of):
            text = self._text(self._file.span_of(node), inner)
            if not _is_passed(node, site.arguments[node]):
                has_read |= not _is_inert(node)
                inside.append(text)
                continue
            if has_read and _has_effects(node):
                raise _Unsure  # It would run before an earlier argument is read.
            value = node.value if isinstance(node, ast.keyword) else node
            name = value.id if isinstance(value, ast.Name) else next(unused)
            if isinstance(node, ast.Starred):
                prefix, passed[name] = "*", f"[{text}]"
            elif isinstance(node, ast.keyword) and node.arg is None:
                prefix, passed[name] = "**", f"{{{text}}}"
            else:
                prefix = f"{node.arg}=" if isinstance(node, ast.keyword) else ""
                passed[name] = self._text(self._file.span_of(value), inner)
            inside.append(prefix + name)
        method = "" if site.method == "__call__" else f".{site.method}"
        call = f"{module}{method}({', '.join(inside)})"
        return f"lambda {', '.join(passed)}: {call}", ", ".join(passed.values())

    def _name(self, site: CallSite, library: str, alias: str) -> str:
        """What this file calls a library. If it has no name for it, an import is asked for."""
        nodes = list(ast.walk(self._file.tree))
        assigned = {x.id for x in nodes if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
        assigned |= {x.arg for x in nodes if isinstance(x, ast.arg)}
        for function in (x for x in nodes if isinstance(x, ast.FunctionDef)):
            if function.lineno <= site.line <= (function.end_lineno or 0):
                imported = (x for x in ast.walk(function) if isinstance(x, ast.alias))
                assigned |= {x.asname or x.name.partition(".")[0] for x in imported}
        for name, value in site.names.items():
            if value is sys.modules[library] and name not in assigned:
                return name
        if alias in assigned or alias in site.names:
            raise _Unsure
        package, _, name = library.rpartition(".")
        statement = f"from {package} import {name}" if package else f"import {name}"
        self._imports[statement if name == alias else f"{statement} as {alias}"] = None
        return alias


def _is_passed(node: ast.AST, kinds: set[Kind]) -> bool:
    """Whether an argument goes through the remat. Otherwise it is evaluated in the lambda."""
    if any(isinstance(x, ast.NamedExpr) for x in ast.walk(node)):
        raise _Unsure  # It could rebind a name that the lambda reads later.
    is_computed = _has_effects(node) or ("traced" in kinds and not _is_inert(node))
    if not is_computed and kinds.isdisjoint({"state", "read-only"}):
        return False
    if not kinds <= {"traced", "state"}:
        raise _Unsure  # The remat would trace its flags, or refuse its strings.
    return True


def _is_inert(node: ast.AST) -> bool:
    """Whether it computes nothing. An attribute may, as `x.T` does."""
    return all(isinstance(x, _INERT) for x in ast.walk(node))


def _has_effects(node: ast.AST) -> bool:
    return any(isinstance(x, _EFFECTS) for x in ast.walk(node))
