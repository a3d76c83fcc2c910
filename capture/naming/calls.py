"""Finding the path of a module that holds its state, and running its call under that name."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from jax import named_scope

from nnxprof.capture.internals import private_jax
from nnxprof.capture.naming import callers
from nnxprof.capture.naming.changing import Invocation, changing
from nnxprof.capture.naming.context import NAMING
from nnxprof.capture.naming.copies import Lineage, stack_of
from nnxprof.capture.naming.framework import (
    Framework,
    descendants,
    parameters_of,
    reading_once,
    size_of,
)
from nnxprof.capture.naming.instances import Instances, ModelFingerprint
from nnxprof.capture.naming.registry import ModelRecords, ModuleRegistry
from nnxprof.capture.naming.stack import (
    Call,
    Model,
    active_registry,
    earlier_models,
    entered,
    is_staging,
    lend_weights,
    mark_stages,
    note_call,
    open_model,
    resume_model,
    root_scope_of,
    runs_since,
    span,
    thread_state,
)
from nnxprof.capture.naming.tree import Tree, TreeNode, any_of
from nnxprof.processing.format.scope_syntax import OPTIMIZER_SCOPE, module_scope

_RECENT_MODELS = 4


def call_method(
    framework: Framework,
    name: str,
    jitted: bool,
    method: Callable[..., Any],
    module: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    """Calls `method`, which is bound to `module`, under that module's scopes."""
    registry = active_registry()
    if registry is None or not framework.is_module(type(module)):
        return method(*args, **kwargs)
    if (
        thread_state.calls
        and thread_state.calls[-1].module is module
        and thread_state.calls[-1].staged == is_staging()
    ):
        return method(*args, **kwargs)  # One of its own methods, or its base class's.
    call, is_new = _locate(framework, registry, module, name, (args, kwargs))
    if is_new and changing.around_calls:
        called = Invocation(call, framework, name, method, functools.partial(_invoke, name))
        proceed = functools.partial(_named, call, is_new, name, jitted, method)
        return changing.around_calls(called, proceed, args, kwargs)
    return _named(call, is_new, name, jitted, method, args, kwargs)


def _named(
    call: Call, is_new: bool, name: str, jitted: bool, method: Any, args: Any, kwargs: Any
) -> Any:
    registry = call.model.registry
    first = is_new and note_call(call, name, method, (args, kwargs))
    # A jitted method has one executable for all equal modules, unless its context differs.
    call.jitted = jitted and not call.staged
    with entered(call), NAMING((registry, call.span)) if call.jitted else contextlib.nullcontext():
        result = method(*args, **kwargs)
    if first:
        with contextlib.suppress(Exception):  # A user's pytree may refuse to be flattened.
            call.model.records.note(call.row.path, outputs=registry.shapes(result))
    return result


def _invoke(method: str, module: Any, args: Any, kwargs: Any) -> Any:
    return getattr(module, method)(*args, **kwargs)


def call_optimizer(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if active_registry() is None:
        return method(*args, **kwargs)
    with named_scope(OPTIMIZER_SCOPE) if is_staging() else span(OPTIMIZER_SCOPE):
        return method(*args, **kwargs)


def _locate(
    framework: Framework, registry: ModuleRegistry, module: Any, method: str, arguments: Any
) -> tuple[Call, bool]:
    """Returns the call, and whether it counts. A module's call of its own copy does not count."""
    caller = thread_state.calls[-1] if thread_state.calls else None
    staged = is_staging()
    model, node = _find(module, [call.model for call in reversed(thread_state.calls)], caller) or (
        _find_outside(framework, registry, module, (method, registry.shapes(arguments)), staged)
    )
    assert model.tree is not None
    _note_nodes(model, model.tree.open(node))
    within = caller if caller and caller.model is model else None
    parent = within if within and within.node in node.chain else None
    is_copy = not model.tree.holds(module)
    untagged = model.tree.as_copy(module)
    lookalikes = untagged.lookalikes if untagged else model.tree.lookalikes(node)
    is_one_of_many = is_copy and (len(lookalikes) > 1 or untagged is not None)
    mark_stages(caller, single_use=parent is None or is_one_of_many)

    row = node
    if parent and parent.row is not parent.node:
        row = parent.row
        for step in node.chain[len(parent.node.chain) :]:
            row = row.child(step.keys, step.class_name)
    elif is_copy and staged and not model.staged and not (caller and caller.staged):
        row = _as_compiled(node, lookalikes, within)
    elif untagged and len(untagged.originals) > 1:
        row = any_of(untagged.originals)
    if row is not node:
        model.records.note(row.path, class_name=node.class_name)

    chain = [_scope(model, x, method if x is row else "__call__") for x in row.chain]
    outer = list(takewhile(lambda call: call.model is not model, thread_state.calls))
    full = [outer[-1].span, *chain] if outer else chain
    if caller and caller.staged != staged:
        scopes = full  # Scopes opened outside a jit do not reach its ops, so open them all again.
    else:
        scopes = chain[len(parent.row.chain) :] if parent else chain
    call = Call(module, model, node, row, scopes, "/".join(full), staged, len(thread_state.stages))
    call.runs, call.framework = runs_since(within), framework
    is_new = not (within and within.node is node)
    if caller and not parent and is_new:
        lend_weights(framework, module)
    _note_stacking(framework, call, parent, is_copy)
    return call, is_new


def _note_stacking(framework: Framework, call: Call, parent: Call | None, is_copy: bool) -> None:
    """Notes how many layers a module stands for. Under scan or vmap it holds one layer's slice."""
    above = parent.stacked if parent else 1
    size = (
        size_of(framework, parameters_of(framework, call.module))
        if is_copy or call.model.stacked
        else 0
    )
    call.stacked = call.node.params // size if size and call.node.params % size == 0 else above
    if call.stacked // above > 1:
        call.model.records.note(call.row.path, repeats=call.stacked // above)


def _scope(model: Model, node: TreeNode, method: str) -> str:
    if node.parent is None:
        return root_scope_of(model, node.class_name, method)
    return module_scope(node.keys, node.class_name, method)


def _as_compiled(node: TreeNode, lookalikes: list[TreeNode], caller: Call | None) -> TreeNode:
    """The row of a module passed to a function that is compiled on its own.

    The one executable then serves every equal module, unless a jitted method keeps them apart.
    """
    if caller and caller.jitted:
        lookalikes = [other for other in lookalikes if caller.node in other.chain]
    return any_of(lookalikes) if len(lookalikes) > 1 else node


def _find(
    module: Any, models: Iterable[Model], caller: Call | None = None
) -> tuple[Model, TreeNode] | None:
    trees = [(model, model.tree) for model in dict.fromkeys(models) if model.tree]
    for look in (Tree.holds, Tree.holds_original):
        for model, tree in trees:
            if nodes := look(tree, module):
                below = [x for x in nodes if caller and caller.node in x.chain]
                return model, min(below or nodes, key=lambda node: len(node.chain))
    for model, tree in trees:
        if nodes := tree.trace_back(module, caller.node if caller else None, staged=is_staging()):
            return model, nodes[0]
    return None


@reading_once()
def _find_outside(
    framework: Framework, registry: ModuleRegistry, module: Any, signature: Any, staged: bool
) -> tuple[Model, TreeNode]:
    """The model and node of a module that none of the modules in progress holds."""
    found = _find(module, reversed(earlier_models()))
    if found and found[1].parent and found[0].tree and found[0].tree.holds(module):
        return found
    in_sight = _in_sight(framework, registry)
    if not staged and (again := recall(registry, module, in_sight)):
        return again
    owner, original = _owner(framework, registry, module, in_sight)
    is_traceable = staged and not framework.has_tags
    holder = _holder_of_original(framework, registry, owner, in_sight) if is_traceable else None
    if holder is not None:
        model = _enter(framework, registry, holder, signature, staged)
        if _find(owner, [model]) and (within := _find(module, [model])):
            return within
    if owner is module and found and found[1].parent and staged:
        return found
    stack = stack_of(framework, owner, in_sight.values()) if is_traceable else None
    model = _enter(framework, registry, owner, signature, staged, stack)
    assert model.tree is not None
    node = model.tree.holds(original)[0]
    if original is not module:
        model.tree.adopt(module, node)
    elif not staged and owner is not module:
        remember(model, in_sight)
    return model, node


def _in_sight(framework: Framework, registry: ModuleRegistry) -> dict[int, Any]:
    """The modules in `models=`, and those that the callers hold, by id."""
    held = [x for modules in callers.held_modules(framework) for x in modules]
    return {id(x): x for x in [*registry.instances.given(), *held] if framework.is_module(type(x))}


def _owner(
    framework: Framework, registry: ModuleRegistry, module: Any, candidates: dict[int, Any]
) -> tuple[Any, Any]:
    """The largest candidate that holds `module` or its original, and the module that it holds."""
    given = registry.instances.given()
    if any(model is module for model in given):
        return module, module
    below = descendants(framework, module)
    trees = [
        (candidate, descendants(framework, candidate))
        for key, candidate in candidates.items()
        if key not in below and not framework.is_container(candidate)
    ]
    trees.sort(key=lambda pair: (not any(pair[0] is x for x in given), -len(pair[1])))
    for candidate, held in trees:
        if id(module) in held:
            return candidate, module
    tag = framework.tag(module)
    for candidate, held in trees if tag is not None else ():
        originals = [x for x in held.values() if framework.tag(x) is tag]
        is_child = len(originals) == 1 and originals[0] is not candidate
        is_traced = is_child and not ModelFingerprint.of(framework, candidate).is_concrete
        # An original outside the jit proves nothing, as the executable serves equal modules too.
        if is_child and is_traced == is_staging():
            return candidate, originals[0]
    return module, module


def _holder_of_original(
    framework: Framework, registry: ModuleRegistry, copy: Any, candidates: dict[int, Any]
) -> Any:
    """The largest model in sight that holds the original of a module with no tag, or None."""
    if any(model is copy for model in registry.instances.given()):
        return None
    held = [
        (module, model)
        for model in candidates.values()
        for module in descendants(framework, model).values()
        if module is not model and type(module) is type(copy)
    ]
    lineage = Lineage(framework, copy, (module for module, _ in held))
    originals = set(map(id, lineage.originals()))
    stacks = set(map(id, lineage.lookalikes(only_stacks=True)))
    holders = [
        model
        for module, model in held
        # A mere holder of a model, such as a train state, does not give that model its name.
        if id(module) in originals and (callable(model) or id(module) in stacks)
    ]
    if not holders:
        return None
    largest = max(holders, key=lambda model: len(parameters_of(framework, model)))
    others = {key: model for key, model in candidates.items() if model is not largest}
    above = _holder_of_original(framework, registry, largest, others)  # It may be a copy too.
    return largest if above is None else above


def _enter(
    framework: Framework,
    registry: ModuleRegistry,
    root: Any,
    signature: Any,
    staged: bool,
    stack: Any = None,
) -> Model:
    """Indexes `root` and opens its records. `stack` is the model of which it is one layer."""
    seen = ModelFingerprint.of(framework, root if stack is None else stack)
    with registry.lock:
        known = registry.instances.identify(seen)
        original = known.model
        tree = Tree(framework, root)
        if not tree.root.params and tree.has_other_arrays and not thread_state.calls:
            tree = Tree(framework, root, counts_all_arrays=True)
        is_numbered = staged and original is not None and not known.given
        instance = registry.census.number_of(framework, original) if is_numbered else None
    stacked = staged and tree.count_whole_stack(root, original if stack is None else stack)
    model = open_model(registry, known.name, (tree.root.structure, signature), tree, staged)
    model.stacked, model.records.instance = stacked, model.records.instance or instance
    if thread_state.stages:
        model.records.weights += private_jax.variables_of(seen.origins)
    _note_nodes(model, tree.depth_first())
    return model


def _note_nodes(model: Model, nodes: Iterable[TreeNode]) -> None:
    for node in nodes:
        model.records.note(
            node.path, class_name=node.class_name, params=node.params, weights=node.weights
        )


class _Indexed(NamedTuple):
    instances: Instances  # New for each block, in which names start again.
    records: ModelRecords
    tree: Tree
    others: set[int]  # The ids of the callers' other modules, which might have been the owner.


class _Recent(threading.local):
    """The models whose children were last called outside jit, one by one.

    In `for layer in model.layers: layer(x)`, each call would otherwise index the whole model again.
    """

    def __init__(self) -> None:
        self.models: deque[_Indexed] = deque(maxlen=_RECENT_MODELS)


_recent = _Recent()


def remember(model: Model, in_sight: Mapping[int, Any]) -> None:
    assert model.tree is not None
    others = _others(model.tree, in_sight)
    _recent.models.appendleft(_Indexed(model.registry.instances, model.records, model.tree, others))


def recall(
    registry: ModuleRegistry, module: Any, in_sight: Mapping[int, Any]
) -> tuple[Model, TreeNode] | None:
    """The recent model that holds `module`, unless a change could give it another owner."""
    for instances, records, tree, others in _recent.models:
        if (
            instances is registry.instances
            and (nodes := tree.holds(module))
            and tree.root not in nodes
            and any(tree.root in tree.holds(each) for each in in_sight.values())
            and not any(module is each for each in instances.given())
            and _others(tree, in_sight) <= others
            and tree.is_as_indexed(nodes[0])
        ):
            return resume_model(Model(registry, records, tree, staged=False)), nodes[0]
    return None


def _others(tree: Tree, in_sight: Mapping[int, Any]) -> set[int]:
    is_container = tree.framework.is_container
    return {key for key, x in in_sight.items() if not tree.holds(x) and not is_container(x)}
