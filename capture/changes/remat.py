"""`remat`: runs chosen modules' calls under `jax.checkpoint`, or gives a remat another policy."""

import ast
import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, Self

import jax

from nnxprof.capture.changes.call_sites import CallCounts, CallSite, Kind, owner_of
from nnxprof.capture.changes.change import Change, Planned, on_this_thread
from nnxprof.capture.changes.source import Patch, Render, Unsure, with_keywords
from nnxprof.capture.internals import private_aot, private_jax
from nnxprof.capture.internals.hooks import Hook
from nnxprof.capture.naming.callers import is_library, users_frame
from nnxprof.capture.naming.changing import Invocation, Proceed
from nnxprof.capture.naming.framework import Framework, Invoke
from nnxprof.capture.naming.stack import thread_state
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import known_path, pattern_of
from nnxprof.processing.findings.recompute import kept_by_policy, uses_remat
from nnxprof.processing.format.record import ChangeRecord, RematSite

Policy = str | Callable[..., Any]

_DOTS = "dots_with_no_batch_dims_saveable"  # It keeps the layers' matmuls, and no attention scores.
_READY_MADE = (_DOTS, "dots_saveable", "everything_saveable", "nothing_saveable")
_CUSTOM = "your_policy"
_INERT = (ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Dict, ast.Starred, ast.keyword, ast.Load)
_EFFECTS = (ast.Call, ast.Await, ast.Yield, ast.YieldFrom)


_REMATS = ("checkpoint", "filter_checkpoint", "remat")
_LEAST_RECOMPUTED = 0.03  # A fraction of the modules' time.


@dataclass(eq=False)
class RematPolicy(Change):
    """Gives the step's own remat another policy."""

    code = "remat"
    answers = ("recompute",)
    if_unused = "The step has no remat with another policy."

    policy: str

    @classmethod
    def is_worth_trying(cls, plan: Planned) -> bool:
        return plan.lacks_memory or plan.share_of("recompute") > _LEAST_RECOMPUTED

    @classmethod
    def ways(cls, plan: Planned) -> Iterator[Self]:
        if not uses_remat.of(plan.program) or plan.memory.added_remat:
            return
        if plan.lacks_memory:
            yield cls("nothing_saveable")
            return
        # With no remat at all, Linen would give the parameters other names.
        yield cls("everything_saveable")
        if kept := kept_by_policy.of(plan.program):
            yield cls(kept.policy)

    def summary(self) -> str:
        kept = {
            "nothing_saveable": "nothing",
            "everything_saveable": "everything, which turns it off",
        }
        return f"Have remat keep {kept.get(self.policy, 'the results of its matmuls')}"

    def hooks(self) -> list[Hook]:
        return [private_aot.remat_policy_hook(on_this_thread, self._policy_for)]

    def _policy_for(self, policy: Any) -> Any:
        codes = (frame.f_code for frame in private_jax.calling_frames())
        is_added = Remat._run.__code__ in takewhile(lambda x: is_library(x.co_filename), codes)
        chosen, code = _as_jaxs(self.policy), _as_code(self.policy)
        if is_added or chosen is (policy or jax.checkpoint_policies.nothing_saveable):
            return policy
        site = self.sources.here()
        makers = site.makers(_REMATS)
        if not makers and site.node and site.node.args:  # As in `scan(layer, ...)`.
            makers = site.file.makers(site.node.args[0], _REMATS)
        patch = functools.partial(with_keywords, policy=code)
        self.note(site, f"give the remat `policy={code}`", makers, patch, code=code)
        return chosen


@dataclass(eq=False)
class Remat(Change):
    """Adds remat to modules' calls."""

    code = "remat"
    if_unused = "The step has no remat to change, and does not lack memory for a backward pass."
    repeats_calls = True

    wanted: Mapping[str, Policy]
    is_given: bool = True  # Whether it is from `add_remat=`, which a tuning does not list.

    def __post_init__(self) -> None:
        for path, policy in self.wanted.items():
            is_named = isinstance(policy, str) and policy in ("full", "dots", *_READY_MADE)
            if not isinstance(path, str) or not (is_named or callable(policy)):
                raise NnxprofError(
                    f'add_remat has {path!r}: {policy!r}. Map each module\'s path to "full", '
                    '"dots" or a policy from `jax.checkpoint_policies`.'
                )
        self._wanted = {path.strip("/"): policy for path, policy in self.wanted.items()}
        self._called: dict[str, None] = {}
        self._added: dict[str, str] = {}  # For each wrapped module, the wanted path that chose it.
        self._sites: dict[tuple[str, Any], CallSite] = {}  # By file and position.
        self.counts = CallCounts()
        self._failure: tuple[str, Exception] | None = None
        self.sites: tuple[RematSite, ...] = ()  # The edits, which `finish` sets.

    @property
    def policies(self) -> dict[str, str]:
        """The added policies by path. A pattern is expanded if it also matches other modules."""
        missed = [path for path in self._called if path not in self._added]
        policies: dict[str, str] = {}
        for wanted, policy in self._wanted.items():
            paths = [path for path, chooser in self._added.items() if chooser == wanted]
            is_whole = paths and not any(_matches(wanted, path) for path in missed)
            policies |= dict.fromkeys([wanted] if is_whole else paths, _name_of(policy))
        return policies

    @classmethod
    def is_worth_trying(cls, plan: Planned) -> bool:
        return plan.lacks_memory

    @classmethod
    def ways(cls, plan: Planned) -> Iterator[Self]:
        """Yields an empty choice, as `Planner.with_auto_remat` picks modules and policies."""
        trains = plan.capture.everything.has_phase("backward")
        if trains and plan.lacks_memory and not plan.memory.added_remat:
            yield cls({})

    def summary(self) -> str:
        return "Add remat"

    def in_force(self) -> AbstractContextManager[object]:
        return self.counts.counting()

    def on_call(self, called: Invocation, proceed: Proceed, args: Any, kwargs: Any) -> Any:
        """Puts a chosen call under remat. That call then comes here again, from inside it."""
        call, self._called[called.path] = called.call, None
        # A Linen module's call of its own `__call__` is no new call.
        is_inside = any(x.is_rematerialised and x.node is call.node for x in thread_state.calls)
        if called.invoke is None or (is_inside and not called.framework.holds_state):
            return proceed(args, kwargs)
        call.is_rematerialised, self.is_repeating = self.is_repeating, False
        if call.is_rematerialised or not any(_matches(x, called.path) for x in self._wanted):
            return proceed(args, kwargs)
        return self._run(called, called.invoke, args, kwargs)

    def _run(self, called: Invocation, invoke: Invoke, args: Any, kwargs: Any) -> Any:
        (call, framework, method, *_), path = called, called.path
        # A path with fewer stars outranks one with more.
        wanted = min((x for x in self._wanted if _matches(x, path)), key=lambda x: x.count("*"))
        policy = self._wanted[wanted]
        try:
            site = self._site(framework, call.module, method, args, kwargs)
            site.policies[path] = _as_code(policy)
            self.is_repeating = True
            checked = functools.partial(self._checked, framework, invoke, (args, kwargs))
            result = framework.rematerialised(call.module, checked, args, kwargs, _as_jaxs(policy))
            site.results |= site.kinds(result)
        except Exception as error:  # The hook that called us goes on without remat.
            self._failure = self._failure or (path, error)
            raise
        finally:
            self.is_repeating = False
        self._added[path] = wanted
        return result

    def _checked(
        self, framework: Framework, invoke: Invoke, given: Any, module: Any, *copies: Any
    ) -> Any:
        """Makes the call inside the remat, and raises if it needs its original arguments."""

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

    def finish(self) -> ChangeRecord | None:
        """Puts the edits in `sites`, or raises if a wanted remat was not added."""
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
        self.sites = tuple(_edits(self._sites.values()))
        return None if self.is_given else ChangeRecord(self.code, self.summary(), self.exact)

    def _site(
        self, framework: Framework, module: Any, method: str, args: Any, kwargs: Any
    ) -> CallSite:
        """Notes the call at the user's expression. A fault here costs only the edit's code."""
        frame, is_direct = users_frame()
        new = CallSite(**vars(self.sources.of_frame(frame)), framework=framework)
        if frame is None:
            return self._sites.setdefault(("", None), new)
        position = inspect.getframeinfo(frame, 0).positions
        site = self._sites.setdefault((new.file.path, position), new)
        try:
            site.note(frame, position, is_direct, module, method, (args, kwargs))
        except Exception:
            site.node = None
        return site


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


def _edits(sites: Iterable[CallSite]) -> Iterator[RematSite]:
    """Yields one edit for each statement, in the order of their lines."""
    by_line: dict[tuple[str, int], list[CallSite]] = defaultdict(list)
    for site in sites:
        line = site.file.statement_at(site.line)[0] if site.node else site.line
        by_line[site.file.path, line].append(site)
    for (_, line), here in sorted(by_line.items()):
        wrapped = {
            module: (site.framework.remat.usual_name, policy)
            for site in here
            for module, policy in site.policies.items()
        }
        doubt = next((site.doubt for site in here if site.doubt), None)
        words = RematSite(here[0].file.place(line), wrapped, doubt)
        try:
            yield words if doubt else _Rewriter().with_code(words, line, here)
        except Exception:  # Whatever went wrong, the edit in words is still right.
            yield words


class _Rewriter:
    """Rewrites the user's lines so that they give the program to which a plan added remat.

    For NNX and Linen, a call becomes a lambda of the module. With remat on both of its modules,

        x = self.mlp(self.norm(x), rngs, mode="train")

    becomes

        x = nnx.remat(lambda m, arg0, rngs: m(arg0, rngs, mode="train"))(self.mlp, NORM, rngs)

    where NORM is `nnx.remat(lambda m: m(x))(self.norm)`. State is passed, so that its changes come
    back, and so is a computed array, so that it is not computed again. The rest stays in the
    lambda, where a flag is still a flag.

    A line gets words in place of code unless all its calls are known to come out right. They are
    not if:

    - the line also makes calls with another policy or none;
    - other code makes the call, or an expression chooses the module;
    - an argument can be neither passed through the remat nor left inside it;
    - an NNX or Linen result holds more than arrays and state;
    - an unsorted dict would pass through the remat;
    - the policy takes arguments or is the user's own;
    - the file has changed since it was imported.
    """

    def __init__(self) -> None:
        self._imports: dict[str, None] = {}

    def with_code(self, words: RematSite, line: int, sites: Sequence[CallSite]) -> RematSite:
        patches = [Patch(_replaced(x), functools.partial(self._wrapped, x), 2) for x in sites]
        old, new = sites[0].file.edit(line, patches)
        return words.replace(old=old, new=new, imports=tuple(self._imports))

    def _wrapped(self, site: CallSite, render: Render) -> str:
        remat, (policy,) = site.framework.remat, set(site.policies.values())
        function = f"{self._name(site, remat.library, remat.alias)}.{remat.function}"
        if policy:
            policy = f", policy={self._name(site, 'jax', 'jax')}{policy.removeprefix('jax')}"
        if not remat.takes_module:  # It traces every array, and leaves the rest as it is.
            if {"concrete", "unsorted"} & site.results.union(*site.arguments.values()):
                raise Unsure
            return f"{function}({render(_replaced(site))}{policy})"
        if not site.results <= {"traced", "state"}:
            raise Unsure
        as_lambda, given = self._lambda(site, render)
        return f"{function}({as_lambda}{policy})({given})"

    def _lambda(self, site: CallSite, render: Render) -> tuple[str, str]:
        """The source of a lambda that makes the call, and of the arguments to give it."""
        assert site.node
        assert site.callee
        taken = {x.id for x in ast.walk(site.node) if isinstance(x, ast.Name)}
        module = next(x for x in ("m" + "_" * n for n in count()) if x not in taken)
        unused = (x for x in map("arg{}".format, count()) if x not in taken)
        owner = owner_of(site.callee, site.method)
        passed, inside = {module: render(owner)}, []
        if site.modules == {"read-only"}:
            library = self._name(site, site.framework.remat.library, site.framework.remat.alias)
            passed[module] = f"{library}.clone({passed[module]})"
        elif "read-only" in site.modules:
            raise Unsure
        nodes: list[ast.expr | ast.keyword] = [*site.node.args, *site.node.keywords]
        has_read = False
        for node in sorted(nodes, key=site.file.span_of):
            text = render(node)
            if not _is_passed(node, site.arguments[node]):
                has_read |= not _is_inert(node)
                inside.append(text)
                continue
            if has_read and _has_effects(node):
                raise Unsure  # It would run before an earlier argument is read.
            value = node.value if isinstance(node, ast.keyword) else node
            name = value.id if isinstance(value, ast.Name) else next(unused)
            if isinstance(node, ast.Starred):
                prefix, passed[name] = "*", f"[{text}]"
            elif isinstance(node, ast.keyword) and node.arg is None:
                prefix, passed[name] = "**", f"{{{text}}}"
            else:
                prefix = f"{node.arg}=" if isinstance(node, ast.keyword) else ""
                passed[name] = render(value)
            inside.append(prefix + name)
        method = "" if site.method == "__call__" else f".{site.method}"
        call = f"{module}{method}({', '.join(inside)})"
        return f"lambda {', '.join(passed)}: {call}", ", ".join(passed.values())

    def _name(self, site: CallSite, library: str, alias: str) -> str:
        """The file's name for a library. If it has none, the edit gets an import."""
        if known := site.name_for(library, alias):
            return known
        package, _, name = library.rpartition(".")
        statement = f"from {package} import {name}" if package else f"import {name}"
        self._imports[statement if name == alias else f"{statement} as {alias}"] = None
        return alias


def _replaced(site: CallSite) -> ast.expr:
    node = site.node if site.framework.remat.takes_module else site.callee
    if node is None or site.node is None:
        raise Unsure
    return node


def _is_passed(node: ast.AST, kinds: set[Kind]) -> bool:
    """Whether an argument goes through the remat. Otherwise it is evaluated in the lambda."""
    if any(isinstance(x, ast.NamedExpr) for x in ast.walk(node)):
        raise Unsure  # It could rebind a name that the lambda reads later.
    is_computed = _has_effects(node) or ("traced" in kinds and not _is_inert(node))
    if not is_computed and kinds.isdisjoint({"state", "read-only"}):
        return False
    if not kinds <= {"traced", "state"}:
        raise Unsure  # The remat would trace its flags, or refuse its strings.
    return True


def _is_inert(node: ast.AST) -> bool:
    """Whether an expression computes nothing. An attribute may compute, as `x.T` does."""
    return all(isinstance(x, _INERT) for x in ast.walk(node))


def _has_effects(node: ast.AST) -> bool:
    return any(isinstance(x, _EFFECTS) for x in ast.walk(node))
