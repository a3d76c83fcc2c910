"""Finds the kind of each argument of a program, and the module that it belongs to.

A name such as `model.states[0][17]` names no module, so the dataflow decides. A parameter belongs
to the module that computes with it, and optimizer state to the parameter whose update it feeds.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.attribution.scopes import Owner
from nnxprof.processing.base.paths import OPTIMIZER, OUTSIDE, lineage
from nnxprof.processing.program.arguments import Role, argument_name, model_arguments, roles
from nnxprof.processing.program.dataflow import Value
from nnxprof.processing.program.model import Program
from nnxprof.processing.program.opcodes import MOVES

Kind = Literal[
    "parameters",
    "optimizer_state",
    "gradients",
    "activations",
    "temporaries",
    "inputs",
    "outputs",
    "unused",
    "kv_cache",
]

MODEL_PHASES = ("forward", "backward", "recompute")
_SEARCHED = 48  # Arrays, from any one argument.


_STATE_NAME = re.compile(r"^(opt|optim|tx)(?![a-z])|optimi[sz]er|opt_?state", re.IGNORECASE)
_GRADIENT_NAME = re.compile(r"^(grads?|gradients?|updates)(?![a-z])", re.IGNORECASE)
_CACHE_NAME = re.compile(r"(?<![a-z])(caches?|kv|cached_(key|value))(?![a-z])", re.IGNORECASE)
_MODEL_NAME = re.compile(r"(?<![a-z])(model|params|parameters)(?![a-z_])", re.IGNORECASE)

# An argument's name and role, where the caller knows better than the program does.
ArgumentLabel = tuple[str, Role]


class ArgumentOwner(NamedTuple):
    path: str
    kind: Kind


class _Reach(NamedTuple):
    """Which ops first compute with an argument."""

    model: Owner | None  # The first module that computes with it, or else another part of the loss.
    optimizer: bool


class Arguments:
    def __init__(
        self,
        arguments: Sequence[Value],
        attributor: OpAttributor,
        labels: Mapping[Value, ArgumentLabel],
    ) -> None:
        self._flow = attributor.flow
        self._attributor = attributor
        self._next: dict[Value, list[Value]] = {}
        self.owners: dict[Value, ArgumentOwner] = {}
        # The module of each array between a parameter, or its state, and the updated value.
        self.updates: dict[Value, str] = {}
        self.labels = labels
        reaches = {argument: self._reach(argument) for argument in arguments}
        kinds = {value: _kind(value, *labels[value], reach) for value, reach in reaches.items()}
        caches = [x for x in arguments if self._is_cache(x, labels[x][0], reaches[x])]
        kinds.update(dict.fromkeys(caches, "kv_cache"))
        users = {
            argument: attributor.weights.reader_of(argument.op) or reach.model.path
            for argument, reach in reaches.items()
            if reach.model and kinds[argument] == "parameters"
        }
        # A parameter that this program never computes with goes to the model's root.
        roots = {lineage(path)[0] for path in users.values()} - {OUTSIDE}
        root = roots.pop() if len(roots) == 1 else OUTSIDE
        for argument, kind in kinds.items():
            if kind == "parameters":
                path = users.get(argument, root)
                self.owners[argument] = ArgumentOwner(path, kind)
                self.updates.update(dict.fromkeys(self._update_of(argument), path))
        for argument, kind in kinds.items():
            if kind == "kv_cache":
                reader = reaches[argument].model
                self.owners[argument] = ArgumentOwner(reader.path if reader else OUTSIDE, kind)
            elif kind != "parameters":
                path = OUTSIDE if kind == "inputs" else self._join(argument)
                self.owners[argument] = ArgumentOwner(path, kind)

    def _is_cache(self, argument: Value, name: str, reach: _Reach) -> bool:
        """A cache is named as one, or a module writes a slice into it and reads all of it."""
        shape = argument.shape
        if not shape or len(shape.dims) < 3 or reach.optimizer or not reach.model:
            return False
        values = [argument]
        for value in values:
            for result in self._results(value):
                op = result.op
                if op.opcode == "dynamic-update-slice" and op.operands[0].shapes == (shape,):
                    is_partial = op.operands[1].shapes != (shape,)
                    return is_partial and self._attributor.owner(op).phase == "forward"
                if op.opcode == "copy" and len(values) < _SEARCHED:
                    values.append(result)
        return bool(_CACHE_NAME.search(name))

    def _reach(self, argument: Value) -> _Reach:
        owners: list[Owner] = []
        values = [argument]
        for value in values:
            for result in self._results(value):
                if result.op.opcode not in MOVES:
                    owners.append(self._attributor.owner(result.op))
                elif result not in values and len(values) < _SEARCHED:
                    values.append(result)
        in_model = [owner for owner in owners if owner.phase in MODEL_PHASES]
        return _Reach(
            min(in_model, key=lambda p: (p.path == OUTSIDE, p.phase != "forward"), default=None),
            any(owner.phase == "optimizer" for owner in owners),
        )

    def _join(self, state: Value) -> str:
        """The module of the first parameter that `state` meets."""
        passed = []
        path = OPTIMIZER
        for value in self._update_of(state):
            if value in self.updates:
                path = self.updates[value]
                break
            passed.append(value)
        path = OPTIMIZER if path == OUTSIDE else path
        self.updates.update(dict.fromkeys(passed, path))
        return path

    def _update_of(self, start: Value) -> Iterator[Value]:
        """The arrays made from `start` outside the model, nearest first."""
        if _is_scalar(start):  # A step count reaches every parameter.
            return
        values, seen = [start], {start}
        for value in values:
            for result in self._results(value):
                if len(seen) > _SEARCHED:
                    return
                if result not in seen and not _is_scalar(result) and not self._in_model(result):
                    seen.add(result)
                    values.append(result)
                    yield result

    def _in_model(self, value: Value) -> bool:
        # XLA shares a copy between the model and the update, and lifts transposes out of both.
        if value.op.opcode in MOVES and value.op.opcode != "concatenate":
            return False
        return self._attributor.owner(value.op).phase in MODEL_PHASES

    def _results(self, value: Value) -> list[Value]:
        if value not in self._next:
            self._next[value] = self._flow.uses(value).results
        return self._next[value]


def argument_labels(program: Program, known: Sequence[ArgumentLabel]) -> dict[Value, ArgumentLabel]:
    parameters = program.arguments
    labels = {Value(op): (argument_name(op), role) for op, role in roles(parameters).items()}
    values = list(labels)
    if len(parameters) == 1 and len(parameters[0].shapes) > 1:  # A TPU packs very many in a tuple.
        values = [Value(parameters[0], (at,)) for at in range(len(parameters[0].shapes))]
        labels |= dict.fromkeys(values, labels[Value(parameters[0])])
    # JAX passes the arrays that a function closes over before its own arguments.
    return labels | dict(zip(reversed(values), reversed(known), strict=False))


def kind_by_name(name: str) -> Kind:
    """Guess the kind of an argument that no op reads from its name."""
    if _STATE_NAME.search(name):
        return "optimizer_state"
    if _GRADIENT_NAME.search(name):
        return "gradients"
    if _CACHE_NAME.search(name):
        return "kv_cache"
    return "parameters" if _MODEL_NAME.search(name) or model_arguments([name]) else "inputs"


def _kind(argument: Value, name: str, role: Role, reach: _Reach) -> Kind:
    if reach.model and reach.optimizer:
        return "parameters"
    if not reach.model and _STATE_NAME.search(name):
        return "optimizer_state"
    if not reach.model and _GRADIENT_NAME.search(name):
        return "gradients"
    # What a function closes over has no name, and in a module it is most likely a weight.
    is_closed_over = not argument.op.op_name and reach.model and reach.model.path != OUTSIDE
    if _MODEL_NAME.search(name) or is_closed_over:
        return "parameters"
    if reach.optimizer:
        return "optimizer_state"
    return "inputs" if role == "input" else "parameters"


def _is_scalar(value: Value) -> bool:
    shape = value.shape
    return shape is not None and not shape.dims
