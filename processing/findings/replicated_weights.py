"""`replicated-weights`: a large weight is whole on every device, while the others are sharded."""

import math
from collections import Counter
from collections.abc import Iterator

from nnxprof.processing.base.tables import median
from nnxprof.processing.base.units import size
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.program.model import Shape

_LARGE_WEIGHT = 1 << 20  # Bytes.


@Evidence
def _state(ran: Ran) -> dict[str, int]:
    """Return each module's bytes at the peak that would shrink if its weights were sharded."""
    held, peak = Counter[str](), ran.opened.peak
    for buffer in peak.buffers if peak and any(x.kind == "collective" for x in ran.kernels) else ():
        if buffer.kind in ("parameters", "gradients", "optimizer_state"):
            held[buffer.path] += buffer.bytes
    return held


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """Report the largest replicated weight, if it is no smaller than the median sharded one."""
    if (number := main_program(selected)) == NO_PROGRAM:
        return
    program = selected.profile.programs[number]
    sizes = [
        (row, shape.bytes)
        for row in program.weights
        if row.shard_bytes is not None and (shape := Shape.parse(row.shape)) and len(shape.dims) > 1
    ]
    sharded = [whole for row, whole in sizes if row.shard_bytes != whole]
    least = max(median(sharded), _LARGE_WEIGHT) if sharded else math.inf
    if not (large := [(row, whole) for row, whole in sizes if row.shard_bytes == whole >= least]):
        return
    state, part = _state.of(program) or {}, min((x.shard_bytes or 0) / (n or 1) for x, n in sizes)
    own = sum(state.get(path, 0) for path in {row.path for row, _ in large})
    freed = max(own, sum(whole for _, whole in large)) * (1 - part)
    # Its collectives stay, in another form, but each device then updates only its own part.
    ms = unclaimed.claim(unclaimed.of_the_update(), freed / max(sum(state.values()), freed))
    (row, whole), more = max(large, key=lambda pair: pair[1]), len(large) - 1
    others = f", and so {'is' if more == 1 else 'are'} {more:,} more" if more else ""
    message = (
        f"The {row.name} of {row.path} ({size(whole)}) is whole on each of "
        f"{math.prod(program.mesh.values()):,} devices{others}, while the other large weights are "
        "sharded. Give it and its optimizer state a PartitionSpec like theirs, and the step needs "
        f"about {size(freed)} less."
    )
    yield Finding("replicated-weights", message, ms, row.path)


CHECK = Check(("replicated-weights",), _find, is_about_time=False)
