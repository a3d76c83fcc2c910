"""How long a real kernel takes: a good one, and the one that XLA makes.

Every time is in seconds, for one execution. docs/how-it-works.md explains the model.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

from nnxprof.processing.hardware.chips import Chip
from nnxprof.processing.hardware.fits import FITS
from nnxprof.processing.program.cost.attention import Mask, mask_of
from nnxprof.processing.program.cost.flops import own_flops
from nnxprof.processing.program.cost.matmuls import (
    fewest_channels,
    is_depthwise,
    library_copies,
    taps_in_order,
)
from nnxprof.processing.program.model import Op, bits
from nnxprof.processing.program.opcodes import MOVES, PRODUCTS

if TYPE_CHECKING:
    from nnxprof.processing.program.cost.kernels import Kernel

# About how many of a GPU's instructions an op takes for each element, where that is not one.
_INSTRUCTIONS = {
    opcode: count
    for count, opcodes in {
        1 / 3: "or shift-left shift-right-logical",  # Together they are one rotation.
        8: "divide exponential rsqrt sqrt",
        20: "erf exponential-minus-one log log-plus-one logistic remainder tanh",
        40: "atan2 cosine power sine tan",
    }.items()
    for opcode in opcodes.split()
}
# A GPU starts to lower its clock after `_COOL_S` of matmuls, and has done so fully by `_HOT_S`.
_COOL_S, _HOT_S = 5e-3, 20e-3
_SPREAD = 0.02  # How much equal GPUs differ when hot, as pilot7747/bux measured among its B300s.
_SOFTMAX_INSTRUCTIONS = 5  # For a score in fused attention: max, scale, exp2, sum and cast.
_INTEGER_LANES = 64  # In one core, which may have twice as many lanes for floats.
_SCORE_TILE = 128  # Fused attention skips only whole tiles of this side.
_CHANNELS_IN_A_TILE = 64
# An atomic add takes as long as this many vector instructions in an H200's embeddings and poolings.
_ATOMIC_INSTRUCTIONS = 400
# Updates to one address take turns. In 16 bits each is a loop that retries until none interferes.
# Both are from openxla/xla#26371, on a GH200.
_TURN_S, _NARROW_TURN_S = 9.6e-9, 180e-9
_TAP_S = 46e-9  # For each position that `taps_in_order` counts. From jax-ml/jax#31662.
_SORTING_STEP_S = 0.4e-6  # From an H200's sort of 4,096 keys.
_DOUBLINGS_IN_A_TILE = 12  # XLA sorts up to 2**12 keys in one kernel.
_SECTOR_BYTES = 32  # The least that a GPU reads from its memory.
# These make CUB as fast as XLA's sort at about the sizes where XLA changes over.
_RADIX_PASS_S, _RADIX_KEY_S = 10e-6, 0.7e-9


class Attention(NamedTuple):
    """One call of a fused kernel."""

    queries: float  # Of all heads and examples.
    head_size: int
    keys: float  # The number of keys that a query sees, on average.
    mask: Mask
    is_backward: bool

    @property
    def flops_per_score(self) -> int:
        """It does two matmuls forward, and five backward."""
        return (10 if self.is_backward else 4) * self.head_size


def attention_s(call: Attention, flop_s: float, moving_s: float, chip: Chip) -> float:
    """Time a call, given the time of one FLOP at the peak rate and that of moving its arrays."""
    fit, is_gpu = FITS[chip.backend], chip.backend == "gpu"
    is_causal, window, _ = call.mask
    # A row of tiles takes half a tile to start, and half a tile more at each edge of the mask.
    keys = call.keys + (1 + is_causal + bool(window)) * _SCORE_TILE / 2
    # At the end the cores wait for the last tile of queries, on average for half of the longest.
    waiting = chip.cores * _SCORE_TILE * (1 if is_causal and not window else 0.5)
    scores = (call.queries + min(waiting, call.queries)) * keys
    padded = call._replace(head_size=1 << (call.head_size - 1).bit_length())
    matrix_s = scores * padded.flops_per_score * flop_s / fit.matrix_on(chip.generation)
    softmax_s = scores * _SOFTMAX_INSTRUCTIONS * (1 + call.is_backward) * chip.vector_flop_s
    # A Blackwell's matrix units have a memory of their own, and so work beside the softmax.
    overlaps = chip.generation == 10
    computing_s = fit.together(matrix_s, softmax_s) if overlaps else matrix_s + softmax_s
    if not (call.is_backward and is_gpu):
        return _pipelined_s(fit.together(computing_s, moving_s), chip)
    # Two more kernels clear a float32 sum of the queries' gradients, and cast it afterwards. They
    # move about as much again as its arrays.
    main_s = _pipelined_s(fit.together(computing_s / fit.attention_backward, moving_s), chip)
    return main_s + 2 * fit.launch_s + moving_s


def throttling(matmuls_s: float, devices: int, chip: Chip) -> float:
    """Return the time that the power limit adds to a matmul, relative to its peak-rate time.

    `matmuls_s` is the peak-rate time of all matmuls in a step. All devices wait for the slowest.
    """
    fit = FITS[chip.backend]
    cool = 1 / fit.matrix_on(chip.generation)
    slowest = 1 + _SPREAD * math.sqrt(2 * math.log(devices)) if chip.backend == "gpu" else 1
    heat = min(max(matmuls_s - _COOL_S, 0) / (_HOT_S - _COOL_S), 1)
    return heat * (max(1 / fit.sustained, cool) * slowest - cool)


def good_s(kernel: "Kernel", chip: Chip) -> float:
    """Return the time that a well-written kernel would take for the same work."""
    if not kernel.cost.flops and not kernel.cost.bytes and kernel.op.opcode != "fusion":
        return 0
    if call := _attention(kernel):
        flop_s = kernel.matmul_s / kernel.cost.flops
        return max(attention_s(call, flop_s, _moving_s(kernel, chip), chip), kernel.floor_s)
    return _kernel_s(kernel, chip)


def expected_s(kernel: "Kernel", chip: Chip) -> float:
    """Return the time that XLA's kernel takes, with its atomic adds, passes or empty tiles."""
    good = good_s(kernel, chip)
    if not good or chip.backend != "gpu" or not (main := kernel.main):
        return good
    fit = FITS["gpu"]
    if kernel.kind == "scatter":
        return max(good, fit.launch_s + _atomics_s(main, chip), 2 * _sectors_s(main, chip))
    if kernel.kind == "gather":
        return max(good, _sectors_s(main, chip))
    if kernel.kind == "sort" and kernel.pattern != "top-k":
        return max(good, _sort_s(main, _moving_s(kernel, chip), chip))
    if kernel.kind == "convolution":
        tile_use = min((fewest_channels(main) or math.inf) / _CHANNELS_IN_A_TILE, 1)
        in_order_s = taps_in_order(main) * _TAP_S
        vector_s = is_depthwise(main) * kernel.cost.flops / 2 * chip.vector_flop_s
        return max(_kernel_s(kernel, chip, fit.convolution * tile_use), in_order_s, vector_s)
    if kernel.pattern == "softmax" and any(x.opcode == "iota" for x in kernel.parts):
        masked = sum(x.shapes[0].size for x in kernel.parts if x.opcode == "select")
        return good + masked * fit.mask_instructions * chip.vector_flop_s
    if reduces := [x for x in kernel.parts if x.opcode == "reduce"]:
        return max(good, fit.launch_s + max(map(_column_length, reduces)) * fit.column_s)
    if copied := sum(library_copies(kernel.op, main).casts):
        # The autotuner takes the faster of Triton's fused kernel, and cuBLAS's after a copy.
        copying_s = fit.launch_s + 2 * copied * chip.byte_s / fit.memory
        return min(_kernel_s(kernel, chip, fit.fused_operands), good + copying_s)
    return good


def _kernel_s(kernel: "Kernel", chip: Chip, matrix_speed: float = 1) -> float:
    fit = FITS[chip.backend]
    busy_s = fit.together(
        _moving_s(kernel, chip),
        _instructions(kernel, chip) * chip.vector_flop_s,
        kernel.matmul_s / fit.matrix_on(chip.generation) / matrix_speed,
    )
    seconds = _pipelined_s(busy_s, chip) if kernel.precision else fit.launch_s + busy_s
    return max(seconds, kernel.floor_s)


def _pipelined_s(busy_s: float, chip: Chip) -> float:
    """A small matmul has small tiles, and so a shorter pipeline."""
    fit = FITS[chip.backend]
    return fit.launch_s + busy_s + min(fit.pipeline_s, math.sqrt(fit.pipeline_s * busy_s))


def _moving_s(kernel: "Kernel", chip: Chip) -> float:
    fit = FITS[chip.backend]
    byte_s = chip.byte_s / fit.memory
    # An AMD GPU's largest cache lies beside its memory, and is little faster.
    is_faster = chip.generation and chip.cache_bytes_per_s
    cached_byte_s = min(chip.cached_byte_s / fit.cache, byte_s) if is_faster else byte_s
    uncached = kernel.uncached_bytes
    return uncached * byte_s + (kernel.cost.bytes - uncached) * cached_byte_s


def _instructions(kernel: "Kernel", chip: Chip) -> float:
    """Count vector instructions. On a GPU that includes integer ops, such as an RNG's shifts."""
    lanes = (chip.vector_flops_per_s or 0) / chip.cores / (chip.clock_hz or math.inf)
    # A fusion computes only the elements that its results need.
    most, count = 0 if kernel.precision else kernel.shapes[0].size, 0.0
    for part in kernel.parts:
        if part.opcode in MOVES - {"convert"} or (kernel.precision and part.opcode in PRODUCTS):
            continue
        flops = own_flops(part) or 0
        if chip.backend != "gpu" or part.calls or part.opcode == "custom-call" or not part.shapes:
            count += flops
            continue
        shape = part.shapes[0]
        each = _INSTRUCTIONS.get(part.opcode, 1) * (2 if bits(shape.dtype) > 32 else 1)
        each *= 1 if shape.is_float else max(lanes / _INTEGER_LANES, 1)
        count += flops if flops > shape.size else min(shape.size, most or shape.size) * each
    return count


def _attention(kernel: "Kernel") -> Attention | None:
    if kernel.kind != "attention" or not (main := kernel.main) or not kernel.cost.flops:
        return None
    query, *_ = (x for x in kernel.shapes if x.is_float)
    name = f"{main.target} {main.op_name}".lower()
    is_backward = "backward" in name or ("transpose(" in name and "rematted" not in name)
    head_size = query.dims[-1]
    call = Attention(query.size / head_size, head_size, 0, mask_of(main), is_backward)
    return call._replace(keys=kernel.cost.flops / call.flops_per_score / call.queries)


def _atomics_s(scatter: Op, chip: Chip) -> float:
    """The indices are taken to be spread evenly. Any other spread is slower."""
    combines = any(x.opcode != "parameter" for body in scatter.calls for x in body.ops)
    if not combines or scatter.attributes.get("unique_indices"):
        return 0
    table, updates = scatter.shapes[0], scatter.operands[-1].shapes[0].size
    turn_s = _NARROW_TURN_S if bits(table.dtype) < 32 else _TURN_S
    return updates * max(_ATOMIC_INSTRUCTIONS * chip.vector_flop_s, turn_s / (table.size or 1))


def _sectors_s(op: Op, chip: Chip) -> float:
    """Each index of a gather or a scatter costs a whole sector, unless the cache has that."""
    table, places = op.operands[0].shapes[0], op.operands[1].shapes[0]
    missed = max(1 - (chip.cache_bytes or 0) / (table.bytes or 1), 0)
    indices = places.size / (places.dims[-1] if places.dims[1:] else 1)
    return indices * missed * _SECTOR_BYTES * chip.byte_s / FITS["gpu"].memory


def _column_length(reduce: Op) -> int:
    """Return the length of the reduced columns, or 0 for rows. XLA splits very long columns."""
    source, axes = reduce.operands[0].shapes[0], reduce.attributes.get("dimensions", ())
    innermost = next((x for x in reduce.operands[0].attributes["layout"] if source.dims[x] > 1), 0)
    return 0 if innermost in axes else math.prod(source.dims[axis] for axis in axes)


def _sort_s(sort: Op, moving_s: float, chip: Chip) -> float:
    keys = sort.operands[0].shapes[0]
    axis, *_ = sort.attributes.get("dimensions") or [-1]
    length = keys.dims[axis] if keys.dims else 1
    if sort.opcode == "custom-call":
        # CUB makes a pass for each byte of a key. Of several rows, one core sorts each alone.
        row_s = length * _RADIX_KEY_S if keys.size > length else 0
        return bits(keys.dtype) / 8 * (_RADIX_PASS_S + max(moving_s, row_s))
    # In a sorting network, every second doubling of the length is one more trip through memory.
    # Beyond a tile, the nth doubling launches n + 1 kernels, each of which makes such a trip.
    doublings = math.log2(max(length, 2))
    steps_s = doublings**2 / 2 * _SORTING_STEP_S
    kernels = math.comb(max(math.ceil(doublings) - _DOUBLINGS_IN_A_TILE, 0) + 2, 2)
    return FITS["gpu"].launch_s * kernels + max(steps_s, moving_s * max(doublings / 2, kernels))
