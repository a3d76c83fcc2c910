"""`unfused-attention`: attention keeps its scores in memory, however the code wrote it.

It is known by its dataflow. An exponential's array comes from a matmul of two activations, and
goes on to another matmul, with only ops between that keep its size:

    q × k -> scale, cap, mask -> softmax -> dropout -> × v

Every kernel that reads or writes an array of that chain, or of its gradient, is a part of it.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from nnxprof.processing.attribution.frames import code_of, source_line
from nnxprof.processing.base.paths import pattern_of
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.attention_advice import Layer
from nnxprof.processing.findings.check import (
    Check,
    Evidence,
    Finding,
    Ran,
    Unclaimed,
    grouped,
    place,
    shared,
)
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.hardware.chips import Chip
from nnxprof.processing.hardware.fits import FITS
from nnxprof.processing.profile.ops import WholeOp
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.work import selected_chip
from nnxprof.processing.program.cost.attention import Mask
from nnxprof.processing.program.cost.flops import own_flops
from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.cost.timing import Attention, attention_s
from nnxprof.processing.program.dataflow import Dataflow, Value
from nnxprof.processing.program.model import Op, bits
from nnxprof.processing.program.opcodes import kernel_of
from nnxprof.processing.program.score_operands import Operands, is_alignment
from nnxprof.processing.program.score_steps import UNREAD, ScoreSteps, steps_before

if TYPE_CHECKING:
    from nnxprof.processing.attribution.ops import OpAttributor

_FLAXS_FILE = re.compile(r"flax[/\\].*attention\.py$")
_EQUINOXS_LAYER = "MultiheadAttention.__call__"
_FEWEST_SCORES = 1 << 16
_SOURCES = ("broadcast", "constant", "iota", "parameter")  # Layers may share these.


class _Chain(NamedTuple):
    exponential: Op
    inside: list[Op]  # Their results have the scores' size.
    before: list[Op]  # The matmuls that make arrays of that size.
    after: list[Op]  # All other ops that read such arrays.


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    chip = selected_chip(selected)
    stored = [
        (n, x) for n, row in enumerate(selected.profile.programs) for x in layers.of(row) or ()
    ]
    if not stored or not chip or not chip.flops_per_s or not chip.bytes_per_s:
        return
    rows = {(op.program, op.name): op for op in unclaimed.ops.values()}
    timed = [(x, [rows[key] for name in x.ops if (key := (n, name)) in rows]) for n, x in stored]
    timed = [(x, ops) for x, ops in timed if _matmuls(ops)]
    timed.sort(key=lambda x: -unclaimed.ms(x[1]))
    for equal in grouped(timed, lambda x: pattern_of(x[0].path)):
        first = equal[0][0]._replace(steps=ScoreSteps.of_all([x.steps for x, _ in equal]))
        own = {op.row: op for _, ops in equal for op in ops}.values()
        ms = selected.per_step(sum(op.ms for op in own))
        fused_ms = sum(_fused_ms(layer, _matmuls(ops), chip) for layer, ops in equal)
        saved_ms = unclaimed.claim(own) - selected.per_step(fused_ms)
        where = place([layer.path for layer, _ in equal], first.source)
        message = (
            f"{where.text} stores its attention scores, {first.scores}, which takes {duration(ms)} "
            f"a step. A fused kernel would save about {duration(saved_ms)}. "
            + first.advice(chip, trains=selected.has_phase("backward"))
        )
        yield where.finding("unfused-attention", message, saved_ms)


def _matmuls(ops: list[WholeOp]) -> list[WholeOp]:
    return [op for op in ops if op.kind in ("matmul", "convolution")]


def _fused_ms(layer: Layer, matmuls: list[WholeOp], chip: Chip) -> float:
    """A fused kernel does two matmuls forward, and five backward in place of four."""
    ms = 0.0
    for phase in grouped(matmuls, lambda op: op.phase == "backward"):
        is_backward = phase[0].phase == "backward"
        calls = sum(op.executions for op in phase) / (4 if is_backward else 2)
        queries, is_causal = layer.query.size / (layer.head_size or 1), layer.steps.is_causal
        keys = layer.scores.size / queries * (0.5 if is_causal else 1)
        call = Attention(queries, layer.head_size, keys, Mask(is_causal), is_backward)
        moving_s = layer.query.bytes * (8 if is_backward else 4) * chip.byte_s
        ms += (
            calls * attention_s(call, chip.flop_s, moving_s / FITS[chip.backend].memory, chip) * 1e3
        )
    return ms


@shared
def layers_of(ran: Ran) -> list[Layer]:
    """Return a layer for each module and size of scores. A recomputed chain joins its layer."""
    program, attributor = ran.program, ran.attributor
    if ran.chip.backend == "cpu" or 0 < ran.chip.generation < 8:
        return []  # JAX has no fused attention for a CPU, or a GPU before Ampere.
    chains: dict[tuple[str, int], list[_Chain]] = {}
    seen: set[Op] = set()
    for op in program.walk():
        if op.opcode == "exponential" and op not in seen and _size(op) >= _FEWEST_SCORES:
            chain = _follow(op, attributor.flow)
            seen.update(chain.inside)
            chains.setdefault((attributor.owner(op).path, _size(op)), []).append(chain)
    stored, operands = [], Operands(attributor.flow)
    for (path, _), found in chains.items():
        if starts := [(first, x) for x in found if (first := _first_matmul(x, ran))]:
            kernels = [kernel_of(x, program) for x in _ops(found)]
            steps = [x for _, each in starts for x in _steps(each, attributor, operands)]
            if _stops_the_gradient(found, attributor):
                steps[0] = steps[0]._replace(steps=[*steps[0].steps, "no-gradient"])
            stored.append(_layer(path, *starts[0], kernels, ScoreSteps.of_all(steps), attributor))
    return stored


layers = Evidence(layers_of)


def _follow(exponential: Op, flow: Dataflow) -> _Chain:
    sizes = {_size(exponential)}
    chain, seen = _Chain(exponential, [exponential], [], []), {exponential}
    waiting = [exponential]
    for op in waiting:
        sources = () if is_matmul(op) else (flow.origin(Value(x)).op for x in op.operands)
        if is_alignment(op):
            sizes |= {_size(op), _size(op.operands[0])}
        for source in sources:
            is_scores = _size(source) in sizes and source.shapes[0].is_float
            if is_scores and source not in seen and source.opcode not in _SOURCES:
                seen.add(source)
                waiting.append(source)
                (chain.before if is_matmul(source) else chain.inside).append(source)
        for user in _users(op, flow):
            if user not in seen:
                seen.add(user)
                # A scan stacks the scores of its layers for the backward pass.
                is_kept = _size(user) in sizes or user.opcode == "dynamic-update-slice"
                is_kept |= is_alignment(user)
                goes_on = is_kept and not is_matmul(user)
                (chain.inside if goes_on else chain.after).append(user)
                waiting += [user] * goes_on
    return chain


def _first_matmul(chain: _Chain, ran: Ran) -> Op | None:
    """Find the matmul of queries and keys. A loss's or a router's matmul has a weight instead."""
    if not _forward_matmuls(chain.after, ran.attributor):
        return None
    for matmul in _forward_matmuls(chain.before, ran.attributor):
        operands = matmul.operands[:2]
        # With few queries, as in decoding, the scores are small beside the keys.
        is_large = _size(matmul) > max(map(_size, operands), default=0)
        if is_large and not any(map(ran.opened.is_weight, operands)):
            return matmul
    return None


def _steps(chain: _Chain, attributor: "OpAttributor", operands: Operands) -> list[ScoreSteps]:
    """Read the steps before each matmul with the values. Layers that share a bias share a chain."""
    scores = _forward_matmuls(chain.before, attributor)
    inside = {op for op in chain.inside if op.opcode != "reduce-window"}
    for op in scores:  # The chain also has the masks and biases that are as large as the scores.
        users = [x for x in _users(op, attributor.flow) if x in inside]
        inside.difference_update(users)
        scores += users
    return [
        steps_before(matmul, position, scores, operands)
        for matmul in _forward_matmuls(chain.after, attributor)
        for position, operand in enumerate(matmul.operands[:2])
        if attributor.flow.origin(Value(operand)).op in scores
    ] or [UNREAD]


def _stops_the_gradient(chains: list[_Chain], attributor: "OpAttributor") -> bool:
    """Whether the values get a gradient, and the scores get none."""

    def is_backward(op: Op) -> bool:
        return attributor.owner(op).phase == "backward"

    matmuls = [op for x in chains for op in x.after if is_matmul(op)]
    products = [op for x in chains for op in x.inside if op.opcode == "multiply"]  # In the softmax.
    return any(map(is_backward, matmuls)) and not any(map(is_backward, products))


def _layer(
    path: str,
    first: Op,
    chain: _Chain,
    kernels: list[Op],
    steps: ScoreSteps,
    attributor: "OpAttributor",
) -> Layer:
    inputs = attributor.rows.get(path, ModuleRecord()).inputs or ()
    last = _forward_matmuls(chain.after, attributor)[0]
    moves = (x.op for each in first.operands[:2] for x in attributor.flow.moves_behind(Value(each)))
    return Layer(
        path,
        source_line(chain.exponential),
        chain.exponential.shapes[0],
        [kernel.name for kernel in dict.fromkeys(kernels)],
        query=max((x.shapes[0] for x in first.operands[:2]), key=lambda shape: shape.bytes),
        head_size=(own_flops(first) or 0) // (2 * _size(first)),
        value_size=(own_flops(last) or 0) // (2 * max(map(_size, last.operands[:2]))),
        is_flaxs=_is_flaxs(chain.exponential) and all(x.count(",") == 2 for x in inputs[:1]),
        is_equinoxs=any(_EQUINOXS_LAYER in x.function for x in chain.exponential.stack),
        gathers_keys=any(op.opcode.startswith("all-gather") for op in moves),
        is_float32=all(bits(x.shapes[0].dtype) > 16 for x in first.operands[:2]),
        steps=steps,
    )


def _is_flaxs(op: Op) -> bool:
    """Whether Flax's attention layer made the op through its default attention function."""
    own = takewhile(lambda frame: _FLAXS_FILE.search(frame.file), op.stack)
    codes = [code_of(frame) for frame in own]
    is_default = all(
        x.class_name
        or (x.function.startswith("dot_product_attention") and "rope" not in x.function)
        for x in codes
    )
    return is_default and any(x.class_name for x in codes)


def _forward_matmuls(ops: list[Op], attributor: "OpAttributor") -> list[Op]:
    return [x for x in ops if is_matmul(x) and attributor.owner(x).phase in ("forward", "other")]


def _users(op: Op, flow: Dataflow) -> list[Op]:
    return [x.op for x in flow.uses(Value(op, (0,) * (len(op.shapes) > 1))).results]


def _ops(chains: Iterable[_Chain]) -> Iterator[Op]:
    return (op for x in chains for op in (*x.before, *x.inside, *x.after))


def _size(op: Op) -> int:
    return op.shapes[0].size if op.shapes else 0


CHECK = Check(("unfused-attention",), _find)
