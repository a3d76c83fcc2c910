"""`slow-op`: an op takes far longer than its floor, and than a good kernel would."""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from nnxprof.processing.base.paths import pattern_of
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import (
    Check,
    Evidence,
    Finding,
    Ran,
    Unclaimed,
    grouped,
    place_of,
)
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.program.cost.matmuls import fewest_channels, taps_in_order
from nnxprof.processing.program.cost.timing import good_s
from nnxprof.processing.program.model import Op

if TYPE_CHECKING:
    from nnxprof.processing.program.cost.kernels import Kernel

_ABOVE_FLOOR = 4
_ABOVE_GOOD_KERNEL = 2
_WITHOUT_CAUSE = 0.05  # Of the busy time.
_TENSOR_CORE = 8  # Elements. Other sizes get slower kernels, or are padded first.
_LARGE_WINDOW = 1024
_RENAMES = ("bitcast", "get-tuple-element")
_CURES = {
    "pooling": "XLA runs the gradient of `max_pool` as a second pooling, a fill and a scatter. "
    "Where the windows do not overlap, reshape each into an axis of its own, and take `max` "
    "over that.",
    "scatter": "A scatter updates one element at a time, and those that collide must wait. Pass "
    "`unique_indices=True` or `indices_are_sorted=True` where they hold, or use a one-hot matmul.",
    "sort": "A sort makes many passes over its array. Use `jax.lax.top_k` if only the largest "
    "matter, or sort a shorter axis.",
    "odd-size": "Its size {size:,} is no multiple of 8, and so misses the tensor cores' fast "
    "kernels. Pad it up to one.",
    "few-channels": "Its {size} channels leave the tensor cores nearly empty. Fold each 2 × 2 or "
    "4 × 4 block of pixels into the channels first.",
    "large-window": "XLA writes this gradient of a transposed convolution with a window of "
    "{size:,} positions, which cuDNN takes one by one. Put the zeros between the pixels with "
    "`jax.lax.pad`, and convolve that with no `lhs_dilation`.",
    None: "Read {name} in its IR, for reads that jump about or work that is repeated.",
}


class _Suspect(NamedTuple):
    """An op that was slow on some device. Times are for one execution."""

    what: str
    slow_ms: float  # From which it counts as slow.
    good_ms: float
    form: tuple[str | None, str | None]  # Its pattern, and the opcode that decides its kind.
    helpers: list[str]  # The ops that run only to serve it.
    cause: str | None
    size: int = 0  # That is to blame.


@Evidence
def _suspects(ran: Ran) -> dict[str, _Suspect]:
    found = {}
    for kernel in (x for x in ran.kernels if x.floor_s > 0):
        op, main = kernel.op, kernel.main
        slow_ms = 1e3 * _ABOVE_FLOOR * kernel.floor_s
        if ran.slowest_ms[op] <= slow_ms or kernel.kind in ("attention", "collective", "other"):
            continue
        good_ms = 1e3 * good_s(kernel, ran.opened.attributor.kernels.chip)
        if ran.slowest_ms[op] > (slow_ms := max(slow_ms, _ABOVE_GOOD_KERNEL * good_ms)):
            what, form = ran.opened.describe(op), (kernel.pattern, main.opcode if main else None)
            helpers = [x.name for x in _pooling_helpers(kernel, ran)]
            found[op.name] = _Suspect(what, slow_ms, good_ms, form, helpers, *_cause(kernel))
    return found


def _cause(kernel: "Kernel") -> tuple[str | None, int]:
    if kernel.pattern == "pooling-gradient":
        return "pooling", 0
    if kernel.kind in ("scatter", "sort") and kernel.pattern != "top-k":
        return kernel.kind, 0
    if not kernel.main or not kernel.precision:
        return None, 0
    if (
        taps := taps_in_order(kernel.main)
    ) >= _LARGE_WINDOW and "transpose(" in kernel.main.op_name:
        return "large-window", taps
    if channels := fewest_channels(kernel.main):
        return "few-channels" if channels < _TENSOR_CORE else None, channels
    sizes = (size for shape in kernel.shapes[:2] for size in shape.dims[-2:])
    odd = next((size for size in sizes if size % _TENSOR_CORE and size > _TENSOR_CORE), 0)
    return "odd-size" if odd else None, odd


def _pooling_helpers(scatter: "Kernel", ran: Ran) -> Iterator[Op]:
    """The pooling that finds each maximum's place, and the fill of the array to scatter into."""
    users = ran.opened.program.users
    for op in scatter.op.operands if scatter.pattern == "pooling-gradient" else ():
        while op.opcode in _RENAMES:
            op = op.operands[0]
        kernel, readers = ran.opened.attributor.kernels[op], list(users[op])
        for reader in readers:
            readers += users.get(reader, ()) if reader.opcode in _RENAMES else ()
        is_only_for_it = all(x is scatter.op or x.opcode in _RENAMES for x in readers)
        if is_only_for_it and (kernel.pattern == "pooling" or not op.operands):
            yield op


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    if not (suspects := unclaimed.having(_suspects)):
        return
    ops, excess = dict(unclaimed.ops), {}
    for row, suspect in suspects.items():
        op = ops[row]
        if op.floor_ms and op.ms > suspect.slow_ms * op.executions:
            excess[row] = op.ms - suspect.good_ms * op.executions

    def sameness(row: int) -> Hashable:
        op, suspect = ops[row], suspects[row]
        return pattern_of(op.paths[0]), op.kind, suspect.cause or (suspect.form, op.source)

    for rows in grouped(sorted(excess, key=lambda row: -excess[row]), sameness):
        worst, over_ms = suspects[rows[0]], sum(excess[row] for row in rows)
        if not worst.cause and over_ms <= _WITHOUT_CAUSE * summary(selected).busy_ms:
            continue
        own = [ops[row] for row in rows]
        names = {(ops[row].program, name) for row in rows for name in suspects[row].helpers}
        helpers = [row for row, op in ops.items() if (op.program, op.name) in names]
        good_ms, every = sum(op.ms for op in own) - over_ms, unclaimed.claim([*rows, *helpers])
        ms, floor_ms = sum(op.ms for op in every), sum(op.floor_ms or 0 for op in every)
        place, at_stake_ms = place_of(own), selected.per_step(ms - max(good_ms, floor_ms))
        message = (
            f"In {place.text}, `{worst.what}` takes {duration(selected.per_step(ms))} a step "
            f"against a floor of {duration(selected.per_step(floor_ms))}, and about "
            f"{duration(at_stake_ms)} more than a good kernel. "
            + _CURES[worst.cause].format(size=worst.size, name=own[0].name)
        )
        yield Finding("slow-op", message, at_stake_ms, place.path)


CHECK = Check(("slow-op",), _find)
