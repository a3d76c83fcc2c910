"""`both-branches`: under `vmap`, a `cond` runs its costly branch for every example."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nnxprof.processing.attribution.frames import line_of
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed, place_of
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op

_LEAST = 0.15  # Of the busy time.
_SEARCHED = 32  # The most ops that are looked at for one kernel.
_SKIPPED = 0.9  # The fraction of the branch that a cure is taken to skip. Only the data tells.


class _Cond(NamedTuple):
    source: str | None
    branches: list[list[str]]  # The names of each branch's ops, forward and backward.


@Evidence
def _conds(ran: Ran) -> list[_Cond]:
    """Ops inside a real conditional are left out, as they have one predicate for the batch."""
    attributor, record = ran.attributor, ran.opened.written

    def is_in(branch: Mapping[str, tuple[str, ...]], op: Op) -> bool:
        # Without modules, the paths come from call stacks, which the record does not know.
        paths = [attributor.owner(op).path] if ran.opened.record else branch
        lines = {line for path in paths for line in branch.get(path, ())}
        return any(line_of(x) in lines for x in op.stack) and "/cond/branch_" not in op.op_name

    def ops_of(branch: Mapping[str, tuple[str, ...]]) -> Iterator[str]:
        for kernel in ran.kernels:
            parts = [kernel.main] if kernel.main else list(kernel.parts)
            for part in parts:  # An op that XLA made has no stack, so its readers decide.
                if not part.stack and len(parts) < _SEARCHED:
                    parts += (x.op for x in attributor.flow.uses(Value(part)).results)
            if 2 * sum(is_in(branch, x) for x in parts) > sum(bool(x.stack) for x in parts):
                yield kernel.op.name

    conds = record.batched_conds if record else ()
    return [_Cond(x.source, [list(ops_of(branch)) for branch in x.branches]) for x in conds]


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    for number, program in enumerate(selected.profile.programs):
        for source, branches in _conds.of(program) or ():
            ops = max((unclaimed.named(number, x) for x in branches), key=unclaimed.ms, default=[])
            ms, busy_ms = unclaimed.ms(ops), unclaimed.busy_ms
            if ms > _LEAST * busy_ms:
                place = place_of(ops)
                message = (
                    f"Under `vmap`, the `cond` at {source} runs every branch for every example. "
                    f"The costliest, in {place.text}, takes {duration(ms)} a step. If few examples "
                    "take it, run it outside the `vmap`: gather them with `jnp.nonzero(needs, "
                    "size=most)`, where `most` must hold them all, and write their results back. "
                    "If often none does, put the `vmap` inside `jax.lax.cond(needs.any(), ...)`."
                )
                at_stake_ms = unclaimed.claim(ops, _SKIPPED)
                yield Finding("both-branches", message, at_stake_ms, place.path, source)


CHECK = Check(("both-branches",), _find)
