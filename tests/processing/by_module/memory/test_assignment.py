"""Reading the buffer assignment: against XLA's own heap traces, and when it is damaged."""

import random
from collections import Counter

import jax
import jax.numpy as jnp
import pytest

from nnxprof import NnxprofError
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import ScopeResolver
from nnxprof.processing.by_module.memory.assignment import AssignedHlo
from nnxprof.processing.by_module.memory.peak import peak_memory
from nnxprof.processing.by_module.memory.summary import summarise_memory
from nnxprof.processing.program.dataflow import Dataflow, Value
from nnxprof.processing.program.hlo.read import read_hlo
from nnxprof.processing.program.model import Computation, Op, Program
from nnxprof.processing.xplane.schema import XSpace
from nnxprof.report.data.programs import Memory
from nnxprof.report.terminal.memory import memory_text
from support.heap import TracedHlo, our_peak, xlas_peak


def programs_in(file):
    return {
        entry.value.name: stat.bytes_value
        for plane in XSpace.FromString(file.read_bytes()).planes
        if plane.name == "/host:metadata"
        for entry in plane.event_metadata
        for stat in entry.value.stats
        if stat.bytes_value
    }


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    """The gradient of a conditional in a loop in a loop, which all read one outer array."""

    def nested(x):
        outer = jnp.sin(x @ x)

        def inner(carry, flag):
            return jax.lax.cond(flag, lambda y: jnp.tanh(y @ outer), jnp.cos, carry), None

        def turn(carry, _):
            return jax.lax.scan(inner, carry @ x, jnp.arange(3) > 0)[0], None

        return jax.lax.scan(turn, x, length=2)[0].sum()

    logdir = tmp_path_factory.mktemp("loops")
    x = jnp.ones((64, 64))
    with jax.profiler.trace(logdir):
        jax.jit(jax.grad(nested))(x).block_until_ready()
    programs = programs_in(next(logdir.rglob("*.xplane.pb")))
    return next(proto for name, proto in programs.items() if name.startswith("jit_nested("))


def test_our_lifetimes_give_xlas_peak_in_nested_loops_and_branches(loops):
    assert our_peak(loops) == pytest.approx(xlas_peak(loops), rel=0.01)


def test_our_lifetimes_give_xlas_peak_in_every_real_program(shared_traces):
    files = sorted(shared_traces.glob("*/*.xplane.pb"))
    protos = [proto for file in files for proto in programs_in(file).values()]

    assert len(protos) > 100
    for proto in protos:
        # The heap trace leaves out the small tables of pointers that make up tuples.
        assert our_peak(proto) == pytest.approx(xlas_peak(proto), abs=1024)


def test_a_program_with_no_assignment_has_unknown_memory(loops):
    program = read_hlo(loops)
    attributor = OpAttributor(program, ScopeResolver())

    assert peak_memory(b"", program, attributor) is None
    with pytest.raises(NnxprofError, match="no buffer assignment for nested"):
        summarise_memory("nested", None)


def test_a_buffer_of_an_op_that_does_not_exist_is_a_clear_error(loops):
    message = AssignedHlo.FromString(loops)
    for buffer in message.assignment.buffers:
        buffer.defined_at.instruction_id = -5
    program = read_hlo(loops)

    with pytest.raises(NnxprofError, match="buffers of the program 'jit_nested' are damaged"):
        peak_memory(message.SerializeToString(), program, OpAttributor(program, ScopeResolver()))


@pytest.mark.parametrize(
    ("opcode", "follow"), [("get-tuple-element", Dataflow.origin), ("tuple", Dataflow.uses)]
)
def test_a_loop_that_returns_another_tuple_than_it_takes_is_not_followed_for_ever(opcode, follow):
    carry, start = (Op(name, "parameter", (), attributes={"parameter_number": 0}) for name in "cs")
    root = Op("root", opcode, (), (carry,), attributes={"tuple_index": 0})
    body = Computation("body", [carry, root], root)
    loop = Op("loop", "while", (), (start,), calls=(body,))
    entry = Computation("entry", [start, loop], loop)
    flow = Dataflow(Program("f", entry, [body, entry]))

    with pytest.raises(ValueError, match="endless"):
        follow(flow, Value(root))


def test_random_damage_gives_figures_that_add_up_or_a_clear_error(loops):
    assignment_start = len(TracedHlo.FromString(loops).module)
    outcomes = Counter()
    for seed in range(100):
        rng, damaged = random.Random(seed), bytearray(loops)
        for _ in range(2):
            damaged[rng.randrange(assignment_start * (seed % 2), len(loops))] = rng.randrange(128)
        try:
            program = read_hlo(bytes(damaged))
            memory = summarise_memory(
                "f", peak_memory(bytes(damaged), program, OpAttributor(program, ScopeResolver()))
            )
        except NnxprofError:
            outcomes["refused"] += 1
        else:
            outcomes["read"] += 1
            assert sum(Memory(memory).kinds.values()) == memory.totals.total_bytes
            assert memory_text(memory).startswith("f holds")

    assert min(outcomes["read"], outcomes["refused"]) > 10
