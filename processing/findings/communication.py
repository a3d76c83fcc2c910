"""`unpinned-activations` and `collectives`: what the devices exchange, and whether they must."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from nnxprof.processing.base.units import duration, size
from nnxprof.processing.by_module.communication import exchanges
from nnxprof.processing.findings.check import (
    Check,
    Evidence,
    Finding,
    Ran,
    Unclaimed,
    place_of,
    shared,
)
from nnxprof.processing.profile.model import COLLECTIVE, NO_PROGRAM
from nnxprof.processing.profile.ops import WholeOp, op_totals
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import Collective, collectives, spec_text, traffic
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op, Shape
from nnxprof.processing.program.opcodes import REDUCTIONS, is_combined

# What a collective moves. "micro-batch" is a gradient in a loop that holds the forward pass too,
# and "written" is what the user's own code exchanges, in a `shard_map`.
Cargo = Literal["weights", "gradients", "micro-batch", "random", "activations", "written"]

_NEEDLESS = 0.1  # Of the busy time, for collectives that the sharding can do without,
_HIDDEN = 0.15  # for those that could run beside the computation,
_NEEDED = 0.4  # and for those that only another sharding avoids.
_PIPELINED = 0.7  # The part of FSDP's exposed time that pipelining hides, in plans.
_SCALARS, _STATISTICS = 1 << 10, 1 << 16  # Bytes. BatchNorm must sum its own over the batch.


class _Exchanges(NamedTuple):
    cargo: dict[str, Cargo]  # By op.
    in_loops: list[str]
    batch_axes: Sequence[str]
    gathered_bytes: int  # Of the weights, if each device had them whole.


@Evidence
def _exchanges(ran: Ran) -> _Exchanges | None:
    opened, program = ran.opened, ran.opened.program
    moving = {x.op for x in ran.kernels if x.kind == "collective"}
    found = list(exchanges(op for op in program.walk() if op in moving)) if moving else []
    cargo = {op.name: _cargo(x.core, x.ops[0], ran) for x in found for op in x.ops}
    in_loops = [x.name for x in moving if program.computation_of[x] is not program.entry]
    gathers = [x for x in found if x.kind == "all-gather" and cargo[x.ops[0].name] == "weights"]
    gathered = sum(
        x.ops[-1].shapes[0].bytes * min(opened.executions.get(x.ops[0], 1), 1e6) for x in gathers
    )
    axes = opened.record.batch_axes if opened.record else ()
    return _Exchanges(cargo, sorted(in_loops), axes, int(gathered)) if found else None


def _cargo(core: Op, start: Op, ran: Ran) -> Cargo:
    """Of a combined collective, that of its largest array."""
    attributor, flow, peak = ran.opened.attributor, ran.opened.attributor.flow, ran.opened.peak
    at, operand = max(enumerate(core.operands), key=lambda x: x[1].shapes[0].bytes)
    shape, phase = operand.shapes[0], attributor.owner(start).phase
    if shape.dtype in ("u32", "u64"):
        return "random"
    # XLA also combines arrays by joining them, and slices them out of the result.
    results = [result := Value(core, (at,) * is_combined(core))]
    results += (x for x in flow.uses(result).results if x.op.opcode == "slice")
    source = flow.behind_moves(Value(operand)).op
    if source.opcode == "concatenate":
        source = flow.behind_moves(Value(source.operands[0])).op
    is_weighty = bool({_sides(shape), _sides(core.shapes[at])} & _weights_sides(ran))
    if core.opcode.startswith(REDUCTIONS):
        is_gradient = phase == "backward" and peak and any(map(peak.feeds_update, results))
        if is_gradient or is_weighty or shape.bytes < _SCALARS:
            return "micro-batch" if _is_in_a_micro_batch(start, ran) else "gradients"
    if is_weighty or phase == "optimizer" or (source.opcode == "parameter" and shape.is_float):
        return "weights"
    return "written" if "shard_map" in core.op_name else "activations"


def _sides(shape: Shape) -> tuple[int, ...]:
    return tuple(sorted(x for x in shape.dims if x > 1))


@shared
def _weights_sides(ran: Ran) -> set[tuple[int, ...]]:
    """Of each weight on one device, and of one layer of it, if it is a stack."""
    shapes = [x.shapes[0] for x in ran.opened.program.arguments if ran.opened.is_weight(x)]
    layers = [x._replace(dims=x.dims[1:]) for x in shapes if len(x.dims) > 2]
    return set(map(_sides, shapes + layers))


def _is_in_a_micro_batch(op: Op, ran: Ran) -> bool:
    """Whether a loop around it holds both passes. One over layers holds only one of them."""
    program, attributor = ran.opened.program, ran.opened.attributor
    while (body := program.computation_of[op]) is not program.entry:
        work = (x for x in body.ops if x.opcode == "while" or attributor.kernels[x].has_matmuls)
        if {"forward", "backward"} <= {attributor.owner(x).phase for x in work}:
            return True
        op = program.callers[body][0]
    return False


def claim_exposed(rows: Sequence[Collective], selected: Selected, unclaimed: Unclaimed) -> float:
    paths = {row.path for row in rows}
    ops = [x for x in unclaimed.ops.values() if x.kind == "collective" and paths & set(x.paths)]
    return unclaimed.claim_ms(ops, selected.per_step(traffic(rows).exposed_ms))


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    profile, number = selected.profile, main_program(selected)
    if number == NO_PROGRAM or not (selected.times.kind == COLLECTIVE).any():
        return
    program = profile.programs[number]
    if not (known := _exchanges.of(program)):
        return
    rows = {name: row for row in program.collectives for name in row.ops}
    groups: dict[str, list[WholeOp]] = defaultdict(list)
    for op in unclaimed.named(number, known.cargo.keys() & rows.keys()):
        cargo, axes = known.cargo[op.name], set(rows[op.name].axes or ())
        is_unpinned = cargo == "activations" and axes & set(known.batch_axes)
        if not is_unpinned or rows[op.name].bytes >= _STATISTICS:
            groups["unpinned" if is_unpinned else cargo].append(op)
    # Experts along the batch's axis need their all-to-alls.
    dispatch = [op for op in groups["unpinned"] if rows[op.name].kind == "all-to-all"]
    if 2 * unclaimed.ms(dispatch) > unclaimed.ms(groups["unpinned"]):
        groups["activations"] += groups.pop("unpinned")
    groups["activations"] += groups.pop("written", [])
    if any(rows[op.name].kind == "all-gather" for op in groups["weights"]):
        groups["weights"] += groups.pop("gradients", []) + groups.pop("micro-batch", [])
    busy_ms, totals = selected.per_step(summary(selected).busy_ms), op_totals(selected)
    for name, ops in groups.items():
        exposed_ms = selected.per_step(sum(totals[number, op.name].exposed_ms for op in ops))
        if (ms := min(exposed_ms, unclaimed.ms(ops))) < _NEEDLESS * busy_ms:
            continue
        by_axes = Counter[str]()
        for op in ops:
            by_axes[", ".join(rows[op.name].axes or ())] += round(op.ms * 1e6)
        along = f" along {x}" if (x := by_axes.most_common(1)[0][0]) else ""
        if cure := _cure(name, ms / busy_ms, ops, known, selected):
            what, advice, part = cure
            place = place_of(ops)
            message = (
                f"{what}{along}, and the device waits {duration(ms)} a step for that "
                f"({ms / busy_ms:.0%} of the busy time), in {place.text}. {advice}"
            )
            code = "unpinned-activations" if name == "unpinned" else "collectives"
            yield place.finding(code, message, unclaimed.claim_ms(ops, ms * part))


def _cure(
    name: str, share: float, ops: list[WholeOp], known: _Exchanges, selected: Selected
) -> tuple[str, str, float] | None:
    """What moves, what to do about it, and the part of the wait that this saves."""
    plan = selected.profile.plan
    if name == "unpinned":
        spec = spec_text([known.batch_axes])
        return (
            "Nothing holds the activations to the batch's sharding, so XLA moves them",
            f"Write `x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, {spec}))` "
            "after the embedding, after each block and each wide layer in it, and on the logits. "
            "Add any axis that is meant to split their features. Under a `vmap` over the batch, "
            f"constrain to `P()`, and give that `vmap` `spmd_axis_name={spec[2:-1]}`.",
            1,
        )
    if name == "random":
        return (
            "Random bits are made as if on one device, and then moved",
            'Use the default threefry keys, with `jax.config.update("jax_threefry_partitionable", '
            "True)`. That changes the random stream.",
            1,
        )
    if name == "micro-batch":
        return (
            "The gradients are summed for each micro-batch",
            "Put the loop of micro-batches inside `jax.shard_map(..., check_vma=False)`, and call "
            "`jax.lax.pmean` on the gradients once, after it.",
            0.8,
        )
    if name == "weights" and share > _HIDDEN:
        what = "FSDP gathers the weights"
        has_room = not plan or known.gathered_bytes < plan.headroom_bytes - plan.doubt_bytes
        if has_room and not selected.has_phase("backward"):
            more = f"which takes up to {size(known.gathered_bytes)} more"
            return what, f"To serve, keep the weights whole on each device, {more}.", 1
        moving = traffic(collectives(selected))
        hidden = (moving.ms - moving.exposed_ms) / summary(selected).busy_ms
        is_in_a_scan = 2 * sum(x.ms for x in ops if x.name in known.in_loops) > sum(
            x.ms for x in ops
        )
        if selected.profile.backend == "gpu" and is_in_a_scan and 1 - share - hidden > share / 2:
            return (
                what,
                'With `jax.config.update("jax_optimization_level", "O1")`, XLA gathers the next '
                "layer's while this one computes.",
                _PIPELINED * min((1 - share - hidden) / share, 1),
            )
    if share < _NEEDED:
        return None
    if name == "activations":
        return (
            "This sharding moves activations",
            "A larger batch only moves more. Split the weights over half as many devices, and the "
            "batch over twice as many. Keep the weights' axis inside a host.",
            0.5,
        )
    what = "FSDP gathers the weights" if name == "weights" else "The gradients are summed"
    return (
        what,
        "The sharding needs that, whatever the batch. Give each device twice the examples, with "
        "fewer devices or a larger batch, and its cost for each example halves.",
        0.5,
    )


CHECK = Check(("unpinned-activations", "collectives"), _find)
