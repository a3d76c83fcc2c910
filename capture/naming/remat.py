"""Runs chosen modules' calls under `jax.checkpoint`, and gives the edits that would do the same.

Only a plan does this, never a real run.
"""

import ast
import functools
import inspect
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any

import jax

from nnxprof.capture.naming.call_sites import CallCounts, CallSite, Kind, SourceFile, Span, owner_of
from nnxprof.capture.naming.callers import users_frame
from nnxprof.capture.naming.framework import Framework, Invoke
from nnxprof.capture.naming.stack import Call
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import known_path, pattern_of
from nnxprof.processing.format.record import RematSite

Policy = str | Callable[..., Any]

_DOTS = "dots_with_no_batch_dims_saveable"  # It keeps the layers' matmuls, and no attention scores.
_READY_MADE = (_DOTS, "dots_saveable", "everything_saveable", "nothing_saveable")
_CUSTOM = "your_policy"
_INERT = (ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.keyword, ast.Load)
_EFFECTS = (ast.Call, ast.Await, ast.Yield, ast.YieldFrom)


class Remat:
    """What is to be rematerialised in one tracing, and what has been."""

    def __init__(self, wanted: Mapping[str, Policy]) -> None:
        for path, policy in wanted.items():
            is_named = isinstance(policy, str) and policy in ("full", "dots", *_READY_MADE)
            if not isinstance(path, str) or not (is_named or callable(policy)):
                raise NnxprofError(
                    f'add_remat has {path!r}: {policy!r}. Map each module\'s path to "full", '
                    '"dots" or a policy from `jax.checkpoint_policies`.'
                )
        self._wanted = {path.strip("/"): policy for path, policy in wanted.items()}
        self._called: dict[str, None] = {}
        self._added: dict[str, str] = {}  # For each wrapped module, the wanted path that chose it.
        self._files = functools.cache(SourceFile)
        self._sites: dict[tuple[str, Any], CallSite] = {}  # By file and position.
        self.counts = CallCounts()
        self._is_entering = False
        self._failure: tuple[str, Exception] | None = None

    @property
    def policies(self) -> dict[str, str]:
        """Those that were added. A pattern is spelt out if it matches a module that has none."""
        missed = [path for path in self._called if path not in self._added]
        policies: dict[str, str] = {}
        for wanted, policy in self._wanted.items():
            paths = [path for path, chooser in self._added.items() if chooser == wanted]
            is_whole = paths and not any(_matches(wanted, path) for path in missed)
            policies |= dict.fromkeys([wanted] if is_whole else paths, _name_of(policy))
        return policies

    @property
    def is_wanted(self) -> bool:
        return bool(self._wanted)

    def wants(self, call: Call, can_wrap: bool) -> bool:
        """Whether `run` is to make this call. It then comes by again, from inside the remat."""
        self._called[_path_of(call)] = None
        if not can_wrap:
            return False
        call.is_rematerialised, self._is_entering = self._is_entering, False
        is_chosen = any(_matches(wanted, _path_of(call)) for wanted in self._wanted)
        return is_chosen and not call.is_rematerialised

    def run(self, call: Call, method: str, invoke: Invoke, args: Any, kwargs: Any) -> Any:
        path, framework = _path_of(call), call.framework
        assert framework
        # A path with fewer stars outranks one with more.
        wanted = min((x for x in self._wanted if _matches(x, path)), key=lambda x: x.count("*"))
        policy = self._wanted[wanted]
        try:
            site = self._site(framework, call.module, method, args, kwargs)
            site.policies[path] = _as_code(policy)
            self._is_entering = True
            checked = functools.partial(self._checked, framework, invoke, (args, kwargs))
            result = framework.rematerialised(call.module, checked, args, kwargs, _as_jaxs(policy))
            site.results |= site.kinds(result)
        except Exception as error:  # The hook that called us goes on without remat.
            self._failure = self._failure or (path, error)
            raise
        finally:
            self._is_entering = False
        self._added[path] = wanted
        return result

    def _checked(
        self, framework: Framework, invoke: Invoke, given: Any, module: Any, *copies: Any
    ) -> Any:
        """Makes the call inside the remat, and raises if copies of its arguments do not serve."""

        def contents(arguments: Any) -> list[Any]:
            def is_opaque(node: Any) -> bool:  # A used `eqx.nn.State` refuses to be flattened.
                return framework.is_state(node) or type(node).__module__.startswith("equinox.")

            return jax.tree.leaves(arguments, is_leaf=is_opaque)

        before = contents(copies)
        is_parted = len(set(map(id, before))) > len(set(map(id, contents(given))))
        identity_tests = is_parted and self.counts.identity_tests()
        result = invoke(module, *copies)
        if list(map(id, before)) != list(map(id, contents(copies))):
            raise ValueError("It changes a list, a dict or another pytree that it is given.")
        if is_parted and self.counts.identity_tests() > identity_tests:
            raise ValueError("It is given one array twice, and may find that out with `is`.")
        return result

    def sites(self) -> tuple[RematSite, ...]:
        """What to change, once the tracing has ended. It raises if any remat was not added."""
        if self._failure:
            path, error = self._failure
            raise NnxprofError(
                f"{path} cannot run under remat: {str(error).strip().partition(chr(10))[0]} "
                "Choose its parent or its children instead."
            ) from error
        for wanted in self._wanted:
            if not any(_matches(wanted, path) for path in self._called):
                known_path(wanted, dict.fromkeys([*map(pattern_of, self._called), *self._called]))
            if not any(_matches(wanted, path) for path in self._added):
                raise NnxprofError(
                    f"No remat can be added to {wanted}, as in Linen only `__call__` is wrapped. "
                    "Choose its parent or its children instead."
                )
        for (file, position), site in self._sites.items():
            policies = set(site.policies.values())
            if not site.doubt and _CUSTOM in policies:
                site.doubt = "policy"
            if not site.doubt and (
                len(policies) > 1 or self.counts.at(file, position) != site.calls
            ):
                site.doubt = "shared"
        return tuple(edits_of(self._sites.values()))

    def _site(
        self, framework: Framework, module: Any, method: str, args: Any, kwargs: Any
    ) -> CallSite:
        """Notes the call at the user's expression. A fault here costs only the edit's code."""
        frame, is_direct = users_frame()
        if frame is None:
            return self._sites.setdefault(("", None), CallSite(self._files(""), 0, framework))
        file, position = frame.f_code.co_filename, inspect.getframeinfo(frame, 0).positions
        new = CallSite(self._files(file), frame.f_lineno, framework)
        site = self._sites.setdefault((file, position), new)
        try:
            site.note(frame, position, is_direct, module, method, (args, kwargs))
        except Exception:
            site.node = None
        return site


class _Thread(threading.local):
    remat: Remat | None = None


_thread = _Thread()


@contextmanager
def adding(remat: Remat) -> Iterator[None]:
    outer, _thread.remat = _thread.remat, remat if remat.is_wanted else None
    try:
        with remat.counts.counting() if remat.is_wanted else nullcontext():
            yield
    finally:
        _thread.remat = outer


def remat_for(call: Call, *, can_wrap: bool = True) -> Remat | None:
    remat = _thread.remat
    return remat if remat and remat.wants(call, can_wrap) else None


def _path_of(call: Call) -> str:
    return call.model.records.name + call.row.path


def _matches(pattern: str, path: str) -> bool:
    return bool(re.fullmatch("[^/]*".join(map(re.escape, pattern.split("*"))), path))


def _name_of(policy: Policy) -> str:
    if isinstance(policy, str):
        return policy
    names = (x for x in _READY_MADE if getattr(jax.checkpoint_policies, x) is policy)
    return next(names, _CUSTOM)


def _as_jaxs(policy: Policy) -> Any:
    if not isinstance(policy, str):
        return policy
    name = _DOTS if policy == "dots" else policy
    return None if name == "full" else getattr(jax.checkpoint_policies, name)


def _as_code(policy: Policy) -> str:
    name = _DOTS if policy == "dots" else _name_of(policy)
    home = "jax.checkpoint_policies." if name in _READY_MADE else ""
    return "" if name == "full" else home + name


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
    """Rewrites the user's lines so that they give the program to which a plan added remat.

    For NNX and Linen, a call becomes a lambda of the module. With remat on both of its modules,

        x = self.mlp(self.norm(x), rngs, mode="train")

    becomes

        x = nnx.remat(lambda m, arg0, rngs: m(arg0, rngs, mode="train"))(self.mlp, NORM, rngs)

    where NORM is `nnx.remat(lambda m: m(x))(self.norm)`. State is passed, so that its changes come
    back, and so is a computed array, so that it is not computed again. The rest stays in the
    lambda, where a flag is still a flag. A line gets no code unless all its calls are known to come
    out right.
    """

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
        return words.replace(old=old, new=new, imports=tuple(self._imports))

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
