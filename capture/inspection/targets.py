"""Turns a model or a function, with its arguments, into a pure function of abstract arrays."""

import dataclasses
import dis
import enum
import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from nnxprof.capture.internals import private_flax, releases
from nnxprof.capture.internals.features import linen, linen_meta, nnx
from nnxprof.capture.jaxprs.primitives import shape_of
from nnxprof.capture.jaxprs.read import Argument
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.program.arguments import model_arguments, role, whole_argument

# Anything else, such as batch statistics and caches, may change. The changes are thrown away.
_READ_ONLY = ("params", "intermediates", "perturbations")

Method = str | Callable[..., Any] | None

_DEEPEST = 4  # How many levels of objects are searched for arrays.
_HOLD_NO_ARRAYS = (numbers.Number, str, bytes, enum.Enum, type, np.dtype, np.generic)


class Inputs:
    """A call's arguments as a flat list of abstract arrays, and back.

    Arrays are traced, NNX objects are copied, and any other value is passed as it is. `model` is
    the name to give the first argument, if that holds the model.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        model: str | None = None,
    ) -> None:
        labels = _parameter_names(function, len(args))
        self.has_model = model is not None
        if model:
            labels[0] = model
        # By name, whether each positional argument holds an NNX object.
        self.positional = dict(zip(labels, map(_holds_nnx, args), strict=True))
        entries, self._structure = jax.tree.flatten_with_path((args, kwargs), is_leaf=_is_nnx)
        leaves = [leaf for _, leaf in entries]
        names = [
            (labels[key.idx] if side.idx == 0 else key.key) + keystr(tuple(rest))
            for (side, key, *rest), _ in entries
        ]
        self._plain = [number for number, leaf in enumerate(leaves) if _is_array(leaf)]
        self._objects = [number for number, leaf in enumerate(leaves) if _is_nnx(leaf)]
        self._static = [None if _is_array(x) or _is_nnx(x) else x for x in leaves]
        self.warnings = opaque_inputs([x for x in self._static if not isinstance(x, np.ndarray)])
        # Split together, so that what they share stays shared.
        objects = [leaves[number] for number in self._objects]
        self._graphdef, state = releases.split_graph(objects)
        held, self._state = jax.tree.flatten(state)
        self._held_static = [None if _is_array(leaf) else leaf for leaf in held]
        self._held = [number for number, leaf in enumerate(held) if _is_array(leaf)]

        self.arrays = [_abstract(leaves[number]) for number in self._plain]
        models = {model} if model else set() if self._objects else model_arguments(names)
        self.arguments = [
            Argument(names[number], role(names[number], [shape_of(array)], models))
            for number, array in zip(self._plain, self.arrays, strict=True)
        ]
        self.arrays += [_abstract(held[number]) for number in self._held]
        self.arguments += _state_arguments(state, [names[number] for number in self._objects])
        # Maps each argument that repeats an array to the argument that holds that array first.
        self.shared: dict[str, str] = {}
        holders: dict[int, str] = {}
        given = [leaves[n] for n in self._plain] + [held[n] for n in self._held]
        for array, argument in zip(given, self.arguments, strict=True):
            if id(array) in holders and not isinstance(array, np.ndarray | np.generic):
                self.shared[whole_argument(argument.name)] = holders[id(array)]
            holders.setdefault(id(array), whole_argument(argument.name))
        boxes, variables = _annotations((args, kwargs), _is_nnx), _annotations(state, None)
        # The PartitionSpec that Flax's metadata gives each array, or None.
        self.annotations = [boxes[number] for number in self._plain]
        self.annotations += [variables[number] for number in self._held]

    def rebuild(self, arrays: Sequence[Any]) -> tuple[Any, Any, Callable[[], list[Any]]]:
        """The args and kwargs that hold `arrays`, and a function that lists the changed state."""
        plain, given = arrays[: len(self._plain)], arrays[len(self._plain) :]
        held = _filled(self._held_static, self._held, given)
        state = jax.tree.unflatten(self._state, held)
        # With no copy, `state` sees each update.
        objects = nnx.merge(self._graphdef, state, copy=False) if self._objects else []
        leaves = _filled(_filled(self._static, self._plain, plain), self._objects, objects)
        args, kwargs = jax.tree.unflatten(self._structure, leaves)

        def changed() -> list[Any]:
            before = set(map(id, given))
            now = jax.tree.leaves(state)
            return [x for x in now if isinstance(x, jax.core.Tracer) and id(x) not in before]

        return args, kwargs, changed


def _filled(template: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    filled = list(template)
    for position, value in zip(positions, values, strict=True):
        filled[position] = value
    return filled


def _state_arguments(state: Any, owners: Sequence[str]) -> Iterator[Argument]:
    def is_variable(value: Any) -> bool:
        return isinstance(value, nnx.Variable)

    for (owner, *path), member in jax.tree.leaves_with_path(state, is_leaf=is_variable):
        name = ".".join([owners[owner.key], *(keystr((key,), simple=True) for key in path)])
        for _ in filter(_is_array, jax.tree.leaves(member)):
            yield Argument(name, "weight" if isinstance(member, nnx.Param) else "state")


def _annotations(tree: Any, is_leaf: Callable[[Any], bool] | None) -> list[Any]:
    """The PartitionSpec that Flax's metadata gives each leaf of `tree`, or None."""

    def is_box(value: Any) -> bool:
        is_own_leaf = bool(is_leaf and is_leaf(value))
        return is_own_leaf or isinstance(value, nnx.Variable | linen_meta.AxisMetadata)

    found: list[Any] = []
    for box in jax.tree.leaves(tree, is_leaf=is_box):
        spec = None
        with suppress(Exception):  # The run may have a use of its own for odd metadata.
            if isinstance(box, nnx.Variable):
                (spec,) = jax.tree.leaves(nnx.get_partition_spec(box))
            elif isinstance(box, linen.LogicallyPartitioned):
                spec = linen.spmd.logical_to_mesh_axes(box.names, box.rules)
            elif isinstance(box, linen.Partitioned):
                spec = box.get_partition_spec()
        found += [spec] * len(jax.tree.leaves(box, is_leaf=is_leaf))
    return found


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*named[:count], *(f"args[{number}]" for number in range(count - len(named)))]


def _is_nnx(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _holds_nnx(value: Any) -> bool:
    return any(map(_is_nnx, jax.tree.leaves(value, is_leaf=_is_nnx)))


def _is_array(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)
    return (
        is_array and not _is_nnx(value) and getattr(value.dtype, "kind", "") not in ("O", "U", "S")
    )


def _abstract(array: Any) -> Any:
    """An abstract array with no buffer. It keeps a committed sharding, which shapes the HLO."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array
    aval = jax.typeof(array)
    is_placed = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    sharding = array.sharding if is_placed and array.committed else None
    return jax.ShapeDtypeStruct(  # type: ignore[no-untyped-call]
        aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
    )


def arrays_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """The arrays among a value's leaves, and inside a leaf such as an unregistered dataclass."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.Array | np.ndarray):
            yield leaf
        elif depth < _DEEPEST and not isinstance(leaf, _HOLD_NO_ARRAYS) and not callable(leaf):
            names = [*getattr(leaf, "__dict__", ()), *getattr(type(leaf), "__slots__", ())]
            yield from arrays_in(
                [getattr(leaf, x, None) for x in names if x[:2] != "__"], depth + 1
            )


def opaque_inputs(leaves: list[Any]) -> list[Notice]:
    """Warns of arrays inside `leaves`, the inputs that are passed without being traced."""
    kinds = {
        type(leaf).__name__: None for leaf in leaves if next(arrays_in(leaf), None) is not None
    }
    return [
        Notice(
            "opaque-value",
            f"An input of type {kind} is no pytree, so its arrays count as constants: they get no "
            "gradient. Register it, as with `jax.tree_util.register_dataclass`.",
        )
        for kind in kinds
    ]


def opaque_results(result: Any) -> list[Notice]:
    leaves = (x for x in jax.tree.leaves(result) if not isinstance(x, _HOLD_NO_ARRAYS))
    # An Equinox model has its activation functions among its leaves.
    empty = (x for x in leaves if not callable(x) and next(arrays_in(x), None) is None)
    kinds = dict.fromkeys(type(leaf).__name__ for leaf in empty)
    return [
        Notice(
            "opaque-value",
            f"nnxprof finds no array in a result of type {kind}. If it holds some, the VJP FLOPs "
            "and the memory leave them out. Return them in a tuple or a dict.",
        )
        for kind in kinds
    ]


@dataclass(frozen=True)
class CallTarget:
    name: str
    function: Callable[..., Any]
    inputs: Inputs
    donated: tuple[str, ...] = ()  # Whole arguments, for a function that is not jitted.
    is_filter_jit: bool = False

    def call(self, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The result for these values of `inputs.arrays`, and the state that the call changed."""
        args, kwargs, changed = self.inputs.rebuild(arrays)
        return self.function(*args, **kwargs), changed()


def as_target(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], method: Method, variables: Any
) -> CallTarget:
    while isinstance(model, functools.partial):
        model, args, kwargs = model.func, (*model.args, *args), {**model.keywords, **kwargs}
    owner = getattr(model, "__self__", None)
    if method is None and isinstance(owner, nnx.Module | linen.Module):
        if isinstance(owner, linen.Module) and model.__name__ == "apply" and args:
            return _linen(owner, args[1:], kwargs, None, args[0])
        if model.__name__ not in ("init", "init_with_output") or isinstance(owner, nnx.Module):
            model, method = owner, model.__name__
    if isinstance(model, linen.Module):
        return _linen(model, args, kwargs, method, variables)
    _check(model, method, variables)
    # Equinox's models are pytrees, whose arrays are arguments like any others.
    is_pytree = not jax.tree_util.all_leaves([model])
    if private_flax.is_filter_jit(model) and method is None:
        # It would take abstract arrays for static values, so it is traced under a jit of ours.
        call = functools.wraps(model.__wrapped__)(lambda *a, **k: model(*a, **k))
        inputs = Inputs(call, args, kwargs)
        return CallTarget(call.__name__, call, inputs, is_filter_jit=True)
    if isinstance(model, nnx.Module) or is_pytree or method is not None:
        function = _method(model, method)
        inputs = Inputs(function, (model, *args), kwargs, "model")
        return CallTarget(type(model).__name__, function, inputs)
    name = getattr(model, "__name__", type(model).__name__)
    function, reached = lift_models(model)
    return CallTarget(name, function, Inputs(function, args, kwargs | reached))


def _check(model: Any, method: Method, variables: Any) -> None:
    if isinstance(model, type):
        raise NnxprofError(
            f"{model.__name__} is a class. Give an instance: `nnx.eval_shape(lambda: "
            f"{model.__name__}(...))` makes an NNX model without its weights."
        )
    if not callable(model) and not isinstance(model, nnx.Module) and method is None:
        raise NnxprofError(
            f"Cannot inspect a {type(model).__name__}. Give an NNX module, a Linen module or a "
            "function, followed by its arguments."
        )
    if isinstance(model, jax.stages.Compiled):
        raise NnxprofError("A compiled function cannot be traced. Give the one it was made from.")
    if variables is not None:
        raise NnxprofError(
            f"variables= is for Linen modules, and this is a {type(model).__name__}. Leave it "
            "out, or pass them by position if they are the function's own argument."
        )


def _method(model: Any, method: Method) -> Callable[..., Any]:
    """The method as a function whose first argument is the model."""
    if callable(method):
        name = getattr(method, "__name__", "")
        if inspect.unwrap(getattr(type(model), name, len)) is not _unbound(method):
            return method
        method = name  # Looked up again once names are on.
    name = method or "__call__"
    if not isinstance(name, str) or not callable(getattr(model, name, None)):
        own = (x for x, value in vars(type(model)).items() if inspect.isfunction(value))
        choices = ", ".join(x for x in own if x == "__call__" or not x.startswith("_"))
        raise NnxprofError(
            f"{type(model).__name__} has no method {name!r}. Name one with method="
            + (f": it has {choices}." if choices else ".")
        )

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    call.__wrapped__ = getattr(type(model), name, lambda self: None)  # type: ignore[attr-defined]
    return call


def _unbound(method: Any) -> Any:
    return inspect.unwrap(getattr(method, "__func__", method))


def _linen(
    module: "linen.Module", args: Any, kwargs: dict[str, Any], method: Method, variables: Any
) -> CallTarget:
    if module.scope is not None:
        module, bound = module.unbind()
        variables = bound if variables is None else variables
    if variables is not None and not isinstance(variables, Mapping):
        raise NnxprofError(
            f"variables= is a {type(variables).__name__}. Give what `init` returned, such as "
            '{"params": params}, or leave it out.'
        )
    method = _method(module, method)
    # Linen takes any stream that it was not given from "params".
    given = kwargs.get("rngs")
    rngs = {
        "params": jax.eval_shape(jax.random.key, 0),
        **(given if isinstance(given, Mapping) else {}),
    }
    kwargs = {name: value for name, value in kwargs.items() if name != "mutable"} | {"rngs": rngs}

    def staged(action: Callable[..., Any], held: Any) -> CallTarget:
        @functools.wraps(method)
        def call(held: Any, /, *args: Any, **kwargs: Any) -> Any:
            return action(held, *args, method=method, **kwargs)

        return CallTarget(
            type(module).__name__, call, Inputs(call, (held, *args), kwargs, "variables")
        )

    def initialise(_: None, *args: Any, rngs: Any, **kwargs: Any) -> Any:
        return module.init(rngs, *args, **kwargs)

    def apply(*args: Any, **kwargs: Any) -> Any:
        return module.apply(*args, mutable=linen.DenyList(_READ_ONLY), **kwargs)[0]

    if variables is None:
        start = staged(initialise, None)
        variables = jax.eval_shape(lambda *arrays: start.call(arrays)[0], *start.inputs.arrays)
    return staged(apply, variables)


def lift_models(function: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Makes keyword arguments of the models that a function reaches by its closure or its globals.

    Left where they are, their weights would be constants: no gradient, no abstract values, and an
    error at the first change of state. Returns the new function, and the models by name.
    """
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
    if _is_nnx(value):
        return True
    if not isinstance(value, Mapping) and not dataclasses.is_dataclass(value):
        return False
    with suppress(TypeError, ValueError):  # Keys that cannot be sorted.
        arrays = (path for path, leaf in jax.tree.leaves_with_path(value) if hasattr(leaf, "dtype"))
        return bool(model_arguments(name + jax.tree_util.keystr(path) for path in arrays))
    return False
