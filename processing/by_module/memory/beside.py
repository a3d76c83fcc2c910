"""What a real run of a planned program needs on its device, beside XLA's buffer assignment."""

from collections.abc import Iterator

from nnxprof.processing.by_module.memory.arguments import kind_by_name
from nnxprof.processing.by_module.memory.peak import Buffer, PeakMemory
from nnxprof.processing.format.record import PlanRecord
from nnxprof.processing.paths import OUTSIDE
from nnxprof.processing.program.model import Op

_NOTABLE_CONSTANTS = 1 << 20
_CONVOLUTION_WORKSPACE = 32 << 20  # On an H200, cuDNN asked for up to 19 MB.


def beside_the_program(plan: PlanRecord, peak: PeakMemory) -> Iterator[Buffer]:
    weights = {x.shape for x in peak.buffers if x.kind == "parameters"} if plan.unread else set()
    for array in plan.unread:
        kind = kind_by_name(array.name)
        if kind == "inputs" and array.shape in weights:  # Such as an average of the weights.
            kind = "parameters"
        yield Buffer(array.bytes, kind, OUTSIDE, array.shape, array.name, None)
    if (constants := peak.totals.constant_bytes) >= _NOTABLE_CONSTANTS:
        yield Buffer(constants, "parameters", OUTSIDE, None, "arrays that it closes over", None)
    if workspace := peak.growth_with(_workspace_bytes):
        yield Buffer(workspace, "temporaries", OUTSIDE, None, "cuDNN's workspace", None)


def _workspace_bytes(op: Op) -> int:
    """Only the device could tell the compiler its size."""
    target = str(op.attributes.get("custom_call_target")) if op.opcode == "custom-call" else ""
    if target.startswith("__cudnn$fmha") and "Backward" in target:
        return 4 * op.operands[0].shapes[0].size
    if target.startswith("__cudnn$conv"):
        return min(_CONVOLUTION_WORKSPACE, sum(x.shapes[0].bytes for x in (op, *op.operands)))
    return 0
