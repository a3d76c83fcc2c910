"""`nnx-traversal`, `input-pipeline`, `blocking-read`, `dispatch`: the device waits for its host.

The device's idle time is divided by what the launching thread did meanwhile. While the host waits
for a result it could have launched the next step, so dispatch up to the length of that wait counts
as `blocking-read`. Python between calls counts as that too, but only if the wait could have hidden
most of it: a slower loader is slow with or without the read. NNX's traversal never counts as
`blocking-read`, because it can be cured even in a loop that must read its results.
"""

from collections.abc import Iterator

import numpy as np

from nnxprof.processing.base.intervals import overlap
from nnxprof.processing.base.paths import is_special
from nnxprof.processing.base.tables import Bools, Floats, Ints, distinct, lower_median, split, total
from nnxprof.processing.base.units import duration, plural
from nnxprof.processing.findings.check import (
    LEAST_STEPS,
    Check,
    Evidence,
    Finding,
    Ran,
    Unclaimed,
    is_older,
)
from nnxprof.processing.format.record import BOUND_NNX_CALL, NNX_CALL, WAIT
from nnxprof.processing.profile.model import ACTIVITIES, NO_PROGRAM, Runs
from nnxprof.processing.profile.ops import long_loop
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected, host_of_devices
from nnxprof.processing.profile.steps import step_table

_CAUSES = ("nnx-traversal", "input-pipeline", "blocking-read", "dispatch")
_LEAST_IDLE = 0.2  # The fraction of the median step that all causes together must take.
_LEAST_CAUSE = 0.1  # The fraction that one cause must take to be named.
_LEAST_MS, _LEAST_CPU_MS = 0.1, 0.5  # A shorter wait is normal for any launch.
_STALL = 3  # A wait is cut off at this many medians, so that a rare checkpoint does not count.
_MOST = 0.75
_MANY_ARRAYS = 50


@Evidence
def _arguments(ran: Ran) -> int:
    return len(ran.program.arguments)


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """Check the host whose devices wait longest. Code without jit gets a warning instead."""
    profile, steps = selected.profile, step_table(selected)
    if any(host.is_eager for host in profile.hosts):
        return
    hosts = host_of_devices(profile)[steps.device]
    host = int((total(hosts, steps.idle_ms, 1) / np.bincount(hosts).clip(1)).argmax())
    selected = selected.where(host=host)
    if len(selected.steps) < LEAST_STEPS or host not in profile.host_spans.host:
        return
    waits, steps = _Waits(selected), step_table(selected)
    waiting_ms = float(lower_median(np.sum([waits.by_step[x] for x in _CAUSES], axis=0)))
    step_ms = float(lower_median(steps.busy_ms + steps.idle_ms))
    least_ms = _LEAST_CPU_MS if profile.backend == "cpu" else _LEAST_MS
    if waiting_ms < max(_LEAST_IDLE * step_ms, least_ms):
        return
    typical = {cause: float(lower_median(waits.by_step[cause])) for cause in _CAUSES}
    device = f"device of {profile.hosts[host].name}" if len(profile.hosts) > 1 else "device"
    idle = duration(float(steps.idle_ms.mean()))
    for cause, typical_ms in typical.items():
        if typical_ms >= min(_LEAST_CAUSE * step_ms, max(typical.values())):
            ms, (when, advice) = waits.ms(cause), _WORDS[cause](waits)
            part = "" if duration(ms) == idle else f", {duration(ms)} of it"
            message = f"The {device} is idle for {idle} a step{part} {when}. {advice}"
            yield Finding(cause, message, ms - unclaimed.claimed_idle_ms * (cause == "dispatch"))


class _Waits:
    """One host's idle time. `by_step` has each cause's milliseconds on the mean device.

    `by_step` also has "put", which is a part of "input-pipeline", "python", which is a part of
    "blocking-read", and "kernels", which is the part of "dispatch" inside programs. Its "blocked"
    is the time that the host waits while the device works.
    """

    def __init__(self, selected: Selected) -> None:
        self.selected, profile, steps = selected, selected.profile, step_table(selected)
        spans = profile.host_spans.take(profile.host_spans.host == selected.selection.host)
        # A thread that logs or prefetches holds up no launch.
        launching = spans.thread[spans.kind == ACTIVITIES.index("dispatch")]
        self._spans = spans.take(spans.thread == np.bincount(launching, minlength=1).argmax())
        self._reads = self._of_kind("read") | self.marked(WAIT)

        runs, count = selected.runs, len(selected.steps)
        step = np.searchsorted(selected.steps, np.append(selected.step_of(runs), steps.step))
        starts = np.append(runs.start_ms - runs.before_ms, steps.end_ms - steps.after_ms)
        ends = np.append(runs.start_ms, steps.end_ms)
        launches = self._next_launches(np.append(runs.device, steps.device), ends)
        parts = self._divided(starts, launches.clip(starts, ends), ends)
        # On a GPU, the gaps between a program's kernels are waits for their launches too.
        within = runs.within_ms * (profile.backend == "gpu")
        parts["kernels"] = np.append(within, np.zeros(len(steps)))
        reading = self._covered(self._reads, steps.start_ms, steps.end_ms)
        parts["blocked"] = np.append(np.zeros(len(runs)), reading) - parts["blocking-read"]
        devices = np.bincount(step[len(runs) :])
        # Without marks, the wait of the last step was not recorded.
        kept = count if profile.steps_marked else count - 1
        self.by_step = {name: (total(step, x, count) / devices)[:kept] for name, x in parts.items()}
        self._charge_reads()
        recorded_ms = steps.on_mean_device(steps.idle_ms)[:kept].mean()
        self._scale = min(float(steps.idle_ms.mean() / recorded_ms), 1) if recorded_ms else 0

    def ms(self, name: str) -> float:
        """Return the time of an entry of `by_step` in the mean step, with rare stalls cut off."""
        ms = self.by_step[name]
        return float(np.minimum(ms, _STALL * lower_median(ms)).mean()) * self._scale

    def marked(self, *names: str) -> Bools:
        """Return a mask of the launching thread's spans that have one of these names."""
        is_named = np.array([label in names for label in self.selected.profile.labels], bool)
        is_mark = self._of_kind("annotation") | self._of_kind("read")
        return np.asarray(is_named[self._spans.label] & is_mark)

    def _next_launches(self, device: Ints, times: Floats) -> Floats:
        """For each device and time, return when the host launched that device's next program."""
        every: Runs = self.selected.where(program=None, only_steps=False).runs
        every = every.take(every.program != NO_PROGRAM)
        launches = np.zeros(len(times))
        for rows in split(device):
            runs = every.take(every.device == device[rows[0]])
            runs = runs.sorted_by(runs.start_ms)
            known = np.append(np.fmin(runs.launch_ms, runs.start_ms), np.inf)
            launches[rows] = known[np.searchsorted(runs.start_ms, times[rows] - 1e-6)]
        return launches

    def _divided(self, starts: Floats, launches: Floats, ends: Floats) -> dict[str, Floats]:
        """Divide each gap by cause. Where the host's spans overlap, the first of `layers` wins."""
        layers = {
            "compile": self._of_kind("compile"),
            "blocking-read": self._reads,
            "dispatch": self._of_kind("dispatch"),
            "nnx-traversal": self.marked(NNX_CALL, BOUND_NNX_CALL),
            "put": self._of_kind("put"),
        }
        parts: dict[str, Floats] = {}
        counted, rest = np.zeros(len(self._spans), bool), launches - starts
        for name, rows in layers.items():
            counted = counted | rows
            left = launches - starts - self._covered(counted, starts, launches)
            parts[name], rest = rest - left, left
        parts["input-pipeline"] = rest + parts["put"]
        # A GPU starts on a program while the host is still in the call that launches it.
        if self.selected.profile.backend == "gpu":
            parts["dispatch"] += self._covered(layers["dispatch"], launches, ends)
        return parts

    def _charge_reads(self) -> None:
        """Charge to blocking reads the launches and the Python that they keep from being hidden.

        On a CPU, XLA's threads can take the host's core for 5 to 20 ms. A step that short may end
        before the host waits for it, and its read then counts as `input-pipeline`.
        """
        parts, blocked = self.by_step, self.by_step["blocked"].clip(0)
        launching = np.minimum(parts["dispatch"], lower_median(blocked))
        is_hidden = lower_median(blocked) >= _MOST * lower_median(parts["input-pipeline"])
        parts["python"] = parts["input-pipeline"] * is_hidden
        parts["input-pipeline"] = parts["input-pipeline"] - parts["python"]
        parts["blocking-read"] = parts["blocking-read"] + launching + parts["python"]
        parts["dispatch"] = parts["dispatch"] - launching + parts["kernels"]

    def _of_kind(self, kind: str) -> Bools:
        return np.asarray(self._spans.kind == ACTIVITIES.index(kind))

    def _covered(self, rows: Bools, starts: Floats, ends: Floats) -> Floats:
        return overlap(self._spans.start_ms[rows], self._spans.end_ms[rows], starts, ends)


# Each function below returns two texts: when the device waits, and the advice that still applies.


def _traversal(waits: _Waits) -> tuple[str, str]:
    split = "`nnx.split` the model and optimizer before the loop and use `jax.jit`"
    if waits.marked(BOUND_NNX_CALL).sum() > waits.marked(NNX_CALL).sum():
        return "while nnx.jit reads and updates the bound variables", f"To be rid of that, {split}."
    bind = "`nnx.cached_partial`"
    if not is_older(waits.selected.profile, "flax", 0, 12, 5):
        bind = f"`nnx.jit_partial(step, model, optimizer, graph=False)` or {bind}"
    return (
        "while nnx.jit walks the graph of its arguments",
        f"Walk it once: bind them with {bind}, or {split}.",
    )


def _pipeline(waits: _Waits) -> tuple[str, str]:
    when = "while Python runs between calls, most likely for the next batch"
    advice = "Prepare batches ahead in other threads or processes, and `jax.device_put` them there."
    if waits.ms("put") > waits.ms("input-pipeline") / 4:
        when += f" ({duration(waits.ms('put'))} of it copying to the device)"
    if waits.ms("blocked") >= _LEAST_CAUSE * sum(map(waits.ms, _CAUSES)):
        advice += " A part would overlap with the step if the host did not wait for its result."
    if "nnxprof" not in waits.selected.profile.versions:
        advice += " It may also be nnx.jit's own work, which `nnxprof.trace` tells apart."
    return when, advice


def _read(waits: _Waits) -> tuple[str, str]:
    when = "because the host waits for a result before it starts on the next step"
    if (python_ms := waits.ms("python")) > waits.ms("blocking-read") / 2:
        when += f", so {duration(python_ms)} of Python between calls cannot overlap with it"
    reads = "`float(loss)`, `.item()`, `print` or `.block_until_ready()`"
    if 2 * waits.marked(WAIT).sum() > len(waits.selected.steps):
        reads = "`jax.block_until_ready`"
    return (
        when,
        f"Look for {reads} in the loop. Keep results on the device, and wait for them only every "
        "so many steps.",
    )


def _dispatch(waits: _Waits) -> tuple[str, str]:
    selected, main = waits.selected, main_program(waits.selected)
    if (kernels_ms := waits.ms("kernels")) > waits.ms("dispatch") / 2:
        return (
            f"while kernels are launched ({duration(kernels_ms)} inside its programs)",
            "They are too short to hide their launches. Use a larger batch, and leave CUDA graphs "
            "on.",
        )
    runs = selected.runs.take(selected.runs.program != NO_PROGRAM)
    first_device = selected.step_of(runs)[runs.device == runs.device.min()]
    calls, cures = int(lower_median(np.bincount(first_device)[distinct(first_device)])), []
    if calls > 1:
        cures.append("put the whole step under one jit")
    if (arguments := _arguments.of(selected.profile.programs[main]) or 0) >= _MANY_ARRAYS:
        cures.append(f"pass fewer than its {arguments:,} arrays, as by stacking equal layers")
    loop = long_loop(selected.where(program=main), 0.5)
    if loop and is_special(loop.path):  # A module's own loop is most likely over its layers.
        cures.append("give its loop more iterations in each call")
    else:
        cures.append("run several steps in one `jax.lax.scan`")
    advice = ", or ".join(cures)
    return f"while JAX launches {plural(calls, 'program')}", f"{advice[0].upper()}{advice[1:]}."


_WORDS = dict(zip(_CAUSES, (_traversal, _pipeline, _read, _dispatch), strict=True))
CHECK = Check(_CAUSES, _find)
