"""Which steps of a loop are recorded, and the marks between them."""

import numbers
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax

from nnxprof.capture import say
from nnxprof.capture.internals.hooks import contained
from nnxprof.capture.naming.registry import ModuleRegistry
from nnxprof.capture.naming.stack import is_staging
from nnxprof.capture.recording.folders import Folder
from nnxprof.capture.recording.session import Options, Session
from nnxprof.processing.base.errors import NnxprofError, Notice


def check_counts(skip: object, steps: object) -> None:
    for name, value, least in (("skip", skip, 0), ("steps", 1 if steps is None else steps, 1)):
        if not isinstance(value, numbers.Integral) or int(value) < least:
            raise NnxprofError(f"{name}={value!r} is not usable. Give a whole number from {least}.")


def _count(unit: str, value: object) -> int:
    """An array is refused, since reading it would make the host wait for the device."""
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise NnxprofError(
            f"{unit}= must be a whole number from 0, such as `batch.size`, and not a "
            f"{type(value).__name__} like this one."
        )
    return int(value)


class Schedule:
    """Starts recording after `skip` steps, and stops `steps` later or when it is closed."""

    def __init__(
        self,
        logdir: Folder,
        registry: ModuleRegistry,
        options: Options,
        skip: int,
        steps: int | None,
    ) -> None:
        self._new_session = partial(Session, logdir, registry, options)
        self._skip, self._steps = skip, steps
        self._done, self._process = 0, os.getpid()  # A forked child has a stale copy of the trace.
        self._session: Session | None = None
        self._mark: Any = None
        self._saved: Folder | None = None
        self._closed = False
        self._why_unsaved = (
            "The capture is not finished. Read `recording.profile` after the `with` block."
        )
        if not skip:
            self._session = self._new_session()
            self._open_mark()

    def step(self, counts: Mapping[str, object]) -> None:
        if is_staging():
            raise NnxprofError(
                "`recording.step()` was called inside a jitted function, where it would run only "
                "once. Call it from the Python loop."
            )
        counted = {unit: _count(unit, value) for unit, value in counts.items() if value is not None}
        if not self._closed and self._process == os.getpid():
            with contained():
                self._advance(counted)

    def _advance(self, counted: dict[str, int]) -> None:
        self._done += 1
        if self._session:
            self._session.counts.append(counted)
            # The mark becomes a step only now, so the code after the last `step()` is in none.
            self._mark.set_metadata(_r=1, step_num=self._done - 1)
            self._mark.__exit__(None, None, None)
            if self._done - self._skip == self._steps:
                self.close()
            else:
                self._open_mark()
        elif self._done == self._skip:
            self._start_late()

    def _start_late(self) -> None:
        try:
            self._session = self._new_session()
        except Exception as error:  # Such as another profiler, started meanwhile.
            self._give_up(f"Nothing was recorded: {error}")
        else:
            self._open_mark()

    def _open_mark(self) -> None:
        self._mark = jax.profiler.TraceAnnotation("step")
        self._mark.__enter__()

    def _give_up(self, reason: str) -> None:
        self._closed, self._why_unsaved = True, reason
        say(reason)

    def close(self) -> None:
        if self._closed or self._process != os.getpid():
            return
        if self._session is None:
            self._give_up(
                f"Nothing was recorded: the block ended after {self._done} of the {self._skip} "
                "steps to skip. Call `recording.step()` after each step, or lower skip=."
            )
            return
        self._closed = True
        self._why_unsaved = "The trace could not be saved. Standard error has the cause."
        warnings = self._early_end()
        self._saved = self._session.stop(warnings)
        self._session = self._mark = None
        for warning in warnings:
            say(warning.message)

    def _early_end(self) -> tuple[Notice, ...]:
        recorded = self._done - self._skip
        if recorded >= (self._steps or (1 if self._skip else 0)):
            return ()
        message = (
            f"The block ended early, after {recorded} of {self._steps or 'the'} steps to record. "
            "Call `recording.step()` after each step, and loop for at least skip + steps."
        )
        return (Notice("ended-early", message),)

    def saved_in(self) -> str:
        if self._saved is None:
            raise NnxprofError(self._why_unsaved)
        return str(self._saved)
