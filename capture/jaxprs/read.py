"""Reads a jaxpr into the program model, with each op named as XLA would name it."""

import math
import os
import string
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import count, product
from typing import Any, NamedTuple

from jax.extend.core import Literal

from nnxprof import capture
from nnxprof.capture.internals import private_jax
from nnxprof.capture.internals.releases import jaxprs_in_params
from nnxprof.capture.jaxprs.primitives import OPCODES, attributes_of, shape_of
from nnxprof.processing.format.scope_syntax import escape
from nnxprof.processing.program.arguments import Role
from nnxprof.processing.program.model import Computation, Frame, Op, Program, Shape

_INSPECTION = os.path.join(capture.FOLDER, "inspection", "")
# These are the only parameters of a call that are worth showing.
_OF_CALLS = ("name", "length", "reverse")
_LONGEST_PARAMETER = 120
_SEGMENTS = {"remat2": "/checkpoint", "checkpoint": "/checkpoint", "scan": "/while/body"}


class Argument(NamedTuple):
    name: str
    role: Role


def read_jaxpr(jaxpr: Any, name: str, arguments: Sequence[Argument], results: int) -> Program:
    """Reads a jaxpr whose first `results` outputs are results, and the rest updated state."""
    reader = _Reader()
    body = _Body(reader, _Caller(f"jit({name})"))
    parameters = []
    for number, (variable, argument) in enumerate(zip(jaxpr.invars, arguments, strict=True)):
        op = body.parameter(number, (shape_of(variable.aval),))
        op.op_name = argument.name
        text = f"{op.name}:{op.shapes[0]} = argument {argument.name}"
        op.attributes = {**op.attributes, "role": argument.role, "text": text}
        parameters.append(op)
    entry = body.finish(body.read(jaxpr, parameters)[:results])
    return Program(name, entry, reader.computations)


class Stack(Sequence[Frame]):
    """The Python stack of an equation, without JAX's frames and ours.

    It is read when first needed, as counting FLOPs needs hardly any.
    """

    def __init__(self, eqn: Any) -> None:
        self._eqn = eqn

    def __getitem__(self, index: Any) -> Any:
        return self._frames[index]

    def __iter__(self) -> Iterator[Frame]:
        return iter(self._frames)

    def __len__(self) -> int:
        return len(self._frames)

    @cached_property
    def _frames(self) -> list[Frame]:
        frames = []
        for code, offset in private_jax.frames_of(self._eqn.source_info.traceback):
            file = code.co_filename
            if not file.startswith((private_jax.FOLDER, capture.FOLDER)):
                frames.append(Frame(file, private_jax.line_of(code, offset), code.co_name))
            elif file.startswith(_INSPECTION):
                break  # Beyond is whoever asked for the inspection.
        return frames


class _Caller(NamedTuple):
    op_name: str
    # Set inside JAX's own functions, whose cached jaxprs remember only their first caller.
    stack: Stack | None = None


class _Reader:
    """The state that the computations of one program share while they are read."""

    def __init__(self) -> None:
        self.computations: list[Computation] = []
        self.variables = variable_names()
        self.numbers = count()


class _Body:
    """One computation while it is read. An inner jaxpr is read again for each of its callers."""

    def __init__(self, reader: _Reader, caller: _Caller) -> None:
        self._reader = reader
        self._caller = caller
        self._ops: list[Op] = []

    def read(self, jaxpr: Any, inputs: Sequence[Op]) -> list[Op]:
        """Adds the equations, and returns the ops that hold the outputs."""
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable in jaxpr.constvars:
            name, shape = next(self._reader.variables), shape_of(variable.aval)
            values[variable] = self._add("constant", (shape,), name, text=f"{name}:{shape} = const")

        def value(atom: Any) -> Op:
            if isinstance(atom, Literal):
                return self._add(
                    "constant", (shape_of(atom.aval),), alias=_Text(_literal_text, atom)
                )
            return values[atom]

        unused = _unused_initialisers(jaxpr)
        for eqn, scopes in zip(jaxpr.eqns, _name_stacks(jaxpr.eqns), strict=True):
            if id(eqn) in unused:
                continue
            results = self._equation(eqn, scopes, [value(atom) for atom in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [value(atom) for atom in jaxpr.outvars]

    def finish(self, results: Sequence[Op]) -> Computation:
        root = self._tuple(results)
        root.attributes = {"text": _Text(_return_text, results)}
        computation = Computation(self._caller.op_name, self._ops, root)
        self._reader.computations.append(computation)
        return computation

    def parameter(self, number: int, shapes: tuple[Shape, ...]) -> Op:
        name = next(self._reader.variables) if len(shapes) == 1 else None
        return self._add("parameter", shapes, name, parameter_number=number)

    def _add(
        self,
        opcode: str,
        shapes: tuple[Shape, ...],
        name: str | None = None,
        operands: Sequence[Op] = (),
        **attributes: Any,
    ) -> Op:
        """Adds an op. One without `text` only connects other ops, and no listing shows it."""
        name = name or f"{opcode}.{next(self._reader.numbers)}"
        op = Op(name, opcode, shapes, tuple(operands), attributes={"text": "", **attributes})
        self._ops.append(op)
        return op

    def _tuple(self, elements: Sequence[Op]) -> Op:
        return self._add("tuple", tuple(op.shapes[0] for op in elements), operands=elements)

    def _element(self, op: Op, index: int, shape: Shape, name: str) -> Op:
        return self._add("get-tuple-element", (shape,), name, [op], tuple_index=index)

    def _equation(self, eqn: Any, scopes: str, operands: list[Op]) -> list[Op]:
        primitive = eqn.primitive.name
        prefix = f"{self._caller.op_name}/{scopes}" if scopes else self._caller.op_name
        stack = Stack(eqn) if self._caller.stack is None else self._caller.stack
        shapes = tuple(shape_of(variable.aval) for variable in eqn.outvars)
        names = [next(self._reader.variables) for _ in shapes]
        is_library = self._caller.stack is not None or is_jax_function(eqn)
        inside = prefix + _segments_inside(eqn)
        caller = _Caller(inside, stack if is_library else None)
        op, first = self._operation(eqn, operands, shapes, caller)
        op.op_name, op.stack = f"{prefix}/{primitive}", stack
        text = _Text(_equation_text, eqn, names, operands)
        op.attributes = {**op.attributes, "primitive": primitive, "text": text}
        if first is None and len(shapes) == 1:
            op.name = names[0]
            return [op]
        return [
            self._element(op, index, shape, name)
            for index, shape, name in zip(count(first or 0), shapes, names)
        ]

    def _operation(
        self, eqn: Any, operands: list[Op], shapes: tuple[Shape, ...], caller: _Caller
    ) -> tuple[Op, int | None]:
        """Returns the op and, if it gives a tuple, the index of the equation's first result."""
        primitive, params = eqn.primitive.name, eqn.params
        if primitive == "scan":
            constants, carried = private_jax.scan_operands(eqn)
            return self._loop(operands, shapes, caller, constants, carried, params), 0
        if primitive == "while":
            constants = params["cond_nconsts"] + params["body_nconsts"]
            return self._loop(operands, shapes, caller, constants, len(shapes), params), 0
        if primitive == "cond":
            return self._conditional(operands, shapes, caller, params["branches"]), 0
        opcode = OPCODES.get(primitive, "custom-call")
        if opcode == "opt-barrier":
            return self._add(opcode, shapes, operands=[self._tuple(operands)]), 0
        if opcode == "custom-call" and (callee := _callee(eqn)) is not None:
            return self._call(eqn, operands, shapes, caller, callee), 0
        if primitive == "select_and_scatter_add":
            operands = operands[::-1]  # HLO has the gradient second.
        return self._add(opcode, shapes, operands=operands, **attributes_of(eqn, opcode)), None

    def _call(
        self, eqn: Any, operands: list[Op], shapes: tuple[Shape, ...], caller: _Caller, jaxpr: Any
    ) -> Op:
        body = _Body(self._reader, caller)
        parameters = [
            body._add(
                "parameter",
                (shape_of(variable.aval),),
                parameter_number=number,
                alias=shown(operands[number]),
            )
            for number, variable in enumerate(jaxpr.invars)
        ]
        op = self._add("call", shapes, operands=operands, copies=_copies(eqn))
        op.calls = (body.finish(body.read(jaxpr, parameters)),)
        return op

    def _input(self, parameter: Op, index: int, variable: Any, text: str) -> Op:
        """An input of a loop's body or of a branch, which `parameter` holds at `index`."""
        name, shape = next(self._reader.variables), shape_of(variable.aval)
        op = self._element(parameter, index, shape, name)
        op.attributes = {**op.attributes, "text": f"{name}:{shape} = {text}"}
        return op

    def _conditional(
        self, operands: list[Op], shapes: tuple[Shape, ...], caller: _Caller, branches: Any
    ) -> Op:
        shared = self._tuple(operands[1:])
        op = self._add("conditional", shapes, operands=[operands[0], *[shared] * len(branches)])
        for branch in branches:
            body = _Body(self._reader, caller)
            parameter = body.parameter(0, shared.shapes)
            inputs = [
                body._input(parameter, index, variable, f"operand {shown(operands[index + 1])}")
                for index, variable in enumerate(branch.jaxpr.invars)
            ]
            op.calls += (body.finish(body.read(branch.jaxpr, inputs)),)
        return op

    def _loop(
        self,
        operands: list[Op],
        shapes: tuple[Shape, ...],
        caller: _Caller,
        constants: int,
        carried: int,
        params: Any,
    ) -> Op:
        """Adds a loop. HLO keeps its state in one tuple: here the results, then the inputs."""
        carry = range(constants, constants + carried)
        stacked = [self._add("constant", (shape,)) for shape in shapes[carried:]]
        state = self._tuple([*operands[constants : carry.stop], *stacked, *operands])
        positions = list(range(len(operands)))
        if "length" in params:
            op = self._add("while", state.shapes, operands=[state], trip_count=params["length"])
            parts = [(params["jaxpr"], positions)]
        else:
            op = self._add("while", state.shapes, operands=[state])
            tested = params["cond_nconsts"]
            parts = [
                (params["body_jaxpr"], positions[tested:]),
                (params["cond_jaxpr"], positions[:tested] + positions[constants:]),
            ]
        for closed, read in parts:
            body = _Body(self._reader, caller)
            parameter = body.parameter(0, state.shapes)
            inputs = []
            for position, variable in zip(read, closed.jaxpr.invars, strict=True):
                slot = position - constants if position in carry else len(shapes) + position
                role = "carry from" if position in carry else "slice of"
                text = f"{role if position >= constants else 'operand'} {shown(operands[position])}"
                inputs.append(body._input(parameter, slot, variable, text))
            op.calls += (body.finish(body.read(closed.jaxpr, inputs)),)
        return op


def _segments_inside(eqn: Any) -> str:
    """What XLA adds to the names of the ops inside `eqn`, as far as their readers need it."""
    if eqn.primitive.name == "jit":
        return f"/jit({escape(eqn.params['name'])})"
    return _SEGMENTS.get(eqn.primitive.name, "")


def _unused_initialisers(jaxpr: Any) -> set[int]:
    """The ids of equations that compute from no data, and that nothing needs.

    Flax's bridge makes a module's weights anew in each call, and then replaces them.
    """
    eqns = jaxpr.eqns
    if not any(eqn.primitive.name.startswith("random_") for eqn in eqns):
        return set()
    given = {x for x in (*jaxpr.invars, *jaxpr.constvars) if shape_of(x.aval).size > 1}
    given = {x for x in given if not shape_of(x.aval).dtype.startswith(("key", "u32"))}
    for eqn in eqns:
        if any(not isinstance(atom, Literal) and atom in given for atom in eqn.invars):
            given.update(eqn.outvars)
    needed, unused = {x for x in jaxpr.outvars if not isinstance(x, Literal)}, set()
    for eqn in reversed(eqns):
        if eqn.effects or any(x in needed or x in given for x in eqn.outvars):
            needed.update(atom for atom in eqn.invars if not isinstance(atom, Literal))
        else:
            unused.add(id(eqn))
    return unused


def _callee(eqn: Any) -> Any:
    """The jaxpr that a call of any kind runs once on its operands, or None."""
    inner = list(jaxprs_in_params(eqn.params))
    if len(inner) != 1 or "cost_estimate" in eqn.params:  # A Pallas kernel runs once per block.
        return None
    fits = (len(inner[0].invars), len(inner[0].outvars)) == (len(eqn.invars), len(eqn.outvars))
    return inner[0] if fits else None


def _copies(eqn: Any) -> int:
    """On how many devices the body runs, each with its own shard."""
    if eqn.primitive.name != "shard_map":
        return 1
    mesh = eqn.params["mesh"]
    axes = eqn.params.get("newly_manual_axes") or eqn.params.get("manual_axes") or ()
    return math.prod(mesh.shape[axis] for axis in axes)


def _name_stacks(eqns: Sequence[Any]) -> list[str]:
    """The scopes of each equation.

    Differentiating a scan moves what is the same in every iteration to just before it, and
    drops the scopes around the scan from those equations. This puts them back.
    """
    names = [str(eqn.source_info.name_stack) for eqn in eqns]
    for position, scan in enumerate(eqns):
        if scan.primitive.name != "scan" or "jvp(" not in names[position]:
            continue
        varying = {id(atom) for atom in scan.invars[private_jax.scan_operands(scan)[0] :]}
        for earlier in reversed(range(position)):
            name = names[earlier]
            feeds_iterations = any(id(variable) in varying for variable in eqns[earlier].outvars)
            if "jvp(" in name or name.startswith(("[", "^")) or feeds_iterations:
                break
            names[earlier] = f"{names[position]}/{name}".rstrip("/")
    return names


def is_jax_function(eqn: Any) -> bool:
    """Whether `eqn` calls a jitted function of JAX's own, such as `relu` or `where`."""
    if eqn.primitive.name != "jit":
        return False
    return private_jax.is_jaxs_source(eqn.params["jaxpr"].jaxpr.debug_info.func_src_info or "")


def variable_names() -> Iterator[str]:
    """Yields a, b, ..., z, aa, ab, and so on."""
    for length in count(1):
        yield from map("".join, product(string.ascii_lowercase, repeat=length))


class _Text(partial[str]):
    """A function's result, worked out only when it is printed, as counting FLOPs needs no text."""

    def __str__(self) -> str:
        return self()


def _equation_text(eqn: Any, names: Sequence[str], operands: Sequence[Op]) -> str:
    """An equation as one line. JAX's own printer renames the variables on every call."""
    results = (f"{n}:{shape_of(v.aval)}" for n, v in zip(names, eqn.outvars, strict=True))
    parameters = " ".join(_parameters(eqn.params))
    call = eqn.primitive.name + (parameters and f"[{parameters}]")
    return " ".join([*results, *(["="] if names else []), call, *map(shown, operands)])


def _return_text(results: Sequence[Op]) -> str:
    return " ".join(["return", *map(shown, results)])


def _literal_text(literal: Literal) -> str:
    shape, value = shape_of(literal.aval), literal.val
    if shape.dims:
        return f"[...]:{shape}"
    is_float = shape.dtype.startswith(("f", "bf"))
    return f"{float(value):g}:{shape}" if is_float else f"{value}:{shape}"


def shown(op: Op) -> str:
    """An operand's name in a listing. A call's parameter has the name of the passed value."""
    return str(op.attributes.get("alias", op.name))


def _parameters(params: dict[str, Any]) -> Iterator[str]:
    is_call = any(True for _ in jaxprs_in_params(params))
    for name, value in params.items():
        if value is None or value is False or (is_call and name not in _OF_CALLS):
            continue
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            value = tuple(value)
        text = " ".join(str(value).split())
        if "sharding" in name and "'" not in text:
            continue  # It names no mesh axis.
        cut = text if len(text) <= _LONGEST_PARAMETER else f"{text[:_LONGEST_PARAMETER]}..."
        yield f"{name}={cut}"
