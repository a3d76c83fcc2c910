"""Runs chosen modules' calls under `jax.checkpoint`. Only a plan does this, never a real run."""

import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import jax

from nnxprof.capture.naming.call_counts import CallCounts
from nnxprof.capture.naming.call_sites import CallSite
from nnxprof.capture.naming.callers import users_frame
from nnxprof.capture.naming.edits import edits_of
from nnxprof.capture.naming.framework import Framework, Invoke
from nnxprof.capture.naming.source_files import SourceFile
from nnxprof.capture.naming.stack import Call
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import known_path, pattern_of
from nnxprof.processing.format.record import RematSite

Policy = str | Callable[..., Any]

_DOTS = "dots_with_no_batch_dims_saveable"  # It keeps the layers' matmuls, and no attention scores.
_READY_MADE = (_DOTS, "dots_saveable", "everything_saveable", "nothing_saveable")
_CUSTOM = "your_policy"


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
