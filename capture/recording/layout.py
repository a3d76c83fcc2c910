"""The names of a capture's folder and files, which the processes of one job agree on.

Often only some of the processes record, so there is no collective and no barrier. They share a
numbered list in the job's key-value store, where the first value for a key wins. A process that
saves describes what it ran, and goes down the list. It joins the first capture that it is not in
yet and that is the same, or else adds its own.

    process 0 records eval:      the list is empty, so it adds capture 1.
    process 1 records training:  capture 1 ran another function, so it adds capture 2.
    process 0 records training:  it is in capture 1 already, and joins capture 2.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import socket
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax

from nnxprof.capture.internals import private_jax
from nnxprof.capture.recording.folders import Folder, new_name
from nnxprof.processing.loading.merge import CLOCK_SKEW_S, Work

# By logdir, the numbers of the captures that this process is in, or can no longer join.
_passed: defaultdict[str, set[int]] = defaultdict(set)


class CaptureName:
    """A capture's folder name. Make it when recording starts, and `choose` when it has ended.

    Processes that share no program may also join one capture by recording one after the other, from
    the same lines of code and within `CLOCK_SKEW_S`.
    """

    def __init__(self, logdir: Folder) -> None:
        self._logdir = str(logdir)
        self.host, self.processes = host_name(), jax.process_count()
        self._local_devices, self._started = jax.local_device_count(), time.time()
        store = private_jax.key_value_store() if self.processes > 1 else None
        self.is_shared, self._place = store is not None, _call_stack()
        self._ended_before: set[int] = set()
        self._expected: set[int] = set()  # The number that goes with `_meanwhile`.
        self._meanwhile = new_name()  # The name to use if there is no store to ask at the end.
        if store:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._look_ahead(store)

    def _look_ahead(self, store: private_jax.KeyValueStore) -> None:
        for number in self._open_numbers():
            if (text := store.get(self._key(number))) is None:
                self._expected = {number}
                self._meanwhile = store.first(self._key(f"{number}/name"), self._meanwhile)
                return
            if self._started - json.loads(text)["ended"] > CLOCK_SKEW_S:
                _passed[self._logdir].add(number)
            self._ended_before.add(number)

    def choose(self, work: Work | None, most_devices: int) -> str:
        """`most_devices` is the size of the largest program that this process compiled."""
        store = private_jax.key_value_store()  # None after a shutdown.
        if store and work:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                return self._join(store, work, most_devices)
        _passed[self._logdir] |= self._expected
        return self._meanwhile

    def _join(self, store: private_jax.KeyValueStore, work: Work, most_devices: int) -> str:
        own = json.dumps({"work": work, "place": self._place, "ended": time.time()})
        for number in self._open_numbers():
            text = store.first(self._key(number), own)
            if text == own or self._is_same(number, json.loads(text), work, most_devices):
                break
        _passed[self._logdir].add(number)
        return store.first(self._key(f"{number}/name"), new_name())

    def _is_same(self, number: int, entry: dict[str, Any], work: Work, most_devices: int) -> bool:
        if work.differs_from(Work(*entry["work"])):
            return False
        if number not in self._ended_before:
            return True
        # Hosts that run a program together cannot record it one after the other.
        is_independent = most_devices <= self._local_devices
        return bool(is_independent and entry["place"] == self._place)

    def _open_numbers(self) -> Iterator[int]:
        return (x for x in itertools.count(1) if x not in _passed[self._logdir])

    def _key(self, name: int | str) -> str:
        return f"nnxprof/{self._logdir}/{name}"


def _call_stack() -> str:
    """A hash of the call stack, equal in two processes that came here by the same lines."""
    lines = [(os.path.basename(x.f_code.co_filename), n) for x, n in traceback.walk_stack(None)]
    return hashlib.sha256(ascii(lines).encode()).hexdigest()


def host_name() -> str:
    """This process's name in a capture, which is also that of its files."""
    name = re.sub(r"[:/\\]", "_", socket.gethostname())
    return f"{name}-{jax.process_index()}" if jax.process_count() > 1 else name


def is_this_hosts(file: str) -> bool:
    """Whether JAX's profiler, or ours, would give this process's trace such a name."""
    return file.endswith((f"/{socket.gethostname()}.xplane.pb", f"/{host_name()}.xplane.pb"))
