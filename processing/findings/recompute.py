"""`recompute`: remat runs matmuls again, although there is room to keep their results."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from nnxprof.processing.base.units import duration, size
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed, place_of
from nnxprof.processing.findings.unfused_attention import layers_of
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.work import selected_chip

if TYPE_CHECKING:
    from nnxprof.processing.program.cost.kernels import Kernel

_LEAST = 0.05  # Of the busy time. Rematerialising everything takes about a quarter.
_DEFAULT_POOL = 0.75  # Of a GPU. A capture does not say how much its run was given.


class _Kept(NamedTuple):
    savings: dict[str, float]  # By op, the part of its time that keeping its result would save.
    bytes: int
    policy: str


@Evidence
def uses_remat(ran: Ran) -> bool:
    return bool(ran.opened.plan) and ran.has_remat


@Evidence
def kept_by_policy(ran: Ran) -> _Kept | None:
    """Work out what a policy should keep. Attention's scores and chunked logits are too large."""
    executions, attributor = ran.opened.executions, ran.attributor
    matmuls = [x for x in ran.kernels if x.kind in ("matmul", "convolution")]
    again = [x for x in matmuls if attributor.owner(x.op).phase == "recompute"]
    if not again:
        return None
    scores = {name for layer in layers_of(ran) for name in layer.ops}
    # Only one micro-batch keeps its results at a time.
    inside = ran.micro_batch_around(again[0].op)
    micro_batches = executions[inside] if inside else 1
    savings, kept, byte_s = {}, 0.0, 1 / (ran.chip.bytes_per_s or math.inf)
    for kernel in again:
        result, runs = (kernel.main or kernel.op).shapes[0], executions.get(kernel.op, 1)
        is_left_out = scores and (kernel.op.name in scores or kernel.kind == "convolution")
        if not is_left_out and not _is_a_chunks_head(kernel, ran):
            kept += result.bytes * runs / micro_batches
            # A scan writes each result into a stack, and slices it out again.
            stacking_ms = 1e3 * 4 * result.bytes * byte_s * (runs > micro_batches)
            savings[kernel.op.name] = 1 - min(1, stacking_ms / (ran.slowest_ms[kernel.op] or 1))
    policy = "dots_with_no_batch_dims_saveable" if scores else "dots_saveable"
    return _Kept(savings, int(kept), policy) if kept < 1 << 62 else None


def _is_a_chunks_head(kernel: "Kernel", ran: Ran) -> bool:
    """Whether the matmul shares its loop with a softmax and at most its own two gradients."""
    body_of = ran.program.computation_of
    beside = [x for x in ran.kernels if body_of[x.op] is body_of[kernel.op]]
    return any(x.pattern == "softmax" for x in beside) and sum(x.has_matmuls for x in beside) <= 3


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    profile, number = selected.profile, main_program(selected)
    if number == NO_PROGRAM or not (kept := kept_by_policy.of(profile.programs[number])):
        return
    chip, held = selected_chip(selected), profile.programs[number].total_bytes
    room = None
    if profile.plan:
        room = profile.plan.headroom_bytes - profile.plan.doubt_bytes
    elif chip and chip.memory_bytes and held:
        room = int(chip.memory_bytes * _DEFAULT_POOL) - held
    ops = unclaimed.named(number, kept.savings)
    saved_ms = sum(unclaimed.ms([op]) * kept.savings[op.name] for op in ops)
    is_worth_it = saved_ms > _LEAST * unclaimed.busy_ms
    if is_worth_it and (room is None or 1.25 * kept.bytes < room):
        place = place_of(ops)
        free = (
            ", so see that you have that" if room is None else f" of the {size(room)} that is free"
        )
        message = (
            f"Remat runs the matmuls of {place.text} again. Keeping their results, with "
            f"`policy=jax.checkpoint_policies.{kept.policy}`, would save about "
            f"{duration(saved_ms)} a step. It costs about {size(kept.bytes)}{free}."
        )
        parts = {op.row: kept.savings[op.name] for op in ops}
        yield place.finding("recompute", message, unclaimed.claim_parts(parts))


CHECK = Check(("recompute",), _find)
