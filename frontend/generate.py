"""Prints `src/data/generated.ts`: the rows and units that Python defines, in TypeScript.

`make frontend-types` writes it, and a test checks that the committed file is up to date.
"""

import json
import types
import typing
from collections.abc import Mapping
from typing import Any

from nnxprof.processing.base.errors import Notice
from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.base.units import UNITS, UNKNOWN
from nnxprof.processing.findings.check import Finding
from nnxprof.processing.profile.modules import Module
from nnxprof.processing.profile.ops import WholeOp
from nnxprof.processing.profile.programs import CompileTime
from nnxprof.processing.profile.sharding import Collective, Traffic, Weight
from nnxprof.processing.profile.steps import Holder, Step
from nnxprof.processing.profile.summary import Throughput
from nnxprof.report.wording.steps import PART_WORDS

_ROWS = (
    *(Collective, CompileTime, Finding, Holder, Module, Notice),
    *(Step, Throughput, Traffic, Weight, WholeOp),
)
_PLAIN = {int: "number", float: "number", str: "string", bool: "boolean", type(None): "null"}


def typescript(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return "Phase" if arguments == PHASES else " | ".join(map(json.dumps, arguments))
    if origin in (types.UnionType, typing.Union):
        return " | ".join(map(typescript, arguments))
    if origin in (Mapping, dict):
        return f"Partial<Record<{', '.join(map(typescript, arguments))}>>"
    if origin is list:
        return f"{typescript(arguments[0])}[]"
    return _PLAIN.get(hint) or hint.__name__


def source() -> str:
    lines = [
        "// Written by `make frontend-types` from the Python classes of these names. Do not edit.",
        f"export const UNKNOWN = {json.dumps(UNKNOWN)};",
        "export const UNITS: Record<string, [least: number, size: number, suffix: string][]> =",
        f"  {json.dumps(UNITS)};",
        f"export const PHASES = {json.dumps(PHASES)} as const;",
        "export type Phase = (typeof PHASES)[number];",
        f"export const PART_WORDS = {json.dumps(PART_WORDS)} as const;",
    ]
    for row in _ROWS:
        hints = typing.get_type_hints(row).items()
        fields = [f"  {name.replace('class_name', 'class')}: {typescript(x)};" for name, x in hints]
        lines += [f"export interface {row.__name__} {{", *fields, "}"]
    return "\n".join(lines)


if __name__ == "__main__":
    print(source())
