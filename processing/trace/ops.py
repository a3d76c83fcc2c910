"""Divides each op that ran among its modules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from nnxprof.processing.attribution.call_stacks import FunctionTree
from nnxprof.processing.attribution.evidence import NOWHERE, Evidence, Share
from nnxprof.processing.attribution.frames import source_line
from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.base.paths import OUTSIDE, PHASES, SPECIAL_ROWS, TRANSFERS, UNATTRIBUTED
from nnxprof.processing.profile.model import COLLECTIVE, COMPUTE, TRANSFER, OpKind, OpRow
from nnxprof.processing.program.cost.kernels import Kernel
from nnxprof.processing.program.cost.traffic import crosses_to_host
from nnxprof.processing.program.dataflow import DAMAGED
from nnxprof.processing.program.model import Op
from nnxprof.processing.program.opcodes import unwrapped
from nnxprof.processing.trace.programs import OpenedProgram, Programs
from nnxprof.processing.trace.readers.activity import Activity, OpKey

_TRANSFERS = frozenset({"copy-start", "copy-done", "infeed", "outfeed"})
_KINDS: dict[int, OpKind] = {COLLECTIVE: "collective", TRANSFER: "copy"}
_LEAST_PART = 0.1  # A function with a smaller fraction of an op is merged into the largest one.


class AttributedOp(NamedTuple):
    row: OpRow
    kind: int
    shares: tuple[Share, ...]
    kernel: Kernel | None = None  # If the trace has its instruction.


def attribute_ops(activity: Activity, programs: Programs) -> list[AttributedOp]:
    ran = {(key.program, key.name) for key in activity.ops}
    ops = [_attribute(key, programs, ran) for key in activity.ops]
    for row, use in activity.uses.items():
        ops[row] = ops[row]._replace(row=ops[row].row._replace(use=use))
    return ops


def attribute_eagerly(
    attributed: AttributedOp, module: Owner | None, *, is_guess: bool = False
) -> AttributedOp:
    """Give an op to `module`, the un-jitted module that launched it, if there is one.

    JAX gives such ops no scopes. One launched outside every module may be a backward op of any.
    """

    def moved(share: Share) -> Share:
        if module and share.owner.path in (OUTSIDE, UNATTRIBUTED):
            return share._replace(
                owner=module,
                evidence=Evidence.LAUNCH,
                estimated=is_guess,
                estimated_flops=share.flops * is_guess,
            )
        return share._replace(owner=NOWHERE) if share.owner == Owner(OUTSIDE, "other") else share

    return attributed._replace(shares=tuple(map(moved, attributed.shares)))


def _attribute(key: OpKey, programs: Programs, ran: set[tuple[int, str]]) -> AttributedOp:
    opened = programs.open(key.program)
    op = opened.program.ops.get(key.name) if opened else None
    if opened and op:
        # The CPU runs a small loop as one kernel, with no events for its body. But a branch has
        # none only if it was not taken.
        whole = (
            programs.chip.backend == "cpu"
            and op.opcode in ("call", "while")
            and not any((key.program, part.name) in ran for body in op.calls for part in body.ops)
        )
        shares = opened.attributor.shares(op, key.event_name, nested=whole)
        kernel = opened.attributor.kernels[op]
        row = OpRow(key.program, key.name, op.opcode, op.op_name, source_line(op), kernel.kind)
        kind = key.kind or _kind(kernel)
    else:
        kernel, kind = None, key.kind
        shares = _by_event_alone(programs.resolver.owners(key.event_name), kind)
        row = OpRow(key.program, key.name, "", key.event_name, None, _KINDS.get(kind, "other"))
    if kind == TRANSFER and all(share.owner.path in SPECIAL_ROWS[1:] for share in shares):
        moved = sum(share.bytes for share in shares)
        shares = (Share(Owner(TRANSFERS, "other"), Evidence.NONE, bytes=moved),)
    if key.guessed:
        shares = tuple(share._replace(estimated=share.owner != NOWHERE) for share in shares)
    return AttributedOp(row, kind, shares, kernel)


def _by_event_alone(owners: Sequence[Owner], kind: int) -> tuple[Share, ...]:
    """Attribute an op whose instruction is not in the trace. A computing op's FLOPs are unknown."""
    share = Share(NOWHERE, Evidence.NONE, complete=kind != COMPUTE)
    if not owners:
        return (share,)
    share = share._replace(evidence=Evidence.EVENT, fraction=1 / len(owners))
    phase = min((owner.phase for owner in owners), key=PHASES.index)
    owners = [owner._replace(phase=phase) for owner in owners]
    return tuple(share._replace(owner=owner, estimated=len(owners) > 1) for owner in owners)


def _kind(kernel: Kernel) -> int:
    if kernel.kind == "collective":
        return COLLECTIVE
    op, opcode = kernel.op, unwrapped(kernel.op).opcode
    if op.opcode.startswith("async-") and crosses_to_host(op):
        return TRANSFER
    # A send or recv that is no collective serves a host callback.
    return TRANSFER if opcode in _TRANSFERS or opcode.startswith(("send", "recv")) else COMPUTE


def by_function(ops: list[AttributedOp], programs: Programs) -> list[AttributedOp]:
    """Return `ops`, with the time outside modules divided among the functions that made it."""
    tree_of = cache(FunctionTree)

    def divided(share: Share, op: Op, opened: OpenedProgram) -> Iterator[Share]:
        if share.owner.path != OUTSIDE:
            yield share
            return
        fractions: dict[str, float] = defaultdict(float)
        for part, fraction in opened.attributor.parts_of(op, OUTSIDE).items():
            fractions[tree_of(opened.program).path_of(part)] += fraction
        (heaviest, _), *others = sorted(fractions.items(), key=lambda item: -item[1])
        kept = {path: x for path, x in others if x >= _LEAST_PART}
        for path, part_of_share in {heaviest: 1 - sum(kept.values()), **kept}.items():
            yield share.times(part_of_share)._replace(
                owner=share.owner._replace(path=path), estimated=share.estimated or bool(kept)
            )

    ops = list(ops)
    for number, (row, kind, shares, kernel) in enumerate(ops):
        is_outside = kind == COMPUTE and any(x.owner.path == OUTSIDE for x in shares)
        opened = programs.open(row.program) if is_outside else None
        if kernel and opened and not opened.attributor.calls:
            with suppress(*DAMAGED):
                shares = tuple(x for share in shares for x in divided(share, kernel.op, opened))
                ops[number] = AttributedOp(row, kind, shares, kernel)
    return ops
