"""Decides whether this host of a distributed job may compile programs for their names.

On GPUs, XLA divides a program's autotuning among all hosts, and each waits up to a day for the
others' results. With `jax_share_binary_between_hosts`, hosts wait for the first one's executable.
In such a job a host that compiled by itself would hang, so all hosts turn names on, or none does.
"""

import glob
import itertools

import jax

from nnxprof.capture.internals import private_jax
from nnxprof.processing.base.errors import Notice

PATIENCE_S = 10
GPU_FILES = ("/dev/nvidia[0-9]*", "/dev/dxg", "/dev/kfd")

WITHOUT_THE_OTHERS = Notice(
    "no-scopes",
    "This host runs the job's own executables, without new module names, because the other hosts "
    f"did not turn names on within {PATIENCE_S} s of it. A host that compiles by itself would wait "
    "for them and hang the job. To get the names, run the same calls inside `nnxprof.scopes()` on "
    "the hosts that do not record, or call `nnxprof.enable()` on every host at start-up.",
)


def compile_together() -> bool:
    """Whether a compilation may wait for other hosts, found without starting JAX's backend."""
    if private_jax.process_count() == 1:
        return False
    return _may_use_gpus() or bool(jax.config.values["jax_share_binary_between_hosts"])


def _may_use_gpus() -> bool:
    platforms = jax.config.values["jax_platforms"] or "gpu"
    is_allowed = not {"cuda", "gpu", "rocm"}.isdisjoint(platforms.split(","))
    return is_allowed and any(map(glob.glob, GPU_FILES))


def may_turn_names_on() -> bool:
    """Whether all hosts want names now. Hosts that ask at about the same time get one answer."""
    store = private_jax.key_value_store()
    if store is None or not compile_together():
        return True
    # A host that has asked by itself before has used up barriers, and marked them for the others.
    barriers = (f"nnxprof/names/{number}" for number in itertools.count())
    barrier = next(name for name in barriers if store.get(name) is None)
    have_met = store.meet(barrier, PATIENCE_S)
    store.first(barrier, "used")
    return have_met
