"""Each thread's stacks: the modules that it has entered, and the functions that it is staging."""

import contextlib
import math
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import named_scope  # The real one, whatever is hooked later.

from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.hooks import around_user_code
from nnxprof.capture.naming.callers import source_of
from nnxprof.capture.naming.context import NAMING
from nnxprof.capture.naming.framework import Framework, parameters_of
from nnxprof.capture.naming.registry import ModelRecords, ModuleRegistry, RootScope
from nnxprof.capture.naming.tree import Tree, TreeNode
from nnxprof.processing.format.record import EAGER_ON_DEVICE, EAGER_STAT
from nnxprof.processing.format.scope_syntax import root_scope

_DEEP, _DEEPEST, _FRAMES_PER_CALL = 32, 1000, 9


@dataclass(eq=False)
class Model:
    """A root that has been entered."""

    registry: ModuleRegistry
    records: ModelRecords
    tree: Tree | None  # None if its framework's modules hold no state.
    staged: bool
    stacked: bool = False  # Whether the root is one slice of an ensemble.
    calls: dict[str, int | None] = field(default_factory=dict)
    called: set[str] = field(default_factory=set)  # Through `__call__`, whose shapes we prefer.


@dataclass(eq=False)
class Stage:
    """A function that JAX is staging."""

    function: str
    runs: int | None
    named: bool = False  # Whether a module's name was written into its jaxpr.
    single_use: bool = False  # Whether that name may be wrong for the very next caller.
    # These are used in the outermost stage alone.
    models: list[Model] = field(default_factory=list)  # The entered models that have children.
    records_by_name: dict[str, ModelRecords] = field(default_factory=dict)


@dataclass(eq=False)
class Call:
    """A module's method in progress."""

    module: Any
    model: Model
    node: TreeNode
    row: TreeNode  # It is `node`, unless it stands for several modules that cannot be told apart.
    scopes: list[str]  # The scopes to open for this call.
    span: str  # All the scopes from the outermost module.
    staged: bool
    stages: int  # How many stages were open at the call's start.
    runs: int | None = 1  # How often it runs for each call of its root.
    jitted: bool = False  # It is outside jit, and its method is a program of its own.
    stacked: int = 1  # How many layers its parameters stand for.
    # The sizes, by id, of the weights of modules that it has called and does not hold.
    borrowed: dict[int, int] = field(default_factory=dict)
    framework: Framework | None = None
    is_rematerialised: bool = False  # By a plan; see `changes/remat.py`.
    device: int | None = None  # Outside jit, the device that holds the call's inputs.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.stages: list[Stage] = []
        # JAX caches inner functions' jaxprs under this key. It is kept until one of them has names
        # in it, so that `jnp`'s own functions are not traced again for each program.
        self.cache_key = object()
        self.cache_key_used = False
        # The `NAMING` value, while `retracing.py` looks for a function's jaxpr under none.
        self.suspended: Any = None
        self.is_retracing = False  # Whether the function being traced is wanted for its names only.
        self.names_written = 0  # Grows with each call of a module.
        # The time that each module has itself taken to trace, by path.
        self.tracing_ms: defaultdict[str, float] = defaultdict(float)


thread_state = _Thread()
# Models in a call outside jit, on any thread. They may hand their children to other threads.
_running: "weakref.WeakSet[Model]" = weakref.WeakSet()
_running_lock = threading.Lock()


def active_registry() -> ModuleRegistry | None:
    value = NAMING.value
    return value and value[0]  # type: ignore[no-any-return]


def is_staging() -> bool:
    return bool(thread_state.stages) or private_jax.is_staging()


@around_user_code
def staging(function: private_jax.Staged) -> Iterator[None]:
    """Keeps JAX from reusing a jaxpr where the names in it would be another module's.

    A new cache key makes JAX trace a function again; `context.py` has an example. The outermost
    stage puts the old key back, so that the compiled function is found again at its next call.
    """
    suspended, thread_state.suspended = thread_state.suspended, None
    registry = suspended[0] if suspended else active_registry()
    if registry is None:
        yield
        return
    with contextlib.ExitStack() as outermost:
        if suspended or not thread_state.stages:
            outermost.enter_context(NAMING((registry, thread_state.cache_key)))
        thread_state.stages.append(stage := Stage(*function))
        try:
            yield
        finally:
            thread_state.stages.pop()
            thread_state.cache_key_used |= stage.named
            if thread_state.cache_key_used and (stage.single_use or not thread_state.stages):
                new_cache_key()


def new_cache_key() -> None:
    thread_state.cache_key, thread_state.cache_key_used = object(), False
    restore_cache_key()


def restore_cache_key() -> None:
    """Puts the thread's newest key in force for the rest of the outermost stage."""
    if thread_state.stages:
        NAMING((active_registry(), thread_state.cache_key)).__enter__()


def mark_stages(caller: Call | None, *, single_use: bool) -> None:
    """Notes that a name is being written into the functions staged since `caller`."""
    thread_state.names_written += 1
    for stage in thread_state.stages[max(caller.stages if caller else 0, 1) :]:
        stage.single_use |= single_use
        stage.named = True


def open_model(
    registry: ModuleRegistry, name: str, signature: tuple[Any, Any], tree: Tree | None, staged: bool
) -> Model:
    """Starts the records of a call of a root. `signature` is its structure and its inputs."""
    if not thread_state.stages:
        # Outside jit the shapes may differ at every call, and the latest are noted.
        records = registry.records(name, signature if staged else signature[0])
        return resume_model(Model(registry, records, tree, staged))
    program = thread_state.stages[0]
    if name not in program.records_by_name:
        program.records_by_name[name] = registry.records(name, signature, anew=True)
    model = Model(registry, program.records_by_name[name], tree, staged)
    if tree is None or tree.root.children:
        program.models.append(model)
    return model


def resume_model(model: Model) -> Model:
    """Notes that a model is in a call outside jit."""
    with _running_lock:
        _running.add(model)
    return model


def earlier_models() -> list[Model]:
    """The models whose children may be called with no parent in progress on this thread."""
    with _running_lock:
        return list(thread_state.stages[0].models if thread_state.stages else _running)


def runs_since(caller: Call | None) -> int | None:
    """How often the code here runs for each call of the root, through the loops since `caller`."""
    if caller is None:
        return 1
    runs = caller.runs
    for stage in thread_state.stages[caller.stages :]:
        runs = None if runs is None or stage.runs is None else runs * stage.runs
    return runs


def note_call(call: Call, method: str, function: Any, arguments: Any) -> bool:
    """Counts `call`, and says whether it is the one that describes its module."""
    path, calls = call.row.path, call.model.calls
    if not call.staged:
        call.device = _device_of(arguments)
    is_first = path not in calls
    before = calls.get(path, 0)
    calls[path] = None if before is None or call.runs is None else before + call.runs
    describes = note_inputs(call, method, function, arguments, is_first=is_first)
    call.model.records.note(path, calls=calls[path])
    return describes


def note_inputs(
    call: Call, method: str, function: Any, arguments: Any, *, is_first: bool = False
) -> bool:
    """Notes the inputs and returns True, for a module's first call and its first `__call__`."""
    path = call.row.path
    describes = is_first or (method == "__call__" and path not in call.model.called)
    if method == "__call__":
        call.model.called.add(path)
    if describes:
        inputs = call.model.registry.shapes(arguments)
        call.model.records.note(path, inputs=inputs, source=source_of(function))
    return describes


def _device_of(arguments: Any) -> int | None:
    arrays = [x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)]
    arrays = [x for x in arrays if not isinstance(x, jax.core.Tracer) and not x.is_deleted()]
    devices = {d for x in [x for x in arrays if x.committed] or arrays for d in x.devices()}
    return int(devices.pop().local_hardware_id or 0) if len(devices) == 1 else None


def root_scope_of(model: Model, class_name: str, method: str) -> RootScope:
    scope = RootScope(root_scope(model.records.name, class_name, method, model.records.variant))
    scope.records = model.records if model.staged else None  # Outside jit they go on changing.
    return scope


def lend_weights(framework: Framework, module: Any) -> None:
    """Adds a module's parameters to the count of each caller that does not hold them."""
    lent = _sizes(framework, module)
    for caller in thread_state.calls if lent else ():
        if caller.framework and caller.module is not module:
            own = _sizes(caller.framework, caller.module)
            new = {
                key: x for key, x in lent.items() if key not in own and key not in caller.borrowed
            }
            caller.borrowed |= new
            if new and caller.framework.holds_state:  # Any other is counted when its call ends.
                params = caller.node.params + sum(caller.borrowed.values())
                caller.model.records.note(caller.row.path, params=params)


def _sizes(framework: Framework, module: Any) -> dict[int, int]:
    """Each weight's size, by the id of its original array, so that a copy counts only once."""
    return {
        id(private_jax.origin(array)): math.prod(shape)
        for parameter in parameters_of(framework, module)
        for array, shape in zip(
            framework.arrays(parameter), framework.shapes(parameter), strict=False
        )
    }


@around_user_code
def _room_for_our_frames(depth: int) -> Iterator[None]:
    """Raises the recursion limit, so that our frames do not make a deep model reach it sooner."""
    more = _DEEP * _FRAMES_PER_CALL if depth < _DEEPEST else 0  # Endless recursion must still end.
    with _running_lock:
        sys.setrecursionlimit(sys.getrecursionlimit() + more)
    try:
        yield
    finally:
        with _running_lock, contextlib.suppress(RecursionError):
            sys.setrecursionlimit(sys.getrecursionlimit() - more)


def span(name: str, device: int | None = None) -> Any:
    """Marks code that runs outside jit, where scopes do not reach the trace."""
    return jax.profiler.TraceAnnotation(
        name, **{EAGER_STAT: 1 if device is None else EAGER_ON_DEVICE + device}
    )


@around_user_code
def entered(call: Call) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for scope in call.scopes:
            stack.enter_context(named_scope(scope))
        if not call.staged:
            stack.enter_context(span(call.span, call.device))
        if len(thread_state.calls) % _DEEP == _DEEP - 1:
            stack.enter_context(_room_for_our_frames(len(thread_state.calls)))
        thread_state.calls.append(call)
        stack.callback(thread_state.calls.pop)
        start = time.perf_counter()
        yield
    if call.staged:
        _note_tracing(call, (time.perf_counter() - start) * 1e3)
    if thread_state.cache_key_used and (
        not thread_state.calls or thread_state.calls[-1].model is not call.model
    ):
        new_cache_key()  # Another model may pass its own children to the same functions.


def _note_tracing(call: Call, ms: float) -> None:
    thread_state.tracing_ms[call.model.records.name + call.row.path] += ms
    for caller in thread_state.calls[-1:]:
        thread_state.tracing_ms[caller.model.records.name + caller.row.path] -= ms
