"""Plans a script's training step for hardware that need not be here.

The script sets itself up on CPU devices that pass for the target's. Its first jitted function that
takes a gradient is planned and never run, and the process ends there, with none of the script's
clean-up.
"""

import argparse
import functools
import os
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from nnxprof._cli import status_of
from nnxprof._cli.arguments import whole_number
from nnxprof._cli.script import add_script, exit_status, script_to_run
from nnxprof.capture import say
from nnxprof.capture.planning.environment import require_compiler
from nnxprof.capture.planning.halting import Halt
from nnxprof.capture.recording.folders import writable_logdir
from nnxprof.capture.startup import after_importing_jax
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.hardware.targets import find_target

if TYPE_CHECKING:
    from nnxprof.capture.planning.script import Step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--on", required=True, metavar="TARGET", help="the hardware, such as 8xH100 or v6e-16")
    add(
        "--add-remat",
        action="append",
        metavar="auto|PATH=POLICY",
        help="plan with remat: auto, or such as 'LM/blocks.*=dots', once for each path",
    )
    add("--tokens-per-step", type=whole_number, metavar="N", help="of all devices, for tokens/s")
    add("--examples-per-step", type=whole_number, metavar="N", help="likewise, for examples/s")
    add("--logdir", metavar="DIR", help="also save the plan here")
    add_script(parser)


def run(arguments: argparse.Namespace) -> int:
    target, add_remat = find_target(arguments.on), _remat(arguments.add_remat or [])
    program = script_to_run(arguments)
    require_compiler(target)
    logdir = arguments.logdir and writable_logdir(arguments.logdir)
    os.environ["JAX_PLATFORMS"] = "cpu"  # For the processes that the script starts.
    halt = Halt()

    def plan(find_step: "Callable[[], Step]") -> int:
        from nnxprof._api.planning import plan_request, step_counts
        from nnxprof.capture.planning.script import request_for

        counts = step_counts(arguments.tokens_per_step, arguments.examples_per_step)
        step = find_step()
        say(f"planning {step.source}")
        planned = plan_request(request_for(step, target, counts), add_remat)
        print(planned, flush=True)
        if logdir:
            say(f"saved the plan in {planned.save(str(logdir))}")
        return 0

    def end_with(command: Callable[[], int]) -> NoReturn:
        status = 1
        try:
            halt.stop_the_script()
            status = status_of(command)
        except BaseException:  # The step's own error must not reach the script either.
            traceback.print_exc()
        finally:
            halt.exit(status)

    def watch() -> None:
        from nnxprof.capture.planning.script import watch_for_step

        watch_for_step(target, lambda find_step: end_with(functools.partial(plan, find_step)))

    after_importing_jax(watch)
    if status := exit_status(program):
        end_with(lambda: status)  # It may have failed for want of the target, and would now save.
    raise NnxprofError(
        "The script ended with no training step: no jitted function that takes a gradient "
        "was called or lowered. To plan any other function, give it to `nnxprof.plan`."
    )


def _remat(given: list[str]) -> str | dict[str, str]:
    if given == ["auto"]:
        return "auto"
    if wrong := [each for each in given if "=" not in each]:
        raise NnxprofError(
            f"--add-remat {wrong[0]} is not usable. Give auto alone, or such as 'LM/blocks.*=full'."
        )
    return {path: policy for path, _, policy in (each.rpartition("=") for each in given)}
