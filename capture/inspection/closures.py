"""Makes arguments of the models that a function reaches through its closure or its globals.

Left where they are, their weights would be constants: no gradient, no abstract values, and an
error at the first change of state.
"""

import dataclasses
import dis
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

import jax

from nnxprof.capture.internals.imported import nnx
from nnxprof.processing.program.arguments import model_arguments


def lift_models(function: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A function that takes those models as more keyword arguments, and the models by name."""
    if type(function) is not FunctionType:
        return function, {}
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    reached = {name: function.__globals__.get(name) for name in _global_names(code)}
    for name, cell in cells.items():
        with suppress(ValueError):  # Not assigned yet.
            reached[name] = cell.cell_contents
    own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    models = {name: x for name, x in reached.items() if name not in own and _is_model(name, x)}
    if not models:
        return function, {}
    names = list(models)

    @functools.wraps(function)
    def lifted(*args: Any, **kwargs: Any) -> Any:
        given = {name: kwargs.pop(name) for name in names}
        closure = tuple(CellType(given[x]) if x in given else cell for x, cell in cells.items())
        namespace = function.__globals__ | {x: given[x] for x in given if x not in cells}
        copy = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy(*args, **kwargs)

    return lifted, models


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _is_model(name: str, value: Any) -> bool:
    if isinstance(value, nnx.Pytree | nnx.Variable):
        return True
    if not isinstance(value, Mapping) and not dataclasses.is_dataclass(value):
        return False
    with suppress(TypeError, ValueError):  # Keys that cannot be sorted.
        arrays = (path for path, leaf in jax.tree.leaves_with_path(value) if hasattr(leaf, "dtype"))
        return bool(model_arguments(name + jax.tree_util.keystr(path) for path in arrays))
    return False
