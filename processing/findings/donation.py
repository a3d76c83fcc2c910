"""`no-donation` and `unusable-donation`: state is held twice, as an argument and as a result."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from nnxprof.processing.base.units import duration, plural, size
from nnxprof.processing.findings.cache_copies import caches_of
from nnxprof.processing.findings.check import Check, Evidence, Finding, Ran, Unclaimed, shared
from nnxprof.processing.profile.model import NO_PROGRAM
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.profile.selected import Selected
from nnxprof.processing.program.arguments import whole_argument
from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Op, Shape

if TYPE_CHECKING:
    from nnxprof.processing.by_module.memory.peak import Life

_LEAST_BYTES, _ALWAYS_BYTES = 32 << 20, 512 << 20
_LEAST_MEMORY = 0.1
_LEAST_TIME = 0.05
_SEARCHED = 200  # Arrays, from any one output.
_LEAST_UNUSABLE_BYTES, _LEAST_UNUSABLE = 1 << 20, 0.02


class _Unusable(NamedTuple):
    """A donated argument whose buffer no result could take."""

    name: str
    path: str | None
    shape: Shape
    result: Shape  # Of the result that it was most likely meant for.


@shared
def undonated(ran: Ran) -> list["Life"]:
    """Return the outputs that are new state, but do not reuse the old state's buffers."""
    if not (peak := ran.opened.peak):
        return []
    free = Counter(x.shapes[0] for x in ran.program.arguments if x.shapes and x not in ran.donated)
    outputs = [x for x in peak.lives if x.held.role == "output" and x.shape.dims and free[x.shape]]
    carried = {x.start.shapes[0] for x in caches_of(ran) if x.is_returned} if outputs else ()
    return [
        x
        for x in outputs
        if x.shape in carried or (x.held.value and peak.renews_state(x.held.value))
    ]


@Evidence
def renewed(ran: Ran) -> dict[str, tuple[int, int]]:
    """Return the bytes of each argument of a plan that could still be donated, and all its bytes.

    XLA gives a donated buffer to any result of its shape, so every result is looked at.
    """
    if not ran.opened.plan or not (peak := ran.opened.peak):
        return {}
    root, found = ran.program.entry.root, dict[str, tuple[int, int]]()
    is_tuple = root.opcode == "tuple" or len(root.shapes) > 1
    results = [Value(root, (n,) * is_tuple) for n in range(len(root.shapes))]
    state = [*filter(peak.renews_state, results), *(x.held.value for x in undonated(ran))]
    replaced = {_replaced_by(x, ran) for x in state if x}
    # A hand-written update has no optimizer phase, so it is known by adding to an argument. A
    # gradient with weight decay also depends on a weight, but never adds to the weight itself.
    if ran.trains and any(_adds_to_an_argument(x, ran) for x in results):
        replaced |= {_replaced_by(x, ran) for x in results}
    replaced -= ran.donated
    for value, (name, _) in peak.arguments.labels.items():
        size, (part, whole) = value.op.shapes[0].bytes, found.get(whole_argument(name), (0, 0))
        found[whole_argument(name)] = part + size * (value.op in replaced), whole + size
    return found


def _adds_to_an_argument(output: Value, ran: Ran) -> bool:
    op = ran.flow.origin(output).op
    sources = (ran.flow.origin(Value(x)).op for x in op.operands if op.shapes[0].dims)
    return op.opcode in ("add", "subtract") and any(x.opcode == "parameter" for x in sources)


def _replaced_by(output: Value, ran: Ran) -> Op | None:
    """Return the nearest argument of its shape behind `output`, not counting a matmul's factors."""
    flow, arguments = ran.flow, set(ran.program.arguments)
    values = [flow.origin(output)]
    for value in values:
        if value.op in arguments and value.shape == values[0].shape:
            return value.op
        operands = value.op.operands[2 * is_matmul(value.op) :] if len(values) < _SEARCHED else ()
        values += [x for x in (flow.origin(Value(x)) for x in operands) if x not in values]
    return None


@Evidence
def _twice(ran: Ran) -> tuple[int, int] | None:
    """Return the bytes of the undonated outputs, and the bytes that donation would free.

    The two differ, because XLA keeps temporaries in an output's space until the output is written.
    """
    if not (peak := ran.opened.peak) or not (twice := {x.held for x in undonated(ran)}):
        return None
    return sum(x.bytes for x in twice), peak.freed_with(
        [x for x in peak.lives if x.held not in twice]
    )


@Evidence
def _is_filter_jit(ran: Ran) -> bool:
    kernels = ran.kernels if undonated(ran) else ()
    stacks = {id(part.stack): part.stack for kernel in kernels for part in kernel.parts}
    return any("_filter_jit" in frame.function for stack in stacks.values() for frame in stack)


@Evidence
def _copies(ran: Ran) -> dict[str, bool]:
    """Find the ops that copy arguments, each with whether those arguments are weights.

    A program may not write to an argument that was not donated, nor return it as it is.
    """
    found = {}
    for op, parts, *_ in ran.kernels:
        if parts and op.operands and all(x.opcode in ("copy", "copy-start") for x in parts):
            sources = [ran.flow.origin(Value(x)).op for x in op.operands]
            if all(x.opcode == "parameter" for x in sources):
                found[op.name] = all(map(ran.opened.is_weight, sources))
    return found


@Evidence
def _unusable(ran: Ran) -> list[_Unusable]:
    """Find donated arguments that were not reused, though a result of a similar shape exists."""
    program, peak = ran.program, ran.opened.peak
    if not peak:
        return []
    found, results = [], Counter(program.entry.root.shapes)
    results.subtract(shape for op in peak.reused for shape in op.shapes)
    for op in (x for x in program.arguments if x in ran.donated):
        if op in peak.reused or (shape := Value(op).shape) is None:
            continue
        free = [x for x, count in results.items() if count > 0 and x != shape]
        alike = [x for x in free if x.dims == shape.dims] or [
            x for x in free if (x.dtype, len(x.dims)) == (shape.dtype, len(shape.dims))
        ]
        if alike:
            results[alike[0]] -= 1
            name, _ = peak.arguments.labels[Value(op)]
            weight = ran.attributor.weight_by_argument.get(name)
            name, path = (weight.name, weight.module) if weight else (name, None)
            found.append(_Unusable(name, path, shape, alike[0]))
    return found


def _find(selected: Selected, unclaimed: Unclaimed) -> Iterator[Finding]:
    """Donation saves memory. The time at stake is only that of copying the arguments."""
    if (number := main_program(selected)) == NO_PROGRAM:
        return
    program = selected.profile.programs[number]
    held, unusable = program.total_bytes, _unusable.of(program) or []
    lost = sum(array.result.bytes for array in unusable)
    if lost >= max(_LEAST_UNUSABLE_BYTES, _LEAST_UNUSABLE * held):
        yield _cannot_reuse(program.function, unusable, lost)
    twice, freed = _twice.of(program) or (0, 0)
    if twice < _LEAST_UNUSABLE_BYTES:
        return
    copies = _copies.of(program) or {}
    ops = unclaimed.named(number, copies)
    ms, weights_ms = unclaimed.ms(ops), unclaimed.ms(op for op in ops if copies[op.name])
    is_slow = ms > _LEAST_TIME * unclaimed.busy_ms
    if twice < max(_LEAST_BYTES, min(_LEAST_MEMORY * held, _ALWAYS_BYTES)) and not is_slow:
        return
    cure = (
        "Pass `donate_argnums` to jit for the arguments that it replaces, such as the model, the "
        "optimizer or the KV cache."
    )
    if weights_ms > ms / 2 and not selected.has_phase("backward"):
        cure = (
            "It returns its weights unchanged, as `nnx.jit` does with every module that it is "
            "given. To serve, use `jax.jit` and return only what changes, or pass `donate_argnums`."
        )
    less = f" The step then needs about {size(freed)} less." * (freed > _LEAST_UNUSABLE * twice)
    if _is_filter_jit.of(program):
        cure = 'Give `eqx.filter_jit` `donate="all"`, and use only the state that comes back.'
    copying = f", and copies it for {duration(ms)} a step" * is_slow
    message = (
        f"{program.function} holds {size(twice)} of state twice, as an argument and as a result "
        f"({twice / held:.0%} of its memory){copying}. {cure}{less}"
    )
    yield Finding("no-donation", message, unclaimed.claim(ops, is_slow))


def _cannot_reuse(function: str, arrays: list[_Unusable], lost: int) -> Finding:
    array = max(arrays, key=lambda each: each.shape.bytes)
    name = f"the {array.name} of {array.path}" if array.path else array.name
    others = f", nor {plural(len(arrays) - 1, 'other array')}" if arrays[1:] else ""
    cure = "Return it in the shape and with the sharding that it came in, as by `out_shardings=`."
    if array.shape.dims == array.result.dims:
        cure = "Cast the result back to the dtype that it came in."
    message = (
        f"{function} cannot reuse {name}{others}, though donated: it comes in as {array.shape} on "
        f"each device, and goes out as {array.result}. So {size(lost)} is held twice. {cure}"
    )
    return Finding("unusable-donation", message, 0.0, array.path)


CHECK = Check(("no-donation", "unusable-donation"), _find, is_about_time=False)
