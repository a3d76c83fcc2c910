"""The frameworks whose modules are named. A new one is added here."""

import importlib

from nnxprof.capture.frameworks.equinox import Equinox
from nnxprof.capture.internals.features import imported
from nnxprof.capture.naming.framework import Framework

NAMES = "NNX, Linen or Equinox"
# This list grows as the program imports Flax.
FRAMEWORKS: list[Framework] = [Equinox()]

_waiting = {"flax.linen": ("linen", "LINEN"), "flax.nnx": ("nnx", "NNX")}


def find_frameworks() -> None:
    for library in [name for name in list(_waiting) if imported(name)]:
        if found := _waiting.pop(library, None):  # Another thread may have been first.
            file, name = found
            FRAMEWORKS.insert(0, getattr(importlib.import_module(f"{__package__}.{file}"), name))
