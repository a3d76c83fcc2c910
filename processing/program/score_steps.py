"""What attention does to its scores, which a fused kernel must be told.

That is read from the ops between the matmul with the values and that of the queries and the keys.
Each is proved to be a part of the softmax or a constant scale, or else is reported.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from nnxprof.processing.program.cost.matmuls import is_matmul
from nnxprof.processing.program.dataflow import DAMAGED
from nnxprof.processing.program.model import Op
from nnxprof.processing.program.score_operands import Array, Operands, Role, has_keys

# What attention does to its scores besides a softmax. "causal" is proved, and any other mask is
# a "mask", or a "bias" if it is added. A "scaled-bias" is multiplied by something before it counts.
ScoreStep = Literal[
    "causal", "mask", "bias", "scaled-bias", "soft-cap", "dropout", "no-gradient", "other"
]

_HIDDEN = -1000  # The softmax gives no weight to a score that is lowered by this much.
_RANDOM = ("rng", "rng-bit-generator", "xor")  # Threefry, JAX's generator, is made of xors.
_SEARCHED = 200  # Ops behind an array.


class ScoreSteps(NamedTuple):
    """What a fused kernel must do to the scores in order to give the layer's result.

    A mask is proved causal only if it is square and made from positions and constants. So a causal
    mask counts as a plain one if it is an argument, if its sequence is sharded, or if it is a NumPy
    array in JAX 0.12.1.
    """

    steps: Sequence[ScoreStep]
    scale: float | None  # The factor on the product of queries and keys. None if not proved.
    early_scale: float = 1  # The part of `scale` that is applied to the queries or the keys.

    @property
    def is_causal(self) -> bool:
        return "causal" in self.steps and "mask" not in self.steps

    @staticmethod
    def of_all(layers: Sequence["ScoreSteps"]) -> "ScoreSteps":
        """Combine several layers, such as alternating local and global ones, into one advice."""
        steps = {step for layer in layers for step in layer.steps}
        if "causal" in steps and not all(layer.is_causal for layer in layers):
            steps.add("mask")
        scales = {(layer.scale, layer.early_scale) for layer in layers}
        return ScoreSteps(sorted(steps), *(scales.pop() if len(scales) == 1 else (None, 1)))


UNREAD = ScoreSteps(["other"], None)


def steps_before(
    matmul: Op, position: int, scores: Container[Op], operands: Operands
) -> ScoreSteps:
    """Read back from the matmul's operand at `position`, through the ops in `scores`."""
    with suppress(*DAMAGED, ArithmeticError, AttributeError, TypeError):
        last = operands.source(matmul.operands[position], _roles(matmul, position))
        return _Reader(scores, operands).read(last)
    return UNREAD


class _Reader:
    def __init__(self, scores: Container[Op], operands: Operands) -> None:
        self._scores, self._operands = scores, operands
        self._steps: set[ScoreStep] = set()
        self._scale = 1.0  # Of the ops that have been read. NaN if it is not proved.
        self._is_normalised = False
        self._keys = 0

    def read(self, last: Array) -> ScoreSteps:
        *after, (softmax, _) = self._path(last, lambda op: op.opcode == "exponential")
        if softmax.op.opcode != "exponential" or "summed" not in softmax.roles:
            return UNREAD
        self._keys = softmax.op.shapes[0].dims[softmax.roles.index("summed")]
        for array, position in after:
            self._after_softmax(array, position)
        if self._scale != 1 and "dropout" not in self._steps:
            self._steps.add("other")

        roles = tuple[Role, ...]("key" if x == "summed" else x for x in softmax.roles)
        _, *before, (first, _) = self._path(Array(softmax.op, roles), is_matmul)
        if not self._is_normalised or not is_matmul(first.op):
            return UNREAD
        self._scale = 1.0
        for array, position in before:
            self._before_softmax(array, position)
        self._in_matmul(first)
        early = math.prod(map(self._factor, first.op.operands[:2]))
        scale = self._scale * early
        return ScoreSteps(sorted(self._steps), scale if math.isfinite(scale) else None, early)

    def _path(self, array: Array, is_end: Callable[[Op], bool]) -> Iterator[tuple[Array, int]]:
        """Yield each op from `array` backwards, with the position of its scores operand."""
        while not is_end(array.op) and not is_matmul(array.op):
            sources = [self._operands.source(x, array.roles) for x in array.op.operands]
            positions = [at for at, x in enumerate(sources) if x.op in self._scores]
            if not positions:
                break
            if len(positions) > 1:
                self._steps.add("other")
            yield array, positions[0]
            array = sources[positions[0]]
        yield array, 0

    def _after_softmax(self, array: Array, position: int) -> None:
        op = array.op
        others = op.operands[:position] + op.operands[position + 1 :]
        is_divided = op.opcode == "divide" and position == 0
        if is_divided and not self._is_normalised and self._is_row_sum(others[0], array):
            self._is_normalised = True
        elif math.isfinite(factor := self._multiplier(op, position)):
            self._scale *= factor
        else:
            self._steps.add("dropout" if any(map(_is_random, self._behind(others))) else "other")
            if self._is_normalised:  # It comes between the exponential and the division.
                self._steps.add("other")

    def _before_softmax(self, array: Array, position: int) -> None:
        op = array.op
        if op.opcode == "multiply" or (op.opcode, position) == ("divide", 0):
            self._scale *= self._multiplier(op, position)
            if not self._operands.is_one_number(op.operands[1 - position]):
                self._steps.add("other")  # `scale=` is one number.
        elif op.opcode == "add" or (op.opcode, position) == ("subtract", 0):
            self._added(array, op.operands[1 - position], 1 if op.opcode == "add" else -1)
        elif op.opcode == "select" and position:
            shown = [1.0, 1.0, 0.0] if position == 1 else [0.0, 0.0, 1.0]
            hides = self._hides(self._operands.constant(op.operands[3 - position]))
            is_causal = hides and shown in self._by_region(op.operands[0], array)
            self._steps.add("causal" if is_causal else "mask")
            if not hides:
                self._steps.add("other")
        elif op.opcode == "tanh":  # For any c and a, c * tanh(a * x) caps c * a * x at c.
            self._steps.add("soft-cap")
        else:
            self._steps.add("other")
            self._scale = math.nan

    def _in_matmul(self, array: Array) -> None:
        settings, extras = _cublas(array.op), array.op.operands[2:]
        if len(extras) == settings.get("beta") == 1:
            self._added(array, extras[0], 1)
        elif extras or settings.get("epilogue", "DEFAULT") != "DEFAULT":
            self._steps.add("other")
            self._scale = math.nan
        self._scale *= settings.get("alpha_real", 1)

    def _added(self, array: Array, added: Op, sign: int) -> None:
        is_shift = self._is_same_for_all_keys(self._operands.source(added, array.roles))
        is_harmless = is_shift and "soft-cap" not in self._steps
        if is_harmless and any(op in self._scores for op in self._behind([added])):
            return  # The softmax subtracts each row's maximum, which changes nothing.
        regions = self._by_region(added, array)
        if any(below == on == 0 and self._hides(sign * above) for below, on, above in regions):
            self._steps.add("causal")
        else:
            self._steps.add("bias" if sign * self._scale == 1 else "scaled-bias")

    def _hides(self, score: float) -> bool:
        return score * self._scale <= _HIDDEN and "soft-cap" not in self._steps

    def _by_region(self, operand: Op, array: Array) -> Iterator[list[float]]:
        """Yield the values below, on and above the diagonal, for each possible query axis."""
        for axis, size in enumerate(array.op.shapes[0].dims):
            if size == self._keys and array.roles[axis] == "row":
                roles = (*array.roles[:axis], "query", *array.roles[axis + 1 :])
                corners = self._operands.corners(Array(operand, roles), size)
                if (corners == corners[:, :1]).all():
                    yield corners[:, 0].tolist()

    def _is_same_for_all_keys(self, array: Array) -> bool:
        if array.op.opcode != "reduce-window":
            return not has_keys(array.roles)
        # A TPU gives each score a window that covers its whole row.
        axes = zip(array.op.attributes["window"], array.roles, strict=True)
        return all(min(x.low, x.high) >= self._keys - 1 for x, role in axes if has_keys((role,)))

    def _is_row_sum(self, divisor: Op, array: Array) -> bool:
        op, _ = total = self._operands.source(divisor, array.roles)
        sums = op.shapes[0].size * (self._keys if op.opcode == "reduce" else 1)
        if sums != array.op.shapes[0].size or not self._is_same_for_all_keys(total):
            return False
        while op.opcode in ("reduce", "reduce-window") and op.calls[0].root.opcode == "add":
            op = self._operands.source(op.operands[0]).op  # A long row is summed in stages.
        return op.opcode == "exponential" and op in self._scores

    def _multiplier(self, op: Op, position: int) -> float:
        """Return the constant by which `op` multiplies its operand at `position`, or NaN."""
        if op.opcode == "multiply":
            return self._operands.constant(op.operands[1 - position])
        if (op.opcode, position) == ("divide", 0):
            return 1 / (self._operands.constant(op.operands[1]) or math.nan)
        return math.nan

    def _factor(self, operand: Op) -> float:
        """The constant by which the queries or the keys are multiplied just before their matmul.

        Earlier scaling, such as before a rotary embedding, is not counted and stays in the user's
        code.
        """
        op = self._operands.source(operand).op
        for position, earlier in enumerate(op.operands[:2]):
            if math.isfinite(factor := self._multiplier(op, position)):
                return factor * self._factor(earlier)
        return float(_cublas(op).get("alpha_real", 1)) if len(op.operands) == 2 else 1

    def _behind(self, arrays: Sequence[Op]) -> Iterator[Op]:
        """Yield the ops that `arrays` are computed from, nearest first, as far as a matmul."""
        found = [self._operands.source(x).op for x in arrays]
        for op in found:
            yield op
            if len(found) < _SEARCHED and not is_matmul(op):
                sources = dict.fromkeys(self._operands.source(x).op for x in op.operands)
                found += [x for x in sources if x not in found]


def _is_random(op: Op) -> bool:
    if op.opcode == "custom-call":
        return "threefry" in op.target
    return op.opcode in _RANDOM and op.shapes[0].dtype != "pred"


def _roles(matmul: Op, position: int) -> tuple[Role, ...]:
    """Return the roles of the axes of the softmax's result. The matmul sums over its keys."""
    side, attributes = ("lhs", "rhs")[position], matmul.attributes
    if matmul.opcode == "convolution":  # A TPU's matmul.
        _, key, *batch = attributes["convolution_axes"][position]
        summed = [key]
    else:
        cublas = _cublas(matmul).get("dot_dimension_numbers", {})
        summed, batch = (
            list(map(int, attributes.get(f"{name}_dims") or cublas.get(f"{name}_dimensions", ())))
            for name in (f"{side}_contracting", f"{side}_batch")
        )
    axes = range(len(matmul.operands[position].shapes[0].dims))
    if len(summed) != 1:
        return tuple("mixed" for _ in axes)
    return tuple("summed" if x in summed else "other" if x in batch else "row" for x in axes)


def _cublas(op: Op) -> Mapping[str, Any]:
    """The settings of a cuBLAS call, which gives `epilogue(alpha * a @ b + beta * c)`."""
    config = op.attributes.get("backend_config", {}) if op.opcode == "custom-call" else {}
    return dict(config.get("gemm_backend_config", config))
