"""What a kernel computes, in the words of the code that asked for it.

    fusion.134      reduction   softmax, backward, f32[8,8,512,512]
    custom-call.4   matmul      matmul bf16[4096,1024] × [1024,8192]

XLA's instructions say what is done, and each keeps the JAX primitive and the Python stack that it
came from. A pattern of primitives names what leaves no frame, such as `jax.nn.softmax`.
"""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from nnxprof.processing.attribution.frames import function_of, jitted_callee
from nnxprof.processing.base.paths import Phase
from nnxprof.processing.profile.model import OpKind
from nnxprof.processing.program.collectives import collective_kind, is_collective, unwrapped
from nnxprof.processing.program.cost.attention import mask_of
from nnxprof.processing.program.cost.library_calls import is_attention_call
from nnxprof.processing.program.cost.roofline import is_matmul
from nnxprof.processing.program.model import Op, Shape
from nnxprof.processing.program.opcodes import (
    ARITHMETIC,
    COMPLETIONS,
    CONTROL_FLOW,
    MOVES,
    parts_of,
)

_NAMED = 3  # Primitives, where nothing better is known.
_SCRATCH = ("s8", "u8")  # A library call returns its workspace as such a vector.
_SORTS = ("__cub$", "TopK", "__gpu$TopK", "xla.gpu.ext.cub_sort")
# The first of these that a kernel has decides its kind.
_KINDS: dict[str, OpKind] = {
    "sort": "sort",
    "topk": "sort",
    "scatter": "scatter",
    "select-and-scatter": "scatter",
    "gather": "gather",
    "reduce-window": "reduction",
    "reduce": "reduction",
}
_COPIES = {
    "dynamic-update-slice": "write a slice",
    "concatenate": "concatenate",
    "transpose": "transpose",
    "pad": "pad",
    "dynamic-slice": "slice",
    "slice": "slice",
    "convert": "cast",
}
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
    """For the ops of one program."""

    def __init__(self) -> None:
        self._functions: dict[tuple[int, str | None], str | None] = {}

    def of(self, op: Op, phase: Phase) -> tuple[OpKind, str]:
        """Its kind, and a short line that says what it computes."""
        if op.opcode in CONTROL_FLOW:
            return "other", _CONTROL[op.opcode]
        if is_collective(op):
            inner = unwrapped(op)
            kinds = (collective_kind(x.opcode) for x in (inner, *parts_of(inner)))
            name = next(filter(None, kinds), None) or collective_kind(op.name) or "collective"
            waiting = "wait for " if op.opcode in COMPLETIONS else ""
            return "collective", f"{waiting}{name} {_largest(op)}".rstrip()
        if op.opcode in COMPLETIONS:
            return "copy", f"wait for a copy, {_largest(op)}"
        parts = parts_of(op)
        if matmuls := [part for part in parts if is_matmul(part)]:
            return _matmul(max(matmuls, key=lambda x: _largest(x).size), phase)
        if halves := [part for part in parts if is_half_of_matmul(part)]:
            return "matmul", _one_row_matmul(halves)
        kind = _kind(parts)
        words = [self._label(kind, parts, phase), _PHASES.get(phase), str(_largest(op, parts))]
        return kind, ", ".join(filter(None, words))

    def _label(self, kind: OpKind, parts: Sequence[Op], phase: Phase) -> str:
        opcodes = {part.opcode for part in parts}
        primitives = dict.fromkeys(primitive_of(x) for x in parts if x.opcode not in MOVES)
        if kind == "copy":
            return next((_COPIES[x] for x in _COPIES if x in opcodes), "copy" if parts else "fill")
        if phase == "optimizer":
            return "optimizer update"
        if any(name.startswith("select_and_scatter") for name in primitives):
            return "max pooling"
        if kind == "scatter":
            return "gather's gradient, a scatter" if phase == "backward" else "scatter"
        if kind in ("sort", "gather"):
            return kind
        if kind == "other":
            targets = (x.attributes.get("custom_call_target") or x.opcode for x in parts)
            return next(iter(filter(None, primitives)), None) or next(targets)
        if "reduce-window" in opcodes:
            return next((x for x in primitives if x.startswith("cum")), "pooling")
        function = self._function(parts)
        if "exponential" in opcodes and {"subtract", "divide", "reduce"} & opcodes:
            if any("cross_entropy" in (self._function_of(x) or "") for x in parts):
                return "cross-entropy"
            if "sub" in primitives and not (function and "softmax" not in function):
                return "softmax"
        if "shift-right-logical" in opcodes and "xor" in opcodes:
            return "random numbers"
        if "select" in opcodes and not opcodes & (ARITHMETIC | {"reduce"}):
            return "mask"
        if "tanh" in opcodes and "integer_pow" in primitives:
            return "gelu"
        telling = [x for x in parts if x.opcode in ARITHMETIC or x.opcode == "reduce"] or parts
        names = dict.fromkeys(primitive_of(x) or x.opcode for x in reversed(telling))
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
            is_method = "." in name  # Its module's row says as much.
            self._functions[key] = None if is_method else _FUNCTIONS.get(name, name)
        return self._functions[key]


def primitive_of(op: Op) -> str:
    """JAX's name for it, such as `reduce_sum`. Empty for what XLA added."""
    _, slash, name = op.op_name.partition(";")[0].rpartition("/")
    return name if slash and name.replace("-", "_").isidentifier() else ""


def is_half_of_matmul(op: Op) -> bool:
    """XLA writes a matmul of one row as a multiply and a reduce."""
    return op.opcode in ("multiply", "reduce") and op.op_name.endswith("/dot_general")


def _kind(parts: Sequence[Op]) -> OpKind:
    opcodes = {part.opcode for part in parts}
    if "custom-call" in opcodes:
        targets = (str(part.attributes.get("custom_call_target")) for part in parts)
        return "sort" if any(target.startswith(_SORTS) for target in targets) else "other"
    if kind := next((kind for opcode, kind in _KINDS.items() if opcode in opcodes), None):
        return kind
    # Arithmetic on scalars only works out where a slice lies.
    is_copy = all(x.opcode in MOVES or not any(s.dims for s in x.shapes) for x in parts)
    return "copy" if is_copy and (opcodes & MOVES or not parts) else "elementwise"


def _matmul(op: Op, phase: Phase) -> tuple[OpKind, str]:
    shapes = [shape for operand in op.operands for shape in operand.shapes[:1] if shape.size]
    if is_attention_call(op):
        mask = mask_of(op)
        kind = "sliding" if mask.window else "causal" if mask.is_causal and mask.is_known else None
        words = ["fused attention", kind, _PHASES.get(phase), *map(str, shapes[:1])]
        return "attention", ", ".join(filter(None, words))
    operands = " × ".join(map(str, _untransposed(shapes[:2], op.shapes[0])))
    if shapes:
        operands = operands.replace(f"× {shapes[0].dtype}[", "× [")
    target = str(op.attributes.get("custom_call_target", ""))
    # A TPU writes every matmul as a convolution.
    if target.startswith("__cudnn$conv") or primitive_of(op).startswith("conv_general"):
        return "convolution", f"convolution {operands}"
    is_dense = op.opcode != "ragged-dot" and "grouped" not in target
    if "ragged_dot" in op.op_name:
        return "matmul", f"ragged_dot{' made dense' * is_dense} {operands}"
    return "matmul", f"matmul {operands}"


def _untransposed(operands: list[Shape], result: Shape) -> list[Shape]:
    """As [m,k] and [k,n], where they are such matrices or stacks of them."""
    if len(operands) < 2 or {len(x.dims) for x in (*operands, result)} not in ({2}, {3}):
        return operands
    (left, right), (*batch, rows, columns) = operands, result.dims
    inner = left.size // max(result.size // max(columns, 1), 1)
    shapes = [(*batch, rows, inner), (*batch, inner, columns)]
    if [sorted(dims) for dims in shapes] != [sorted(left.dims), sorted(right.dims)]:
        return operands
    return [x._replace(dims=dims) for x, dims in zip(operands, shapes, strict=True)]


def _one_row_matmul(halves: Sequence[Op]) -> str:
    done = {"multiply": ", products only", "reduce": ", sums only"}
    opcodes = {half.opcode for half in halves}
    part = done[halves[0].opcode] if len(opcodes) == 1 else ""
    return f"matmul of one row{part}, {_largest(halves[0], halves)}"


def _largest(op: Op, parts: Sequence[Op] = ()) -> Shape:
    """The array that tells its size: the slice that it writes, what it reduces, or its result."""
    shapes = [x for x in op.shapes if x.dtype not in _SCRATCH or len(x.dims) != 1] or [*op.shapes]
    for part in parts:
        if part.opcode == "dynamic-update-slice" and part.operands[1:]:
            return part.operands[1].shapes[0]
        if part.opcode in ("reduce", "reduce-window") and part.operands:
            shapes += part.operands[0].shapes
    return max(shapes, key=attrgetter("size"), default=Shape("token", ()))
