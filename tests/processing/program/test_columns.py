"""Instructions are decoded many at a time, so a fault in one must not shift the others' fields."""

import pytest

from nnxprof import NnxprofError
from nnxprof.processing.program.hlo.read import read_hlo
from nnxprof.processing.program.hlo.schema import ColumnsMessage, HloMessage, MetadataMessage


def instruction(number, **fields):
    message = ColumnsMessage(name=[b"op.%d" % number], opcode=[b"negate"], **fields)
    message.id.extend([number] if number else [])  # As protobuf leaves out a zero.
    return message.SerializeToString()


def program(*instructions):
    hlo = HloMessage()
    hlo.module.computations.add(instructions=instructions)
    return read_hlo(hlo.SerializeToString())


def test_absent_fields_shift_nothing_in_any_batch():
    def fields(number):
        name = MetadataMessage(op_name=b"f/%d" % number).SerializeToString()
        return {"metadata": [name], "operand_ids": [number - 1, 0]} if number % 3 else {}

    ops = program(*(instruction(x, **fields(x)) for x in range(4500))).entry.ops

    assert [(op.name, op.op_name, [x.name for x in op.operands]) for op in ops] == [
        (f"op.{x}", f"f/{x}", [f"op.{x - 1}", "op.0"]) if x % 3 else (f"op.{x}", "", [])
        for x in range(4500)
    ]


@pytest.mark.parametrize(
    "second",
    [
        instruction(0),
        instruction(1, operand_ids=[1]),
        instruction(1, operand_ids=[2]),
        instruction(1, operand_ids=[9]),
        instruction(1, operand_ids=[-1]),
        instruction(1, called_ids=[0]),
        instruction(1, called_ids=[9]),
        instruction(1)[:-1],
        instruction(1) + b"\x42\x20",  # A field that takes in what follows.
    ],
    ids=range(9),
)
def test_a_program_whose_instructions_do_not_fit_together_is_damaged(second):
    with pytest.raises(NnxprofError, match="damaged"):
        program(instruction(0), second, instruction(2))
