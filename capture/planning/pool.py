"""How much device memory a run would get, with the installed JAX and this environment."""

import os
import re
from typing import NamedTuple

from nnxprof.capture.internals import private_aot
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.format.record import PoolSetting
from nnxprof.processing.hardware.targets import Target, most_usable_bytes

_DEFAULT_FRACTION = 0.75
_POLICY: PoolSetting = "--xla_gpu_memory_fraction_policy"
_VARIABLES: tuple[PoolSetting, ...] = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_FALSE = ("false", "False", "0")
_NUMBER = r"[0-9]*\.?[0-9]+(?:e-?[0-9]+)?"


class Pool(NamedTuple):
    usable_bytes: int
    limit_bytes: int = 0  # The allocator's `bytes_limit`, which a run tells the compiler, or 0.
    set_by: PoolSetting | None = None


def pool_on(target: Target) -> Pool:
    most = most_usable_bytes(target)
    if target.backend != "gpu":
        return Pool(most)
    set_by = next((name for name in _VARIABLES if os.environ.get(name)), None)
    try:
        options = private_aot.gpu_client_options()
    except ValueError as error:
        raise NnxprofError(
            f"JAX would not start on a GPU in this environment: {str(error).rstrip('.')}. "
            f"Correct {set_by or 'it'}, and plan again."
        ) from error
    if options["allocator"] in ("platform", "address"):  # They keep no pool.
        return Pool(most)
    flags = dict(re.findall(r"""(--\w+)=?["']?([^\s"']*)""", os.environ.get("XLA_FLAGS", "")))
    is_bfc = options["allocator"] in ("default", "bfc")
    policy = options.get("memory_fraction_policy") or options.get("memory_fraction")
    if is_bfc and flags.get(_POLICY):
        set_by, policy = _POLICY, flags[_POLICY]
    start, cap = _fractions(str(_DEFAULT_FRACTION if policy is None else policy), set_by)
    grows = (
        is_bfc
        and options.get("preallocate", True)
        and flags.get("--xla_gpu_enable_allocator_spatial_partitioning") not in _FALSE
        and flags.get("--xla_gpu_enable_nccl_user_buffers_in_default_space", "0") in _FALSE
    )
    limit = int(target.memory_bytes * (cap if grows else start))
    return Pool(min(limit, most), limit, set_by)


def _fractions(policy: str, set_by: str | None) -> tuple[float, float]:
    """The pool's first and greatest fraction of memory, from "0.75", "0.75+" or "0.75-0.85"."""
    if match := re.fullmatch(rf"({_NUMBER})(?:(\+)|-({_NUMBER}))?", policy):
        start, cap = float(match[1]), float(1 if match[2] else match[3] or match[1])
        if 0 < start <= cap <= 1:
            return start, cap
    raise NnxprofError(
        f"{set_by} is {policy!r}, which is no part of a GPU's memory. Give a fraction such as 0.9."
    )
