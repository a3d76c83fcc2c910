"""An index of the modules below a root, which also finds the copies that transforms make."""

import math
import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nnxprof.capture.internals import private_jax
from nnxprof.capture.naming.families import own_tag
from nnxprof.capture.naming.framework import Framework, Keys, members_of, parameters_of
from nnxprof.processing.format.scope_syntax import ANY
from nnxprof.processing.paths import path_part


@dataclass(eq=False)
class TreeNode:
    """One position in a model. It refers to no array, so it can outlive a trace."""

    parent: "TreeNode | None"
    keys: Keys  # From its parent.
    class_name: str
    path: str  # Below the root: "" or "/blocks.1/attn".
    params: int = 0
    weights: tuple[str, ...] = ()  # See `ModuleRecord.weights`.
    # Equal for modules that JAX may take for one another: their classes and parameter shapes.
    structure: Hashable = None
    children: list["TreeNode"] = field(default_factory=list)

    @cached_property
    def chain(self) -> tuple["TreeNode", ...]:
        """The nodes from the root to this one."""
        return (*self.parent.chain, self) if self.parent else (self,)

    def child(self, keys: Keys, class_name: str) -> "TreeNode":
        return TreeNode(self, keys, class_name, f"{self.path}/{path_part('.'.join(keys))}")


class Tree:
    """Where each module below `root` is. A shared module has several nodes."""

    def __init__(self, framework: Framework, root: Any, *, counts_all_arrays: bool = False) -> None:
        self.framework = framework
        self._counts_all_arrays, self.has_other_arrays = counts_all_arrays, False
        self.root = TreeNode(None, (), type(root).__name__, "")
        self.nodes: list[TreeNode] = []
        self._by_id: dict[int, tuple[weakref.ref[Any], list[TreeNode]]] = {}
        self._by_tag: dict[int, tuple[Any, list[TreeNode]]] = {}
        self._equal: dict[Hashable, list[TreeNode]] = defaultdict(list)
        self._add(self.root, root, ())

    def _add(self, node: TreeNode, module: Any, above: tuple[int, ...]) -> dict[int, int]:
        self.nodes.append(node)
        nodes = self._by_id.setdefault(id(module), (weakref.ref(module), []))[1]
        nodes.append(node)
        if (tag := own_tag(self.framework, module)) is not None:
            self._by_tag[id(tag)] = (tag, nodes)
        sizes: dict[int, int] = {}
        parts: list[Hashable] = [node.class_name]
        above = (*above, id(module))
        children, params, others = members_of(self.framework, module)
        self.has_other_arrays |= bool(others)
        for keys, param in (others if self._counts_all_arrays else params).items():
            shapes = self.framework.shapes(param)
            sizes[id(param)] = sum(map(math.prod, shapes))
            if len(shapes) == 1:
                node.weights += (f"{'.'.join(keys)} {','.join(map(str, shapes[0]))}",)
            parts.append((keys, *shapes))
        for keys, member in children.items():
            if id(member) not in above:
                node.children.append(child := node.child(keys, type(member).__name__))
                sizes |= self._add(child, member, above)
                parts.append((keys, child.structure))
        node.params, node.structure = sum(sizes.values()), hash(tuple(parts))
        if len(nodes) == 1:
            self._equal[node.structure].append(node)
        return sizes

    def count_whole_stack(self, root: Any, original: Any) -> bool:
        """Counts every member, if a `vmap` or `scan` goes over the root, and says if one does."""
        framework = self.framework
        seen = parameters_of(framework, root)
        whole = {id(x): [private_jax.unbatched_shape(a) for a in framework.arrays(x)] for x in seen}
        if original is not None and len(theirs := parameters_of(framework, original)) == len(seen):
            whole = {id(x): framework.shapes(other) for x, other in zip(seen, theirs, strict=True)}
        pairs = [
            pair for x in seen for pair in zip(framework.shapes(x), whole[id(x)], strict=False)
        ]
        if not any(len(full) > len(shape) for shape, full in pairs):
            return False
        for reference, nodes in self._by_id.values():
            shapes = (
                shape for x in parameters_of(framework, reference()) for shape in whole[id(x)]
            )
            params = sum(map(math.prod, shapes))
            for node in nodes:
                node.params = params
        return True

    def adopt(self, copy: Any, node: TreeNode) -> None:
        """Indexes a copy of the module at `node` that was made before this index."""
        if (tag := own_tag(self.framework, copy)) is not None:
            self._by_tag[id(tag)] = (tag, [node])
        held = self.framework.members(copy).children
        for child in node.children:
            if child.keys in held:
                self.adopt(held[child.keys], child)

    def holds(self, module: Any) -> list[TreeNode]:
        """The nodes of this very object."""
        reference, nodes = self._by_id.get(id(module), (None, []))
        return nodes if reference and reference() is module else []

    def holds_original(self, module: Any) -> list[TreeNode]:
        """The nodes of the module that `module` is a copy of."""
        return self._by_tag.get(id(self.framework.tag(module)), (None, []))[1]

    def lookalikes(self, node: TreeNode) -> list[TreeNode]:
        """The modules that a function compiled for `node` would serve as well, itself included."""
        return self._equal[node.structure]


def any_of(nodes: list[TreeNode]) -> TreeNode:
    """One node that stands for all of `nodes`, such as `blocks.*/attn`."""
    chains = [node.chain for node in nodes]
    merged = chains[0][0]
    for level in list(zip(*chains, strict=False))[1:]:
        if len(set(level)) == 1:
            merged = level[0]
        elif len({(len(chain), len(x.keys)) for chain, x in zip(chains, level, strict=True)}) > 1:
            return merged.child((ANY,), nodes[0].class_name)
        else:
            columns = zip(*(node.keys for node in level), strict=True)
            keys = tuple(column[0] if len(set(column)) == 1 else ANY for column in columns)
            merged = merged.child(keys, level[0].class_name)
    if len(merged.chain) < max(map(len, chains)):
        return merged.child((ANY,), nodes[0].class_name)
    return merged
