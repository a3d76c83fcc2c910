"""`unpinned-activations` and `collectives`: what the devices exchange, and whether they must."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from nnxprof.processing.profile.model import NO_PROGRAM, CollectiveRow
from nnxprof.processing.profile.ops import WholeOp, op_totals
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import spec_text
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op, Shape
from nnxprof.processing.program.opcodes import REDUCTIONS, is_combined

# What a collective moves. "micro-batch" is a gradient in a loop that holds the forward pass too,
# "regathered" is FSDP's traffic in such a loop, and "written" is the user's own, in a `shard_map`.
Cargo = Literal[
    "weights",
    "gradients",
    "micro-batch",
    "regathered",
    "random",
    "activations",
    "unpinned",
    "written",
]

# The fraction of the busy time from which a wait for collectives is reported.
_NEEDLESS = 0.1  # If the sharding can do without the collectives.
_HIDDEN = 0.15  # If they could run beside the computation.
_NEEDED = 0.4  # If only another sharding avoids them.
_PIPELINED = 0.7  # The part of FSDP's exposed time that pipelining hides, in plans.
_SCALARS, _STATISTICS = 1 << 10, 1 << 16  # Bytes. BatchNorm's statistics must be summed.
_AFTER_A_SUM = ("-done", "slice")
_WHAT_MOVES: dict[Cargo, str] = {
    "unpinned": "Nothing holds the activations to the batch's sharding, so XLA moves them",
    "random": "Random bits are made as if on one device, and then moved",
    "micro-batch": "The gradients are summed for each micro-batch",
    "activations": "This sharding moves activations",
    "weights": "The sharded weights are gathered",
    "regathered": "For each micro-batch, the sharded weights and their gradients are moved",
    "gradients": "The gradients are summed",
}
_MORE_EXAMPLES = (
    "The sharding needs that, whatever the batch. Give each device twice the examples, with fewer "
    "devices or a larger batch, and its cost for each example halves."
)
_PIPELINE = (
    'With `jax.config.update("jax_optimization_level", "O1")`, XLA gathers the next layer\'s while '
    "this one computes."
)
# Each cure's words, and the fraction of the wait that it saves.
_CURES: dict[Cargo, tuple[str, float]] = {
    "unpinned": (
        "Write `x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, {spec}))` after "
        "the embedding, after each block and each wide layer in it, and on the logits. Add any "
        "axis that is meant to split their features. Under a `vmap` over the batch, constrain to "
        "`P()`, and give that `vmap` `spmd_axis_name={axes}`.",
        1,
    ),
    "random": (
        'Use the default threefry keys, with `jax.config.update("jax_threefry_partitionable", '
        "True)`. That changes the random stream.",
        1,
    ),
    "micro-batch": (
        "Put the loop of micro-batches inside `jax.shard_map(..., check_vma=False)`, and call "
        "`jax.lax.pmean` on the gradients once, after it.",
        0.8,
    ),
    "activations": (
        "A larger batch only moves more. Split the weights over half as many devices, and the "
        "batch over twice as many. Keep the weights' axis inside a host.",
        0.5,
    ),
    "regathered": (
        "Use half as many micro-batches, each twice as large. That keeps the training and doubles "
        "the activations' memory, for which remat can make room.",
        0.5,
    ),
    "weights": (_MORE_EXAMPLES, 0.5),
    "gradients": (_MORE_EXAMPLES, 0.5),
}


class _Exchanges(NamedTuple):
    cargo: dict[str, Cargo]  # By op.
    is_pipelined: bool
    batch_axes: Sequence[str]
    gathered_bytes: int  # The size of the gathered weights, if each device kept them whole.


@Evidence
def _exchanges(ran: Ran) -> _Exchanges | None:
    opened, program = ran.opened, ran.program
    moving = {x.op for x in ran.kernels if x.kind == "collective"}
    found = list(exchanges(op for op in program.walk() if op in moving)) if moving else []
    cargo = {op.name: _cargo(x.core, x.ops[0], ran) for x in found for op in x.ops}
    gathers = [x for x in found if x.kind == "all-gather" and cargo[x.ops[0].name] == "weights"]
    gathered = sum(
        x.ops[-1].shapes[0].bytes * min(opened.executions.get(x.ops[0], 1), 1e6) for x in gathers
    )
    axes, is_pipelined = (
        (written.batch_axes, written.is_pipelined) if (written := opened.written) else ((), False)
    )
    return _Exchanges(cargo, is_pipelined, axes, int(gathered)) if found else None


def _cargo(core: Op, start: Op, ran: Ran) -> Cargo:
    """Say what a collective moves. For a combined collective, the largest array decides."""
    attributor, flow, peak = ran.attributor, ran.flow, ran.opened.peak
    at, operand = max(enumerate(core.operands), key=lambda x: x[1].shapes[0].bytes)
    shape, phase = operand.shapes[0], attributor.owner(start).phase
    if shape.dtype in ("u32", "u64"):
        return "random"
    # XLA also combines arrays by joining them, and slices them out of the result.
    results = [Value(core, (at,) * is_combined(core))]
    for result in results:
        uses = (x for x in flow.uses(result).results if x.op.opcode.endswith(_AFTER_A_SUM))
        results += [x for x in uses if x not in results]  # In a loop, an array comes round again.
    source = flow.behind_moves(Value(operand)).op
    if source.opcode == "concatenate":
        source = flow.behind_moves(Value(source.operands[0])).op
    is_weighty = bool({_sides(shape), _sides(core.shapes[at])} & _weights_sides(ran))
    if core.opcode.startswith(REDUCTIONS):
        is_gradient = phase == "backward" and peak and any(map(peak.feeds_update, results))
        if is_gradient or is_weighty or shape.bytes < _SCALARS:
            return "micro-batch" if ran.micro_batch_around(start) else "gradients"
    if is_weighty or phase == "optimizer" or (source.opcode == "parameter" and shape.is_float):
        return "weights"
    return "written" if "shard_map" in core.op_name else "activations"


def _sides(shape: Shape) -> tuple[int, ...]:
    return tuple(sorted(x for x in shape.dims if x > 1))


@shared
def _weights_sides(ran: Ran) -> set[tuple[int, ...]]:
    """Return the sorted axis sizes of each weight's shard, and of one layer of a stacked weight."""
    shapes = [x.shapes[0] for x in ran.weights]
    layers = [x._replace(dims=x.dims[1:]) for x in shapes if len(x.dims) > 2]
    return set(map(_sides, shapes + layers))


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    number = main_program(selected)
    if number == NO_PROGRAM or not (known := _exchanges.of(selected.profile.programs[number])):
        return
    rows = {name: x for x in selected.profile.programs[number].collectives for name in x.ops}
    ops, totals = unclaimed.named(number, known.cargo.keys() & rows.keys()), op_totals(selected)
    for cargo, own in _by_cargo(ops, rows, known).items():
        exposed_ms = selected.per_step(sum(totals[number, op.name].exposed_ms for op in own))
        ms = min(exposed_ms, unclaimed.ms(own))
        share = ms / unclaimed.busy_ms
        if share > _NEEDLESS and (cure := _cure(cargo, share, own, known, selected)):
            (advice, part), place = cure, place_of(own)
            axes = ", ".join(rows[max(own, key=lambda op: op.ms).name].axes or ())
            message = (
                f"{_WHAT_MOVES[cargo]}{f' along {axes}' * bool(axes)}, in {place.text}. The device "
                f"waits {duration(ms)} a step for that, {share:.0%} of its busy time. {advice}"
            )
            code = "unpinned-activations" if cargo == "unpinned" else "collectives"
            yield place.finding(code, message, unclaimed.claim_ms(own, ms * part))


def _by_cargo(
    ops: list[WholeOp], rows: Mapping[str, CollectiveRow], known: _Exchanges
) -> dict[Cargo, list[WholeOp]]:
    groups: dict[Cargo, list[WholeOp]] = defaultdict(list)
    for op in ops:
        cargo, row = known.cargo[op.name], rows[op.name]
        if cargo != "activations" or set(row.axes or ()).isdisjoint(known.batch_axes):
            groups["activations" if cargo == "written" else cargo].append(op)
        elif row.bytes >= _STATISTICS:
            groups["unpinned"].append(op)
    # Experts along the batch's axis need their all-to-alls.
    if _is_most(groups["unpinned"], lambda op: rows[op.name].kind == "all-to-all"):
        groups["activations"] += groups.pop("unpinned")
    # FSDP has no room for whole gradients, and so must sum them for each micro-batch.
    if any(
        rows[op.name].kind == "all-gather" and op.phase != "optimizer" for op in groups["weights"]
    ):
        is_repeated = any(rows[op.name].bytes > _SCALARS for op in groups["micro-batch"])
        moved = groups.pop("weights") + groups.pop("gradients", []) + groups.pop("micro-batch")
        groups["regathered" if is_repeated else "weights"] = moved
    return groups


def _is_most(ops: list[WholeOp], counts: Callable[[WholeOp], bool]) -> bool:
    return 2 * sum(op.ms for op in ops if counts(op)) > sum(op.ms for op in ops)


def _could_be_hidden_ms(moving: list[WholeOp], selected: Selected) -> float:
    """Return the exposed time of `moving` that fits into the links' idle time in each loop."""
    number, totals, ms = moving[0].program, op_totals(selected), 0.0
    program, names = selected.profile.programs[number], {op.name for op in moving}
    for loop in program.loops:
        ran = {name: totals[number, name] for name in loop.inside if (number, name) in totals}
        starts = {x.ops[0] for x in program.collectives} & ran.keys()
        links_ms = sum(ran[x].in_flight_ms or ran[x].op_ms for x in starts)
        exposed_ms = sum(ran[x].exposed_ms for x in names & ran.keys())
        ms += min(exposed_ms, max(sum(x.ms for x in ran.values()) - links_ms, 0))
    return min(ms, sum(op.ms for op in moving))


def _cure(
    cargo: Cargo, share: float, ops: list[WholeOp], known: _Exchanges, selected: Selected
) -> tuple[str, float] | None:
    """Return the advice and the fraction of the wait that it saves, or None for a short wait."""
    if cargo == "weights" and share > _HIDDEN:
        plan = selected.profile.plan
        has_room = not plan or known.gathered_bytes < plan.headroom_bytes - plan.doubt_bytes
        if has_room and not selected.has_phase("backward"):
            more = f"which takes up to {size(known.gathered_bytes)} more"
            return f"To serve, keep the weights whole on each device, {more}.", 1
        if selected.profile.backend == "gpu" and not known.is_pipelined:
            exposed_ms = share * summary(selected).busy_ms
            if (part := _PIPELINED * _could_be_hidden_ms(ops, selected) / exposed_ms) > 0.5:
                return _PIPELINE, part
    advice, part = _CURES[cargo]
    spec = spec_text([known.batch_axes])
    is_needless = cargo in ("unpinned", "random", "micro-batch")
    return (
        (advice.format(spec=spec, axes=spec[2:-1]), part)
        if is_needless or share > _NEEDED
        else None
    )


CHECK = Check(("unpinned-activations", "collectives"), _find)
