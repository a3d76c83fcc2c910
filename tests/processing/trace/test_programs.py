"""Events find their program, though the persistent compilation cache changes its id."""

import subprocess
import sys

import nnxprof
from nnxprof.processing.format import record
from nnxprof.processing.xplane.schema import XSpace
from support.traces import Plane, cpu_trace, hlo_proto, op, profile_of, self_times, warning_codes

EVENTS = cpu_trace(op("add.1", at=0, ms=3), hlo=False)  # Of jit_step(-1).

SCRIPT = """
import sys, jax, nnxprof
from flax import nnx

jax.config.update("jax_compilation_cache_dir", "cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
model, x = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), jax.numpy.ones((4, 8))
step = nnx.jit(lambda model, x: model(x))
step(model, x)
with nnxprof.trace(sys.argv[1]):
    step(model, x)
"""


def storing(programs):
    plane = Plane(space := XSpace(), "/host:metadata")
    for name, instruction in programs.items():
        plane.metadata(name, **{"Hlo Proto": hlo_proto(name, [instruction])})
    return EVENTS + space.SerializeToString()


def test_a_program_of_another_name_is_not_taken_for_its_id():
    trace = storing({"jit_other(-1)": op("add.1", "Wrong"), "jit_step(5)": op("add.1", "Right")})

    assert self_times(trace) == {"Right": 3}


def test_of_namesakes_the_one_with_the_events_ops_ran():
    trace = storing({"jit_step(-1)": op("dot.2", "Wrong"), "jit_step(5)": op("add.1", "Right")})

    assert self_times(trace) == {"Right": 3}


def test_the_twin_with_scopes_ran_only_where_ids_may_be_stale():
    trace = storing({"jit_step(-1)": op("add.1", ""), "jit_step(-2)": op("add.1", "[Net]")})

    assert self_times(trace + record.encode(record.Record(persistent_cache=True))) == {"Net": 3}
    assert self_times(trace + record.encode(record.Record())) == {"[outside modules]": 3}


def test_a_program_that_is_not_stored_is_not_guessed():
    profile = profile_of(storing({"jit_step(5)": op("dot.2", "Wrong")}))

    assert (list(profile.modules), warning_codes(profile)) == (["[unattributed]"], ["no-hlo"])


def test_a_second_process_with_a_warm_cache_has_the_same_modules(tmp_path):
    for logdir in ("cold", "warm"):
        subprocess.run([sys.executable, "-c", SCRIPT, logdir], cwd=tmp_path, check=True)

    cold, warm = (nnxprof.load(tmp_path / logdir) for logdir in ("cold", "warm"))
    assert warm.modules["Linear"].flops == cold.modules["Linear"].flops > 0
    assert (warm.coverage, warm.warnings) == (1, [])
    assert "dot" in warm.ir("Linear")
