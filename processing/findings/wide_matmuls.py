"""`float32-compute` and `wide-dtype`: matmuls run in 32 bits or more, all of them or a few."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from nnxprof.processing.base.paths import SPECIAL_ROWS
from nnxprof.processing.base.text import listed
from nnxprof.processing.base.units import duration, plural
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed, place_of
from nnxprof.processing.findings.unfused_attention import layers_of
from nnxprof.processing.hardware.chips import Chip
from nnxprof.processing.hardware.fits import FITS
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.work import has_floors, selected_chip
from nnxprof.processing.program.cost.timing import good_s
from nnxprof.processing.program.model import bits

if TYPE_CHECKING:
    from nnxprof.processing.program.cost.kernels import Kernel

_WIDE = ("float32", "high", "highest", "float64")
_OF_ATTENTION = 0.3  # The most that 16 bits save of attention, whose scores stay in float32.
_MOST_FLOPS = 0.5
_LEAST_FLOPS = 0.02  # A router or a small head is often wide on purpose.
_LEAST_SAVED = 0.1  # Of the busy time, for a change of the whole model's rounding.


class _Wide(NamedTuple):
    savings: dict[str, float]  # By op, the part of its time that 16 bits would save.
    share: float  # The fraction of the matmuls' FLOPs that are wide.
    precision: str  # The precision of most of the wide FLOPs.
    casts_ms: float  # What casting the wide weights would take.


@Evidence
def _written(ran: Ran) -> tuple[dict[str, str], dict[str, str]] | None:
    """Keep the dtypes and promotions as written, since a CPU runs every matmul in float32."""
    record = ran.opened.written
    return (dict(record.dtypes), dict(record.promotions)) if record else None


@Evidence
def _wide(ran: Ran) -> _Wide | None:
    chip, flops = ran.chip, Counter[str]()
    for kernel in ran.kernels if chip.has_floors else ():
        if kernel.precision and not kernel.shapes[0].dtype.startswith("c"):  # Complex stays wide.
            flops[kernel.precision] += kernel.cost.flops
    if (wide := sum(flops[x] for x in _WIDE)) <= _LEAST_FLOPS * flops.total():
        return None
    savings = {x.op.name: _saving(x, chip, wide / flops.total()) for x in ran.kernels}
    scores = (name for layer in layers_of(ran) for name in layer.ops if name in savings)
    savings |= {name: min(savings[name], _OF_ATTENTION) for name in scores}
    weights = [x.shapes[0] for x in ran.weights]
    moved = 1.5 * sum(x.bytes for x in weights if bits(x.dtype) > 16)
    casts_ms = 1e3 * moved * chip.byte_s / FITS[chip.backend].memory
    return _Wide(savings, wide / flops.total(), max(_WIDE, key=flops.__getitem__), casts_ms)


def _saving(kernel: "Kernel", chip: Chip, share: float) -> float:
    """Return the fraction saved. An op that is no wide matmul narrows with probability `share`."""
    if (dtype := kernel.shapes[0].dtype) not in ("f32", "f64"):
        return 0
    narrowing, is_wide = 16 / bits(dtype), kernel.precision in _WIDE
    narrow = kernel._replace(
        cost=kernel.cost._replace(bytes=int(kernel.cost.bytes * narrowing)),
        uncached_bytes=kernel.uncached_bytes * narrowing,
        matmul_s=kernel.cost.flops * chip.flop_s if is_wide else kernel.matmul_s,
        floor_s=0,
    )
    saving = max(0, 1 - good_s(narrow, chip) / (good_s(kernel, chip) or math.nan))
    return saving if is_wide else saving * share


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    if (number := main_program(selected)) == NO_PROGRAM:
        return
    program = selected.profile.programs[number]
    wide, (dtypes, promotions) = _wide.of(program), _written.of(program) or ({}, {})
    if wide and (wide.share > _MOST_FLOPS or promotions):
        yield from _whole_model(selected, unclaimed, wide, promotions)
        return
    flops = {
        path: (program.model_flops or {}).get(path, {}).get("forward", 0)
        for path, dtype in dtypes.items()
        if path not in SPECIAL_ROWS and dtype.startswith(("f", "bf"))
    }
    narrow, every = Counter[str](), sum(flops.values())
    for path in (x for x in flops if bits(dtypes[x]) <= 16):
        narrow[dtypes[path]] += int(flops[path])
    paths = [x for x in flops if bits(dtypes[x]) > 16 and flops[x] > _LEAST_FLOPS * every]
    ops = [x for x in unclaimed.ops.values() if x.paths[0] in paths and x.phase != "optimizer"]
    if ops and narrow.total() > _MOST_FLOPS * every and (wide or not has_floors(selected)):
        path, ((usual, _),) = max(paths, key=flops.__getitem__), narrow.most_common(1)
        others = f" (with {plural(len(paths) - 1, 'other layer')})" if paths[1:] else ""
        message = (
            f"{path}{others} multiplies in {dtypes[path]} where most layers use {usual}, at half "
            "their rate or less on a GPU. Give it their `dtype=`, which changes the rounding, and "
            "check that nothing before it casts its input up."
        )
        source = place_of([op for op in ops if op.paths[0] == path] or ops).source
        yield Finding("wide-dtype", message, unclaimed.claim(ops, 0.5), path, source)


def _whole_model(
    selected: Selected, unclaimed: Unclaimed, wide: _Wide, promotions: dict[str, str]
) -> Iterator[Finding]:
    ops = unclaimed.named(main_program(selected), wide.savings)
    trains, chip = selected.has_phase("backward"), selected_chip(selected)
    # The optimizer keeps its dtype. In training, so do the other ops outside the model.
    is_model = {"optimizer": False, "other": not trains}
    ops = [op for op in ops if is_model.get(op.phase, True) or op.kind == "matmul"]
    matmuls = [op for op in ops if op.kind in ("matmul", "convolution") and wide.savings[op.name]]
    saved_ms = sum(unclaimed.ms([op]) * wide.savings[op.name] for op in ops)
    net_ms = saved_ms - wide.casts_ms * (trains and not promotions)
    if not matmuls or net_ms < _LEAST_SAVED * unclaimed.busy_ms:
        return
    ms = unclaimed.claim_parts({op.row: wide.savings[op.name] * net_ms / saved_ms for op in ops})
    place, dtype = place_of(matmuls), "jnp.bfloat16"
    if chip and 0 < chip.generation < 8:  # Such a GPU has no bfloat16.
        dtype = "jnp.float16"
    cure = (
        f"Give every layer `dtype={dtype}`. Where layers have no such option, cast the weights and "
        "the inputs inside the loss. Keep the stored weights, the optimizer and the loss in "
        "float32."
    )
    if promotions:
        source, path = next(iter(promotions.items()))
        place = place._replace(source=source, path=place.path if path in SPECIAL_ROWS else path)
        cure = (
            f"The layers have 16 bits, but a wider value at {listed(list(promotions), 3)} "
            f"promotes all that follows. Cast the result there back, with `.astype({dtype})`."
        )
    elif not trains:
        cure = f"Cast the weights to `{dtype}` once, when you load them, and the inputs too."
    if wide.precision.startswith("high"):
        cure += " Leave the matmuls' `precision` at its default."
    if trains and dtype == "jnp.float16":
        cure += " Scale the loss, so that small gradients survive."
    name = "float64" if wide.precision == "float64" else "float32"
    message = (
        f"{wide.share:.0%} of the matmuls' FLOPs are in {name}, and 16 bits would save about "
        f"{duration(ms)} a step. {cure} That changes the rounding."
    )
    yield place.finding("float32-compute", message, ms)


CHECK = Check(("float32-compute", "wide-dtype"), _find)
