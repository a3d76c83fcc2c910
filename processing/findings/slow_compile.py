"""`slow-compile`: the function that took longest to compile, and what made it so."""

from collections.abc import Iterator

import numpy as np

from nnxprof.processing.base.tables import Floats, total
from nnxprof.processing.base.units import duration, size
from nnxprof.processing.findings.check import Check, Finding, Unclaimed
from nnxprof.processing.format.record import CompilationRecord
from nnxprof.processing.profile.layout import Fold, folds
from nnxprof.processing.profile.model import Profile
from nnxprof.processing.profile.modules import module_stats
from nnxprof.processing.profile.programs import compilation_records, function_key
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.tree import with_descendants

_SLOW_MS = 10_000
_CURABLE_MS = 1_000  # The threshold for a compilation whose cause is known.
_LARGE_CONSTANTS = 32 << 20
_LEAST_LAYERS = 8
_MOST = 0.5
_NAMED_MODULES = 3


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """A function compiles once, so no time of a step is at stake."""
    candidates = [
        x
        for x in compilation_records(selected)
        if x.total_ms >= _CURABLE_MS or x.constant_bytes >= _LARGE_CONSTANTS
    ]
    if not candidates:
        return
    x = max(candidates, key=lambda each: each.total_ms)
    unrolled, most_ops = _where_the_ops_are(selected, x.function)
    advice = list(_cures(x, unrolled))
    if not advice and x.total_ms < _SLOW_MS:
        return
    if not advice and most_ops:
        modules = ", ".join(f"{path} ({share:.0%})" for path, share in most_ops)
        advice.append(f"The modules with most ops are {modules}.")
    if not (selected.profile.persistent_cache or x.cached) and x.compile_ms > x.total_ms / 2:
        advice.append("With `JAX_COMPILATION_CACHE_DIR` set, later runs skip XLA's part.")
    last = "reading JAX's cache" if x.cached else "in XLA"
    times = (
        f"{x.function or 'A function'} took {duration(x.total_ms)} to compile: "
        f"{duration(x.trace_ms)} tracing, {duration(x.lower_ms)} lowering and "
        f"{duration(x.compile_ms)} {last}."
    )
    yield Finding("slow-compile", " ".join([times, *advice]), 0.0)


def _cures(x: CompilationRecord, unrolled: Fold | None) -> Iterator[str]:
    if x.constant_bytes >= _LARGE_CONSTANTS:
        yield (
            f"It closes over {size(x.constant_bytes)} of arrays (the largest is "
            f"{x.largest_constant}), which become constants of the program. Pass them as arguments."
        )
    if x.tracing_ms and sum(x.tracing_ms.values()) >= _MOST * x.total_ms:
        modules = ", ".join(f"{path} ({duration(ms)})" for path, ms in x.tracing_ms.items())
        yield f"Most of it is Python in {modules}. Move that out, or make a loop there a `scan`."
    if unrolled:
        layers = f"{len(unrolled.members):,} equal layers, {unrolled.pattern}"
        yield f"Most ops are in {layers}, which `nnx.scan` compiles once."


def _where_the_ops_are(
    selected: Selected, function: str
) -> tuple[Fold | None, list[tuple[str, float]]]:
    """Return any equal layers that hold most ops, and the largest modules with their shares."""
    profile = selected.profile
    own = _shares_of_ops(profile, function)
    paths = [module.path for module in profile.modules]
    below = dict(zip(paths, with_descendants(profile.modules, own).tolist(), strict=True))
    whole = dict(zip(paths, own.tolist(), strict=True))
    unrolled = None
    for fold in folds(module_stats(selected)):
        members = [row.path for row in fold.members]
        whole[fold.pattern] = sum(whole.pop(path) for path in members)
        is_most = sum(below[path] for path in members) >= _MOST
        if not unrolled and is_most and len(members) >= _LEAST_LAYERS:
            unrolled = fold
    most_ops = sorted(whole.items(), key=lambda item: -item[1])[:_NAMED_MODULES]
    return unrolled, [item for item in most_ops if item[1]]


def _shares_of_ops(profile: Profile, function: str) -> Floats:
    """Return each module's own fraction of the ops in the function's programs."""
    key = function_key(function)
    is_its = np.array([*(function_key(x.function) == key for x in profile.programs), False])
    shares = profile.shares
    shares = shares.take(is_its[np.array([op.program for op in profile.ops], int)[shares.op]])
    counts = total(shares.module, shares.fraction, len(profile.modules))
    return counts / (counts.sum() or 1)


CHECK = Check(("slow-compile",), _find, is_about_time=False)
