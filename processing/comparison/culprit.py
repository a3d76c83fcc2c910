"""Follows a change down the module tree for as long as one child explains most of it."""

from collections.abc import Sequence

import numpy as np

from nnxprof.processing.comparison.judgement import Judgement
from nnxprof.processing.comparison.model import ModuleChange
from nnxprof.processing.profile.model import ModuleNode

# The share of a row's change that one child must hold for the search to go down to it: half if the
# row itself has no verdict, most if it has, and nearly all if several children's work changed.
# Of two children that changed alike, noise often gives one well over half.
_HALF, _MOST, _NEARLY_ALL = 0.5, 0.7, 0.85
_OUTWEIGHS = 1.5


def main_cause(
    tree: Sequence[ModuleNode], changes: Sequence[ModuleChange], judgement: Judgement, sign: int
) -> ModuleChange | None:
    """The deepest module that explains most of a slowdown (`sign` 1) or a speed-up (-1)."""
    step, idle = judgement.step.sign.tolist()
    explained, opposed = (_explained(tree, judgement, way) for way in (sign, -sign))
    children: dict[int, list[int]] = {}
    for row, module in enumerate(tree):
        children.setdefault(module.parent, []).append(row)
    tops = children.get(-1, [])
    whole, against = sum(explained[row] for row in tops), sum(opposed[row] for row in tops)
    moved_elsewhere = step != sign and whole < _OUTWEIGHS * against
    is_the_hosts = idle == sign and sign * judgement.step.net_ms[1] > _OUTWEIGHS * whole
    if step == -sign or moved_elsewhere or is_the_hosts or whole <= judgement.least_ms:
        return None
    verdicts = ("slower", "added") if sign > 0 else ("faster", "removed")
    found, row = None, max(tops, key=explained.__getitem__)
    while True:
        if is_flagged := changes[row].verdict in verdicts:
            found = changes[row]
        child = max(children.get(row, ()), key=explained.__getitem__, default=None)
        several = judgement.reworked[children.get(row, [])].sum() > 1
        most = _HALF if not is_flagged else _NEARLY_ALL if several else _MOST
        if child is None or explained[child] <= most * explained[row]:
            return found
        row = child


def _explained(tree: Sequence[ModuleNode], judgement: Judgement, sign: int) -> list[float]:
    """Each row's part of the change. Its unchanged descendants would only add their noise."""
    explained: list[float] = (sign * judgement.own_ms).clip(0).tolist()
    totals = judgement.totals
    certain = np.where(totals.sign == sign, sign * totals.net_ms, 0).tolist()
    for row in reversed(range(len(tree))):
        if explained[row] < certain[row] / 2:  # Spread too thinly to show in any one descendant.
            explained[row] = certain[row]
        if tree[row].parent >= 0:
            explained[tree[row].parent] += explained[row]
    return explained
