"""The command line. Each command is a module with `add_arguments` and `run`."""

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence

from nnxprof.processing.base.errors import NnxprofError
from nnxprof.processing.base.text import printable
from nnxprof.processing.base.version import VERSION

_COMMANDS = {
    "demo": "train a small transformer under capture, and show it",
    "run": "profile a script with no edit",
    "plan": "predict a script's training step on other hardware",
    "report": "print a capture's time, FLOPs and memory by module",
    "diff": "compare two captures",
    "ir": "print the HLO that ran for a module",
    "graph": "print the dataflow between modules",
}


def program() -> int:
    """Run `main` as the whole process, which lets us tune global settings for the command."""
    only_reads = sys.argv[1:2] not in (["run"], ["plan"], ["demo"])
    if only_reads:
        # Reading needs no threads for linear algebra, and makes next to no cyclic garbage.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        gc.set_threshold(5_000_000)
    status = main()
    if only_reads:
        gc.freeze()  # This spares Python a last collection over all objects at exit.
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 a regression, 2 bad usage or unreadable input."""
    argv = sys.argv[1:] if argv is None else list(argv)
    arguments = _parser(argv[:1]).parse_args(argv)
    if arguments.command not in ("run", "plan") and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit its encoding.
    return status_of(lambda: arguments.handler(arguments))


def status_of(command: Callable[[], int]) -> int:
    """Run `command`, and turn the errors that users can cause into a message and an exit status."""
    try:
        status = command()
        sys.stdout.flush()
    except NnxprofError as error:
        print("nnxprof:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    except BrokenPipeError:  # As in `nnxprof report logs | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    return status


def _parser(chosen: Sequence[str]) -> argparse.ArgumentParser:
    # An abbreviated flag would become part of the interface, and block later flags.
    parser = argparse.ArgumentParser(
        "nnxprof",
        description="Per-module time, FLOPs and memory for Flax models.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"nnxprof {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, allow_abbrev=False)
        if name in chosen:  # Some commands import JAX, which the others must not wait for.
            module = importlib.import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(handler=module.run)
    return parser
