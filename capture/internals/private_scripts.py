"""The private names with which `nnxprof plan` follows a script. `private_aot` probes them."""

import sys
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import jax

from nnxprof.capture.internals.hooks import Hook
from nnxprof.capture.internals.private_aot import xla_bridge
from nnxprof.capture.internals.private_jax import ad, distributed, mlir, pjit, xla_client
from nnxprof.capture.internals.shielding import shielded

_Around = Callable[[str], AbstractContextManager[None]]  # Is given the function's name.

every_device: Callable[[Any], list[Any]] = xla_client.Client.devices  # Of a backend, undisguised.


def gradient_hook(before: Callable[[], None]) -> Hook:
    """Calls `before` ahead of the forward pass of each gradient."""

    def linearize(proceed: Any, *args: Any, **kwargs: Any) -> Any:
        before()
        return proceed(*args, **kwargs)

    return ad, "linearize", shielded(linearize)


def stage_hooks(around_tracing: _Around, around_lowering: _Around) -> list[Hook]:
    """For each jitted function."""

    def trace(proceed: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        with around_tracing(pjit.fun_name(function)):
            return proceed(function, *args, **kwargs)

    def lower(proceed: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        with around_lowering(name):
            return proceed(name, *args, **kwargs)

    return [
        (pjit, "_infer_params", shielded(trace)),
        (mlir, "lower_jaxpr_to_module", shielded(lower)),
    ]


def staying_alone_hook() -> Hook:
    """Skips `jax.distributed.initialize`, which would wait for a job or join a real one."""
    return distributed.State, "initialize", lambda _: lambda *args, **kwargs: None


def keep_to_cpus(count: int, aliases: Container[str]) -> None:
    """For the rest of the process, JAX has `count` CPU devices and no others, whatever it is told.

    A backend that is asked for by one of `aliases`, as in `pmap(f, backend="gpu")`, is the CPU.
    """
    fixed = {"jax_platforms": "cpu", "jax_platform_name": "", "jax_num_cpu_devices": count}
    update: Callable[[str, Any], None] = jax.config.update
    get = xla_bridge._get_backend_uncached
    for name, value in fixed.items():
        update(name, value)
    jax.config.update = lambda name, val: update(name, fixed.get(name, val))  # type: ignore[method-assign]
    xla_bridge._get_backend_uncached = lambda name=None: get("cpu" if name in aliases else name)


def disguise_cpus(
    count: int, facts: Mapping[str, Any], applies: Callable[[Any, FrameType], bool]
) -> None:
    """For the rest of the process, the CPU backend lists only its first `count` devices.

    Their attributes, and the backend's, are `facts` wherever `applies(owner, caller)`.
    """

    def listed(backend: Any) -> list[Any]:
        return every_device(backend)[: count if backend.platform == "cpu" else None]

    def disguised(name: str, real: Any) -> property:
        def get(owner: Any) -> Any:
            if applies(owner, sys._getframe(1)):
                return facts[name]
            return real.__get__(owner) if real else owner.__getattr__(name)

        return property(get)

    client, device = xla_client.Client, xla_client.Device
    client.devices = client.local_devices = listed
    client.device_count = client.local_device_count = lambda backend: len(listed(backend))
    for owner, name in [(client, "platform"), *((device, name) for name in facts)]:
        setattr(owner, name, disguised(name, vars(owner).get(name)))
