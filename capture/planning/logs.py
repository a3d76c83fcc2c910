"""Keeps XLA's logs from the user. They are written in C++, so `logging` cannot filter them."""

import os
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# All but fatal messages.
_XLA_LOG = re.compile(
    rb"[IWE]\d{4} [\d:.]+ +\d+ \S+:\d+\]|\d{4}-\d\d-\d\d [\d:.]+: [IWE] "
    rb"|WARNING: (All log|Logging before)"
)
_LONGEST_MESSAGE = 1 << 20
_one_at_a_time = threading.RLock()


@contextmanager
def without_xla_logs() -> Iterator[None]:
    """Whatever else is written to standard error meanwhile still arrives."""
    # Unlike a pipe, this keeps each message whole, however many lines it has.
    reading, writing = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with _one_at_a_time, reading, writing:
        real = os.dup(2)

        def forward() -> None:
            while message := reading.recv(_LONGEST_MESSAGE):
                if not _XLA_LOG.match(message):
                    with suppress(OSError):
                        os.write(real, message)

        thread = threading.Thread(target=forward, name="nnxprof-stderr", daemon=True)
        thread.start()
        os.dup2(writing.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real, 2)
            writing.shutdown(socket.SHUT_WR)
            thread.join()
            os.close(real)
