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
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.program.cost.flops import own_flops
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op, Shape

if TYPE_CHECKING:
    from nnxprof.processing.by_module.memory.peak import Life

CHUNKS = 8
IN_CHUNKS = (
    f"compute the head and the loss in {CHUNKS} or more chunks of the sequence, with "
    "`jax.lax.map(jax.checkpoint(loss_of_a_chunk), chunks)`"
)
LAST_POSITION = "take the last position before the head, if only the next token is needed"

_FEWEST_WORDS, _FEWEST_ROWS = 4096, 256
_LEAST_BYTES = 256 << 20
_LEAST = 0.25  # Of the memory,
_LEAST_TIME = 0.1  # or in serving of the busy time.


class Logits(NamedTuple):
    head: Op  # The kernel that makes them.
    shape: Shape  # Rows by words.
    weight_bytes: int
    has_a_loss: bool  # If not, they are returned whole, or a few of their rows are picked.

    def are(self, shape: Shape) -> bool:
        """Whether an array is the logits, or one like them. A loss may leave out a position."""
        is_as_large = 0.8 < shape.size / self.shape.size < 1.1
        return is_as_large and any(abs(x - self.shape.dims[1]) < 128 for x in shape.dims)

    def cured(self, lives: Sequence["Life"]) -> list["Life"]:
        """The chunks need a sum of the head's gradients beside them."""
        own = [x for x in lives if self.are(x.shape)]
        parts = CHUNKS if self.has_a_loss else self.shape.dims[0]
        lives = [x._replace(bytes=x.bytes // parts) if self.are(x.shape) else x for x in lives]
        return lives + [x._replace(bytes=self.weight_bytes) for x in own[: self.has_a_loss]]


@shared
def logits_of(ran: Ran) -> Logits | None:
    """They come from the matmul with the widest weight, and no forward matmul reads them."""
    attributor, program = ran.opened.attributor, ran.opened.program
    found, words = None, _FEWEST_WORDS - 1
    matmuls = [
        (x.op, x.main)
        for x in ran.kernels
        if x.main and x.precision and attributor.owner(x.op).phase in ("forward", "other")
    ]
    for kernel, op in matmuls:
        result = op.shapes[0]
        depth = (own_flops(op) or 0) // (2 * result.size or 1) or 1
        for operand in op.operands[:2] if max(result.dims, default=0) > words else ():
            width = operand.shapes[0].size // depth
            if width > max(words, 2 * depth) and result.size >= _FEWEST_ROWS * width:
                given = attributor.flow.behind_moves(Value(operand)).op.opcode == "parameter"
                if given and any(
                    map(ran.opened.is_weight, op.operands[:2])
                ) <= ran.opened.is_weight(operand):
                    words, shape = width, Shape(result.dtype, (result.size // width, width))
                    found = Logits(kernel, shape, operand.shapes[0].bytes, False)
    if not found or any(found.are(x.shapes[0]) for _, op in matmuls for x in op.operands[:2]):
        return None
    body = program.computation_of[found.head]
    if body is not program.entry and sum(program.computation_of[x] is body for x, _ in matmuls) < 2:
        return None  # Its loop is over chunks already.
    readers = {
        op.opcode
        for op in program.walk()
        if op.operands and op.operands[0].shapes and found.are(op.operands[0].shapes[0])
    }
    if "exponential" in readers:
        return found._replace(has_a_loss=True)
    return None if "reduce" in readers else found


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
    path, main = ran.opened.attributor.owner(op).path, ran.opened.attributor.kernels[op].main
    return _Head(op.name, path, source_line(main or op), logits.shape, logits.has_a_loss, freed)


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    for number, program in enumerate(selected.profile.programs):
        if not (found := head.of(program)) or not (ops := unclaimed.named(number, [found.op])):
            continue
        held, ms = sum((program.peak_bytes or {}).values()), unclaimed.ms(ops)
        is_slow = ms > _LEAST_TIME * selected.per_step(summary(selected).busy_ms)
        is_large = found.freed_bytes > max(_LEAST * held, _LEAST_BYTES)
        where = place([found.path], found.source)
        made = f"{where.text} makes the logits of all positions at once, {found.shape}"
        less = f"about {size(max(found.freed_bytes, 0))} less"
        if found.has_a_loss and is_large:
            again = f", and runs the head's {duration(ms)} again" * selected.has_phase("backward")
            message = (
                f"{made}. To need {less} of {size(held)}, {IN_CHUNKS}. That keeps the loss{again}."
            )
            yield where.finding("large-logits", message, 0.0)
        elif not found.has_a_loss and (is_large or is_slow) and not selected.has_phase("backward"):
            message = f"{made}, in {duration(ms)} a step. To save that{f' and need {less}' * is_large}, {LAST_POSITION}."
            yield where.finding("large-logits", message, unclaimed.claim(ops, 0.9))


CHECK = Check(("large-logits",), _find, is_about_time=False)
