"""The findings on the host in words: waits and compilation. No advice is what the run does."""

from collections.abc import Iterator

from nnxprof.processing.base.units import duration, plural, size
from nnxprof.processing.findings.model import HostWait, Recompilation, SlowCompilation
from nnxprof.processing.format.record import CauseKind

_MANY_ARRAYS = 50
_READS = {
    "value": "`float(loss)`, `.item()`, `print` or `.block_until_ready()`",
    "barrier": "`jax.block_until_ready`",
}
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


def wait_message(wait: HostWait) -> str:
    when, advice = {
        "nnx-traversal": _traversal,
        "input-pipeline": _pipeline,
        "blocking-read": _read,
        "dispatch": _dispatch,
    }[wait.work](wait)
    where = f" of {wait.host}" if wait.host else ""
    idle = f"The device{where} is idle for {duration(wait.at_stake_ms)} in a typical step"
    return f"{idle} {when}. {advice}"


def _traversal(wait: HostWait) -> tuple[str, str]:
    split = "`nnx.split` the model and optimizer before the loop and use `jax.jit`"
    if wait.is_bound:
        return "while nnx.jit reads and updates the bound variables", f"To be rid of that, {split}."
    return (
        "while nnx.jit walks the graph of its arguments",
        "Walk it once: bind them with `nnx.jit_partial(step, model, optimizer, graph=False)` or "
        f"`nnx.cached_partial`, or {split}.",
    )


def _pipeline(wait: HostWait) -> tuple[str, str]:
    when = "while Python runs between calls, most likely for the next batch"
    advice = "Prepare batches ahead in other threads or processes, and `jax.device_put` them there."
    if wait.put_ms > wait.at_stake_ms / 4:
        when += f" ({duration(wait.put_ms)} of it copying to the device)"
    if wait.read:
        advice += " A part would overlap with the step if the host did not wait for its result."
    if not wait.is_marked:
        advice += " It may also be nnx.jit's own work, which `nnxprof.trace` tells apart."
    return when, advice


def _read(wait: HostWait) -> tuple[str, str]:
    when = "because the host waits for a result before it starts on the next step"
    if wait.python_ms > wait.at_stake_ms / 2:
        when += f", so {duration(wait.python_ms)} of Python between calls cannot overlap with it"
    return (
        when,
        f"Look for {_READS[wait.read or 'value']} in the loop. Keep results on the device, and "
        "wait for them only every so many steps.",
    )


def _dispatch(wait: HostWait) -> tuple[str, str]:
    calls, cures = round(wait.calls), []
    if calls > 1:
        cures.append("put the whole step under one jit")
    if (wait.arguments or 0) >= _MANY_ARRAYS:
        cures.append(f"pass fewer than its {wait.arguments:,} arrays, as by stacking equal layers")
    if wait.is_looped:
        cures.append("give its loop more iterations in each call")
    else:
        cures.append("run several steps in one `jax.lax.scan`")
    advice = ", or ".join(cures)
    return f"while JAX launches {plural(calls, 'program')}", f"{advice[0].upper()}{advice[1:]}."


def recompilation_message(found: Recompilation) -> str:
    times = "once" if found.times == 1 else f"{found.times:,} times"
    kind = found.example.kind or "unknown"
    cause = "" if kind == "unknown" else f". The cause: {found.example.cause}"
    return (
        f"{found.function} compiled again {times}, for {duration(found.total_ms)} in all "
        f"({duration(found.at_stake_ms)} a step){cause}. "
        + (_EAGER_CURE if found.example.is_jaxs else _CURES[kind])
    )


def slow_compilation_message(found: SlowCompilation) -> str:
    x = found.compilation
    last = "reading JAX's cache" if x.cached else "in XLA"
    times = (
        f"{x.function or 'A function'} took {duration(x.total_ms)} to compile: "
        f"{duration(x.trace_ms)} tracing, {duration(x.lower_ms)} lowering and "
        f"{duration(x.compile_ms)} {last}."
    )
    return " ".join([times, *_slow_causes(found)])


def _slow_causes(found: SlowCompilation) -> Iterator[str]:
    x = found.compilation
    if found.has_large_constants:
        yield (
            f"It closes over {size(x.constant_bytes)} of arrays (the largest is "
            f"{x.largest_constant}), which become constants of the program. Pass them as arguments."
        )
    if found.slow_to_trace:
        modules = ", ".join(f"{path} ({duration(ms)})" for path, ms in found.slow_to_trace)
        yield f"Most of it is Python in {modules}. Move that out, or make a loop there a `scan`."
    if found.unrolled:
        layers, count = found.unrolled
        yield f"Most ops are in {count:,} equal layers, {layers}, which `nnx.scan` compiles once."
    if not (found.has_large_constants or found.slow_to_trace or found.unrolled) and found.most_ops:
        modules = ", ".join(f"{path} ({share:.0%})" for path, share in found.most_ops)
        yield f"The modules with most ops are {modules}."
    if not (found.uses_cache or x.cached) and x.compile_ms > x.total_ms / 2:
        yield "With `JAX_COMPILATION_CACHE_DIR` set, later runs skip XLA's part."
