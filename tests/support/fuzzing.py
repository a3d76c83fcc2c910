"""What must hold for any bytes. Hypothesis checks it in the tests, and atheris at length:

pip install atheris
PYTHONPATH=tests python -m support.fuzzing -max_total_time=600 -timeout=10
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from google.protobuf.message import DecodeError

_BEYOND_A_LIMIT = re.compile("nest more than|is a TensorFlow trace")


def seeds():
    from support.traces import call, cpu_trace, gpu_trace, op, queued, region, step, tpu_trace

    fused = [op("add.1", "jvp([Net])/a[Linear]"), op("add.2", "transpose(jvp(Net))/b")]
    body = [op("copy.4", at=3), op("all-reduce.5", "Net/stack", at=4, reads=["copy.4"])]
    ops = [
        op("fusion.3", at=1, children=fused, launch=0.2),
        op("while.6", "Net", at=2, ms=4, children=body, trips=2),
        op("add.7", "Net", at=7, label="command_buffer_1", device=1, lane=1),
    ]
    host = [*step(0, 0, 9), *call("step", 0.1), *queued(7, 1.5, 0), *region(7, 2, 1, 1)]
    return [trace(*ops, host=host) for trace in (cpu_trace, gpu_trace, tpu_trace)]


def read_anything(data):
    """A profile whose times add up and which every output takes, or for bad bytes our own error."""
    import nnxprof
    from nnxprof.processing.attribution.scopes import ScopeResolver
    from nnxprof.processing.trace.xprof_rows import module_rows

    ScopeResolver().owners(data[:200].decode(errors="replace"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "host.xplane.pb").write_bytes(data)
        try:
            profile = nnxprof.load(folder, cache=False)
        except nnxprof.NnxprofError as error:
            if _is_valid(data) and not _BEYOND_A_LIMIT.search(str(error)):
                raise AssertionError(f"Valid input was refused: {error}") from error
            return None
    whole = sum(row.self_ms for row in profile.modules.values())
    assert abs(whole - profile.busy_ms) <= 1e-6 * profile.busy_ms
    json.dumps(profile.to_dict(), allow_nan=False)
    str(profile)
    module_rows(data)
    return profile


def _is_valid(data):
    """By protobuf's own parser."""
    from nnxprof.processing.xplane.schema import XSpace

    try:
        return any(plane.name for plane in XSpace.FromString(data).planes)
    except DecodeError:
        return False


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["nnxprof"]):
        examples = seeds()
        read_anything(examples[0])
    with tempfile.TemporaryDirectory() as corpus:
        for number, example in enumerate(examples):
            Path(corpus, str(number)).write_bytes(example)
        atheris.Setup([*sys.argv, corpus], read_anything)
        atheris.Fuzz()
