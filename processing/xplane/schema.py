"""The xplane messages. Field numbers are those of `xplane.proto` in openxla/xla."""

from nnxprof.processing.base.protos import declare

MESSAGES = {
    "XSpace": """repeated XPlane planes 1, repeated string errors 2, repeated string warnings 3,
        repeated string hostnames 4""",
    "XPlane": """int64 id 1, string name 2, repeated XLine lines 3,
        repeated EventMetadataEntry event_metadata 4, repeated StatMetadataEntry stat_metadata 5,
        repeated XStat stats 6""",
    "XLine": """int64 id 1, string name 2, int64 timestamp_ns 3, repeated XEvent events 4,
        int64 duration_ps 9, int64 display_id 10, string display_name 11""",
    "XEvent": """int64 metadata_id 1, oneof int64 offset_ps 2, int64 duration_ps 3,
        repeated XStat stats 4, oneof int64 num_occurrences 5""",
    "XStat": """int64 metadata_id 1, oneof double double_value 2, oneof uint64 uint64_value 3,
        oneof int64 int64_value 4, oneof string str_value 5, oneof bytes bytes_value 6,
        oneof uint64 ref_value 7""",
    "EventMetadataEntry": "int64 key 1, XEventMetadata value 2",
    "XEventMetadata": "int64 id 1, string name 2, string display_name 4, repeated XStat stats 5",
    "StatMetadataEntry": "int64 key 1, XStatMetadata value 2",
    "XStatMetadata": "int64 id 1, string name 2",
}

_classes = declare("xplane", MESSAGES)
XSpace = _classes["XSpace"]

# For reading. One string that is not UTF-8 must not cost the whole plane.
_raw = declare(
    "raw_xplane",
    {name: fields.replace("string ", "bytes ") for name, fields in MESSAGES.items()},
)
RawPlane = _raw["XPlane"]
RawLine = _raw["XLine"]
RawEvent = _raw["XEvent"]
