"""Runs a Python script or module under capture, then prints its module table.

The script keeps its arguments, output and exit status.
"""

import argparse
import contextlib
import math
import os
import threading
import time

from nnxprof._api.profile import load
from nnxprof._cli.arguments import whole_number
from nnxprof._cli.script import add_script, exit_status, script_to_run
from nnxprof.capture import say
from nnxprof.capture.recording.folders import writable_logdir
from nnxprof.capture.recording.termination import saving_on_termination
from nnxprof.capture.startup import after_importing_jax
from nnxprof.processing.base.errors import NnxprofError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--logdir", default="logs", metavar="DIR", help="where to save the capture (default: logs)")
    add("--delay", type=_seconds, default=0.0, metavar="S", help="seconds to run before recording")
    add("--duration", type=_seconds, metavar="S", help="seconds to record (default: to the end)")
    add("--skip", type=whole_number, metavar="N", help="steps to run before recording")
    add("--steps", type=whole_number, metavar="M", help="steps to record (default: to the end)")
    add_script(parser)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def run(arguments: argparse.Namespace) -> int:
    delay, counts = arguments.delay or None, (arguments.skip, arguments.steps)
    is_counted = counts != (None, None)
    if is_counted and (delay, arguments.duration) != (None, None):
        raise NnxprofError("Choose a stretch by --skip and --steps, or by --delay and --duration.")
    if arguments.steps == 0:
        raise NnxprofError("--steps 0 would record nothing. Give 1 or more.")
    program = script_to_run(arguments)
    logdir = writable_logdir(arguments.logdir)
    start = None if delay is None else time.monotonic() + delay
    windows, ending, process = [], threading.Event(), os.getpid()

    def open_window() -> None:
        from nnxprof.capture.recording.window import Stretch, Window

        windows.append(Window(logdir, Stretch(start, arguments.duration, *counts), ending))

    with saving_on_termination(lambda: all(window.save_now() for window in windows), ending):
        after_importing_jax(open_window)
        status = exit_status(program)
        if process != os.getpid():  # A forked child has ended.
            return status
        folder = windows[0].close() if windows else None

    if ending.is_set():  # Do not spend the scheduler's grace period on a table.
        return status
    if folder:
        try:
            print(load(str(folder)), flush=True)
        except (NnxprofError, OSError, ValueError) as error:  # The script may have closed stdout.
            say(str(error))
    elif start and time.monotonic() < start:
        say("Nothing was recorded: the script ended before --delay had passed. Lower it.")
    elif windows and is_counted:
        say("Nothing was recorded.")
    else:
        say("Nothing was recorded. The script has to run JAX in its own process.")
    return status
