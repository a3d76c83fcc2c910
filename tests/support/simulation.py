"""Traces of the corpus's programs, as their devices would record them, but with simulated times.

Kernels' names, their order, loops and graphs are those of XLA's thunks on GPU, and of its schedule
on TPU. Events are laid out as in the recordings from real devices. Libraries' kernels take the
names that an H200 showed.

The times come from nnxprof's own counts of FLOPs and bytes. So these traces can show that a time
or a count went to the wrong row, but comparing a time with its floor cannot show that a count is
wrong. The H200's recordings do that, and test_corpus.py holds the FLOPs to those of the jaxpr.
"""

import random
import re
from dataclasses import dataclass, field

from nnxprof.processing.program.cost.flops import cost
from nnxprof.processing.program.hlo.read import read_hlo
from nnxprof.processing.xplane.schema import XSpace
from support.traces import EXECUTE_THUNKS, Plane, ps

PROGRAM_ID = 7
TRIPS = {"fsdp": 3, "decode": 4}  # A TPU's loops do not say.

_SILENT = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
# Older releases give a kernel's name alone, before its grid.
_THUNK = re.compile(
    r"( *)(?:\d+: k(\w+)|(condition|body):)(?:.*kernel=(\w+), \w+=([^,]+)|.* (\w+) grid:)?"
)
_LIBRARIES = {
    "CublasLtMatmul": ["Memset 0", "nvjet_sm90_tst_128x128_64x6_2x1_v_bz_NNT"],
    "Convolution": ["Memset 3", "sm90_xmma_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc"],
    "Copy": ["memcpy128"],
    "PartitionId": ["Memset 3"],
    "AllGather": ["ncclDevKernel_AllGather_RING_LL"],
    "AllReduce": ["ncclDevKernel_AllReduce_Sum_bf16_RING_LL"],
    "ReduceScatter": ["ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL"],
}


@dataclass
class Thunk:
    kind: str
    kernel: str | None = None
    instruction: str | None = None
    inside: list = field(default_factory=list)


@dataclass
class Kernel:
    name: str
    op: object
    graph: int | None
    ms: float
    stream: int = 0


def simulated_ms(op, rng, slowdown=1):
    """A roofline, a launch's overhead, and noise. `slowdown` keeps it within a TPU v5e's rates."""
    work = cost(op, nested=False)
    return 0.002 + max(work.flops / 6e11, work.bytes / 2.5e9) * slowdown * rng.uniform(0.9, 1.1)


def thunks_of(compiled):
    top = Thunk("Sequence")
    open_thunks = [(-1, top)]
    for line in compiled.thunks.splitlines():
        if match := _THUNK.match(line):
            indent, thunk = (
                len(match[1]),
                Thunk(match[2] or match[3], match[4] or match[6], match[5]),
            )
            if match[3]:  # The dump indents these at random.
                while open_thunks[-1][1].kind != "While":
                    open_thunks.pop()
                indent = open_thunks[-1][0] + 0.5
            while open_thunks[-1][0] >= indent:
                open_thunks.pop()
            open_thunks[-1][1].inside.append(thunk)
            open_thunks.append((indent, thunk))
    return top.inside


def kernels_of(compiled, *, second_kernel=None):
    """One run's kernels. With `second_kernel`, every other cuBLAS call launches that one too."""
    rng, graphs, calls = random.Random(0), {}, {}

    def run(thunks, ops, graph, stream=0):
        for thunk in thunks:
            if thunk.kind == "CommandBuffer":
                yield from run(thunk.inside, ops, graphs.setdefault(id(thunk), len(graphs)), stream)
                continue
            if thunk.kind == "AsyncDone":
                continue
            op = ops[0]
            # A copy may be the first thunk of a fusion that works in place.
            if not (thunk.kind == "Copy" and op.opcode == "fusion" and _has_kernel(op)):
                ops.pop(0)
            if thunk.kind == "While":
                for _ in range(op.attributes["trip_count"]):
                    yield from run(thunk.inside[1].inside, _launching(op.calls[0]), graph)
            elif thunk.kind == "AsyncStart":
                inner = op.calls[0].root if op.opcode == "async-start" else op
                while thunk.inside:
                    (thunk,) = thunk.inside
                yield from launch(thunk, inner if inner.opcode == "fusion" else op, graph, 1)
            else:
                while thunk.inside:  # A fusion that is only a copy.
                    (thunk,) = thunk.inside
                assert thunk.instruction in (None, op.name)
                yield from launch(thunk, op, graph, stream)

    def launch(thunk, op, graph, stream):
        *before, main = [thunk.kernel] if thunk.kernel else _LIBRARIES[thunk.kind]
        ms = simulated_ms(op, rng)
        yield from (Kernel(name, op, graph, 0.001, stream) for name in before)
        yield Kernel(main, op, graph, ms, stream)
        if (
            second_kernel
            and thunk.kind == "CublasLtMatmul"
            and calls.setdefault(op, len(calls)) % 2
        ):
            yield Kernel(second_kernel, op, graph, ms / 2, stream)

    def _has_kernel(op):
        return f"profile_annotation={op.name}," in compiled.thunks

    return list(run(thunks_of(compiled), _launching(read_hlo(compiled.hlo_proto).entry), None))


def _launching(computation):
    return [
        op for op in computation.ops if op.opcode not in _SILENT and not op.opcode.endswith("-done")
    ]


def gpu_trace(compiled, graphs="off", *, runs=2, tuning=0, **options):
    """`graphs` is "off", "as compiled", or "one", which puts all of a run into one graph.

    `tuning` is the number of kernels that are tried out while the first call compiles.
    """
    space, host = _start(compiled)
    plane = Plane(
        space, "/device:GPU:0", gpu_device_name="NVIDIA H100 80GB HBM3", memory_bandwidth=3 * 10**12
    )
    kernels, name = kernels_of(compiled, **options), read_hlo(compiled.hlo_proto).name
    now, launches = 1.0, iter(range(1, 1 << 30))

    def launch(thread, kernel, ms, stream, **stats):
        nonlocal now
        stats["correlation_id"] = next(launches)
        host.event(thread, "cuLaunchKernel", now, 0.0001, **stats)
        plane.event(f"Stream #{stream}(Compute)", kernel, now + 0.0002, ms, **stats)
        now += ms + 0.0005

    for run in range(runs):
        called = now
        if tuning and not run:
            for number, kernel in enumerate(kernels[:tuning]):
                start, fusion = now, kernel.op.name
                launch("compiler", "RedzoneAllocatorKernelImpl", 0.3, 0)
                launch("compiler", "Memset 3", 0.01, 0)
                stats = {"hlo_op": fusion, "hlo_module": fusion, "program_id": 100 + number}
                launch("compiler", kernel.name, kernel.ms, 0, **stats)
                host.event("compiler", EXECUTE_THUNKS, start, now - start)
            host.event("python", "backend_compile_and_load", called, now - called)
        start = now = now + 0.01
        for kernel in kernels:
            graph = {"off": None, "as compiled": kernel.graph, "one": 0}[graphs]
            label = kernel.op.name if graph is None else f"command_buffer_{graph}"
            stats = {"hlo_op": label, "hlo_module": name, "program_id": PROGRAM_ID}
            launch("python", kernel.name, kernel.ms, kernel.stream, **stats)
        host.event("python", EXECUTE_THUNKS, start, now - start)
        host.event("python", "PjRtStreamExecutorLoadedExecutable::Execute", start, now - start)
        host.event("python", f"PjitFunction({name.removeprefix('jit_')})", called, now - called)
        now += 0.01
    return space.SerializeToString() + compiled.record


def tpu_trace(compiled, *, runs=2):
    space, _ = _start(compiled)
    model = {"v5e": "TPU v5 Lite", "v6e": "TPU v6 Lite"}.get(compiled.name[:3], "TPU7x")
    plane = Plane(space, "/device:TPU:0", device_type_string=model)
    program, rng, now = read_hlo(compiled.hlo_proto), random.Random(0), 1.0
    started = {}

    def event(line, op, start):
        text = f"%{op.name} = {op.opcode}()"
        plane.metadata(text, op.name, program_id=PROGRAM_ID)
        exact = {"device_offset_ps": ps(start), "device_duration_ps": ps(now) - ps(start)}
        plane.event(line, text, start, now - start, **exact)

    def run(computation):
        nonlocal now
        for op in computation.ops:
            if op.opcode in _SILENT:
                continue
            start = now
            if op.opcode == "while":
                for _ in range(TRIPS[compiled.workload]):
                    run(op.calls[0])
            elif op.opcode.endswith("-start"):
                started[op] = start
                now += 0.00001
            elif op.opcode.endswith(("-update", "-done")):
                first = op.operands[0] if op.operands[0] in started else op.operands[0].operands[0]
                if op.opcode.endswith("-done"):
                    now = max(now, started[first] + simulated_ms(first, rng, 4)) + 0.00001
                    event("Async XLA Ops", first, started[first])
            else:  # Nothing is launched on a TPU, so a small op takes next to no time.
                now += simulated_ms(op, rng, 4) - 0.00179
            event("XLA Ops", op, start)

    for _ in range(runs):
        start = now
        run(program.entry)
        plane.event("XLA Modules", f"{program.name}({PROGRAM_ID})", start, now - start)
        now += 0.01
    return space.SerializeToString() + compiled.record


def trace_of(compiled):
    """With every op labelled."""
    return gpu_trace(compiled) if compiled.is_gpu else tpu_trace(compiled)


def _start(compiled):
    space = XSpace()
    name = f"{read_hlo(compiled.hlo_proto).name}({PROGRAM_ID})"
    Plane(space, "/host:metadata").metadata(name, **{"Hlo Proto": compiled.hlo_proto})
    return space, Plane(space, "/host:CPU")
