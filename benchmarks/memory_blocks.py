"""What a block of `nnxprof.memory` costs, and what finding a program's peak adds to reading it."""

import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from harness import print_ratio, side_by_side

import nnxprof
from nnxprof import memory
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import ScopeResolver
from nnxprof.processing.base.speed import without_cycle_collection
from nnxprof.processing.by_module.memory.peak import peak_memory
from nnxprof.processing.loading.capture import open_capture
from nnxprof.processing.profile.programs import main_program
from nnxprof.processing.program.hlo.read import read_hlo

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.models import gpt_training, train_step

BLOCKS = 200


def empty_blocks(arrays: int, target_ms: float) -> None:
    live = [jax.device_put(np.float32(number)) for number in range(arrays)]

    def blocks() -> None:
        for _ in range(BLOCKS):
            with memory.profile_context("empty"):
                pass

    blocks()
    (seconds,) = side_by_side(blocks)
    work = f"an empty block, {len(live):,} live arrays, to the aim"
    print_ratio(work, seconds / BLOCKS * 1e3, target_ms, "ms", at_most=1)


def training_steps() -> None:
    step = jax.jit(lambda x: jnp.tanh(x @ x))
    x = step(jnp.ones((1024, 1024)))
    measured = memory.profile_function(step)
    ours, plain = side_by_side(
        lambda: [measured(x) for _ in range(10)],
        lambda: [step(x).block_until_ready() for _ in range(10)],
    )
    print_ratio("a step in a block, to one that is waited for", ours * 100, plain * 100, "ms", 1.1)


def growth() -> None:
    profiler = memory.JAXProfiler()

    def resident_mb_after(steps: int) -> float:
        profiler.profile_training(abs, range(steps))
        return psutil.Process().memory_info().rss / 1e6

    early, late = resident_mb_after(5_000), resident_mb_after(95_000)
    print_ratio("the process after 100,000 steps, to 5,000", late, early, "MB", at_most=1.01)


def peak_of_a_program() -> None:
    with tempfile.TemporaryDirectory() as logdir:
        arguments = gpt_training(layers=8)
        with nnxprof.trace(logdir):
            train_step(*arguments)
        capture = open_capture(logdir, use_disk_cache=False)
        proto = capture.program(main_program(capture.everything)).hlo_proto

    def read_and_place(with_peak: bool) -> None:
        with without_cycle_collection():
            program = read_hlo(proto)
            attributor = OpAttributor(program, ScopeResolver())
            for op in program.entry.ops:
                attributor.shares(op)
            if with_peak:
                peak_memory(proto, program, attributor)

    ours, plain = side_by_side(lambda: read_and_place(True), lambda: read_and_place(False))
    work = f"reading {len(read_hlo(proto).ops):,} instructions with the peak, to without"
    print_ratio(work, ours, plain, "s", at_most=2)


if __name__ == "__main__":
    growth()
    empty_blocks(1_000, target_ms=1)
    training_steps()
    peak_of_a_program()
