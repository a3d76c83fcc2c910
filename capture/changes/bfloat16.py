"""`bfloat16`: the layers compute in 16 bits, and the weights and the loss keep their dtypes."""

import ast
import functools
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnxprof.capture.changes.attention import (
    ATTENTION,
    OPERANDS,
    FusedAttention,
    has_wide_attention,
)
from nnxprof.capture.changes.change import (
    Change,
    Planned,
    classes_of,
    defined,
    on_this_thread,
    setting,
)
from nnxprof.capture.changes.source import Site, name_of, results_of, with_keywords, wrapped
from nnxprof.capture.internals.hooks import Hook, around_user_code, wherever_imported
from nnxprof.capture.naming.callers import is_library
from nnxprof.capture.naming.changing import Invocation, Proceed
from nnxprof.capture.naming.framework import is_float_array
from nnxprof.capture.naming.stack import thread_state
from nnxprof.processing.base.paths import pattern_of
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.profile.work import selected_chip

_BF16 = "jnp.bfloat16"
_CAST = """\
def to_{0}(tree):
    def cast(x):
        return x.astype(jnp.{0}) if getattr(x, "dtype", None) == jnp.{1} else x

    return jax.tree.map(cast, tree)"""
_NARROW, _WIDEN = _CAST.format("bfloat16", "float32"), _CAST.format("float32", "bfloat16")
_LEAST_WIDTH = 64  # A block's input with fewer features may hold times or positions.
_LEAST_FEATURES = 8
_SETTING = re.compile(r"(?!None|.*float32)[\w.]+")


def _is_float32(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value.dtype == jnp.float32


def _argument(site: Site, position: int, name: str) -> ast.expr | None:
    """The expression that a direct call passes for a parameter, or None."""
    if not site.node or not site.is_direct:
        return None
    plain = site.node.args[: position + 1]
    if len(plain) > position and not any(isinstance(x, ast.Starred) for x in plain):
        return plain[position]
    return next((x.value for x in site.node.keywords if x.arg == name), None)


@dataclass(eq=False)
class Bfloat16(Change):
    code = "bfloat16"
    exact = False
    answers = ("float32-compute", "wide-dtype")
    if_unused = "The step has no layer in float32 that takes a `dtype`."
    if_refused = "If that is a cache or a loop's carry, make it in bfloat16 too, and tune again."

    modules: Mapping[str, ModuleRecord]  # As they were traced without this change.
    _layers: list[bool] = field(default_factory=list, init=False)  # Is each open layer changed?
    _settings: dict[str, None] = field(default_factory=dict, init=False)  # Such as "config.dtype".

    @classmethod
    def is_worth_trying(cls, plan: Planned) -> bool:
        needs_it = FusedAttention.is_worth_trying(plan) and has_wide_attention(plan)
        return needs_it or super().is_worth_trying(plan)

    @classmethod
    def ways(cls, plan: Planned) -> Iterator[Self]:
        chip = selected_chip(plan.capture.everything)
        if chip and not 0 < chip.generation < 8:  # Such a GPU has no bfloat16.
            path = next((x.path for x in plan.found("wide-dtype")), None)
            yield cls(plan.record.modules, path=path)

    @classmethod
    def leads_to(cls, before: Planned, after: Planned) -> tuple[str, ...]:
        """Casting the weights takes memory, which other changes may free."""
        making_room = ("shard-weights", "pin-activations", "remat")
        return "fused-attention", *(making_room if after.ms < before.ms else ())

    def summary(self) -> str:
        text = "Compute in bfloat16. The weights, the optimizer and the loss stay as they are"
        if settings := " and ".join(f"`{x}`" for x in self._settings):
            text += f". If only these layers use {settings}, you can change that instead"
        return text

    def hooks(self) -> list[Hook]:
        return wherever_imported(jax.nn, ATTENTION, on_this_thread(self._attend))

    def _attend(self, attend: Any, *args: Any, **kwargs: Any) -> Any:
        """Casts attention's operands, which a rotary embedding may have widened again."""
        site, narrow = self.sources.here(), dict(zip(OPERANDS, args, strict=False)) | kwargs
        for position, name in enumerate(OPERANDS[:3] if site.is_direct else ()):
            if _is_float32(narrow[name]):
                narrow[name] = narrow[name].astype(jnp.bfloat16)
                self._note_cast(site, f"the attention's {name}", _argument(site, position, name))
        positional = [narrow.pop(name) for name in OPERANDS[: len(args)]]
        return attend(*positional, **narrow)

    def _note_cast(self, site: Site, what: str, node: ast.expr | None) -> None:
        patch = functools.partial(wrapped, template=f"{{}}.astype({_BF16})", depth=-1)
        self.note(site, f"cast {what} to `{_BF16}`", [node], patch, code=_BF16)

    def on_call(self, called: Invocation, proceed: Proceed, args: Any, kwargs: Any) -> Any:
        module, site = called.call.module, self.sources.here()
        is_outermost = not thread_state.calls
        if not called.framework.layers_have_dtypes:
            context, args = (
                self._whole_model(called, site, args) if is_outermost else (nullcontext(), args)
            )
        elif self._takes_dtype(module):
            context = self._layer(called, site, args, kwargs)
        else:
            context, args = nullcontext(), self._with_narrow_input(called, site, args)
        with context:
            result = proceed(args, kwargs)
        return self._widened(called, site, result) if is_outermost else result

    def _takes_dtype(self, module: Any) -> bool:
        """A user's layer needs `param_dtype` too, or `dtype` may also change its weights."""
        cls = classes_of(module)[0]
        if "dtype" not in vars(module):
            return False
        if any(x.__module__.startswith("flax.") and _takes(x, "dtype") for x in classes_of(module)):
            return True
        return _takes(cls, "dtype") and _takes(cls, "param_dtype")

    @around_user_code
    def _layer(self, called: Invocation, site: Site, args: Any, kwargs: Any) -> Iterator[None]:
        module, cls = called.call.module, classes_of(called.call.module)[0]
        is_wide = module.dtype is None or module.dtype == jnp.float32
        if self._layers and not site.is_direct:  # It is a part of a library's layer.
            is_changed = self._layers[-1]
        else:
            site, makers = self._makers(site, cls)
            # A cache has the dtype that the layer had when it was made.
            has_cache = kwargs.get("decode", getattr(module, "decode", False))
            is_left = has_cache or _is_delicate(module, args) or _is_on_purpose(site, makers, cls)
            is_changed = is_wide and not is_left
            if is_wide:
                words = f"give the `{cls.__name__}` `dtype={_BF16}`" * is_changed
                patch = functools.partial(with_keywords, dtype=_BF16)
                self.note(site, words, makers, patch, code=_BF16, path=called.path)
                given = filter(_SETTING.fullmatch, map(_dtype_in, makers if is_changed else ()))
                self._settings |= dict.fromkeys(given)
        self._layers.append(is_changed)
        try:
            with setting(module, {"dtype": jnp.bfloat16} if is_changed and is_wide else {}):
                yield
        finally:
            self._layers.pop()

    def _makers(self, site: Site, cls: type) -> tuple[Site, Sequence[ast.expr]]:
        """Finds the calls that make a layer, or its `__init__` calls if it takes no `dtype`."""
        if _takes(cls, "dtype"):
            return site, site.makers((cls.__name__,)) or _only_partial(site, cls.__name__)
        home, method = self.sources.of_function(inspect.getattr_static(cls, "__init__"))
        calls = (x for x in ast.walk(method) if isinstance(x, ast.Call)) if method else ()
        return home, [x for x in calls if name_of(x.func) == "__init__"]

    def _with_narrow_input(self, called: Invocation, site: Site, args: Any) -> Any:
        """Casts a block's input, as a weight added to it would widen all the residuals."""
        call, node = called.call, _argument(site, 0, "")
        is_block = call.runs == 1 and pattern_of(called.path).endswith("*")
        if not (is_block and site.is_direct and args and _is_float32(args[0])):
            return args
        if args[0].ndim < 3 or args[0].shape[-1] < _LEAST_WIDTH or not self._keeps_shape(called):
            return args
        self._note_cast(site, "the block's input", node)
        return args[0].astype(jnp.bfloat16), *args[1:]

    def _keeps_shape(self, called: Invocation) -> bool:
        known = self.modules.get(called.path, ModuleRecord())
        return bool(known.inputs and known.outputs and known.inputs[0] == known.outputs[0])

    def _whole_model(self, called: Invocation, site: Site, args: Any) -> tuple[Any, Any]:
        """Casts an Equinox model and its input, as its layers compute in their dtypes.

        The input is the first argument that is too large to be a time step or the like.
        """
        module, narrow = called.call.module, defined(_NARROW)
        sizes = (getattr(x, "size", 0) for x in args)
        chosen = [n for n, size in enumerate(sizes) if size >= _LEAST_FEATURES][:1]
        home, method = self.sources.of_function(called.function)
        parameters = [x.arg for x in method.args.args] if method else []
        if method and not is_library(home.file.path) and len(parameters) > len(args):
            names = ", ".join([parameters[0], *(parameters[n + 1] for n in chosen)])
            words = f"begin `{method.name}` with `{names} = to_bfloat16(({names}))`"
            self.note(replace(home, line=method.lineno), words, [], definitions=[_NARROW])
        else:
            words = "put `to_bfloat16(...)` around the model and around its input"
            self.note(site, words, [], definitions=[_NARROW])
        args = tuple(narrow(x) if n in chosen else x for n, x in enumerate(args))
        return setting(module, vars(narrow(module))), args

    def _widened(self, called: Invocation, site: Site, result: Any) -> Any:
        """Casts the model's result back, so that the loss is still given float32."""
        outputs = self.modules.get(called.path, ModuleRecord()).outputs or ()
        is_narrow = any(getattr(x, "dtype", None) == jnp.bfloat16 for x in jax.tree.leaves(result))
        if not is_narrow or any(shape.startswith("bf16") for shape in outputs):
            return result
        is_array = is_float_array(result)
        template, definitions = "to_float32({})", [_WIDEN]
        if is_array:
            template, definitions = "{}.astype(jnp.float32)", []
        home, method = self.sources.of_function(called.function)
        nodes: Sequence[ast.expr | None] = [site.node if site.is_direct else None]
        is_root = called.call.node.parent is None
        if method and not is_library(home.file.path) and (is_root or not site.is_direct):
            site, nodes = home, results_of(method)
        words = f"cast the model's result back, as `{template.replace('{}', 'result')}`"
        patch = functools.partial(wrapped, template=template, depth=-2)
        self.note(site, words, nodes, patch, code=template, definitions=definitions)
        return defined(_WIDEN)(result)


def _takes(cls: type, name: str) -> bool:
    parameters = inspect.signature(inspect.getattr_static(cls, "__init__")).parameters
    return name in parameters or name in getattr(cls, "__dataclass_fields__", ())


def _is_delicate(layer: Any, args: Any) -> bool:
    """Whether 16 bits would do harm, in a layer that is too small to gain from them.

    A time step or a coordinate needs all its bits. A small table's gradient is a sum of many terms,
    which a GPU adds slowly in 16 bits.
    """
    if hasattr(layer, "num_embeddings"):
        return bool(min(layer.num_embeddings, layer.features) < _LEAST_WIDTH)
    shape: Any = getattr(args[0], "shape", ()) if args else ()
    return bool(shape) and shape[-1] < _LEAST_FEATURES and not hasattr(layer, "kernel_size")


def _is_on_purpose(site: Site, makers: Sequence[ast.expr], cls: type) -> bool:
    """Whether the source gives float32 to this layer, but not to every layer of its class."""

    def names_float32(each: Sequence[ast.expr]) -> bool:
        return bool(each) and all("float32" in _dtype_in(maker) for maker in each)

    return names_float32(makers) and not names_float32(site.file.calls_of((cls.__name__,)))


def _dtype_in(maker: ast.expr) -> str:
    given = (x.value for x in getattr(maker, "keywords", ()) if x.arg == "dtype")
    return next(map(ast.unparse, given), "")


def _only_partial(site: Site, class_name: str) -> list[ast.expr]:
    """The file's only `partial` of the class, for a Linen call such as `self.conv(64)(x)`."""
    found: list[ast.expr] = [
        x for x in site.file.calls_of((class_name,)) if name_of(x.func) == "partial"
    ]
    is_made_here = site.node is not None and isinstance(site.node.func, ast.Call)
    return found if is_made_here and len(found) == 1 else []
