"""`donate` and `unroll`: other options for the step's `jit` and its scans."""

import ast
import functools
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax

from nnxprof.capture.changes.change import Change, Planned, on_this_thread
from nnxprof.capture.changes.source import Site, name_of, with_keywords
from nnxprof.capture.inspection.targets import CallTarget
from nnxprof.capture.internals import private_aot
from nnxprof.capture.internals.hooks import Hook, wherever_imported
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.findings.check import Finding
from nnxprof.processing.findings.donation import renewed
from nnxprof.processing.findings.launch_bound_loop import UNROLL
from nnxprof.processing.program.arguments import whole_argument

_LEAST_DONATED = 0.02  # A fraction of the memory that the step needs.
_WHOLE = 0.9  # This fraction of an argument counts as all, as counters may not look replaced.
_LEAST_BYTES = 1 << 10  # A smaller array is a key or a counter.
_JITS = ("jit", "filter_jit", "pjit")


@dataclass(eq=False)
class Donate(Change):
    code = "donate"
    answers = ("no-donation",)
    if_unused = "The step holds no state twice, as an argument and as a result."

    renewed: Mapping[str, tuple[int, int]]  # See `findings.donation.renewed`.
    _names: list[str] = field(default_factory=list, init=False)

    @classmethod
    def is_worth_trying(cls, plan: Planned) -> bool:
        twice = sum(part for part, _ in (renewed.of(plan.program) or {}).values())
        return twice > _LEAST_DONATED * plan.memory.needed_bytes or super().is_worth_trying(plan)

    @classmethod
    def ways(cls, plan: Planned) -> Iterator[Self]:
        found = renewed.of(plan.program) or {}
        if any(part for part, _ in found.values()):
            yield cls(found)

    @classmethod
    def leads_to(cls, before: Planned, after: Planned) -> tuple[str, ...]:
        """Large activations reuse the outputs' space, so donation pays only once they shrink."""
        making_room = ("bfloat16", "fused-attention", "shard-weights", "pin-activations", "remat")
        return making_room if after.lacks_memory else ()

    def summary(self) -> str:
        names = ", ".join(f"`{name}`" for name in self._names) or "all the arguments"
        names = " and ".join(names.rsplit(", ", 1))
        return f"Donate {names}, whose arrays the step then deletes. Nothing else may hold them"

    def on_step(self, step: CallTarget) -> CallTarget:
        function, positional = step.function, step.inputs.positional
        for name, other in step.inputs.shared.items():
            if any(self.renewed.get(x, (0, 0))[0] for x in (name, other)):
                self.note_mapping(step, name, "jnp.copy")
        if step.is_filter_jit:
            return self._of_equinox(step)
        if hasattr(function, "lower") and not private_aot.is_jit(function):
            raise NnxprofError(
                "Only a jit's donation can be tried. Give the `pmap` `donate_argnums` for the "
                "state that it replaces, and plan it again."
            )
        # `nnx.jit` puts back whatever it is donated, even if the step has not changed it.
        returns_modules = hasattr(function, "jitted_fn") or not hasattr(function, "lower")
        for name, is_nnx in positional.items():
            part, whole = self.renewed.get(name, (0, 0))
            if part > max(_LEAST_BYTES, 0 if is_nnx and returns_modules else _WHOLE * whole):
                self._names.append(name)
        if not self._names or getattr(function, "partial_args", None):
            raise _nothing_to_donate(step)
        numbers = [n for n, name in enumerate(positional) if name in self._names]
        if not hasattr(function, "lower"):
            jit = "nnx.jit" if any(positional.values()) else "jax.jit"
            site, _ = self.sources.of_function(function)
            self.note(site, f"jit {step.name} with `{jit}(donate_argnums={tuple(numbers)})`", [])
            return replace(step, donated=tuple(self._names))
        numbers = sorted({*numbers, *private_aot.donated_by(function)})
        self._note(step, "donate_argnums", str(tuple(numbers)))
        return replace(step, function=private_aot.donating(function, numbers))

    def _of_equinox(self, step: CallTarget) -> CallTarget:
        """`filter_jit` donates all its arguments, so the step must return all their weights."""
        weights = {whole_argument(x.name) for x in step.inputs.arguments if x.role == "weight"}
        if any(part < _WHOLE * whole for x, (part, whole) in self.renewed.items() if x in weights):
            raise _nothing_to_donate(step)
        self._note(step, "donate", '"all"')
        return replace(step, donated=tuple(x for x, (part, _) in self.renewed.items() if part))

    def _note(self, step: CallTarget, keyword: str, value: str) -> None:
        site, definition = self.sources.of_function(step.function)
        jits = _jits_of(site, definition)
        if not jits and (elsewhere := _jits_of(caller := self.sources.caller(), definition)):
            site, jits = caller, elsewhere
        words = f"give the step's jit `{keyword}={value}`"
        known = jits if len(jits) == 1 else []
        self.note(site, words, known, lambda jit: with_keywords(jit, **{keyword: value}))


def _nothing_to_donate(step: CallTarget) -> NnxprofError:
    return NnxprofError(
        f"{step.name} replaces only a part of what it could donate. Pass the state that it "
        "replaces by position, as an argument of its own."
    )


def _jits_of(site: Site, function: ast.FunctionDef | None) -> list[ast.expr]:
    """The function's `jit` decorator, or else the `jit` calls that name it or hold its lambda."""

    def is_it(node: ast.AST) -> bool:
        if function:
            return name_of(node) == function.name
        return isinstance(node, ast.Lambda) and node.lineno == site.line

    for decorator in function.decorator_list if function else ():
        if decorator in site.file.decorators and (found := site.file.makers(decorator, _JITS)):
            return found
    return [x for x in site.file.calls_of(_JITS) if x.args and any(map(is_it, ast.walk(x.args[0])))]


@dataclass(eq=False)
class Unroll(Change):
    code = "unroll"
    answers = ("launch-bound-loop", "cache-copies")
    if_unused = "The step has no `scan` or `fori_loop` of a known length to unroll."

    times: Mapping[str, int]  # By the loop's line.

    @classmethod
    def findings(cls, plan: Planned) -> list[Finding]:
        known = {x.source for x in plan.program.loops if x.source and x.trips}
        return [x for x in super().findings(plan) if x.source in known and "`unroll=" in x.message]

    @classmethod
    def ways(cls, plan: Planned) -> Iterator[Self]:
        """A scan over layers stops copying its stacked cache only if it is fully unrolled."""
        loops, codes = plan.program.loops, {x.source: x.code for x in cls.findings(plan)}
        times = {
            x.source: x.trips if codes.get(x.source) == "cache-copies" else min(x.trips, UNROLL)
            for x in loops
            if x.source and x.trips and (x.source in codes or not codes)
        }
        if times:
            yield cls(times, path=next(x.path for x in loops if x.source in times))

    def summary(self) -> str:
        return f"Unroll the loop{'s' * (len(self.times) > 1)}, which compiles for longer"

    def hooks(self) -> list[Hook]:
        ours = on_this_thread(self._loop)
        return [x for name in ("scan", "fori_loop") for x in wherever_imported(jax.lax, name, ours)]

    def _loop(self, loop: Any, *args: Any, **kwargs: Any) -> Any:
        if (line := self.sources.line_of_ops()) not in self.times:
            return loop(*args, **kwargs)
        site, times = self.sources.here(), str(self.times[line])
        words = f"give the `scan`, `fori_loop` or `RNN` `unroll={times}`"
        makers = site.makers(("scan", "fori_loop", "RNN"))
        self.note(site, words, makers, functools.partial(with_keywords, unroll=times))
        given = inspect.signature(loop).bind(*args, **kwargs)
        given.arguments["unroll"] = self.times[line]
        return loop(*given.args, **given.kwargs)
