"""The warnings that a reader of one host's numbers needs."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nnxprof.processing.attribution.call_stacks import UNKNOWN_CALLERS
from nnxprof.processing.attribution.scopes import unknown_name_notices
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.paths import UNATTRIBUTED, is_special, name_of
from nnxprof.processing.base.tables import total
from nnxprof.processing.profile.model import NO_PROGRAM, NO_STEP, Profile, ProgramRow
from nnxprof.processing.profile.programs import heaviest, main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.trace.read import HostTrace
from nnxprof.processing.xplane.space import Space, explain

_NOTABLE = 0.05  # A fraction of the busy time.
_MOST_MESSAGES = 5
_PLAIN = "Plain functions need a `jax.named_scope`."
_TENSORFLOW = r"EagerExecute.*|TFE_Py_\w+|ExecutorState::Process|FunctionRun|SessionRun"


def diagnose(space: Space, trace: HostTrace, profile: Profile) -> tuple[Notice, ...]:
    """The warnings. Raises if a fault of the file leaves nothing to show."""
    file, has_ops = profile.hosts[0].file, len(profile.module_times) > 0
    if space.damage and not has_ops:
        raise NnxprofError(f"{file} {explain(space.damage)}")
    if not trace.programs.names and any(p.matching(_TENSORFLOW).any() for p in space.planes):
        raise NnxprofError(
            f"{file} is a TensorFlow trace, and nnxprof reads those of JAX. Open it in "
            "TensorBoard's Profile tab."
        )
    notices = []
    if space.damage:
        notices.append(
            Notice("partial", f"These results are partial. {file} {explain(space.damage)}")
        )
    notices += trace.record.warnings if trace.record else ()
    notices += _about_names(space, trace, profile) if has_ops else [_no_ops(trace)]
    notices += unknown_name_notices(module.path for module in profile.modules)
    notices += _shared_names(trace)
    notices += trace.activity.warnings
    notices += _about_steps(profile)
    notices += [Notice("damaged-program", text) for text in trace.programs.damage.values()]
    notices += [
        Notice("profiler", f"JAX's profiler reported: {text[:500].strip()}")
        for text in list(dict.fromkeys(space.messages))[:_MOST_MESSAGES]
    ]
    return tuple(dict.fromkeys(notices))


def _no_ops(trace: HostTrace) -> Notice:
    if len(trace.host.calls):
        return Notice(
            "no-ops",
            "Programs ran, but this trace has no events for their ops, so there is nothing to "
            "time. Old JAX, such as 0.4.30, records none on CPU: upgrade it. On a GPU, "
            "check that JAX could load CUPTI or the ROCm tracer.",
        )
    return Notice(
        "no-ops",
        "No op ran in this trace. Call your model inside the `with` block, and leave "
        "`host_tracer_level` above 0, since that hides the ops on CPU.",
    )


def _about_names(space: Space, trace: HostTrace, profile: Profile) -> Iterator[Notice]:
    """Explain why time is in no module. The first cause that applies hides the later ones."""
    ms = total(profile.module_times.module, profile.module_times.ms, len(profile.modules))
    self_ms = {module.path: float(value) for module, value in zip(profile.modules, ms, strict=True)}
    unattributed = self_ms.get(UNATTRIBUTED, 0) / (ms.sum() or 1)
    main = main_program(Selected(profile))
    if main != NO_PROGRAM and not trace.programs.any_stored:
        if not space.damage:
            yield Notice(
                "no-hlo",
                "This trace holds no HLO, which is where module names, FLOPs and memory come "
                "from. Record it with `nnxprof.trace`, and leave `enable_hlo_proto` on.",
            )
    elif main != NO_PROGRAM and profile.programs[main].ids[0] is None:
        yield Notice(
            "no-hlo",
            f"This trace does not hold the HLO of {profile.programs[main].name}, which is "
            "where module names, FLOPs and memory come from. Record it again with `nnxprof.trace`.",
        )
    elif profile.hosts[0].is_eager and not trace.is_eager:
        yield Notice(
            "no-scopes",
            "No model was called here. These are JAX's own ops, launched one by one, as when "
            "weights are initialised, and their rows come from Python's call stacks. Record a "
            "jitted step.",
        )
    elif profile.hosts[0].is_eager:
        rest = f" Ops launched outside every module, such as backward ones, are in {UNATTRIBUTED}."
        if trace.launches.is_unsure.any():
            rest += (
                " Where several devices or threads launched one kind of op, its module is a guess."
            )
        yield Notice(
            "eager",
            "Modules ran without jit, so their times are those of unfused ops launched one by "
            f"one, and differ from a compiled step's.{rest if unattributed else ''} Wrap the step "
            "in `nnx.jit` or `jax.jit`.",
        )
    elif trace.record and any(x.code == "no-scopes" for x in trace.record.warnings):
        return  # The capture knew the cause.
    elif all(map(is_special, self_ms)):
        yield _no_scopes(trace, profile.programs[main].name if main >= 0 else "your step")
    else:
        yield from _some_eager(trace)
        if unscoped := _heaviest_from_stacks(profile):
            yield _from_stacks(trace, profile, unscoped)
        if unattributed > _NOTABLE:
            yield Notice(
                "low-coverage",
                f"{unattributed:.0%} of the time is in ops that have no name and no named "
                f"neighbour. Look at the ops of {UNATTRIBUTED} to see what they are.",
            )


def _some_eager(trace: HostTrace) -> Iterator[Notice]:
    """Warn if un-jitted calls beside a jitted loop take a notable share of the time."""
    lengths = (trace.launches.end - trace.launches.start).clip(0).astype(float)
    share = lengths[trace.launches.eager >= 0].sum() / (lengths.sum() or 1)
    if share > _NOTABLE:
        yield Notice(
            "eager",
            f"About {share:.0%} of the time is in modules that ran without jit, beside the jitted "
            "steps. To leave it out, select the step's program.",
        )


def _no_scopes(trace: HostTrace, program: str) -> Notice:
    if trace.record and trace.record.plan:
        return Notice("no-scopes", f"{program.removeprefix('jit_')} calls no module. {_PLAIN}")
    if trace.record:
        return Notice(
            "no-scopes",
            f"No module names in this trace: {program.removeprefix('jit_')} calls no module, or "
            "was compiled ahead of time, before the capture began. Compile it inside "
            "`with nnxprof.scopes():`.",
        )
    return Notice(
        "no-scopes",
        "No module names in this trace: Flax NNX leaves none by itself. Record it with "
        "`nnxprof.trace` in place of `jax.profiler.trace`.",
    )


def _heaviest_from_stacks(profile: Profile) -> ProgramRow | None:
    """Return the heaviest program named from call stacks, if such programs take notable time."""
    runs = profile.runs
    runs = runs.take(np.array([*(x.from_stacks for x in profile.programs), False])[runs.program])
    is_notable = runs.busy_ms.sum() > _NOTABLE * profile.runs.busy_ms.sum()
    return profile.programs[heaviest(runs.program, runs.busy_ms)] if is_notable else None


def _from_stacks(trace: HostTrace, profile: Profile, program: ProgramRow) -> Notice:
    name = program.name.removeprefix("jit_")
    if trace.record and trace.record.plan:
        cure = _PLAIN
    elif trace.record:
        cure = (
            "If it was compiled ahead of time or cannot be traced again, first compile it inside "
            f"`with nnxprof.scopes():` to tell them apart. {_PLAIN}"
        )
    else:
        cure = "To tell them apart, record with `nnxprof.trace` in place of `jax.profiler.trace`."
    if any(name_of(module.path) == UNKNOWN_CALLERS for module in profile.modules):
        cure += (
            f" {UNKNOWN_CALLERS} stands for callers that JAX cut off; "
            "`JAX_TRACEBACK_IN_LOCATIONS_LIMIT=-1` keeps them."
        )
    return Notice(
        "no-scopes",
        f"The ops of {name} have no module names, so its rows are the classes and functions in "
        f"Python's call stacks, and equal layers share a row. {cure}",
    )


def _shared_names(trace: HostTrace) -> Iterator[Notice]:
    """Warn where different models share one row. See `ProgramRecord.instances`."""
    programs: dict[str, dict[int, str]] = defaultdict(dict)
    for number, function in enumerate(trace.programs.names):
        opened = trace.programs.open(number)
        for name, instance in opened.record.instances.items() if opened and opened.record else ():
            programs[name].setdefault(instance, function.removeprefix("jit_"))
    for name, functions in programs.items():
        if len(functions) > 1:
            first, second, *_ = functions.values()
            yield Notice(
                "shared-row",
                f"{name} in {first} and {name} in {second} were compiled for different models, in "
                "different blocks. If both models ran here, they share that row. To name them, "
                'pass models={"teacher": a, "student": b}.',
            )


def _about_steps(profile: Profile) -> Iterator[Notice]:
    times = profile.module_times
    outside = times.ms[times.step == NO_STEP].sum() / (times.ms.sum() or 1)
    if outside > _NOTABLE and (times.step != NO_STEP).any():
        yield Notice(
            "work-outside-steps",
            f"{outside:.0%} of the time was launched before the first step or after the last. The "
            "figures for a step leave it out, and the totals have it. Select its program for it.",
        )
