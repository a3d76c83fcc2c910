"""Answers as the target would, wherever JAX or the user's function asks what it is running on.

Code that picks a fused attention kernel by the backend would otherwise pick the CPU's, which stores
its scores. Only the planning thread hears these answers.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from nnxprof.capture.internals import private_aot
from nnxprof.capture.internals.hooks import Hook, around_user_code, installed
from nnxprof.capture.planning.devices import CUDA_VERSION, CUDNN_VERSION
from nnxprof.processing.targets import Target

_one_at_a_time = threading.RLock()


@around_user_code
def as_if_on(target: Target) -> Iterator[set[str]]:
    """Yields the names of the questions that have been asked."""
    planner, asked = threading.get_ident(), set()

    def answering(name: str, answer: Callable[..., Any]) -> Callable[[Any], Any]:
        def replace(original: Any) -> Any:
            def either(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() != planner:
                    return original(*args, **kwargs)
                asked.add(name)
                return answer(*args, **kwargs)

            return either

        return replace

    queries: list[tuple[Any, str, Callable[..., Any]]] = [
        (jax, "default_backend", lambda: target.backend)
    ]
    if target.gpu:
        queries += private_aot.cuda_queries(target.gpu.capability, CUDA_VERSION, CUDNN_VERSION)
    hooks: list[Hook] = [(owner, name, answering(name, answer)) for owner, name, answer in queries]
    hooks += private_aot.foreign_mesh_hooks(lambda: threading.get_ident() == planner)
    with _one_at_a_time, installed(hooks):
        yield asked
