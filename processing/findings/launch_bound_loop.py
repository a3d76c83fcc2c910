"""`launch-bound-loop`: a loop's kernels are too small to fill the GPU."""

from collections import Counter
from collections.abc import Iterator

from nnxprof.processing.attribution.frames import source_line
from nnxprof.processing.attribution.stacking import writes_a_stack
from nnxprof.processing.base.tables import median
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed
from nnxprof.processing.profile.model import LoopRow
from nnxprof.processing.profile.ops import WholeOp, ops_by_row
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op
from nnxprof.processing.program.opcodes import MOVES

UNROLL = 16
_GONE = 1 - 1 / UNROLL  # The part of its iterations that a cured loop no longer has.
_LEAST_ITERATIONS = 2 * UNROLL
_LEAST_SAVED = 0.1  # Of the step.
_MOST_USED = 0.2  # A loop is launch-bound if its kernels' floors are below this part of their time.
_TINY_MS = 5e-3  # A kernel this short is mostly launch overhead.
_FUSED = ("elementwise", "copy")  # XLA fuses the copies of such an op in an unrolled loop.
_WIDER = "A wider batch would cost little more."
_OF_A_SCAN = (
    f"Give the `scan`, `fori_loop` or `RNN` `unroll={UNROLL}`, which compiles for longer. {_WIDER}"
)
_OF_A_WHILE = (
    "The host also reads its condition in each iteration. Run several iterations for each test, if "
    f"extra ones do no harm, or use a `scan` with `unroll={UNROLL}`. {_WIDER}"
)
_OF_A_MAP = (
    "No iteration depends on another, so use `jax.vmap`. If that needs too much memory, use "
    f"`jax.lax.map` with a `batch_size=` that is {UNROLL} times as large."
)


@Evidence
def _unrolled(ran: Ran) -> list[str]:
    """Return the lines of loops that are already unrolled, so that most ops have many copies."""
    found = []
    for loop in ran.loops:
        parts = (x for op in loop.calls[0].ops for x in ran.attributor.kernels[op].parts)
        copies = Counter(
            (x.op_name, id(x.stack))
            for x in parts
            if x.shapes and x.shapes[0].is_float and x.opcode not in MOVES
        )
        if copies and median(list(copies.values())) >= UNROLL / 2:
            found.append(source_line(loop) or "")
    return found


@Evidence
def _mapped(ran: Ran) -> list[str]:
    """The lines of the loops whose iterations do not depend on each other, as in `lax.map`."""
    flow, carries = ran.flow, dict[str, bool]()
    for loop in ran.loops:
        root, line = loop.calls[0].root, source_line(loop) or ""
        changed = (x for x in root.operands if x.opcode != "get-tuple-element" or _is_result(x))
        state = [flow.origin(Value(x)).op for x in changed]
        others = [x.shapes[0] for x in state if x.shapes and not writes_a_stack(x)]
        is_counting = all(x.size == 1 and x.dtype in ("s32", "s64") for x in others)
        # A line's first loop is the forward one, and decides. The backward one carries gradients.
        carries.setdefault(line, not is_counting or len(others) == len(state))
    return [line for line, has_a_carry in carries.items() if not has_a_carry]


def _is_result(element: Op) -> bool:
    return element.operands[0].opcode != "parameter"


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """The forward and backward loops of one source line make one finding."""
    if selected.profile.backend != "gpu":
        return
    for number, program in enumerate(selected.profile.programs):
        unrolled, mapped = _unrolled.of(program) or (), _mapped.of(program) or ()
        for source in dict.fromkeys(x.source for x in program.loops if x.source not in unrolled):
            loops = [x for x in program.loops if x.source == source]
            yield from _of_one_line(number, loops, source in mapped, selected, unclaimed)


def _saved_by_unrolling(inside: list[WholeOp]) -> dict[int, float]:
    """Return each op's saved fraction. One fused kernel stays after each that cannot be fused."""
    fused = [x for x in inside if x.kind in _FUSED and x.ms < _TINY_MS * x.executions]
    kept = min(len(inside) - len(fused), len(fused) * 0.75) / max(len(fused), 1)
    return {op.row: (1 - kept) * _GONE for op in fused}


def _saved_by_vmap(inside: list[WholeOp]) -> dict[int, float]:
    return {op.row: min(1 - (op.floor_ms or 0) / op.ms, _GONE) for op in inside}


def _of_one_line(
    program: int, loops: list[LoopRow], is_mapped: bool, selected: Selected, unclaimed: Unclaimed
) -> Iterator[Finding]:
    runs = selected.runs.take(selected.runs.program == program)
    ops: dict[int, WholeOp] = {}
    saved: dict[int, float] = {}
    iterations = 0.0
    for loop in loops:
        inside = [op for op in unclaimed.named(program, loop.inside) if op.ms]
        count = median([op.executions for op in inside]) if inside else 0
        is_small = sum(op.floor_ms or 0 for op in inside) < _MOST_USED * sum(x.ms for x in inside)
        if is_small and (loop.trips or count / max(len(runs), 1)) >= _LEAST_ITERATIONS:
            iterations += count
            ops |= {op.row: op for op in inside}
            saved |= _saved_by_vmap(inside) if is_mapped else _saved_by_unrolling(inside)
    if not ops:
        return
    launches = sum(op.executions for op in ops.values())
    every = sum(
        x.executions for x in ops_by_row(selected).values() if x.program == program and x.ms
    )
    gaps_ms = selected.per_step(float(runs.within_ms.sum()))
    idle_ms = gaps_ms * launches / every
    fusing_ms = sum(unclaimed.ms([ops[row]]) * part for row, part in saved.items())
    step_ms = unclaimed.busy_ms + gaps_ms
    if fusing_ms + idle_ms < _LEAST_SAVED * step_ms or launches > UNROLL * 4 * iterations:
        return
    each_ms = (unclaimed.ms(ops.values()) + idle_ms) / selected.per_step(iterations)
    unclaimed.claimed_idle_ms += (idle_ms := idle_ms * _GONE)
    path, _, source, trips, *_ = loops[0]
    cure = _OF_A_WHILE if trips is None else _OF_A_MAP if is_mapped else _OF_A_SCAN
    message = (
        f"The loop in {path}{f' ({source})' * bool(source)} launches "
        f"{selected.per_step(launches):,.0f} kernels a step that are too small to fill the device, "
        f"and takes {duration(each_ms)} an iteration. {cure}"
    )
    yield Finding(
        "launch-bound-loop", message, unclaimed.claim_parts(saved) + idle_ms, path, source
    )


CHECK = Check(("launch-bound-loop",), _find)
