"""`nnxprof.plan`, a profile of a run that has not happened, and the searches among plans."""

import numbers
import os
import uuid
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

from nnxprof._api.profile import Profile
from nnxprof.capture import say
from nnxprof.capture.changes.change import Change
from nnxprof.capture.changes.remat import Policy, Remat
from nnxprof.capture.inspection.targets import Method, as_target
from nnxprof.capture.internals import private_jax
from nnxprof.capture.planning.devices import target_devices
from nnxprof.capture.planning.plan import Request, forget_programs, read_plan, within_search
from nnxprof.capture.planning.tuning import Planner
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.text import printable
from nnxprof.processing.hardware.targets import find_target
from nnxprof.processing.planning.largest import greatest_fitting
from nnxprof.report.exports.search import (
    Outcome,
    folder_names,
    label,
    ranked,
    search_html,
    search_lines,
)
from nnxprof.report.terminal.lines import plain
from nnxprof.report.terminal.progress import elapsed_time

private_jax.hide_from_tracebacks(__file__)

Settings = dict[str, Any]


def plan(
    step: Any,
    /,
    *args: Any,
    on: str,
    add_remat: Literal["auto"] | Mapping[str, Policy] | None = None,
    tokens_per_step: int | None = None,
    examples_per_step: int | None = None,
    method: Method = None,
    variables: Any = None,
    **kwargs: Any,
) -> Profile:
    """Compiles a call for hardware that need not be here, and predicts its memory and time.

        plan = nnxprof.plan(train_step, model, optimizer, batch, on="8xH100")
        print(plan)
        plan.fits, plan.headroom_bytes, plan.wall_ms

    It takes what `inspect` takes, and runs nothing. Shardings over an `AbstractMesh`, or over any
    mesh of as many devices, move to the target.

    Args:
        on: Such as "1xA100", "64xH100" or "v6e-16". docs/planning.md lists them.
        add_remat: Plans the step as if these modules' calls were under `jax.checkpoint`, as in
            `{"LM/blocks.*": "dots"}`. "auto" finds the fastest choice that fits.
        tokens_per_step: The tokens in one step, over all devices. It gives `tokens_per_s`.
        examples_per_step: The examples in one step, over all devices. It gives `examples_per_s`.
    """
    counts = step_counts(tokens_per_step, examples_per_step)
    return plan_request(request_of(step, args, kwargs, method, variables, on, counts), add_remat)


def request_of(
    step: Any, args: Any, kwargs: Any, method: Method, variables: Any, on: str, counts: Any
) -> Request:
    return Request(
        lambda: as_target(step, args, kwargs, method, variables),
        (step, args, kwargs, variables),
        find_target(on),
        counts,
    )


def step_counts(tokens: object, examples: object) -> dict[str, int]:
    counts = {}
    for unit, count in {"tokens": tokens, "examples": examples}.items():
        if isinstance(count, numbers.Integral) and 0 < int(count) < 1 << 62:
            counts[unit] = int(count)
        elif count is not None:
            raise NnxprofError(
                f"{unit}_per_step={count!r} is not usable. Give a whole number from 1."
            )
    return counts


def plan_request(request: Request, add_remat: object) -> Profile:
    given = given_remat(add_remat)
    with elapsed_time(f"for {request.target.title}") as on_stage:
        planner = Planner(request, on_stage)
        planned = planner.plan(given)
        if add_remat == "auto":
            planned = planner.with_auto_remat(planned, is_given=True)
        return Profile(planned.capture)


def given_remat(add_remat: object) -> list[Change]:
    if not (add_remat is None or isinstance(add_remat, Mapping) or add_remat == "auto"):
        raise NnxprofError(
            f'add_remat={add_remat!r} is not usable. Give "auto", or policies by path, as in '
            '{"LM/blocks.*": "full"}.'
        )
    return [Remat(add_remat)] if add_remat and isinstance(add_remat, Mapping) else []


def largest(plan_of: Callable[[int], Profile], /, *, multiple_of: int = 1) -> int | None:
    """The greatest batch, length or depth `n` whose plan fits, or None if the least `n` does not.

        nnxprof.largest(lambda n: nnxprof.plan(step, model, batch_of(n), on="H100"), multiple_of=8)

    The returned `n` was planned and fits. The next multiple was planned and does not fit.
    """
    if not isinstance(multiple_of, numbers.Integral) or multiple_of < 1:
        raise NnxprofError(
            f"multiple_of={multiple_of!r} is not usable. Give a whole number from 1."
        )
    seen: list[int] = []

    def headroom(multiple: int) -> int:
        n = multiple * int(multiple_of)
        planned = plan_of(n) if callable(plan_of) else plan_of
        if (
            not callable(plan_of)
            or not isinstance(planned, Profile)
            or planned.headroom_bytes is None
        ):
            raise NnxprofError(
                "`largest` takes a function from a number to a plan, as in "
                '`lambda n: nnxprof.plan(step, model, batch_of(n), on="H100")`.'
            )
        seen.append(planned.headroom_bytes)
        if planned.fits and len(seen) > 3 and len(set(seen)) == 1:
            raise NnxprofError(
                f"The plans need the same memory for every n up to {n:,}. Make their shapes "
                "depend on n."
            )
        return planned.headroom_bytes if planned.fits else min(planned.headroom_bytes, -1)

    return greatest_fitting(headroom) * int(multiple_of) or None


def devices(on: str) -> list[Any]:
    """The devices of a target, for code that builds its own mesh. They cannot hold arrays.

    mesh = jax.make_mesh((2, 4), ("data", "tp"), devices=nnxprof.devices("8xH100"))
    """
    return target_devices(find_target(on))


@dataclass(frozen=True)
class Candidate:
    """One combination of settings. It has a plan, or else an error."""

    settings: Settings
    plan: Profile | None
    error: str | None

    def _outcome(self) -> Outcome:
        return Outcome(self.settings, self.plan._selected if self.plan else None, self.error)


class Search:
    """The result of `nnxprof.search`. It prints as a table."""

    def __init__(self, _candidates: Sequence[Candidate], _unfinished: int) -> None:
        self._order = ranked([each._outcome() for each in _candidates])
        #: Best first. Those that fit come before the others, and those with an error come last.
        self.candidates = [_candidates[number] for number in self._order]
        self._outcomes = [each._outcome() for each in self.candidates]
        self._as_tried, self._unfinished = _candidates, _unfinished

    @property
    def best(self) -> Candidate | None:
        """The candidate that fits and has the most throughput per device, or None."""
        return next((x for x in self.candidates if x.plan and x.plan.fits), None)

    def save(self, log_dir: str | os.PathLike[str]) -> str:
        """Saves each plan as a run that is named by its settings, and returns the logdir.

        The best is saved last, so the tab and `nnxprof report` open on it.
        """
        logdir = os.fspath(log_dir)
        names = folder_names([each.settings for each in self._as_tried])
        for number in reversed(self._order):
            if plan := self._as_tried[number].plan:
                plan.save(f"{logdir.rstrip('/')}/{names[number]}")
        return logdir

    def __repr__(self) -> str:
        return plain(search_lines(self._outcomes, self._unfinished))

    def _repr_html_(self) -> str:
        return search_html(self._outcomes, self._unfinished)


def search(
    candidate: Callable[..., Profile], /, *, executor: Executor | None = None, **settings: Any
) -> Search:
    """Calls `candidate` with each combination of the settings, and ranks the plans that it returns.

        found = nnxprof.search(candidate, batch=[16, 32, 64], tp=[1, 2, 4])
        found.best.settings, found.best.plan

    After Ctrl-C it returns what has been planned so far.

    Args:
        executor: Plans the candidates, as a pool of spawned processes or Dask's executor does.
        settings: For each of the function's keywords, a list of the values to try.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise NnxprofError(
            f"executor={executor!r} is not usable. Give a `concurrent.futures.Executor`, such as "
            "a pool of spawned processes or Dask's `client.get_executor()`, or leave it out."
        )
    combinations = _combinations(candidate, settings)
    found: dict[int, Candidate] = {}
    try:
        with closing(_results(candidate, combinations, executor)) as results:
            for number, result in results:
                found[number] = _opened(combinations[number], result)
                outcome = found[number]._outcome()
                progress = f"{len(found)} of {len(combinations)}"
                say(printable(f"{progress}: {label(outcome.settings)}: {outcome.brief()}"))
    except KeyboardInterrupt:
        say(f"stopped after {len(found)} of {len(combinations)} candidates")
    finally:
        forget_programs()
    return Search([found[number] for number in sorted(found)], len(combinations) - len(found))


def _combinations(candidate: object, settings: Mapping[str, Any]) -> list[Settings]:
    if not callable(candidate) or not settings:
        raise NnxprofError(
            "`search` takes a function from settings to a plan, and the values to try, as in "
            "`nnxprof.search(candidate, batch=[16, 32])`."
        )
    choices = []
    for name, values in settings.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
        choices.append(list(values) if is_list else [])
        if not choices[-1]:
            raise NnxprofError(
                f"{name}={values!r} is not usable. Give a list of at least one value to try."
            )
    return [dict(zip(settings, values, strict=True)) for values in product(*choices)]


def _results(
    candidate: Callable[..., Profile], combinations: Sequence[Settings], executor: Executor | None
) -> Generator[tuple[int, bytes | str], None, None]:
    name = uuid.uuid4().hex
    if executor is None:
        yield from enumerate(_planned(candidate, settings, name) for settings in combinations)
        return
    futures = {executor.submit(_planned, candidate, x, name): n for n, x in enumerate(combinations)}
    try:
        for future in as_completed(futures):
            error = future.exception()  # Its worker died, or it could not be pickled.
            if isinstance(error, KeyboardInterrupt):
                raise error
            yield futures[future], _described(error) if error else future.result()
    finally:
        for future in futures:
            future.cancel()


def _planned(candidate: Callable[..., Profile], settings: Settings, name: str) -> bytes | str:
    """The bytes of the plan's file, or the error's text. Either can be sent between machines."""
    try:
        with within_search(name):
            plan = candidate(**settings)
        if not isinstance(plan, Profile) or not plan.predicted:
            return f"It returned a {type(plan).__name__}. Return what `nnxprof.plan` gives."
        return Path(plan._data.hosts[0].file).read_bytes()
    except Exception as error:
        return _described(error)


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _opened(settings: Settings, result: bytes | str) -> Candidate:
    if isinstance(result, str):
        return Candidate(settings, None, result)
    return Candidate(settings, Profile(read_plan(result)), None)
