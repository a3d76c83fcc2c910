"""What a jitted function was called with, as far as JAX's caches care.

A signature is only text and numbers, so keeping one keeps nothing of the user's alive. Its text
goes into files that are shared, so it shows only numbers, booleans, None, enums, dtypes and shapes.
Any other value, and any in a field with `repr=False`, has just its type and a hash.
"""

import contextlib
import dataclasses
import enum
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nnxprof.capture.frameworks.known import FRAMEWORKS
from nnxprof.capture.internals import private_compiling, releases
from nnxprof.capture.internals.features import nnx
from nnxprof.processing.program.model import Shape, short_name

_PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, np.generic, np.dtype)
_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_NUMBERS = (bool, int, float, complex, type(None))
_LONGEST_TEXT = 60


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    is_weak: bool
    placement: str
    tracer: str  # The tracer's class under `grad` or `vmap`, or else empty.

    def __str__(self) -> str:
        return f"{'weak ' if self.is_weak else ''}{Shape(self.dtype, self.shape)}"


class Static(NamedTuple):
    text: str
    identity: int  # Tells apart values that have the same text. It is never recorded.
    in_module: bool
    is_keyed: bool = False  # Whether its path has a key of a static mapping in it.

    def __str__(self) -> str:
        return self.text


Form = str  # A container's type, or how an argument is passed.
Entry = Array | Static | Form
# By path, such as "model.dropout.rate", and by number where several values have one path.
Signature = dict[tuple[str, int], Entry]


def signature_of(call: private_compiling.JitCall) -> Signature:
    walk = _Walk(traces_numbers=call.filtered is None)
    counts, signature = Counter[str](), Signature()
    for name, value, is_static in _arguments(call):
        signature[name, -1] = "by keyword" if name in call.kwargs else "by position"
        for path, entry in (walk.static if is_static else walk.traced)(name, value, False):
            signature[path, counts[path]] = entry
            counts[path] += 1
    return signature


def _arguments(call: private_compiling.JitCall) -> Iterator[tuple[str, Any, bool]]:
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(call.filtered or call.function).parameters.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    static = {number % len(call.args) for number in call.static_argnums if call.args}
    for number, value in enumerate(call.args):
        yield names[number] if number < len(names) else f"args[{number}]", value, number in static
    for name, value in call.kwargs.items():
        yield name, value, name in call.static_argnames


_Entries = Iterator[tuple[str, Entry]]
_Statics = Iterator[tuple[str, Static]]


class _Walk:
    def __init__(self, *, traces_numbers: bool) -> None:
        self._arrays = (*_ARRAYS, int, float, complex) if traces_numbers else _ARRAYS
        self._modules: set[int] = set()  # They may be shared, or refer to each other.
        self._hidden: set[str] = set()  # The names of the fields with `repr=False` seen so far.

    def traced(self, path: str, value: Any, in_module: bool) -> _Entries:
        """The leaves of a pytree, and whatever else its structure holds."""
        if isinstance(value, self._arrays):
            yield path, _array(value)
            return
        if isinstance(value, nnx.GraphDef):  # It has attributes' names, but not modules'.
            classes = [getattr(node, "type", None) for node in value.nodes]
            self._hidden |= {name for cls in classes for name in _hidden_fields(cls)}
            for name, member in _fields(value):
                for key, entry in self._library_data(f"{path}.{name}", member, in_module=True):
                    yield key.replace(".attributes.", ".*.").removesuffix(".value"), entry
            return
        is_module, is_node = _is_module(value), releases.is_tree_node(type(value))
        self._hidden |= _hidden_fields(type(value))
        if is_module:
            if id(value) in self._modules:
                return
            self._modules.add(id(value))
            in_module = True
        if is_module and not is_node:
            for name, member in _fields(value):  # Only `nnx.jit` can take such a module.
                if isinstance(member, _PLAIN) or name in self._hidden:
                    yield from self._each(path, [(name, member)], in_module)
                else:
                    yield from self.traced(f"{path}.{name}", member, in_module)
            return
        if value is None or not is_node:
            yield from self.static(path, value, in_module)
            return
        children, structure = releases.flatten_one_level(value)
        keys = set()
        for key, child in children:
            keys.add(name := jax.tree_util.keystr((key,), simple=True))
            step = f".{name}" if in_module else jax.tree_util.keystr((key,))
            if not _is_plumbing(name):
                yield from self.traced(path + step, child, in_module)
        if dataclasses.is_dataclass(value) or is_module:
            yield from self._each(path, [x for x in _fields(value) if x[0] not in keys], in_module)
        elif isinstance(value, dict | list | tuple):
            yield path, type(value).__name__
        elif type(value).__module__.startswith(("flax.", "equinox.")):
            yield from self._library_data(path, structure, in_module)
        else:
            yield from self.static(path, structure, in_module)

    def static(self, path: str, value: Any, in_module: bool) -> _Statics:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            self._hidden |= _hidden_fields(type(value))
            yield from self._each(path, _fields(value), in_module or _is_module(value))
        elif isinstance(value, Mapping):
            # Its keys may be data, such as a vocabulary. One is named only if its value changes.
            yield path, Static(type(value).__name__, hash(frozenset(value)), in_module)
            for key, member in value.items():
                step = f".{key}" if isinstance(key, str) and key.isidentifier() else "[…]"
                for name, entry in self.static(path + step, member, in_module):
                    yield name, entry._replace(is_keyed=True)
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            yield from self._each(path, zip(value._fields, value, strict=True), in_module)
        elif isinstance(value, tuple | list) and not all(isinstance(x, _PLAIN) for x in value):
            for each in value:
                yield from self.static(path, each, in_module)
        else:
            yield path, _static(value, in_module)

    def _library_data(self, path: str, value: Any, in_module: bool) -> _Statics:
        """The entries of a library's own data for a node, which has (name, value) attributes."""
        if type(value) not in (tuple, list):
            yield from self.static(path, value, in_module)
        elif _is_pair(value):
            yield from self._each(path, [value], in_module)
        else:
            for each in value:
                yield from self._library_data(path, each, in_module)

    def _each(self, path: str, items: Iterable[tuple[Any, Any]], in_module: bool) -> _Statics:
        for name, value in items:
            entries = self.static(f"{path}.{name}", value, in_module)
            if name in self._hidden:
                yield f"{path}.{name}", Static("value", hash(tuple(entries)), in_module)
            else:
                yield from entries


def _hidden_fields(cls: Any) -> set[str]:
    fields = getattr(cls, "__dataclass_fields__", {})
    return {name for name, field in fields.items() if not field.repr}


def _is_module(value: Any) -> bool:
    return any(framework.is_module(type(value)) for framework in FRAMEWORKS)


def _is_plumbing(name: str) -> bool:
    return name.startswith("_") and "__" in name


def _is_pair(value: Any) -> bool:
    return (
        type(value) is tuple
        and len(value) == 2
        and isinstance(value[0], str)
        and value[0].isidentifier()
    )


def _fields(value: Any) -> list[tuple[str, Any]]:
    if not dataclasses.is_dataclass(value):
        return [item for item in vars(value).items() if not _is_plumbing(item[0])]
    return [(x.name, getattr(value, x.name, None)) for x in dataclasses.fields(value) if x.compare]


def _array(value: Any) -> Array:
    kind = jax.typeof(value)
    is_weak = bool(getattr(kind, "weak_type", False))
    tracer = type(value).__name__ if isinstance(value, jax.core.Tracer) else ""
    placement = "uncommitted" if tracer else _placement(value)
    return Array(tuple(kind.shape), short_name(str(kind.dtype)), is_weak, placement, tracer)


def _placement(value: Any) -> str:
    if not getattr(value, "committed", False):
        return "uncommitted"
    sharding = value.sharding
    if isinstance(sharding, jax.sharding.NamedSharding):
        mesh = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
        text = f"P({', '.join(map(repr, sharding.spec))}) over {mesh}"
    else:
        text = "on " + ", ".join(sorted(f"{x.platform}:{x.id}" for x in sharding.device_set))
    return text + (" in host memory" if sharding.memory_kind == "pinned_host" else "")


def _static(value: Any, in_module: bool) -> Static:
    """Describes a static value, and never calls the user's own `__repr__`."""
    if text := _shown(value):
        short = text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…"
        return Static(short, hash(text), in_module)
    try:
        identity = hash(tuple(value) if type(value) is list else value)
    except TypeError:
        identity = 0
    return Static(type(value).__name__, identity, in_module)


def _shown(value: Any) -> str | None:
    """A value's text, or None if the value may be private."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.number | np.bool_):
        return str(value)
    if type(value) in _NUMBERS:
        return repr(value)
    if type(value) in (tuple, list) and all(type(x) in _NUMBERS for x in value):
        return repr(value)
    is_scalar_type = isinstance(value, type) and issubclass(value, np.generic)
    if is_scalar_type or isinstance(value, np.dtype | type(jnp.float32)):
        return str(np.dtype(value).name)
    return None
