"""Tells a program's runs apart where its events carry no run id."""

from collections.abc import Sequence

import numpy as np

from nnxprof.processing.base.tables import Ints, group, split
from nnxprof.processing.trace.programs import Programs
from nnxprof.processing.trace.readers.activity import OpKey


def runs_by_repetition(
    programs: Programs,
    keys: Sequence[OpKey],
    op: Ints,
    device: Ints,
    start: Ints,
    kernel: Ints | None = None,
) -> Ints:
    """The number, from 0, of each event's run among those of its program on its device.

    An op outside all loops runs once a run, so a run begins where the first of them comes again.
    """
    program = np.array([key.program for key in keys], np.int64)[op]
    once = np.array([_runs_once(programs, key) for key in keys], bool)[op]
    sort = op if kernel is None else group(op, kernel)[1]
    run = np.zeros(len(op), np.int64)
    for rows in split(program, device):
        rows = rows[np.argsort(start[rows], kind="stable")]
        marks = rows[once[rows]]
        if not len(marks):
            continue
        counts = np.bincount(sort[marks])
        # The commonest count is the number of runs. Ops with another count are not used.
        count = int(np.bincount(counts[counts > 0]).argmax())
        marks = marks[counts[sort[marks]] == count]
        times = start[marks[np.argsort(sort[marks], kind="stable")]].reshape(-1, count)
        run[rows] = np.searchsorted(_beginnings(times, start[rows]), start[rows], side="right")
    return run


def _beginnings(times: Ints, all_starts: Ints) -> Ints:
    """When each run after the first begins, given each marking op's time in each run."""
    firsts = times.min(axis=0)
    # A loop that comes before the first marking op has as many events in each run as in the first.
    lead = np.searchsorted(all_starts, firsts[0])
    after_last = np.searchsorted(all_starts, times.max(axis=0)[:-1], side="right")
    rows = np.maximum(np.searchsorted(all_starts, firsts[1:]) - lead, after_last)
    beginnings: Ints = np.minimum(all_starts.take(rows, mode="clip"), firsts[1:])
    return beginnings


def _runs_once(programs: Programs, key: OpKey) -> bool:
    opened = programs.open(key.program)
    op = opened and opened.program.ops.get(key.name)
    return not opened or not op or opened.executions.get(op) == 1
