"""The blocks of a planned model, the recipes for a block's remat, and their estimated effects."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from nnxprof.processing.base.paths import is_special, lineage, name_of, pattern_of
from nnxprof.processing.by_module.memory.summary import MemorySummary
from nnxprof.processing.profile.modules import Module, module_stats, per_step
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.work import peak_bytes_per_s
from nnxprof.processing.program.model import Shape

# Policies by the name of a block's child. The empty name is the block itself.
Recipe = tuple[tuple[str, str], ...]

_HEAVY, _MOST_HEAVY = 0.1, 3  # A child with this part of the blocks' bytes gets its own policy.
_MOSTLY = 0.8
_MATMUL_FLOPS = 32  # For each byte of a layer's result. A norm has fewer.
_LEAST = 0.01  # Of the activations, for a module to be a block.


@dataclass(eq=False)
class Part:
    """A module that was called. Its figures are for one step on one device."""

    path: str  # Without the user's own named scopes.
    row: Module
    held: int  # Its activations at the peak, with its children's.
    output_bytes: float
    stacking_ms_per_byte: float  # The time to stack a byte of residuals. It is 0 outside a scan.
    children: list["Part"] = field(default_factory=list)
    is_repeated: bool = False

    @property
    def forward_ms(self) -> float:
        return self.row.phases.get("forward", 0.0)

    def matmuls(self) -> list["Part"]:
        """The layers with a matrix or a filter, in the order of their calls."""
        if self.children:
            return [layer for child in self.children for layer in child.matmuls()]
        is_dense = (self.row.model_flops or 0) > _MATMUL_FLOPS * self.output_bytes
        return [self] if self.row.params and is_dense else []

    @property
    def is_convolution(self) -> bool:
        return "Conv" in (self.row.class_name or "")


class Worth(NamedTuple):
    """An estimate of what a recipe changes."""

    dropped_bytes: float = 0  # The activations that the recipe does not keep.
    kept_bytes: float = 0  # The results that it keeps in their place.
    matmul_ms: float = 0  # Of recomputation.
    other_ms: float = 0
    stacking_ms: float = 0  # It is negative: the time saved on arrays that a scan no longer stacks.


def blocks_of(selected: Selected, memory: MemorySummary) -> list[Part]:
    """The layers of each stack, and the other large modules beside the stacks."""
    roots = _tree(selected, memory)
    least = _LEAST * sum(root.held for root in roots)
    found = [block for root in roots for child in root.children for block in _blocks(child)]
    blocks = [x for x in found if x.children and (x.is_repeated or x.held > least)]
    return blocks or [x for x in found if x.held]


def _tree(selected: Selected, memory: MemorySummary) -> list[Part]:
    rows = {x.path: per_step(x, selected) for x in module_stats(selected) if not is_special(x.path)}
    parts: dict[str, Part] = {}
    roots: list[Part] = []
    ms_per_byte = 1e3 / (peak_bytes_per_s(selected) or math.inf)
    for path, row in rows.items():
        if row.inputs is None:  # A scope, or a module that only holds others.
            continue
        names = [name_of(x) for x in lineage(path) if x not in rows or rows[x].class_name]
        held = memory.modules[path].kinds["activations"] if path in memory.modules else 0
        shapes = filter(None, map(Shape.parse, row.outputs or ()))
        output = sum(x.bytes for x in shapes) * (row.calls or 1) / len(selected.devices)
        parts[path] = Part("/".join(names), row, held, output, ms_per_byte * ((row.calls or 1) > 1))
        above = [parts[x] for x in lineage(path)[:-1] if x in parts]
        (above[-1].children if above else roots).append(parts[path])
    for parent in parts.values():
        siblings = Counter(pattern_of(child.path) for child in parent.children)
        for child in parent.children:
            is_in_loop = (child.row.calls or 1) > (parent.row.calls or 1)
            child.is_repeated = is_in_loop or siblings[pattern_of(child.path)] > 1
    return roots


def _blocks(part: Part) -> list[Part]:
    below = [block for child in part.children for block in _blocks(child)]
    stacked = sum(x.held for x in below if x.is_repeated and x.children)
    # Linen numbers every child, so a block's two equal halves look like a stack too.
    is_stack = stacked > (_MOSTLY * part.held if part.is_repeated else 0)
    return below if is_stack else [part]


def policies_for(blocks: Sequence[Part]) -> list[str]:
    """Return the policy, if any, that keeps the matmuls. A convolution needs `dots_saveable`."""
    layers = [layer for block in blocks for layer in block.matmuls()]
    kinds = {"dots_saveable" if layer.is_convolution else "dots" for layer in layers}
    return sorted(kinds, reverse=True)[:1]


def recipes_for(blocks: Sequence[Part]) -> list[Recipe]:
    """Every combination of a policy for each heavy child, and one for all the light ones."""
    held = Counter[str]()
    for block in blocks:
        for child in block.children:
            held[_below(child, block)] += child.held
    heavy = [name for name, size in held.most_common(_MOST_HEAVY) if size > _HEAVY * held.total()]
    light = tuple((name, "full") for name, size in held.items() if size and name not in heavy)
    leaves = {_below(x, block) for block in blocks for x in block.children if not x.children}
    keeping = policies_for(blocks)
    options: list[list[Recipe]] = [
        [(), *(((name, x),) for x in ["full", *([] if name in leaves else keeping)])]
        for name in heavy
    ]
    recipes = (sum(each, ()) for each in product(*options, [(), light]))
    return [recipe for recipe in dict.fromkeys(recipes) if recipe]


def applied(recipe: Recipe, block: Part) -> Iterable[tuple[Part, str]]:
    parts = {"": block} | {_below(child, block): child for child in block.children}
    return [(parts[name], policy) for name, policy in recipe if name in parts]


def worth(recipe: Recipe, block: Part) -> Worth:
    found = [_worth(part, policy) for part, policy in applied(recipe, block)]
    return Worth(*map(sum, zip(*found, strict=True))) if found else Worth()


def _worth(part: Part, policy: str) -> Worth:
    layers = part.matmuls()
    other_ms = max(part.forward_ms - sum(x.forward_ms for x in layers), 0)
    if policy == "full":  # The last matmul's result is no residual, so it does not run again.
        again, kept = sum(x.forward_ms for x in layers[:-1]), part.output_bytes
    else:
        again, kept = 0.0, max(sum(x.output_bytes for x in layers), part.output_bytes)
    kept = min(kept, part.held)
    # What a scan no longer stacks is not written, not read, and no part of the recomputation.
    saved_ms = 3 * (part.held - kept) * part.stacking_ms_per_byte
    return Worth(part.held, kept, again, other_ms, -saved_ms)


def as_patterns(policies: Mapping[str, str], blocks: Sequence[Part]) -> dict[str, str]:
    """Rewrite the paths with a star for the layer's number, where all layers have one policy."""
    alike: dict[str, list[str]] = defaultdict(list)
    for part in (x for block in blocks for x in (block, *block.children)):
        alike[pattern_of(part.path)].append(part.path)
    found = {}
    for path, policy in policies.items():
        members = alike[pattern_of(path)]
        is_shared = len(members) > 1 and all(policies.get(x) == policy for x in members)
        found[pattern_of(path) if is_shared else path] = policy
    return found


def _below(child: Part, block: Part) -> str:
    return child.path.removeprefix(f"{block.path}/")
