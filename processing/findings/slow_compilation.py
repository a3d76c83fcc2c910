"""Finds the function that took longest to compile, and what made it so."""

from collections.abc import Iterator

import numpy as np

from nnxprof.processing.base.tables import Floats, total
from nnxprof.processing.findings.model import SlowCompilation
from nnxprof.processing.format.record import CompilationRecord
from nnxprof.processing.profile.compilations import compilation_records
from nnxprof.processing.profile.layout import folds
from nnxprof.processing.profile.model import Profile
from nnxprof.processing.profile.modules import module_stats
from nnxprof.processing.profile.programs import function_key
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.tree import with_descendants

_SLOW_MS = 10_000
_CURABLE_MS = 1_000  # With a plain cause, less is worth a word.
_LARGE_CONSTANTS = 32 << 20
_LEAST_LAYERS = 8
_MOST = 0.5
_NAMED_MODULES = 3


def slow_compilations(selected: Selected) -> Iterator[SlowCompilation]:
    """It happens once, so no time of a step is at stake."""
    candidates = [
        x
        for x in compilation_records(selected)
        if x.total_ms >= _CURABLE_MS or x.constant_bytes >= _LARGE_CONSTANTS
    ]
    if candidates:
        found = _examine(selected, max(candidates, key=lambda x: x.total_ms))
        has_cause = found.has_large_constants or found.slow_to_trace or found.unrolled
        if has_cause or found.compilation.total_ms >= _SLOW_MS:
            yield found


def _examine(selected: Selected, compilation: CompilationRecord) -> SlowCompilation:
    profile = selected.profile
    own = _shares_of_ops(profile, compilation.function)
    paths = [module.path for module in profile.modules]
    below = dict(zip(paths, with_descendants(profile.modules, own).tolist(), strict=True))
    whole = dict(zip(paths, own.tolist(), strict=True))
    unrolled = None
    for fold in folds(module_stats(selected)):
        members = [row.path for row in fold.members]
        whole[fold.pattern] = sum(whole.pop(path) for path in members)
        is_most = sum(below[path] for path in members) >= _MOST
        if not unrolled and is_most and len(members) >= _LEAST_LAYERS:
            unrolled = fold.pattern, len(members)
    most_ops = sorted(whole.items(), key=lambda item: -item[1])[:_NAMED_MODULES]
    is_traced_slowly = sum(compilation.tracing_ms.values()) >= _MOST * compilation.total_ms
    return SlowCompilation(
        0.0,
        compilation,
        has_large_constants=compilation.constant_bytes >= _LARGE_CONSTANTS,
        slow_to_trace=tuple(compilation.tracing_ms.items()) if is_traced_slowly else (),
        unrolled=unrolled,
        most_ops=tuple(item for item in most_ops if item[1]),
        uses_cache=profile.persistent_cache,
    )


def _shares_of_ops(profile: Profile, function: str) -> Floats:
    """Each module's own part of the ops in the function's programs."""
    key = function_key(function)
    is_its = np.array([*(function_key(x.function) == key for x in profile.programs), False])
    shares = profile.shares
    shares = shares.take(is_its[np.array([op.program for op in profile.ops], int)[shares.op]])
    counts = total(shares.module, shares.fraction, len(profile.modules))
    return counts / (counts.sum() or 1)
