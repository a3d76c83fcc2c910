"""`recompilation`: a function compiled again in the capture.

A compilation at a function's first call is no finding: it is the first of all, or the one that gave
the function module names. Nor are the ops that build a model, which compile once for each shape.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from nnxprof.processing.base.tables import split, unique
from nnxprof.processing.base.units import duration
from nnxprof.processing.findings.check import LEAST_STEPS, Check, Finding, Unclaimed
from nnxprof.processing.format.record import CauseKind, CompilationRecord
from nnxprof.processing.profile.model import ACTIVITIES, NO_PROGRAM
from nnxprof.processing.profile.programs import (
    compilation_records,
    function_key,
    main_program,
    namesakes,
)
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.profile.steps import mean_step
from nnxprof.processing.profile.summary import summary

_LEAST_SHARE = 0.02  # Of the capture's time.
_CURES: dict[CauseKind, str] = {
    "shape": "Pad inputs to one shape or a few, and drop or pad the last batch.",
    "dtype": "Cast it to one dtype before the call.",
    "weak-type": "A Python number is weakly typed, and an array is not. Give it a dtype from the "
    "start, as in `jnp.asarray(0.0, jnp.float32)`.",
    "sharding": "`jax.device_put` it to one sharding before the first call, or pass "
    "`in_shardings` and `out_shardings` to jit.",
    "static": "Each new static value compiles. Pass a number as an ordinary argument, and give a "
    "static object `__eq__` and `__hash__`.",
    "attribute": "A module's plain attributes are static. Keep one that changes in an "
    "`nnx.Variable`. A switch such as `eval()` compiles only once for each of its states.",
    "structure": "Keep the keys, lengths and `None`s of the arguments the same in every call, and "
    "pass them in the same way.",
    "function": "jit knows a function by its identity. Jit it once, outside the loop, and pass "
    "what it closes over as arguments.",
    "settings": "Set the mesh and JAX's options before the first call, and leave its caches alone.",
    "unknown": "`JAX_EXPLAIN_CACHE_MISSES=1` logs why, and `nnxprof.trace` records it.",
}
_EAGER_CURE = (
    "It is an op of JAX that runs outside jit, and compiles for each shape. Prepare batches with "
    "NumPy, or give them one shape."
)


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """Report each function on the host where it compiled longest. Eager code gets a warning."""
    profile, selection, step = selected.profile, selected.selection, mean_step(selected)
    if not step or any(host.is_eager for host in profile.hosts):
        return
    spans, everything = profile.host_spans, Selected(profile)
    hosts = set(spans.host[spans.kind == ACTIVITIES.index("compile")].tolist())
    own = {record.function for record in compilation_records(selected)}
    found = [
        (sum(record.total_ms for record in repeats), len(repeats), example)
        for host in hosts
        if selection.host in (None, host)
        for repeats, example in _of_host(everything, host)
        if selection.program is None or example.function in own
    ]
    longest = {each[2].function: each for each in sorted(found, key=lambda each: each[0])}
    for total_ms, count, example in longest.values():
        if total_ms > _LEAST_SHARE * summary(selected).wall_ms:
            # Compiling costs a step only as much as its device waits meanwhile.
            ms, kind = min(total_ms / len(selected.steps), step.idle_ms), example.kind or "unknown"
            times = "once" if count == 1 else f"{count:,} times"
            cause = "" if kind == "unknown" else f". The cause: {example.cause}"
            cure = _EAGER_CURE if example.is_jaxs else _CURES[kind]
            message = (
                f"{example.function} compiled again {times}, for {duration(total_ms)} in all "
                f"({duration(ms)} a step){cause}. {cure}"
            )
            yield Finding("recompilation", message, ms)


def _of_host(
    everything: Selected, host: int
) -> Iterator[tuple[list[CompilationRecord], CompilationRecord]]:
    """Yield each function's recompilations, and the first that has their most common cause."""
    profile, main = everything.profile, main_program(everything)
    if main == NO_PROGRAM:
        return
    spans = profile.host_spans.take(profile.host_spans.host == host)
    calls = spans.take(spans.kind == ACTIVITIES.index("dispatch"))
    first_call_end = np.full(len(profile.labels), np.inf)
    np.minimum.at(first_call_end, calls.label, calls.end_ms)
    runs = everything.where(host=host).runs
    launches = np.fmin(runs.launch_ms, runs.start_ms)
    is_main = np.isin(runs.program, namesakes(profile, main))
    under_way = launches[is_main].min(initial=np.inf)
    again = spans.take(
        (spans.kind == ACTIVITIES.index("compile"))
        & (spans.start_ms >= np.maximum(first_call_end[spans.label], under_way))
    )
    records: dict[str, list[CompilationRecord]] = defaultdict(list)
    for record in profile.hosts[host].compilations:
        records[record.function].append(record)
    users = {function_key(name) for name, own in records.items() if not own[0].is_jaxs}
    program = profile.programs[main]
    has_loop = (
        profile.steps_marked or program.model_flops or function_key(program.function) in users
    )
    in_order = np.argsort(launches)
    following = np.searchsorted(launches[in_order], again.end_ms).clip(max=len(runs) - 1)
    step = runs.step[in_order[following]]  # The step that each compilation held up.

    for rows in split(again.label):
        function = profile.labels[again.label[rows[0]]]
        repeats = [record for record in records[function][-len(rows) :] if record.cause]
        is_habit = has_loop and len(unique(step[rows])) >= LEAST_STEPS
        if not repeats or (repeats[0].is_jaxs and not is_habit):
            continue
        [(kind, _)] = Counter(record.kind for record in repeats).most_common(1)
        if kind != "function" or len(repeats) > 1:  # One factory may well make two functions.
            yield repeats, next(record for record in repeats if record.kind == kind)


CHECK = Check(("recompilation",), _find, is_about_time=False)
