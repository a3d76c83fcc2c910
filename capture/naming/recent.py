"""The models whose children were last called outside jit, one by one.

In `for layer in model.layers: layer(x)`, each call would otherwise index the whole model again.
"""

import threading
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from nnxprof.capture.naming.instances import Instances
from nnxprof.capture.naming.registry import ModelRecords, ModuleRegistry
from nnxprof.capture.naming.stack import Model, resume_model
from nnxprof.capture.naming.tree import Tree, TreeNode

_KEPT = 4


class _Indexed(NamedTuple):
    instances: Instances  # New for each block, in which names start again.
    records: ModelRecords
    tree: Tree
    others: set[int]  # What else was in sight, and so might have been the owner.


class _Recent(threading.local):
    def __init__(self) -> None:
        self.models: deque[_Indexed] = deque(maxlen=_KEPT)


_recent = _Recent()


def remember(model: Model, in_sight: Mapping[int, Any]) -> None:
    assert model.tree is not None
    others = _others(model.tree, in_sight)
    _recent.models.appendleft(_Indexed(model.registry.instances, model.records, model.tree, others))


def recall(
    registry: ModuleRegistry, module: Any, in_sight: Mapping[int, Any]
) -> tuple[Model, TreeNode] | None:
    """The model that holds `module`, if nothing has changed that would make it another."""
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
