"""Arguments and output that several commands share."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.text import printable
from nnxprof.report.terminal.lines import Text, plain, styled

PATH_HELP = "a logdir (its newest capture), a capture's folder or an xplane file, a URL, or -"


def whole_number(argument: str) -> int:
    if not argument.isdecimal():
        raise argparse.ArgumentTypeError(f"{argument!r} is not a whole number from 0")
    return int(argument)


def add_cache(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--no-cache", action="store_true", help="neither use nor fill the cache")


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write here, not to standard output")


def write(result: str | bytes | Sequence[Text], output: str | None) -> None:
    """Writes a command's result to the file `output`, or to standard output."""
    on_terminal = output is None and sys.stdout.isatty()
    if not isinstance(result, str | bytes):
        result = styled(result) if on_terminal else plain(result)
    if isinstance(result, str) and not result.endswith("\n"):
        result += "\n"
    if output is not None:
        _write_file(output, result.encode(errors="replace") if isinstance(result, str) else result)
    elif isinstance(result, str):
        sys.stdout.write(result)
    elif on_terminal:
        raise NnxprofError("This format is binary. Give a file to write it to with -o FILE.")
    else:
        sys.stdout.buffer.write(result)


def warn(warnings: Iterable[Notice]) -> None:
    for notice in warnings:
        print(f"nnxprof: warning: {printable(notice.message)}", file=sys.stderr)


def _write_file(output: str, content: bytes) -> None:
    if output.endswith((".xplane.pb", ".xplane.pb.gz")):
        raise NnxprofError(f"{output} is the name of a trace. Give another file to write to.")
    try:
        Path(os.path.expanduser(output)).write_bytes(content)
    except OSError as error:
        raise NnxprofError(
            f"Cannot write {output} ({error.strerror}). Check that its folder exists and has room."
        ) from error
