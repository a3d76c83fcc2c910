"""What is learned about modules while JAX traces them.

A function is traced once and may run in any later capture, so the records last as long as the
process. Models that share a name but not their shapes each get their own records. The number of
that variant is in the root's scope, so a trace says for itself which records are about it.
Each tracing starts its variant's records anew, and its program keeps a copy of them.
"""

import functools
import hashlib
import threading
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from nnxprof.capture.internals import private_flax, private_jax, private_tracing
from nnxprof.capture.internals.hooks import take_failures
from nnxprof.capture.naming.framework import Framework
from nnxprof.capture.naming.instances import Census, Instances
from nnxprof.processing.base.errors import Notice
from nnxprof.processing.format.record import ModuleRecord, ProgramRecord
from nnxprof.processing.format.scope_syntax import root_key
from nnxprof.processing.program.model import Shape, short_name

_MOST_SHAPES = 16


@dataclass(eq=False)
class ModelRecords:
    """The records of one model, by path below its root."""

    name: str
    variant: int
    modules: dict[str, ModuleRecord] = field(default_factory=dict)
    instance: int | None = None  # See `ProgramRecord.instances`.
    weights: list[Any] = field(default_factory=list)  # The jaxpr's variables that they came from.

    def note(self, path: str, **facts: Any) -> None:
        known = self.modules.get(path, ModuleRecord())
        if known.inputs is None and facts.get("inputs") is not None:
            self.modules.pop(path, None)  # Siblings end up in the order of their first calls.
        self.modules[path] = known.replace(**facts)


class RootScope(str):
    """A root's scope. JAX keeps this object in the jaxpr, which ties the jaxpr to the records."""

    records: ModelRecords | None = None
    replaces = ""  # The scope that its framework would have opened.


def keyed_modules(models: Iterable[ModelRecords]) -> dict[str, ModuleRecord]:
    """The records by module path, as `Record.modules` holds them."""
    return {
        root_key(records.name, records.variant) + path: record
        for records in models
        for path, record in list(records.modules.items())
    }


class ModuleRegistry:
    """The records made under one set of names."""

    def __init__(self, frameworks: Sequence[Framework], *, for_traces: bool = True) -> None:
        self._frameworks = frameworks
        self.lock = threading.RLock()
        self.instances = Instances({})
        self._given: dict[str, str] = {}  # The classes in `models=`, by name.
        self.for_traces = for_traces  # If false, no trace will be matched to the records.
        self._records: dict[tuple[str, Hashable], ModelRecords] = {}
        self.programs: dict[str, ProgramRecord] = {}  # By tag.
        self.functions: dict[str, ProgramRecord] = {}  # The latest program of each function name.
        self.plain_programs: dict[str, ProgramRecord | None] = {}  # Programs with no modules.
        self._variants: Counter[str] = Counter()
        self.census = Census()
        # By jitted function, why it or a part of it has no names. The next record takes them.
        self.unnamed: dict[str, Notice] = {}
        self.refusal: Notice | None = None  # Why nothing is compiled for names at present.

    def meet(self, models: Mapping[str, Any]) -> None:
        """Takes the names in `models=`, and numbers other instances from the start again."""
        with self.lock:
            self.instances = Instances(models, self._frameworks)
            self._given = {name: type(model).__name__ for name, model in models.items()}

    def records(self, name: str, signature: Hashable, *, anew: bool = False) -> ModelRecords:
        key = (name, signature if self.for_traces else None)
        with self.lock:
            if key not in self._records:
                self._variants[name] += 1
                self._records[key] = ModelRecords(name, self._variants[name])
            elif anew:
                self._records[key] = ModelRecords(name, self._records[key].variant)
            return self._records[key]

    def modules(self, variants: Collection[int] | None = None) -> dict[str, ModuleRecord]:
        """The latest records of each variant."""
        with self.lock:
            models = list(self._records.values())
        return keyed_modules(x for x in models if variants is None or x.variant in variants)

    def add_program(self, program: ProgramRecord, argument_types: Sequence[str]) -> str:
        """Returns a tag that is the same in every process, so the persistent cache still hits."""
        tag = hashlib.sha256(ascii((program, argument_types)).encode()).hexdigest()[:12]
        self.programs[tag] = program
        return tag

    def take_warnings(self) -> list[Notice]:
        unsupported = private_jax.FEATURES.notices(f"JAX {jax.__version__}")
        unsupported += private_tracing.FEATURES.notices(f"JAX {jax.__version__}")
        unsupported += private_flax.features().notices("This Flax or Equinox")
        refusal = [self.refusal] if self.refusal else []
        return [*unsupported, *take_failures(), *(refusal or self._unmatched())]

    def _unmatched(self) -> list[Notice]:
        """Warns if a row with a name from `models=` may hold another model's time."""
        classes = Counter(self._given.values())
        alike = {name: cls for name, cls in self._given.items() if classes[cls] > 1}
        if unseen := [name for name in alike if name not in self._variants]:
            message = (
                f"models[{unseen[0]!r}] was never seen to run. If it took turns with an equal "
                "model in one `jax.jit` function, its time is in that model's row. Use `nnx.jit`, "
                "or jit a function for each."
            )
        elif unnamed := [x for x in alike.values() if x in self._variants and x not in self._given]:
            message = (
                f"A model of class {unnamed[0]} ran that is not known to be in models=, so rows of "
                "that class may be mixed up. Pass the very modules that run, or `nnx.update` them "
                "with the states that do."
            )
        else:
            return []
        return [Notice("models-unmatched", message)]

    def shapes(self, values: Any) -> tuple[str, ...]:
        """The arrays in `values`, as in "f32[8,64]". Modules and their state are passed over."""

        def is_state(value: Any) -> bool:
            return any(framework.is_state(value) for framework in self._frameworks)

        leaves = jax.tree.leaves(values, is_leaf=is_state)
        arrays = [x for x in leaves if hasattr(type(x), "dtype") and not is_state(x)]
        return tuple(map(shape_text, arrays[:_MOST_SHAPES]))


def shape_text(array: Any) -> str:
    """An array's dtype and shape, as in "f32[8,64]"."""
    return _shape_text(array.dtype, tuple(getattr(array, "shape", ())))


@functools.lru_cache(maxsize=4096)
def _shape_text(dtype: Any, shape: tuple[int, ...]) -> str:
    return str(Shape(short_name(str(dtype)), shape))
