"""Finds the model's own kernels that a change in its code would make quicker.

Equal layers give one finding. An op's time is claimed once, by the first check that has a cure.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from nnxprof.processing.base.paths import PHASES, common_ancestor, is_special, pattern_of
from nnxprof.processing.base.tables import total
from nnxprof.processing.findings.model import (
    ExtraFlops,
    Place,
    Problem,
    SlowOp,
    UnfusedAttention,
    WeightCasts,
)
from nnxprof.processing.hardware.fits import GPU, attention_s
from nnxprof.processing.profile.model import COMPUTE, ScoresRow, ScoreSteps, Waste
from nnxprof.processing.profile.ops import WholeOp, ops_by_row
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.profile.work import model_flops, peak_bytes_per_s, peak_flops_per_s
from nnxprof.processing.program.opcodes import is_compilers_remat

_Item = TypeVar("_Item")

_MORE_FLOPS = 1.5
_CASTS = 0.05  # Of the busy time,
_CASTS_IN_TRAINING = 0.15  # and where float32 weights are usual.
_ABOVE_FLOOR = 4
_ABOVE_GOOD_KERNEL = 2
_WITHOUT_CAUSE = 0.05  # Of the busy time.


def kernel_findings(selected: Selected) -> Iterator[Problem]:
    ops = _Ops(selected)
    yield from _unfused_attention(ops)
    yield from _extra_flops(ops)
    yield from _weight_casts(ops)
    yield from _slow_ops(ops)


class _Ops:
    """Those that no finding has claimed yet."""

    def __init__(self, selected: Selected) -> None:
        self.selected, self.busy_ms = selected, summary(selected).busy_ms
        self.left = dict(ops_by_row(selected))

    def claim(self, rows: Iterable[int]) -> list[WholeOp]:
        return [self.left.pop(row) for row in list(rows) if row in self.left]

    def waste(self, row: int) -> Waste | None:
        return self.selected.profile.ops[row].waste

    def with_cause(self, cause: str) -> dict[int, Waste]:
        return {row: x for row in self.left if (x := self.waste(row)) and x.cause == cause}


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _place(paths: Sequence[str], source: str | None) -> Place:
    """`paths` has the heaviest first. Modules that are not equal layers go by what holds them."""
    distinct = list(dict.fromkeys(paths))
    patterns = list(dict.fromkeys(map(pattern_of, distinct)))
    if len(patterns) == 1:
        name = patterns[0] if len(distinct) > 1 else distinct[0]
        return Place(distinct[0], name, len(distinct), source)
    path = common_ancestor(distinct) or distinct[0]
    pattern = common_ancestor(patterns) if len(distinct) > len(patterns) else None
    return Place(path, pattern or path, 1, source)


def _place_of(ops: Sequence[WholeOp]) -> Place:
    ops = sorted(ops, key=lambda op: -op.ms)
    return _place([op.paths[0] for op in ops], next((op.source for op in ops if op.source), None))


def _unfused_attention(ops: _Ops) -> Iterator[UnfusedAttention]:
    selected = ops.selected
    peak, bandwidth = peak_flops_per_s(selected), peak_bytes_per_s(selected)
    if not peak or not bandwidth:
        return
    rows = {(op.program, op.name): row for row, op in ops.left.items()}
    layers: list[tuple[ScoresRow, float, float]] = []
    for number, program in enumerate(selected.profile.programs):
        for layer in program.scores:
            own = ops.claim(rows[key] for name in layer.ops if (key := (number, name)) in rows)
            if matmuls := [op for op in own if op.kind in ("matmul", "convolution")]:
                layers.append(
                    (layer, sum(op.ms for op in own), _fused_ms(layer, matmuls, peak, bandwidth))
                )
    for equal in _grouped(sorted(layers, key=lambda x: -x[1]), lambda x: pattern_of(x[0].path)):
        first = equal[0][0]._replace(steps=ScoreSteps.of_all([x.steps for x, _, _ in equal]))
        ms = selected.per_step(sum(own_ms for _, own_ms, _ in equal))
        fused_ms = selected.per_step(sum(fused for _, _, fused in equal))
        place = _place([layer.path for layer, _, _ in equal], first.source)
        yield UnfusedAttention(ms - fused_ms, place, ms, first, selected.profile.backend)


def _fused_ms(layer: ScoresRow, matmuls: Sequence[WholeOp], peak: float, bandwidth: float) -> float:
    """A fused kernel does two matmuls forward, and five backward in place of four."""
    ms = 0.0
    for phase in _grouped(matmuls, lambda op: op.phase == "backward"):
        is_backward = phase[0].phase == "backward"
        calls = sum(op.executions for op in phase) / (4 if is_backward else 2)
        flops = sum(op.flops or 0 for op in phase) * (1.25 if is_backward else 1)
        each = flops / calls * (0.5 if layer.steps.is_causal else 1) / peak if calls else 0
        moving = layer.query_bytes * (8 if is_backward else 4) / bandwidth
        ms += calls * attention_s(each, moving, is_backward=is_backward) * 1e3
    return ms


def _extra_flops(ops: _Ops) -> Iterator[ExtraFlops]:
    """All of a module's own time shrinks with its FLOPs, as its other ops move the same arrays."""
    selected, profile = ops.selected, ops.selected.profile
    ratios = _flop_ratios(selected)
    dense = {ops.left[row].paths[0]: x for row, x in ops.with_cause("ragged").items()}
    ratios |= {path: 1 / (1 - x.saving) for path, x in dense.items() if x.saving < 1}
    # What XLA computes again for want of memory has its own warning, and another cure.
    for op in ops.left.values():
        if is_compilers_remat(op.name):
            ratios.pop(op.paths[0], None)
    by_path = defaultdict(list)
    for row, op in ops.left.items():
        if op.paths[0] in ratios and op.kind != "collective" and op.phase != "optimizer":
            by_path[op.paths[0]].append(row)

    def cause(path: str) -> tuple[str, bool, int]:
        return pattern_of(path).rpartition("/")[0], path in dense, round(ratios[path])

    for paths in _grouped(by_path, cause):
        own = ops.claim(row for path in paths for row in by_path[path])
        if not (matmuls := [op for op in own if op.kind in ("matmul", "convolution")]):
            continue  # Other arithmetic is hidden behind its traffic.
        ms, ratio = sum(op.ms for op in own), float(np.median([ratios[path] for path in paths]))
        mesh = profile.programs[max(own, key=lambda op: op.ms).program].mesh
        yield ExtraFlops(
            selected.per_step(ms) * (1 - 1 / ratio),
            _place_of(matmuls),
            ratio,
            is_ragged=paths[0] in dense,
            mesh=mesh,
        )


def _flop_ratios(selected: Selected) -> dict[str, float]:
    """The modules whose matmuls ran many more FLOPs than their code has."""
    modules, times, written = selected.profile.modules, selected.times, model_flops(selected)
    rows = (times.kind == COMPUTE) & (times.phase != PHASES.index("optimizer"))
    ran = total(times.module[rows], (times.flops - times.recompute_flops)[rows], len(modules))
    extra = (ran - written) * (ran > _MORE_FLOPS * written) * (written > 0)
    # FLOPs that only went to a neighbour's row, as those of a merged matmul may, are not extra.
    if not np.isfinite(written).all() or ran.sum() - written.sum() < extra.sum() / 2:
        return {}
    large = np.flatnonzero(extra > 1e-3 * ran.sum()).tolist()
    ratios = {modules[row].path: float(ran[row] / written[row]) for row in large}
    return {path: ratio for path, ratio in ratios.items() if not is_special(path)}


def _weight_casts(ops: _Ops) -> Iterator[WeightCasts]:
    casts = ops.with_cause("weight-cast")
    # In a large matmul, the weight's bytes are hidden behind the arithmetic.
    casts = {row: x for row, x in casts.items() if not _is_computing(ops.left[row], ops.selected)}
    saved = {row: ops.left[row].ms * x.saving for row, x in casts.items()}
    is_training = any(op.phase in ("backward", "optimizer") for op in ops.left.values())
    if sum(saved.values()) > (_CASTS_IN_TRAINING if is_training else _CASTS) * ops.busy_ms:
        dtypes = casts[max(saved, key=saved.__getitem__)].detail
        place = _place_of(ops.claim(casts))
        yield WeightCasts(ops.selected.per_step(sum(saved.values())), place, dtypes, is_training)


def _is_computing(op: WholeOp, selected: Selected) -> bool:
    peak, bandwidth = peak_flops_per_s(selected), peak_bytes_per_s(selected)
    if not peak or not bandwidth:
        return op.kind != "copy"
    return (op.flops or 0) / peak > (op.bytes or 0) / bandwidth


def _slow_ops(ops: _Ops) -> Iterator[SlowOp]:
    selected, bandwidth = ops.selected, peak_bytes_per_s(ops.selected)
    excess = {}
    for row, op in ops.left.items() if bandwidth else ():
        if op.floor_ms and op.executions and op.kind not in ("attention", "collective", "other"):
            least_s = max(op.floor_ms / 1e3, (op.bytes or 0) / (bandwidth or 1)) / op.executions
            good_ms = GPU["stream"].seconds(0, least_s) * op.executions * 1e3
            if op.ms > max(_ABOVE_FLOOR * op.floor_ms, _ABOVE_GOOD_KERNEL * good_ms):
                excess[row] = op.ms - good_ms

    def sameness(row: int) -> Hashable:
        op, waste = ops.left[row], ops.waste(row)
        label = (op.what or "").rpartition(" ")[0] if op.kind != "convolution" else ""
        return pattern_of(op.paths[0]), op.kind, waste.cause if waste else label

    for rows in _grouped(sorted(excess, key=lambda row: -excess[row]), sameness):
        waste, at_stake = ops.waste(rows[0]), sum(excess[row] for row in rows)
        waste = waste if waste and not waste.saving else None  # The others have their own findings.
        if waste or at_stake > _WITHOUT_CAUSE * ops.busy_ms:
            own = [ops.left[row] for row in rows]
            helpers = _helpers_of_pooling(ops, own) if waste and waste.cause == "pooling" else []
            at_stake += sum(op.ms for op in helpers)
            ms, floor_ms = sum(op.ms for op in own + helpers), sum(op.floor_ms or 0 for op in own)
            at_stake, ms, floor_ms = map(selected.per_step, (at_stake, ms, floor_ms))
            yield SlowOp(at_stake, _place_of(own), own[0], ms, floor_ms, waste)


def _helpers_of_pooling(ops: _Ops, scatters: Sequence[WholeOp]) -> list[WholeOp]:
    """For its scatter, XLA pools once more to find each maximum's place, and fills an array."""
    paths = {op.paths[0] for op in scatters}

    def helps(op: WholeOp) -> bool:
        label = (op.what or "").partition(",")[0]
        return label == "fill" or (label == "pooling" and op.source is None)

    return [op for op in ops.left.values() if op.paths[0] in paths and helps(op)]
