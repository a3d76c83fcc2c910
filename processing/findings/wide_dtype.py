"""`wide-dtype`: a layer multiplies in 32 bits or more, where most use 16 or fewer."""

from collections import defaultdict
from collections.abc import Iterator

from nnxprof.processing.base.paths import SPECIAL_ROWS
from nnxprof.processing.base.units import plural
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.program.model import bits

_NARROW = 0.5  # Of the FLOPs, in matmuls of 16 bits or fewer.
_LEAST_FLOPS = 0.02  # A router or a small head is often wide on purpose.


@Evidence
def _dtypes(ran: Ran) -> list[tuple[str, str]]:
    """Each module with matmuls, and their dtype as the code has it."""
    dtypes = ran.opened.record.dtypes if ran.opened.record else {}
    return [(path, dtype) for path, dtype in dtypes.items() if path not in SPECIAL_ROWS]


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """The layer with most FLOPs. Half of its time is at stake."""
    if (number := main_program(selected)) == NO_PROGRAM:
        return
    profile, times = selected.profile, selected.times
    program = profile.programs[number]
    dtypes = dict(_dtypes.of(program) or ())
    flops = {path: (program.model_flops or {}).get(path, {}).get("forward", 0) for path in dtypes}
    narrow: dict[str, float] = defaultdict(float)
    for path, count in flops.items():
        if bits(dtypes[path]) <= 16:
            narrow[dtypes[path]] += count
    every = sum(flops.values())
    wide = [x for x in flops if bits(dtypes[x]) > 16 and flops[x] > _LEAST_FLOPS * every]
    if wide and sum(narrow.values()) > _NARROW * every:
        path, usual = max(wide, key=flops.__getitem__), max(narrow, key=narrow.__getitem__)
        ms = float(times.ms[times.module == profile.subtrees[path].start].sum())
        others = f" (with {plural(len(wide) - 1, 'other layer')})" if wide[1:] else ""
        message = (
            f"{path}{others} multiplies in {dtypes[path]} where most layers use {usual}, at half "
            "their rate or less on a GPU. Give it their `dtype=`, and check that nothing before it "
            "casts its input up."
        )
        yield Finding("wide-dtype", message, selected.per_step(ms) / 2, path)


CHECK = Check(("wide-dtype",), _find)
