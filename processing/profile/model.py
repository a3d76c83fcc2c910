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
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import Phase
from nnxprof.processing.base.tables import Bools, Floats, Ints, Table
from nnxprof.processing.format.record import CompilationRecord, ModuleRecord, RematSite
from nnxprof.processing.hardware.chips import Chip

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
Cause = Literal[
    "ragged",
    "weight-cast",
    "state-copy",
    "returned-weight",
    "pooling",
    "scatter",
    "sort",
    "odd-size",
    "few-channels",
]
# What attention does to its scores besides a softmax. "causal" is proved, and any other mask is
# a "mask", or a "bias" if it is added. A "scaled-bias" is multiplied by something before it counts.
ScoreStep = Literal[
    "causal", "mask", "bias", "scaled-bias", "soft-cap", "dropout", "no-gradient", "other"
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


@dataclass(frozen=True)
class Host:
    name: str
    file: str  # Its xplane, for views that need single events or whole programs.
    start_ms: float  # Its first op's start.
    end_ms: float  # Its last op's end.
    compile_device_ms: float  # What its mean device ran for the compiler, as in autotuning.
    compilations: tuple[CompilationRecord, ...] = ()
    is_eager: bool = False  # Whether most of its steps ran op by op, outside jit.
    recorded: tuple[float, float] | None = None  # From when to when, in seconds from 1970.
    processes: int | None = None  # Of its run, those that did not record included.


@dataclass(frozen=True)
class Device:
    host: int
    name: str  # "GPU:0"
    model: str | None = None  # "NVIDIA H100"
    peak_flops_per_s: float | None = None  # For 16-bit matmuls.
    peak_bytes_per_s: float | None = None
    # The rate at each of `hardware.PRECISIONS`, over that. None is the same rate for all.
    speedups: Mapping[str, float] | None = None
    # See `hardware.Chip`.
    vector_flops_per_s: float | None = None
    cache_bytes: int | None = None
    clock_hz: float | None = None
    cache_bytes_per_s: float | None = None

    @classmethod
    def of(cls, name: str, chip: Chip) -> "Device":
        def scaled(figure: float | None, unit: float) -> float | None:
            return figure and figure * unit

        flops, moved = scaled(chip.tflops, 1e12), scaled(chip.terabytes_per_s, 1e12)
        vector, clock = scaled(chip.vector_tflops, 1e12), scaled(chip.clock_ghz, 1e9)
        cache = chip.cache_bytes, clock, scaled(chip.cache_terabytes_per_s, 1e12)
        return cls(0, name, chip.name, flops, moved, chip.speedups, vector, *cache)

    @property
    def has_floors(self) -> bool:
        return (
            bool(self.peak_flops_per_s and self.peak_bytes_per_s) and self.cache_bytes is not None
        )


class Peaks(NamedTuple):
    """The peak rates that the user gave in place of a device's own."""

    flops_per_s: float | None = None
    bytes_per_s: float | None = None

    def of(self, device: Device) -> Device:
        return replace(
            device,
            peak_flops_per_s=self.flops_per_s or device.peak_flops_per_s,
            peak_bytes_per_s=self.bytes_per_s or device.peak_bytes_per_s,
            speedups=None if self.flops_per_s else device.speedups,
            cache_bytes_per_s=None if self.bytes_per_s else device.cache_bytes_per_s,
        )


class OneStep(NamedTuple):
    """A step of the capture, or of a program: see `Runs.step` and `Runs.call`."""

    column: Literal["step", "call"]
    number: int


class Reading(NamedTuple):
    """How a capture's files are summed."""

    peaks: Peaks = Peaks()
    op_step: OneStep | None = None  # The one step that `op_times` is to cover.


AS_RECORDED = Reading()


@dataclass(frozen=True)
class ModuleNode:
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


class ScoreSteps(NamedTuple):
    """What a fused kernel must do to the scores in order to give the layer's result."""

    steps: Sequence[ScoreStep]
    scale: float | None  # Of the product of the queries and the keys. None if it is not proved.
    early_scale: float = 1  # The part of that which is applied to the queries or the keys.

    @property
    def is_causal(self) -> bool:
        return "causal" in self.steps and "mask" not in self.steps

    @staticmethod
    def of_all(layers: Sequence["ScoreSteps"]) -> "ScoreSteps":
        """What is true of each of several layers, such as local and global ones that alternate."""
        steps = {step for layer in layers for step in layer.steps}
        if "causal" in steps and not all(layer.is_causal for layer in layers):
            steps.add("mask")
        scales = {(layer.scale, layer.early_scale) for layer in layers}
        return ScoreSteps(sorted(steps), *(scales.pop() if len(scales) == 1 else (None, 1)))


class ScoresRow(NamedTuple):
    """Attention that keeps its scores in memory."""

    path: str
    source: str | None
    shape: str  # Of the scores.
    ops: Sequence[str]  # All that a fused kernel would replace.
    query_bytes: int
    head_size: int
    is_float32: bool
    steps: ScoreSteps


class DonationRow(NamedTuple):
    """A donated argument whose buffer no result could take."""

    name: str
    path: str | None
    shape: str
    bytes: int
    result: str  # The shape of the result that it was most likely meant for.


class LoopRow(NamedTuple):
    path: str
    function: str | None
    source: str | None
    trips: int | None
    markers: Sequence[str]  # Some ops that run once in each iteration.
    inside: Sequence[str]  # All that can run in it.


class WeightRow(NamedTuple):
    path: str
    name: str
    shape: str
    axes: Sequence[Sequence[str]] | None  # See `WeightRecord`.
    shard_bytes: int | None


@dataclass(frozen=True)
class ProgramRow:
    name: str  # "jit_train_step", with " (2)" after a second program of that name.
    function: str  # The same without the number.
    checksum: int | None  # Of its instructions. None if its HLO is not in the trace.
    hosts: Sequence[int]  # Those that ran it,
    ids: Sequence[int | None]  # and the id under which each one's file holds its HLO, if it does.
    # The bytes that each module holds itself at the program's peak. None is unknown.
    peak_bytes: Mapping[str, int] | None = None
    # Each module's own FLOPs as written, by phase, for one run. None is unknown.
    model_flops: Mapping[str, Mapping[str, float]] | None = None
    varying: tuple[str, ...] = ()  # The modules for which those are taken from what ran instead.
    mesh: Mapping[str, int] = field(default_factory=dict)
    collectives: tuple[CollectiveRow, ...] = ()
    loops: tuple[LoopRow, ...] = ()
    weights: tuple[WeightRow, ...] = ()
    dtypes: Mapping[str, str] = field(default_factory=dict)  # See `ProgramRecord.dtypes`.
    undonated_bytes: int | None = None  # State that it holds twice, as argument and as result.
    unusable_donations: tuple[DonationRow, ...] = ()
    scores: tuple[ScoresRow, ...] = ()
    arguments: int | None = None  # How many arrays it takes.
    from_stacks: bool = False  # Whether its rows come from Python's call stacks.
    # Its modules' records, where they differ from those of the rows: another batch, say.
    records: Mapping[str, ModuleRecord] = field(default_factory=dict)


class Waste(NamedTuple):
    """Why an op may take longer than the code needs."""

    cause: Cause
    saving: float = 0  # The part of its time that a cure saves, where its instructions tell.
    detail: str = ""  # The size or the dtypes that are to blame.


class KernelUse(NamedTuple):
    """What a GPU kernel needs of a core."""

    registers: int  # For each thread.
    occupancy: float  # The part of a core's warps that can be active.


class OpRow(NamedTuple):
    program: int  # NO_PROGRAM for a transfer or kernel that belongs to none.
    name: str
    opcode: str
    op_name: str
    source: str | None
    use: KernelUse | None = None  # Of its longest kernel.
    kind: OpKind = "other"
    what: str | None = None  # See `by_module/meaning.py`. None without its instruction.
    waste: Waste | None = None


@dataclass(frozen=True, eq=False)
class Shares(Table):
    """How each op divides among modules, sorted by op."""

    op: Ints
    module: Ints
    phase: Ints  # Into PHASES.
    kind: Ints
    fraction: Floats  # Of the op's time.
    flops: Floats  # In one execution.
    bytes: Floats
    estimated: Bools  # Split by cost or inferred, rather than read from the op's name.
    estimated_flops: Floats  # The part of `flops` that no name gave this module.
    uncounted: Bools  # Its FLOPs are unknown, or only a lower bound.
    recompute_flops: Floats  # The part of `flops` that rematerialisation repeats.
    floor_ms: Floats  # Its part of the op's `Demand.floor`. 0 for one that runs beside others.
    memory_ms: Floats  # Its part of `Demand.memory`.
    is_in_background: Bools  # Whether its work may go on beside other ops, as a copy's does.
    # For an op with matmuls, the time of `flops` at their peak rate, or NaN. Else 0.
    matmul_peak_ms: Floats


@dataclass(frozen=True, eq=False)
class OpTimes(Table):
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


@dataclass(frozen=True, eq=False)
class ModuleTimes(Table):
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
    uncounted_ms: Floats  # In ops whose FLOPs are not fully known.
    flops: Floats
    bytes: Floats
    estimated_flops: Floats
    estimated_bytes: Floats
    background_bytes: Floats  # The part of `bytes` that moves outside `ms`.
    recompute_flops: Floats
    floor_ms: Floats
    memory_ms: Floats
    # Of the ops with matmuls, where the peak rate is known: their time, FLOPs and `Shares` column.
    matmul_ms: Floats
    matmul_flops: Floats
    matmul_peak_ms: Floats


@dataclass(frozen=True, eq=False)
class Runs(Table):
    """Each run of a program on a device, from its first op's start to its last op's end."""

    program: Ints
    device: Ints
    step: Ints  # From 0, or NO_STEP.
    # The step that it is when its program is selected: the number of its call, or NO_STEP for one
    # outside the steps of a program that also runs inside them.
    call: Ints
    launch_ms: Floats  # When the host asked for it. NaN is unknown.
    start_ms: Floats
    end_ms: Floats
    busy_ms: Floats
    idle_ms: Floats  # Its part of its device's idle time; see `loading/idle.py`.
    after_ms: Floats  # The part of that which comes after its step's last op.


@dataclass(frozen=True, eq=False)
class HostSpans(Table):
    """What the hosts' Python threads were doing."""

    host: Ints
    thread: Ints
    kind: Ints  # Into ACTIVITIES.
    label: Ints  # Into `Profile.labels`: a function's, step's or block's name.
    start_ms: Floats
    end_ms: Floats


@dataclass(frozen=True)
class Plan:
    """What only a predicted profile has. Bytes are those of one device."""

    target: str  # "8 × H100"
    devices: int
    needed_bytes: int
    usable_bytes: int
    memory_bytes: int
    refused: bool  # See `PlanRecord`.
    doubt_bytes: int  # How much more a real run may need.
    kinds: Mapping[str, int]  # Of `needed_bytes`.
    unsharded: Mapping[str, int]  # By kind, what sharding it over all devices would free.
    batch_bytes: int  # What grows with the batch.
    float32_bytes: int  # Of its parameters.
    added_remat: Mapping[str, str]
    remat_sites: tuple[RematSite, ...]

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
    steps_marked: bool  # By the user. If not, a step is a run of the heaviest program.
    versions: Mapping[str, str]
    warnings: tuple[Notice, ...]
    counts: tuple[Mapping[str, int], ...] = ()  # By step; see `Record.counts`.
    plan: Plan | None = None  # If there is one, every time is predicted.
    step_numbers: tuple[int, ...] = ()  # By step: the user's `step_num`.
    persistent_cache: bool = False  # Whether JAX's is known to have been on.

    def step_number(self, step: int) -> int:
        """What the user and the trace viewer call a step. Selections count from 0."""
        return self.step_numbers[step] if step < len(self.step_numbers) else step

    @cached_property
    def subtrees(self) -> dict[str, range]:
        """By path, the rows of a module and its descendants."""
        ends = list(range(1, len(self.modules) + 1))
        for row in reversed(range(len(ends))):
            if (parent := self.modules[row].parent) >= 0:
                ends[parent] = max(ends[parent], ends[row])
        return {module.path: range(row, ends[row]) for row, module in enumerate(self.modules)}
