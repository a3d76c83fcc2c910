"""What a capture stores beside JAX's own data. This file is the capture format.

The record is JSON in a plane of our own, appended to the xplane. Annotations that we emit while
recording are ordinary host events, marked by the stats named here. Every release reads every
earlier `FORMAT`: add optional keys freely, and raise it only if older readers would misread.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from nnxprof.processing.base.errors import NnxprofError, Notice
from nnxprof.processing.base.tables import Frozen

FORMAT = 2

# A record with a number outside these bounds is damaged.
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]

# XProf's trace viewer hides a "/host:" plane, and shows a "/device:CUSTOM:" one.
RECORD_PLANE = "/host:nnxprof"
RECORD_STAT = "record"
MODULE_ROWS_PLANE = "/device:CUSTOM:Modules"

# A module running outside jit. The event's name is the scopes from its root, joined by "/". The
# stat's value is EAGER_ON_DEVICE plus the number of the device that holds its inputs, or else 1.
EAGER_STAT = "nnxprof_eager"
EAGER_ON_DEVICE = 2
# A block of `nnxprof.memory`. The event's name is the block's.
BLOCK_STAT = "nnxprof_block"
# Other work of the host that a finding can name, such as NNX's traversal of its graph.
HOST_STAT = "nnxprof_host"
NNX_CALL, WAIT = "nnx.jit", "jax.block_until_ready"  # The names of such events.
BOUND_NNX_CALL = "nnx.jit (partial)"  # Through `nnx.jit_partial` or `nnx.cached_partial`.
# A memory sample of `nnxprof.memory`. The stat's value is the bytes in use.
MEMORY_STAT = "nnxprof_bytes"
PLAN_PROGRAM_ID = 1
PLAN_FILE_NAME = "predicted.xplane.pb"


class ModuleRecord(Frozen, frozen=True):
    """What was learned about one module while JAX traced it. `None` is unknown."""

    class_name: str | None = None
    params: _Count | None = None  # With its children's; shared weights count once.
    inputs: tuple[str, ...] | None = None  # Of its first call, such as "f32[8,64]".
    outputs: tuple[str, ...] | None = None
    source: str | None = None  # "model.py:41"
    calls: _Count | None = None  # Per call of its root, loops unrolled.
    repeats: _Count | None = None  # Layers stacked in this one module by scan or vmap.
    weights: tuple[str, ...] | None = None  # Its own parameters, such as "kernel 8,64".


class WeightRecord(Frozen, frozen=True):
    """One of a program's arguments that is a module's parameter."""

    module: str
    name: str  # "kernel"
    argument: str | None  # None where it cannot be told from an equal array of the module.
    shape: str  # Of the whole array: "f32[8,64]".
    axes: tuple[tuple[str, ...], ...] | None  # The mesh axes that split each of the array's axes.
    shard_bytes: _Count | None


class BatchedCond(Frozen, frozen=True):
    """A `cond` or a `switch` that `vmap` has made run every branch."""

    source: str | None
    # For each branch, by module, the lines of the branch's own function under which it ran.
    branches: tuple[Mapping[str, tuple[str, ...]], ...]


class ProgramRecord(Frozen, frozen=True):
    """What a program's jaxpr says, and XLA's rewriting hides. New in format 2."""

    devices: _Size  # The number of devices that run it together.
    # Each module's own FLOPs by phase, in one call, on all those devices, without recomputation.
    flops: Mapping[str, Mapping[str, _Amount]]
    # The modules whose FLOPs the jaxpr does not tell: those under a conditional or a loop of
    # unknown length, and those with an opaque op.
    varying: tuple[str, ...]
    # By an argument's name, the module that computes with it, if only one module does.
    readers: Mapping[str, str]
    arguments: tuple[str, ...] = ()  # The arguments' names. A TPU's compiler overwrites some.
    mesh: Mapping[str, _Size] = {}  # Each axis's size, in order.
    weights: tuple[WeightRecord, ...] = ()
    # For each module with matmuls of its own in the forward pass, the dtype of most of their FLOPs.
    dtypes: Mapping[str, str] = {}
    # "input", "weight" or "state" for each of `arguments`, where more is known than their names.
    roles: tuple[str, ...] = ()
    # The modules as they were traced for this program, where they differ from `Record.modules`.
    modules: Mapping[str, ModuleRecord] = {}
    # For each root that the user did not name, its number among the process's models of its class.
    instances: Mapping[str, _Count] = {}
    graph: str = ""  # The dataflow between its modules; see `by_module.graph.packed`.
    donated: tuple[_Count, ...] = ()  # Positions in `arguments`.
    # The lines at which a wider dtype enters and promotes 16-bit matmuls, each with its module.
    promotions: Mapping[str, str] = {}
    batch_axes: tuple[str, ...] = ()  # The automatic mesh axes that split the batch.
    batched_conds: tuple[BatchedCond, ...] = ()
    is_pipelined: bool = False  # Whether JAX's optimisation level has XLA pipeline collectives.


class UnreadRecord(Frozen, frozen=True):
    """An argument or other array that takes a device's memory, but that the step never reads."""

    name: str
    shape: str
    bytes: _Count


# Why no edit is given for a line: it makes other calls too, a library makes the call for it, its
# policy cannot be written as code, or it holds a string and the plan was stored.
RematDoubt = Literal["shared", "indirect", "policy", "private"]


class RematSite(Frozen, frozen=True):
    """A line of the user's at which a plan added remat."""

    source: str | None  # "model.py:41"
    # By a module's path, the function to wrap it in, and the policy as code, or "" for none.
    wrapped: Mapping[str, tuple[str, str]]
    doubt: RematDoubt | None = None
    # The line before and after the edit. Both are empty unless the edit gives the planned program.
    old: str = ""
    new: str = ""
    imports: tuple[str, ...] = ()  # The statements that `new` needs, and its file lacks.

    def without_strings(self) -> "RematSite":
        """Drop code that has a string before it is stored, as the string may be a secret."""
        return RematSite(self.source, self.wrapped, "private") if _has_strings(self.old) else self


class RematCall(Frozen, frozen=True):
    """What earlier releases stored in place of a `RematSite`. Its code can change the model."""

    source: str | None
    code: str
    paths: tuple[str, ...]

    def in_words(self) -> RematSite:
        policies = re.findall(r", policy=(jax\.checkpoint_policies\.\w+|your_policy)\)", self.code)
        how = self.code.partition("(")[0], "".join(policies[:1])
        return RematSite(self.source, dict.fromkeys(self.paths, how))


class EditRecord(Frozen, frozen=True):
    """What to change in one statement of the user's."""

    source: str | None  # "model.py:41"
    words: str  # "give the `Dense` `dtype=jnp.bfloat16`"
    # The statement as the earlier changes leave it, and as it should be. See `RematSite`.
    old: str = ""
    new: str = ""
    needs: tuple[str, ...] = ()  # Imports that its file lacks, and functions to define there.

    def without_strings(self) -> "EditRecord":
        return self.replace(old="", new="") if _has_strings(self.old) else self


def _has_strings(code: str) -> bool:
    """Whether the code has a string, other than the one that our own attention edit adds."""
    return bool(re.search("['\"]", code.replace('implementation="cudnn"', "")))


class Cost(Frozen, frozen=True):
    """The time and memory of a planned step, on one device."""

    ms: _Amount
    bytes: _Count
    fits: bool


class ChangeRecord(Frozen, frozen=True):
    """A change that `nnxprof.tune` made to a plan."""

    code: str
    summary: str  # "Compute in bfloat16"
    exact: bool
    path: str | None = None
    edits: tuple[EditRecord, ...] = ()  # Edits that add remat are in the plan's `remat_edits`.
    # The predicted cost before and after the change. Only a tuning's best plan has it.
    gain: tuple[Cost, Cost] | None = None

    def without_strings(self) -> "ChangeRecord":
        return self.replace(edits=tuple(edit.without_strings() for edit in self.edits))


PoolSetting = Literal[
    "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "--xla_gpu_memory_fraction_policy"
]


class PlanRecord(Frozen, frozen=True):
    """Marks a capture as a plan: one program, compiled for hardware on which it never ran.

    Its file has no events. They are predicted whenever it is read, so that two plans are always
    compared under one model. The program's record is under the tag "".
    """

    target: str  # "8xH100"
    places: tuple[tuple[_Count, ...], ...]  # Of the program's devices; see `links.Switched`.
    usable_bytes: _Count  # Of each device.
    refused: bool  # Whether the compiler itself found that it does not fit.
    argument_bytes: Mapping[str, _Count]  # Of the whole arrays, by name.
    # A TPU compiler's estimate for each op, by name. It makes them only for a program that fits.
    cycles: Mapping[str, _Count]
    unread: tuple[UnreadRecord, ...] = ()
    added_remat: Mapping[str, str] = {}  # Policies' names, by path.
    remat_edits: tuple[RematSite, ...] = ()
    remat_sites: tuple[RematCall, ...] = ()  # It is read, and no longer written.
    usable_set_by: PoolSetting | None = None  # The setting that decided `usable_bytes`, if any.
    changes: tuple[ChangeRecord, ...] = ()  # In the order in which to make them.

    def without_strings(self) -> "PlanRecord":
        return self.replace(
            remat_edits=tuple(site.without_strings() for site in self.remat_edits),
            changes=tuple(change.without_strings() for change in self.changes),
        )


CauseKind = Literal[
    "shape",
    "dtype",
    "weak-type",
    "sharding",
    "static",
    "attribute",
    "structure",
    "function",
    "settings",
    "unknown",
]


class CompilationRecord(Frozen, frozen=True):
    """The times and the cause of one compilation of a function."""

    function: str
    trace_ms: _Amount = 0.0
    lower_ms: _Amount = 0.0
    compile_ms: _Amount = 0.0
    cached: bool = False  # Whether the persistent cache had the executable.
    cause: str | None = None  # None the first time: "batch: f32[8,16] → f32[24,16]".
    kind: CauseKind | None = None  # Of the cause.
    is_jaxs: bool = False  # Whether the function is one of JAX's own ops, run outside jit.
    tracing_ms: Mapping[str, _Amount] = {}  # The tracing time of the slowest modules.
    constant_bytes: _Count = 0  # Of the arrays that it closes over.
    largest_constant: str | None = None  # "f32[4096,4096]"

    @property
    def total_ms(self) -> float:
        return self.trace_ms + self.lower_ms + self.compile_ms


class Record(Frozen, frozen=True):
    """Everything that the capture knew and the trace does not say."""

    # By module path, without the user's own named scopes.
    modules: Mapping[str, ModuleRecord] = {}
    versions: Mapping[str, str] = {}  # Of nnxprof, jax and flax.
    warnings: tuple[Notice, ...] = ()
    persistent_cache: bool = False  # With JAX's cache on, events may have a stale program id.
    # By the tag on each program's first argument; see `scope_syntax.tagged`.
    programs: Mapping[str, ProgramRecord] = {}
    # A program with no module has no tag, so what findings need of it is kept by function name.
    plain_programs: Mapping[str, ProgramRecord] = {}
    # For each `recording.step()`, in order, what the user counted: {"tokens": 8192}.
    counts: tuple[Mapping[str, _Count], ...] = ()
    plan: PlanRecord | None = None
    in_call_order: bool = False  # Whether siblings in `modules` are in the order of their calls.
    compilations: tuple[CompilationRecord, ...] | None = None  # In order, or None if unknown.
    processes: _Count | None = None  # Of the whole run.


def encode(record: Record) -> bytes:
    """The record as an XSpace, whose bytes extend another's when appended to them."""
    from nnxprof.processing.xplane.schema import XSpace  # A cached profile does without.

    space = XSpace()
    plane = space.planes.add(name=RECORD_PLANE)
    plane.stat_metadata.add(key=1, value={"id": 1, "name": RECORD_STAT})
    text = json.dumps({"format": FORMAT, **_fields(record)}, default=_fields)
    plane.stats.add(metadata_id=1, str_value=text)
    return bytes(space.SerializeToString())


def _fields(part: Frozen | Notice) -> dict[str, object]:
    return vars(part) if isinstance(part, Notice) else msgspec.structs.asdict(part)


def decode(text: str) -> Record:
    """The record in the JSON `text`. Keys from later releases are passed over."""
    try:
        data = json.loads(text)
        if data["format"] > FORMAT:
            raise NnxprofError(
                f"This capture was recorded by a newer nnxprof (format {data['format']}; this one "
                f"reads up to {FORMAT}). Upgrade nnxprof to see classes, parameters and shapes."
            )
        return msgspec.convert(data, Record)
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise NnxprofError(
            "The capture's record of its modules is damaged, so classes, parameters and shapes "
            "are unknown. Record it again to get them."
        ) from error


def has_a_plans_name(file: str) -> bool:
    return os.path.basename(file).removesuffix(".gz") == PLAN_FILE_NAME


def encode_plan(program_name: str, hlo_proto: bytes, record: Record) -> bytes:
    """A plan's file: an xplane that holds its program where a trace would, and its record."""
    from nnxprof.processing.xplane.schema import XSpace

    space = XSpace()
    plane = space.planes.add(name="/host:metadata")
    plane.stat_metadata.add(key=1, value={"id": 1, "name": "Hlo Proto"})
    program = {
        "id": PLAN_PROGRAM_ID,
        "name": f"{program_name}({PLAN_PROGRAM_ID})",
        "stats": [{"metadata_id": 1, "bytes_value": hlo_proto}],
    }
    plane.event_metadata.add(key=PLAN_PROGRAM_ID, value=program)
    return bytes(space.SerializeToString()) + encode(record)
