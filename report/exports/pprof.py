"""A profile for pprof: a function for each module, and a `phase` tag on each sample."""

import gzip

from nnxprof.processing.base.protos import declare
from nnxprof.processing.base.tables import Numbering
from nnxprof.processing.base.text import printable
from nnxprof.processing.loading.capture import Capture
from nnxprof.processing.profile.selected import Selected
from nnxprof.report.exports.stacks import module_stacks

# The numbers are those of profile.proto in google/pprof.
_Profile = declare(
    "pprof",
    {
        "ValueType": "int64 type 1, int64 unit 2",
        "Label": "int64 key 1, int64 str 2",
        "Sample": "repeated uint64 location_id 1, repeated int64 value 2, repeated Label label 3",
        "Mapping": "uint64 id 1, int64 filename 5, bool has_functions 7",
        "Line": "uint64 function_id 1, int64 line 2",
        "Location": "uint64 id 1, uint64 mapping_id 2, repeated Line line 4",
        "Function": "uint64 id 1, int64 name 2, int64 filename 4",
        "Profile": "repeated ValueType sample_type 1, repeated Sample sample 2, "
        "repeated Mapping mapping 3, repeated Location location 4, repeated Function function 5, "
        "repeated string string_table 6, repeated int64 comment 13, int64 default_sample_type 14",
    },
)["Profile"]

_LARGEST = 2**63 - 1


def export(capture: Capture, selected: Selected, depth: int | None) -> bytes:
    stacks, strings = module_stacks(selected, depth), Numbering[str]()
    time = "predicted_time" if capture.profile.plan else "time"
    unnamed = strings[""]  # The format requires it to come first.
    message = _Profile(default_sample_type=strings[time], comment=[strings[stacks.title]])
    columns = {
        (time, "nanoseconds"): [sample.ms * 1e6 for sample in stacks.samples],
        ("flops", "count"): [sample.flops for sample in stacks.samples],
        ("moved", "bytes"): [sample.bytes for sample in stacks.samples],
    }
    # The format cannot express "unknown", so a column with no counts is left out.
    columns = {kind: values for kind, values in columns.items() if any(values) or kind[0] == time}
    for name, unit in columns:
        message.sample_type.add(type=strings[name], unit=strings[unit])
    # Without a mapping that has its names, pprof looks for a binary to take them from.
    message.mapping.add(id=1, filename=unnamed, has_functions=True)
    for number, (path, file, line) in enumerate(stacks.frames, 1):
        filename = strings[printable(file or "")]
        message.function.add(id=number, name=strings[printable(path)], filename=filename)
        message.location.add(id=number, mapping_id=1, line=[{"function_id": number, "line": line}])
    for sample, *values in zip(stacks.samples, *columns.values(), strict=True):
        message.sample.add(
            location_id=[frame + 1 for frame in reversed(sample.stack)],
            value=[min(round(value), _LARGEST) for value in values],
            label=[{"key": strings["phase"], "str": strings[sample.phase]}],
        )
    message.string_table.extend(strings.all)
    return gzip.compress(message.SerializeToString(), mtime=0)
