"""What a kernel computes, in the words of the code that asked for it.

    fusion.134      softmax, backward, f32[8,8,512,512]
    custom-call.4   matmul bf16[4096,1024] × [1024,8192]

The `Kernel` gives the kind of work, and each instruction keeps the JAX primitive and Python stack
that it came from. These words are only for people. Code should read the `Kernel`.
"""

from collections import Counter
from collections.abc import Sequence

from nnxprof.processing.attribution.frames import function_of, jitted_callee
from nnxprof.processing.base.paths import Phase
from nnxprof.processing.program.cost.attention import mask_of
from nnxprof.processing.program.cost.kernels import Kernel
from nnxprof.processing.program.model import Op, Shape
from nnxprof.processing.program.opcodes import (
    ARITHMETIC,
    COMPLETIONS,
    CONTROL_FLOW,
    MOVES,
    collective_kind,
    parts_of,
    unwrapped,
)

_NAMED = 3  # How many primitives are listed when no better description is known.
_COPIES = {
    "dynamic-update-slice": "write a slice",
    "concatenate": "concatenate",
    "transpose": "transpose",
    "pad": "pad",
    "dynamic-slice": "slice",
    "slice": "slice",
    "convert": "cast",
}
_HALVES = {"multiply": ", products only", "reduce": ", sums only"}
_PHASES = {"backward": "backward", "recompute": "recomputed"}
_CONTROL = {"while": "loop control", "conditional": "branch", "call": "call"}
# Functions whose own names tell a reader little.
_FUNCTIONS = {
    "_normalize": "normalisation",
    "_compute_stats": "normalisation's statistics",
    "_abs_sq": "normalisation's statistics",
    **dict.fromkeys(("promote_dtype", "tril", "triu", "where", "clip", "take", "lambda")),
}


class Meanings:
    """Describes the ops of one program, and caches the functions that made them."""

    def __init__(self) -> None:
        self._functions: dict[tuple[int, str | None], str | None] = {}

    def of(self, kernel: Kernel, phase: Phase) -> str:
        """Return a short line that says what the kernel computes."""
        op = kernel.op
        if op.opcode in CONTROL_FLOW:
            return _CONTROL[op.opcode]
        if kernel.main and kernel.has_matmuls:
            return _matmul(kernel, kernel.main, phase)
        (shape,) = kernel.shapes
        if kernel.kind == "collective":
            inner = unwrapped(op)
            kinds = (collective_kind(x.opcode) for x in (inner, *parts_of(inner)))
            name = next(filter(None, kinds), None) or collective_kind(op.name) or "collective"
            return f"{'wait for ' * (op.opcode in COMPLETIONS)}{name} {shape}"
        if op.opcode in COMPLETIONS:
            return f"wait for a copy, {shape}"
        return ", ".join(filter(None, [self._label(kernel, phase), _PHASES.get(phase), str(shape)]))

    def _label(self, kernel: Kernel, phase: Phase) -> str:
        kind, parts = kernel.kind, kernel.parts
        opcodes = {part.opcode for part in parts}
        primitives = dict.fromkeys(x.primitive for x in parts if x.opcode not in MOVES)
        if kind == "copy":
            return next((_COPIES[x] for x in _COPIES if x in opcodes), "copy" if parts else "fill")
        if phase == "optimizer":
            return "optimizer update"
        if kernel.pattern == "pooling-gradient":
            return "max pooling"
        if kind == "scatter":
            return "gather's gradient, a scatter" if phase == "backward" else "scatter"
        if kind in ("sort", "gather"):
            return kind
        if kind == "other":
            return next(filter(None, primitives), None) or parts[0].target or parts[0].opcode
        if kernel.pattern == "pooling":
            return next((x for x in primitives if x.startswith("cum")), "pooling")
        function = self._function(parts)
        if "exponential" in opcodes:
            if any("cross_entropy" in (self._function_of(x) or "") for x in parts):
                return "cross-entropy"
            if kernel.pattern == "softmax" and (not function or "softmax" in function):
                return "softmax"
        if "shift-right-logical" in opcodes and "xor" in opcodes:
            return "random numbers"
        if "select" in opcodes and not opcodes & (ARITHMETIC | {"reduce"}):
            return "mask"
        if "tanh" in opcodes and "integer_pow" in primitives:
            return "gelu"
        telling = [x for x in parts if x.opcode in ARITHMETIC or x.opcode == "reduce"] or parts
        names = dict.fromkeys(x.primitive or x.opcode for x in reversed(telling))
        return function or " + ".join(list(names)[:_NAMED])

    def _function(self, parts: Sequence[Op]) -> str | None:
        """The function, other than a module's own call, that made most of the arithmetic."""
        found = Counter(self._function_of(x) for x in parts if x.opcode not in MOVES)
        name, count = max(found.items(), key=lambda x: (x[1], bool(x[0])), default=(None, 0))
        return name if 2 * count >= found.total() else None

    def _function_of(self, part: Op) -> str | None:
        # Ops share their stacks, which are slow to hash.
        key = id(part.stack), jitted_callee(part.op_name)
        if key not in self._functions:
            name = function_of(part.stack, part.op_name) or "lambda"
            is_method = "." in name  # The module's row already names its method.
            self._functions[key] = None if is_method else _FUNCTIONS.get(name, name)
        return self._functions[key]


def _matmul(kernel: Kernel, op: Op, phase: Phase) -> str:
    shapes = kernel.shapes
    if kernel.pattern == "one-row":
        halves = {x.opcode for x in kernel.parts if x.primitive == "dot_general"} & _HALVES.keys()
        return f"matmul of one row{_HALVES[op.opcode] * (len(halves) == 1)}, {shapes[0]}"
    if kernel.kind == "attention":
        mask = mask_of(op)
        kind = "sliding" if mask.window else "causal" if mask.is_causal and mask.is_known else None
        words = ["fused attention", kind, _PHASES.get(phase), *map(str, shapes[:1])]
        return ", ".join(filter(None, words))
    operands = " × ".join(map(str, _untransposed(shapes[:2], op.shapes[0])))
    if shapes:
        operands = operands.replace(f"× {shapes[0].dtype}[", "× [")
    if "ragged_dot" in op.op_name:
        is_dense = op.opcode != "ragged-dot" and "grouped" not in op.target
        return f"ragged_dot{' made dense' * is_dense} {operands}"
    return f"{kernel.kind} {operands}"


def _untransposed(operands: list[Shape], result: Shape) -> list[Shape]:
    """Return the operands' shapes as [m,k] and [k,n], if they are matrices or stacks of them."""
    if len(operands) < 2 or {len(x.dims) for x in (*operands, result)} not in ({2}, {3}):
        return operands
    (left, right), (*batch, rows, columns) = operands, result.dims
    inner = left.size // max(result.size // max(columns, 1), 1)
    shapes = [(*batch, rows, inner), (*batch, inner, columns)]
    if [sorted(dims) for dims in shapes] != [sorted(left.dims), sorted(right.dims)]:
        return operands
    return [x._replace(dims=dims) for x, dims in zip(operands, shapes, strict=True)]
