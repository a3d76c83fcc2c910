"""The one graph builder: a program's dataflow between modules, or between the ops of one."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.base.paths import OUTSIDE, is_within, lineage
from nnxprof.processing.by_module.graph import Edge, GraphData, Node, module_node
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.program.arguments import Role, argument_name, roles
from nnxprof.processing.program.dataflow import DEEPEST_TUPLE, Dataflow, Value
from nnxprof.processing.program.model import Computation, Op, Program, Shape, short_name
from nnxprof.processing.program.opcodes import ARITHMETIC, PLUMBING, PRODUCTS, is_combined


class Array(NamedTuple):
    """An array's type, and the op that made it."""

    op: Op
    shape: Shape


class FlatProgram:
    """The program's arguments, and the ops that `keep` accepts.

    Arrays flow straight through every other op. A loop's carry makes a cycle.
    """

    def __init__(self, program: Program, keep: Callable[[Op], bool], *, open_fusions: bool) -> None:
        self._flow = Dataflow(program)
        self._open_fusions = open_fusions
        self._found: dict[Value, tuple[Array, ...]] = {}
        self._root = program.entry.root
        self.arguments = [op for op in program.entry.ops if op.opcode == "parameter"]
        self.ops = [op for op in self._leaves(program.entry, set()) if keep(op)]
        self._kept = {*self.arguments, *self.ops}

    def inputs(self, op: Op) -> list[Array]:
        """What `op` reads."""
        return list(dict.fromkeys(x for operand in op.operands for x in self._origins(operand)))

    def results(self) -> list[tuple[Array, ...]]:
        """For each of the program's results, what it is made from."""
        results = self._root.operands if self._root.opcode == "tuple" else (self._root,)
        return [self._origins(result) for result in results]

    def _leaves(self, computation: Computation, seen: set[Computation]) -> Iterator[Op]:
        for op in computation.ops:
            if op.is_container and (self._open_fusions or op.opcode != "fusion"):
                for body in op.calls:
                    if body not in seen:
                        seen.add(body)
                        yield from self._leaves(body, seen)
            elif op.opcode not in PLUMBING:
                yield op

    def _origins(self, start: Op) -> tuple[Array, ...]:
        first = Value(start)
        if first not in self._found:
            found: dict[Array, None] = {}
            pending, seen = [first], {first}
            while pending:
                value = op, index = pending.pop()
                if value in self._found:
                    found.update(dict.fromkeys(self._found[value]))
                elif op in self._kept:
                    position = index[0] if index and 0 <= index[0] < len(op.shapes) else 0
                    found.update((Array(op, s), None) for s in op.shapes[position : position + 1])
                elif len(index) <= DEEPEST_TUPLE:
                    earlier = [each for each in self._behind(value) if each not in seen]
                    seen.update(earlier)
                    pending.extend(reversed(earlier))
            self._found[first] = tuple(found)
        return self._found[first]

    def _behind(self, value: Value) -> list[Value]:
        """What `value` is another name for, or else is computed from."""
        op, index = value
        if (sources := self._flow.sources(value)) is not None:
            return sources
        if index and is_combined(op):
            return [Value(x, index[1:]) for x in op.operands[index[0] : index[0] + 1]]
        return [Value(x, index if op.opcode == "copy" else ()) for x in op.operands]


_LABELLED_OPS = 3
_FUNCTION = re.compile(r"/jit\(_?([a-z]\w*)\)/[\w-]+$")

_T = TypeVar("_T")


def module_graph(program: Program, attributor: OpAttributor) -> GraphData:
    """The finest graph of the forward pass, for `graph.collapse`. Weights are left out.

    The ops between a module's children are drawn if they join several arrays, use weights or
    multiply matrices. In an optimised program, shared work such as a mask gives edges from its
    first module to the others.
    """
    flow = FlatProgram(program, _is_the_models, open_fusions=True)
    owners = {op: attributor.owner(op) for op in flow.ops}
    forward: dict[Op, Owner] = {}
    for op, owner in owners.items():
        # An update by hand has no phase, but it reads a gradient.
        read = [value.op for value in flow.inputs(op) if value.op in owners]
        if owner.phase == "forward" or (owner.phase == "other" and forward.keys() >= set(read)):
            forward[op] = owner
    graph = _ModuleGraph(flow, forward or owners)
    if not program.is_compiled:
        return graph.build({})
    shared = {
        op: [share.owner.path for share in shares]
        for op in forward
        if op.opcode in PRODUCTS and len(shares := attributor.shares(op)) > 1
    }
    return replace(_as_returned(graph.build(shared), attributor.rows), is_optimised=True)


def op_graph(program: Program, attributor: OpAttributor, path: str) -> GraphData:
    """The ops of one module and its children, and the modules and arguments next to them.

    A fusion is one op. Only a module with no op in the forward pass shows its other phases.
    """
    flow = FlatProgram(program, lambda op: True, open_fusions=False)
    owners = {op: attributor.owner(op) for op in flow.ops}
    inside = [op for op in flow.ops if _takes_part(op, attributor, path)]
    if forward := [op for op in inside if owners[op].phase == "forward"]:
        inside = forward
        owners = {op: owner for op, owner in owners.items() if owner.phase in ("forward", "other")}
    nodes = {op: _input_node(op) for op in flow.arguments}
    nodes |= {op: module_node(owner.path) for op, owner in owners.items()}
    nodes |= {op: Node(f"%{op.name}", "op", _op_label(op), owners[op].path) for op in inside}
    ours = {nodes[op].id for op in inside}
    whole = _connect(nodes, {op: flow.inputs(op) for op in owners}, flow.results())
    edges = tuple(edge for edge in whole.edges if edge.source in ours or edge.target in ours)
    used = ours.union(*((edge.source, edge.target) for edge in edges))
    return GraphData(tuple(node for node in whole.nodes if node.id in used), edges)


class _ModuleGraph:
    """A module without children is one node. The ops of any other are grouped into runs."""

    def __init__(self, flow: FlatProgram, owners: Mapping[Op, Owner]) -> None:
        original = _originals(flow, owners)

        def once(values: Iterable[Array]) -> list[Array]:
            return [value._replace(op=original.get(value.op, value.op)) for value in values]

        self._paths = {op: owners[op].path for op in original.values()}
        self._inputs = {op: once(flow.inputs(op)) for op in self._paths}
        # Results that any backward or optimizer op feeds are no outputs of the forward pass.
        later = set(flow.ops).difference(owners)
        self._results = [
            once(x) for x in flow.results() if later.isdisjoint(value.op for value in x)
        ]
        arguments = roles(flow.arguments)
        self._data = [op for op, role in arguments.items() if role == "input"]
        self._weights = [op for op, role in arguments.items() if role == "weight"]
        self._results = [x for x in self._results if not self._is_state(x, arguments)]
        paths = set(self._paths.values())
        self._parents = {OUTSIDE, *(above for path in paths for above in lineage(path)[:-1])}

    def _is_state(self, result: Sequence[Array], arguments: Mapping[Op, Role]) -> bool:
        """Whether it is the next value of one of the model's arrays, such as a running mean.

        Such a result is computed from the old value within one module, with one shape throughout.
        """

        def alike(op: Op) -> Iterable[Op]:
            is_own = self._paths.get(op) == self._paths.get(value.op)
            return (x.op for x in self._inputs.get(op, ()) if is_own and x.shape == value.shape)

        for value in result:
            earlier = _reach([value.op], alike)
            found = {arguments[op] for op in earlier if op in arguments}
            is_matmul = any(op.opcode in PRODUCTS for op in earlier)
            if found and "input" not in found and not is_matmul:
                return True
        return False

    def build(self, shared: Mapping[Op, Sequence[str]]) -> GraphData:
        """Build the graph. `shared` has the modules of each merged matmul, and all are drawn."""
        nodes = {op: _input_node(op) for op in self._data}
        runs = self._runs()
        counts: dict[str, int] = defaultdict(int)
        for op in self._live:
            path = self._paths[op]
            if path not in self._parents:
                nodes[op] = module_node(path)
            elif op not in nodes:
                counts[path] += 1
                owner = None if path == OUTSIDE else path
                node = Node(f"{path}/#{counts[path]}", "ops", _run_label(runs[op]), owner)
                nodes |= dict.fromkeys(runs[op], node)
        inputs = {op: self._inputs[op] for op in self._live}

        def is_alike(op: Op, user: Op) -> bool:
            return nodes.get(user) == nodes[op] and user.opcode not in PRODUCTS

        others = {
            op: [module_node(path) for path in paths if path not in self._parents]
            for matmul, paths in shared.items()
            if matmul in inputs and nodes[matmul].kind == "module"
            # The ops that slice the merged result apart are named after only one of the modules.
            for op in _reach([matmul], lambda x: (y for y in self._users[x] if is_alike(x, y)))
        }
        graphs = [
            _connect(nodes | {op: x[n] for op, x in others.items() if x[n:]}, inputs, self._results)
            for n in range(max([1, *map(len, others.values())]))
        ]
        distinct = {nodes[op].id: run for op, run in runs.items()}
        minor = (name for name, run in distinct.items() if self._passes_on(run, nodes))
        return GraphData(
            _interleaved(graph.nodes for graph in graphs),
            _interleaved(graph.edges for graph in graphs),
            frozenset(minor),
        )

    @cached_property
    def _users(self) -> dict[Op, list[Op]]:
        users: dict[Op, list[Op]] = defaultdict(list)
        for op, values in self._inputs.items():
            for value in values:
                users[value.op].append(op)
        return users

    def _downstream(self, starts: Iterable[Op]) -> set[Op]:
        return _reach(starts, self._users.__getitem__)

    @cached_property
    def _weighted(self) -> set[Op]:
        return self._downstream(self._weights)

    @cached_property
    def _live(self) -> dict[Op, None]:
        """The ops to draw, in order. Constants are left out, as XLA shares them between modules."""
        # A module that reads only weights, such as a position embedding, is a start too.
        live = self._downstream(self._data)
        weights = self._weighted - live
        # But an op that only casts or joins a matmul's weights is not a start.
        multiplied = _reach(
            (op for op in live if op.opcode in PRODUCTS),
            lambda op: (x.op for x in self._inputs.get(op, ()) if _rearranges(x.op, weights)),
        )
        tables = [
            op
            for op, path in self._paths.items()
            if op in weights and op not in multiplied and path not in self._parents
        ]
        live |= self._downstream(tables)
        # A run that leads nowhere only saves values for the backward pass.
        ends = [
            op for op, path in self._paths.items() if path not in self._parents or path == OUTSIDE
        ]
        ends += [value.op for values in self._results for value in values]
        live &= _reach(ends, lambda op: (value.op for value in self._inputs.get(op, ())))
        return dict.fromkeys(op for op in self._paths if op in live)

    def _runs(self) -> dict[Op, list[Op]]:
        """For each op of a module with children, the connected ops with no child's call between."""
        stages: dict[Op, int] = {}  # How many times the data has changed module on its way here.
        runs: dict[Op, list[Op]] = {}

        def merge(one: Op, other: Op) -> None:
            small, large = sorted((runs[one], runs[other]), key=len)
            if small is not large:
                large.extend(small)
                runs.update(dict.fromkeys(small, large))

        for op in self._live:
            path = self._paths[op]
            earlier = [value.op for value in self._inputs[op] if value.op in stages]
            stages[op] = max((stages[x] + (self._paths[x] != path) for x in earlier), default=0)
            if path in self._parents:
                runs[op] = [op]
                for source in earlier:
                    if self._paths[source] == path and stages[source] == stages[op]:
                        merge(source, op)
        order = {op: position for position, op in enumerate(self._live)}
        for run in {id(run): run for run in runs.values()}.values():
            run.sort(key=order.__getitem__)
        return runs

    def _passes_on(self, run: list[Op], nodes: Mapping[Op, Node]) -> bool:
        read = {value.op for op in run for value in self._inputs[op]}.difference(run)
        drawn = {nodes[source] for source in read if source in nodes}
        has_weights = any(source in self._weighted for source in read if source not in nodes)
        return len(drawn) <= 1 and not has_weights and all(op.opcode not in PRODUCTS for op in run)


def _interleaved(sequences: Iterable[Sequence[_T]]) -> tuple[_T, ...]:
    items = chain.from_iterable(zip_longest(*sequences))
    return tuple(dict.fromkeys(item for item in items if item is not None))


def _rearranges(op: Op, weights: Container[Op]) -> bool:
    return op in weights and op.opcode not in PRODUCTS and op.opcode not in ARITHMETIC


def _reach(starts: Iterable[Op], neighbours: Callable[[Op], Iterable[Op]]) -> set[Op]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        new = set(neighbours(pending.pop())) - reached
        reached |= new
        pending.extend(new)
    return reached


def _originals(flow: FlatProgram, ops: Iterable[Op]) -> dict[Op, Op]:
    """Map each op to the first that computes the same, as XLA copies ops into several fusions."""
    original: dict[Op, Op] = {}
    known: dict[object, Op] = {}
    for op in ops:
        inputs = tuple(original.get(value.op, value.op) for value in flow.inputs(op))
        original[op] = known.setdefault((op.op_name, op.opcode, op.shapes, inputs), op)
    return original


def _as_returned(graph: GraphData, records: Mapping[str, ModuleRecord]) -> GraphData:
    """Undoes XLA's merging and reordering of axes, where the capture noted the true shapes."""
    paths = {node.id: node.path for node in graph.nodes}
    unknown = ModuleRecord()

    def restored(edge: Edge) -> Edge:
        source, target = paths[edge.source] or "", paths[edge.target] or ""
        returned = None if is_within(target, source) else records.get(source, unknown).outputs
        received = None if is_within(source, target) else records.get(target, unknown).inputs
        for noted in (returned, received):
            fitting = {
                shape.dims
                for shape in map(Shape.parse, noted or ())
                if shape and (shape.dtype, shape.size) == (edge.dtype, math.prod(edge.shape))
            }
            if fitting:
                return edge._replace(shape=fitting.pop()) if len(fitting) == 1 else edge
        return edge

    return replace(graph, edges=tuple(dict.fromkeys(map(restored, graph.edges))))


def _connect(
    nodes: Mapping[Op, Node], inputs: Mapping[Op, list[Array]], results: Sequence[Sequence[Array]]
) -> GraphData:
    """The edges between `nodes`, and from them to the program's results."""
    flows = [(value, nodes[op]) for op, values in inputs.items() for value in values]
    results = [values for values in results if any(value.op in nodes for value in values)]
    outputs = []
    for number, values in enumerate(results):
        label = "output" if len(results) == 1 else f"output {number}"
        outputs.append(Node(f"[{label}]", "output", label))
        flows.extend((value, outputs[-1]) for value in values)
    edges = dict.fromkeys(
        Edge(nodes[value.op].id, target.id, value.shape.dims, short_name(value.shape.dtype))
        for value, target in flows
        if nodes.get(value.op, target) != target
    )
    sources = {edge.source for edge in edges}
    drawn = (node for node in nodes.values() if node.kind != "input" or node.id in sources)
    return GraphData((*dict.fromkeys(drawn), *outputs), tuple(edges))


def _is_the_models(op: Op) -> bool:
    """False for an op that XLA added, since a guess at its module could make a false edge."""
    return "/" in op.op_name and op.opcode != "copy" and not is_combined(op)


def _takes_part(op: Op, attributor: OpAttributor, path: str) -> bool:
    owners = (
        [share.owner for share in attributor.shares(op)] if op.calls else [attributor.owner(op)]
    )
    return any(is_within(owner.path, path) for owner in owners)


def _input_node(op: Op) -> Node:
    return Node(f"[input {argument_name(op)}]", "input", argument_name(op))


def _op_label(op: Op) -> str:
    return str(op.attributes.get("primitive", op.name))


def _name_in_code(op: Op) -> str:
    """The jitted function that the op is directly in, such as `relu`, or else its primitive."""
    function = _FUNCTION.search(op.op_name)
    return function[1] if function else str(op.attributes.get("primitive", op.opcode))


def _run_label(run: list[Op]) -> str:
    kinds: tuple[Callable[[Op], bool], ...] = (
        lambda op: op.opcode in PRODUCTS,
        lambda op: op.opcode in ARITHMETIC or op.opcode in ("concatenate", "map"),
    )
    telling = [op for is_kind in kinds for op in run if is_kind(op)] or run
    names = list(dict.fromkeys(map(_name_in_code, telling)))
    return ", ".join(names[:_LABELLED_OPS]) + (", ..." if len(names) > _LABELLED_OPS else "")
