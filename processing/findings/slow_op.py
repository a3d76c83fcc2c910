"""`slow-op`: an op takes far longer than a good kernel would, for a cause that has a cure."""

from collections.abc import Iterator
from dataclasses import replace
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
    is_older,
    place_of,
)
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.program.cost.matmuls import fewest_channels, taps_in_order
from nnxprof.processing.program.cost.timing import expected_s, good_s
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op, Shape, bits
from nnxprof.processing.program.opcodes import kernel_of, parts_of

if TYPE_CHECKING:
    from nnxprof.processing.program.cost.kernels import Kernel

_ABOVE_FLOOR = 4  # A matmul must be this far above its floor, as its best time is uncertain.
_ABOVE_GOOD_KERNEL = 2
_TENSOR_CORE = 8  # Elements. Other sizes get slower kernels, or are padded first.
_LARGE_WINDOW = 1024
_LONG_ROW = 4096
_LARGEST_K = 256  # The largest k for which XLA has a float32 top-k kernel, from JAX 0.12.
_OLD_TOP_K = 0.6  # The part of a sort that `top_k` saves in older JAX, which sorts for most k.
_CONTENDED = 1024  # Updates to each element.
_FEW_ROWS = 1024  # Up to here, a one-hot matmul is several times faster than atomic adds.
_RENAMES = ("bitcast", "get-tuple-element")
_CURES = {
    "pooling": "XLA runs the gradient of `max_pool` as a second pooling, a fill and a scatter. "
    "Where the windows do not overlap, reshape each into an axis of its own, and take `max` "
    "over that. Equal maxima then share their gradient.",
    "contended": "About {size:,} updates take turns at each element, and in 16 bits each retries "
    "until none interferes. Scatter in float32, where a turn is 19 times faster, and cast the "
    "result back. That changes the rounding.",
    "few-rows": "It adds one element at a time into {size:,} rows. Multiply by a one-hot matrix of "
    "the indices instead, which changes the rounding.",
    "unique": "It adds one element at a time, in case two collide. If no index repeats, pass "
    "`unique_indices=True` to the `.at[...]` call that it comes from.",
    "sort": "It sorts all {size:,} values of each row. If only the largest matter, take those with "
    "`jax.lax.top_k` in float32, which is fastest up to k = 16. A top-p over them alone changes "
    "the sampling.",
    "narrow-top-k": "In 16 bits XLA sorts the whole row for this k. Cast it to float32 first.",
    "odd-size": "Its size {size:,} is no multiple of 8, and so misses the tensor cores' fast "
    "kernels. Pad it up to one, and slice the result.",
    "few-channels": "Its {size} channels leave the tensor cores nearly empty. Fold each block of "
    "pixels that one stride covers into the channels, of the image and of the kernel.",
    "large-window": "XLA writes this gradient of a transposed convolution with a window of "
    "{size:,} positions, which cuDNN takes one by one. Make the zeros between and around the "
    "pixels with `jax.lax.pad`, pass that through `jax.lax.optimization_barrier`, and convolve it "
    'with no `lhs_dilation` and "VALID" padding.',
}


class _Suspect(NamedTuple):
    """An op that was slow on some device, for a cause with a cure. Times are for one execution."""

    what: str
    slow_ms: float  # The op counts as slow above this time.
    good_ms: float
    helpers: list[str]  # The ops that run only to serve it.
    cause: str
    size: int  # The size that makes it slow, for the message.


@Evidence
def _suspects(ran: Ran) -> dict[str, _Suspect]:
    found = {}
    for kernel in (x for x in ran.kernels if x.floor_s > 0 and x.main):
        op, main = kernel.op, kernel.main
        slow_ms = 1e3 * kernel.floor_s * (_ABOVE_FLOOR if kernel.precision else 1)
        if main and ran.slowest_ms[op] > slow_ms and (cause := _cause(kernel, main, ran)):
            good_ms = 1e3 * good_s(kernel, ran.chip)
            if cause[0] == "sort":
                good_ms /= 2  # A top-k reads the keys once, and writes next to nothing.
            if kernel.pattern == "pooling-gradient":  # Its helpers make it slow.
                slow_ms = good_ms
            elif ran.slowest_ms[op] <= (slow_ms := max(slow_ms, _ABOVE_GOOD_KERNEL * good_ms)):
                continue
            helpers = [x.name for x in _pooling_helpers(kernel, ran)]
            found[op.name] = _Suspect(ran.opened.describe(op), slow_ms, good_ms, helpers, *cause)
    return found


def _cause(kernel: "Kernel", main: Op, ran: Ran) -> tuple[str, int] | None:
    if kernel.pattern == "pooling-gradient":
        poolings = (ran.attributor.kernels[x].main for x in _pooling_helpers(kernel, ran))
        windows = [x for op in (main, *poolings) if op for x in op.attributes.get("window", ())]
        return None if any(x.size > x.stride for x in windows) else ("pooling", 0)
    if kernel.kind == "scatter":
        return _scatters_cause(kernel, main, ran)
    if kernel.kind == "sort" and kernel.pattern != "top-k":
        return _sorts_cause(main, ran)
    if kernel.kind not in ("matmul", "convolution") or not kernel.precision:
        return None
    if (taps := taps_in_order(main)) >= _LARGE_WINDOW and "transpose(" in main.op_name:
        return "large-window", taps
    if channels := fewest_channels(main):
        is_strided = any(x.stride > 1 for x in main.attributes.get("window", ()))
        return ("few-channels", channels) if channels < _TENSOR_CORE and is_strided else None
    sizes = (size for shape in kernel.shapes[:2] for size in shape.dims[-2:])
    odd = next((size for size in sizes if size % _TENSOR_CORE and size > _TENSOR_CORE), 0)
    return ("odd-size", odd) if odd and kernel.kind == "matmul" else None


def _scatters_cause(kernel: "Kernel", scatter: Op, ran: Ran) -> tuple[str, int] | None:
    """An embedding's gradient has many rows and repeated indices, and so no cure."""
    table, indices, updates = (x.shapes[0] for x in (scatter, *scatter.operands[-2:]))
    turns, count = updates.size // (table.size or 1), (*indices.dims, 1)[0]
    rows = table.size * count // (updates.size or 1)
    if turns >= _CONTENDED and bits(table.dtype) < 32 and table.is_float:
        wide = kernel._replace(main=replace(scatter, shapes=(table._replace(dtype="f32"),)))
        if 3 * expected_s(wide, ran.chip) < expected_s(kernel, ran.chip):
            return "contended", turns
    if rows <= _FEW_ROWS and turns > 1 and table.is_float:
        return "few-rows", rows
    # Of a sharded table, a device holds a part and may still make the whole gradient.
    weights = (x.shapes[0] for x in ran.program.arguments if ran.opened.is_weight(x))
    is_a_weights = any(x.size == table.size or _is_a_shard(x, table) for x in weights)
    may_be_unique = updates.size <= table.size and not is_a_weights
    return ("unique", 0) if may_be_unique and not scatter.attributes.get("unique_indices") else None


def _is_a_shard(part: Shape, whole: Shape) -> bool:
    """Whether `part` differs from `whole` in one axis only, and divides `whole` along it."""
    others = [(x, y) for x, y in zip(part.dims, whole.dims, strict=False) if x != y]
    return len(part.dims) == len(whole.dims) and [y % (x or 1) for x, y in others] == [0]


def _sorts_cause(sort: Op, ran: Ran) -> tuple[str, int] | None:
    """XLA may turn floats into integers for a sort, in the kernel before it."""
    keys, flow = sort.operands[0], ran.flow
    while keys.opcode in _RENAMES:
        keys = keys.operands[0]
    floats = [
        x
        for op in (keys, *keys.operands)
        for x in op.shapes
        if x.is_float and x.size == sort.shapes[0].size
    ]
    if not floats or (length := floats[0].dims[-1]) < _LONG_ROW:
        return None
    results = [x.op for at in (0, 1) for x in flow.uses(Value(sort, (at,))).results]
    results += (x for op in list(results) for x in parts_of(kernel_of(op, ran.program)))
    if all(x.primitive != "top_k" for x in (sort, *results)):  # XLA may drop the sort's name.
        return "sort", length
    is_small = any(x.opcode == "slice" and x.shapes[0].dims[-1] <= _LARGEST_K for x in results)
    return ("narrow-top-k", length) if is_small and bits(floats[0].dtype) < 32 else None


def _pooling_helpers(scatter: "Kernel", ran: Ran) -> Iterator[Op]:
    """Yield the pooling that finds each maximum's position, and the fill of the scatter's array."""
    users = ran.program.users
    for op in scatter.op.operands if scatter.pattern == "pooling-gradient" else ():
        while op.opcode in _RENAMES:
            op = op.operands[0]
        kernel, readers = ran.attributor.kernels[op], list(users[op])
        for reader in readers:
            readers += users.get(reader, ()) if reader.opcode in _RENAMES else ()
        is_only_for_it = all(x is scatter.op or x.opcode in _RENAMES for x in readers)
        if is_only_for_it and (kernel.pattern == "pooling" or not op.operands):
            yield op


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    suspects, is_old = unclaimed.having(_suspects), is_older(selected.profile, "jax", 0, 12)
    slow = [
        op
        for row, suspect in suspects.items()
        if (op := unclaimed.ops[row]).ms > suspect.slow_ms * op.executions
        if not (is_old and suspect.cause == "narrow-top-k")
    ]
    slow.sort(key=lambda op: -op.ms)
    for own in grouped(slow, lambda op: (pattern_of(op.paths[0]), suspects[op.row].cause)):
        worst, place = suspects[own[0].row], place_of(own)
        helpers = (unclaimed.named(op.program, suspects[op.row].helpers) for op in own)
        every = own + [op for each in helpers for op in each]
        ms, floor_ms = sum(op.ms for op in every), sum(op.floor_ms or 0 for op in every)
        good_ms = sum(suspects[op.row].good_ms * op.executions for op in own)
        part = 1 - good_ms / ms
        at_stake_ms = unclaimed.claim(
            every, part * (_OLD_TOP_K if is_old and worst.cause == "sort" else 1)
        )
        message = (
            f"In {place.text}, `{worst.what}` takes {duration(selected.per_step(ms))} a step "
            f"against a floor of {duration(selected.per_step(floor_ms))}. "
            + _CURES[worst.cause].format(size=worst.size)
            + f" It would save about {duration(at_stake_ms)}."
        )
        yield place.finding("slow-op", message, at_stake_ms)


CHECK = Check(("slow-op",), _find)
