"""Plans a script's training step for hardware that need not be here.

The script sets itself up on as many CPU devices as the target has. Its first jitted function that
takes a gradient is planned and never run, and then the script ends.
"""

import argparse
import contextlib
import os
from typing import Any

from nnxprof._api.profile import Profile
from nnxprof._cli.arguments import whole_number
from nnxprof._cli.script import add_script, exit_status, once_jax_is_imported, script_to_run
from nnxprof.capture import say
from nnxprof.capture.recording.folders import writable_logdir
from nnxprof.processing.errors import NnxprofError
from nnxprof.processing.targets import find_target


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
    if arguments.logdir:
        writable_logdir(arguments.logdir)
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(target.devices))
    plans: list[Profile] = []
    catchers = []

    def plan(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from nnxprof._api.planning import plan_request, step_counts
        from nnxprof.capture.inspection.targets import as_target
        from nnxprof.capture.planning.plan import Request

        counts = step_counts(arguments.tokens_per_step, arguments.examples_per_step)
        request = Request(
            lambda: as_target(step, args, kwargs, None, None), (args, kwargs), target, counts
        )
        plans.append(plan_request(request, add_remat))

    with contextlib.ExitStack() as hooks:

        def watch() -> None:
            from nnxprof.capture.internals.hooks import installed
            from nnxprof.capture.planning.script import StepCatcher

            catchers.append(StepCatcher(plan))
            hooks.enter_context(installed([catchers[0].hook()]))

        with once_jax_is_imported(watch):
            status = exit_status(program)
    if catchers and catchers[0].error:
        raise catchers[0].error
    if not plans and status:
        return status
    if not plans:
        raise NnxprofError(
            "The script ended with no training step: no jitted function that takes a gradient "
            "was called or lowered. To plan any other function, give it to `nnxprof.plan`."
        )
    print(plans[0], flush=True)
    if arguments.logdir:
        say(f"saved the plan in {plans[0].save(arguments.logdir)}")
    return 0


def _remat(given: list[str]) -> str | dict[str, str]:
    if given == ["auto"]:
        return "auto"
    if wrong := [each for each in given if "=" not in each]:
        raise NnxprofError(
            f"--add-remat {wrong[0]} is not usable. Give auto alone, or such as 'LM/blocks.*=full'."
        )
    return {path: policy for path, _, policy in (each.rpartition("=") for each in given)}
