"""An index of the modules below a root, which also finds the copies that transforms make."""

import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from nnxprof.capture.internals import private_jax
from nnxprof.capture.naming.copies import Lineage, own_tag
from nnxprof.capture.naming.framework import Framework, Keys, member_at, members_of, parameters_of
from nnxprof.processing.base.paths import path_part
from nnxprof.processing.format.scope_syntax import ANY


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


_OPENED_AT_ONCE = 4


class _Facts(NamedTuple):
    """The facts about a module that do not depend on where it is held."""

    class_name: str
    sizes: dict[int, int]  # The size of each parameter, its descendants' too, by id.
    weights: tuple[str, ...]
    structure: Hashable
    children: dict[Keys, int]


class Copy(NamedTuple):
    """A module with no tag that is a copy of a module in the tree."""

    module: weakref.ref[Any]
    originals: list[TreeNode]  # There are several if they cannot be told apart.
    lookalikes: list[TreeNode]  # See `Tree.lookalikes`. A slice looks like a stack of any length.


class Tree:
    """Where each module below `root` is. A shared module has several nodes.

    Where layers hold earlier layers, the paths to a module double with every layer. So only a
    module's first few nodes get their children at once, and the others when they are called.
    """

    def __init__(self, framework: Framework, root: Any, *, counts_all_arrays: bool = False) -> None:
        self.framework = framework
        self._counts_all_arrays, self.has_other_arrays = counts_all_arrays, False
        self.root = TreeNode(None, (), type(root).__name__, "")
        self.nodes: list[TreeNode] = []
        self._by_id: dict[int, tuple[weakref.ref[Any], list[TreeNode]]] = {}
        self._by_tag: dict[int, tuple[Any, list[TreeNode]]] = {}
        self._copies: dict[int, Copy] = {}
        self._equal: dict[Hashable, list[TreeNode]] = defaultdict(list)
        self._facts: dict[int, _Facts] = {}
        self._closed: set[TreeNode] = set()  # The nodes that have no children yet.
        self._modules: dict[TreeNode, int] = {}  # Each node's module, by id.
        self._learn(root, set())
        self._place(self.root, id(root))
        for node in self.nodes:  # The list grows during the loop, breadth first.
            if node in self._by_id[self._modules[node]][1][:_OPENED_AT_ONCE]:
                self.open(node)

    def _learn(self, module: Any, above: set[int]) -> _Facts:
        if known := self._facts.get(id(module)):
            return known
        nodes: list[TreeNode] = []
        self._by_id[id(module)] = weakref.ref(module), nodes
        if (tag := own_tag(self.framework, module)) is not None:
            self._by_tag[id(tag)] = (tag, nodes)

        sizes: dict[int, int] = {}
        weights: list[str] = []
        parts: list[Hashable] = [type(module).__name__]
        children, params, others = members_of(self.framework, module)
        self.has_other_arrays |= bool(others)
        for keys, param in (others if self._counts_all_arrays else params).items():
            shapes = self.framework.shapes(param)
            sizes[id(param)] = sum(map(math.prod, shapes))
            if len(shapes) == 1:
                weights.append(f"{'.'.join(keys)} {','.join(map(str, shapes[0]))}")
            parts.append((keys, *shapes))
        above.add(id(module))
        for keys, member in children.items():
            if id(member) not in above:
                child = self._learn(member, above)
                sizes |= child.sizes
                parts.append((keys, child.structure))
        above.remove(id(module))
        held = {keys: id(member) for keys, member in children.items()}
        facts = _Facts(type(module).__name__, sizes, tuple(weights), hash(tuple(parts)), held)
        self._facts[id(module)] = facts
        return facts

    def _place(self, node: TreeNode, module: int) -> None:
        facts, nodes = self._facts[module], self._by_id[module][1]
        node.params = nodes[0].params if nodes else sum(facts.sizes.values())
        node.weights, node.structure = facts.weights, facts.structure
        if not nodes:
            self._equal[node.structure].append(node)
        nodes.append(node)
        self.nodes.append(node)
        self._modules[node] = module
        self._closed.add(node)

    def open(self, node: TreeNode) -> list[TreeNode]:
        """Gives a node its children if it has none yet, and returns the new ones."""
        if node not in self._closed:
            return []
        self._closed.remove(node)
        above = {self._modules[each] for each in node.chain}
        for keys, module in self._facts[self._modules[node]].children.items():
            if module not in above:
                node.children.append(child := node.child(keys, self._facts[module].class_name))
                self._place(child, module)
        return node.children

    def is_as_indexed(self, node: TreeNode) -> bool:
        """Whether the modules from the root to `node` still hold one another by the same names."""
        modules = [self._by_id[self._modules[each]][0]() for each in node.chain]
        return modules[0] is not None and all(
            child is not None and member_at(parent, step.keys) is child
            for (parent, child), step in zip(pairwise(modules), node.chain[1:], strict=True)
        )

    def depth_first(self) -> Iterator[TreeNode]:
        waiting = [self.root]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.children)

    def count_whole_stack(self, root: Any, original: Any) -> bool:
        """Whether a `vmap` or `scan` maps over the root. If so, counts all slices' parameters."""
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
        """Indexes a copy of the module at `node` that has no tag, or was made before this index."""
        if not self.framework.has_tags:
            self._copies[id(copy)] = Copy(weakref.ref(copy), [node], [node])
        elif (tag := own_tag(self.framework, copy)) is not None:
            self._by_tag[id(tag)] = (tag, [node])
        held = self.framework.members(copy).children
        for child in node.children:
            if type(held.get(child.keys)).__name__ == child.class_name:
                self.adopt(held[child.keys], child)

    def trace_back(self, module: Any, caller: TreeNode | None, *, staged: bool) -> list[TreeNode]:
        """Adopts a module with no tag, if it is a copy, and returns the nodes of its originals.

        Where its weights cannot be followed, as outside jit, it is taken for a layer of the stacks
        below `caller` that have its class and shapes.
        """
        if self.framework.has_tags:
            return []
        placed = (x() for x, nodes in self._by_id.values() if nodes and (caller or nodes[0].parent))
        lineage = Lineage(self.framework, module, placed)
        originals = [self.holds(x)[0] for x in lineage.originals(outside_jit=True)]
        if not originals and (lineage.is_lost or not staged):
            stacks = (self.holds(x)[0] for x in lineage.lookalikes(only_stacks=True))
            originals = [x for x in stacks if caller in x.chain]
        if originals:
            self.adopt(module, originals[0])
            alike = (self.holds(x)[0] for x in lineage.lookalikes())
            lookalikes = list(dict.fromkeys([*originals, *alike]))
            self._copies[id(module)] = Copy(weakref.ref(module), originals, lookalikes)
        return originals

    def as_copy(self, module: Any) -> Copy | None:
        copy = self._copies.get(id(module))
        return copy if copy and copy.module() is module else None

    def holds(self, module: Any) -> list[TreeNode]:
        """The nodes of this module object, and not of its copies."""
        reference, nodes = self._by_id.get(id(module), (None, []))
        return nodes if reference and reference() is module else []

    def holds_original(self, module: Any) -> list[TreeNode]:
        """The nodes of the module that `module` is a copy of."""
        if copy := self.as_copy(module):
            return copy.originals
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
