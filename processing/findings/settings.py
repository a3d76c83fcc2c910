"""Finds what one argument would cure: state that is not donated, and a layer in a wider dtype."""

from collections import defaultdict
from collections.abc import Iterator

from nnxprof.processing.base.paths import PHASES, SPECIAL_ROWS
from nnxprof.processing.base.tables import total
from nnxprof.processing.findings.model import NoDonation, UnusableDonation, WideDtype
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.ops import ops_by_row
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.program.model import bits

_LEAST_BYTES = 32 << 20
_LEAST_MEMORY = 0.1
_LEAST_TIME = 0.05
_LEAST_UNUSABLE_BYTES, _LEAST_UNUSABLE = 1 << 20, 0.02
_COPIES = ("state-copy", "returned-weight")
_NARROW = 0.5  # Of the FLOPs, in matmuls of 16 bits or fewer.
_LEAST_FLOPS = 0.02  # A router or a small head is often wide on purpose.


def undonated_state(selected: Selected) -> Iterator[NoDonation | UnusableDonation]:
    """Memory is at stake, and the time of the copies that the program makes of its arguments."""
    if (number := main_program(selected)) == NO_PROGRAM:
        return
    profile, program = selected.profile, selected.profile.programs[number]
    held, unusable = sum((program.peak_bytes or {}).values()), program.unusable_donations
    copies: dict[str, float] = defaultdict(float)
    for row, op in ops_by_row(selected).items():
        if op.program == number and (waste := profile.ops[row].waste) and waste.cause in _COPIES:
            copies[waste.cause] += selected.per_step(op.ms)
    ms = sum(copies.values())
    lost = sum(array.bytes for array in unusable)
    if lost and lost >= max(_LEAST_UNUSABLE_BYTES, _LEAST_UNUSABLE * held):
        largest = max(unusable, key=lambda array: array.bytes)
        yield UnusableDonation(0.0, program.function, largest, len(unusable) - 1, lost)
    twice = (program.undonated_bytes or 0) - lost
    is_slow = ms > _LEAST_TIME * selected.per_step(summary(selected).busy_ms)
    if twice >= max(_LEAST_BYTES, _LEAST_MEMORY * held) or (
        is_slow and twice >= _LEAST_UNUSABLE_BYTES
    ):
        is_unchanged = copies["returned-weight"] > ms / 2 and not _trains(selected)
        yield NoDonation(ms, program.function, twice, twice / held, is_unchanged)


def _trains(selected: Selected) -> bool:
    return bool((selected.times.phase == PHASES.index("backward")).any())


def wide_dtypes(selected: Selected) -> Iterator[WideDtype]:
    """The layer with most FLOPs. Half of its time is at stake."""
    if (number := main_program(selected)) == NO_PROGRAM:
        return
    profile = selected.profile
    program = profile.programs[number]
    flops = {
        path: (program.model_flops or {}).get(path, {}).get("forward", 0)
        for path in program.dtypes
        if path not in SPECIAL_ROWS
    }
    narrow: dict[str, float] = defaultdict(float)
    for path, count in flops.items():
        if bits(program.dtypes[path]) <= 16:
            narrow[program.dtypes[path]] += count
    every = sum(flops.values())
    wide = [x for x in flops if bits(program.dtypes[x]) > 16 and flops[x] > _LEAST_FLOPS * every]
    if wide and sum(narrow.values()) > _NARROW * every:
        path, times = max(wide, key=flops.__getitem__), selected.times
        rows = [module.path == path for module in profile.modules]
        ms = float(total(times.module, times.ms, len(rows))[rows].sum())
        usual = max(narrow, key=narrow.__getitem__)
        yield WideDtype(selected.per_step(ms) / 2, path, program.dtypes[path], usual, len(wide) - 1)
