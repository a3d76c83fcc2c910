"""Moves names onto a jaxpr and off it. Its equations and constants stay what they were."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nnxprof.capture.internals import private_tracing
from nnxprof.capture.internals.private_tracing import is_jaxpr, name_stack_of, with_name_stack
from nnxprof.capture.naming.registry import RootScope
from nnxprof.processing.format.scope_syntax import without_our_syntax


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
    return private_tracing.with_equations(jaxpr, equations)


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
    """Takes our scopes out of jaxprs. What they share is worked out once, and stays shared."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, Any]] = {}  # With the original, to keep its id.

    def unnamed(self, jaxpr: Any) -> Any:
        """`jaxpr` itself, if it has none of our scopes."""
        if id(jaxpr) not in self._done:
            equations = [self._equation(each) for each in jaxpr.eqns]
            is_same = all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True))
            changed = jaxpr if is_same else private_tracing.with_equations(jaxpr, equations)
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
