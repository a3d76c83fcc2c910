"""A graph as Graphviz's DOT and as a Mermaid flowchart."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from nnxprof.processing.base.paths import parts_of
from nnxprof.processing.base.text import printable
from nnxprof.processing.by_module.graph import Edge, GraphData, Node
from nnxprof.processing.program.model import Shape

_DOT_STYLES = {
    "module": 'shape=box, style="rounded,filled", fillcolor="#dbe7f7"',
    "ops": "shape=ellipse",
    "op": "shape=ellipse",
    "input": "shape=plaintext",
    "output": "shape=plaintext",
}
_MERMAID_BRACKETS = {
    "module": ("[", "]"),
    "ops": ("([", "])"),
    "op": ("([", "])"),
    "input": ("[/", "/]"),
    "output": ("[/", "/]"),
}
_LONGEST_LABEL = 200


def to_dot(graph: GraphData) -> str:
    # Nodes are numbered, because DOT cannot quote some of the strings in their ids.
    numbers = {node.id: number for number, node in enumerate(graph.nodes)}

    def draw(node: Node) -> str:
        texts = f"label={_dot_string(node.label)}, tooltip={_dot_string(node.id)}"
        return f"n{numbers[node.id]} [{texts}, {_DOT_STYLES[node.kind]}];"

    def frame(number: int, name: str) -> tuple[str, str]:
        return f"subgraph cluster_{number} {{ label={_dot_string(name)};", "}"

    lines = [
        'graph [fontname="sans-serif", labeljust=l, style=rounded, color=gray];',
        *([f"label={_dot_string(graph.title)};"] if graph.title else []),
        'node [fontname="sans-serif"];',
        'edge [fontname="monospace", fontsize=10];',
        *_nested(graph, draw, frame),
        *(
            f"n{numbers[edge.source]} -> n{numbers[edge.target]} "
            f"[label={_dot_string(' ' + _array(edge))}];"
            for edge in graph.edges
        ),
    ]
    return "\n".join(["digraph {", *(f"  {line}" for line in lines), "}"])


def to_mermaid(graph: GraphData) -> str:
    numbers = {node.id: number for number, node in enumerate(graph.nodes)}

    def draw(node: Node) -> str:
        opening, closing = _MERMAID_BRACKETS[node.kind]
        return f"n{numbers[node.id]}{opening}{_mermaid_string(node.label)}{closing}"

    def frame(number: int, name: str) -> tuple[str, str]:
        return f"subgraph group{number}[{_mermaid_string(name)}]", "end"

    lines = [
        *_nested(graph, draw, frame),
        *(
            f"n{numbers[edge.source]} -->|{_mermaid_string(_array(edge))}| n{numbers[edge.target]}"
            for edge in graph.edges
        ),
    ]
    title = ["---", f"title: {_mermaid_string(graph.title)}", "---"] if graph.title else []
    return "\n".join([*title, "flowchart TD", *(f"  {line}" for line in lines)])


@dataclass
class _Group:
    """An expanded module, drawn as a frame around its nodes."""

    number: int
    nodes: list[Node] = field(default_factory=list)
    groups: dict[str, "_Group"] = field(default_factory=dict)


def _nested(
    graph: GraphData, draw: Callable[[Node], str], frame: Callable[[int, str], tuple[str, str]]
) -> Iterator[str]:
    top, count = _Group(0), 0
    for node in graph.nodes:
        parts = parts_of(node.path) if node.path else []
        group = top
        for part in parts[:-1] if node.kind == "module" else parts:
            if part not in group.groups:
                count += 1
                group.groups[part] = _Group(count)
            group = group.groups[part]
        group.nodes.append(node)

    def lines(group: _Group) -> Iterator[str]:
        yield from map(draw, group.nodes)
        for name, inner in group.groups.items():
            opening, closing = frame(inner.number, name)
            yield from (opening, *(f"  {line}" for line in lines(inner)), closing)

    return lines(top)


def _array(edge: Edge) -> str:
    return str(Shape(edge.dtype, edge.shape))


def _short(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_LABEL else f"{text[:_LONGEST_LABEL]}...")


def _dot_string(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", _short(text)).replace("&", "&amp;") + '"'


def _mermaid_string(text: str) -> str:
    return '"' + re.sub(r"""["#&<>`|%\\$*]""", lambda m: f"#{ord(m[0])};", _short(text)) + '"'
