"""How close real kernels come to their device's peak rates. docs/accuracy.md has the sources.

Every time here is in seconds, for one execution.
"""

import math
from typing import Literal, NamedTuple

Family = Literal[
    "matmul", "convolution", "attention", "softmax", "reduction", "scatter", "sort", "stream"
]


class Fit(NamedTuple):
    """A kernel takes `launch_s`, and then the longer of its arithmetic and of its traffic."""

    launch_s: float
    memory: float  # The part of the bandwidth that it reaches,
    arithmetic: float = 1.0  # and of the peak FLOP/s.

    def seconds(self, computing_s: float, moving_s: float) -> float:
        return self.launch_s + max(computing_s / self.arithmetic, moving_s / self.memory)


GPU: dict[Family, Fit] = {
    "matmul": Fit(3e-6, 0.78, 0.78),
    "convolution": Fit(5e-6, 0.78, 0.62),
    "attention": Fit(0, 0.5, 0.6),
    "softmax": Fit(1.8e-6, 0.35),
    "reduction": Fit(2.6e-6, 0.77),
    "scatter": Fit(1.4e-6, 0.78),
    "sort": Fit(1.4e-6, 0.78),
    "stream": Fit(1.4e-6, 0.78),
}
TPU = Fit(1e-7, 0.85, 0.85)

# Large matmuls against a Hopper's in 16 bits, by the compute capability's major number.
_MATMULS = {(9, "float32"): 0.58, (10, "16-bit"): 0.81, (10, "float32"): 0.92}
_CHANNELS_IN_A_TILE = 64
_ATOMIC_ADD_FLOPS = 400  # The vector FLOPs that take as long.
_SORTING_PASS_S = 0.4e-6


def matmul_speed(generation: int, precision: str) -> float:
    return _MATMULS.get((generation, precision)) or _MATMULS.get((generation, "16-bit"), 1)


def tile_use(channels: int) -> float:
    return min(channels / _CHANNELS_IN_A_TILE, 1)


def attention_s(computing_s: float, moving_s: float, *, is_backward: bool) -> float:
    """Its setting up and summing do not overlap with its matmuls, and count most when it is short.

    The backward pass also sums the queries' gradients in a float32 copy.
    """
    fit = GPU["attention"]
    return computing_s / fit.arithmetic + moving_s / fit.memory * (1.75 if is_backward else 1)


def scatter_s(adding_s: float, moving_s: float) -> float:
    return GPU["scatter"].seconds(adding_s * _ATOMIC_ADD_FLOPS, moving_s)


def sort_s(length: int, moving_s: float) -> float:
    """A sorting network. Every second doubling of the length is one more trip through memory."""
    doublings = math.log2(max(length, 2))
    return GPU["sort"].seconds(doublings**2 / 2 * _SORTING_PASS_S, moving_s * max(doublings / 2, 1))
