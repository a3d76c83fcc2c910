"""`cache-copies`: a step changes a small part of a large array, and moves all of it.

A cache is known by its dataflow. It is an argument, or a loop's state, that goes only through moves
and partial updates, and is then returned or used in the loop's next iteration.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nnxprof.processing.attribution.frames import source_line
from nnxprof.processing.attribution.stacking import writes_a_stack
from nnxprof.processing.base.units import duration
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
from nnxprof.processing.program.cost.traffic import traffic_of
from nnxprof.processing.program.dataflow import Dataflow, Value
from nnxprof.processing.program.model import Op, Shape
from nnxprof.processing.program.opcodes import MOVES, is_collective, kernel_of, started_by

_FEWEST_ELEMENTS = 1 << 16
_LEAST = 0.05  # Of the busy time.
_LEAST_CAUSE = 0.1  # Of the copies' time.
_SMALL_PART = 16  # A partial update writes less than one in this many elements.
_IN_PLACE = ("dynamic-update-slice", "scatter")
# A kernel has the first of these causes that any of its ops has.
_CURES = {
    "scan": "Each layer's cache is sliced out of a stack, and written back whole. Keep an array "
    "for each layer and loop over them in Python, or carry the stack through the `scan` and write "
    "only the new position into it.",
    "update": "The update rewrites all of it. Give it a fixed size, and write only the new entries "
    "with `jax.lax.dynamic_update_slice`. A window writes at the position modulo its size.",
    "repeat": "Its heads are repeated for the queries. Store it with heads before positions, "
    "reshape the queries into a group for each of its heads, and use `jnp.einsum`.",
    "cast": "It is cast as a whole. Keep it in the dtype of the queries, or cast those to its.",
    "layout": "XLA transposes it for the matmuls that read it. Store it with its axes as they need "
    "them{order}, which for attention is heads before positions.",
    "copy": "",
}
_DONATE = "Pass the cache in jit's `donate_argnums`, and use only the one that comes back."
_READ_AFTER = "Its old value is still needed after the update. Read only the updated cache."


class Cache(NamedTuple):
    start: Op  # The cache as an argument, or else its update in a loop.
    ops: list[Op]  # The ops that move or update the cache.
    update: Op
    is_returned: bool


@shared
def caches_of(ran: Ran) -> list[Cache]:
    program, peak = ran.program, ran.opened.peak
    starts = [x for x in program.arguments if not (ran.trains and ran.opened.is_weight(x))]
    if not ran.trains:
        looped = (x for x in ran.kernels if program.computation_of[x.op] is not program.entry)
        starts += [x for kernel in looped for x in kernel.parts if x.opcode in _IN_PLACE]
    caches, seen = [], set[Op]()
    for start in starts if peak else ():
        is_large = len(start.shapes) == 1 and start.shapes[0].size >= _FEWEST_ELEMENTS
        if is_large and start not in seen and (cache := _follow(start, ran.flow)):
            caches.append(cache)
            seen.update(cache.ops)
    return caches


def _follow(start: Op, flow: Dataflow) -> Cache | None:
    shape = start.shapes[0]
    least = shape.size // (shape.dims[0] if len(shape.dims) > 3 else 1) * 0.9  # One layer's size.
    ops, is_returned, is_carried = [start], False, False
    for op in ops:
        uses = flow.uses(Value(op))
        is_returned |= uses.returned and op.shapes[0].size >= shape.size
        for user, _ in uses.results:
            is_carried |= user is op or (user in ops and user.opcode in _IN_PLACE)
            is_same = user.opcode in (*MOVES, "scatter", "select") or _is_partial_update(user, flow)
            if is_same and user not in ops and user.shapes[0].size >= least:
                ops.append(user)
    if any(map(writes_a_stack, ops)):
        before = [x.op for whole in start.operands[:1] for x in flow.moves_behind(Value(whole))]
        if all(x.opcode != "dynamic-slice" for x in before + ops):
            return None  # It is not sliced from a stack, so it is an output of the scan.
    update = next(
        (x for x in ops if _is_partial_update(x, flow) and not _restacks(x, ops, flow)), None
    )
    return (
        Cache(start, ops, update, is_returned) if update and (is_returned or is_carried) else None
    )


def _is_partial_update(op: Op, flow: Dataflow) -> bool:
    """Whether the op writes a few new values into an array."""

    def is_new(operand: Op, depth: int = 2) -> bool:
        source = flow.origin(Value(operand)).op
        if source.opcode in ("broadcast", "pad"):
            return source.operands[0].shapes[0].size > 1
        goes_on = depth and source.opcode in ("multiply", "convert")
        return bool(goes_on) and all(is_new(x, depth - 1) for x in source.operands)

    if op.opcode in (*_IN_PLACE, "concatenate"):
        sizes = [x.shapes[0].size for x in op.operands if x.shapes[0].dtype == op.shapes[0].dtype]
        return not writes_a_stack(op) and _SMALL_PART * min(sizes) < op.shapes[0].size
    return op.opcode in ("select", "add") and any(map(is_new, op.operands[-2:]))


def _restacks(op: Op, ops: list[Op], flow: Dataflow) -> bool:
    """Whether `op` writes a layer's whole cache, the result of one of `ops`, into a stack."""
    if op.opcode not in _IN_PLACE:
        return False
    layer = op.operands[1 if op.opcode == "dynamic-update-slice" else -1]
    return 2 * layer.shapes[0].size <= op.shapes[0].size and flow.origin(Value(layer)).op in ops


class _Copy(NamedTuple):
    cause: str
    shape: Shape
    order: str  # The order of axes that the matmuls need, as a part of the message.
    path: str
    source: str | None
    is_donated: bool


@Evidence
def _copies(ran: Ran) -> dict[str, _Copy]:
    program, attributor, flow = ran.program, ran.attributor, ran.flow
    found: dict[str, _Copy] = {}
    for start, ops, update, is_returned in caches_of(ran):
        shape, least_bytes = start.shapes[0], min(x.shapes[0].bytes for x in ops) / 2
        is_donated = not is_returned or start.opcode != "parameter" or start in ran.donated
        wanted = (x.shapes[0] for x in ops if sorted(x.shapes[0].dims) == sorted(shape.dims))
        order = next(
            (f", as {x}" for x in wanted if x != shape and x.dims[-1] == shape.dims[-1]), ""
        )
        stacks = [x for x in ops if _restacks(x, ops, flow)]
        fills = [flow.origin(Value(x.operands[0]), but=[x]).op for x in stacks]
        causes = {op: "scan" if stacks else _cause(op, flow) for op in ops[1:] + fills}
        # A copy or a transpose may only serve an update or a repeat, and then gets that cause.
        root = next((x for x in ("update", "repeat") if x in causes.values()), None)
        for op in sorted(causes, key=lambda op: -list(_CURES).index(causes[op])):
            kernel = attributor.kernels[kernel_of(op, program)]
            is_whole = traffic_of(kernel.op).written >= least_bytes
            if is_whole and not kernel.precision and not is_collective(kernel.op):
                cause = root if root and causes[op] in ("layout", "copy") else causes[op]
                where = attributor.owner(update).path, source_line(update)
                found[kernel.op.name] = _Copy(cause, shape, order, *where, is_donated)
    started = ((x.op.name, started_by(x.op).name) for x in ran.kernels if found)
    return found | {name: found[start] for name, start in started if start in found}


def _cause(op: Op, flow: Dataflow) -> str:
    if op.primitive == "concatenate" or (
        op.opcode not in _IN_PLACE and _is_partial_update(op, flow)
    ):
        return "update"
    if op.opcode == "copy" and op.attributes["layout"] != op.operands[0].attributes["layout"]:
        return "layout"
    return {"broadcast": "repeat", "convert": "cast", "transpose": "layout"}.get(op.opcode, "copy")


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    copies = unclaimed.having(_copies)
    if selected.profile.backend == "cpu":  # A CPU casts to float32, whatever the code says.
        copies = {row: x for row, x in copies.items() if x.cause != "cast"}
    ops = sorted((unclaimed.ops[row] for row in copies), key=lambda op: -op.ms) if copies else []
    if (ms := unclaimed.ms(ops)) <= _LEAST * unclaimed.busy_ms:
        return
    first, is_donated = copies[ops[0].row], all(x.is_donated for x in copies.values())
    cures = [
        cure.format(order=first.order)
        for cause, cure in _CURES.items()
        if cure and unclaimed.ms(x for x in ops if copies[x.row].cause == cause) > _LEAST_CAUSE * ms
    ]
    cures += [_DONATE] if not is_donated else [] if cures else [_READ_AFTER]
    where = place([copies[op.row].path for op in ops], first.source)
    message = (
        f"{where.text} updates a part of a cache or other state, {first.shape}, but moves all of "
        f"it, for {duration(ms)} a step. {' '.join(cures)}"
    )
    yield where.finding("cache-copies", message, unclaimed.claim(ops))


CHECK = Check(("cache-copies",), _find)
