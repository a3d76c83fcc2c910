"""The wording for a plan: its target, whether it fits, and the remat that it adds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from nnxprof.processing.base.paths import next_layers, pattern_of
from nnxprof.processing.base.units import size
from nnxprof.processing.format.record import ChangeRecord, EditRecord, RematDoubt
from nnxprof.processing.profile.model import Plan

_Value = TypeVar("_Value")

_POLICIES = {"": "no policy", "your_policy": "the policy that you gave `add_remat=`"}
_DOUBTS: dict[RematDoubt | None, str] = {
    "shared": " Leave any other call that this line makes as it is.",
    "indirect": " The line does not call the module by its name, but through an expression or "
    "other code, such as a `Sequential`, a transform or a `partial`. Rewrite it to call the module "
    "itself, as in a loop over the layers, and wrap that call.",
    "private": " A stored plan has no code for this line, as it keeps none of your strings.",
}
_HOW_TO_WRAP = {
    "nnx.remat": "In NNX, `block(x, rngs, train=True)` becomes `nnx.remat(lambda m, rngs: m(x, "
    "rngs, train=True))(block, rngs)`. Pass every NNX object, compute the arguments beforehand, "
    "and return only arrays. Inside `jax.vmap` or `jax.lax.scan`, pass `nnx.clone(block)` for a "
    "module that it closes over.",
    "nn.remat": "In Linen, `block(x, train=True)` becomes `nn.remat(lambda m: m(x, train=True))"
    "(block)`. Compute the arguments beforehand, and return only arrays. Give `nn.scan` or "
    "`nn.vmap` the class `nn.remat(Block)`, with its flags in `static_argnums`, and set `name=` to "
    "the name that it has now.",
    "eqx.filter_checkpoint": "In Equinox, `block(x)` becomes `eqx.filter_checkpoint(block)(x)`. "
    "That traces every array among its arguments, so close over one that must stay concrete.",
}
_SORTED = "A remat sorts the keys of a dict that passes through it, but not an `OrderedDict`'s."


def predicted_for(plan: Plan) -> str:
    return f"Predicted for {plan.target}"


def verdict(plan: Plan) -> str:
    return "fits, but tightly" if plan.is_tight else "fits" if plan.fits else "does not fit"


def fit(plan: Plan) -> str:
    amounts = f"{size(plan.needed_bytes)} of {size(plan.usable_bytes)}"
    return f"{verdict(plan)}: {amounts}"


def limit(plan: Plan, backend: str) -> str:
    doubt = f"A real run may need up to {size(plan.doubt_bytes)} more. " * plan.is_tight
    return doubt + _share(plan, backend)


def _share(plan: Plan, backend: str) -> str:
    share = (
        f"{plan.usable_bytes / plan.memory_bytes:.0%} of each device's {size(plan.memory_bytes)}"
    )
    if backend == "tpu":
        return f"A program may use {share}. The runtime keeps the rest."
    said = f"JAX may take {share}" + f", under `{plan.usable_set_by}`" * bool(plan.usable_set_by)
    if max(plan.usable_bytes / 0.94, plan.needed_bytes / 0.95) >= plan.memory_bytes:
        return f"{said}."
    setting = plan.usable_set_by or "XLA_CLIENT_MEM_FRACTION"  # JAX refuses two spellings at once.
    return f"{said}. `{setting}=0.95` raises that to {size(0.95 * plan.memory_bytes)}."


def added_remat(plan: Plan) -> list[str]:
    """Return sentences that say what `add_remat=` added, and what to change at each line."""
    if not plan.added_remat or any(map(adds_remat, plan.changes)):
        return []
    edits = map(_sentence, _remat_edits(plan))
    return [f"This plan adds remat to {_added(plan)}.", *edits, *how_to_wrap(plan)]


def summary_of(change: ChangeRecord, plan: Plan) -> str:
    return f"{change.summary} to {_added(plan)}" if adds_remat(change) else change.summary


def edits_of(change: ChangeRecord, plan: Plan) -> Sequence[EditRecord]:
    return list(_remat_edits(plan)) if adds_remat(change) else change.edits


def adds_remat(change: ChangeRecord) -> bool:
    return change.code == "remat" and not change.edits


def _added(plan: Plan) -> str:
    return "; ".join(f"{layers} ({policy})" for policy, layers in _grouped(plan.added_remat))


def how_to_wrap(plan: Plan) -> list[str]:
    """Explain how to add remat by hand, for the lines that got no ready-made code."""
    in_words = (site for site in plan.remat_sites if not site.new)
    functions = {function for site in in_words for function, _ in site.wrapped.values()}
    return [f"{text} {_SORTED}" for name, text in _HOW_TO_WRAP.items() if name in functions]


def _remat_edits(plan: Plan) -> Iterator[EditRecord]:
    for site in plan.remat_sites:
        wraps = ", and ".join(
            f"{layers} in `{function}` with {_POLICIES.get(policy, f'`policy={policy}`')}"
            for (function, policy), layers in _grouped(site.wrapped)
        )
        words = f"wrap {wraps}.{_DOUBTS.get(site.doubt, '')}"
        yield EditRecord(site.source, words.removesuffix("."), site.old, site.new, site.imports)


def _sentence(edit: EditRecord) -> str:
    where = f"At {edit.source}" if edit.source else "At the call"
    if not edit.new:
        return f"{where}, {edit.words}."
    imports = "".join(f"add `{x}` to the imports, and " for x in edit.needs)
    return f"{where}, {imports}in place of `{edit.old}`, write `{edit.new}`"


def _grouped(by_path: Mapping[str, _Value]) -> list[tuple[_Value, str]]:
    paths: dict[_Value, list[str]] = {}
    for path, value in by_path.items():
        paths.setdefault(value, []).append(path)
    return [(value, _layers(each)) for value, each in paths.items()]


def _layers(paths: Sequence[str]) -> str:
    """List the paths, writing three or more consecutive layers as "first to last"."""
    runs: list[list[str]] = []
    for path in sorted(paths, key=pattern_of):
        if not runs or path not in next_layers(runs[-1][-1]):
            runs.append([])
        runs[-1].append(path)
    return ", ".join(f"{x[0]} to {x[-1]}" if len(x) > 2 else ", ".join(x) for x in runs)
