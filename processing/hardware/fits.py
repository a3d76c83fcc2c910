"""How close real kernels come to their device's peak rates.

`benchmarks/time_model.py` fits the GPU's figures and prints them, and docs/how-it-works.md explains
them. Each figure stands for a cause that all kernels share. None is fitted to a kind of program.
"""

import math
from typing import NamedTuple


class Fit(NamedTuple):
    launch_s: float  # What the smallest kernel takes.
    pipeline_s: float  # A large matmul's extra time, to load its first tile and store its last.
    # The fraction of the peak rate that a large kernel reaches: in the memory, in the largest
    # cache and in the matrix units.
    memory: float
    cache: float
    matrix: float
    overlap: float  # The `p` of `together`.
    # The matrix units' speed over their usual one: on a Blackwell, with operands that the kernel
    # computes first, in a convolution, and in attention's backward pass.
    blackwell: float = 1
    fused_operands: float = 1
    convolution: float = 1
    attention_backward: float = 1
    mask_instructions: float = 0  # For each score of a softmax that makes its own mask.
    column_s: float = 0  # The wait for loads in a column reduction, for each row.
    sustained: float = 1  # The part of the matrix units' peak that the power limit allows for long.

    def matrix_on(self, generation: int) -> float:
        return self.matrix * (self.blackwell if generation == 10 else 1)

    def together(self, *seconds: float) -> float:
        """Combine the times of units that work at once. They interfere most when equally busy.

        This is the p-norm of their times: their sum for a `p` of 1, and the longest for infinity.
        """
        longest = max(seconds)
        if not longest > 0:
            return longest
        powers = sum((x / longest) ** self.overlap for x in seconds)
        return longest * math.pow(powers, 1 / self.overlap)


FITS = {
    "gpu": Fit(
        launch_s=1.37e-6,
        pipeline_s=4.39e-6,
        memory=0.839,
        cache=0.173,
        matrix=0.894,
        overlap=2.2,
        blackwell=0.766,
        fused_operands=0.683,
        convolution=0.735,
        attention_backward=0.805,
        mask_instructions=51.6,
        column_s=2.01e-9,
        sustained=0.685,
    ),
    "tpu": Fit(1e-7, 0, 0.85, 1, 0.85, math.inf),  # No measurement is behind it.
}

# A CPU's peak rates are unknown, and its caches hide what is read from memory. So a matmul's
# FLOP and a moved element are priced in elementwise operations, as fitted on convolutional models.
CPU_MATMUL_FLOP = 1 / 24
CPU_ELEMENT = 1 / 2
