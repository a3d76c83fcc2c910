"""Answers as the target would, wherever JAX or the user's function asks what it is running on.

Code that picks a fused attention kernel by the backend would otherwise pick the CPU's, which stores
its scores. Only the planning thread hears these answers.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.hooks import Hook, installed
from nnxprof.capture.planning.devices import CUDA_VERSION, CUDNN_VERSION
from nnxprof.processing.targets import Target

_one_at_a_time = threading.RLock()


@contextmanager
def as_if_on(target: Target) -> Iterator[None]:
    planner = threading.get_ident()

    def answering(answer: Callable[..., Any]) -> Callable[[Any], Any]:
        def replace(original: Any) -> Any:
            def either(*args: Any, **kwargs: Any) -> Any:
                return (answer if threading.get_ident() == planner else original)(*args, **kwargs)

            return either

        return replace

    hooks: list[Hook] = [(jax, "default_backend", answering(lambda: target.backend))]
    hooks += private_jax.foreign_mesh_hooks(lambda: threading.get_ident() == planner)
    if target.gpu:
        queries = private_jax.cuda_queries(target.gpu.capability, CUDA_VERSION, CUDNN_VERSION)
        hooks += [(owner, name, answering(answer)) for owner, name, answer in queries]
    with _one_at_a_time, installed(hooks):
        yield
