"""The facts that findings need about the code as it was written, which XLA's rewriting hides."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from nnxprof.processing.attribution.frames import code_of, line_of, source_line
from nnxprof.processing.attribution.ops import OpAttributor
from nnxprof.processing.format.record import BatchedCond
from nnxprof.processing.program.cost.flops import own_flops
from nnxprof.processing.program.dataflow import Dataflow, Value
from nnxprof.processing.program.model import Op, Program, bits
from nnxprof.processing.program.opcodes import parts_inside

_SEARCHED = 200  # The most ops that are followed back from a matmul.


def dtypes(matmuls: Sequence[Op], attributor: OpAttributor) -> dict[str, str]:
    """See `ProgramRecord.dtypes`."""
    flops: dict[str, Counter[str]] = defaultdict(Counter)
    for op in matmuls:
        widest = max((x.shapes[0].dtype for x in op.operands[:2]), key=bits)
        flops[attributor.owner(op).path][widest] += own_flops(op) or 0
    return {path: counts.most_common(1)[0][0] for path, counts in flops.items()}


def promotions(matmuls: Sequence[Op], attributor: OpAttributor) -> dict[str, str]:
    """See `ProgramRecord.promotions`. The line that promotes most FLOPs comes first.

    A matmul is promoted if one operand is wide, and the other has 16 bits or is cast up from them.
    A wide weight promotes only its own matmul, and is left out.
    """
    flow, flops, paths = attributor.flow, Counter[str](), {}
    for matmul in matmuls:
        wide = [x for x in matmul.operands[:2] if _is_wide(x) and not _is_cast_up(x, flow)]
        if len(wide) == 1 and not _is_given(wide[0], flow):
            promoter = _promoter(wide[0], flow)
            if line := source_line(promoter):
                flops[line] += own_flops(matmul) or 0
                paths[line] = attributor.owner(promoter).path
    return {line: paths[line] for line, count in flops.most_common() if count > flops.total() / 20}


def _promoter(start: Op, flow: Dataflow) -> Op:
    """The nearest op that casts the activations up, or mixes a wide table or weight into them."""
    passed: set[Op] = set()
    op = flow.origin(Value(start)).op
    while len(passed) < _SEARCHED:
        passed.add(op)
        sources = [flow.origin(Value(x), but=passed).op for x in op.operands if _is_wide(x)]
        sources = [x for x in sources if x not in passed and x.shapes[0].size > 1]
        inner = (x for x in sources if source_line(x) == source_line(op))
        near = [*sources, *(x for source in inner for x in source.operands if _is_wide(x))]
        largest = max((x.shapes[0].size for x in op.operands), default=0)
        onward = [x for x in sources if x.shapes[0].size == largest or op.opcode == "dot"]
        onward = [x for x in onward if not _is_cast_up(x, flow)]
        is_mixed = any(_is_given(x, flow) for x in near)
        if not onward or is_mixed:
            break
        op = onward[0]
    return op


def _is_wide(op: Op) -> bool:
    return len(op.shapes) == 1 and op.shapes[0].dtype in ("f32", "f64")


def _behind_moves(op: Op, flow: Dataflow) -> Op:
    """The op that computes the array, or casts it from another dtype."""
    op = flow.origin(Value(op)).op
    for _ in range(_SEARCHED):
        if op.opcode != "move" or len(op.operands) != 1 or not _is_wide(op.operands[0]):
            break
        op = flow.origin(Value(op.operands[0])).op
    return op


def _is_cast_up(op: Op, flow: Dataflow) -> bool:
    source = _behind_moves(op, flow)
    is_cast = source.primitive == "convert_element_type"
    return is_cast and source.operands[0].shapes[0].dtype in ("bf16", "f16")


def _is_given(op: Op, flow: Dataflow) -> bool:
    source = _behind_moves(op, flow)
    return source.opcode in ("parameter", "constant") and source.shapes[0].size > 1


def batched_conds(program: Program, attributor: OpAttributor) -> Iterator[BatchedCond]:
    """Finds each `cond` that `vmap` has expanded. Of its equations, these have the `cond`'s line:

    eq, select_n ...   hide the operands from the examples that take another branch
    ...                the branch, and then the same for the next one
    select_n           chooses among their results, by an integer where `where` has a boolean
    """
    for computation in program.computations:
        choices = {
            tuple(op.stack): op
            for op in computation.ops
            if op.opcode == "move" and op.primitive == "select_n" and "vmap(" in op.op_name
            if op.operands[0].shapes[0].dtype != "bool"
        }
        for stack, choice in choices.items():
            branches: list[dict[str, set[str]]] = []
            is_inside = False
            for op in computation.ops[: computation.ops.index(choice)]:
                if op.primitive in ("eq", "select_n") and tuple(op.stack) == stack:
                    is_inside = op.primitive == "eq" or op.operands[0].shapes[0].dtype == "bool"
                    branches += [defaultdict(set)] * (op.primitive == "eq")
                elif is_inside and branches:
                    for part in (op, *parts_inside(op)):
                        own = [x for x in part.stack if x not in stack and code_of(x).is_users]
                        own = own or [x for x in part.stack if x not in stack] or [*part.stack[:1]]
                        branches[-1][attributor.owner(part).path].update(map(line_of, own[-1:]))
            lines = tuple({path: tuple(sorted(x)) for path, x in each.items()} for each in branches)
            yield BatchedCond(source_line(choice), lines)
