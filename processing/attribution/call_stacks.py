"""Rows for a program whose ops have no scopes, from the Python stack that made each op.

    train_step > loss > GPT.__call__ > Block.__call__ > Attention.__call__ > rope

gives `GPT/Block/Attention/rope`: the classes from the outermost on, and the user's functions below
them. In a program that is not made of classes, the rows start at the jitted function.

JAX keeps only a stack's innermost ten frames. A stack that was cut short is continued by others
that show the same call, made from the same line:

    cut      Block.__call__:12 > MLP.__call__ > Linear.__call__ > ...
    other    GPT.__call__:30 > Block.__call__:12 > MLP.__call__

If those lead up to different parents, or nowhere, the row gets `…` for what is not known.
"""

import re
from collections import Counter, defaultdict
from functools import cache
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple

from nnxprof.processing.attribution.frames import code_of
from nnxprof.processing.base.paths import OUTSIDE, child_of, path_part
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.format.scope_syntax import parse
from nnxprof.processing.program.model import Frame, Op, Program
from nnxprof.processing.program.opcodes import FREE, PRODUCTS

UNKNOWN_CALLERS = "…"

# Which rows a program may get: none, those of classes, or also those of plain functions.
StackUse = Literal["none", "classes", "all"]

Level = tuple[str, bool]  # A row's name, and whether it is a class.
Chain = tuple[Frame, ...]  # Outermost first, without machinery.
_Call = tuple[Frame, str]  # A line, and the function that it calls.
_UNKNOWN: Chain = (Frame("", 0, UNKNOWN_CALLERS),)
_MOST_CHAINS, _DEEPEST = 16, 100
_DEEPEST_FUNCTION = 5
_COMMON = 0.9  # Of the stacks. Some come from functions that JAX traced earlier.


class Placed(NamedTuple):
    path: str
    is_certain: bool


class CallTree:
    def __init__(self, program: Program, stacks: list[tuple[Frame, ...]], use: StackUse) -> None:
        """`stacks` has the stack of each matmul, or of each op if there are no matmuls."""
        every = {id(op.stack): tuple(op.stack) for op in program.walk() if op.stack}.values()
        self._function = _letters(re.sub(r"^(p?jit|pmap)_", "", program.name))
        self._longest = max(map(len, every), default=0)
        # An op that JAX launches alone has only the stack of the first call that compiled it.
        self.is_jitted = any(self._boundary(stack) is not None for stack in every)
        self._layers = {
            code_of(x).class_name
            for stack in every
            for x in stack
            if x.function.endswith(".__call__")
        }
        self._callers: dict[_Call, set[Frame | None]] = defaultdict(set)  # None marks the top.
        for stack in every:
            chain, is_whole = self._chain(stack)
            for at, (frame, callee) in enumerate(pairwise(chain)):
                if at or is_whole:
                    self._callers[frame, callee.function].add(chain[at - 1] if at else None)
        in_layers = sum(any(self._is_layer(frame) for frame in self._chain(x)[0]) for x in stacks)
        self._has_layers = 2 * in_layers >= len(stacks) and in_layers > 0
        self.is_usable = use == "all" or (use == "classes" and self._has_layers and self.is_jitted)
        self._above: dict[_Call, set[Chain]] = {}
        self._placed: dict[tuple[Frame, ...], Placed | None] = {}
        self.rows: dict[str, ModuleRecord] = {}  # The rows that `place` has made so far.

    def place(self, stack: tuple[Frame, ...]) -> Placed | None:
        if stack not in self._placed:
            self._placed[stack] = self._place(stack)
        return self._placed[stack]

    def _place(self, stack: tuple[Frame, ...]) -> Placed | None:
        chain, is_whole = self._chain(stack)
        if is_whole or not self.is_jitted:
            levels = self._levels(chain)
        elif len(chain) < 2:
            levels = self._levels(_UNKNOWN + chain)
        else:
            options = self._chains_above((chain[0], chain[1].function), ())
            levels = _agreed([self._levels(above + chain) for above in options])
        if all(name == UNKNOWN_CALLERS for name, _ in levels):
            return None
        path = ""
        for name, is_class in levels:
            path = child_of(path, path_part(name))
            self.rows.setdefault(path, ModuleRecord(class_name=name if is_class else None))
        return Placed(path, is_whole and self.is_jitted)

    def _boundary(self, stack: tuple[Frame, ...]) -> int | None:
        """The position of the jitted function's frame. Its callers are no part of the program."""
        found = [at for at, frame in enumerate(stack) if self._is_jitted_function(frame.function)]
        is_ambiguous = self._function in ("call", "lambda") and len(stack) == self._longest
        return (
            found[-1] if found and not (is_ambiguous and stack[-1].function != "<module>") else None
        )

    def _is_jitted_function(self, function: str) -> bool:
        return _letters(function.rpartition(".")[2]) == self._function

    def _chain(self, stack: tuple[Frame, ...]) -> tuple[Chain, bool]:
        """The frames inside the program, and whether they reach up to its start."""
        boundary = self._boundary(stack)
        inside = stack if boundary is None else stack[: boundary + 1]
        is_whole = (
            boundary is not None or len(stack) < self._longest or stack[-1].function == "<module>"
        )
        return tuple(x for x in reversed(inside) if not code_of(x).is_machinery), is_whole

    def _chains_above(self, call: _Call, below: tuple[_Call, ...]) -> set[Chain]:
        if call in below or len(below) > _DEEPEST:  # Recursion, whose depth is not known.
            return {_UNKNOWN}
        if call not in self._above:
            chains: set[Chain] = set()
            for caller in self._callers.get(call, ()):
                if caller is None:
                    chains.add(())
                else:
                    above = self._chains_above((caller, call[0].function), (*below, call))
                    chains |= {(*chain, caller) for chain in above}
            self._above[call] = chains if 0 < len(chains) <= _MOST_CHAINS else {_UNKNOWN}
        return self._above[call]

    def _is_layer(self, frame: Frame) -> bool:
        code = code_of(frame)
        return code.class_name is not None and code.class_name in self._layers

    def _levels(self, chain: Chain) -> list[Level]:
        levels: list[Level] = []
        last = None
        for frame in chain:
            code = code_of(frame)
            level, is_in_model = None, not self._has_layers or any(x for _, x in levels)
            if frame.function == UNKNOWN_CALLERS:
                level = (UNKNOWN_CALLERS, False)
            elif code.class_name and (code.is_users or self._is_layer(frame)):
                level = (code.class_name, True)
            elif code.is_users and code.function != "lambda" and is_in_model:
                level = (code.function, False)
            # A method that calls another of its class is one row. A nested layer is two.
            is_nested = frame.function == last and frame.function.endswith(".__call__")
            if level and (level not in levels[-1:] or is_nested):
                levels.append(level)
            last = frame.function
        return levels


def call_tree(program: Program, use: StackUse) -> CallTree | None:
    """Build the tree, or return None if scopes name most of the work or the stacks tell nothing."""
    if use == "none" or program.tag:
        return None
    main = [op for op in program.walk() if op.opcode in PRODUCTS and op.stack]
    main = main or [op for op in program.walk() if op.stack and op.opcode not in FREE]
    scopes = [[x for name in parse(op.op_name) for x in name.scopes] for op in main]
    if 2 * sum(map(bool, scopes)) >= len(main) or any(x.root for each in scopes for x in each):
        return None
    tree = CallTree(program, [tuple(op.stack) for op in main], use)
    return tree if tree.is_usable else None


def _agreed(options: list[list[Level]]) -> list[Level]:
    """Return the start and the end that all options share, with `…` where they differ."""
    if all(option == options[0] for option in options):
        return options[0]

    def shared(rows: list[list[Level]]) -> list[Level]:
        same = takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
        return [column[0] for column in same if column[0][0] != UNKNOWN_CALLERS]

    end = shared([option[::-1] for option in options])[::-1]
    start = shared([option[: len(option) - len(end)] for option in options])
    return [*start, (UNKNOWN_CALLERS, False), *end]


@cache
def _letters(name: str) -> str:
    """XLA writes `<lambda>` as `_lambda`."""
    return re.sub(r"[^A-Za-z0-9]", "", name)


class FunctionTree(CallTree):
    """Rows for code outside modules. The jitted function gets no row, and a library call gets one.

    train_step > update > env_step > CartPole.step  gives `update/env_step/CartPole.step`
    """

    def __init__(self, program: Program) -> None:
        stacks = {id(op.stack): op.stack for op in program.walk() if op.stack}.values()
        counts = Counter(frame for stack in stacks for frame in set(stack))
        self._common = {frame for frame, count in counts.items() if count > _COMMON * len(stacks)}
        self._paths: dict[int, str] = {}  # By the id of a stack, as those are slow to hash.
        super().__init__(program, [], "all")

    def path_of(self, op: Op) -> str:
        if id(op.stack) not in self._paths:
            placed = op.stack and self.is_jitted and self.place(tuple(op.stack))
            self._paths[id(op.stack)] = child_of(OUTSIDE, placed.path) if placed else OUTSIDE
        return self._paths[id(op.stack)]

    def _boundary(self, stack: tuple[Frame, ...]) -> int | None:
        """A jitted lambda is the innermost one that most ops share. Its callers may be lambdas."""
        if self._function != "lambda":
            return super()._boundary(stack)
        lambdas = (at for at, x in enumerate(stack) if self._is_jitted_function(x.function))
        return next((at for at in lambdas if stack[at] in self._common), super()._boundary(stack))

    def _levels(self, chain: Chain) -> list[Level]:
        names: list[str] = []
        is_users = False
        for frame in chain:
            code = code_of(frame)
            name = code.name.removesuffix(".__call__")
            if frame.function == UNKNOWN_CALLERS:
                names.append(UNKNOWN_CALLERS)
                continue
            if (
                code.function != "lambda"
                and not any(map(self._is_jitted_function, (code.function, frame.function)))
                and name not in names
            ):
                names.append(name)
            if is_users and not code.is_users:
                break
            is_users = code.is_users
        return [(name, False) for name in names[:_DEEPEST_FUNCTION]]
