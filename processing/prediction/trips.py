"""How often a loop runs, where XLA does not say. A TPU's compiler never does."""

from contextlib import suppress

from nnxprof.processing.program.dataflow import DAMAGED, Dataflow, Value
from nnxprof.processing.program.model import Op


def trip_count(loop: Op, flow: Dataflow) -> int | None:
    """Known for `while i < n: i += k`, which is what `scan` and a static `fori_loop` become."""
    if "trip_count" in loop.attributes:
        return int(loop.attributes["trip_count"])
    with suppress(*DAMAGED, AttributeError, TypeError, ZeroDivisionError):
        _, condition = loop.calls
        test = flow.origin(Value(condition.root)).op
        if test.opcode == "compare" and test.attributes["direction"] == "LT":
            counter, limit = (Value(operand) for operand in test.operands)
            step = flow.origin(counter).op
            if step.opcode == "add":
                first = flow.origin(counter, but={step})
                start, stop, stride = (
                    _constant(x, flow) for x in (first, limit, Value(step.operands[1]))
                )
                return max(-((start - stop) // stride), 0)
    return None


def _constant(value: Value, flow: Dataflow) -> int:
    """Raises KeyError if it is computed."""
    op = flow.origin(value).op
    while op.opcode == "copy":
        op = flow.origin(Value(op.operands[0])).op
    return int(op.attributes["value"])
