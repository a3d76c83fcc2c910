"""`fused-attention`: cuDNN's kernel takes the place of attention that stores its scores."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import jax

from nnxprof.capture.changes.change import (
    Change,
    Planned,
    classes_of,
    defined,
    on_this_thread,
    setting,
)
from nnxprof.capture.changes.source import Patch, with_keywords
from nnxprof.capture.internals.features import imported
from nnxprof.capture.internals.hooks import Hook, wherever_imported
from nnxprof.capture.naming.changing import Invocation, Proceed
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.findings import attention_advice, unfused_attention
from nnxprof.processing.findings.check import grouped
from nnxprof.processing.profile.work import selected_chip
from nnxprof.processing.program.score_steps import ScoreSteps

ATTENTION = "dot_product_attention"
OPERANDS = ("query", "key", "value", "bias", "mask")  # In the order of its parameters.
# The pieces of source from which `_function_for` builds an attention function.
_CAUSAL = """
    if mask is not None and q.shape[-3] == k.shape[-3]:  # The flag is faster than the mask.
        mask, is_causal = None, True"""
_BROADCAST = f"""
    if mask is not None:
        mask = {attention_advice.BROADCAST_MASK}
    options = dict(is_causal=is_causal, implementation="cudnn")"""
_CALL = """
    return jax.nn.dot_product_attention(q, k, v, mask=mask, **options)"""
_PADDED_CALL = f"""
    # cuDNN trains only on even lengths.
    padded = [{attention_advice.PADDED_OPERANDS}]
    if mask is not None:
        mask = jnp.pad(mask, {attention_advice.MASK_PADDING})
    options["key_value_seq_lengths"] = {attention_advice.TRUE_LENGTHS}
    return jax.nn.dot_product_attention(*padded, mask=mask, **options)[:, : q.shape[1]]"""


def _stored_attention(plan: Planned) -> list[attention_advice.Layer]:
    chip, layers = selected_chip(plan.capture.everything), unfused_attention.layers.of(plan.program)
    return [x for x in layers or () if chip and x.fits_cudnn(chip)]


def has_wide_attention(plan: Planned) -> bool:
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
        return [x for home in homes for x in wherever_imported(home, ATTENTION, ours)]

    def _function_for(self, steps: ScoreSteps, query: Any, key: Any, mask: Any) -> tuple[str, str]:
        """Return the name and source of a function that can replace Flax's, in any call."""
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
        name = classes_of(module)[0].__name__
        if steps is None or default.__name__ != ATTENTION or kwargs.get("sow_weights"):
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

        with setting(module, {"attention_fn": attend}):
            return proceed(args, kwargs)

    def _attend(self, attend: Any, *args: Any, **kwargs: Any) -> Any:
        """Intercept the user's own call of JAX's or Flax's `dot_product_attention`."""
        site, steps = self.sources.here(), self.steps.get(self.sources.line_of_ops())
        if not site.is_direct or steps is None or kwargs.get("implementation") == "cudnn":
            return attend(*args, **kwargs)
        given = dict(zip(OPERANDS, args, strict=False)) | kwargs
        mask, is_jaxs = given.get("mask"), not attend.__module__.startswith("flax.")
        name, source = self._function_for(steps, given["query"], given["key"], mask)
        by_position = len(site.node.args if site.node else args)
        is_plain = by_position == 3 and all(x in ("mask", "is_causal") for x in kwargs)
        if is_plain and (not is_jaxs or mask is not None or name.startswith("padded")):
            self._drops_mask |= _CAUSAL in source
            callee = [site.node.func if site.node else None]
            words = f"call `{name}` in place of `{ATTENTION}`"
            self.note(site, words, callee, lambda x: Patch(x, lambda _: name), definitions=[source])
            return defined(source)(*args, **kwargs)
        if not is_jaxs:
            return attend(*args, **kwargs)
        words = f'give `{ATTENTION}` `implementation="cudnn"`'
        patch = functools.partial(with_keywords, implementation='"cudnn"')
        self.note(site, words, [site.node], patch)
        return attend(*args, **kwargs | {"implementation": "cudnn"})
