"""Marks the host's work that JAX's profiler leaves no event for, so that findings can name it."""

from collections.abc import Callable
from typing import Any

import jax

from nnxprof.capture.internals.hooks import Hook
from nnxprof.capture.internals.shielding import shielded
from nnxprof.processing.format.record import HOST_STAT, WAIT


def wait_hook() -> Hook:
    return jax, "block_until_ready", shielded(_marked_wait)


def host_mark(name: str) -> Any:
    return jax.profiler.TraceAnnotation(name, **{HOST_STAT: 1})


def _marked_wait(wait: Callable[[Any], Any], x: Any) -> Any:
    with host_mark(WAIT):
        return wait(x)
