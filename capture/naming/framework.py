"""The protocol through which nnxprof names a library's modules, and the helpers for it."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from nnxprof.capture.internals.hooks import Hook
from nnxprof.capture.internals.releases import is_tree_node

Keys = tuple[str, ...]  # From a module to one of its members: `("blocks", "1")`.
Invoke = Callable[[Any, Any, Any], Any]  # Calls a method, given the module, args and kwargs.
# What a value is to its module. A container's own items are searched, and None is of no interest.
Kind = Literal["module", "parameter", "array", "container"] | None
Items = Iterable[tuple[Any, Any]]


class Members(NamedTuple):
    children: dict[Keys, Any]
    parameters: dict[Keys, Any]
    # Its other floating-point arrays. They count as parameters in a model that has no others.
    others: dict[Keys, Any] = {}  # noqa: RUF012


class RematFunction(NamedTuple):
    """How a library's form of `jax.checkpoint` is written."""

    library: str  # "flax.linen"
    alias: str  # "nn"
    function: str  # "remat"
    takes_module: bool  # Whether it wraps a function of the module, rather than the module.

    @property
    def usual_name(self) -> str:
        return f"{self.alias}.{self.function}"


class Framework(Protocol):
    # Whether a module object holds its children and weights, so that they can be indexed before
    # it is called. A Linen module is only a description, and is given its weights for each call.
    holds_state: bool
    remat: RematFunction
    has_tags: bool = True  # See `tag`. With none, a copy is known by its weights; see `copies.py`.
    layers_have_dtypes: bool = True  # Whether layers have a `dtype` apart from their weights'.

    def base_class(self) -> type | None:
        """The class whose subclasses have their methods wrapped. None if it is not imported."""
        return None

    def hooks(self) -> list[Hook]:
        """The other hooks to install while names are on."""
        return []

    def is_plumbing(self, cls: type) -> bool:
        """Whether this base of a module class has only the library's own machinery."""
        return False

    def computes(self, method: str) -> bool:
        return True

    def is_module(self, cls: type) -> bool: ...

    def members(self, module: Any) -> Members:
        """A module's children and own parameters, also those inside lists and dicts."""

    def arrays(self, parameter: Any) -> list[Any]:
        return jax.tree.leaves(parameter)

    def shapes(self, parameter: Any) -> list[tuple[int, ...]]:
        return [tuple(getattr(array, "shape", ())) for array in self.arrays(parameter)]

    def is_container(self, module: Any) -> bool:
        """Whether a module only holds others, whose names then include its own: `blocks.1`."""
        return False

    def is_state(self, value: Any) -> bool:
        """Whether an argument is a part of a model, whose arrays are not listed as inputs."""
        return False

    def is_same(self, model: Any, other: Any) -> bool:
        return model is other

    def tag(self, module: Any) -> Any:
        """An object that a module shares with the copies that transforms make of it, or None."""
        return None

    def retag(self, module: Any) -> Any:
        """Gives a module a tag that its earlier copies lack, and returns the tag."""
        return None

    def is_read_only(self, state: Any) -> bool:
        """Whether a transform has closed over `state`, so that a remat must be given a clone."""
        return False

    def rematerialised(
        self, module: Any, invoke: Invoke, args: Any, kwargs: Any, policy: Any
    ) -> Any:
        """The result of a method, called under the library's form of `jax.checkpoint`."""


def split_arguments(
    arguments: Any, is_passed: Callable[[Any], bool], is_leaf: Callable[[Any], bool]
) -> tuple[dict[int, Any], Callable[[dict[int, Any]], Any]]:
    """The leaves to pass through a transform, and a function that puts their copies back."""
    leaves, structure = jax.tree.flatten(arguments, is_leaf=is_leaf)

    def merge(copies: dict[int, Any]) -> Any:
        merged = jax.tree.unflatten(structure, [copies.get(n, x) for n, x in enumerate(leaves)])
        return _in_the_order_of(arguments, merged)

    return {n: x for n, x in enumerate(leaves) if is_passed(x)}, merge


def through_transform(
    transform: Callable[[Callable[..., Any]], Any],
    function: Callable[..., Any],
    is_traced: Callable[[Any], bool] = lambda value: False,
) -> Any:
    """Runs `transform(function)`, whose result may hold what JAX cannot return, such as strings.

    The arrays in the result go through the transform, and so does each leaf that `is_traced`.
    """
    merges: list[Callable[[dict[int, Any]], Any]] = []

    def arrays_only(*args: Any) -> dict[int, Any]:
        arrays, merge = split_arguments(
            function(*args), lambda x: isinstance(x, jax.Array) or is_traced(x), is_traced
        )
        merges.append(merge)
        return arrays

    arrays = transform(arrays_only)
    return merges[-1](arrays)


def _in_the_order_of(original: Any, copy: Any) -> Any:
    """Restores the order of the dicts in `copy`. JAX sorts their keys, and code may rely on it."""
    if type(original) is dict:
        return {key: _in_the_order_of(value, copy[key]) for key, value in original.items()}
    if type(original) in (list, tuple):
        return type(original)(map(_in_the_order_of, original, copy))
    return copy


class _Read(threading.local):
    members: dict[int, tuple[Any, Members]] | None = None  # With each module, to keep its id.


_read = _Read()


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    """Caches each module's members, for a block that walks a model often and changes none."""
    outer, _read.members = _read.members, {}
    try:
        yield
    finally:
        _read.members = outer


def members_of(framework: Framework, module: Any) -> Members:
    if (known := _read.members) is None:
        return framework.members(module)
    if id(module) not in known:
        known[id(module)] = module, framework.members(module)
    return known[id(module)][1]


def descendants(framework: Framework, module: Any) -> dict[int, Any]:
    """`module` and all the modules below it, by id."""
    return {id(found): found for found, _ in _walk(framework, module)}


def parameters_of(framework: Framework, module: Any) -> list[Any]:
    """The parameters of a module and of its descendants, each once."""
    return list({id(x): x for _, own in _walk(framework, module) for x in own}.values())


def weights_of(framework: Framework, module: Any) -> list[Any]:
    return [array for x in parameters_of(framework, module) for array in framework.arrays(x)]


def size_of(framework: Framework, parameters: Iterable[Any]) -> int:
    return sum(math.prod(shape) for each in parameters for shape in framework.shapes(each))


def is_float_array(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray)
    return is_array and jnp.issubdtype(value.dtype, np.inexact)


def _walk(framework: Framework, module: Any) -> Iterator[tuple[Any, Iterable[Any]]]:
    seen, waiting = set(), [module]
    while waiting:
        if id(module := waiting.pop()) not in seen:
            seen.add(id(module))
            children, parameters, _ = members_of(framework, module)
            waiting += children.values()
            yield module, parameters.values()


def member_at(module: Any, keys: Keys) -> Any:
    """The member at `keys`, through attributes, lists and dicts, or None. No user's code runs."""
    value = module
    for key in keys:
        if type(value) in (list, tuple):
            value = value[int(key)] if key.isdigit() and int(key) < len(value) else None
        else:
            items = value if type(value) is dict else getattr(value, "__dict__", {})
            value = items.get(key, items.get(int(key)) if key.isdigit() else None)
    return value


def find_members(
    items: Items, kind_of: Callable[[Any], Kind], items_of: Callable[[Any], Items]
) -> Members:
    """A module's children and weights, through the lists, dicts and pytrees that hold them."""
    found: dict[str, dict[Keys, Any]] = {"module": {}, "parameter": {}, "array": {}}

    def search(keys: Keys, items: Items, above: tuple[int, ...]) -> None:
        for key, value in items:
            if kind := kind_of(value):
                # A name has to be valid UTF-8, which one from `os.fsdecode` need not be.
                path = (*keys, str(key).encode(errors="backslashreplace").decode())
                if kind != "container":
                    found[kind][path] = value
                elif id(value) not in above:
                    search(path, items_of(value), (*above, id(value)))

    search((), items, ())
    return Members(*found.values())


def is_container(cls: type) -> bool:
    is_plain = issubclass(cls, list | tuple | dict) or hasattr(cls, "__dataclass_fields__")
    return is_plain or (cls is not type(None) and is_tree_node(cls))


def items_of(container: Any) -> Items:
    if isinstance(container, dict):
        return container.items()
    if isinstance(container, list | tuple):
        return enumerate(container)
    if hasattr(container, "__dataclass_fields__"):
        return [(name, getattr(container, name, None)) for name in container.__dataclass_fields__]
    entries = jax.tree.leaves_with_path(container, is_leaf=lambda value: value is not container)
    return [(jax.tree_util.keystr(path, simple=True), value) for path, value in entries]
