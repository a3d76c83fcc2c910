"""The one model behind every output: flat, linked, immutable tables.

A column named after a table holds row numbers in it. Times are in milliseconds from the start of
the host's trace. These hold for every profile:

- `module_times.ms` and `op_times.ms` each sum to the busy time.
- The busy time is at most wall time × devices.
- Each op's `shares.fraction` sum to 1, and all its shares have one phase.
- On each device, a step's runs' `busy_ms` and `idle_ms` sum to its length.
- Modules are in depth-first order, so each one is followed by its whole subtree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import Phase
from nnxprof.processing.base.tables import Bools, Floats, Frozen, Ints, Table
from nnxprof.processing.format.record import (
    ChangeRecord,
    CompilationRecord,
    ModuleRecord,
    RematSite,
)
from nnxprof.processing.hardware.chips import Chip, Peaks

# What an op keeps busy, as held in the `kind` columns.
COMPUTE, COLLECTIVE, TRANSFER = range(3)

# What an op computes.
OpKind = Literal[
    "matmul",
    "convolution",
    "attention",
    "reduction",
    "elementwise",
    "gather",
    "scatter",
    "sort",
    "copy",
    "collective",
    "other",
]

# What a host was doing, as held in `HostSpans.kind`.
ACTIVITIES = (
    "step",
    "compile",
    "dispatch",
    "execute",
    "read",
    "put",
    "block",
    "annotation",
    "python",
)

PS_PER_MS = 1e9

NO_STEP = -1
NO_PROGRAM = -1


class Host(Frozen, frozen=True):
    name: str
    file: str  # Its xplane, for views that need single events or whole programs.
    start_ms: float  # Its first op's start.
    end_ms: float  # Its last op's end.
    compile_device_ms: float  # The mean device's time in work for the compiler, as in autotuning.
    compilations: tuple[CompilationRecord, ...] = ()
    is_eager: bool = False  # Whether most of its steps ran op by op, outside jit.
    recorded: tuple[float, float] | None = None  # Its start and end, in seconds since 1970.
    processes: int | None = None  # The processes of its run, including those that did not record.


class Device(NamedTuple):
    host: int
    name: str  # "GPU:0"
    chip: Chip

    @property
    def model(self) -> str | None:
        return self.chip.model


class OneStep(NamedTuple):
    """A step of the capture, or of a program: see `Runs.step` and `Runs.call`."""

    column: Literal["step", "call"]
    number: int


class Reading(NamedTuple):
    """How a capture's files are summed."""

    peaks: Peaks = Peaks()
    op_step: OneStep | None = None  # The one step that `op_times` is to cover.


AS_RECORDED = Reading()


class ModuleNode(Frozen, frozen=True):
    """A row of the module tree: a module, a named scope or a bracketed row."""

    path: str
    parent: int  # -1 at the top.
    record: ModuleRecord


class CollectiveRow(NamedTuple):
    """One module's part, in one phase, of one collective."""

    ops: Sequence[str]  # The op that starts it, then those that wait for it.
    path: str
    phase: Phase
    kind: str
    axes: Sequence[str] | None
    group_size: int | None
    bytes: int
    fraction: float  # Of the collective's bytes, and so of its time.
    source: str | None


class LoopRow(NamedTuple):
    path: str
    function: str | None
    source: str | None
    trips: int | None
    markers: Sequence[str]  # Some ops that run once in each iteration.
    inside: Sequence[str]  # All the ops that can run in the loop.


class WeightRow(NamedTuple):
    path: str
    name: str
    shape: str
    axes: Sequence[Sequence[str]] | None  # See `WeightRecord`.
    shard_bytes: int | None


class ProgramRow(Frozen, frozen=True):
    name: str  # "jit_train_step", with " (2)" after a second program of that name.
    function: str  # The same without the number.
    checksum: int | None  # A checksum of its instructions. None if its HLO is not in the trace.
    hosts: Sequence[int]  # The hosts that ran it.
    ids: Sequence[int | None]  # The id of its HLO in each of those hosts' files, if it is there.
    # The bytes that each module holds itself at the program's peak. None is unknown.
    peak_bytes: Mapping[str, int] | None = None
    # Each module's own FLOPs as written, by phase, for one run. None is unknown.
    model_flops: Mapping[str, Mapping[str, float]] | None = None
    # The modules whose model FLOPs are taken from what ran. See `ProgramRecord.varying` and
    # `_with_removed_matmuls`.
    varying: tuple[str, ...] = ()
    mesh: Mapping[str, int] = {}
    collectives: tuple[CollectiveRow, ...] = ()
    loops: tuple[LoopRow, ...] = ()
    weights: tuple[WeightRow, ...] = ()
    from_stacks: bool = False  # Whether its rows come from Python's call stacks.
    # Its modules' records, where they differ from those of the rows: another batch, say.
    records: Mapping[str, ModuleRecord] = {}
    # What the findings read from its instructions; see `findings.check.Evidence`.
    evidence: Mapping[str, Any] = {}

    @property
    def total_bytes(self) -> int:
        """The bytes that all modules hold at the peak, or 0 if that is unknown."""
        return sum((self.peak_bytes or {}).values())


class KernelUse(NamedTuple):
    """What a GPU kernel needs of a core."""

    registers: int  # For each thread.
    occupancy: float  # The part of a core's warps that can be active.


class OpRow(NamedTuple):
    program: int  # NO_PROGRAM for a transfer or kernel that belongs to none.
    name: str
    opcode: str  # Empty if its instruction is not in the trace.
    op_name: str
    source: str | None
    kind: OpKind
    use: KernelUse | None = None  # What its longest kernel needs.


class Work(Table, frozen=True):
    """The work of ops, and their `Kernel`s' times at the peak rates. Every column can be summed."""

    flops: Floats
    estimated_flops: Floats  # The part of `flops` that this module got without a name to prove it.
    recompute_flops: Floats  # The part that rematerialisation repeats.
    wasted_flops: Floats  # The part that XLA is known to have added.
    bytes: Floats
    floor_ms: Floats  # These two leave out work in the background.
    traffic_ms: Floats
    memory_ms: Floats  # The time to move the uncached bytes.
    # These are of the ops with matmuls alone, and NaN where their peak rate is unknown.
    matmul_peak_ms: Floats  # The time for their FLOPs.
    matmul_traffic_ms: Floats  # The time that their memory traffic needs beyond that.

    @property
    def needed_flops(self) -> Floats:
        return self.flops - self.recompute_flops - self.wasted_flops


class Shares(Work, frozen=True):
    """How one execution of each op divides among modules, sorted by op."""

    op: Ints
    module: Ints
    phase: Ints  # Into PHASES.
    kind: Ints
    fraction: Floats  # Of the op's time.
    estimated: Bools  # Split by cost or inferred, rather than read from the op's name.
    uncounted: Bools  # Its FLOPs are unknown, or only a lower bound.
    is_in_background: Bools  # Whether its work may go on beside other ops, as a copy's does.


class OpTimes(Table, frozen=True):
    """Time by op and device, over all steps or in `Reading.op_step`."""

    op: Ints
    device: Ints
    in_step: Bools
    ms: Floats  # Its share of the device's busy time.
    op_ms: Floats  # Its plain self time.
    executions: Floats
    exposed_ms: Floats  # For a collective, the part of `op_ms` with no computation beside it.
    # For an op that only starts a transfer or a sparse core: the time that those took, and how
    # many of them the trace has.
    flight_ms: Floats
    flights: Floats


class ModuleTimes(Work, frozen=True):
    """Self time and work, by everything that a view can filter on."""

    module: Ints
    phase: Ints
    kind: Ints
    program: Ints
    device: Ints
    step: Ints  # See `Runs`.
    call: Ints
    ms: Floats
    op_ms: Floats
    estimated_ms: Floats
    uncounted_ms: Floats  # The time in ops whose FLOPs are not fully known.
    estimated_bytes: Floats
    background_bytes: Floats  # The part of `bytes` that moves outside `ms`.
    matmul_ms: Floats  # The time in ops with matmuls, if the device's peak rate is known.
    matmul_flops: Floats


class Runs(Table, frozen=True):
    """Each run of a program on a device, from its first op's start to its last op's end."""

    program: Ints
    device: Ints
    step: Ints  # From 0, or NO_STEP.
    # The run's step when its program is selected: the number of its call. It is NO_STEP for a run
    # outside the steps, if its program also runs inside them.
    call: Ints
    launch_ms: Floats  # When the host asked for it. NaN is unknown.
    start_ms: Floats
    end_ms: Floats
    busy_ms: Floats
    idle_ms: Floats  # Its part of its device's idle time; see `loading/steps.py`.
    before_ms: Floats  # The part of `idle_ms` that comes before the run's start.
    after_ms: Floats  # The part that comes after its step's last op.

    @property
    def within_ms(self) -> Floats:
        """The part of `idle_ms` that lies between the run's own ops."""
        return self.idle_ms - self.before_ms - self.after_ms


class HostSpans(Table, frozen=True):
    """What the hosts' Python threads were doing."""

    host: Ints
    thread: Ints
    kind: Ints  # Into ACTIVITIES.
    label: Ints  # Into `Profile.labels`: a function's, step's or block's name.
    start_ms: Floats
    end_ms: Floats


class Plan(Frozen, frozen=True):
    """What only a predicted profile has. Bytes are those of one device."""

    target: str  # "8 × H100"
    devices: int
    needed_bytes: int
    usable_bytes: int
    usable_set_by: str | None  # See `PlanRecord`.
    memory_bytes: int
    refused: bool  # See `PlanRecord`.
    doubt_bytes: int  # How much more a real run may need.
    added_remat: Mapping[str, str]
    remat_sites: tuple[RematSite, ...]
    changes: tuple[ChangeRecord, ...]

    @property
    def headroom_bytes(self) -> int:
        return self.usable_bytes - self.needed_bytes

    @property
    def fits(self) -> bool:
        return self.headroom_bytes >= 0 and not self.refused

    @property
    def is_tight(self) -> bool:
        return self.fits and self.headroom_bytes < self.doubt_bytes


@dataclass(frozen=True, eq=False)
class Profile:
    backend: str  # "cpu", "gpu" or "tpu"
    hosts: tuple[Host, ...]
    devices: tuple[Device, ...]
    modules: tuple[ModuleNode, ...]
    programs: tuple[ProgramRow, ...]
    ops: tuple[OpRow, ...]
    shares: Shares
    op_times: OpTimes
    module_times: ModuleTimes
    runs: Runs
    host_spans: HostSpans
    labels: tuple[str, ...]
    steps_marked: bool  # Whether the user marked them. If not, the heaviest program's runs do.
    versions: Mapping[str, str]
    warnings: tuple[Notice, ...]
    counts: tuple[Mapping[str, int], ...] = ()  # By step; see `Record.counts`.
    plan: Plan | None = None  # If there is one, every time is predicted.
    step_numbers: tuple[int, ...] = ()  # By step: the user's `step_num`.
    persistent_cache: bool = False  # Whether JAX's persistent cache is known to have been on.

    def step_number(self, step: int) -> int:
        """Return a step's number for the user and the trace viewer. Selections count from 0."""
        return self.step_numbers[step] if step < len(self.step_numbers) else step

    @cached_property
    def subtrees(self) -> dict[str, range]:
        """By path, the rows of a module and its descendants."""
        ends = list(range(1, len(self.modules) + 1))
        for row in reversed(range(len(ends))):
            if (parent := self.modules[row].parent) >= 0:
                ends[parent] = max(ends[parent], ends[row])
        return {module.path: range(row, ends[row]) for row, module in enumerate(self.modules)}
