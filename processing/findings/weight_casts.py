"""`weight-casts`: weights are converted to a narrower dtype each time that they are used."""

from collections.abc import Iterator
from typing import NamedTuple

from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed, place_of
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import bits

_LEAST = 0.05  # Of the busy time.
_LEAST_IN_TRAINING = 0.15  # The threshold is higher in training, where float32 weights are usual.


class _Cast(NamedTuple):
    saving: float  # The part of the kernel's time that a cure saves.
    dtypes: str  # "f32 to bf16"


@Evidence
def _casts(ran: Ran) -> dict[str, _Cast]:
    """The cure removes a kernel that only casts. A kernel that also does other work reads less."""
    found = {}
    for kernel in ran.kernels:
        # In a large matmul, the weight's bytes are hidden behind the arithmetic.
        if kernel.kind != "copy" and not kernel.cost.bytes * ran.chip.byte_s >= kernel.compute_s:
            continue
        saved, dtypes = 0, ""
        for part in (x for x in kernel.parts if x.opcode == "convert" and x.operands):
            before, after = part.operands[0].shapes[0], part.shapes[0]
            is_cast = before.is_float and after.is_float and len(before.dims) > 1
            is_cast = is_cast and bits(before.dtype) > bits(after.dtype)
            if is_cast and ran.flow.behind_moves(Value(part)).op in ran.weights:
                saved += before.bytes - after.bytes
                dtypes = f"{before.dtype} to {after.dtype}"
        if saved:
            only_casts = kernel.kind == "copy" and all(x.opcode == "convert" for x in kernel.parts)
            saving = 1 if only_casts else saved / max(kernel.cost.bytes, saved)
            found[kernel.op.name] = _Cast(saving, dtypes)
    return found


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    casts, trains = unclaimed.having(_casts), selected.has_phase("backward", "optimizer")
    saved = {row: unclaimed.ops[row].ms * cast.saving for row, cast in casts.items()}
    if (
        sum(saved.values())
        <= (_LEAST_IN_TRAINING if trains else _LEAST) * summary(selected).busy_ms
    ):
        return
    dtypes = casts[max(saved, key=saved.__getitem__)].dtypes
    place = place_of([unclaimed.ops[row] for row in casts])
    ms = unclaimed.claim_parts({row: cast.saving for row, cast in casts.items()})
    cure = "Cast them once when you load them, or build the model with that `param_dtype=`."
    if trains:
        cure = (
            "Keep them in the narrower dtype with `param_dtype=`, if training bears that rounding."
        )
    message = (
        f"Converting the weights of {place.text} from {dtypes} on each use costs {duration(ms)} a "
        f"step. {cure}"
    )
    yield place.finding("weight-casts", message, ms)


CHECK = Check(("weight-casts",), _find)
