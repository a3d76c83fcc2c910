"""Per-module time, FLOPs and memory for Flax models.

    with nnxprof.trace("logs") as recording:
        train_step(model, optimizer, batch)
    print(recording.profile)

The names in `__all__` are the public surface. Everything else may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nnxprof.capture.startup import prepare_for_jax
from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.version import VERSION as __version__

if TYPE_CHECKING:
    from nnxprof import memory as memory
    from nnxprof._api.comparison import Comparison as Comparison, diff as diff
    from nnxprof._api.graph import Graph as Graph
    from nnxprof._api.inspection import (
        Inspection as Inspection,
        ModuleInfo as ModuleInfo,
        inspect as inspect,
    )
    from nnxprof._api.memory_report import MemoryReport as MemoryReport
    from nnxprof._api.planning import devices as devices, largest as largest, plan as plan
    from nnxprof._api.profile import Profile as Profile, load as load
    from nnxprof._api.recording import (
        Recording as Recording,
        disable as disable,
        enable as enable,
        scopes as scopes,
        trace as trace,
    )
    from nnxprof._api.search import Candidate as Candidate, Search as Search, search as search
    from nnxprof.processing.by_module.graph import Edge as Edge, Node as Node
    from nnxprof.processing.by_module.memory.peak import Buffer as Buffer, Moment as Moment
    from nnxprof.processing.by_module.memory.summary import ModuleMemory as ModuleMemory
    from nnxprof.processing.comparison.model import Change as Change, ModuleChange as ModuleChange
    from nnxprof.processing.findings.check import Finding as Finding
    from nnxprof.processing.profile.modules import Module as Module
    from nnxprof.processing.profile.ops import Loop as Loop
    from nnxprof.processing.profile.programs import Compilation as Compilation
    from nnxprof.processing.profile.sharding import Collective as Collective, Weight as Weight
    from nnxprof.processing.profile.steps import Step as Step

prepare_for_jax()

# Loaded on first use, so that TensorBoard and `nnxprof report` never import JAX.
_HOMES = {
    "_api.comparison": ("Comparison", "diff"),
    "_api.graph": ("Graph",),
    "_api.inspection": ("Inspection", "ModuleInfo", "inspect"),
    "_api.memory_report": ("MemoryReport",),
    "_api.planning": ("devices", "largest", "plan"),
    "_api.profile": ("Profile", "load"),
    "_api.recording": ("Recording", "disable", "enable", "scopes", "trace"),
    "_api.search": ("Candidate", "Search", "search"),
    "processing.by_module.graph": ("Edge", "Node"),
    "processing.by_module.memory.peak": ("Buffer", "Moment"),
    "processing.by_module.memory.summary": ("ModuleMemory",),
    "processing.comparison.model": ("Change", "ModuleChange"),
    "processing.profile.sharding": ("Collective", "Weight"),
    "processing.profile.programs": ("Compilation",),
    "processing.profile.ops": ("Loop",),
    "processing.profile.modules": ("Module",),
    "processing.profile.steps": ("Step",),
    "processing.findings.check": ("Finding",),
}
__all__ = ["NnxprofError", "Notice", "__version__", "memory"]
__all__ += [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    if name == "memory":
        return importlib.import_module("nnxprof.memory")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"nnxprof.{home}"), name)
    raise AttributeError(f"module 'nnxprof' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
