# The public names. Type checkers read them here, and so does `lazy_loader`.
from . import memory as memory
from ._api.comparison import Comparison as Comparison, diff as diff
from ._api.inspection import (
    Inspection as Inspection,
    ModuleInfo as ModuleInfo,
    inspect as inspect,
)
from ._api.planning import (
    Candidate as Candidate,
    Search as Search,
    devices as devices,
    largest as largest,
    plan as plan,
    search as search,
)
from ._api.profile import Profile as Profile, load as load
from ._api.programs import Graph as Graph, MemoryReport as MemoryReport
from ._api.recording import (
    Recording as Recording,
    disable as disable,
    enable as enable,
    scopes as scopes,
    trace as trace,
)
from ._api.tuning import Trial as Trial, Tuning as Tuning, tune as tune
from .processing.base.errors import NnxprofError as NnxprofError, Notice as Notice
from .processing.by_module.graph import Edge as Edge, Node as Node
from .processing.by_module.memory.peak import Buffer as Buffer, Moment as Moment
from .processing.by_module.memory.summary import ModuleMemory as ModuleMemory
from .processing.comparison.model import Change as Change, ModuleChange as ModuleChange
from .processing.findings.check import Finding as Finding
from .processing.profile.modules import Module as Module
from .processing.profile.ops import Loop as Loop
from .processing.profile.programs import Compilation as Compilation
from .processing.profile.sharding import Collective as Collective, Weight as Weight
from .processing.profile.steps import Step as Step

__version__: str
