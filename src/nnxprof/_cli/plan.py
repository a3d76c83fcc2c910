"""Plans a script's training step for hardware that need not be here.

The script sets itself up on CPU devices that pass for the target's. Its first jitted function that
takes a gradient, or the one that --function names, is planned and never run. The process ends
there, with none of the script's clean-up.
"""

import argparse
import functools
import os
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from nnxprof._cli import status_of
from nnxprof._cli.arguments import add_output, whole_number, write
from nnxprof._cli.report import FORMATS, show
from nnxprof._cli.script import add_script, exit_status, script_to_run
from nnxprof.capture import say
from nnxprof.capture.planning.environment import require_compiler
from nnxprof.capture.planning.halting import Halt
from nnxprof.capture.recording.folders import writable_logdir
from nnxprof.capture.startup import after_importing_jax
from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.text import listed
from nnxprof.processing.hardware.targets import find_target

if TYPE_CHECKING:
    from nnxprof.capture.planning.script import Step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--on", required=True, metavar="TARGET", help="the hardware, such as 8xH100 or v6e-16")
    add("--tune", action="store_true", help="try changes, and list those that pay")
    add("--function", metavar="NAME", help="plan this jitted function, such as decode_step")
    add(
        "--add-remat",
        action="append",
        metavar="auto|PATH=POLICY",
        help="plan with remat: auto, or such as 'LM/blocks.*=dots', once for each path",
    )
    add("--tokens-per-step", type=whole_number, metavar="N", help="of all devices, for tokens/s")
    add("--examples-per-step", type=whole_number, metavar="N", help="likewise, for examples/s")
    add("--logdir", metavar="DIR", help="also save the plan here")
    add("--format", choices=FORMATS, default="text", help="with --tune, of the best plan")
    add_output(parser)
    add_script(parser)


def run(arguments: argparse.Namespace) -> int:
    target, add_remat = find_target(arguments.on), _remat(arguments.add_remat or [])
    program = script_to_run(arguments)
    require_compiler(target)
    logdir = arguments.logdir and writable_logdir(arguments.logdir)
    os.environ["JAX_PLATFORMS"] = "cpu"  # For the processes that the script starts.
    halt = Halt()
    if arguments.format != "text":
        os.dup2(2, 1)  # What the script prints must not mix with the result. `halt` undoes this.
    output = arguments.output and os.path.abspath(os.path.expanduser(arguments.output))
    seen: list[str] = []  # The script's jitted functions.

    def plan(find_step: "Callable[[], Step]") -> int:
        from nnxprof._api.planning import plan_request, step_counts
        from nnxprof._api.tuning import tune_request
        from nnxprof.capture.planning.script import request_for

        counts = step_counts(arguments.tokens_per_step, arguments.examples_per_step)
        step = find_step()
        say(f"planning {step.source}")
        request, result = request_for(step, target, counts), None
        if arguments.tune:
            halt.let_one_interrupt_through()
            result = tune_request(request, add_remat, None)
        planned = result.best if result else plan_request(request, add_remat)
        if logdir:
            say(f"saved the plan in {(result or planned).save(str(logdir))}")
        if result and arguments.format == "text":
            write(result._lines(), output)
        else:
            show(planned._capture, arguments.format, output)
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

        def end(find_step: "Callable[[], Step]") -> NoReturn:
            end_with(functools.partial(plan, find_step))

        watch_for_step(target, arguments.function, end, seen)

    after_importing_jax(watch)
    if status := exit_status(program):
        # The script may have failed only for lack of the target, so its clean-up must not save.
        end_with(lambda: status)
    missed = "with no training step: no jitted function that takes a gradient was called or lowered"
    if arguments.function:
        missed = f"with no call of a jitted {arguments.function} from outside any other jit"
    names = f"It has called {listed(list(dict.fromkeys(seen)), 8)}. " * bool(seen)
    raise NnxprofError(f"The script ended {missed}. {names}Name the one to plan with --function.")


def _remat(given: list[str]) -> str | dict[str, str]:
    if given == ["auto"]:
        return "auto"
    if wrong := [each for each in given if "=" not in each]:
        raise NnxprofError(
            f"--add-remat {wrong[0]} is not usable. Give auto alone, or such as 'LM/blocks.*=full'."
        )
    return {path: policy for path, _, policy in (each.rpartition("=") for each in given)}
