"""`bfloat16` and `fused-attention`: other settings for the library's layers.

A layer has a setting only for as long as it is called, so the user's model stays as it was.
"""

import ast
import functools
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp

from nnxprof.capture.changes.change import Change, Planned, defined, on_this_thread
from nnxprof.capture.changes.source import Patch, Site, name_of, results_of, with_keywords, wrapped
from nnxprof.capture.internals.features import imported
from nnxprof.capture.internals.hooks import Hook, around_user_code, wherever_imported
from nnxprof.capture.naming.callers import is_library
from nnxprof.capture.naming.changing import Invocation, Proceed
from nnxprof.capture.naming.framework import is_float_array
from nnxprof.capture.naming.stack import thread_state
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import pattern_of
from nnxprof.processing.findings import unfused_attention
from nnxprof.processing.findings.attention_advice import Layer
from nnxprof.processing.findings.check import grouped
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.profile.work import selected_chip
from nnxprof.processing.program.score_steps import ScoreSteps

_BF16 = "jnp.bfloat16"
_CAST = """\
def to_{0}(tree):
    def cast(x):
        return x.astype(jnp.{0}) if getattr(x, "dtype", None) == jnp.{1} else x

    return jax.tree.map(cast, tree)"""
_NARROW, _WIDEN = _CAST.format("bfloat16", "float32"), _CAST.format("float32", "bfloat16")
# The parts of an attention function.
_CAUSAL = """
    if mask is not None and q.shape[-3] == k.shape[-3]:  # The flag is faster than the mask.
        mask, is_causal = None, True"""
_BROADCAST = """
    if mask is not None:
        mask = jnp.broadcast_to(mask > 0, (*mask.shape[:-2], q.shape[-3], k.shape[-3]))
    options = dict(is_causal=is_causal, implementation="cudnn")"""
_CALL = """
    return jax.nn.dot_product_attention(q, k, v, mask=mask, **options)"""
_PADDED_CALL = """
    # cuDNN trains only on even lengths.
    padded = [jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for x in (q, k, v)]
    if mask is not None:
        mask = jnp.pad(mask, [(0, 0)] * (mask.ndim - 2) + [(0, x.shape[1] % 2) for x in (q, k)])
    options["key_value_seq_lengths"] = jnp.full(len(k), k.shape[1], jnp.int32)
    return jax.nn.dot_product_attention(*padded, mask=mask, **options)[:, : q.shape[1]]"""
_LEAST_WIDTH = 64  # Of a block's input. A narrower one may hold times or positions.
_SETTING = re.compile(r"(?!None|.*float32)[\w.]+")
_ATTENTION = "dot_product_attention"
_OPERANDS = ("query", "key", "value", "bias", "mask")  # That it takes by position.


@around_user_code
def _setting(module: Any, values: Mapping[str, Any]) -> Iterator[None]:
    attributes = vars(module)
    before = {name: attributes[name] for name in values}
    try:
        attributes.update(values)
        yield
    finally:
        attributes.update(before)


def _classes(module: Any) -> list[type]:
    """Without those that Linen's transforms derive."""
    return [x for x in type(module).__mro__ if x.__module__ != "flax.linen.transforms"]


def _is_float32(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value.dtype == jnp.float32


def _argument(site: Site, position: int, name: str) -> ast.expr | None:
    """The expression that a direct call passes for a parameter."""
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

    modules: Mapping[str, ModuleRecord]  # As they were traced without it.
    _layers: list[bool] = field(default_factory=list, init=False)  # In progress: each is changed?
    _settings: dict[str, None] = field(default_factory=dict, init=False)  # Such as "config.dtype".

    @classmethod
    def is_worth_trying(cls, plan: Planned) -> bool:
        needs_it = FusedAttention.is_worth_trying(plan) and _has_wide_attention(plan)
        return needs_it or super().is_worth_trying(plan)

    @classmethod
    def ways(cls, plan: Planned) -> Iterator[Self]:
        chip = selected_chip(plan.capture.everything)
        if chip and not 0 < chip.generation < 8:  # Such a GPU has no bfloat16.
            path = next((x.path for x in plan.found("wide-dtype")), None)
            yield cls(plan.record.modules, path=path)

    @classmethod
    def leads_to(cls, before: Planned, after: Planned) -> tuple[str, ...]:
        """The weights' casts take memory, which other changes may free."""
        making_room = ("shard-weights", "pin-activations", "remat")
        return "fused-attention", *(making_room if after.ms < before.ms else ())

    def summary(self) -> str:
        settings = " and ".join(f"`{x}`" for x in self._settings)
        instead = f". If only these layers use {settings}, you can change that instead" * bool(
            settings
        )
        same = "The weights, the optimizer and the loss stay as they are"
        return f"Compute in bfloat16. {same}{instead}"

    def hooks(self) -> list[Hook]:
        return list(wherever_imported(jax.nn, _ATTENTION, on_this_thread(self._attend)))

    def _attend(self, attend: Any, *args: Any, **kwargs: Any) -> Any:
        """A rotary embedding may have widened the queries and keys again."""
        site, narrow = self.sources.here(), dict(zip(_OPERANDS, args, strict=False)) | kwargs
        for position, name in enumerate(_OPERANDS[:3] if site.is_direct else ()):
            if _is_float32(narrow[name]):
                narrow[name] = narrow[name].astype(jnp.bfloat16)
                self._note_cast(site, f"the attention's {name}", _argument(site, position, name))
        positional = [narrow.pop(name) for name in _OPERANDS[: len(args)]]
        return attend(*positional, **narrow)

    def _note_cast(self, site: Site, what: str, node: ast.expr | None) -> None:
        patch = functools.partial(wrapped, template=f"{{}}.astype({_BF16})", depth=-1)
        self.note(site, f"cast {what} to `{_BF16}`", [node], patch, code=_BF16)

    def on_call(self, called: Invocation, proceed: Proceed, args: Any, kwargs: Any) -> Any:
        module, site = called.call.module, self.sources.here()
        is_outermost = not thread_state.calls
        if not called.framework.layers_have_dtypes:
            context = nullcontext() if not is_outermost else self._whole_model(called, site)
            args = (*defined(_NARROW)(args[:1]), *args[1:]) if is_outermost else args
        elif self._takes_dtype(module):
            context = self._layer(called, site, kwargs)
        else:
            context, args = nullcontext(), self._with_narrow_input(called, site, args)
        with context:
            result = proceed(args, kwargs)
        return self._widened(called, site, result) if is_outermost else result

    def _takes_dtype(self, module: Any) -> bool:
        """A user's layer with no `param_dtype` may make its weights in its `dtype`."""
        cls = _classes(module)[0]
        if "dtype" not in vars(module):
            return False
        if cls.__module__.startswith("flax."):
            return True
        return {"dtype", "param_dtype"} <= inspect.signature(cls).parameters.keys()

    @around_user_code
    def _layer(self, called: Invocation, site: Site, kwargs: Any) -> Iterator[None]:
        module, cls = called.call.module, _classes(called.call.module)[0]
        is_wide = module.dtype is None or module.dtype == jnp.float32
        if self._layers and not site.is_direct:  # It is a part of a library's layer.
            is_changed = self._layers[-1]
        else:
            makers = site.makers((cls.__name__,)) or _only_partial(site, cls.__name__)
            # A cache has the dtype that the layer had when it was made.
            has_cache = kwargs.get("decode", getattr(module, "decode", False))
            is_changed = is_wide and not has_cache and not _is_on_purpose(site, makers, cls)
            if is_wide:
                words = f"give the `{cls.__name__}` `dtype={_BF16}`" * is_changed
                patch = functools.partial(with_keywords, dtype=_BF16)
                self.note(site, words, makers, patch, code=_BF16, path=called.path)
                given = filter(_SETTING.fullmatch, map(_dtype_in, makers if is_changed else ()))
                self._settings |= dict.fromkeys(given)
        self._layers.append(is_changed)
        try:
            with _setting(module, {"dtype": jnp.bfloat16} if is_changed and is_wide else {}):
                yield
        finally:
            self._layers.pop()

    def _with_narrow_input(self, called: Invocation, site: Site, args: Any) -> Any:
        """A weight that is added to the first block's input would widen all the residuals."""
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

    def _whole_model(self, called: Invocation, site: Site) -> AbstractContextManager[None]:
        """Equinox's layers compute in the dtype of their weights and their input."""
        module = called.call.module
        home, method = self.sources.of_function(called.function)
        if method and not is_library(home.file.path) and len(method.args.args) > 1:
            names = ", ".join(x.arg for x in method.args.args[:2])
            words = f"begin `{method.name}` with `{names} = to_bfloat16(({names}))`"
            self.note(home._replace(line=method.lineno), words, [], definitions=[_NARROW])
        else:
            words = "put `to_bfloat16(...)` around the model and around its input"
            self.note(site, words, [], definitions=[_NARROW])
        return _setting(module, vars(defined(_NARROW)(module)))

    def _widened(self, called: Invocation, site: Site, result: Any) -> Any:
        """What the loss is given stays in float32."""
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


def _is_on_purpose(site: Site, makers: Sequence[ast.expr], cls: type) -> bool:
    """Whether the layer is given float32 by name, where others of its class are not."""

    def names_float32(each: Sequence[ast.expr]) -> bool:
        return bool(each) and all("float32" in _dtype_in(maker) for maker in each)

    return names_float32(makers) and not names_float32(site.file.calls_of((cls.__name__,)))


def _dtype_in(maker: ast.expr) -> str:
    given = (x.value for x in getattr(maker, "keywords", ()) if x.arg == "dtype")
    return next(map(ast.unparse, given), "")


def _only_partial(site: Site, class_name: str) -> list[ast.expr]:
    """For `self.conv(64)(x)`, where a Linen module has been handed a `partial` by position."""
    found: list[ast.expr] = [
        x for x in site.file.calls_of((class_name,)) if name_of(x.func) == "partial"
    ]
    is_made_here = site.node is not None and isinstance(site.node.func, ast.Call)
    return found if is_made_here and len(found) == 1 else []


def _stored_attention(plan: Planned) -> list[Layer]:
    chip, layers = selected_chip(plan.capture.everything), unfused_attention.layers.of(plan.program)
    return [x for x in layers or () if chip and x.fits_cudnn(chip)]


def _has_wide_attention(plan: Planned) -> bool:
    return any(layer.is_float32 for layer in _stored_attention(plan))


@dataclass(eq=False)
class FusedAttention(Change):
    code = "fused-attention"
    exact = False
    answers = ("unfused-attention",)
    needs = ("bfloat16", "pin-activations")
    if_unused = (
        "The step has no attention that stores its scores in one of Flax's layers, with the "
        "default `attention_fn`, or in a call of `jax.nn.dot_product_attention`."
    )

    steps: Mapping[str | None, ScoreSteps]  # What is done to the scores, by the user's line.
    trains: bool
    _drops_mask: bool = field(default=False, init=False)

    @classmethod
    def ways(cls, plan: Planned) -> Iterator[Self]:
        layers = _stored_attention(plan)
        by_line = grouped(layers, lambda layer: layer.source)
        steps = {each[0].source: ScoreSteps.of_all([x.steps for x in each]) for each in by_line}
        if layers:
            path = next((x.path for x in plan.found(*cls.answers)), layers[0].path)
            yield cls(steps, plan.capture.everything.has_phase("backward"), path=path)

    def summary(self) -> str:
        caveat = (
            ". A square mask is taken to be causal, as in this step. If another caller adds "
            "padding to it, give that one Flax's default"
        )
        return f"Use cuDNN's attention, which runs only on an NVIDIA GPU{caveat * self._drops_mask}"

    def hooks(self) -> list[Hook]:
        homes = filter(None, (jax.nn, imported("flax.nnx"), imported("flax.linen")))
        ours = on_this_thread(self._attend)
        return [x for home in homes for x in wherever_imported(home, _ATTENTION, ours)]

    def _function_for(self, steps: ScoreSteps, query: Any, key: Any, mask: Any) -> tuple[str, str]:
        """The name and the source of one that can stand for Flax's, in other calls too."""
        if query.dtype.itemsize > 2:
            raise NnxprofError(f"cuDNN's attention takes no {query.dtype}, so it needs bfloat16.")
        is_odd = self.trains and any(x.shape[-3] % 2 for x in (query, key))
        is_causal = steps.is_causal and mask is not None
        name = f"{'padded_' * is_odd}{'causal' if is_causal else 'fused'}_attention"
        parts = [_CAUSAL * is_causal, _BROADCAST, _PADDED_CALL if is_odd else _CALL]
        return name, f"def {name}(q, k, v, mask=None, is_causal=False, **_):{''.join(parts)}"

    def on_call(self, called: Invocation, proceed: Proceed, args: Any, kwargs: Any) -> Any:
        module = called.call.module
        default = inspect.unwrap(vars(module).get("attention_fn", len))
        if called.invoke is None or not str(default.__module__).startswith("flax."):
            return proceed(args, kwargs)
        site, steps = self.sources.here(), self.steps.get(self.sources.line_of_ops())
        name = _classes(module)[0].__name__
        if steps is None or default.__name__ != _ATTENTION or kwargs.get("sow_weights"):
            self.note(site, "", site.makers((name,)), path=called.path)
            return proceed(args, kwargs)

        def attend(query: Any, key: Any, value: Any, mask: Any = None, **options: Any) -> Any:
            if module.dropout_rate:
                raise NnxprofError("cuDNN's attention has no dropout on the scores, and this has.")
            function, source = self._function_for(steps, query, key, mask)
            self._drops_mask |= _CAUSAL in source
            words = f"give the `{name}` `attention_fn={function}`"
            patch = functools.partial(with_keywords, attention_fn=function)
            makers = site.makers((name,))
            self.note(site, words, makers, patch, definitions=[source], path=called.path)
            return defined(source)(query, key, value, mask=mask, **options)

        with _setting(module, {"attention_fn": attend}):
            return proceed(args, kwargs)

    def _attend(self, attend: Any, *args: Any, **kwargs: Any) -> Any:
        """For the user's own calls of JAX's function, or of Flax's."""
        site, steps = self.sources.here(), self.steps.get(self.sources.line_of_ops())
        if not site.is_direct or steps is None or kwargs.get("implementation") == "cudnn":
            return attend(*args, **kwargs)
        given = dict(zip(_OPERANDS, args, strict=False)) | kwargs
        mask, is_jaxs = given.get("mask"), not attend.__module__.startswith("flax.")
        name, source = self._function_for(steps, given["query"], given["key"], mask)
        by_position = len(site.node.args if site.node else args)
        is_plain = by_position == 3 and all(x in ("mask", "is_causal") for x in kwargs)
        if is_plain and (not is_jaxs or mask is not None or name.startswith("padded")):
            self._drops_mask |= _CAUSAL in source
            callee = [site.node.func if site.node else None]
            words = f"call `{name}` in place of `{_ATTENTION}`"
            self.note(site, words, callee, lambda x: Patch(x, lambda _: name), definitions=[source])
            return defined(source)(*args, **kwargs)
        if not is_jaxs:
            return attend(*args, **kwargs)
        words = f'give `{_ATTENTION}` `implementation="cudnn"`'
        patch = functools.partial(with_keywords, implementation='"cudnn"')
        self.note(site, words, [site.node], patch)
        return attend(*args, **kwargs | {"implementation": "cudnn"})
