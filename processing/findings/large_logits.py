"""`large-logits`: the logits of every position are held at once, or computed and never used."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nnxprof.processing.attribution.frames import source_line
from nnxprof.processing.base.units import duration, size
from nnxprof.processing.findings.check import (
    Check,
    Evidence,
    Finding,
    Ran,
    Unclaimed,
    place,
    shared,
)
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.work import selected_chip
from nnxprof.processing.program.cost.flops import own_flops
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op, Shape

if TYPE_CHECKING:
    from nnxprof.processing.by_module.memory.peak import Life
    from nnxprof.processing.program.cost.kernels import Kernel

CHUNKS = 8
IN_CHUNKS = (
    f"compute the head and the loss in {CHUNKS} or more chunks of the sequence, with "
    "`jax.lax.map(jax.checkpoint(loss_of_a_chunk), chunks)`"
)
LAST_POSITION = "take the last position before the head, if only the next token is needed"

_FEWEST_WORDS, _FEWEST_ROWS = 4096, 256
_PICKS = ("dynamic-slice", "gather", "slice")
_LEAST_BYTES = 256 << 20
_OF_A_DEVICE = 0.05  # To free less of a device's memory is not worth a second matmul.
_LEAST = 0.25  # Of the step's memory.
_LEAST_TIME = 0.1  # Of the busy time, in serving.


class Logits(NamedTuple):
    head: Op  # The kernel that makes them.
    shape: Shape  # Positions by the size of the vocabulary.
    weight_bytes: int
    has_a_loss: bool  # If not, they are returned whole, or a few of their rows are picked.

    def are(self, shape: Shape) -> bool:
        """Whether an array is about the logits' shape. A loss may leave out a position."""
        is_as_large = 0.8 < shape.size / self.shape.size < 1.1
        return is_as_large and any(abs(x - self.shape.dims[1]) < 128 for x in shape.dims)

    def cured(self, lives: Sequence["Life"]) -> list["Life"]:
        """Return `lives` with smaller logits. Chunks also need a sum of the head's gradients."""
        own = [x for x in lives if self.are(x.shape)]
        parts = CHUNKS if self.has_a_loss else self.shape.dims[0]
        lives = [x._replace(bytes=x.bytes // parts) if self.are(x.shape) else x for x in lives]
        return lives + [x._replace(bytes=self.weight_bytes) for x in own[: self.has_a_loss]]


@shared
def logits_of(ran: Ran) -> Logits | None:
    """Logits are the result of the matmul with the widest weight, if no forward matmul reads."""
    program, owner = ran.program, ran.attributor.owner
    matmuls = [x for x in ran.kernels if x.precision and owner(x.op).phase in ("forward", "other")]
    heads = (head for x in matmuls if x.kind == "matmul" for head in _as_a_head(x, ran))
    found = max(heads, key=lambda x: x.shape.dims[1], default=None)
    if not found or any(found.are(shape) for x in matmuls for shape in x.shapes[:2]):
        return None
    body = program.computation_of[found.head]
    if body is not program.entry and sum(program.computation_of[x.op] is body for x in matmuls) < 2:
        return None  # The head already runs in a loop over chunks.
    firsts = ((op, shape) for op in program.walk() for x in op.operands[:1] for shape in x.shapes)
    readers = [op for op, shape in firsts if found.are(shape)]
    if any(op.opcode == "exponential" for op in readers):
        return found._replace(has_a_loss=True)
    picks = (op.shapes[0].size for op in readers if op.opcode in _PICKS)
    is_picked = any(16 * x < found.shape.size for x in picks)
    tokens = (x.size for op in program.arguments for x in op.shapes if not x.is_float)
    is_returned = found.shape.dims[0] in tokens and all(op.opcode != "reduce" for op in readers)
    return found if is_picked or is_returned else None


def _as_a_head(kernel: "Kernel", ran: Ran) -> Iterator[Logits]:
    """Yield the matmul's result as logits, once for each operand that may be a head's weight."""
    assert kernel.main
    result, operands = kernel.main.shapes[0], kernel.main.operands[:2]
    depth = (own_flops(kernel.main) or 0) // (2 * result.size or 1) or 1
    for operand in operands if max(result.dims, default=0) >= _FEWEST_WORDS else ():
        words = operand.shapes[0].size // depth
        if words >= max(_FEWEST_WORDS, 2 * depth) and result.size >= _FEWEST_ROWS * words:
            weights = list(filter(ran.opened.is_weight, operands)) or operands
            source = ran.flow.behind_moves(Value(operand)).op
            if operand in weights and source.opcode == "parameter":
                shape = Shape(result.dtype, (result.size // words, words))
                yield Logits(kernel.op, shape, operand.shapes[0].bytes, has_a_loss=False)


class _Head(NamedTuple):
    op: str
    path: str
    source: str | None
    shape: Shape
    has_a_loss: bool
    freed_bytes: int


@Evidence
def head(ran: Ran) -> _Head | None:
    if not (logits := logits_of(ran)):
        return None
    op, peak = logits.head, ran.opened.peak
    freed = peak.freed_with(logits.cured(peak.lives)) if peak else 0
    path, main = ran.attributor.owner(op).path, ran.attributor.kernels[op].main
    return _Head(op.name, path, source_line(main or op), logits.shape, logits.has_a_loss, freed)


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    trains = selected.has_phase("backward")
    for number, program in enumerate(selected.profile.programs):
        if not (found := head.of(program)) or not (ops := unclaimed.named(number, [found.op])):
            continue
        held, ms = program.total_bytes, unclaimed.ms(ops)
        is_slow = ms > _LEAST_TIME * unclaimed.busy_ms
        device = (chip.memory_bytes or 0) if (chip := selected_chip(selected)) else 0
        is_large = found.freed_bytes > max(_LEAST * held, _OF_A_DEVICE * device, _LEAST_BYTES)
        where = place([found.path], found.source)
        made = f"{where.text} computes the logits of all positions, {found.shape}"
        less = f"about {size(max(found.freed_bytes, 0))} less"
        if found.has_a_loss and is_large:
            again = f", and adds one to four times the head's {duration(ms)}" * trains
            message = (
                f"{made}. To need {less} of {size(held)}, {IN_CHUNKS}. That keeps the loss{again}."
            )
            yield where.finding("large-logits", message, 0.0)
        elif not found.has_a_loss and (is_large or is_slow) and not trains:
            saving = "save that" + f" and need {less}" * is_large
            message = f"{made}, in {duration(ms)} a step. To {saving}, {LAST_POSITION}."
            yield where.finding("large-logits", message, unclaimed.claim(ops, 0.9))


CHECK = Check(("large-logits",), _find, is_about_time=False)
