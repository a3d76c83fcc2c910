"""`extra-flops`: a module's matmuls run many more FLOPs than its code has."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from nnxprof.processing.base.paths import PHASES, is_special, parent_of, pattern_of
from nnxprof.processing.base.tables import Floats, median, total
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import (
    Check,
    Evidence,
    Finding,
    Ran,
    Unclaimed,
    grouped,
    place_of,
)
from nnxprof.processing.profile.model import COMPUTE
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.work import model_flops
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.opcodes import is_compilers_remat

_MORE_FLOPS = 1.5
_LEAST = 1e-3  # Of all FLOPs.


@Evidence
def _dilated(ran: Ran) -> dict[str, bool]:
    """Find transposed convolutions. XLA runs them over inserted zeros, and no cure avoids that."""
    flow, found = ran.flow, {}
    for kernel in ran.kernels:
        if kernel.kind == "convolution" and kernel.main:
            moves = flow.moves_behind(Value(kernel.main.operands[0]))
            if any(x[2] for move in moves for x in move.op.attributes.get("padding", ())):
                found[kernel.op.name] = True
    return found


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """All of a module's time is taken to shrink with its FLOPs, as its ops share their arrays."""
    times, written = selected.times, model_flops(selected)
    rows = (times.kind == COMPUTE) & (times.phase != PHASES.index("optimizer"))
    ran, wasted = (
        total(times.module[rows], flops[rows], len(written))
        for flops in (times.flops - times.recompute_flops, times.wasted_flops)
    )
    paths = [module.path for module in selected.profile.modules]
    dense = {
        paths[x]: float(ran[x] / (ran[x] - wasted[x])) for x in np.flatnonzero(wasted).tolist()
    }
    if not (ratios := dense | _ratios(paths, ran, written)):
        return
    # What XLA computes again for want of memory has its own warning, and another cure.
    dilated = unclaimed.having(_dilated)
    for row, op in unclaimed.ops.items():
        if is_compilers_remat(op.name) or row in dilated:
            ratios.pop(op.paths[0], None)
    by_path = defaultdict(list)
    for row, op in unclaimed.ops.items():
        # Beside a dense `ragged_dot`, only the masks and copies that XLA added for it grow.
        name = selected.profile.ops[row].op_name
        grows = op.paths[0] not in dense or "ragged_dot" in name or not op.source
        if op.paths[0] in ratios and grows and op.kind != "collective" and op.phase != "optimizer":
            by_path[op.paths[0]].append(op)

    def cause(path: str) -> tuple[str, bool, int]:
        return parent_of(pattern_of(path)), path in dense, round(ratios[path])

    for paths in grouped(by_path, cause):
        own = [op for path in paths for op in by_path[path]]
        if not (matmuls := [op for op in own if op.kind in ("matmul", "convolution")]):
            continue  # Other arithmetic is hidden behind its traffic.
        place, ratio = place_of(matmuls), median([ratios[path] for path in paths])
        mesh = selected.profile.programs[max(own, key=lambda op: op.ms).program].mesh
        if not mesh and paths[0] not in dense:
            continue  # XLA pads its arrays or computes them twice, and no cure for that is known.
        ms = unclaimed.claim(own, 1 - 1 / ratio)
        message = (
            f"{place.text} runs {ratio:.1f}× the FLOPs of its code, which costs {duration(ms)} a "
            f"step. {_cause(ratio, mesh, is_ragged=paths[0] in dense)}"
        )
        yield place.finding("extra-flops", message, ms)


def _ratios(paths: list[str], ran: Floats, written: Floats) -> dict[str, float]:
    """Return the ratio of executed to written FLOPs, for each module where that is large."""
    extra = (ran - written) * (ran > _MORE_FLOPS * written) * (written > 0)
    # FLOPs that only went to a neighbour's row, as those of a merged matmul may, are not extra.
    if not np.isfinite(written).all() or ran.sum() - written.sum() < extra.sum() / 2:
        return {}
    large = np.flatnonzero(extra > _LEAST * ran.sum()).tolist()
    return {paths[x]: float(ran[x] / written[x]) for x in large if not is_special(paths[x])}


def _cause(ratio: float, mesh: Mapping[str, int], *, is_ragged: bool) -> str:
    if is_ragged:
        return (
            "XLA made its `ragged_dot` dense, so that every group multiplies every row. Give each "
            "group a fixed capacity and use a batched matmul, which changes the result where a "
            "group overflows. Or use a grouped kernel, such as Tokamax's `ragged_dot`."
        )
    axes = [axis for axis, count in mesh.items() if abs(count / ratio - 1) < 0.1]
    along = f"along {axes[0]}" if len(axes) == 1 else "of a mesh axis"
    return (
        f"Most likely the devices {along} each repeat the same work. Shard its weight or its input "
        "over that axis."
    )


CHECK = Check(("extra-flops",), _find)
