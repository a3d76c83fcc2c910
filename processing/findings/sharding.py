"""Finds the weight or the layer that is sharded unlike the others."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from nnxprof.processing.base.paths import is_within, lineage
from nnxprof.processing.findings.imbalance import families
from nnxprof.processing.findings.model import ReplicatedWeight, Resharding
from nnxprof.processing.profile.communication import Collective, by_axes, collectives, traffic
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.program.collectives import REDUCTIONS
from nnxprof.processing.program.model import Shape

_LARGE_WEIGHT = 1 << 20  # Bytes.
_LARGE_ARRAY = 1 << 16


def replicated_weights(selected: Selected) -> Iterator[ReplicatedWeight]:
    """The largest, if it is no smaller than the usual sharded weight."""
    if (number := main_program(selected)) == NO_PROGRAM:
        return
    program = selected.profile.programs[number]
    sizes = [
        (row, shape.bytes)
        for row in program.weights
        if row.shard_bytes is not None and (shape := Shape.parse(row.shape)) and len(shape.dims) > 1
    ]
    sharded = [size for row, size in sizes if row.shard_bytes != size]
    if not sharded:
        return
    least = max(statistics.median(sharded), _LARGE_WEIGHT)
    if large := [(row, size) for row, size in sizes if row.shard_bytes == size >= least]:
        row, size = max(large, key=lambda pair: pair[1])
        own = [each for each in collectives(selected) if each.path == row.path]
        ms, devices = selected.per_step(traffic(own).exposed_ms), math.prod(program.mesh.values())
        yield ReplicatedWeight(ms, row.path, row.name, size, devices, len(large) - 1)


def reshardings(selected: Selected) -> Iterator[Resharding]:
    """Those that one layer has, and most of its equal siblings lack."""
    moves: dict[str, list[Collective]] = defaultdict(list)
    for row in collectives(selected):
        if row.bytes >= _LARGE_ARRAY:
            for path in lineage(row.path):
                moves[path].append(row)
    profile, named = selected.profile, list[str]()
    for family in families(profile.modules) if moves else ():
        layers = [profile.modules[row].path for row in family.tolist()]
        forms = {
            layer: [(x.path.removeprefix(layer), x.kind, x.bytes, x.phase) for x in moves[layer]]
            for layer in layers
        }
        having = Counter(form for each in forms.values() for form in set(each))
        for layer in layers:
            pairs = zip(moves[layer], forms[layer], strict=True)
            odd = [row for row, form in pairs if having[form] < len(layers) / 2]
            forward = [x for x in odd if x.phase == "forward" and x.kind not in REDUCTIONS]
            if forward and not any(is_within(layer, outer) for outer in named):
                named.append(layer)
                worst, ms = max(forward, key=lambda row: row.bytes), traffic(odd).exposed_ms
                (axes,) = by_axes([worst])
                details = (worst.kind, axes, worst.bytes, worst.source)
                yield Resharding(selected.per_step(ms), worst.path, layer, *details)
