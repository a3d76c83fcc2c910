"""Reads JAX's private frames and jaxprs, to describe a compilation that is under way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nnxprof.capture.internals import private_jax, releases
from nnxprof.capture.internals.hooks import Hook, shielded


def constants_hook(watch: Callable[[list[Any]], None]) -> Hook:
    """`watch` is given the arrays that a program closes over, if there are any."""

    def watching(lower: Any, *args: Any, **options: Any) -> Any:
        if arrays := {id(x): x for x in _constants(args[1], set())}:
            watch(list(arrays.values()))
        return lower(*args, **options)

    return private_jax.mlir, "lower_jaxpr_to_module", shielded(watching)


def _constants(closed: Any, seen: set[int]) -> Iterator[Any]:
    seen.add(id(closed))
    yield from (x for x in getattr(closed, "consts", ()) if getattr(x, "ndim", 0))
    for eqn in closed.eqns:
        for value in eqn.params.values():
            for inner in value if type(value) is tuple else (value,):
                if hasattr(inner, "eqns") and id(inner) not in seen:
                    yield from _constants(inner, seen)


class JitCall(NamedTuple):
    """A call of a jitted function that missed JAX's caches."""

    function: Any
    source: str  # "step at /src/train.py:12"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static_argnums: Sequence[int]
    static_argnames: Sequence[str]
    is_ahead_of_time: bool  # Through `.lower`.
    frame: Any
    filtered: Any = None  # The user's function, if Equinox's `filter_jit` made the call.

    @property
    def is_jaxs(self) -> bool:
        """Whether the function is one of JAX's own ops, run outside jit."""
        return private_jax.is_jaxs_source(self.source)

    @property
    def is_one_op(self) -> bool:
        """Whether JAX made the function, to run an op such as `scan` outside jit."""
        return hasattr(self.function, "_apply_primitive")

    def variables_of_caller(self, module: str) -> Mapping[str, Any]:
        """The local variables of the function that called JAX, if it is in `module`."""
        frame = self.frame.f_back
        while frame and frame.f_globals.get("__name__", "").startswith("jax."):
            frame = frame.f_back
        return frame.f_locals if frame and frame.f_globals.get("__name__") == module else {}


def jit_call(name: str, entries: Sequence[str] = ("cache_miss", "jit_lower")) -> JitCall | None:
    """The innermost jitted call in progress on this thread, if its function has this name."""
    if not private_jax.FEATURES.has("causes"):
        return None
    for frame in private_jax.calling_frames():
        if frame.f_code.co_name in entries and frame.f_globals.get("__name__") == "jax._src.pjit":
            break
    else:
        return None
    known = frame.f_locals
    jitted = known.get("jit_func")
    function, info = (
        (jitted._fun, jitted._jit_info) if jitted else (known["fun"], known["jit_info"])
    )
    own = info.fun_sourceinfo.partition(" at ")[0], private_jax.pjit.fun_name(function)
    if name not in (*own, releases.NAME_OF_A_PARTIAL):
        return None
    statics = info.static_argnums, info.static_argnames
    arguments = known["args"], known["kwargs"]
    return JitCall(function, info.fun_sourceinfo, *arguments, *statics, bool(jitted), frame)


def before_filtering(call: JitCall) -> JitCall:
    """The call with the user's own arguments, if Equinox's `filter_jit` took them apart."""
    known = call.variables_of_caller("equinox._jit")
    if not all(name in known for name in ("jit_wrapper", "args", "kwargs")):
        return call
    return call._replace(
        args=known["args"],
        kwargs=known["kwargs"],
        static_argnums=(),
        filtered=known["jit_wrapper"].__wrapped__,
    )


def jitted_function(call: JitCall) -> Any:
    """A jitted function equal to the one being called, which only JAX's C++ code holds."""
    known = call.frame.f_locals
    return known.get("jit_func") or private_jax.pjit._cpp_pjit(known["fun"], known["jit_info"])


def function_in(program: str) -> str:
    """The "step" in "jit(step)", which is JAX's name for the program once it is traced."""
    return program.partition("(")[2][:-1] or program
