"""The Modules view: the summary, the tree, and the groups that the tree can be arranged in."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import compress

import numpy as np

from nnxprof.processing.findings.outliers import LayerTimes, SlowLayer
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.paths import name_of, parent_of, parts_of
from nnxprof.processing.profile.floor import floor_ms
from nnxprof.processing.profile.model import Profile
from nnxprof.processing.profile.modules import Module, combined, is_estimate, module_stats
from nnxprof.processing.profile.selection import Selection
from nnxprof.processing.profile.summary import Summary, summary
from nnxprof.processing.profile.throughput import throughput
from nnxprof.report.dashboard.views.query import Json, Query, selection_of

_NUMBERED = re.compile(r"(.*?)[._]?\d+")
_FEWEST_FOLDED = 3


def modules(capture: Capture, query: Query) -> Json:
    selection = selection_of(capture, query)
    whole = summary(capture.profile, selection)
    stats = module_stats(capture.profile, selection)
    floor = floor_ms(capture.profile, selection, whole)
    capacity_ms = whole.wall_ms * whole.devices
    return {
        "per": "step" if whole.steps else "capture",
        "step_ms": whole.wall_ms / whole.steps if whole.steps else None,
        "floor_ms": floor and floor / max(whole.steps, 1),
        "busy_ms": whole.per_step(whole.busy_ms),
        "busy_fraction": whole.busy_ms / capacity_ms if capacity_ms else None,
        "coverage": whole.coverage,
        "compile_ms": whole.compile_ms,
        "compile_device_ms": whole.compile_device_ms,
        **throughput(capture.profile, selection, whole)._asdict(),
        "peak_flops_per_s": whole.peak_flops_per_s,
        "peak_bytes_per_s": whole.peak_bytes_per_s,
        "rows": [_module(row, whole) for row in stats],
        "folds": list(_folds(capture.profile, selection, stats, whole)),
        "classes": _classes(stats, whole),
    }


def _module(row: Module, whole: Summary) -> Json:
    return {
        "id": row.path,
        "name": name_of(row.path),
        "parent": parent_of(row.path) or None,
        "class": row.class_name,
        "total_ms": whole.per_step(row.total_ms),
        "self_ms": whole.per_step(row.self_ms),
        "estimated_ms": whole.per_step(row.estimated_ms),
        "floor_ms": row.floor_ms and whole.per_step(row.floor_ms),
        "is_estimate": is_estimate(row.estimated_ms, row.total_ms),
        "phases": {phase: whole.per_step(ms) for phase, ms in row.phases.items()},
        "calls": row.calls,
        "params": row.params,
        "flops": None if row.flops is None else whole.per_step(row.flops),
        "flops_incomplete": not row.flops_complete,
        "flops_estimated": is_estimate(row.estimated_flops, row.flops),
        "bytes_estimated": is_estimate(row.estimated_bytes, row.bytes_moved),
        "flops_per_s": row.flops_per_s,
        "model_flops": None if row.model_flops is None else whole.per_step(row.model_flops),
        "model_flops_per_s": row.model_flops_per_s,
        "model_utilization": row.model_utilization,
        "intensity": row.flops_per_byte,
        "utilization": row.utilization,
        "bytes_per_s": row.bytes_per_s,
        "bandwidth_utilization": row.bandwidth_utilization,
        "bound": row.bound,
        "peak_bytes": row.peak_bytes,
        "source": row.source,
        "inputs": row.inputs,
        "outputs": row.outputs,
        "repeats": row.repeats,
    }


def _group(name: str, members: Sequence[Module], whole: Summary) -> Json:
    slowest_first = [row.path for row in sorted(members, key=lambda row: -row.total_ms)]
    return _module(combined(members, whole), whole) | {"name": name, "members": slowest_first}


def _folds(
    profile: Profile, selection: Selection, stats: Sequence[Module], whole: Summary
) -> Iterator[Json]:
    """A row for each set of equal numbered layers, and one for each part that they share."""
    stems = _repeats(stats)
    patterns: dict[str, tuple[Hashable, ...]] = {"": ()}  # Paths, less the layers' numbers.
    alike = defaultdict(list)
    for row in stats:
        part = stems.get(row.path, (name_of(row.path), None))
        patterns[row.path] = (*patterns[parent_of(row.path)], part)
        alike[patterns[row.path]].append(row)
    if not stems:
        return
    times = LayerTimes(profile, selection, whole)
    numbers = {module.path: number for number, module in enumerate(profile.modules)}
    for members in (rows for rows in alike.values() if len(rows) > 1):
        first = members[0]
        name = stems.get(first.path, (name_of(first.path),))[0] or first.class_name or "layers"
        levels = zip(*(parts_of(row.path) for row in members), strict=True)
        differs = [len(set(names)) > 1 for names in levels]
        slow = times.slow_among(np.array([numbers[row.path] for row in members]))
        yield _group(name, members, whole) | {
            "id": f"/fold/{first.path}",
            "title": _pattern(first.path, differs),
            "outliers": _outliers(profile, slow, differs),
        }


def _repeats(stats: Sequence[Module]) -> dict[str, tuple[str, Hashable]]:
    """For each layer that has enough equal siblings: its name without the number, and its form."""
    parents = {parent_of(row.path) for row in stats}
    siblings = defaultdict(list)
    for row in stats:
        if numbered := _NUMBERED.fullmatch(name_of(row.path)):
            # Without a record, only its work tells Dense_0 from a Dense_1 of another size.
            work = row.flops if row.params is None and row.path not in parents else None
            form = (row.class_name, row.params, str(row.inputs), str(row.outputs), work)
            siblings[parent_of(row.path), numbered[1], form].append(row.path)
    return {
        path: (stem, form)
        for (_, stem, form), paths in siblings.items()
        if len(paths) >= _FEWEST_FOLDED
        for path in paths
    }


def _pattern(path: str, differs: Sequence[bool]) -> str:
    """Such as "GPT/blocks.*/mlp"."""
    parts = zip(parts_of(path), differs, strict=True)
    return "/".join(re.sub(r"\d+$", "*", part) if varies else part for part, varies in parts)


def _outliers(profile: Profile, slow: Iterable[SlowLayer], differs: Sequence[bool]) -> list[Json]:
    """Slowest first, each named by the parts of its path that tell it apart."""
    return [
        {
            "name": "/".join(compress(parts_of(profile.modules[layer.row].path), differs)),
            "ratio": layer.ms / layer.usual_ms,
        }
        for layer in sorted(slow, key=lambda layer: -layer.ms)
    ]


def _classes(stats: Sequence[Module], whole: Summary) -> list[Json]:
    by_class = defaultdict(list)
    for row in stats:
        if row.class_name:
            by_class[row.class_name].append(row)
    return [
        {**_group(name, members, whole), "id": f"/class/{name}", "parent": None}
        for name, members in by_class.items()
    ]
