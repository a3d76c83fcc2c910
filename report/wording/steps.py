"""The names of a step's parts, and the note on a figure that ignores a filter."""

from typing import Literal

from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import Part

PART_WORDS: dict[Part, tuple[str, str]] = {
    "ideal": ("ideal", "The model's FLOPs at the peak rate. Its share of the step is the MFU."),
    "extra_flops": ("extra FLOPs", "At that rate, the FLOPs that the compiler or replicas added."),
    "matmul_traffic": (
        "matmul traffic",
        "What the matmuls need beyond that to read and write their arrays at the peak bandwidth.",
    ),
    "slow_matmuls": (
        "slow matmuls",
        "The rest of the time in matmuls, convolutions and attention.",
    ),
    "other_ops": ("other ops", "Norms, softmax, elementwise work, copies and the optimizer."),
    "recompute": ("recompute", "Rematerialisation."),
    "communication": ("communication", "Collectives, while nothing is computed beside them."),
    "transfers": ("transfers", "Copies to and from the device, while nothing is computed."),
    "idle": ("idle", "The device waits for the host."),
}


def unfiltered(selected: Selected, *ignored: Literal["step", "phase"]) -> str:
    """Return a note such as " (all steps and phases)", or "" if no `ignored` filter is set."""
    names = [f"{name}s" for name in ignored if getattr(selected.selection, name) is not None]
    return f" (all {' and '.join(names)})" if names else ""
