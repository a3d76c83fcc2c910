"""Trains a small transformer under capture, prints its module table and serves TensorBoard."""

import argparse
import contextlib
import threading

from nnxprof.capture import say
from nnxprof.processing.base.errors import NnxprofError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--logdir", default="logs/demo", metavar="DIR", help="where to save (default: logs/demo)")
    add("--port", type=int, help="TensorBoard's port (default: the first free one from 6006)")
    add("--no-serve", action="store_true", help="stop after the table")


def run(arguments: argparse.Namespace) -> int:
    if arguments.port is not None and not 0 <= arguments.port < 1 << 16:
        raise NnxprofError(f"There is no port {arguments.port}. Give one from 0 to 65535.")
    say("training a small transformer")
    from nnxprof._cli.demo_model import train

    print(train(arguments.logdir).profile, flush=True)
    if not arguments.no_serve:
        _serve(arguments.logdir, arguments.port)
    return 0


def _serve(logdir: str, port: int | None) -> None:
    from tensorboard import program

    board = program.TensorBoard()
    board.configure(logdir=logdir, host="127.0.0.1", port=port, load_fast="false")
    try:
        url = board.launch()
    except program.TensorBoardServerException as error:
        raise NnxprofError(f"{error.msg}. Choose another with --port.") from error
    say(f"TensorBoard is at {url}#nnxprof (Ctrl-C stops it)")
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
