"""Recording a capture, and turning module names on for other ways of taking one."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax

from nnxprof.capture.internals.hooks import around_user_code
from nnxprof.capture.recording.folders import writable_logdir
from nnxprof.capture.recording.session import Options, Schedule, Session, check_counts, only_capture
from nnxprof.capture.scopes import naming_everywhere

if TYPE_CHECKING:
    from nnxprof._api.profile import Profile

_enabled = contextlib.ExitStack()


class Recording:
    """What `nnxprof.trace` yields."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def step(self, *, tokens: int | None = None, examples: int | None = None) -> None:
        """Ends a step. Call it at the end of each pass through the loop.

        `tokens` and `examples` are what the step processed, on all hosts together.
        """
        self._schedule.step({"tokens": tokens, "examples": examples})

    @cached_property
    def profile(self) -> "Profile":
        """The capture, once it is saved: after the block, or after the last of `steps=`."""
        from nnxprof._api.profile import load

        return load(self._schedule.saved_in())


@around_user_code
def trace(
    log_dir: str | os.PathLike[str] | None = None,
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: jax.profiler.ProfileOptions | None = None,
    *,
    models: Mapping[str, Any] | None = None,
    skip: int = 0,
    steps: int | None = None,
    module_rows: bool = True,
) -> Iterator[Recording]:
    """Records a trace in which every op carries the path of its module.

        with nnxprof.trace("logs", skip=3, steps=5) as recording:
            for batch in batches:
                train_step(model, optimizer, batch)
                recording.step()
        print(recording.profile)

    Args:
        log_dir: A folder or an fsspec URL. Without one, a new temporary folder.
        create_perfetto_link: As in `jax.profiler.trace`.
        create_perfetto_trace: As in `jax.profiler.trace`.
        profiler_options: As in `jax.profiler.trace`. Without them, the Python tracer is off.
        models: Names for root modules, which otherwise go by their class. Without it, the names
            given to an enclosing `scopes` or `enable` are used.
        skip: Steps to run with names on before recording starts, which keeps compilation out.
        steps: Steps to record. Without it, recording goes on to the end of the block.
        module_rows: Whether to add module rows where the standard trace viewer would show none.
    """
    check_counts(skip, steps)
    options = Options(profiler_options, create_perfetto_trace, create_perfetto_link, module_rows)
    with only_capture(), naming_everywhere(models) as registry:
        location = tempfile.mkdtemp(prefix="nnxprof-") if log_dir is None else str(log_dir)
        new_session = partial(Session, writable_logdir(location), registry, options)
        schedule = Schedule(new_session, skip, steps)
        try:
            yield Recording(schedule)
        finally:
            schedule.close()


@around_user_code
def scopes(*, models: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Names modules without recording: to warm up, or to record with `jax.profiler`.

    with nnxprof.scopes(), jax.profiler.trace("logs"):
        train_step(model, optimizer, batch)
    """
    with naming_everywhere(models):
        yield


def enable(*, models: Mapping[str, Any] | None = None) -> None:
    """Names modules in the whole process until `disable()`, as for remote capture."""
    with contextlib.ExitStack() as new:
        new.enter_context(naming_everywhere(models))
        _enabled.close()
        _enabled.push(new.pop_all())


def disable() -> None:
    """Undoes `enable()`. Functions go back to the executables that they had before."""
    _enabled.close()
