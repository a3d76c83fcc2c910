"""`nnxprof report` beside XProf's `hlo_stats`, each as a whole process.

The traces take some minutes to record, and are kept in build/benchmarks or NNXPROF_BENCH_DIR.
Their names, or `hosts`, choose among them.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Usage, print_ratio, run_python

HERE = Path(__file__).parent
FOLDER = Path(os.environ.get("NNXPROF_BENCH_DIR", HERE.parent / "build" / "benchmarks"))
REPEATS = 3
SHORT_REPEATS = 9  # A short run suffers more from a slow spell of the machine.
TARGETS = {  # Of XProf's time and memory.
    "cpu-30": (0.35, 0.3),
    "gpu-30": (0.3, 0.3),
    "cpu-300": (0.15, 0.2),
    "gpu-300": (0.2, 0.2),
    "large-program": (0.5, 1),
    "96-blocks": (0.85, 1),
    "h200": (2.2, 1),
}

# XProf keeps caches beside the file, so each run gets a folder of its own.
XPROF = """
import os, sys, tempfile
from xprof.convert import raw_to_tool_data
with tempfile.TemporaryDirectory() as folder:
    os.symlink(sys.argv[1], link := os.path.join(folder, "host.xplane.pb"))
    data, _ = raw_to_tool_data.xspace_to_tool_data([link], "hlo_stats", {})
    assert data
"""
# What any reader that is built on these two pays before it opens a file.
LIBRARIES = """
import os
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import numpy, google.protobuf.descriptor_pb2
"""
MERGE = """
import resource, sys, time, nnxprof
start = time.perf_counter()
profile = nnxprof.load(sys.argv[1], cache=False)
assert profile.hosts == 256
tables = (x for x in vars(profile._data).values() if hasattr(x, "columns"))
kept = sum(column.nbytes for table in tables for column in table.columns().values()) / 1e6
print(time.perf_counter() - start, kept, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
"""


def recording(name: str) -> Path:
    subprocess.run([sys.executable, HERE / "recordings.py", FOLDER, name], check=True)
    return (FOLDER / name).resolve()


def cold_then_cached(path: Path) -> list[Usage]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NNXPROF_CACHE_DIR"] = cache
        return [run_python(["-m", "nnxprof", "report", str(path)]) for _ in range(2)]


def median(samples: list[Usage]) -> Usage:
    return Usage(*map(statistics.median, zip(*samples, strict=True)))


def compare(work: str, ours: Usage, baseline: Usage, time: float, memory: float) -> None:
    print_ratio(f"{work}: time", ours.seconds, baseline.seconds, "s", time)
    print_ratio(f"{work}: memory", ours.peak_mb, baseline.peak_mb, "MB", memory)


def beside_xprof(name: str) -> tuple[Usage, Usage]:
    """Returns our usage, cold and from the cache."""
    file = recording(name) / "host.xplane.pb"
    repeats = REPEATS if file.stat().st_size > 100e6 else SHORT_REPEATS
    others = ["-c", XPROF, str(file)], ["-c", LIBRARIES]
    turns = [(*cold_then_cached(file), *map(run_python, others)) for _ in range(repeats)]
    cold, cached, theirs, start = (median(list(samples)) for samples in zip(*turns, strict=True))
    compare(f"{name} ({file.stat().st_size / 1e6:.0f} MB) / XProf", cold, theirs, *TARGETS[name])
    print(f"  starting Python with NumPy and protobuf alone: {start.seconds / theirs.seconds:.3f}×")
    return cold, cached


def with_ten_times_the_hosts() -> None:
    few, many = (str(recording(f"hosts-{count}")) for count in (26, 256))
    for command in ("report", "diff", "graph"):
        small, large = (
            run_python(
                ["-m", "nnxprof", command, *[path] * (1 + (command == "diff")), "--no-cache"]
            )
            for path in (few, many)
        )
        print_ratio(f"{command}: 256 hosts / 26", large.seconds, small.seconds, "s", 12)


def main() -> None:
    for backend in ("cpu", "gpu"):
        (small, _), (large, cached) = (beside_xprof(f"{backend}-{n}") for n in (30, 300))
        compare(f"{backend}-300 / {backend}-30", large, small, 11, 11)
        print_ratio(f"{backend}-300 cached / cold", cached.seconds, large.seconds, "s", 0.15)
    for name in ("h200", "96-blocks", "large-program"):
        beside_xprof(name)
    with_ten_times_the_hosts()

    hosts = recording("hosts-256")
    seconds, kept, peak = map(
        float, subprocess.check_output([sys.executable, "-c", MERGE, hosts]).split()
    )
    files = sum(file.stat().st_size for file in hosts.iterdir()) / 1e6
    print(
        f"256 hosts, {files:.0f} MB: {seconds:.1f} s; "
        f"the merging process peaked at {peak:.0f} MB, of which {kept:.0f} are the merged profile"
    )


if __name__ == "__main__":
    for chosen in sys.argv[1:]:
        with_ten_times_the_hosts() if chosen == "hosts" else beside_xprof(chosen)
    if not sys.argv[1:]:
        main()
