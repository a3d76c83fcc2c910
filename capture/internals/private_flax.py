"""Every private name of Flax that we use. tests/capture/internals watches them."""

import copy
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import jax

from nnxprof.capture.internals import private_compiling, private_jax
from nnxprof.capture.internals.features import Features, imported, linen, optional_module
from nnxprof.capture.internals.hooks import Hook, shielded

_SPEC = find_spec("flax")
FOLDER = os.path.dirname(_SPEC.origin) + os.sep if _SPEC and _SPEC.origin else "flax is absent"

_LINEN, _COMPILATION = "flax.linen.module", "flax.nnx.transforms.compilation"
_TAG = "_pytree__nodes"

NEEDS = {
    _LINEN: (
        "Module._call_wrapped_method _derive_profiling_name",
        "Linen modules have no parameters or shapes",
    ),
    _COMPILATION: (
        "JitWrapped JitWrapped.__call__/args JitWrapped.__call__/kwargs",
        "the time that `nnx.jit` takes in Python, and why it compiles again, are unknown",
    ),
    "flax.core.axes_scan": ("scan/scan_fn", "calls under Linen's `scan` are counted twice"),
    "flax.nnx.pytreelib": (
        f"Pytree.__init_subclass__/{_TAG}",
        "modules that pass through a transform may be misnamed",
    ),
    "equinox._jit": (
        "_call/jit_wrapper _call/args _call/kwargs",
        "the causes of `filter_jit`'s recompilations are unclear",
    ),
}


def features() -> Features:
    """The features for the parts of Flax and Equinox that the program has imported."""
    used = [name for name in NEEDS if imported(".".join(name.split(".")[:2]))]
    return Features(
        {name.rpartition(".")[2]: optional_module(name) for name in used},
        {
            name: (" ".join(f"{name.rpartition('.')[2]}.{x}" for x in needs.split()), loss)
            for name, (needs, loss) in NEEDS.items()
            if name in used
        },
    )


def has_linen_hooks() -> bool:
    return features().has(_LINEN)


def version() -> str | None:
    return getattr(imported("flax"), "__version__", None)


def tag_of(module: object) -> Any:
    """An object that an NNX module shares with the copies that transforms make of it, or None."""
    tag = vars(module).get(_TAG)
    return None if tag is getattr(type(module), _TAG, None) else tag


def retag(module: object) -> Any:
    """Gives `module` a tag of its own. It equals the old one, so the graphdef does not change."""
    if _TAG in vars(module):
        vars(module)[_TAG] = copy.copy(vars(module)[_TAG])
    return tag_of(module)


def can_change_here(node: Any) -> bool:
    """Whether a module or variable was made in this transform, as NNX requires to change it."""
    holder = getattr(node, "_pytree__state", None)
    state = holder.trace_state if holder else getattr(node, "_trace_state", None)
    return state is None or bool(state.is_valid())


def in_linen_trial_run() -> bool:
    """Whether this is the extra tracing in which `linen.scan` finds its body's constants."""
    in_lax_scan = False
    for frame in private_jax.calling_frames():
        code = frame.f_code
        if code.co_name == "scan_fn" and code.co_filename.endswith("axes_scan.py"):
            if not in_lax_scan:
                return True
            in_lax_scan = False
        in_lax_scan |= code.co_name == "scan" and code.co_filename.endswith("loops.py")
    return False


def is_lifted(function: Any) -> bool:
    """Whether a Linen method is a transform's, such as `nn.scan`'s, which calls the real one."""
    return getattr(function, "__globals__", {}).get("__name__") == "flax.linen.transforms"


def call_linen_method(function: Any, module: Any, args: Any, kwargs: Any) -> Any:
    return module._call_wrapped_method(function, args, kwargs)


def as_no_method(function: Any) -> Any:
    """Keeps Linen from making a method of a function that it lifts, with a scope of its own."""
    function.method_handler_wrapped = True
    return function


def nnx_jit_hooks(replace: Callable[[Any], Any]) -> list[Hook]:
    """Hooks for the `__call__` of every kind of function that `nnx.jit` returns."""
    names = ("JitWrapped", "SimpleJitWrapped", "SimpleJitPartialWrapped")
    return [(getattr(imported(_COMPILATION), name, None), "__call__", replace) for name in names]


def is_bound(function: Any) -> bool:
    """Whether a function of `nnx.jit` is now called through `jit_partial` or `cached_partial`."""
    graphlib = imported("flax.nnx.graphlib") or imported("flax.nnx.graph")
    cache = getattr(getattr(graphlib, "GRAPH_CONTEXT", None), "tmp_static_cache", None)
    is_partial = "Partial" in type(function).__name__ or getattr(function, "partial_args", None)
    return cache is not None or bool(is_partial)


def as_the_user_called(call: private_compiling.JitCall) -> private_compiling.JitCall:
    """The call with the user's own modules as arguments, if `nnx.jit` took them apart."""
    known = _nnx_jit_variables(call)
    return call._replace(args=known["args"], kwargs=known["kwargs"]) if known else call


def is_filter_jit(function: Any) -> bool:
    """Whether this is Equinox's `filter_jit` of a function, rather than of a model."""
    is_jit = type(function).__module__ == "equinox._jit"
    return is_jit and isinstance(getattr(function, "__wrapped__", None), FunctionType)


def users_jit(call: private_compiling.JitCall) -> Any:
    """The jitted function that takes the arguments of `as_the_user_called(call)`."""
    return _nnx_jit_variables(call).get("self") or private_compiling.jitted_function(call)


def _nnx_jit_variables(call: private_compiling.JitCall) -> dict[str, Any]:
    known = call.variables_of_caller(_COMPILATION)
    has_same_args = "kwargs" in known and len(known.get("args", ())) == len(call.args)
    return dict(known) if has_same_args else {}


def users_function(function: Any) -> Any:
    """The function that the user gave to `nnx.jit`, given its wrapper, or else `function`."""
    is_wrapper = type(function).__module__ == _COMPILATION
    return getattr(function, "f", function) if is_wrapper else function


def is_hijax_class(cls: type) -> bool:
    return cls.__name__ == "HijaxVariable"


def hijax_type(value: Any) -> type | None:
    """For a hijax variable, traced or not, the class that it stands for, such as `nnx.Param`."""
    if isinstance(value, jax.core.Tracer):
        return getattr(value.aval, "_var_type", None)
    return value.var_type if is_hijax_class(type(value)) else None


def hijax_contents(value: Any) -> Sequence[Any]:
    """The abstract arrays in a traced hijax variable. Anything else has none."""
    if not isinstance(value, jax.core.Tracer) or not hijax_type(value):
        return ()
    state = getattr(getattr(value, "mutable_qdd", None), "cur_val", None)
    return getattr(value.aval, "_leaves", None) or getattr(state, "leaf_avals", ())


def linen_call_hook(call: Callable[..., Any]) -> Hook:
    """Sends each Linen method through `call(proceed, module, function, args, kwargs)`."""
    return linen.Module, "_call_wrapped_method", shielded(call)


def linen_scope_hook(rename: Callable[[Any], str | None]) -> Hook:
    """Lets `rename(module)` replace the scope that Linen is about to open."""

    def name(derive: Any, module: Any, function: Any) -> Any:
        return rename(module) or derive(module, function)

    return imported(_LINEN), "_derive_profiling_name", shielded(name)
