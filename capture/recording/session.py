"""One run of JAX's profiler, from its start to the saved file, and the steps that it spans."""

import contextlib
import numbers
import os
import shlex
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from nnxprof.capture import say
from nnxprof.capture.compilations.watch import WATCH
from nnxprof.capture.internals import private_flax, private_jax, releases
from nnxprof.capture.internals.hooks import around_user_code, contained
from nnxprof.capture.naming.registry import ModuleRegistry
from nnxprof.capture.naming.stack import is_staging
from nnxprof.capture.recording.folders import Folder, ScratchFolder, reserved
from nnxprof.capture.recording.layout import CaptureName
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.speed import without_cycle_collection
from nnxprof.processing.base.version import VERSION
from nnxprof.processing.format import record
from nnxprof.processing.format.scope_syntax import tags_in, variants_in
from nnxprof.processing.loading.merge import Work
from nnxprof.processing.profile.programs import function_key
from nnxprof.processing.trace.xprof_rows import module_rows
from nnxprof.processing.xplane.space import read_space

PATIENCE_S = 5  # A job that is being ended may have lost the peers that its devices wait for.

_claim = threading.Lock()
# Each of these functions ends a capture of `nnxprof run`, so that the program can start its own.
giving_way: list[Callable[[], None]] = []


@around_user_code
def only_capture() -> Iterator[None]:
    """Claims JAX's one profiler for the block, or raises if a capture is already running."""
    for give_way in giving_way:
        give_way()
    if private_jax.is_profiling() or not _claim.acquire(blocking=False):
        raise NnxprofError(
            "A capture is already running, and JAX allows one at a time. Remove the inner "
            "`nnxprof.trace`; inside `jax.profiler.trace`, use `nnxprof.scopes()` in its place."
        )
    try:
        yield
    finally:
        _claim.release()


@dataclass(frozen=True)
class Options:
    profiler: Any = None
    perfetto_trace: bool = False
    perfetto_link: bool = False
    module_rows: bool = True
    hurry: threading.Event | None = None  # Is set when the job is being ended.


class Session:
    """Records from its creation until `stop`."""

    def __init__(self, logdir: Folder, registry: ModuleRegistry, options: Options) -> None:
        self._logdir, self._registry, self._options = logdir, registry, options
        self.counts: list[dict[str, int]] = []  # See `Record.counts`.
        profiler = options.profiler
        if profiler is None:
            profiler = jax.profiler.ProfileOptions()
            # Python's calls would be most of the trace, and of the time that it costs.
            profiler.python_tracer_level = 0
        self._session_id = releases.session_id(profiler)
        self._name = CaptureName(logdir)
        _wait_unless_hurried(options.hurry)
        self._scratch = None if private_jax.can_stop_trace() else ScratchFolder()
        if self._scratch:
            wants_perfetto = options.perfetto_link, options.perfetto_trace
            jax.profiler.start_trace(self._scratch.path, *wants_perfetto, profiler_options=profiler)
        else:
            jax.profiler.start_trace(str(logdir), profiler_options=profiler)
        self._compilations: list[record.CompilationRecord] = []
        WATCH.listeners.append(self._compilations.append)

    def stop(self, warnings: tuple[Notice, ...] = ()) -> Folder | None:
        """Saves the capture and returns its folder. A failure is printed, and never raised."""
        folder = None
        try:
            _wait_unless_hurried(self._options.hurry)
        finally:  # Ctrl-C during the wait still saves what there is.
            with _attempt("The trace could not be collected"):
                folder = self._save(*self._collect(), warnings)
        return folder

    def discard(self) -> None:
        with _attempt("The trace could not be stopped"):
            self._collect()

    def _collect(self) -> tuple[bytes, Callable[[str], Path]]:
        WATCH.listeners.remove(self._compilations.append)
        return _stop_publicly(self._scratch.path) if self._scratch else private_jax.stop_trace()

    def _save(
        self, xplane: bytes, write_perfetto: Callable[[str], Path], warnings: tuple[Notice, ...]
    ) -> Folder:
        parts, name = [xplane], f"{self._name.host}.xplane.pb"
        with _attempt("The trace will lack classes, parameters and shapes"):
            parts.append(record.encode(self._record(xplane, warnings)))
        logdir, folder = self._write_somewhere(name, parts)
        if self._options.module_rows:
            with _attempt("The trace is saved, but without module rows for the trace viewer"):
                if rows := module_rows(b"".join(parts)):
                    folder.write(name, [*parts, rows])
        if logdir:
            say(f"saved the trace in {folder}")
            quoted = shlex.quote(str(logdir))
            say(f"open it with `nnxprof report {quoted}` or `tensorboard --logdir {quoted}`")
        else:
            say(
                "The trace is only in this process's memory, and is lost when it ends. Read it as "
                '`recording.profile`, and keep it with `recording.profile.save("another/logdir")`.'
            )
        if self._options.perfetto_trace or self._options.perfetto_link:
            with _attempt("The trace is saved, but not for Perfetto"):
                self._export(write_perfetto, folder)
        return folder

    def _write_somewhere(self, file: str, parts: list[bytes]) -> tuple[Folder | None, Folder]:
        """Returns the logdir, unless it is in memory, and the capture's folder."""
        name = self._session_id or self._agreed_name(parts)

        def write(logdir: Folder) -> Folder:
            captures = logdir / "plugins/profile"
            # The user may give a session's id twice.
            chosen = reserved(captures, name, file) if self._session_id else None
            with chosen or contextlib.nullcontext(captures / name) as folder:
                folder.write(file, parts)
            return folder

        with _attempt(f"The trace could not be written to {self._logdir}"):
            return self._logdir, write(self._logdir)
        with _attempt("Nor could it be written to a temporary folder"):
            logdir = Folder.at(tempfile.mkdtemp(prefix="nnxprof-"))
            return logdir, write(logdir)
        return None, write(Folder.at("memory://nnxprof"))

    def _agreed_name(self, parts: list[bytes]) -> str:
        work = None
        if self._name.is_shared:
            with _attempt("This host may be saved apart from the others"):
                work = _work_in(b"".join(parts))
        sizes = [program.devices for program in list(self._registry.programs.values())]
        return self._name.choose(work, max(sizes, default=1))

    def _export(self, write_perfetto: Callable[[str], Path], folder: Folder) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            perfetto = write_perfetto(scratch)
            for file in perfetto.parent.glob("*.json.gz"):
                name = file.name if file == perfetto else f"{self._name.host}.trace.json.gz"
                folder.write(name, [file.read_bytes()])
            if self._options.perfetto_link and not self._scratch:
                private_jax.serve_to_perfetto(perfetto)

    def _record(self, xplane: bytes, warnings: tuple[Notice, ...]) -> record.Record:
        found = record_of(xplane, self._registry)
        return found.replace(
            warnings=(*warnings, *found.warnings),
            counts=tuple(self.counts) if any(self.counts) else (),
            compilations=tuple(self._compilations),
            processes=self._name.processes,
        )


def record_of(xplane: bytes, registry: ModuleRegistry) -> record.Record:
    """The record of the modules and programs in a trace."""
    known, modules = registry.programs, registry.modules(variants_in(xplane))
    programs = {tag: known[tag] for tag in sorted(tags_in(xplane)) if tag in known}
    pending, registry.unnamed = registry.unnamed, {}
    unnamed = [x for name, x in pending.items() if f"PjitFunction({name})".encode() in xplane]
    return record.Record(
        in_call_order=True,
        processes=jax.process_count(),
        modules=modules,
        versions=versions(),
        warnings=(*registry.take_warnings(), *unnamed),
        persistent_cache=bool(jax.config.values["jax_compilation_cache_dir"]),
        programs={tag: _beyond(modules, program) for tag, program in programs.items()},
        plain_programs={
            function_key(name): program
            for name, program in registry.plain_programs.items()
            if program and f"PjitFunction({name})".encode() in xplane
        },
    )


def _work_in(xplane: bytes) -> Work:
    from nnxprof.processing.loading.summarise import analyse_space  # Only several hosts need it.

    with without_cycle_collection(), read_space(xplane) as space:
        return Work.of(analyse_space(space, "the trace"))


def _beyond(
    modules: Mapping[str, record.ModuleRecord], program: record.ProgramRecord
) -> record.ProgramRecord:
    """`program` without the module records that `modules` already has."""
    return program.replace(
        modules={k: x for k, x in program.modules.items() if modules.get(k) != x}
    )


def _stop_publicly(scratch: str) -> tuple[bytes, Callable[[str], Path]]:
    """Does what `private_jax.stop_trace` does, through the files that JAX's public API writes."""
    stop: Callable[[], None] = jax.profiler.stop_trace  # Some releases give it no types.
    stop()
    (file,) = Path(scratch).rglob("*.xplane.pb")
    return file.read_bytes(), lambda _: file.with_name("perfetto_trace.json.gz")


def versions() -> dict[str, str]:
    flax = private_flax.version()
    return {"nnxprof": VERSION, "jax": jax.__version__} | ({"flax": flax} if flax else {})


def _wait_unless_hurried(hurry: threading.Event | None) -> None:
    """Waits for the devices, but only for `PATIENCE_S` once the job is being ended."""
    if hurry is None:
        wait_for_devices()
        return
    waiting = threading.Thread(target=wait_for_devices, daemon=True)
    waiting.start()
    while waiting.is_alive() and not hurry.is_set():
        waiting.join(0.1)
    waiting.join(PATIENCE_S)


def wait_for_devices() -> None:
    """Waits for all work. It ignores errors, as a failed program raises when its result is read."""
    devices = jax.local_devices()
    queues = [[device] for device in devices]
    if devices[0].platform == "cpu" and len(devices) > 1:
        queues.append(devices[:2])
    for queue in queues:
        with contextlib.suppress(Exception):
            private_jax.wait_for(*queue)
    for array in jax.live_arrays():  # type: ignore[no-untyped-call]
        with contextlib.suppress(Exception):  # Another thread may have donated it.
            array.block_until_ready()


@contextlib.contextmanager
def _attempt(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say(f"{consequence}: {error}")


def check_counts(skip: object, steps: object) -> None:
    for name, value, least in (("skip", skip, 0), ("steps", 1 if steps is None else steps, 1)):
        if not isinstance(value, numbers.Integral) or int(value) < least:
            raise NnxprofError(f"{name}={value!r} is not usable. Give a whole number from {least}.")


def _count(unit: str, value: object) -> int:
    """Checks a step's count. It refuses an array, as reading one would wait for the device."""
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise NnxprofError(
            f"{unit}= must be a whole number from 0, such as `batch.size`, and not a "
            f"{type(value).__name__} like this one."
        )
    return int(value)


class Schedule:
    """Starts recording after `skip` steps, and stops `steps` later or when it is closed."""

    def __init__(self, new_session: Callable[[], Session], skip: int, steps: int | None) -> None:
        self._new_session = new_session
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
