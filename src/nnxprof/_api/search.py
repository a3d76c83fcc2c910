"""`nnxprof.search`: plans every combination of the user's settings, and ranks them."""

import os
import uuid
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from nnxprof._api.planning import opened_plan
from nnxprof._api.profile import Profile
from nnxprof.capture import say
from nnxprof.capture.planning.plan import forget_programs, within_search
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.text import printable
from nnxprof.report.exports.search import (
    Outcome,
    folder_names,
    label,
    ranked,
    search_html,
    search_lines,
)
from nnxprof.report.terminal.lines import plain

Settings = dict[str, Any]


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
        order = ranked([each._outcome() for each in _candidates])
        #: Best first. Those that fit come before the others, and those with an error come last.
        self.candidates = [_candidates[number] for number in order]
        self._outcomes = [each._outcome() for each in self.candidates]
        self._as_tried, self._unfinished = _candidates, _unfinished

    @property
    def best(self) -> Candidate | None:
        """The fastest that fits, if any does."""
        return next((x for x in self.candidates if x.plan and x.plan.fits), None)

    def save(self, log_dir: str | os.PathLike[str]) -> str:
        """Saves each plan as a run of its own, named by its settings, and returns the logdir."""
        logdir = os.fspath(log_dir)
        names = folder_names([each.settings for each in self._as_tried])
        for each, name in zip(self._as_tried, names, strict=True):
            if each.plan:
                each.plan.save(f"{logdir.rstrip('/')}/{name}")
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
    """The plan's file, or the error. Either can come back from another machine."""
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
    return Candidate(settings, opened_plan(result), None)
