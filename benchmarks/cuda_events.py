"""Times work on the GPU by CUDA's own events, which owe nothing to the profiler."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback

CALLS = 3


class CudaTimer:
    def __init__(self) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._events: list[ctypes.c_void_p] = []
        result = jax.ShapeDtypeStruct((), jnp.float32)
        mark = jax.jit(lambda x: buffer_callback(self._record, result, has_side_effect=True)(x))
        self._mark = functools.partial(mark, jnp.float32(0))
        sort = jax.jit(lambda x: jnp.sort(jnp.sort(x, axis=0)[::-1], axis=1)[0, 0])
        self._delay = functools.partial(sort, jnp.ones((8192, 8192), jnp.bfloat16))
        jax.block_until_ready((self._mark(), self._delay()))

    def __call__(self, work: Callable[[], Any]) -> float:
        """The ms of one call. The GPU is kept busy while they are queued, so it never waits."""
        self._events.clear()
        self._delay()
        self._mark()
        results = [work() for _ in range(CALLS)]
        jax.block_until_ready((results, self._mark()))
        ms = ctypes.c_float()
        _check(self._cuda.cuEventSynchronize(self._events[1]))
        _check(self._cuda.cuEventElapsedTime(ctypes.byref(ms), *self._events))
        return ms.value / CALLS

    def _record(self, context: Any, *buffers: Any) -> None:
        event = ctypes.c_void_p()
        _check(self._cuda.cuEventCreate(ctypes.byref(event), 0))
        _check(self._cuda.cuEventRecord(event, ctypes.c_void_p(context.stream)))
        self._events.append(event)


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"CUDA's driver returned the error {status}.")
