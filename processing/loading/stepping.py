"""What counts as a step where the user marked none, and whether the steps were jitted."""

from collections.abc import Iterable

import numpy as np

from nnxprof.processing.format.record import CompilationRecord
from nnxprof.processing.loading.compilations import are_jaxs
from nnxprof.processing.paths import SPECIAL_ROWS
from nnxprof.processing.profile.model import NO_PROGRAM, NO_STEP
from nnxprof.processing.profile.programs import heaviest
from nnxprof.processing.tables import Floats, Ints, distinct
from nnxprof.processing.trace.read import HostTrace
from nnxprof.processing.trace.steps import Launches, steps_by_runs


def unmarked_steps(
    trace: HostTrace, busy: Floats, compilations: Iterable[CompilationRecord]
) -> tuple[Ints, bool]:
    """Each run's step, and whether there is no loop at all. Building a model makes no steps."""
    runs, launches = trace.activity.runs, trace.launches
    is_jaxs = np.array([*are_jaxs(trace.programs.names, compilations), False])
    may_be_step = ~is_jaxs[runs.program] | (launches.eager >= 0)
    main = heaviest(runs.program, busy)
    if main != NO_PROGRAM and not may_be_step[runs.program == main].any():
        busy = np.where(is_jaxs[runs.program], 0, busy)
        own = [x for x in distinct(runs.program[runs.program >= 0]).tolist() if not is_jaxs[x]]
        if not any(_has_modules(trace, number) for number in own):
            return np.zeros(len(runs), np.int64), True
    return steps_by_runs(launches, runs.program, runs.call, busy), False


def _has_modules(trace: HostTrace, program: int) -> bool:
    if trace.record:  # Call stacks would give rows to a constructor's ops too.
        opened = trace.programs.open(program)
        return bool(opened and opened.record)
    return not trace.paths_by_program[program].issubset(SPECIAL_ROWS)


def is_mostly_eager(launches: Launches, step: Ints) -> bool:
    steps, eager = (np.unique(x[x != NO_STEP]) for x in (step, step[launches.eager >= 0]))
    return bool((launches.eager >= 0).any()) and 2 * len(eager) >= len(steps)
