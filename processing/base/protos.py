"""Protobuf message classes from a short table of fields.

No installed package ships the xplane or HLO messages. Declaring only the fields that we read, in
a pool of our own, needs no generated code and cannot clash with TensorFlow's copies.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bool": _Field.TYPE_BOOL,
    "bytes": _Field.TYPE_BYTES,
    "double": _Field.TYPE_DOUBLE,
    "int32": _Field.TYPE_INT32,
    "int64": _Field.TYPE_INT64,
    "string": _Field.TYPE_STRING,
    "uint64": _Field.TYPE_UINT64,
}


def declare(package: str, messages: Mapping[str, str]) -> dict[str, Any]:
    """Message classes by name.

        declare("shapes", {"Shape": "int32 dtype 2, repeated int64 dims 3"})["Shape"]

    A field is `[repeated | oneof] type name number`. A message's `oneof` fields form one group,
    named `value`. A map is a repeated message of `key 1` and `value 2`, as it is on the wire.
    """
    package = f"nnxprof.{package}"
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.proto", package=package, syntax="proto3"
    )
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for declaration in fields.split(","):
            *label, kind, field_name, number = declaration.split()
            field = message.field.add(name=field_name, number=int(number))
            field.label = _Field.LABEL_REPEATED if label == ["repeated"] else _Field.LABEL_OPTIONAL
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = f".{package}.{kind}"
            if label == ["oneof"]:
                if not message.oneof_decl:
                    message.oneof_decl.add(name="value")
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}"))
        for name in messages
    }
