"""`replicated-weights`: a large weight is whole on every device, while the others are sharded."""

import math
from collections.abc import Iterator

from nnxprof.processing.base.tables import median
from nnxprof.processing.base.units import size
from nnxprof.processing.findings.check import Check, Finding, Unclaimed
from nnxprof.processing.findings.communication import claim_exposed
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import collectives
from nnxprof.processing.program.model import Shape

_LARGE_WEIGHT = 1 << 20  # Bytes.


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """The largest, if it is no smaller than the usual sharded weight."""
    if (number := main_program(selected)) == NO_PROGRAM:
        return
    program = selected.profile.programs[number]
    sizes = [
        (row, shape.bytes)
        for row in program.weights
        if row.shard_bytes is not None and (shape := Shape.parse(row.shape)) and len(shape.dims) > 1
    ]
    sharded = [whole for row, whole in sizes if row.shard_bytes != whole]
    if not sharded:
        return
    least = max(median(sharded), _LARGE_WEIGHT)
    if large := [(row, whole) for row, whole in sizes if row.shard_bytes == whole >= least]:
        row, whole = max(large, key=lambda pair: pair[1])
        own = [each for each in collectives(selected) if each.path == row.path]
        ms, devices = claim_exposed(own, selected, unclaimed), math.prod(program.mesh.values())
        more = len(large) - 1
        others = f", and so {'is' if more == 1 else 'are'} {more:,} more" if more else ""
        message = (
            f"The {row.name} of {row.path} ({size(whole)}) is whole on each of {devices:,} "
            f"devices{others}, while the other large weights are sharded. Give it a PartitionSpec "
            "like theirs, and its gradient and optimizer state will shrink with it."
        )
        yield Finding("replicated-weights", message, ms, row.path)


CHECK = Check(("replicated-weights",), _find, is_about_time=False)
