"""`cache-copies`, in training: a scan over layers stacks all that its backward pass reads.

Unrolled, XLA keeps only some of those arrays, leaves them where they were made, and computes the
cheap ones again inside the kernels that read them.
"""

from collections.abc import Iterator

from nnxprof.processing.attribution.frames import source_line
from nnxprof.processing.attribution.stacking import writes_a_stack
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed, place_of
from nnxprof.processing.profile.selected import Selected

_LEAST = 0.1  # Of the busy time.
_MOST_LAYERS = 100  # More would take too long to compile.


@Evidence
def _stacking(ran: Ran) -> dict[str, tuple[int, str | None]]:
    """Find the kernels that fill or write a stack, each with its scan's length and source line."""
    owner = ran.attributor.owner
    # Under `prevent_cse=False`, as is usual in a scan, unrolling would undo a remat.
    if not ran.trains or ran.has_remat:
        return {}
    scans = {
        op.shapes[0]: (op.shapes[0].dims[0], source_line(op))
        for op in ran.program.walk()
        if writes_a_stack(op) and owner(op).phase == "forward"
        if op.shapes[0].dims[0] <= _MOST_LAYERS
    }
    moving = (x.op for x in ran.kernels if not x.has_matmuls and x.kind != "collective")
    return {op.name: scans[x] for op in moving for x in op.shapes if x in scans}


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    plan = selected.profile.plan
    if selected.profile.backend != "gpu" or (plan and not plan.fits):  # Then remat comes first.
        return
    stacking = unclaimed.having(_stacking)
    ops = [op for row in stacking if (op := unclaimed.ops[row]).phase != "backward"]
    if (ms := unclaimed.ms(ops)) > _LEAST * unclaimed.busy_ms:
        layers, source = stacking[max(ops, key=lambda op: op.ms).row]
        message = (
            f"The `scan`{f' at {source}' * bool(source)} copies the activations of its {layers} "
            f"iterations into stacks for the backward pass, for {duration(ms)} a step. Give it "
            f"`unroll={layers}`, which compiles for longer."
        )
        yield Finding("cache-copies", message, unclaimed.claim(ops), place_of(ops).path, source)


CHECK = Check(("cache-copies",), _find)
