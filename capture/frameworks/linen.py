"""Flax Linen. It opens its own scopes, and only a root's is replaced by ours."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from nnxprof.capture.internals import private_flax, private_jax
from nnxprof.capture.internals.hooks import Hook
from nnxprof.capture.naming.changing import Invocation, changing
from nnxprof.capture.naming.framework import (
    Framework,
    Invoke,
    Members,
    RematFunction,
    size_of,
    through_transform,
    weights_of,
)
from nnxprof.capture.naming.instances import ModelFingerprint
from nnxprof.capture.naming.registry import ModuleRegistry
from nnxprof.capture.naming.stack import (
    Call,
    active_registry,
    entered,
    is_staging,
    lend_weights,
    mark_stages,
    note_call,
    note_inputs,
    open_model,
    root_scope_of,
    runs_since,
    thread_state,
)
from nnxprof.capture.naming.tree import TreeNode
from nnxprof.processing.format.scope_syntax import module_scope


class Linen(Framework):
    holds_state = False
    remat = RematFunction("flax.linen", "nn", "remat", takes_module=True)

    def hooks(self) -> list[Hook]:
        if not private_flax.has_linen_hooks():
            return []
        return [
            private_flax.linen_call_hook(_call_method),
            private_flax.linen_scope_hook(_scope_of),
        ]

    def is_module(self, cls: type) -> bool:
        return issubclass(cls, linen.Module)

    def members(self, module: Any) -> Members:
        """A bound module's parameters include its children's, which are made during its call."""
        params = {} if module.scope is None else module.variables.get("params", {})
        return Members({}, {("params",): params})

    def is_same(self, model: Any, other: Any) -> bool:
        return isinstance(other, linen.Module) and bool(model == other.clone(parent=None))

    def rematerialised(
        self, module: Any, invoke: Invoke, args: Any, kwargs: Any, policy: Any
    ) -> Any:
        return through_transform(
            lambda function: linen.remat(private_flax.as_no_method(function), policy=policy)(
                module
            ),
            lambda copy: invoke(copy, args, kwargs),
        )


LINEN = Linen()


def _call_method(
    proceed: Callable[..., Any], module: linen.Module, function: Any, args: Any, kwargs: Any
) -> Any:
    registry = active_registry()
    method = getattr(function, "__name__", "__call__")
    # Linen checks a module's `setup` by calling a lambda on a throwaway clone.
    if registry is None or method in ("setup", "<lambda>") or module.scope is None:
        return proceed(module, function, args, kwargs)
    call, is_new = _locate(registry, module, method, (args, kwargs))
    named = functools.partial(_named, proceed, call, is_new, method, function)
    if not changing.around_calls:
        return named(args, kwargs)
    is_layers_own = method == "__call__" and not private_flax.is_lifted(function)
    invoke = functools.partial(private_flax.call_linen_method, function) if is_layers_own else None
    return changing.around_calls(
        Invocation(call, LINEN, method, function, invoke), named, args, kwargs
    )


def _named(
    proceed: Any, call: Call, is_new: bool, method: str, function: Any, args: Any, kwargs: Any
) -> Any:
    first = is_new and note_call(call, method, function, (args, kwargs))
    if not is_new and call.row.path in call.model.calls:
        # `WeightNorm` and its like lift a function of no arguments over the layer that it calls.
        first = note_inputs(call, method, function, (args, kwargs))
    with entered(call):
        result = proceed(call.module, function, args, kwargs)
        if first:
            with contextlib.suppress(Exception):  # A user's pytree may refuse to be flattened.
                _describe(call, result)
    return result


def _scope_of(module: linen.Module) -> str | None:
    """Our scope for `module`, if it is a root that has just been entered."""
    call = thread_state.calls[-1] if thread_state.calls else None
    return call.span if call and call.module is module and call.node.parent is None else None


def _locate(
    registry: ModuleRegistry, module: linen.Module, method: str, arguments: Any
) -> tuple[Call, bool]:
    caller = thread_state.calls[-1] if thread_state.calls else None
    staged, class_name = is_staging(), type(module).__name__
    mark_stages(caller, single_use=caller is None)
    if caller is None:
        weights = weights_of(LINEN, module)
        structure = (class_name, *(getattr(weight, "shape", ()) for weight in weights))
        # Outside jit, new weights are as likely the next step's as another model's.
        seen = ModelFingerprint.of_weights(LINEN, module, structure, weights if staged else ())
        with registry.lock:
            name = registry.instances.identify(seen).name
        model = open_model(
            registry, name, (structure, (method, registry.shapes(arguments))), None, staged
        )
        if thread_state.stages:
            model.records.weights += private_jax.variables_of(seen.origins)
        scope = root_scope_of(model, class_name, method)
        scope.replaces = (module.name or class_name) + (
            "" if method == "__call__" else f".{method}"
        )
        root = TreeNode(None, (), class_name, "")
        stages = len(thread_state.stages)
        return Call(module, model, root, root, [], scope, staged, stages, framework=LINEN), True
    is_itself = isinstance(caller.module, linen.Module) and caller.module.path == module.path
    name = module.name or class_name
    if is_itself and name == (caller.module.name or type(caller.module).__name__):
        node, span = caller.node, caller.span
    else:
        node = caller.row.child((name,), class_name)
        span = f"{caller.span}/{module_scope((name,), class_name, method)}"
    # Scopes opened outside a jit do not reach its ops, so they are opened again.
    scopes = [caller.span] if staged and not caller.staged and node is not caller.node else []
    call = Call(module, caller.model, node, node, scopes, span, staged, len(thread_state.stages))
    call.runs, call.framework = runs_since(caller), LINEN
    return call, node is not caller.node and not private_flax.in_linen_trial_run()


def _describe(call: Call, result: Any) -> None:
    """Records a module after its call, when even one being initialised has its parameters."""
    module = call.module
    own = size_of(LINEN, weights_of(LINEN, module))
    # Under `nn.scan` a module sees one layer's slice of what its root holds.
    roots = [x.module for x in thread_state.calls if isinstance(x.module, linen.Module)]
    root = next(x for x in reversed(roots) if not x.path or x is roots[0])
    weights = _weights_below(root, module.path[len(root.path) :])
    whole = sum(math.prod(private_jax.unbatched_shape(weight)) for weight in weights) or own
    parent = thread_state.calls[-2] if len(thread_state.calls) > 1 else None
    stacked = whole // own if own else 1
    top_of_stack = stacked > 1 and (parent is None or len(thread_state.stages) > parent.stages)
    if parent and not _is_child(module, parent.module):
        lend_weights(LINEN, module)
    # While it is being initialised, a module gets its own weights only after its children's calls.
    own_ids = {id(private_jax.origin(weight)) for weight in weights_of(LINEN, module)}
    call.borrowed = {key: size for key, size in call.borrowed.items() if key not in own_ids}
    call.model.records.note(
        call.node.path,
        class_name=type(module).__name__,
        params=whole + sum(call.borrowed.values()),
        outputs=call.model.registry.shapes(result),
        repeats=stacked if top_of_stack else None,
    )


def _is_child(module: linen.Module, caller: Any) -> bool:
    return (
        isinstance(caller, linen.Module) and module.path[:-1] == caller.path and bool(module.path)
    )


def _weights_below(module: linen.Module, path: tuple[str, ...]) -> list[Any]:
    params = module.variables.get("params", {})
    for name in path:
        params = params.get(name, {})
    return jax.tree.leaves(params)
