"""Prints `src/data/generated.ts`: the views' JSON and the units, in TypeScript.

`make frontend-types` writes it, and a test checks that the committed file is up to date. The types
describe what `json_data` makes of each class.
"""

import ast
import inspect
import json
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from nnxprof.processing.base.paths import PHASES
from nnxprof.processing.base.tables import Floats, Ints
from nnxprof.processing.base.units import UNITS, UNKNOWN
from nnxprof.processing.by_module.memory.arguments import Kind
from nnxprof.processing.loading.details import Origin
from nnxprof.report.dashboard.views import VIEWS
from nnxprof.report.dashboard.views.compare import Comparison, Ranking
from nnxprof.report.dashboard.views.shared import Listing
from nnxprof.report.data.encoding import JSON_KEYS, Inlined
from nnxprof.report.wording.steps import PART_WORDS

_PLAIN = {int: "number", float: "number", str: "string", bool: "boolean", type(None): "null"}
_ALL_PRESENT = (Kind, Origin)  # A mapping by one of these has every key.


def typescript(hint: Any, classes: list[type]) -> str:
    """Adds the classes that `hint` names to `classes`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return "Phase" if arguments == PHASES else " | ".join(map(json.dumps, arguments))
    if hint in (Floats, Ints):
        return "number[]"
    parts = [typescript(each, classes) for each in arguments if each is not ...]
    if origin in (types.UnionType, typing.Union):
        return " | ".join(parts)
    if origin in (Mapping, dict):
        key, value = parts
        if typing.get_origin(arguments[0]) is typing.Literal and arguments[0] not in _ALL_PRESENT:
            return f"Partial<Record<{key}, {value}>>"
        return f"Record<string, {value}>"  # JSON's keys are strings, whatever they were.
    if origin in (list, Sequence) or ... in arguments:
        return f"({parts[0]})[]" if "|" in parts[0] else f"{parts[0]}[]"
    if origin is tuple:
        return f"[{', '.join(parts)}]"
    if hint not in _PLAIN and hint not in classes:
        classes.append(hint)
    return _PLAIN.get(hint) or hint.__name__


def fields_of(cls: type) -> dict[str, Any]:
    """The hints by key. What a plain class declares outside `__init__` is optional."""
    hints = typing.get_type_hints(cls)
    if not hasattr(cls, "__match_args__"):  # Named tuples, dataclasses and structs have it.
        hints = attributes_of(cls) | {f"{name}?": hint for name, hint in hints.items()}
    fields = {}
    for name, hint in hints.items():
        if typing.get_origin(hint) is Inlined:
            fields.update(fields_of(*typing.get_args(hint)))
        elif key := JSON_KEYS.get(name, name):
            fields[key] = hint
    return fields


def attributes_of(cls: type) -> dict[str, Any]:
    """Python keeps no annotation of an attribute that is set in a method, so this reads them."""
    names = vars(inspect.getmodule(cls))
    return {
        node.target.attr: eval(ast.unparse(node.annotation), names)
        for node in ast.walk(ast.parse(inspect.getsource(cls)))
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Attribute)
    }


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
    classes: list[type] = [Listing]

    def interface(name: str, fields: Mapping[str, Any]) -> list[str]:
        members = [f"  {key}: {typescript(hint, classes)};" for key, hint in fields.items()]
        return [f"export interface {name} {{", *members, "}"]

    views = {
        name: view if isinstance(view, type) else typing.get_type_hints(view)["return"]
        for name, view in VIEWS.items()
    }
    lines += interface("Views", views | {"compare": Comparison, "ranking": Ranking})
    for cls in classes:  # It grows meanwhile.
        lines += interface(cls.__name__, fields_of(cls))
    # TypeScript would merge two interfaces of one name.
    assert len({cls.__name__ for cls in classes}) == len(classes)
    return "\n".join(lines)


if __name__ == "__main__":
    print(source())
