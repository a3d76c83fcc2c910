"""The names of a capture's folder and files, which the processes of one run agree on."""

import re
import socket
import time
from collections import Counter

import jax

from nnxprof.capture.internals import private_jax
from nnxprof.capture.recording.folders import Folder, unused_name

# Processes that start a capture within this time of one another are taking the same one.
_TOGETHER_S = 120
_joined: Counter[str] = Counter()


def capture_folder(logdir: Folder, session_id: str = "") -> Folder:
    """The folder of a capture that starts now."""
    captures = logdir / "plugins/profile"
    if session_id:
        return captures / session_id
    name = unused_name(captures)
    # No collective and no barrier, since often only some of the processes record.
    while jax.process_count() > 1:
        _joined[str(logdir)] += 1
        key = f"nnxprof/{logdir}/{_joined[str(logdir)]}"
        started, agreed = private_jax.first_proposal(key, f"{time.time()} {name}").split()
        if time.time() - float(started) < _TOGETHER_S:
            return captures / agreed
    return captures / name


def host_name() -> str:
    """This process's name in a capture, which is also that of its files."""
    name = re.sub(r"[:/\\]", "_", socket.gethostname())
    return f"{name}-{jax.process_index()}" if jax.process_count() > 1 else name


def is_this_hosts(file: str) -> bool:
    """Whether JAX's profiler, or ours, would give this process's trace such a name."""
    return file.endswith((f"/{socket.gethostname()}.xplane.pb", f"/{host_name()}.xplane.pb"))
