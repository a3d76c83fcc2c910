"""A progress bar on standard error, for long work on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

# Less work than this is over before a bar could be read.
_LONG_BYTES = 64 << 20
_LONG_SECONDS = 1.0


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the bytes done and the bytes in all."""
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
