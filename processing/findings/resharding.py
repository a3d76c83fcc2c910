"""`resharding`: one layer has a collective that most of its equal siblings lack."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from nnxprof.processing.base.paths import is_within, lineage
from nnxprof.processing.base.units import duration, size
from nnxprof.processing.findings.check import Check, Finding, Unclaimed
from nnxprof.processing.findings.slow_sibling import families
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.sharding import Collective, by_axes, collectives, traffic
from nnxprof.processing.program.opcodes import REDUCTIONS

_LARGE_ARRAY = 1 << 16  # Bytes.


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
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
                paths = {row.path for row in odd}
                ops = [x for x in unclaimed.ops.values() if paths.intersection(x.paths)]
                ops = [x for x in ops if x.kind == "collective"]
                ms = unclaimed.claim_ms(ops, selected.per_step(traffic(odd).exposed_ms))
                yield _finding(max(forward, key=lambda row: row.bytes), layer, ms)


def _finding(worst: Collective, layer: str, ms: float) -> Finding:
    (axes,) = by_axes([worst])
    along = f" along {axes}" if axes else ""
    source = f" ({worst.source})" if worst.source else ""
    message = (
        f"{worst.path} needs a resharding that the siblings of {layer} do not: {worst.kind} of "
        f"{size(worst.bytes)}{along}{source}, for {duration(ms)} a step. Compare its weights' "
        "PartitionSpecs and its sharding constraints with theirs."
    )
    return Finding("resharding", message, ms, worst.path, worst.source)


CHECK = Check(("resharding",), _find)
