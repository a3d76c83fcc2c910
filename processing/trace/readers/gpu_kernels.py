"""What a GPU kernel's name says. XLA names its own after an instruction, and libraries do not."""

import re

from nnxprof.processing.profile.model import COLLECTIVE, COMPUTE, TRANSFER, KernelUse
from nnxprof.processing.program.opcodes import is_collective_kernel

_COPY = re.compile(r"memcpy|__amd_rocclr_copyBuffer", re.IGNORECASE)
_FILL = re.compile(r"memset|__amd_rocclr_fillBuffer", re.IGNORECASE)
_PREPARATION = re.compile(r"AddPadding|nchwToNhwc|init_device_workspace|compute_dot_do_o")
_PRODUCT = re.compile(r"gem[mv]|nvjet|xmma|cutlass|Cijk_|conv(?!ert)|prop|grad|sdpa|fmha")
_FINISH = re.compile(r"splitKreduce|ReduceSplitK|epilogue::|nhwcToNchw")
# A library's kernel with the key in its name belongs to a call with the value in its target.
_CALLS = {
    "sdpa": "fmha",
    "fprop": "Forward",
    "dgrad": "BackwardInput",
    "wgrad": "BackwardFilter",
    "nvjet": "cublas",
}
_COLLECTIVES = {
    "AllGather": "all-gather",
    "AllReduce": "all-reduce",
    "ReduceScatter": "reduce-scatter",
}


def kind_of(kernel: str) -> int:
    if is_collective_kernel(kernel):
        return COLLECTIVE
    return TRANSFER if is_copy(kernel) or _FILL.match(kernel) else COMPUTE


def is_copy(kernel: str) -> bool:
    return bool(_COPY.match(kernel))


def is_preparation(kernel: str) -> bool:
    """Whether a library launches it ahead of the kernel that does a call's work."""
    return bool(_FILL.match(kernel) or _PREPARATION.search(kernel))


def is_matmul_kernel(kernel: str) -> bool:
    """Whether it looks like the one that does the work of a matmul, convolution or attention."""
    return bool(_PRODUCT.search(kernel)) and not _FINISH.search(kernel)


def is_main_kernel(kernel: str) -> bool:
    """Whether it looks like the one that does a library call's work."""
    return is_matmul_kernel(kernel) or is_collective_kernel(kernel)


def may_serve(kernel: str, target: str) -> bool:
    """Return False if a library's kernel clearly does not belong to the custom call `target`."""
    return next((call for word, call in _CALLS.items() if word in kernel), "") in target


def collective_run_by(kernel: str) -> str | None:
    """Return the kernel's `collective_kind`. NCCL runs the other kinds as sends and receives."""
    return next((kind for word, kind in _COLLECTIVES.items() if word in kernel), None)


def steers_graph(kernel: str) -> bool:
    """Whether it decides if the body of a loop or a branch inside a CUDA graph runs."""
    return kernel in ("set_while_condition", "set_case_condition", "set_if_condition")


def is_graph(label: str) -> bool:
    """Whether a kernel's `hlo_op` names only the CUDA or HIP graph that it is in."""
    return label.startswith("command_buffer")


def is_whole_graph(kernel: str) -> bool:
    """Whether the event stands for all the kernels of a graph."""
    return kernel.startswith("CudaGraphExec")


def use_of(details: str) -> KernelUse | None:
    """Parse the registers and the occupancy from an event's `kernel_details`."""
    match = re.search(r"regs:(\d{1,4}) .*occ_pct:(\d{1,3}(?:\.\d+)?)", details)
    return KernelUse(int(match[1]), float(match[2]) / 100) if match and int(match[1]) else None


def plain_name(name: str) -> str:
    """Normalise a name, so that an instruction and its kernel are spelled alike."""
    return re.sub(r"\W", "_", name.removesuffix(".kd"))
