"""The base class of changes: when to try one, how to make it, and which edits to print."""

import ast
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, ClassVar, NamedTuple, Self

import jax

from nnxprof import capture
from nnxprof.capture.changes.source import Patch, Site, SourceFile, Unsure
from nnxprof.capture.inspection.targets import CallTarget
from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.hooks import Hook, around_user_code, installed, take_failures
from nnxprof.capture.naming.callers import is_users, users_frame
from nnxprof.capture.naming.changing import Invocation, Proceed, changing
from nnxprof.processing.attribution.frames import users_line
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.paths import Phase
from nnxprof.processing.base.text import listed
from nnxprof.processing.findings.check import Finding
from nnxprof.processing.findings.find import findings
from nnxprof.processing.format.record import ChangeRecord, EditRecord, Record
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.model import Plan, ProgramRow
from nnxprof.processing.profile.modules import module_stats
from nnxprof.processing.profile.summary import summary
from nnxprof.processing.program.model import Frame


@dataclass(frozen=True, eq=False)
class Planned:
    """A plan, with the changes that it was traced under."""

    capture: Capture
    record: Record  # With the user's strings, which the file leaves out.
    program_name: str
    hlo_proto: bytes
    changes: tuple["Change", ...]

    @property
    def memory(self) -> Plan:
        assert self.capture.profile.plan
        return self.capture.profile.plan

    @property
    def ms(self) -> float:
        return summary(self.capture.everything).wall_ms

    @property
    def program(self) -> ProgramRow:
        return self.capture.profile.programs[0]

    @property
    def is_aided(self) -> bool:
        """Whether XLA recomputes arrays by itself, for want of memory."""
        return any(warning.code == "compiler-remat" for warning in self.capture.profile.warnings)

    @property
    def lacks_memory(self) -> bool:
        return self.is_aided or not self.memory.fits

    def share_of(self, phase: Phase) -> float:
        """The fraction of the modules' time that is spent in this phase."""
        roots = module_stats(self.capture.everything, 0)
        return sum(x.phases.get(phase, 0) for x in roots) / (sum(x.total_ms for x in roots) or 1)

    def found(self, *codes: str) -> list[Finding]:
        return [x for x in findings(self.capture.everything) if x.code in codes]


class _Note(NamedTuple):
    """What a change did at one of the user's expressions, for one module or call."""

    site: Site
    words: str  # The edit in words, in case it has no code. Empty if the call was left alone.
    patch: Patch | None
    code: str  # The new code in the patch.
    definitions: Sequence[str]  # The source of the functions that the new code calls.


class Sources:
    """Finds sites in the user's files, and reads each file once for a tracing."""

    def __init__(self) -> None:
        self.file = functools.cache(SourceFile)

    def of_frame(self, frame: FrameType | None) -> Site:
        """The frame's present line, without its expression. With no frame, the site is empty."""
        if frame is None:
            return Site(self.file(""), 0, {})
        return Site(self.file(frame.f_code.co_filename), frame.f_lineno, frame.f_globals)

    def here(self) -> Site:
        """The user's innermost expression that is running."""
        frame, is_direct = users_frame()
        site = self.of_frame(frame)
        if frame:
            site.node = site.file.call_at(frame.f_code, inspect.getframeinfo(frame, 0).positions)
            site.is_direct = is_direct
        return site

    def caller(self) -> Site:
        """The user's line that has asked for the plan."""
        package = os.path.dirname(os.path.dirname(capture.FOLDER)) + os.sep
        for frame in private_jax.calling_frames():
            if is_users(file := frame.f_code.co_filename) and not file.startswith(package):
                return self.of_frame(frame)
        return self.of_frame(None)

    def line_of_ops(self) -> str:
        """The source line that a finding would show for an op that is traced now."""
        hidden = capture.FOLDER, private_jax.FOLDER
        frames = ((x.f_code.co_filename, x.f_lineno) for x in private_jax.calling_frames())
        return users_line(tuple(Frame(*x, "") for x in frames if not x[0].startswith(hidden)))

    def of_function(self, function: Any) -> tuple[Site, ast.FunctionDef | None]:
        while isinstance(function := inspect.unwrap(function), functools.partial):
            function = function.func
        if not (code := getattr(function, "__code__", None)):
            return self.of_frame(None), None
        file = self.file(code.co_filename)
        return Site(file, code.co_firstlineno, function.__globals__), file.definition_of(code)


@dataclass(eq=False)
class Change:
    """A subclass's fields are its settings. Each tracing takes a copy, which notes what it did."""

    code: ClassVar[str]
    exact: ClassVar[bool] = True  # Whether the results stay the same, but for the order of sums.
    answers: ClassVar[tuple[str, ...]] = ()  # The codes of the findings that it follows.
    needs: ClassVar[tuple[str, ...]] = ()  # The codes of the changes without which it may fail.
    if_unused: ClassVar[str] = ""  # The error, if the step has nothing for it to change.
    if_refused: ClassVar[str] = ""  # The next step, if the user's code raises under it.
    repeats_calls: ClassVar[bool] = False  # Whether it makes a module's call again, on a copy.

    path: str | None = field(default=None, kw_only=True)  # The module concerned, if there is one.
    sources: Sources = field(default_factory=Sources, kw_only=True)
    is_repeating: bool = field(default=False, init=False)  # Whether the next call is such a repeat.
    _notes: dict[object, dict[str, _Note]] = field(default_factory=dict, init=False)

    @classmethod
    def findings(cls, plan: Planned) -> list[Finding]:
        """The findings whose advice a trial of this change tests."""
        return plan.found(*cls.answers)

    @classmethod
    def is_worth_trying(cls, plan: Planned) -> bool:
        return bool(cls.findings(plan))

    @classmethod
    def ways(cls, plan: Planned) -> Iterator[Self]:
        """Yields each setting of the change to try, or none if it does not apply to the step."""
        raise NotImplementedError

    @classmethod
    def leads_to(cls, before: Planned, after: Planned) -> tuple[str, ...]:
        """The codes of the changes to try on top of this one, if it did not pay alone."""
        return ()

    def summary(self) -> str:
        """The change as an instruction to the user."""
        raise NotImplementedError

    def hooks(self) -> list[Hook]:
        """The hooks to install while the step is traced and lowered."""
        return []

    def in_force(self) -> AbstractContextManager[object]:
        return installed(self.hooks())

    def on_step(self, step: CallTarget) -> CallTarget:
        return step

    def on_call(self, called: Invocation, proceed: Proceed, args: Any, kwargs: Any) -> Any:
        return proceed(args, kwargs)

    def note(
        self,
        site: Site,
        words: str,
        nodes: Sequence[ast.expr | None],
        patch: Callable[[ast.expr], Patch] | None = None,
        *,
        code: str = "",
        definitions: Sequence[str] = (),
        path: str = "",
    ) -> None:
        """Notes the edit to each of `nodes`. With no node, it notes only words, at `site`.

        Empty words mean that a call was left as it is, so no edit may affect that call.
        """
        for node in nodes or [None]:
            here = replace(site, line=node.lineno) if node else site
            note = _Note(here, words, patch(node) if node and patch else None, code, definitions)
            key = node or (site.file, site.line, words)
            self._notes.setdefault(key, {})[f"{path}\n{words}"] = note

    def note_mapping(
        self, step: CallTarget, name: str, function: str, definitions: Sequence[str] = ()
    ) -> None:
        """Notes that `function` is to be applied to each array of the step's argument `name`."""
        code = f"{name} = jax.tree.map({function}, {name})"
        if step.inputs.positional.get(name):
            code = f"nnx.update({name}, jax.tree.map({function}, nnx.state({name})))"
        words = f"before the step's first call, run `{code}` on its argument"
        self.note(self.sources.caller(), words, [], code=code, definitions=definitions)

    def finish(self) -> ChangeRecord | None:
        """Returns the record after tracing. Its edits come on top of earlier changes' edits."""
        by_statement: dict[tuple[str, int, str], list[_Note]] = {}
        for note in self._agreed():
            file, line = note.site.file, note.site.line
            line = file.statement_at(line)[0] if note.patch else line
            key = file.path, line, "" if note.patch else note.words
            by_statement.setdefault(key, []).append(note)
        if not by_statement:
            raise NnxprofError(self.if_unused)
        edits = (_edit(line, notes) for (_, line, _), notes in sorted(by_statement.items()))
        return ChangeRecord(self.code, self.summary(), self.exact, self.path, tuple(edits))

    def _agreed(self) -> Iterator[_Note]:
        """Yields the notes. If an expression's calls differ, it gets paths and no patch."""
        for notes in self._notes.values():
            changed = {note.words: note for note in notes.values() if note.words}
            is_alike = len({note.words for note in notes.values()}) == 1
            for words, note in changed.items():
                paths = [key.partition("\n")[0] for key, x in notes.items() if x.words == words]
                only = f"{words}, but only for {listed([*filter(None, paths)] or ['some'], 3)}"
                yield note if is_alike else note._replace(words=only, patch=None)


def _edit(line: int, notes: list[_Note]) -> EditRecord:
    site, words = notes[0].site, ", and ".join(dict.fromkeys(note.words for note in notes))
    definitions = [x for note in notes for x in note.definitions]
    old, new = "", ""
    with suppress(Unsure, SyntaxError, AssertionError):  # The words are still right.
        if patches := [x.patch for x in notes if x.patch]:
            old, new = site.file.edit(line, patches)
    used = [*definitions, *(x.code for x in notes), "functools." * ("functools." in new)]
    needs = dict.fromkeys([*site.imports_for(" ".join(used)), *definitions])
    return EditRecord(site.file.place(line), words, old, new, tuple(needs))


@around_user_code
def setting(module: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Sets a layer's attributes for one call only, so the user's model stays as it was."""
    attributes = vars(module)
    before = {name: attributes[name] for name in values}
    try:
        attributes.update(values)
        yield
    finally:
        attributes.update(before)


def classes_of(module: Any) -> list[type]:
    """The module's class and its bases, without those that Linen's transforms derive."""
    return [x for x in type(module).__mro__ if x.__module__ != "flax.linen.transforms"]


@functools.cache
def defined(source: str) -> Callable[..., Any]:
    """Defines a function from an edit's text, so that a plan runs the code that it prints."""
    names: dict[str, Any] = {"jax": jax, "jnp": jax.numpy}
    exec(compile(source, __file__, "exec"), names)
    return names.popitem()[1]  # type: ignore[no-any-return]


def on_this_thread(ours: Callable[..., Any]) -> Callable[[Any], Any]:
    """For a `Hook`: sends this thread's calls of a function to `ours(function, ...)`."""
    thread = threading.get_ident()

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and changing.around_calls:
                return ours(original, *args, **kwargs)
            return original(*args, **kwargs)

        return hooked

    return wrap


class Tracing:
    """One tracing of a step under some changes."""

    def __init__(self, changes: Sequence[Change]) -> None:
        sources = Sources()
        self.changes = [replace(change, sources=sources) for change in changes]
        self._failure: Exception | None = None

    @around_user_code
    def in_force(self) -> Iterator[None]:
        outer, changing.around_calls = changing.around_calls, self._call if self.changes else None
        try:
            with ExitStack() as stack:
                for change in reversed(self.changes):  # So an earlier one's hooks come first.
                    stack.enter_context(change.in_force())
                yield
        finally:
            changing.around_calls = outer
            if self._failure:
                take_failures()  # The hooks have mistaken this failure for a fault in naming.

    def on_step(self, step: CallTarget) -> CallTarget:
        return functools.reduce(lambda step, change: change.on_step(step), self.changes, step)

    def _call(self, called: Invocation, proceed: Proceed, args: Any, kwargs: Any) -> Any:
        # A change that repeats calls, as remat does, is innermost, and alone sees the repeat.
        innermost_first = sorted(self.changes, key=lambda x: not x.repeats_calls)
        for change in innermost_first[: 1 if innermost_first[0].is_repeating else None]:
            proceed = functools.partial(change.on_call, called, proceed)
        try:
            return proceed(args, kwargs)
        except Exception as error:  # The hook that called us may go on without the changes.
            self._failure = self._failure or error
            raise

    def finish(self) -> tuple[ChangeRecord, ...]:
        """Returns the changes' records, or raises if a change was not made."""
        records = tuple(filter(None, [change.finish() for change in self.changes]))
        if self._failure and records:
            raise self._failure
        return records
