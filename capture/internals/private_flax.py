"""Every private name of Flax that we use. tests/capture/internals watches them."""

import copy
import os
import sys
from collections.abc import Callable
from typing import Any

import flax
from flax.linen import module as linen_module
from flax.nnx.transforms import compilation

from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.hooks import Hook

FOLDER = os.path.dirname(flax.__file__) + os.sep
VERSION = flax.__version__

_TAG = "_pytree__nodes"

private_jax.hide_from_tracebacks(__file__)


def tag_of(module: object) -> Any:
    """An object that an NNX module shares with the copies that transforms make of it, or None."""
    tag = vars(module).get(_TAG)
    return None if tag is getattr(type(module), _TAG, None) else tag


def retag(module: object) -> Any:
    """Gives `module` a tag of its own. It equals the old one, so the graphdef does not change."""
    if _TAG in vars(module):
        vars(module)[_TAG] = copy.copy(vars(module)[_TAG])
    return tag_of(module)


def in_linen_trial_run() -> bool:
    """`linen.scan` traces its body once to find the constants, before it calls `lax.scan`."""
    frame: Any = sys._getframe()
    in_lax_scan = False
    while frame := frame.f_back:
        code = frame.f_code
        if code.co_name == "scan_fn" and code.co_filename.endswith("axes_scan.py"):
            if not in_lax_scan:
                return True
            in_lax_scan = False
        in_lax_scan |= code.co_name == "scan" and code.co_filename.endswith("loops.py")
    return False


def nnx_jit_hooks(call: Callable[..., Any]) -> list[Hook]:
    """Sends each call of an `nnx.jit` function through `call(proceed, args, kwargs)`."""

    def replace(original: Any) -> Any:
        def hooked(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call(original, (function, *args), kwargs)

        return hooked

    names = ("JitWrapped", "SimpleJitWrapped")
    return [
        (getattr(compilation, x), "__call__", replace) for x in names if hasattr(compilation, x)
    ]


def linen_call_hook(call: Callable[..., Any]) -> Hook:
    """Sends each Linen method through `call(proceed, module, function, args, kwargs)`."""

    def replace(original: Any) -> Any:
        return lambda module, function, args, kwargs: call(original, module, function, args, kwargs)

    return linen_module.Module, "_call_wrapped_method", replace


def linen_scope_hook(rename: Callable[[Any], str | None]) -> Hook:
    """Lets `rename(module)` replace the scope that Linen is about to open."""

    def replace(original: Any) -> Any:
        return lambda module, function: rename(module) or original(module, function)

    return linen_module, "_derive_profiling_name", replace
