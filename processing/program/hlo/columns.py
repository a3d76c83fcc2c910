"""Decodes many instructions at once, field by field.

Protobuf reads messages that are laid end to end as one, and appends to each repeated field. So with
every field declared as repeated, one call gives a list of all names, one of all opcodes, and so on.
That is much faster than asking each instruction for each field.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnxprof.processing.program.hlo.schema import ColumnsMessage
from nnxprof.processing.tables import Ints

_BATCH = 2000  # Each reuses the memory of the last.
# An instruction may have no number in a field, or many. This follows its last one.
_END = -1
_NUMBERS = ("id", "operand_ids", "called_ids", "parameter_number", "tuple_index")
_ENDS = ColumnsMessage(**{field: [_END] for field in _NUMBERS}).SerializeToString()


class Ragged(NamedTuple):
    """Any number of values for each instruction."""

    rows: Ints  # The instruction of each value, in order.
    values: Ints


class Columns:
    """`decoded` has one value for each instruction, for each field that has a decoder."""

    def __init__(
        self, instructions: Sequence[bytes], decoders: Mapping[str, Callable[[bytes], Any]]
    ) -> None:
        self._count = len(instructions)
        self._numbers = {field: [np.zeros(0, np.int64)] for field in _NUMBERS}
        self.decoded: dict[str, list[Any]] = {field: [] for field in decoders}
        for first in range(0, len(instructions), _BATCH):
            batch = instructions[first : first + _BATCH]
            message = ColumnsMessage.FromString(_ENDS.join([*batch, b""]))
            for field, parts in self._numbers.items():
                parts.append(np.array(getattr(message, field), np.int64))
            for field, decode in decoders.items():
                values = getattr(message, field)[:]
                if len(values) != len(batch):  # XLA writes every one, even if it is empty.
                    alone = map(ColumnsMessage.FromString, batch)
                    values = [[b"", *getattr(each, field)][-1] for each in alone]
                self.decoded[field] += map(decode, values)

    def lists(self, field: str) -> Ragged:
        values = np.concatenate(self._numbers[field])
        is_end = values == _END
        if is_end.sum() != self._count or not is_end[-1:].all():
            raise ValueError("an instruction runs into the next")
        at = np.flatnonzero(~is_end)
        return Ragged(at - np.arange(len(at)), values[at])

    def numbers(self, field: str) -> Ints:
        """One for each instruction. Protobuf leaves a zero out."""
        rows, values = self.lists(field)
        numbers = np.zeros(self._count, np.int64)
        numbers[rows] = values
        return numbers
