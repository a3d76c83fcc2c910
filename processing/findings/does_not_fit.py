"""`does-not-fit`: what holds the memory of a plan that is too large, and the fewest cures for it.

Each cure rewrites the list of the program's arrays, each with its size and the ops between which it
is live. A cure frees as much as the peak falls. The new peak may be at another op.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, NamedTuple

from nnxprof.processing.base.paths import is_special, lineage, parts_of, pattern_of
from nnxprof.processing.base.units import size
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed
from nnxprof.processing.findings.donation import undonated
from nnxprof.processing.findings.large_logits import IN_CHUNKS, LAST_POSITION, logits_of
from nnxprof.processing.findings.unfused_attention import layers_of
from nnxprof.processing.format.record import PlanRecord
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.program.dataflow import trip_count
from nnxprof.processing.program.model import Shape, bits

if TYPE_CHECKING:
    from nnxprof.processing.by_module.memory.peak import Life, PeakMemory

Lives = list["Life"]

_NAMED = 3  # The most modules that the message names.
_LEAST = 0.01  # Of the memory, for a cure to be worth naming.
_NOTABLE = 0.02  # Of a layer's activations.
_MARGIN = 0.97  # An estimate must stay under this fraction of the limit.
_FRACTION = 0.95  # Of a GPU's memory, for the advice to enlarge JAX's pool.
_PARTS = (2, 4, 8, 16, 32)
_ACCUMULATE = (
    "accumulate the gradients of {} micro-batches in a `scan`, which keeps the training unless a "
    "layer mixes examples, as BatchNorm does"
)
_STATE = ("parameters", "optimizer_state")


class _Cure(NamedTuple):
    name: str  # Cures with the same name are alternatives, so at most one is taken.
    words: str
    apply: Callable[[Lives], Lives] = list


class _Cures:
    """The cures that apply to one program. Cures that leave the training as it is come first."""

    def __init__(self, ran: Ran, peak: "PeakMemory", plan: PlanRecord, devices: int) -> None:
        self._ran, self._peak, self._plan, self._devices = ran, peak, plan, devices
        self._buffer, self._logits = cache(peak.buffer_of), logits_of(ran)
        self._trips = {trip_count(x, ran.flow) for x in ran.loops}
        self._weights = {
            x.held: x
            for x in peak.lives
            if x.held.role == "argument" and x.held.value
            if self._kind(x) == "parameters"
            or (self._kind(x) == "inputs" and x.held.value.op in ran.weights)
        }
        whole = ran.opened.record.weights if ran.opened.record else ()
        shapes = [x.shape for x in self._weights.values()] + [Shape.parse(x.shape) for x in whole]
        self._matrices = {_matrix(x) for x in shapes if x}

    def __iter__(self) -> Iterator[_Cure]:
        ran, twice = self._ran, {x.held for x in undonated(self._ran)}
        words = "donate the state with `donate_argnums`"
        yield _Cure("donate", words, lambda lives: [x for x in lives if x.held not in twice])
        if logits := self._logits:
            yield _Cure("logits", IN_CHUNKS if logits.has_a_loss else LAST_POSITION, logits.cured)
        yield _Cure("attention", "fuse attention, as its own finding says", self._fused)
        if self._devices > 1:
            words = "shard the optimizer state over all devices"
            yield _Cure("shard", words, partial(self._sharded, _STATE[1:]))
            words = "shard the weights and their optimizer state over all devices"
            yield _Cure("shard", words, partial(self._sharded, _STATE))
        words = "keep the weights" + ", their gradients and their optimizer state" * ran.trains
        narrow = _Cure("narrow", f"{words} in bfloat16, which changes the rounding", self._narrow)
        if ran.trains:
            words = "put each layer under `jax.checkpoint`"
            if not all(is_special(x.path) for x in self._peak.buffers):
                words = 'put each layer under remat, which `add_remat="auto"` can try'
            if ran.has_remat:
                words = "put every layer whole under remat, with no `policy`"
            yield _Cure("remat", words, self._rematerialised)
            yield from self._smaller_batches(_ACCUMULATE, accumulates=True)
        else:
            yield narrow
        yield from self._smaller_batches("divide the batch by {}", accumulates=False)
        yield narrow

    def _smaller_batches(self, words: str, *, accumulates: bool) -> Iterator[_Cure]:
        for parts in (x for x in _PARTS if x <= self._batch()):
            yield _Cure("batch", words.format(parts), partial(self._in_parts, parts, accumulates))

    def _kind(self, life: "Life") -> str:
        return self._buffer(life.held).kind

    def _layers(self, life: "Life") -> int:
        """Return the number of layers that a scan has stacked in the array, or 1."""
        first, *_ = (*life.shape.dims, 1)
        return first if first in self._trips and len(life.shape.dims) > 2 else 1

    def _is_data(self, life: "Life") -> bool:
        return self._kind(life) in ("inputs", "kv_cache") and life.held not in self._weights

    def _batch(self) -> int:
        """Return the batch size on one device. The last axis of tokens is their sequence."""
        inputs = [
            x.shape for x in self._peak.lives if self._kind(x) == "inputs" and self._is_data(x)
        ]
        shape = max(inputs, key=lambda x: x.bytes, default=Shape("f32", ()))
        return math.prod(shape.dims[:1] if shape.is_float else shape.dims[:-1] or shape.dims)

    def _fused(self, lives: Lives) -> Lives:
        chip = self._ran.chip
        layers = (x for x in layers_of(self._ran) if x.fits_cudnn(chip) or not chip.generation)
        scores = {x.scores.size for x in layers}
        return [x for x in lives if x.shape.size // self._layers(x) not in scores]

    def _sharded(self, kinds: tuple[str, ...], lives: Lives) -> Lives:
        """Gradients and other arrays in the weights' shapes shrink with the weights."""
        own, alike = {}, {}
        for life in (x for x in lives if x.held.role == "argument" and self._kind(x) in kinds):
            assert life.held.value
            name, _ = self._peak.arguments.labels[life.held.value]
            shard = self._plan.argument_bytes.get(name, life.bytes) / self._devices
            own[life.held] = min(shard / (life.held.bytes or 1), 1)
            if life.held in self._weights:
                alike[life.shape.dims] = own[life.held]
        return [_scaled(x, own.get(x.held, alike.get(x.shape.dims, 1))) for x in lives]

    def _rematerialised(self, lives: Lives) -> Lives:
        """Each layer keeps its input, and one layer's activations are live in the backward pass."""
        alike: dict[Hashable, Lives] = defaultdict(list)
        for life in lives:
            buffer = self._buffer(life.held)
            if buffer.kind == "activations" and not self._are_logits(life):
                alike[pattern_of(buffer.path), buffer.source, life.shape].append(life)
        groups = [x for x in alike.values() if len(x) > 1 or self._layers(x[0]) > 1]
        if not (freed := [life for group in groups for life in group]):
            return lives
        whole, largest = self._peak.highest(freed), max(groups, key=self._peak.highest)
        is_stacked = self._layers(largest[0]) > 1
        layers = self._layers(largest[0]) if is_stacked else len(largest)
        # A layer's input is taken to be the smallest of its arrays that matter.
        sizes = [x.bytes // self._layers(x) for x in freed]
        input_bytes = min((x for x in sizes if x > _NOTABLE * whole / layers), default=0)
        kept = freed[0]._replace(first=min(x.first for x in freed), end=max(x.end for x in freed))
        after = [x.end for x in lives if self._are_logits(x)] + [x.first for x in largest]
        gone = {x.held for x in freed}
        return [
            *(x for x in lives if x.held not in gone),
            kept._replace(bytes=min(input_bytes * layers, whole)),
            kept._replace(first=min(max(after), kept.end), bytes=whole // layers - input_bytes),
        ]

    def _are_logits(self, life: "Life") -> bool:
        return self._logits is not None and self._logits.are(life.shape)

    def _in_parts(self, parts: int, accumulates: bool, lives: Lives) -> Lives:
        def grows(life: "Life") -> bool:
            if life.held.role == "argument":
                return not accumulates and self._is_data(life)
            return self._kind(life) != "gradients" and _matrix(life.shape) not in self._matrices

        sums = [x for x in lives if x.held in self._weights] if accumulates else []
        return [_scaled(x, 1 / parts) if grows(x) else x for x in lives] + sums

    def _narrow(self, lives: Lives) -> Lives:
        wide = {x.shape for x in self._weights.values() if bits(x.shape.dtype) == 32}
        return [_scaled(x, 0.5) if x.shape in wide else x for x in lives]


def _scaled(life: "Life", factor: float) -> "Life":
    return life._replace(bytes=int(life.bytes * factor))


def _matrix(shape: Shape) -> tuple[int, ...]:
    """Return the sizes of the last two axes, sorted, which no cast or transpose changes."""
    return tuple(sorted(shape.dims[-2:]))


@Evidence
def _advice(ran: Ran) -> str | None:
    plan, peak = ran.opened.plan, ran.opened.peak
    if not plan or not peak:
        return None
    if (needed := peak.totals.total_bytes) <= plan.usable_bytes and not plan.refused:
        return None
    from nnxprof.processing.hardware.targets import find_target  # Only a plan needs it.

    target, cures = find_target(plan.target), []
    if target.gpu and plan.usable_bytes < (raised := int(_FRACTION * target.memory_bytes)):
        setting = plan.usable_set_by or "XLA_CLIENT_MEM_FRACTION"  # JAX refuses both spellings.
        cures.append(_Cure("pool", f"let JAX take {size(raised)}, with `{setting}={_FRACTION}`"))

    @cache
    def left(chosen: tuple[_Cure, ...]) -> int:
        return needed - peak.freed_with(reduce(lambda x, cure: cure.apply(x), chosen, peak.lives))

    def excess(chosen: tuple[_Cure, ...]) -> float:
        limit = raised if any(x.name == "pool" for x in chosen) else plan.usable_bytes
        return left(chosen) - limit * (1 if left(chosen) == needed > plan.usable_bytes else _MARGIN)

    best = _fewest([*cures, *_Cures(ran, peak, plan, target.devices)], excess, _LEAST * needed)
    steps = []
    for count, cure in enumerate(best):
        freed = left(best[:count]) - left(best[: count + 1])
        steps.append(cure.words + f" (about {size(freed)} less)" * (freed > _LEAST * needed))
    kinds = Counter[str]()
    for buffer in peak.buffers:
        kinds[buffer.kind.replace("_", " ")] += buffer.bytes
    said = f"By kind: {_largest(kinds, 4)}. By module: {_largest(_by_module(peak), _NAMED)}."
    times = max(math.ceil(left(best) / max(plan.usable_bytes, 1)), 2)
    more = f"shard it over at least {times * target.devices:,} devices, or use larger ones"
    if excess(best) <= 0 or not steps:
        return f"{said} To fit, {'; '.join(steps) or more}."
    return f"{said} It would help to {'; '.join(steps)}. Beyond that, {more}."


def _fewest(
    cures: list[_Cure], excess: Callable[[tuple[_Cure, ...]], float], slack: float
) -> tuple[_Cure, ...]:
    """Add cures in their order until the step fits, and then drop each cure that is not needed.

    If the step never fits, keep the cures that free more than `slack`.
    """
    chosen: dict[str, _Cure] = {}
    best: tuple[_Cure, ...] = ()
    for cure in cures:
        chosen[cure.name] = cure
        tried = tuple(chosen.values())
        if excess(best) > 0 and excess(tried) < max(excess(best) - slack, 0):
            best = tried
    for cure in reversed(best):
        without = tuple(x for x in best if x is not cure)
        if excess(without) <= (excess(best) + slack if excess(best) > 0 else 0):
            best = without
    return best


def _by_module(peak: "PeakMemory") -> Counter[str]:
    """Sum the bytes by module, to depth 3. A parent has only its own, and is marked as itself."""
    own = Counter[str]()
    for path, held in peak.own_bytes.items():
        own[pattern_of("/".join(parts_of(path)[:3]))] += held
    parents = {above for path in own for above in lineage(path)[:-1]}
    return Counter({path + " itself" * (path in parents): held for path, held in own.items()})


def _largest(sizes: Counter[str], count: int) -> str:
    return ", ".join(f"{name} {size(x)}" for name, x in sizes.most_common(count) if x)


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    if (plan := selected.profile.plan) and not plan.fits:
        excess = "The compiler refuses it, as its code and constants take what little is left."
        if plan.headroom_bytes < 0:
            excess = f"It needs {size(-plan.headroom_bytes)} more than a device has for it."
        advice = _advice.of(selected.profile.programs[0])
        yield Finding("does-not-fit", f"{excess} {advice}" if advice else excess, 0.0)


CHECK = Check(("does-not-fit",), _find, is_about_time=False)
