"""A progress bar on standard error, for long work on a terminal."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from nnxprof.processing.base.text import printable

# Less work than this is over before a bar could be read.
_LONG_BYTES = 64 << 20
_LONG_SECONDS = 1.0
_FIRST_LINE_SECONDS, _LATER_LINE_SECONDS = 10.0, 60.0


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function to call with the bytes done so far and the total bytes."""
    began, bar = time.monotonic(), None
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    with ExitStack() as stack:

        def update(done: int, whole: int) -> None:
            nonlocal bar
            is_long = whole > _LONG_BYTES or time.monotonic() - began > _LONG_SECONDS
            if bar is None and on_terminal and is_long:
                from rich.console import Console
                from rich.progress import Progress

                bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
                stack.enter_context(bar).add_task(title)
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done, total=whole)

        yield update


@contextmanager
def elapsed_time(suffix: str) -> Iterator[Callable[[str], None]]:
    """Show the time taken by work of unknown length. Yield a function that takes each stage's name.

    A terminal gets one line that counts the seconds. A notebook or a log gets a line now and then.
    """
    began, stage, done = time.monotonic(), "Starting", threading.Event()
    stream = sys.stderr
    on_terminal = stream is not None and stream.isatty()

    def show(text: str) -> None:
        with suppress(AttributeError, OSError, ValueError):
            stream.write(f"\r\x1b[K{text}" if on_terminal else text and f"{text}\n")
            stream.flush()

    def count() -> None:
        pause, shown = _LONG_SECONDS if on_terminal else _FIRST_LINE_SECONDS, False
        while not done.wait(pause):
            show(f"nnxprof: {printable(stage)} {suffix}, {time.monotonic() - began:.0f} s so far")
            pause, shown = pause if on_terminal else _LATER_LINE_SECONDS, True
        if shown:
            show("")

    def enter(name: str) -> None:
        nonlocal stage
        stage = name

    thread = threading.Thread(target=count, name="nnxprof-progress", daemon=True)
    thread.start()
    try:
        yield enter
    finally:
        done.set()
        thread.join()
