"""`nnxprof.tune`, which tries changes with the compiler and lists those that worked."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nnxprof._api.planning import given_remat, request_of, step_counts
from nnxprof._api.profile import Profile
from nnxprof.capture import say
from nnxprof.capture.changes.remat import Policy
from nnxprof.capture.inspection.targets import Method
from nnxprof.capture.internals import private_jax
from nnxprof.capture.planning.plan import Request
from nnxprof.capture.planning.tuning import CODES, Attempt, Planner, Tuner
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.text import printable
from nnxprof.report.terminal.lines import Text, as_html, plain
from nnxprof.report.terminal.progress import elapsed_time
from nnxprof.report.terminal.tuning import Tried, edit_lines, tuning_lines
from nnxprof.report.wording.plans import summary_of

private_jax.hide_from_tracebacks(__file__)


@dataclass(frozen=True)
class Trial:
    """One change, tried on top of those before it. It has a plan, or else an error."""

    code: str
    path: str | None  # The module concerned, if there is one.
    kept: bool
    exact: bool  # Whether the results stay the same, but for the order of sums.
    edit: str  # What to write, and where. Empty if there is an error.
    plan: Profile | None = field(repr=False)
    error: str | None


class Tuning:
    """The result of `nnxprof.tune`. It prints as a list of what to change."""

    def __init__(self, _before: Profile, _tuner: Tuner, _is_whole: bool) -> None:
        #: The plan of the step as it is written.
        self.before = _before
        best = _tuner.best()
        #: The plan with every kept change.
        self.best = Profile(best.capture) if _tuner.kept else _before
        #: Every trial, in the order in which it was tried.
        self.trials = [self._trial(x, _tuner.kept) for x in _tuner.attempts]
        self._dropped = [_tried(x) for x in _tuner.attempts if x not in _tuner.kept]
        self._is_whole = _is_whole
        # Advice that a trial has disproved is not repeated.
        disproved = {x.kind for x in _tuner.attempts if x.plan} - {x.kind for x in _tuner.kept}
        tested = [finding for kind in disproved for finding in kind.findings(best)]
        self._estimates = [x for x in self.best.findings if x not in tested]

    def _trial(self, attempt: Attempt, kept: tuple[Attempt, ...]) -> Trial:
        kind, record, edit, plan = attempt.kind, attempt.record, "", None
        if attempt.plan and record:
            memory = attempt.plan.memory
            edit = plain([Text(f"{summary_of(record, memory)}."), *edit_lines(record, memory)])
            plan = self.best if attempt in kept[-1:] else Profile(attempt.plan.capture)
        is_kept = attempt in kept
        return Trial(kind.code, attempt.path, is_kept, kind.exact, edit, plan, attempt.error)

    def save(self, log_dir: str | os.PathLike[str]) -> str:
        """Saves the runs `before` and `best`, and returns the logdir. The tab opens on the best."""
        logdir = os.fspath(log_dir)
        self.before.save(f"{logdir.rstrip('/')}/before")
        self.best.save(f"{logdir.rstrip('/')}/best")
        return logdir

    def _lines(self) -> list[Text]:
        plans = self.before._selected, self.best._selected
        return tuning_lines(*plans, self._dropped, self._estimates, is_whole=self._is_whole)

    def __repr__(self) -> str:
        return plain(self._lines())

    def _repr_html_(self) -> str:
        return as_html(self._lines())


def tune(
    step: Any,
    /,
    *args: Any,
    on: str,
    only: Iterable[str] | None = None,
    add_remat: Literal["auto"] | Mapping[str, Policy] | None = None,
    tokens_per_step: int | None = None,
    examples_per_step: int | None = None,
    method: Method = None,
    variables: Any = None,
    **kwargs: Any,
) -> Tuning:
    """Plans a step, tries the changes that its findings call for, and lists those that pay.

        tuned = nnxprof.tune(train_step, model, optimizer, batch, on="8xH100")
        print(tuned)
        tuned.before.wall_ms, tuned.best.wall_ms

    It takes what `plan` takes. Nothing runs, and neither your objects nor your files change. After
    Ctrl-C it returns what it has found so far.

    Args:
        only: Tries these changes and no others, whatever the findings say. They are "donate",
            "bfloat16", "fused-attention", "shard-weights", "pin-activations", "unroll" and "remat".
    """
    counts = step_counts(tokens_per_step, examples_per_step)
    request = request_of(step, args, kwargs, method, variables, on, counts)
    return tune_request(request, add_remat, _codes(only))


def _codes(only: object) -> list[str] | None:
    if only is None:
        return None
    codes = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if not codes or not all(isinstance(code, str) and code in CODES for code in codes):
        raise NnxprofError(f"only={only!r} is not usable. Give a list of any of {list(CODES)}.")
    return list(map(str, codes))


def tune_request(request: Request, add_remat: object, only: Collection[str] | None) -> Tuning:
    def report(attempt: Attempt) -> None:
        say(printable(_tried(attempt).brief()))

    given = given_remat(add_remat)
    with elapsed_time(f"for {request.target.title}") as on_stage:
        planner = Planner(request, on_stage)
        first = planner.plan(given)
        tuner, is_whole = Tuner(planner, first, only, report), True
        try:
            tuner.run()
        except KeyboardInterrupt:
            is_whole = False
        return Tuning(Profile(first.capture), tuner, is_whole)


def _tried(attempt: Attempt) -> Tried:
    return Tried(attempt.kind.code, attempt.record, attempt.error)
