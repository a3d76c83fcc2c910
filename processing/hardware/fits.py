"""How close real kernels come to their device's peak rates. docs/accuracy.md has the sources.

Each backend has fits of its own. Every time here is in seconds, for one execution.
"""

import math
from typing import Literal, NamedTuple, get_args

Family = Literal[
    "matmul", "convolution", "attention", "attention-backward", "softmax", "reduction", "stream"
]


class Fit(NamedTuple):
    """A kernel takes `launch_s`, and then the time of its arithmetic and of its traffic."""

    launch_s: float
    memory: float  # The part of the bandwidth that it reaches,
    arithmetic: float = 1.0  # and of the peak FLOP/s.
    overlaps: bool = True  # Whether it does both at once, so that only the longer counts.

    def seconds(self, computing_s: float, moving_s: float) -> float:
        both = computing_s / self.arithmetic, moving_s / self.memory
        return self.launch_s + (max(both) if self.overlaps else sum(both))


FITS: dict[str, dict[Family, Fit]] = {
    "gpu": {
        "matmul": Fit(3e-6, 0.78, 0.78),
        "convolution": Fit(5e-6, 0.78, 0.62),
        # Attention's setting up and summing count most when it is short. Its backward pass also
        # sums the queries' gradients in a float32 copy.
        "attention": Fit(0, 0.5, 0.6, overlaps=False),
        "attention-backward": Fit(0, 0.5 / 1.75, 0.6, overlaps=False),
        "softmax": Fit(1.8e-6, 0.35),
        "reduction": Fit(2.6e-6, 0.77),
        "stream": Fit(1.4e-6, 0.78),
    },
    "tpu": dict.fromkeys(get_args(Family), Fit(1e-7, 0.85, 0.85)),
}

# A CPU's peak rates are unknown, and its caches hide what is read from memory. So there these two
# have a price, in elementwise operations. They were fitted on convolutional models.
CPU_MATMUL_FLOP = 1 / 24
CPU_ELEMENT = 1 / 2

# Large matmuls against a Hopper's in 16 bits, by NVIDIA's major compute capability.
_MATMULS = {(9, "float32"): 0.58, (10, "16-bit"): 0.81, (10, "float32"): 0.92}
_CHANNELS_IN_A_TILE = 64
_ATOMIC_ADD_FLOPS = 400  # The vector FLOPs that take as long.
_SORTING_PASS_S = 0.4e-6


def matmul_speed(generation: int, precision: str) -> float:
    precision = "float32" if precision == "high" else precision  # On a GPU, both are TF32.
    return _MATMULS.get((generation, precision)) or _MATMULS.get((generation, "16-bit"), 1)


def gpu_tile_use(channels: int) -> float:
    """The part of a tensor core's tile that a convolution with so few channels fills."""
    return min(channels / _CHANNELS_IN_A_TILE, 1)


def gpu_scatter_s(adding_s: float, moving_s: float) -> float:
    return FITS["gpu"]["stream"].seconds(adding_s * _ATOMIC_ADD_FLOPS, moving_s)


def gpu_sort_s(length: int, moving_s: float) -> float:
    """A sorting network. Every second doubling of the length is one more trip through memory."""
    doublings = math.log2(max(length, 2))
    passes_s = doublings**2 / 2 * _SORTING_PASS_S
    return FITS["gpu"]["stream"].seconds(passes_s, moving_s * max(doublings / 2, 1))
